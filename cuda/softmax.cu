// Softmax over the last dimension.
//
// Contract: out = exp(x - max) / sum, contiguous, from x of any strides. A row of -inf gives zeros.
// Tiling: a RowTiling. Each thread sums against its own maximum, so a row needs one reduction. The
// exponentials are taken twice: keeping them would halve the bytes that a block has in flight.
#include "common/reduce.cuh"
#include "common/vec.cuh"

template <class T, int N> DEVICE void softmax(const SoftmaxParams &p) {
  using Values = Pack<T, N>;
  const RowShare<SOFTMAX_PACKS> share(p.tiling);
  const Address row = row_address(p.x, share.row);
  await_previous_kernel();

  Values x[SOFTMAX_PACKS];
  UNROLL for (int i = 0; i < SOFTMAX_PACKS; ++i) {
    x[i] = Values::of([](int) { return -INFINITY; });
    if (share.has(i))
      x[i] = Values::load(row + share.pack(i) * pack_stride<T, N>(p.x.column_stride));
  }

  ExpSum mine = ExpSum::empty();
  UNROLL for (Values &pack : x) {
    UNROLL for (int j = 0; j < N; ++j) mine.max = fmaxf(mine.max, pack[j]);
    pack.forget_unpacked();
  }
  UNROLL for (Values &pack : x) {
    UNROLL for (int j = 0; j < N; ++j) mine.sum += fast_exp(pack[j] - mine.max);
    pack.forget_unpacked();
  }
  const ExpSum whole = share.reduce(mine);
  if (p.tiling.phase == PHASE_MEASURE) return;

  const float scale = reciprocal_or_zero(whole.sum);
  UNROLL for (int i = 0; i < SOFTMAX_PACKS; ++i) {
    if (!share.has(i)) continue;
    Values::of([&](int j) {
      return fast_exp(x[i][j] - whole.max) * scale;
    }).store(p.out + share.output_pack(i) * Values::BYTES);
  }
}

PACKED_KERNELS(softmax, SoftmaxParams, ROW_MAX_THREADS)
