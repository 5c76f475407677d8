// RMSNorm, alone or after a residual addition.
//
// Contract: sum_out = x + residual, rounded; out = that (or x) / sqrt(mean(square) + eps) *
// (weight + offset). Inputs have any strides, and outputs are contiguous.
// Tiling: a RowTiling. A row stays in registers between its one read and its one write.
#include "common/reduce.cuh"
#include "common/vec.cuh"

template <class T, int N, bool ADD> DEVICE void normalize(const NormParams &p) {
  using Values = Pack<T, N>;
  const RowShare<NORM_PACKS> share(p.tiling);
  const Address x_row = row_address(p.x, share.row);
  const Address residual_row = ADD ? row_address(p.residual, share.row) : 0;
  await_previous_kernel();

  Values x[NORM_PACKS] = {}, residual[NORM_PACKS] = {};
  UNROLL for (int i = 0; i < NORM_PACKS; ++i) {
    if (!share.has(i)) continue;
    x[i] = Values::load(x_row + share.pack(i) * pack_stride<T, N>(p.x.column_stride));
    if constexpr (ADD) {
      const uint64_t stride = pack_stride<T, N>(p.residual.column_stride);
      residual[i] = Values::load(residual_row + share.pack(i) * stride);
    }
  }

  float squares = 0.f;
  UNROLL for (int i = 0; i < NORM_PACKS; ++i) {
    if constexpr (ADD) {
      x[i] = Values::of([&](int j) { return x[i][j] + residual[i][j]; });
      if (share.has(i) && p.tiling.phase != PHASE_MEASURE)
        x[i].store(p.sum_out + share.output_pack(i) * Values::BYTES);
    }
    UNROLL for (int j = 0; j < N; ++j) squares += x[i][j] * x[i][j];
  }
  // The weights travel while the row is reduced.
  Values weight[NORM_PACKS] = {};
  UNROLL for (int i = 0; i < NORM_PACKS; ++i) {
    x[i].forget_unpacked();
    const uint64_t stride = pack_stride<T, N>(p.weight.stride);
    if (share.has(i)) weight[i] = Values::load(p.weight.data + share.pack(i) * stride);
  }
  squares = share.reduce(Sum{squares}).sum;
  if (p.tiling.phase == PHASE_MEASURE) return;

  const float scale = rsqrtf(__fdividef(squares, float(p.tiling.packs * N)) + p.weight.eps);
  UNROLL for (int i = 0; i < NORM_PACKS; ++i) {
    if (!share.has(i)) continue;
    Values::of([&](int j) {
      return x[i][j] * scale * (weight[i][j] + p.weight.offset);
    }).store(p.out + share.output_pack(i) * Values::BYTES);
  }
}

template <class T, int N> DEVICE void rms_norm(const NormParams &p) { normalize<T, N, false>(p); }

template <class T, int N> DEVICE void add_rms_norm(const NormParams &p) {
  normalize<T, N, true>(p);
}

PACKED_KERNELS(rms_norm, NormParams, ROW_MAX_THREADS)
PACKED_KERNELS(add_rms_norm, NormParams, ROW_MAX_THREADS)
