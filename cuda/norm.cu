// RMSNorm and LayerNorm, alone or with a residual.
//
// Contract: out = y / rms(y) * (weight + offset), or for LayerNorm (y - mean) / deviation * weight
// + bias. y is x, or with a residual BEFORE, x + residual, which is rounded and also goes to
// sum_out. A residual AFTER is added to the rounded result. Inputs have any strides, and outputs
// are contiguous.
// Tiling: a RowTiling. A row stays in registers between its one read and its one write.
#include "common/reduce.cuh"
#include "common/vec.cuh"

enum Residual { NONE, BEFORE, AFTER };

template <class T, int N, Residual RESIDUAL, bool CENTER>
DEVICE void normalize(const NormParams &p) {
  using Values = Pack<T, N>;
  constexpr int PACKS = CENTER && !RESIDUAL ? LAYER_NORM_PACKS : NORM_PACKS;
  const RowShare<PACKS> share(p.tiling);
  const Address x_row = row_address(p.x, share.row);
  const Address residual_row = RESIDUAL ? row_address(p.residual, share.row) : 0;
  // Addresses are a good part of the work, so all of a thread's in one row follow from the first.
  const auto load = [&](Values &to, Address row, uint64_t stride, int i) {
    const uint64_t step = pack_stride<T, N>(stride);
    if (share.has(i))
      to = Values::load(row + share.first_pack * step + uint32_t(i * share.threads) * step);
  };
  // With few rows, no other block has brought the weight into the cache yet.
  if (share.row == 0 && p.weight.data) {
    UNROLL for (int i = 0; i < PACKS; ++i) {
      if (share.has(i))
        prefetch_line(p.weight.data + share.pack(i) * pack_stride<T, N>(p.weight.stride));
    }
  }
  await_previous_kernel();

  Values x[PACKS] = {}, addend[PACKS] = {};
  UNROLL for (int i = 0; i < PACKS; ++i) {
    // LayerNorm's weights are read late, and so must stay in the L1 cache.
    if constexpr (N > 1 && PACKS > NORM_PACKS) {
      if (share.has(i))
        x[i] = Values::stream(x_row + share.first_pack * PACK_BYTES +
                              uint32_t(i * share.threads) * PACK_BYTES);
    } else {
      load(x[i], x_row, p.x.column_stride, i);
    }
    if (RESIDUAL) load(addend[i], residual_row, p.residual.column_stride, i);
  }

  Moments row = Moments::empty();
  UNROLL for (int i = 0; i < PACKS; ++i) {
    if constexpr (RESIDUAL == BEFORE) {
      x[i] = Values::of([&](int j) { return x[i][j] + addend[i][j]; });
      if (share.has(i) && p.tiling.phase != PHASE_MEASURE)
        x[i].store(p.sum_out + share.output_pack(i) * Values::BYTES);
    }
    UNROLL for (int j = 0; j < N; ++j) row.squares += x[i][j] * x[i][j];
  }
  if constexpr (CENTER) row = moments(share, x);
  Values weight[PACKS] = {}, bias[PACKS] = {};
  const auto load_factors = [&](int i) {
    if (CENTER || p.weight.data) load(weight[i], p.weight.data, p.weight.stride, i);
    if (CENTER && p.bias.data) load(bias[i], p.bias.data, p.bias.column_stride, i);
  };
  // If there are registers for them, the weights travel while the row is reduced.
  constexpr int EARLY = PACKS > NORM_PACKS ? 2 : PACKS;
  UNROLL for (int i = 0; i < PACKS; ++i) {
    x[i].forget_unpacked();
    if (i < EARLY) load_factors(i);
  }
  if constexpr (CENTER)
    row = share.reduce(row);
  else
    row.squares = share.reduce(Sum{row.squares}).sum;
  if (p.tiling.phase == PHASE_MEASURE) return;

  if (CENTER && !p.removes_mean) row = {row.count, 0.f, row.squares_around(0.f)};
  const Address out = p.out + share.output_pack(0) * Values::BYTES;
  const float scale = inverse_rms(row.squares, p.tiling.packs * N, p.weight.eps);
  UNROLL for (int i = 0; i < PACKS; ++i) {
    if (!share.has(i)) break;
    if (i + EARLY < PACKS) load_factors(i + EARLY);
    Values::of([&](int j) {
      if (CENTER) return (x[i][j] - row.mean) * scale * weight[i][j] + bias[i][j];
      const float y = x[i][j] * scale * (weight[i][j] + p.weight.offset);
      return RESIDUAL == AFTER ? rounded_to<T>(y) + addend[i][j] : y;
    }).store(out + uint32_t(i * share.threads * Values::BYTES));
  }
}

#define NORM(NAME, THREADS, ...)                                                                   \
  template <class T, int N> DEVICE void NAME(const NormParams &p) {                                \
    normalize<T, N, __VA_ARGS__>(p);                                                               \
  }                                                                                                \
  PACKED_KERNELS(NAME, NormParams, THREADS)
NORM(rms_norm, ROW_MAX_THREADS, NONE, false)
NORM(add_rms_norm, ROW_MAX_THREADS, BEFORE, false)
NORM(rms_norm_add, ROW_MAX_THREADS, AFTER, false)
// The launch bound is three times the usual block's size, which limits registers so that three
// blocks fit a multiprocessor.
NORM(layer_norm, 3 * LAYER_NORM_THREADS / 2, NONE, true)
NORM(add_layer_norm, ROW_MAX_THREADS, BEFORE, true)
