// Chooses each token's experts, and their weights.
//
// Contract: as `Router` describes it. Every choice is a different expert that exists, whatever the
// logits are.
// Tiling: a warp has a token, and a lane every 32nd expert. Each choice is one search for the
// largest key.
#include "abi_experts.cuh"
#include "common/reduce.cuh"

constexpr int WARPS = ROUTE_THREADS / WARP;
static_assert(MAX_CHOICES <= WARP && MAX_EXPERT_GROUPS <= WARP && MAX_EXPERTS / WARP <= 32);

struct Candidate {
  float key = -INFINITY;
  int index = MAX_EXPERTS;

  DEVICE bool beats(Candidate other) const {
    return key > other.key || (key == other.key && index < other.index);
  }
  DEVICE Candidate from_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, key, lane), __shfl_sync(ALL_LANES, index, lane)};
  }
};

DEVICE float without_nan(float key) { return isnan(key) ? -INFINITY : key; }

// A bit for each group that may be chosen from.
DEVICE uint32_t best_groups(const RouteParams &p, const float *keys) {
  const int size = p.experts / p.groups, group = lane_id();
  float first = -INFINITY, second = size > 1 ? -INFINITY : 0.f;
  for (int i = 0; i < size && group < p.groups; ++i) {
    const float key = keys[group * size + i];
    if (size > 1) second = fmaxf(second, fminf(first, key));
    first = fmaxf(first, key);
  }
  const Candidate own{without_nan(first + second), group};
  int rank = 0;
  for (int other = 0; other < p.groups; ++other) rank += own.from_lane(other).beats(own);
  return __ballot_sync(ALL_LANES, rank < p.chosen_groups);
}

extern "C" __global__ void __launch_bounds__(ROUTE_THREADS)
    route(const __grid_constant__ RouteParams p) {
  __shared__ float all_scores[WARPS][MAX_EXPERTS], all_keys[WARPS][MAX_EXPERTS];
  const int warp = warp_id(), lane = lane_id(), token = blockIdx.x * WARPS + warp;
  float *const scores = all_scores[warp], *const keys = all_keys[warp];
  await_previous_kernel();
  if (token >= p.tokens) return;

  float largest = -FLT_MAX, sum = 0.f;
  bool spoilt = false;
#pragma unroll 4
  for (int e = lane; e < p.experts; e += WARP) {
    const float logit = keys[e] = element(p.logits, token, e);
    largest = fmaxf(largest, logit), spoilt |= isnan(logit);
  }
  largest = lanes_max(largest), spoilt = __any_sync(ALL_LANES, spoilt);
  for (int e = lane; e < p.experts; e += WARP)
    sum += scores[e] = p.sigmoid ? 1.f / (1.f + expf(-keys[e])) : expf(keys[e] - largest);
  const float share = p.sigmoid ? 1.f : reciprocal_or_zero(lanes_sum(sum));
  const bool by_logit = !p.selection_bias.data && p.groups == 1;
  for (int e = lane; e < p.experts; e += WARP) {
    scores[e] *= share;
    const float bias = p.selection_bias.data ? element(p.selection_bias, 0, e) : 0.f;
    keys[e] = without_nan(by_logit ? keys[e] : scores[e] + bias);
  }
  __syncwarp();

  // A bit for each of the lane's experts that can't be chosen, or has been.
  uint32_t closed = 0;
  if (p.groups > 1) {
    const uint32_t open = best_groups(p, keys);
    for (int e = lane; e < p.experts; e += WARP)
      closed |= (~open >> e / (p.experts / p.groups) & 1) << e / WARP;
  }
  int own = 0;
  for (int choice = 0; choice < p.choices; ++choice) {
    Candidate best;
    for (int e = lane; e < p.experts; e += WARP) {
      if (const Candidate next{keys[e], e}; !(closed >> e / WARP & 1) && next.beats(best))
        best = next;
    }
    UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
      if (const Candidate other = best.from_lane(lane ^ step); other.beats(best)) best = other;
    }
    if (best.index % WARP == lane) closed |= 1u << best.index / WARP;
    if (lane == choice) own = best.index;
  }

  float weight = lane < p.choices ? scores[own] : 0.f;
  if (p.renormalized) weight /= lanes_sum(weight) + 1e-20f;
  if (lane >= p.choices) return;
  if (p.expert_scales.data) weight *= element(p.expert_scales, 0, own);
  const uint64_t pair = uint64_t(token) * p.choices + lane;
  global<uint32_t>(p.chosen, pair) = own;
  global<float>(p.weights, pair) = spoilt ? NAN : weight * p.scale;
}
