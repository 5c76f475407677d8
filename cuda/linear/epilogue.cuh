// What a linear layer adds to its product, and where the result goes.
#pragma once
#include "common/index.cuh"

template <class T> DEVICE float read_addend(const Rows &addend, int token, int row) {
  return to_f32(global<T>(addend.data + token * addend.outer_stride + row * addend.column_stride));
}

template <class T> DEVICE float bias_and_residual(const LinearParams &p, int token, int row) {
  return (p.bias.data ? read_addend<T>(p.bias, token, row) : 0.f) +
         (p.residual.data ? read_addend<T>(p.residual, token, row) : 0.f);
}

template <class T> DEVICE void write_output(const LinearParams &p, int token, int row, float y) {
  global<T>(p.out, uint64_t(token) * p.rows + row) = from_f32<T>(y);
}
