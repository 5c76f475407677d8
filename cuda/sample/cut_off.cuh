// Top-k and top-p by radix selection, without sorting.
#pragma once
#include "sample/logits.cuh"

struct Running {
  // The sum over the threads before this one, and over them all.
  Weight before, total;
};

DEVICE Running running_sum(Weight mine) {
  static_assert(SAMPLE_THREADS == WARP * WARP);
  __shared__ Weight of_warp[WARP];
  Running result{mine, 0};
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const Weight earlier = __shfl_up_sync(ALL_LANES, result.before, step);
    if (lane_id() >= step) result.before += earlier;
  }
  __syncthreads();
  if (lane_id() == WARP - 1) of_warp[threadIdx.x / WARP] = result.before;
  __syncthreads();
  result.before -= mine;
  Weight through = of_warp[lane_id()];
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const Weight earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane_id() >= step) through += earlier;
  }
  result.total = __shfl_sync(ALL_LANES, through, WARP - 1);
  result.before += __shfl_sync(ALL_LANES, through - of_warp[lane_id()], threadIdx.x / WARP);
  return result;
}

constexpr int BINS = 2 * SAMPLE_THREADS, BITS = 11;
static_assert(BINS == 1 << BITS);
__shared__ Weight bins[BINS], still_wanted;
__shared__ uint32_t found_bin;

// The lowest rank, up to `limit`, by which the `amount`s of the logits that `for_each` visits add
// up to `wanted(their total)`. With fewer than three `levels` it may be a little further down.
template <class ForEach, class Amount, class Wanted>
DEVICE uint32_t cut_off(ForEach for_each, Ranking ranking, uint32_t limit, int levels,
                        Amount amount, Wanted wanted) {
  uint32_t low = 0;
  Weight remaining = 0;
  for (int shift = 32 - BITS, level = 0;; shift = ::max(shift - BITS, 0)) {
    bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
    __syncthreads();
    for_each([&](uint32_t, float logit) {
      const uint32_t rank = ranking.rank(logit), bin = (rank - low) >> shift;
      if (rank >= low && rank <= limit && bin < BINS) atomicAdd(&bins[bin], amount(logit));
    });
    __syncthreads();
    const Weight even = bins[2 * threadIdx.x], odd = bins[2 * threadIdx.x + 1];
    const Running sums = running_sum(even + odd);
    if (level == 0) remaining = ::max(wanted(sums.total), 1ull);
    if (remaining > sums.total) return limit;
    if (sums.before < remaining && remaining <= sums.before + even + odd) {
      const bool second = remaining > sums.before + even;
      found_bin = 2 * threadIdx.x + second;
      still_wanted = remaining - sums.before - (second ? even : 0);
    }
    __syncthreads();
    low += found_bin << shift;
    remaining = still_wanted;
    if (++level == levels) return min(low + ((1u << shift) - 1), limit);
  }
}
