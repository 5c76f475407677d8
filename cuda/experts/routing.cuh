// What the two ways to choose a token's experts share: see `Router`. A warp has one token.
#pragma once
#include "abi_experts.cuh"
#include "common/reduce.cuh"

static_assert(MAX_CHOICES <= WARP && MAX_EXPERTS == 512);

DEVICE float without_nan(float key) { return isnan(key) ? -INFINITY : key; }

// An integer that compares as the key does, and is above INT_MIN. Adding zero turns -0 into +0.
DEVICE int order_of(float key) {
  const int bits = __float_as_int(without_nan(key) + 0.f);
  return bits ^ (bits >> 31 & INT_MAX);
}

// A score is made from its own logit's term, and from the share that a term of one has of all. The
// roundings are spelled out, so that both ways give the same bits.
DEVICE float term_of(const RouteParams &p, float logit, float largest) {
  return expf(p.sigmoid ? -logit : logit - largest);
}

DEVICE float score_of(const RouteParams &p, float term, float share) {
  return p.sigmoid ? __frcp_rn(__fadd_rn(1.f, term)) : __fmul_rn(term, share);
}

// Lane n has the n-th choice and its score. The token is `spoilt` if any of its logits is NaN.
DEVICE float weight_of_choice(const RouteParams &p, int expert, float score, bool spoilt) {
  float weight = lane_id() < p.choices ? score : 0.f;
  if (p.renormalized) weight /= lanes_sum(weight) + 1e-20f;
  if (p.expert_scales.data) weight *= element(p.expert_scales, 0, expert);
  return spoilt ? NAN : weight * p.scale;
}
