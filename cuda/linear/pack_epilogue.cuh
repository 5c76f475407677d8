// The epilogue for N neighbouring rows of one token after another, with the bits of epilogue.cuh,
// or of gating.cuh if MAPPED.
//
// A block of a GEMM leaves the tensor cores idle while it writes. So this chooses the activation
// once for a pack, and loads each addend before it is needed.
#pragma once
#include "common/vec.cuh"
#include "experts/gating.cuh"
#include "linear/epilogue.cuh"

template <class T, int N, bool MAPPED> class PackEpilogue {
  using Halves = Pack<T, N>;
  const LinearParams &p;
  const int row;
  Halves bias = {}, residual = {};
  float2 expert_biases[N] = {};

  DEVICE bool is_whole(Address data, uint64_t token_stride) const {
    return row + N <= p.rows && (data | token_stride) % Halves::BYTES == 0;
  }

  DEVICE Halves read(const Rows &addend, int token) const {
    const Address first = addend.data + token * addend.outer_stride;
    if (addend.column_stride == sizeof(T) && is_whole(addend.data, addend.outer_stride))
      return Halves::load(first + uint64_t(row) * sizeof(T));
    return Halves::of([&](int j) {
      return to_f32(global<T>(first + uint32_t(min(row + j, p.rows - 1)) * addend.column_stride));
    });
  }

public:
  // `row` is the first of the N rows, and a multiple of N.
  DEVICE PackEpilogue(const LinearParams &p, int row) : p(p), row(row) {}

  DEVICE void load_biases(uint32_t expert) {
    if (!MAPPED && p.bias.data) bias = read(p.bias, 0);
    if (MAPPED && p.map.gating.biases[0].data) {
      UNROLL for (int j = 0; j < N; ++j) expert_biases[j] =
          biases_of(p.map.gating, expert, min(row + j, p.rows - 1));
    }
  }

  DEVICE void load_residual(int token) {
    if (!MAPPED && p.residual.data) residual = read(p.residual, token);
  }

  DEVICE void write(int token, Pack<f32, N> products, Pack<f32, N> up) const {
    Halves values;
    if constexpr (MAPPED) {
      with_gating(p.map.gating, p.activation, [&](auto gated) {
        values = Halves::of([&](int j) {
          return gated(products[j] + expert_biases[j].x, up[j] + expert_biases[j].y);
        });
      });
    } else {
      UNROLL for (int j = 0; j < N; ++j) products.words[j] += bias[j];
      with_activation(p.activation, [&](auto activated) {
        products = Pack<f32, N>::of([&](int j) { return activated(products[j]); });
      });
      values = Halves::of([&](int j) { return fmaf(products[j], up[j], residual[j]); });
    }
    const Address to = Output<T>::address(p, token, row);
    if (is_whole(p.out, p.out_stride)) return values.store(to);
    UNROLL for (int j = 0; j < N; ++j) {
      if (row + j < p.rows) global<T>(to, j) = from_f32<T>(values[j]);
    }
  }
};
