// From a tile of raw scores to unnormalised probabilities, in an accumulator's layout (mma.cuh).
#pragma once
#include "attention/adjustments.cuh"
#include "common/reduce.cuh"

// The running softmax of a lane's two rows, in a slab of 16.
//
// Plain scores stay unscaled, and one fused multiply-add takes each to its exponent; that needs a
// positive scale. The references of ADJUSTED scores are scaled. Far from zero they are subtracted
// exactly, as a mask may be as low as -FLT_MAX.
template <bool ADJUSTED> struct OnlineSoftmax {
  // A row's reference point follows its maximum only once that is this many powers of two ahead.
  // Probabilities then reach 256, which f16 holds, and most steps skip the rescaling.
  static constexpr float SLACK = 8.f;

  float reference[2] = {-FLT_MAX, -FLT_MAX};
  // The sums cover only this lane's columns.
  float sum[2] = {};
  // The factor by which the output must be rescaled after the latest step.
  float factor[2];

  // Replaces scores by probabilities. Returns whether any row of the warp must be rescaled by
  // `factor`.
  template <int TILES>
  DEVICE bool step(const AttentionParams &p, const Work &work, int first_row, int first_key,
                   float (&scores)[TILES][4]) {
    return step(p, work, first_row, first_key, scores,
                adjustments<8 * TILES, true>(p, work, first_key));
  }

  template <int KEYS, bool ANY_MASK>
  static DEVICE auto adjustments(const AttentionParams &p, const Work &work, int first_key) {
    using Result = Adjustments<KEYS, ANY_MASK>;
    return ADJUSTED ? Result(p, work, first_key) : Result();
  }

  // The same, with the tile's `adjustments` made beforehand.
  template <int TILES, class Adjustments>
  DEVICE bool step(const AttentionParams &p, const Work &work, int first_row, int first_key,
                   float (&scores)[TILES][4], Adjustments adjustments) {
    // The factors that convert a score to the references' units, and those units to a base-2
    // exponent.
    float gain = ADJUSTED ? adjustments.apply(p, work, first_row, first_key, scores) : 1.f;
    const float to_exponent = ADJUSTED ? LOG2_E : p.scale * LOG2_E;
    if (first_key < work.first_common_key || first_key + 8 * TILES > work.end_common_key)
      hide_invisible(p, work, first_row, first_key, scores);

    factor[0] = factor[1] = 1.f;
    const float slack = __fdividef(SLACK, to_exponent);
    const bool moves =
        !surely_within(scores, gain, slack) && follow_maximum(scores, gain, slack, to_exponent);

    const float farthest = fmaxf(fabsf(reference[0]), fabsf(reference[1]));
    const bool subtracts = ADJUSTED && (p.invariant || __any_sync(ALL_LANES, farthest > 256.f));
    if (subtracts) {
      each_score(scores, [&](float &score, int half, int) {
        score = __fmul_rn(score, gain) - reference[half];
      });
      gain = 1.f;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const float from = reference[half];
      const float offset = subtracts || from == -FLT_MAX ? 0.f : -from * to_exponent;
      float sums[2] = {sum[half] * factor[half], 0.f};
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        float &score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, gain * to_exponent, offset));
        sums[i % 2] += score;
      }
      sum[half] = sums[0] + sums[1];
    }
    return moves;
  }

  DEVICE void totals(const AttentionParams &p, ExpSum (&rows)[2]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const bool scaled = ADJUSTED || reference[half] == -FLT_MAX;
      rows[half] = {scaled ? reference[half] : __fmul_rn(reference[half], p.scale),
                    lanes_sum(sum[half], 4)};
    }
  }

private:
  // A cheaper way than the maximum to learn that no reference moves. Hopper takes the largest of
  // three integers in one instruction, and a float compares with a positive one as its bits do.
  template <int TILES>
  DEVICE bool surely_within(const float (&scores)[TILES][4], float gain, float slack) const {
#if __CUDA_ARCH__ >= 900
    if (TILES >= 8 && __all_sync(ALL_LANES, fminf(reference[0], reference[1]) + slack > 0.f)) {
      int largest[2] = {};
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        const float *pair = &scores[i / 2][i % 2 * 2];
        largest[i % 2] =
            __vimax3_s32(largest[i % 2], __float_as_int(pair[0]), __float_as_int(pair[1]));
      }
      const auto within = [&](int half) {
        return __int_as_float(largest[half]) * gain < __fadd_rn(reference[half], slack);
      };
      return __all_sync(ALL_LANES, within(0) && within(1));
    }
#endif
    return false;
  }

  // Moves each reference that is too far behind to its row's maximum. No row depends on another.
  template <int TILES>
  DEVICE bool follow_maximum(const float (&scores)[TILES][4], float gain, float slack,
                             float to_exponent) {
    bool moves = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      float even = scores[0][2 * half], odd = scores[0][2 * half + 1];
      UNROLL for (int t = 1; t < TILES; ++t) {
        even = fmaxf(even, scores[t][2 * half]);
        odd = fmaxf(odd, scores[t][2 * half + 1]);
      }
      const float largest = lanes_max(fmaxf(fmaxf(even, odd) * gain, reference[half]), 4);
      const float next = largest < __fadd_rn(reference[half], slack) ? reference[half] : largest;
      moves |= next != reference[half];
      factor[half] = fast_exp2((reference[half] - next) * to_exponent);
      reference[half] = next;
    }
    return __any_sync(ALL_LANES, moves);
  }

  template <int TILES>
  static DEVICE void hide_invisible(const AttentionParams &p, const Work &work, int first_row,
                                    int first_key, float (&scores)[TILES][4]) {
    const int lane_key = first_key + 2 * (lane_id() % 4);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int token = row_of(p, work, first_row, half).token;
      const int begin = work.sequence.first_key(p, token) - lane_key;
      const int end = min(work.sequence.end_key(p, token), work.end_key) - lane_key;
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < begin || column >= end) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }
};

template <int TILES> DEVICE void rescale(float (&out)[TILES][4], const float (&factor)[2]) {
  UNROLL for (int i = 0; i < 4 * TILES; ++i) out[i / 4][i % 4] *= factor[i % 4 / 2];
}

// Defines the kernels NAME_{f16,bf16}_INDEX_{plain,adjusted,fp8}, which call
// NAME<T, Tiling, ADJUSTED, FP8>(params). RESIDENT blocks must fit a multiprocessor.
#define ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, T, INDEX, SUFFIX, ADJUSTED, FP8, ...)             \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::THREADS, RESIDENT)                     \
      NAME##_##T##_##INDEX##_##SUFFIX(const __grid_constant__ PARAMS params) {                     \
    NAME<T, __VA_ARGS__, ADJUSTED, FP8>(params);                                                   \
  }
#define ATTENTION_KERNELS_OF(T, NAME, PARAMS, RESIDENT, INDEX, ...)                                \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, T, INDEX, plain, false, false, __VA_ARGS__)             \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, T, INDEX, adjusted, true, false, __VA_ARGS__)           \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, T, INDEX, fp8, true, true, __VA_ARGS__)
#define ATTENTION_KERNELS(...)                                                                     \
  ATTENTION_KERNELS_OF(f16, __VA_ARGS__) ATTENTION_KERNELS_OF(bf16, __VA_ARGS__)
