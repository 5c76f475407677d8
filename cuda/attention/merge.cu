// Combines the parts of split contexts into the output.
//
// Contract: launched straight after a kernel on the short schedule, with the same parameters.
// Tiling: a block takes 128 columns of one row of one split sequence. Its warps take turns at the
// parts, a lane holding four columns, and meet in shared memory.
#include "attention/results.cuh"

constexpr int WARPS = MERGE_THREADS / WARP;
// Parts that a warp loads before it uses any.
constexpr int BATCH = 4;

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    merge(const __grid_constant__ AttentionParams p) {
  __shared__ ExpSum softmax_of_warp[WARPS];
  __shared__ float values_of_warp[WARPS][MERGE_COLUMNS];
  const int heads = p.kv_heads * int(p.group.value), slices = ceil_div(p.value_dim, MERGE_COLUMNS);
  uint32_t item = blockIdx.x;
  const int first_column = item % slices * MERGE_COLUMNS;
  item /= slices;
  const int head = item % heads;
  item /= heads;
  const int token = item % p.short_len, rank = item / p.short_len;

  // The lengths were ready before the kernel ahead began, so they are read while it runs.
  const Splits::Found found = Splits(p).find<true>(rank);
  const Sequence sequence = load_sequence(p, found.seq);
  const bool idle = found.parts == 0 || token >= sequence.query_len;
  // One block always waits, or this kernel could end before that one and release the next.
  if (idle && blockIdx.x > 0) return;
  await_previous_kernel();
  if (idle) return;

  const int warp = warp_id(), lane = lane_id();
  ExpSum softmax = ExpSum::empty();
  float values[MERGE_COLUMNS / WARP] = {};
  for (int first = warp; first < found.parts; first += WARPS * BATCH) {
    ExpSum parts[BATCH];
    float part_values[BATCH][MERGE_COLUMNS / WARP] = {};
    UNROLL for (int b = 0; b < BATCH; ++b) {
      parts[b] = ExpSum::empty();
      if (first + b * WARPS >= found.parts) continue;
      const uint64_t row = partial_row(p, found.first_slot + first + b * WARPS, token, head);
      parts[b] = global<ExpSum>(p.partial_softmax, row);
      UNROLL for (int j = 0; j < MERGE_COLUMNS / WARP; ++j) {
        const int column = first_column + lane + j * WARP;
        if (column < p.value_dim)
          part_values[b][j] = global<float>(p.partial_values, row * p.value_dim + column);
      }
    }
    UNROLL for (int b = 0; b < BATCH; ++b) {
      const ExpSum merged = softmax.merged(parts[b]);
      UNROLL for (int j = 0; j < MERGE_COLUMNS / WARP; ++j) {
        values[j] = values[j] * softmax.factor_to(merged.max) +
                    part_values[b][j] * parts[b].factor_to(merged.max);
      }
      softmax = merged;
    }
  }
  if (lane == 0) softmax_of_warp[warp] = softmax;
  UNROLL for (int j = 0; j < MERGE_COLUMNS / WARP; ++j) {
    values_of_warp[warp][lane + j * WARP] = values[j];
  }
  __syncthreads();

  const int column = first_column + threadIdx.x;
  if (threadIdx.x >= MERGE_COLUMNS || column >= p.value_dim) return;
  ExpSum total = ExpSum::empty();
  UNROLL for (int w = 0; w < WARPS; ++w) total.max = fmaxf(total.max, softmax_of_warp[w].max);
  float value = 0.f;
  UNROLL for (int w = 0; w < WARPS; ++w) {
    const float factor = softmax_of_warp[w].factor_to(total.max);
    total.sum += factor * softmax_of_warp[w].sum;
    value += factor * values_of_warp[w][threadIdx.x];
  }
  const Address row = head_address(p.out, found.seq, sequence.first_token + token, head);
  with_dtype(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    global<T>(row, column) = from_f32<T>(value * reciprocal_or_zero(total.sum));
  });
}
