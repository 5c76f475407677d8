// Combines the parts of split contexts into the output.
//
// Contract: launched straight after a kernel on the short schedule, with the same parameters.
// Tiling: a strip is 128 columns of one row. A few blocks share the strips of each split sequence.
// With many parts, a block's warps take turns at the parts of one strip, and meet in shared memory.
// With few, a warp has a strip to itself, and in `merge_wide` one of 512 columns.
#include "attention/parts.cuh"

constexpr int WARPS = MERGE_THREADS / WARP;

// A warp loads BATCH parts before it uses any. RUN columns move together, and must divide the head
// size.
template <int COLUMNS, int BATCH, int RUN> DEVICE void merge_parts(const AttentionParams &p) {
  constexpr int LANE_COLUMNS = COLUMNS / WARP;
  using Partial = ::Partial<LANE_COLUMNS>;
  // The lengths were ready before the previous kernel began, so they are read while it runs.
  const Splits::Found found = Splits(p).find<true>(blockIdx.x / p.merge_blocks);
  const Sequence sequence = load_sequence(p, found.seq);
  const int heads = p.heads, slices = ceil_div(p.value_dim, COLUMNS);
  const int strips = found.parts ? sequence.query_len * heads * slices : 0;
  // At least one block must wait for the previous kernel. Otherwise this kernel could end first,
  // and the next would start on unfinished results.
  if (strips == 0 && blockIdx.x > 0) return;

  const int warp = warp_id(), lane = lane_id(), block_strips = WARPS / p.merge_warps;
  int strip = blockIdx.x % p.merge_blocks * block_strips + warp / p.merge_warps;
  const int first_part = warp % p.merge_warps;
  const int stride = p.merge_blocks * block_strips;
  if (strip >= strips) await_previous_kernel();

  for (; strip < strips; strip += stride) {
    const int token = strip / slices / heads, head = strip / slices % heads;
    const int first_column = strip % slices * COLUMNS + lane * RUN;
    const Address out = head_address(p.out, found.seq, sequence.first_token + token, head);
    // The wait comes as late as possible, so that the divisions above overlap the previous kernel.
    asm volatile("" ::"l"(out), "r"(first_column));
    if (strip < stride) await_previous_kernel();
    Partial mine = Partial::empty();
    for (int first = first_part; first < found.parts; first += p.merge_warps * BATCH) {
      Partial parts[BATCH];
      UNROLL for (int b = 0; b < BATCH; ++b) {
        const int part = first + b * p.merge_warps;
        parts[b] = Partial::empty();
        if (part >= found.parts) continue;
        const uint64_t row = partial_row(p, found.first_slot + part, token, head);
        parts[b].softmax = global<ExpSum>(p.partial_softmax, row);
        UNROLL for (int j = 0; j < LANE_COLUMNS; j += RUN) {
          if (first_column + j * WARP >= p.value_dim) continue;
          const Address from = p.partial_values + (row * p.value_dim + first_column) * sizeof(f32);
          const auto run = Pack<f32, RUN>::load(from + j * WARP * sizeof(f32));
          UNROLL for (int i = 0; i < RUN; ++i) parts[b].values[j + i] = run[i];
        }
      }
      mine.absorb(parts);
    }

    const auto store = [&](int j, const float *values, float sum) {
      with_dtype(p.dtype, [&](auto zero) {
        const int column = first_column + j * WARP;
        const auto divided = [&](int i) { return values[i] * reciprocal_or_zero(sum); };
        if (column < p.value_dim)
          Pack<decltype(zero), RUN>::of(divided).store(out + column * sizeof(zero));
      });
    };
    if (RUN > 1 || p.merge_warps == 1) {
      UNROLL for (int j = 0; j < LANE_COLUMNS; j += RUN)
          store(j, &mine.values[j], mine.softmax.sum);
      continue;
    }
    __shared__ Partial of_warp[WARPS][WARP];
    of_warp[warp][lane] = mine;
    __syncthreads();
    if (warp < LANE_COLUMNS) {
      const auto whole = ::Partial<1>::join<WARPS>([&](int other) -> ::Partial<1> {
        return {of_warp[other][lane].softmax, {of_warp[other][lane].values[warp]}};
      });
      store(warp, whole.values, whole.softmax.sum);
    }
    __syncthreads();
  }
}

#define MERGE_KERNEL(NAME, ...)                                                                    \
  extern "C" __global__ void __launch_bounds__(MERGE_THREADS, 4)                                   \
      NAME(const __grid_constant__ AttentionParams params) {                                       \
    merge_parts<__VA_ARGS__>(params);                                                              \
  }
MERGE_KERNEL(merge, MERGE_COLUMNS, 4, 1)
MERGE_KERNEL(merge_wide, WIDE_MERGE_COLUMNS, 2, 4)
