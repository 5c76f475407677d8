// RoPE from the caller's cosine and sine tables.
//
// Contract: row r of x is rotated by row r of cos and sin, which the host has broadcast to x's
// rows. Inputs have any strides, and the output is contiguous.
// Tiling: one unit (see rotary.cuh) a thread.
#include "common/index.cuh"
#include "common/rotary.cuh"
#include "common/sync.cuh"
#include "common/vec.cuh"

template <class T, int N> DEVICE void rope(const RopeParams &p) {
  using Values = Pack<T, N>;
  const uint64_t index = uint64_t(blockIdx.x) * MAP_THREADS + threadIdx.x;
  const uint64_t units = p.units_per_row.value;
  const uint64_t row = divide(index, p.units_per_row), unit = index - row * units;
  const Address x_row = row_address(p.x, row);
  const Address cos_at = row_address(p.cos, row) + unit * pack_stride<T, N>(p.cos.column_stride);
  const Address sin_at = row_address(p.sin, row) + unit * pack_stride<T, N>(p.sin.column_stride);
  await_previous_kernel();
  if (index >= p.units) return;

  float x[2 * N];
  UNROLL for (int side = 0; side < 2; ++side) {
    const uint64_t pack = unit_pack(unit, side, units, p.interleaved);
    const auto values = Values::load(x_row + pack * pack_stride<T, N>(p.x.column_stride));
    UNROLL for (int j = 0; j < N; ++j) x[side * N + j] = values[j];
  }
  Angles<T, N>{Values::load(cos_at), Values::load(sin_at)}.rotate(x, p.interleaved);
  UNROLL for (int side = 0; side < 2; ++side) {
    const uint64_t pack = row * 2 * units + unit_pack(unit, side, units, p.interleaved);
    Values::of([&](int j) { return x[side * N + j]; }).store(p.out + pack * Values::BYTES);
  }
}

PACKED_KERNELS(rope, RopeParams, MAP_THREADS)
