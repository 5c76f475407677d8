// The activations besides SiLU, and choosing one at run time.
#pragma once
#include "common/numeric.cuh"

// 0.5 (1 + tanh(u)) is sigmoid(2u), which doesn't cancel for negative x.
DEVICE float gelu_tanh(float x) {
  constexpr float TWICE_SQRT_2_OVER_PI = 1.5957691216057308f;
  return x * sigmoid(TWICE_SQRT_2_OVER_PI * x * (1.f + 0.044715f * x * x));
}

DEVICE float gelu_erf(float x) { return 0.5f * x * (1.f + erff(x * 0.7071067811865476f)); }

DEVICE float quick_gelu(float x) { return x * sigmoid(1.702f * x); }

// Calls `use` with the activation as a function, so that many elements share one branch.
template <class Use> DEVICE auto with_activation(uint32_t activation, Use use) {
  if (activation == ACTIVATION_SUM) return use([](float x) { return x; });
  if (activation == ACTIVATION_SILU) return use([](float x) { return silu(x); });
  if (activation == ACTIVATION_GELU_TANH) return use([](float x) { return gelu_tanh(x); });
  if (activation == ACTIVATION_GELU_ERF) return use([](float x) { return gelu_erf(x); });
  if (activation == ACTIVATION_RELU) return use([](float x) { return fmaxf(x, 0.f); });
  if (activation == ACTIVATION_SIGMOID) return use([](float x) { return sigmoid(x); });
  return use([](float x) { return quick_gelu(x); });
}

DEVICE float activate(uint32_t activation, float x) {
  return with_activation(activation, [&](auto activated) { return activated(x); });
}
