// What may be done to a tile of scores before the softmax: a soft cap, ALiBi and a mask. Tiles are
// in an accumulator's layout (mma.cuh).
#pragma once
#include "attention/mask.cuh"
#include "attention/schedule.cuh"

// A lane's row in the upper or lower half of a slab of 16 rows. A row past the end of the work
// repeats the last row.
DEVICE QueryRow row_of(const AttentionParams &p, const Work &work, int first, int half) {
  return QueryRow(p, work, min(first + lane_id() / 4 + 8 * half, work.rows - 1));
}

// Calls `visit(score, half, key)`, where `key` counts from the lane's first.
template <int TILES, class Visit> DEVICE void each_score(float (&scores)[TILES][4], Visit visit) {
  UNROLL for (int i = 0; i < 4 * TILES; ++i)
      visit(scores[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + i % 2);
}

// A mask that is the same for all rows, as for padding. The warp reads it once, a key to a lane.
template <int KEYS> struct KeyMask {
  static constexpr int RUNS = ceil_div(KEYS, WARP);
  float of_key[RUNS];

  DEVICE KeyMask(const AttentionParams &p, const Work &work, int first_key) {
    const Address row = head_address(p.mask, work.seq, 0, 0);
    with_mask_dtype(p.mask_dtype, [&](auto zero) {
      UNROLL for (int run = 0; run < RUNS; ++run) {
        const uint32_t key = min(first_key + (run * WARP + lane_id()) % KEYS, work.end_key - 1);
        of_key[run] = mask_addend(global<decltype(zero)>(row + key * p.mask.dim_stride));
      }
    });
  }

  // The value that the mask adds to every key of the tile, or NaN if the values differ.
  DEVICE float common() const {
    const float first = __shfl_sync(ALL_LANES, of_key[0], 0);
    bool varies = false;
    UNROLL for (float addend : of_key) varies |= addend != first;
    return __any_sync(ALL_LANES, varies) ? NAN : first;
  }

  DEVICE void add_to(float (&scores)[KEYS / 8][4]) const {
    UNROLL for (int i = 0; i < KEYS / 4; ++i) {
      const int key = i / 2 * 8 + i % 2, lane = key % WARP + 2 * (lane_id() % 4);
      const float addend = __shfl_sync(ALL_LANES, of_key[key / WARP], lane);
      scores[i / 2][i % 2] += addend, scores[i / 2][2 + i % 2] += addend;
    }
  }
};

template <int TILES>
DEVICE void add_mask(const AttentionParams &p, const Work &work, int first_row, int first_key,
                     float (&scores)[TILES][4]) {
  with_mask_dtype(p.mask_dtype, [&](auto zero) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Address row = row_of(p, work, first_row, half).in(p.mask, work);
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        const uint32_t key =
            min(first_key + 2 * (lane_id() % 4) + i / 2 * 8 + i % 2, work.end_key - 1);
        scores[i / 2][2 * half + i % 2] +=
            mask_addend(global<decltype(zero)>(row + key * p.mask.dim_stride));
      }
    }
  });
}

template <int TILES>
DEVICE void add_alibi(const AttentionParams &p, const Work &work, int first_row, int first_key,
                      float (&scores)[TILES][4]) {
  float slopes[2], distances[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const QueryRow row = row_of(p, work, first_row, half);
    slopes[half] = of_head(p.alibi_slopes, row.head);
    distances[half] = first_key + 2 * (lane_id() % 4) - work.sequence.position(row.token);
  }
  each_score(scores, [&](float &score, int half, int key) {
    score -= slopes[half] * fabsf(distances[half] + key);
  });
}

// The adjustments of one tile. Construct this before the scores are ready, so that its loads
// overlap their product. Without ANY_MASK, a mask must be the same for all rows.
template <int KEYS, bool ANY_MASK> struct Adjustments {
  // The value that the mask adds to every score, or NaN if the values differ.
  float common = 0.f;

  Adjustments() = default;
  DEVICE Adjustments(const AttentionParams &p, const Work &work, int first_key) {
    if (p.mask.data) common = is_by_key(p) ? KeyMask<KEYS>(p, work, first_key).common() : NAN;
  }

  // Returns the factor that the caller must still apply to the scores.
  DEVICE float apply(const AttentionParams &p, const Work &work, int first_row, int first_key,
                     float (&scores)[KEYS / 8][4]) const {
    if (common == 0.f && !p.soft_cap && !p.alibi_slopes.data) return p.scale;
    const float addend = isnan(common) ? 0.f : common;
    if (p.soft_cap) {
      each_score(scores, [&](float &score, int, int) {
        score = fmaf(p.soft_cap, fast_tanh(__fdividef(score * p.scale, p.soft_cap)), addend);
      });
    } else {
      each_score(scores, [&](float &score, int, int) { score = fmaf(score, p.scale, addend); });
    }
    if (p.alibi_slopes.data) add_alibi(p, work, first_row, first_key, scores);
    if (isnan(common)) {
      if (is_by_key(p))
        KeyMask<KEYS>(p, work, first_key).add_to(scores);
      else
        add_mask(p, work, first_row, first_key, scores);
    }
    return 1.f;
  }

private:
  static DEVICE bool is_by_key(const AttentionParams &p) {
    return !ANY_MASK || !p.mask.token_stride && !p.mask.head_stride;
  }
};
