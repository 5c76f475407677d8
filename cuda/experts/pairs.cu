// What surrounds the experts' products: from tokens to rows sorted by expert, and back.
//
// Contract: `sort_pairs` fills a `Sorted`, and is the only one to read a caller's indices. The
// order within an expert varies from run to run, and no result depends on it. A token with an
// expert out of range gets NaN.
// Tiling: each block of `sort_pairs` counts all pairs in shared memory, and gives rows to its own
// share of them. In the others a thread has one pack of a row.
#include "abi_experts.cuh"
#include "common/sync.cuh"
#include "common/vec.cuh"
#include "experts/gating.cuh"

constexpr uint32_t NONE = UINT32_MAX;
// The number of loads that a thread has in flight at once.
constexpr int PAIRS_AT_ONCE = 8, CHOICES_AT_ONCE = 4;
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
  // For each expert, two counts: its pairs before this block's share, and its other pairs. The
  // first then becomes the expert's next free row.
  __shared__ uint32_t counters[2][SORT_THREADS];
  const uint32_t own = threadIdx.x;
  counters[0][own] = counters[1][own] = 0;
  const auto each_pair = [&](int begin, int end, auto visit) {
#pragma unroll 1
    for (int first = begin + own; first < end; first += PAIRS_AT_ONCE * SORT_THREADS) {
      RawIndex experts[PAIRS_AT_ONCE];
      UNROLL for (int i = 0; i < PAIRS_AT_ONCE; ++i) {
        int token = min(first + i * SORT_THREADS, end - 1);
        const int choice = split_off(token, p.choices);
        experts[i] = load_index(p.chosen, choice, token * p.chosen_row_stride);
      }
      UNROLL for (int i = 0; i < PAIRS_AT_ONCE; ++i) {
        const int pair = first + i * SORT_THREADS;
        if (pair < end) visit(pair, experts[i].below(p.experts) ? experts[i].low : NONE);
      }
    }
  };
  const int share = ceil_div(p.pairs, gridDim.x), first_pair = blockIdx.x * share;
  await_previous_kernel();
  __syncthreads();
  each_pair(0, p.pairs, [&](int pair, uint32_t expert) {
    if (expert != NONE) atomicAdd(&counters[pair >= first_pair][expert], 1);
  });
  __syncthreads();

  const uint32_t rows = counters[0][own] + counters[1][own];
  const uint32_t tile_rows = p.tile_rows, tiles = ceil_div(rows, tile_rows);
  uint2 first, total;
  running_sums({rows, tiles}, first, total);
  counters[0][own] += first.x;
  for (uint32_t i = blockIdx.x; i < tiles; i += gridDim.x) {
    global<uint4>(p.sorted.tiles, first.y + i) = {own, first.x + i * tile_rows,
                                                  min(rows - i * tile_rows, tile_rows), 0};
  }
  const int thread = blockIdx.x * SORT_THREADS + own, threads = gridDim.x * SORT_THREADS;
  for (int i = total.y + thread; i < p.tiles; i += threads) global<uint4>(p.sorted.tiles, i) = {};
  for (int i = total.x + thread; i < p.pairs; i += threads)
    global<uint2>(p.sorted.sources, i) = {NONE, NONE};
  __syncthreads();

  each_pair(first_pair, min(first_pair + share, p.pairs), [&](int pair, uint32_t expert) {
    const uint32_t row = expert == NONE ? NONE : atomicAdd(&counters[0][expert], 1);
    global<uint32_t>(p.sorted.rows, pair) = row;
    if (row != NONE)
      global<uint2>(p.sorted.sources, row) = {uint32_t(divide(pair, p.choices)), expert};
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

// The rows of a token's choices from `first` on. Past the last they are NONE.
DEVICE void load_rows(uint32_t (&rows)[CHOICES_AT_ONCE], const Sorted &sorted, uint64_t token,
                      int first, int choices) {
  UNROLL for (int i = 0; i < CHOICES_AT_ONCE; ++i) {
    rows[i] =
        first + i < choices ? global<uint32_t>(sorted.rows, token * choices + first + i) : NONE;
  }
}

// The wide form has a thread for each pack of x, which it copies to all of the token's rows. The
// scalar one has one for each element of the result. It also converts x to T, puts its columns in
// order, and pads rows with zeros.
template <class T, int N> DEVICE void gather_rows(const GatherRowsParams &p) {
  const Place<T, N> at(p.grid);
  if (!at.inside) return;
  if constexpr (N > 1) {
    const Pack<T, N> pack = at.of(p.x, at.row);
    for (int first = 0; first < p.choices; first += CHOICES_AT_ONCE) {
      uint32_t rows[CHOICES_AT_ONCE];
      load_rows(rows, p.sorted, at.row, first, p.choices);
      UNROLL for (uint64_t row : rows) {
        if (row != NONE) pack.store(p.out + (row * p.columns + at.column) * sizeof(T));
      }
    }
  } else {
    const uint2 source = global<uint2>(p.sorted.sources, at.row);
    if (source.y == NONE || at.column >= p.columns) return at.store(p.out, [](int) { return 0.f; });
    const uint64_t in_order = uint64_t(source.y) * p.columns + at.column;
    const uint32_t column = p.orders ? global<uint32_t>(p.orders, in_order) : at.column;
    at.store(p.out, [&](int) { return element(p.x, p.by_token ? source.x : at.row, column); });
  }
}

// For a gate and an up that differ in kind, and so cannot share a launch and its epilogue.
template <class T, int N> DEVICE void expert_gate(const ExpertGateParams &p) {
  const Place<T, N> at(p.grid);
  if (!at.inside) return;
  const uint32_t expert = global<uint2>(p.sorted.sources, at.row).y;
  if (expert == NONE) return;
  const Pack<T, N> gates = at.of(p.products[0], at.row), ups = at.of(p.products[1], at.row);
  const Pack<T, N> gate_biases = at.of(p.gating.biases[0], expert);
  const Pack<T, N> up_biases = at.of(p.gating.biases[1], expert);
  at.store(p.out, [&](int i) {
    return gated(p.gating, p.activation, gates[i] + gate_biases[i], ups[i] + up_biases[i]);
  });
}

// Adds a token's choices in their order, then the shared expert, and then the residual. Down's
// epilogue could keep that order only by counting arrivals, which takes longer than this launch.
template <class T, int N> DEVICE void combine(const CombineParams &p) {
  const Place<T, N> at(p.grid);
  if (!at.inside) return;
  const Pack<T, N> shared = at.of(p.shared, at.row), residual = at.of(p.residual, at.row);
  float sums[N] = {};
#pragma unroll 1
  for (int first = 0; first < p.choices; first += CHOICES_AT_ONCE) {
    uint32_t rows[CHOICES_AT_ONCE];
    float weights[CHOICES_AT_ONCE];
    load_rows(rows, p.sorted, at.row, first, p.choices);
    UNROLL for (int n = 0; n < CHOICES_AT_ONCE; ++n) weights[n] =
        element(p.weights, at.row, min(first + n, p.choices - 1));
    // `row_of` leads from a sorted row to one of the matrix.
    const auto add = [&](const Numbers &matrix, auto row_of) {
      uint32_t own[CHOICES_AT_ONCE] = {};
      Pack<T, N> terms[CHOICES_AT_ONCE] = {};
      UNROLL for (int n = 0; n < CHOICES_AT_ONCE; ++n) {
        if (rows[n] != NONE) own[n] = row_of(rows[n]);
      }
      UNROLL for (int n = 0; n < CHOICES_AT_ONCE; ++n) {
        if (rows[n] != NONE)
          terms[n] = Pack<T, N>::load(element_address(matrix, own[n], at.column));
      }
      UNROLL for (int n = 0; n < CHOICES_AT_ONCE; ++n) {
        if (first + n >= p.choices) break;
        const float weight = rows[n] == NONE ? NAN : weights[n];
        UNROLL for (int i = 0; i < N; ++i) sums[i] += weight * terms[n][i];
      }
    };
    add(p.products, [](uint32_t row) { return row; });
    if (p.bias.data)
      add(p.bias, [&](uint32_t row) { return global<uint2>(p.sorted.sources, row).y; });
  }
  const float gate = p.shared_gate.data ? sigmoid(element(p.shared_gate, at.row, 0)) : 1.f;
  at.store(p.out, [&](int i) { return sums[i] + gate * shared[i] + residual[i]; });
}

PACKED_KERNELS(gather_rows, GatherRowsParams, MAP_THREADS)
PACKED_KERNELS(expert_gate, ExpertGateParams, MAP_THREADS)
PACKED_KERNELS(combine, CombineParams, MAP_THREADS)
