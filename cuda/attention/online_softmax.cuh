// From a tile of raw scores to unnormalised probabilities, in an accumulator's layout (mma.cuh).
#pragma once
#include "attention/schedule.cuh"
#include "common/reduce.cuh"

DEVICE float scaled_and_capped(const AttentionParams &p, float product) {
  const float score = product * p.scale;
  return p.soft_cap ? p.soft_cap * fast_tanh(__fdividef(score, p.soft_cap)) : score;
}

// The running softmax of a lane's two rows, in a slab of 16.
//
// Plain scores stay unscaled, and one fused multiply-add takes each to its exponent; that needs a
// positive scale. ADJUSTED scores, with a soft cap or a mask, are scaled first and have their
// maximum subtracted exactly, as a mask may be as low as -FLT_MAX.
template <bool ADJUSTED> struct OnlineSoftmax {
  // A row's reference point follows its maximum only once that is this many powers of two ahead.
  // Probabilities then reach 256, which f16 holds, and most steps skip the rescaling.
  static constexpr float SLACK = 8.f;

  float reference[2] = {-FLT_MAX, -FLT_MAX};
  // Over this lane's columns alone.
  float sum[2] = {};
  // What the latest step asks the output to be multiplied by.
  float factor[2];

  // Replaces scores by probabilities. Returns, alike in the whole warp, whether `factor` matters.
  template <int TILES>
  DEVICE bool step(const AttentionParams &p, const Work &work, int first_row, int first_key,
                   float (&scores)[TILES][4]) {
    if constexpr (ADJUSTED) adjust(p, work, first_row, first_key, scores);
    if (first_key < work.first_common_key || first_key + 8 * TILES > work.end_common_key)
      hide_invisible(p, work, first_row, first_key, scores);

    const float to_exponent = ADJUSTED ? LOG2_E : p.scale * LOG2_E;
    factor[0] = factor[1] = 1.f;
    const bool moves = !surely_within(scores, __fdividef(SLACK, to_exponent)) &&
                       follow_maximum(scores, to_exponent);

    UNROLL for (int half = 0; half < 2; ++half) {
      const float from = reference[half], offset = from == -FLT_MAX ? 0.f : -from * to_exponent;
      float sums[2] = {sum[half] * factor[half], 0.f};
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        float &score = scores[i / 2][2 * half + i % 2];
        score = ADJUSTED ? fast_exp(score - from) : fast_exp2(fmaf(score, to_exponent, offset));
        sums[i % 2] += score;
      }
      sum[half] = sums[0] + sums[1];
    }
    return moves;
  }

  DEVICE void totals(const AttentionParams &p, ExpSum (&rows)[2]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const bool scaled = ADJUSTED || reference[half] == -FLT_MAX;
      rows[half] = {scaled ? reference[half] : reference[half] * p.scale, lanes_sum(sum[half], 4)};
    }
  }

private:
  // A cheaper way than the maximum to learn that no reference moves. Hopper takes the largest of
  // three integers in one instruction, and a float compares with a positive one as its bits do.
  template <int TILES>
  DEVICE bool surely_within(const float (&scores)[TILES][4], float slack) const {
#if __CUDA_ARCH__ >= 900
    if (TILES >= 8 && __all_sync(ALL_LANES, fminf(reference[0], reference[1]) + slack > 0.f)) {
      int largest[2] = {};
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        const float *pair = &scores[i / 2][i % 2 * 2];
        largest[i % 2] =
            __vimax3_s32(largest[i % 2], __float_as_int(pair[0]), __float_as_int(pair[1]));
      }
      return __all_sync(ALL_LANES, largest[0] < __float_as_int(reference[0] + slack) &&
                                       largest[1] < __float_as_int(reference[1] + slack));
    }
#endif
    return false;
  }

  // Moves every reference to its row's maximum, if any of the warp's is too far behind.
  template <int TILES>
  DEVICE bool follow_maximum(const float (&scores)[TILES][4], float to_exponent) {
    float largest[2];
    bool moves = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      float even = reference[half], odd = reference[half];
      UNROLL for (int t = 0; t < TILES; ++t) {
        even = fmaxf(even, scores[t][2 * half]);
        odd = fmaxf(odd, scores[t][2 * half + 1]);
      }
      largest[half] = lanes_max(fmaxf(even, odd), 4);
      moves |= (largest[half] - reference[half]) * to_exponent > SLACK;
    }
    moves = __any_sync(ALL_LANES, moves);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float next = moves ? largest[half] : reference[half];
      factor[half] = fast_exp2((reference[half] - next) * to_exponent);
      reference[half] = next;
    }
    return moves;
  }

  // Rows past the end of the work stand in for its last.
  static DEVICE QueryRow row_of(const AttentionParams &p, const Work &work, int first, int half) {
    return QueryRow(p, work, min(first + lane_id() / 4 + 8 * half, work.rows - 1));
  }

  template <int TILES>
  static DEVICE void adjust(const AttentionParams &p, const Work &work, int first_row,
                            int first_key, float (&scores)[TILES][4]) {
    if (p.soft_cap) {
      UNROLL for (int i = 0; i < 4 * TILES; ++i) {
        scores[i / 4][i % 4] = scaled_and_capped(p, scores[i / 4][i % 4]);
      }
    } else {
      UNROLL for (int i = 0; i < 4 * TILES; ++i) scores[i / 4][i % 4] *= p.scale;
    }
    if (!p.mask.data) return;
    with_dtype(p.mask_dtype, [&](auto zero) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Address row = row_of(p, work, first_row, half).in(p.mask, work);
        UNROLL for (int i = 0; i < 2 * TILES; ++i) {
          const uint32_t key =
              min(first_key + 2 * (lane_id() % 4) + i / 2 * 8 + i % 2, work.end_key - 1);
          scores[i / 2][2 * half + i % 2] +=
              to_f32(global<decltype(zero)>(row + key * p.mask.dim_stride));
        }
      }
    });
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

// Defines the kernels NAME_{f16,bf16}_INDEX_{plain,adjusted}, which call
// NAME<T, Tiling, ADJUSTED>(params). RESIDENT blocks must fit a multiprocessor.
#define ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, T, INDEX, SUFFIX, ADJUSTED, ...)                  \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::THREADS, RESIDENT)                     \
      NAME##_##T##_##INDEX##_##SUFFIX(const __grid_constant__ PARAMS params) {                     \
    NAME<T, __VA_ARGS__, ADJUSTED>(params);                                                        \
  }
#define ATTENTION_KERNELS(NAME, PARAMS, RESIDENT, INDEX, ...)                                      \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, f16, INDEX, plain, false, __VA_ARGS__)                  \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, f16, INDEX, adjusted, true, __VA_ARGS__)                \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, bf16, INDEX, plain, false, __VA_ARGS__)                 \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, bf16, INDEX, adjusted, true, __VA_ARGS__)
