// What every linear kernel does with its products: activation(W x + bias) + residual, or if it is
// gated, activation(W x) * (U x).
#pragma once
#include "abi_linear.cuh"
#include "common/activations.cuh"
#include "common/index.cuh"

DEVICE bool is_gated(const LinearParams &p) { return p.weights[1]; }

// The start of a block's row `local`, or of the tile of UNIT rows that holds it. The block's
// `outputs` rows are followed by as many of up's, if it is gated. Rows past the end repeat the
// last.
template <int UNIT = 1>
DEVICE Address weight_address(const LinearParams &p, int first_output, int outputs, int local) {
  const bool up = local >= outputs;
  const uint32_t row = min(first_output + local - (up ? outputs : 0), p.rows - 1);
  return (up ? p.weights[1] : p.weights[0]) +
         row / UNIT * (up ? p.weight_strides[1] : p.weight_strides[0]);
}

// One element of the result. Making it starts to load its addends, so do that early.
template <class T> struct Output {
  // They stay as loaded, because converting them here would wait for the loads.
  T bias = {}, residual = {};

  Output() = default;
  DEVICE Output(const LinearParams &p, int token, int row)
      : bias(read(p.bias, token, row)), residual(read(p.residual, token, row)) {}

  // `up` is 1 unless the layer is gated.
  DEVICE float value(const LinearParams &p, float product, float up) const {
    return fmaf(activate(p.activation, product + to_f32(bias)), up, to_f32(residual));
  }

  static DEVICE Address address(const LinearParams &p, int token, int row) {
    return p.out + token * p.out_stride + uint64_t(row) * sizeof(T);
  }
  DEVICE void write(const LinearParams &p, int token, int row, float product, float up) const {
    global<T>(address(p, token, row)) = from_f32<T>(value(p, product, up));
  }

private:
  static DEVICE T read(const Rows &addend, int token, int row) {
    if (!addend.data) return {};
    return global<T>(addend.data + token * addend.outer_stride + row * addend.column_stride);
  }
};
