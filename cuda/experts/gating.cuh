// What an expert does between its products: see `Gating`.
#pragma once
#include "common/activations.cuh"
#include "common/index.cuh"

// The gate's and up's.
DEVICE float2 biases_of(const Gating &gating, uint32_t expert, uint32_t row) {
  if (!gating.biases[0].data) return {};
  return {element(gating.biases[0], expert, row), element(gating.biases[1], expert, row)};
}

// Calls `use` with the gating as a function of the gate and of up.
template <class Use> DEVICE auto with_gating(const Gating &gating, uint32_t activation, Use use) {
  const float limit = gating.limit;
  if (limit == 0.f) {
    return with_activation(activation, [&](auto activated) {
      return use([&](float gate, float up) { return activated(gate) * up; });
    });
  }
  return use([&](float gate, float up) {
    // Unlike fminf, these keep a NaN.
    gate = gate > limit ? limit : gate, up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return gate * sigmoid(gating.alpha * gate) * (up + 1.f);
  });
}

DEVICE float gated(const Gating &gating, uint32_t activation, float gate, float up) {
  return with_gating(gating, activation, [&](auto gated) { return gated(gate, up); });
}
