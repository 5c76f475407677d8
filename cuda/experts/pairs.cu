// What surrounds the experts' products: from tokens to rows sorted by expert, and back.
//
// Contract: `sort_pairs` fills a `Sorted`, and is the only one to read a caller's indices. The
// order within an expert varies from run to run, and no result depends on it. A token with an
// expert out of range gets NaN. Tiling: `sort_pairs` is one block, which counts in shared memory.
// In the others a thread makes one pack of the result.
#include "abi_experts.cuh"
#include "common/activations.cuh"
#include "common/index.cuh"
#include "common/sync.cuh"
#include "common/vec.cuh"

constexpr uint32_t NONE = UINT32_MAX;
static_assert(MAX_EXPERTS <= SORT_THREADS && SORT_THREADS == WARP * WARP);

// The sums of both halves of `own` over the block's earlier threads, and over all.
DEVICE void running_sums(uint2 own, uint2 &before, uint2 &all) {
  __shared__ uint2 of_warp[WARP];
  uint2 sum = own;
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const uint2 earlier{__shfl_up_sync(ALL_LANES, sum.x, step),
                        __shfl_up_sync(ALL_LANES, sum.y, step)};
    if (lane_id() >= step) sum.x += earlier.x, sum.y += earlier.y;
  }
  if (lane_id() == WARP - 1) of_warp[threadIdx.x / WARP] = sum;
  __syncthreads();
  before = {sum.x - own.x, sum.y - own.y}, all = {};
  UNROLL for (int warp = 0; warp < MAX_EXPERTS / WARP; ++warp) {
    if (warp == threadIdx.x / WARP) before.x += all.x, before.y += all.y;
    all.x += of_warp[warp].x, all.y += of_warp[warp].y;
  }
}

extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    sort_pairs(const __grid_constant__ SortParams p) {
  // Each expert's number of rows, and then its next free one.
  __shared__ uint32_t counters[SORT_THREADS];
  const uint32_t own = threadIdx.x;
  counters[own] = 0;
  const auto each_pair = [&](auto visit) {
#pragma unroll 4
    for (int pair = own; pair < p.pairs; pair += SORT_THREADS) {
      int token = pair;
      const int choice = split_off(token, p.choices);
      const RawIndex expert = load_index(p.chosen, choice, token * p.chosen_row_stride);
      visit(pair, token, expert.below(p.experts) ? expert.low : NONE);
    }
  };
  await_previous_kernel();
  __syncthreads();
  each_pair([&](int, int, uint32_t expert) {
    if (expert != NONE) atomicAdd(&counters[expert], 1);
  });
  __syncthreads();

  const uint32_t rows = counters[own], tile_rows = p.tile_rows, tiles = ceil_div(rows, tile_rows);
  uint2 first, total;
  running_sums({rows, tiles}, first, total);
  counters[own] = first.x;
  for (uint32_t i = 0; i < tiles; ++i) {
    global<uint4>(p.sorted.tiles, first.y + i) = {own, first.x + i * tile_rows,
                                                  min(rows - i * tile_rows, tile_rows), 0};
  }
  for (int i = total.y + own; i < p.tiles; i += SORT_THREADS) global<uint4>(p.sorted.tiles, i) = {};
  for (int i = total.x + own; i < p.pairs; i += SORT_THREADS)
    global<uint2>(p.sorted.sources, i) = {NONE, NONE};
  __syncthreads();

  each_pair([&](int pair, uint32_t token, uint32_t expert) {
    const uint32_t row = expert == NONE ? NONE : atomicAdd(&counters[expert], 1);
    global<uint32_t>(p.sorted.rows, pair) = row;
    if (row != NONE) global<uint2>(p.sorted.sources, row) = {token, expert};
  });
}

