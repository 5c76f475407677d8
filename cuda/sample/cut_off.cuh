// Top-k and top-p by radix selection, without sorting. Weights are integers, so that no sum depends
// on its order.
#pragma once
#include "sample/logits.cuh"

using Weight = unsigned long long;

struct Running {
  // The sum over the threads before this one, and over them all.
  Weight before, total;
};

DEVICE Running running_sum(Weight mine) {
  __shared__ Weight of_warp[SAMPLE_THREADS / WARP];
  Running result{mine, 0};
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const Weight earlier = __shfl_up_sync(ALL_LANES, result.before, step);
    if (lane_id() >= step) result.before += earlier;
  }
  __syncthreads();
  if (lane_id() == WARP - 1) of_warp[threadIdx.x / WARP] = result.before;
  __syncthreads();
  result.before -= mine;
#pragma unroll 4
  for (int w = 0; w < SAMPLE_THREADS / WARP; ++w) {
    result.total += of_warp[w];
    if (w < threadIdx.x / WARP) result.before += of_warp[w];
  }
  return result;
}

// A token's rank is how far its scaled logit lies under the maximum, in fixed point. Tokens of more
// than LAST_RANK, which is 32 nats down, are never drawn.
struct Ranking {
  static constexpr float UNITS_PER_NAT = 1 << 27;
  static constexpr uint32_t LAST_RANK = UINT32_MAX - 1;
  float max, inverse_temperature;

  DEVICE float nats(float logit) const { return (max - logit) * inverse_temperature; }
  DEVICE uint32_t rank(float logit) const { return __float2uint_rz(nats(logit) * UNITS_PER_NAT); }
  // 2^30 tokens of this weight still add up within 64 bits.
  DEVICE Weight weight(float logit) const {
    return __float2ull_rn(fast_exp(-nats(logit)) * 0x1p33f);
  }
};

// The lowest rank, up to `limit`, by which the tokens' `amount`s add up to `wanted(their total)`.
template <class T, class Amount, class Wanted>
DEVICE uint32_t cut_off(const SteeredLogits<T> &logits, Ranking ranking, uint32_t limit,
                        Amount amount, Wanted wanted) {
  constexpr int BINS = 2 * SAMPLE_THREADS, BITS = 11;
  static_assert(BINS == 1 << BITS);
  __shared__ Weight bins[BINS], still_wanted;
  __shared__ uint32_t found_bin;
  uint32_t low = 0;
  Weight remaining = 0;
  for (int shift = 32 - BITS, level = 0; level < 3; shift = ::max(shift - BITS, 0), ++level) {
    bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
    __syncthreads();
    logits.for_each([&](uint32_t, float logit) {
      const uint32_t rank = ranking.rank(logit), bin = (rank - low) >> shift;
      if (rank >= low && rank <= limit && bin < BINS) atomicAdd(&bins[bin], amount(logit));
    });
    __syncthreads();
    const Weight even = bins[2 * threadIdx.x], odd = bins[2 * threadIdx.x + 1];
    const Running sums = running_sum(even + odd);
    if (level == 0) remaining = min(::max(wanted(sums.total), 1ull), sums.total);
    if (sums.before < remaining && remaining <= sums.before + even + odd) {
      const bool second = remaining > sums.before + even;
      found_bin = 2 * threadIdx.x + second;
      still_wanted = remaining - sums.before - (second ? even : 0);
    }
    __syncthreads();
    low += found_bin << shift;
    remaining = still_wanted;
  }
  return low;
}
