// Chooses each row's next token. src/spec/sample.rs defines the distribution.
//
// Contract: `summarize`, then `choose`, with the same parameters. A row with NaN or without a
// finite maximum gives token 0 and a log-probability of NaN.
// Tiling: `summarize` gives each slice of a row a block. `choose` gives each row one, which for a
// greedy row only merges the summaries. Otherwise it finds the top-k and top-p cut-offs by radix
// selection, without sorting. Weights are integers, so that no sum depends on its order.
#include "common/reduce.cuh"

struct alignas(16) Summary {
  ExpSum softmax;
  // The first of the largest.
  uint32_t best;

  static DEVICE Summary empty() { return {ExpSum::empty(), UINT32_MAX}; }

  DEVICE Summary merged(Summary other) const {
    const float a = softmax.max, b = other.softmax.max;
    return {softmax.merged(other.softmax), a > b   ? best
                                           : b > a ? other.best
                                                   : min(best, other.best)};
  }

  DEVICE Summary over_warp() const {
    const ExpSum whole = softmax.over_lanes(WARP);
    uint32_t first = softmax.max == whole.max ? best : UINT32_MAX;
    UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
      first = min(first, __shfl_xor_sync(ALL_LANES, first, step));
    }
    return {whole, first};
  }
};

template <class T> struct Logits {
  const SampleParams &p;
  Address row;

  DEVICE float operator[](uint32_t token) const {
    return token < p.vocab ? to_f32(global<T>(row + token * p.logits.column_stride)) : -INFINITY;
  }

  // Calls `visit(token, logit)` for this thread's tokens in order, and for a few past the end.
  template <class Visit> DEVICE void for_each(Visit visit) const {
    constexpr int BATCH = 16;
    for (uint32_t first = threadIdx.x; first < p.vocab; first += BATCH * SAMPLE_THREADS) {
      float batch[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = (*this)[first + i * SAMPLE_THREADS];
      UNROLL for (int i = 0; i < BATCH; ++i) visit(first + i * SAMPLE_THREADS, batch[i]);
    }
  }
};

template <class T> DEVICE void summarize(const SampleParams &p) {
  constexpr int EACH = SAMPLE_SLICE / MAP_THREADS;
  const Logits<T> logits{p, row_address(p.logits, blockIdx.x / p.slices)};
  const uint32_t first = blockIdx.x % p.slices * SAMPLE_SLICE + threadIdx.x;
  await_previous_kernel();

  float x[EACH];
  Summary mine = Summary::empty();
  UNROLL for (int i = 0; i < EACH; ++i) x[i] = logits[first + i * MAP_THREADS];
  UNROLL for (int i = EACH - 1; i >= 0; --i) {
    if (x[i] >= mine.softmax.max) mine.softmax.max = x[i], mine.best = first + i * MAP_THREADS;
  }
  UNROLL for (float logit : x) mine.softmax.sum += fast_exp(logit - mine.softmax.max);

  __shared__ Summary of_warp[MAP_THREADS / WARP];
  mine = mine.over_warp();
  if (lane_id() == 0) of_warp[threadIdx.x / WARP] = mine;
  __syncthreads();
  mine = (lane_id() < MAP_THREADS / WARP ? of_warp[lane_id()] : Summary::empty()).over_warp();
  if (threadIdx.x == 0) global<Summary>(p.summaries, blockIdx.x) = mine;
}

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
DEVICE uint32_t cut_off(const Logits<T> &logits, Ranking ranking, uint32_t limit, Amount amount,
                        Wanted wanted) {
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

template <class T> DEVICE void choose(const SampleParams &p) {
  const Logits<T> logits{p, row_address(p.logits, blockIdx.x)};
  await_previous_kernel();
  const float4 settings = p.settings ? global<float4>(p.settings, blockIdx.x) : float4{};
  const float temperature = settings.x, top_p = settings.z;
  const uint32_t top_k = __float_as_uint(settings.y), draw = __float_as_uint(settings.w);

  Summary row = Summary::empty();
  for (uint32_t slice = lane_id(); slice < p.slices; slice += WARP) {
    row = row.merged(global<Summary>(p.summaries, uint64_t(blockIdx.x) * p.slices + slice));
  }
  row = row.over_warp();
  const auto finish = [&](uint32_t token, float logit) {
    const float logprob = logit - row.softmax.max - logf(row.softmax.sum);
    global<uint2>(p.out, blockIdx.x) = {token, __float_as_uint(logprob)};
  };
  const bool sound = row.softmax.sum >= 0.5f;
  if (!sound || temperature == 0.f) {
    if (threadIdx.x == 0) finish(sound ? row.best : 0, sound ? row.softmax.max : NAN);
    return;
  }

  const Ranking ranking{row.softmax.max, 1.f / temperature};
  const auto weight = [&](float logit) { return ranking.weight(logit); };
  uint32_t limit = Ranking::LAST_RANK;
  if (top_k < p.vocab) {
    limit = cut_off(
        logits, ranking, limit, [](float) { return 1ull; }, [&](Weight) { return Weight(top_k); });
  }
  if (top_p < 1.f) {
    limit = cut_off(logits, ranking, limit, weight,
                    [&](Weight all) { return Weight(ceil(all * double(top_p))); });
  }

  const auto kept = [&](float logit) { return ranking.rank(logit) <= limit ? weight(logit) : 0; };
  Weight mine = 0;
  logits.for_each([&](uint32_t, float logit) { mine += kept(logit); });
  const Running sums = running_sum(mine);
  Weight point = __umul64hi(sums.total, Weight(draw) << 32) - sums.before;
  if (point >= mine) return;
  // Past the drawn token `point` wraps around, and stays larger than any weight.
  logits.for_each([&](uint32_t token, float logit) {
    if (point < kept(logit)) finish(token, logit);
    point -= kept(logit);
  });
}

#define SAMPLE_KERNEL(NAME, T, THREADS)                                                            \
  extern "C" __global__ void __launch_bounds__(THREADS)                                            \
      NAME##_##T(const __grid_constant__ SampleParams params) {                                    \
    NAME<T>(params);                                                                               \
  }
#define SAMPLE(T) SAMPLE_KERNEL(summarize, T, MAP_THREADS) SAMPLE_KERNEL(choose, T, SAMPLE_THREADS)
SAMPLE(f32)
SAMPLE(f16)
SAMPLE(bf16)