// A thread's pack of a contiguous result.
template <class T, int N> struct Place {
  uint64_t pack;
  uint32_t row, column;
  bool inside;

  DEVICE explicit Place(const PackGrid &grid)
      : pack(uint64_t(blockIdx.x) * MAP_THREADS + threadIdx.x),
        row(divide(pack, grid.packs_per_row)), column((pack - row * grid.packs_per_row.value) * N),
        inside(pack < grid.packs) {
    await_previous_kernel();
  }

  // The same columns of another row of a matrix, or zeros if that is absent.
  DEVICE Pack<T, N> of(const Numbers &matrix, uint32_t other_row) const {
    return matrix.data ? Pack<T, N>::load(element_address(matrix, other_row, column))
                       : Pack<T, N>{};
  }

  template <class Value> DEVICE void store(Address out, Value value) const {
    Pack<T, N>::of(value).store(out + pack * N * sizeof(T));
  }
};

// The scalar form also converts x to T, puts its columns in order, and pads rows with zeros.
template <class T, int N> DEVICE void gather_rows(const GatherRowsParams &p) {
  const Place<T, N> at(p.grid);
  if (!at.inside) return;
  const uint2 source = global<uint2>(p.sorted.sources, at.row);
  const uint32_t row = p.by_token ? source.x : at.row;
  if (source.y == NONE || at.column >= p.columns) return at.store(p.out, [](int) { return 0.f; });
  if constexpr (N > 1) {
    at.of(p.x, row).store(p.out + at.pack * PACK_BYTES);
  } else {
    const uint64_t in_order = uint64_t(source.y) * p.columns + at.column;
    const uint32_t column = p.orders ? global<uint32_t>(p.orders, in_order) : at.column;
    at.store(p.out, [&](int) { return element(p.x, row, column); });
  }
}

// What the products' own epilogue can't do: a bias on both halves, the clamps, or halves that
// differ in kind.
template <class T, int N> DEVICE void expert_gate(const ExpertGateParams &p) {
  const Place<T, N> at(p.grid);
  if (!at.inside) return;
  const uint32_t expert = global<uint2>(p.sorted.sources, at.row).y;
  if (expert == NONE) return;
  const Pack<T, N> gates = at.of(p.products[0], at.row), ups = at.of(p.products[1], at.row);
  const Pack<T, N> gate_biases = at.of(p.biases[0], expert), up_biases = at.of(p.biases[1], expert);
  at.store(p.out, [&](int i) {
    float gate = gates[i] + gate_biases[i], up = ups[i] + up_biases[i];
    if (p.limit == 0.f) return activate(p.activation, gate) * up;
    // Unlike fminf, these keep a NaN.
    gate = gate > p.limit ? p.limit : gate, up = fabsf(up) > p.limit ? copysignf(p.limit, up) : up;
    return gate * sigmoid(p.alpha * gate) * (up + 1.f);
  });
}

// Adds a token's choices in their order, then the shared expert, and then the residual.
template <class T, int N> DEVICE void combine(const CombineParams &p) {
  const Place<T, N> at(p.grid);
  if (!at.inside) return;
  float sums[N] = {};
#pragma unroll 4
  for (int choice = 0; choice < p.choices; ++choice) {
    const uint32_t row = global<uint32_t>(p.sorted.rows, uint64_t(at.row) * p.choices + choice);
    const float weight = row == NONE ? NAN : element(p.weights, at.row, choice);
    Pack<T, N> product = {}, bias = {};
    if (row != NONE) product = at.of(p.products, row);
    if (row != NONE && p.bias.data) bias = at.of(p.bias, global<uint2>(p.sorted.sources, row).y);
    UNROLL for (int i = 0; i < N; ++i) sums[i] += weight * (product[i] + bias[i]);
  }
  const float gate = p.shared_gate.data ? sigmoid(element(p.shared_gate, at.row, 0)) : 1.f;
  const Pack<T, N> shared = at.of(p.shared, at.row), residual = at.of(p.residual, at.row);
  at.store(p.out, [&](int i) { return sums[i] + gate * shared[i] + residual[i]; });
}

PACKED_KERNELS(gather_rows, GatherRowsParams, MAP_THREADS)
PACKED_KERNELS(expert_gate, ExpertGateParams, MAP_THREADS)
PACKED_KERNELS(combine, CombineParams, MAP_THREADS)
