// SiLU, the GELUs, ReLU and the sigmoid, alone or as the gate of a product, and the soft cap.
//
// Contract: out = activation(gate), times up if there is one; or with ACTIVATION_SUM, gate plus up.
// Inputs have any strides, and the output is contiguous. One form takes a gate in bf16 where the
// rest is in f32.
// Tiling: a block takes consecutive packs of the output; a thread loads all of its ACTIVATION_PACKS
// before it computes any.
#include "common/activations.cuh"
#include "common/index.cuh"
#include "common/sync.cuh"
#include "common/vec.cuh"

template <class T, int N, class Gate = T> DEVICE void activation(const ActivationParams &p) {
  using Values = Pack<T, N>;
  const uint64_t first = uint64_t(blockIdx.x) * MAP_THREADS * ACTIVATION_PACKS + threadIdx.x;
  Address gate_at[ACTIVATION_PACKS], up_at[ACTIVATION_PACKS];
  UNROLL for (int i = 0; i < ACTIVATION_PACKS; ++i) {
    // Threads past the end read the last pack again, which spares the loads a branch.
    const uint64_t pack = min(first + i * MAP_THREADS, p.packs - 1);
    const uint64_t row = divide(pack, p.packs_per_row), column = pack - row * p.packs_per_row.value;
    gate_at[i] = row_address(p.gate, row) + column * pack_stride<Gate, N>(p.gate.column_stride);
    up_at[i] = row_address(p.up, row) + column * pack_stride<T, N>(p.up.column_stride);
  }
  await_previous_kernel();

  Pack<Gate, N> gate[ACTIVATION_PACKS];
  Values up[ACTIVATION_PACKS];
  UNROLL for (int i = 0; i < ACTIVATION_PACKS; ++i) {
    gate[i] = Pack<Gate, N>::load(gate_at[i]);
    up[i] = Values::of([&](int) { return p.activation == ACTIVATION_SUM ? -0.f : 1.f; });
    if (p.up.data) up[i] = Values::load(up_at[i]);
  }

  const auto finish = [&](auto function) {
    UNROLL for (int i = 0; i < ACTIVATION_PACKS; ++i) {
      const uint64_t pack = first + i * MAP_THREADS;
      const auto result = Values::of([&](int j) { return function(gate[i][j], up[i][j]); });
      if (pack < p.packs) result.store(p.out + pack * Values::BYTES);
    }
  };
  if (p.activation == ACTIVATION_SILU)
    finish([](float x, float y) { return silu(x) * y; });
  else if (p.activation == ACTIVATION_SUM)
    finish([](float x, float y) { return x + y; });
  else if (p.activation == ACTIVATION_SOFT_CAP)
    finish([&](float x, float) { return p.soft_cap * tanhf(x * (1.f / p.soft_cap)); });
  else if (p.activation == ACTIVATION_SIGMOID)
    // In f32 this gives candle-nn's bits.
    finish([](float x, float y) {
      return (sizeof(T) == 4 ? 1.f / (1.f + expf(-x)) : sigmoid(x)) * y;
    });
  else if (p.activation == ACTIVATION_RELU)
    finish([](float x, float y) { return fmaxf(x, 0.f) * y; });
  else if (p.activation == ACTIVATION_QUICK_GELU)
    finish([](float x, float y) { return quick_gelu(x) * y; });
  else if (p.activation == ACTIVATION_GELU_ERF)
    finish([](float x, float y) { return gelu_erf(x) * y; });
  else
    finish([](float x, float y) { return gelu_tanh(x) * y; });
}

PACKED_KERNELS(activation, ActivationParams, MAP_THREADS)

template <class T, int N> DEVICE void activation_of_bf16(const ActivationParams &p) {
  activation<T, N, bf16>(p);
}
PACKED_KERNELS_OF(activation_of_bf16, ActivationParams, MAP_THREADS, f32)
