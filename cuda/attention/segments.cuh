// Batch invariance for long contexts. Keys are cut into segments at fixed positions, each with a
// softmax of its own, and a row is the fold of its segments from the first to the last. One block
// may then do them in turn, or many side by side, and the bits are the same.
#pragma once
#include "attention/schedule.cuh"
#include "common/reduce.cuh"

// Where the segment that holds `key` ends, or the work does. Without invariance there is one.
DEVICE int segment_end(const AttentionParams &p, const Work &work, int key) {
  if (!p.invariant) return work.end_key;
  return min(work.sequence.segment_start(key) + SEGMENT_KEYS, work.end_key);
}

// One step of that fold. Its roundings are spelled out, so that every kernel has the same.
struct Fold {
  ExpSum softmax;
  float of_earlier, of_next;

  DEVICE Fold(ExpSum earlier, ExpSum next) {
    softmax.max = fmaxf(earlier.max, next.max);
    of_earlier = earlier.factor_to(softmax.max), of_next = next.factor_to(softmax.max);
    softmax.sum = (*this)(earlier.sum, next.sum);
  }
  DEVICE float operator()(float earlier, float next) const {
    return fmaf(next, of_next, __fmul_rn(earlier, of_earlier));
  }
};

// A warp's accumulator (see mma.cuh) over the segments so far. It is volatile so that it lies in
// local memory, as the next segment needs the registers.
template <int TILES> struct EarlierSegments {
  volatile float values[TILES][4], max[2], sum[2];

  // Folds them into the latest segment's result unless that `is_first`. Unless it `is_last`, keeps
  // that and zeroes `out` for the next.
  DEVICE void join(float (&out)[TILES][4], ExpSum (&totals)[2], bool is_first, bool is_last) {
    if (!is_first) {
      const Fold folds[2] = {{{max[0], sum[0]}, totals[0]}, {{max[1], sum[1]}, totals[1]}};
      UNROLL for (int i = 0; i < 4 * TILES; ++i) out[i / 4][i % 4] =
          folds[i % 4 / 2](values[i / 4][i % 4], out[i / 4][i % 4]);
      totals[0] = folds[0].softmax, totals[1] = folds[1].softmax;
    }
    if (is_last) return;
    UNROLL for (int i = 0; i < 4 * TILES; ++i) values[i / 4][i % 4] = out[i / 4][i % 4],
                                                                 out[i / 4][i % 4] = 0.f;
    UNROLL for (int half = 0; half < 2; ++half) max[half] = totals[half].max,
                                                sum[half] = totals[half].sum;
  }
};
