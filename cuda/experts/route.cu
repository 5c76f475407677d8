// Chooses each token's experts, and their weights.
//
// Contract: as `Router` describes it. Every choice is a different expert that exists, whatever the
// logits are.
// Tiling: a warp has a token, and a lane every 32nd expert, in up to SLOTS registers. Each choice
// is one search for the largest key.
#include "experts/routing.cuh"

constexpr int WARPS = ROUTE_THREADS / WARP;
static_assert(MAX_EXPERT_GROUPS <= WARP);

// The order of an expert that can't be chosen.
constexpr int CLOSED = INT_MIN;

// A bit for each group that may be chosen from.
DEVICE uint32_t best_groups(const RouteParams &p, const float *keys) {
  const int size = p.experts / p.groups, group = lane_id();
  float first = -INFINITY, second = size > 1 ? -INFINITY : 0.f;
  for (int i = 0; i < size && group < p.groups; ++i) {
    const float key = keys[group * size + i];
    if (size > 1) second = fmaxf(second, fminf(first, key));
    first = fmaxf(first, key);
  }
  const int own = order_of(first + second);
  int rank = 0;
  for (int other = 0; other < p.groups; ++other) {
    const int theirs = __shfl_sync(ALL_LANES, own, other);
    rank += theirs > own || (theirs == own && other < group);
  }
  return __ballot_sync(ALL_LANES, rank < p.chosen_groups);
}

// Lane n gets the n-th choice.
template <int SLOTS> DEVICE int choose(int (&orders)[SLOTS], int choices) {
  int own = 0;
#pragma unroll 1
  for (int choice = 0; choice < choices; ++choice) {
    int best = orders[0], slot = 0;
    UNROLL for (int i = 1; i < SLOTS; ++i) slot = orders[i] > best ? i : slot,
                                           best = max(best, orders[i]);
    const int expert = slot * WARP + lane_id();
    const int winner = -warp_max(best == warp_max(best) ? -expert : -MAX_EXPERTS);
    UNROLL for (int i = 0; i < SLOTS; ++i) orders[i] =
        i * WARP + lane_id() == winner ? CLOSED : orders[i];
    if (lane_id() == choice) own = winner;
  }
  return own;
}

template <int SLOTS> DEVICE void route(const RouteParams &p) {
  __shared__ float all_scores[WARPS][SLOTS * WARP], all_keys[WARPS][SLOTS * WARP];
  const int warp = warp_id(), lane = lane_id(), token = blockIdx.x * WARPS + warp;
  float *const scores = all_scores[warp], *const keys = all_keys[warp];
  // With a few tokens, idle blocks stay resident until the next kernel's blocks have been placed:
  // see `Grid::paired`.
  if (p.tokens <= FEW_TOKENS) release_next_kernel();
  await_previous_kernel();
  if (token >= p.tokens) return;

  const auto exists = [&](int i) { return i * WARP + lane < p.experts; };
  const auto read = [&](float(&to)[SLOTS], const Numbers &from, int row) {
    UNROLL for (int i = 0; i < SLOTS; ++i) to[i] =
        element(from, row, min(i * WARP + lane, p.experts - 1));
  };
  float logits[SLOTS], biases[SLOTS] = {}, terms[SLOTS], largest = -FLT_MAX, sum = 0.f;
  read(logits, p.logits, token);
  if (p.selection_bias.data) read(biases, p.selection_bias, 0);
  bool spoilt = false;
  UNROLL for (float logit : logits) largest = fmaxf(largest, logit), spoilt |= isnan(logit);
  largest = lanes_max(largest), spoilt = __any_sync(ALL_LANES, spoilt);
  UNROLL for (int i = 0; i < SLOTS; ++i) {
    terms[i] = term_of(p, logits[i], largest);
    sum = __fadd_rn(sum, exists(i) ? terms[i] : 0.f);
  }
  const float share = reciprocal_or_zero(lanes_sum(sum));
  const bool by_logit = !p.selection_bias.data && p.groups == 1;
  int orders[SLOTS];
  UNROLL for (int i = 0; i < SLOTS; ++i) {
    const float score = score_of(p, terms[i], share);
    const float key = without_nan(by_logit ? logits[i] : score + biases[i]);
    scores[i * WARP + lane] = score, keys[i * WARP + lane] = key;
    orders[i] = exists(i) ? order_of(key) : CLOSED;
  }
  __syncwarp();
  if (p.groups > 1) {
    const uint32_t open = best_groups(p, keys);
    UNROLL for (int i = 0; i < SLOTS; ++i) {
      if (exists(i) && !(open >> (i * WARP + lane) / (p.experts / p.groups) & 1))
        orders[i] = CLOSED;
    }
  }

  const int own = choose(orders, p.choices);
  const float weight = weight_of_choice(p, own, scores[own], spoilt);
  if (lane >= p.choices) return;
  const uint64_t pair = uint64_t(token) * p.choices + lane;
  global<uint32_t>(p.chosen, pair) = own;
  global<float>(p.weights, pair) = weight;
}

#define KERNEL(EXPERTS)                                                                            \
  extern "C" __global__ void __launch_bounds__(ROUTE_THREADS)                                      \
      route_##EXPERTS(const __grid_constant__ RouteParams params) {                                \
    route<EXPERTS / WARP>(params);                                                                 \
  }
KERNEL(128)
KERNEL(256)
KERNEL(512)
