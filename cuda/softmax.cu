// Softmax over the last dimension.
//
// Contract: out = exp(x - max) / sum, contiguous, from x of any strides. A row of -inf gives zeros.
// Tiling: a RowTiling. Each thread exponentiates against its own maximum and corrects afterwards,
// which needs one exponential an element and one reduction a row.
#include "common/reduce.cuh"
#include "common/vec.cuh"

template <class T, int N> DEVICE void softmax(const SoftmaxParams &p) {
  using Values = Pack<T, N>;
  const RowShare share(p.tiling);
  const Address row = row_address(p.x, share.row);
  await_previous_kernel();

  Values x[ROW_PACKS];
  UNROLL for (int i = 0; i < ROW_PACKS; ++i) {
    x[i] = Values::of([](int) { return -INFINITY; });
    if (share.has(i))
      x[i] = Values::load(row + share.pack(i) * pack_stride<T, N>(p.x.column_stride));
  }

  ExpSum mine = ExpSum::empty();
  UNROLL for (int i = 0; i < ROW_PACKS * N; ++i) mine.max = fmaxf(mine.max, x[i / N][i % N]);
  float terms[ROW_PACKS * N];
  UNROLL for (int i = 0; i < ROW_PACKS * N; ++i) {
    terms[i] = fast_exp(x[i / N][i % N] - mine.max);
    mine.sum += terms[i];
  }
  const ExpSum whole = share.reduce(mine);
  if (p.tiling.phase == PHASE_MEASURE) return;

  const float scale = mine.factor_to(whole.max) * reciprocal_or_zero(whole.sum);
  UNROLL for (int i = 0; i < ROW_PACKS; ++i) {
    if (!share.has(i)) continue;
    Values::of([&](int j) { return terms[i * N + j] * scale; })
        .store(p.out + share.output_pack(i) * Values::BYTES);
  }
}

PACKED_KERNELS(softmax, SoftmaxParams, ROW_MAX_THREADS)
