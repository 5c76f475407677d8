// adaLN: a LayerNorm in which each row has its own scale and shift.
//
// Contract: out = (x - mean) / deviation * (1 + scale) + shift. Inputs have any strides, and the
// output is contiguous.
// Tiling: a RowTiling. A row stays in registers between its one read and its one write.
// Neighbouring rows mostly share their scale and shift, which then come from the L1 cache.
#include "common/reduce.cuh"

template <class T, int N> DEVICE void ada_layer_norm(const AdaLayerNormParams &p) {
  using Values = Pack<T, N>;
  // There are registers for the factors of so many packs, beside x.
  constexpr int PACKS = ADA_LAYER_NORM_PACKS, EARLY = 2;
  const RowShare<PACKS> share(p.tiling);
  const auto first_of = [&](const Rows &rows) {
    return row_address(rows, share.row) + share.first_pack * pack_stride<T, N>(rows.column_stride);
  };
  const auto offset = [&](const Rows &rows, int i) {
    return uint32_t(i * share.threads) * pack_stride<T, N>(rows.column_stride);
  };
  const Address x_at = first_of(p.x);
  await_previous_kernel();

  Values x[PACKS] = {}, scale[PACKS] = {}, shift[PACKS] = {};
  UNROLL for (int i = 0; i < PACKS; ++i) {
    if (share.has(i)) x[i] = Values::stream(x_at + offset(p.x, i));
  }
  const Address scale_at = first_of(p.scale), shift_at = first_of(p.shift);
  const auto load_factors = [&](int i) {
    if (!share.has(i)) return;
    scale[i] = Values::load(scale_at + offset(p.scale, i));
    shift[i] = Values::load(shift_at + offset(p.shift, i));
  };
  Moments row = moments(share, x);
  UNROLL for (int i = 0; i < PACKS; ++i) {
    x[i].forget_unpacked();
    if (i < EARLY) load_factors(i);
  }
  row = share.reduce(row);
  if (p.tiling.phase == PHASE_MEASURE) return;

  const Address out = p.out + share.output_pack(0) * Values::BYTES;
  const float gain = rsqrtf(__fdividef(row.squares, float(p.tiling.packs * N)) + p.eps);
  UNROLL for (int i = 0; i < PACKS; ++i) {
    if (!share.has(i)) break;
    if (i + EARLY < PACKS) load_factors(i + EARLY);
    Values::of([&](int j) {
      const float y = (x[i][j] - row.mean) * gain;
      return fmaf(y, scale[i][j], y + shift[i][j]);
    }).store(out + uint32_t(i * share.threads * Values::BYTES));
  }
}

PACKED_KERNELS(ada_layer_norm, AdaLayerNormParams, ROW_MAX_THREADS)
