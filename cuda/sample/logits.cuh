// A row of logits as it came, and as its steering leaves it. Neither is ever copied.
#pragma once
#include "common/reduce.cuh"

constexpr uint32_t REPEATED = 1u << 31;

// A logit and its token as one number, which is larger for a likelier or else an earlier token.
using Key = unsigned long long;

DEVICE Key key_of(float logit, uint32_t token) {
  // Adding zero makes -0 tie with +0.
  const uint32_t bits = __float_as_uint(logit + 0.f);
  return Key(bits ^ (int(bits) >> 31 | 1u << 31)) << 32 | ~token;
}
DEVICE uint32_t token_of(Key key) { return ~uint32_t(key); }
DEVICE float logit_of(Key key) {
  const uint32_t bits = key >> 32;
  return __uint_as_float(bits ^ (int(~bits) >> 31 | 1u << 31));
}

DEVICE Key warp_max(Key key) {
  UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
    key = max(key, __shfl_xor_sync(ALL_LANES, key, step));
  }
  return key;
}

struct alignas(32) Summary {
  ExpSum softmax;
  Key best, best_steered;

  static DEVICE Summary empty() { return {ExpSum::empty(), 0, 0}; }

  DEVICE Summary merged(Summary other) const {
    return {softmax.merged(other.softmax), max(best, other.best),
            max(best_steered, other.best_steered)};
  }
  DEVICE Summary over_warp() const {
    return {softmax.over_lanes(WARP), warp_max(best), warp_max(best_steered)};
  }

  DEVICE bool is_sound() const { return softmax.sum >= 0.5f; }
  DEVICE uint2 scored(uint32_t token, float logit) const {
    return {token, __float_as_uint(logit - softmax.max - logf(softmax.sum))};
  }
};

// A token's rank is how far its scaled logit lies under the maximum, in fixed point. Tokens of more
// than LAST_RANK, which is 32 nats down, are never drawn. Weights are integers, so that no sum
// depends on its order.
using Weight = unsigned long long;
struct Ranking {
  static constexpr float UNITS_PER_NAT = 1 << 27, TOP_WEIGHT = 0x1p33f;
  static constexpr uint32_t LAST_RANK = UINT32_MAX - 1;
  float max, inverse_temperature;

  static DEVICE uint32_t rank_at(float nats) { return __float2uint_rz(nats * UNITS_PER_NAT); }
  DEVICE float nats(float logit) const { return (max - logit) * inverse_temperature; }
  DEVICE uint32_t rank(float logit) const { return rank_at(nats(logit)); }
  // 2^30 tokens of this weight still add up within 64 bits.
  DEVICE Weight weight(float logit, float times = 1.f) const {
    return __float2ull_rn(fast_exp(-nats(logit)) * times * TOP_WEIGHT);
  }
};

// What lets a draw pass over most of a steered row. A run is 32 neighbouring tokens, and a strand
// the runs that one warp of `summarize` has.
struct Peaks {
  static constexpr int SLICE_RUNS = SAMPLE_SLICE / WARP, SLICE_STRANDS = MAP_THREADS / WARP;
  static constexpr int WARPS = SAMPLE_THREADS / WARP;
  static_assert(SAMPLE_PEAK_WORDS == SLICE_RUNS + 2 * SLICE_STRANDS && SLICE_RUNS % WARPS == 0);
  Address start;
  uint32_t runs;

  DEVICE Peaks(const SampleParams &p, uint32_t row)
      : start(p.peaks + uint64_t(row) * p.slices * SAMPLE_PEAK_WORDS * 4),
        runs(p.slices * SLICE_RUNS) {}

  // Its largest logit. Those that one warp of `choose` reads lie together.
  DEVICE float &of_run(uint32_t run) const {
    return global<float>(start, run % WARPS * (runs / WARPS) + run / WARPS);
  }
  // Its largest logit, and its tokens' probabilities at the row's temperature over that one's.
  DEVICE ExpSum &of_strand(uint32_t strand) const {
    return global<ExpSum>(start + 4 * runs, strand);
  }
};

template <class T> struct Logits {
  const SampleParams &p;
  const uint32_t row;
  const Address start = row_address(p.logits, row);
  const SampleTask task = p.tasks ? global<SampleTask>(p.tasks, row) : SampleTask{};

  DEVICE float operator[](uint32_t token) const {
    return token < p.vocab ? to_f32(global<T>(start + token * p.logits.column_stride)) : -INFINITY;
  }

  DEVICE Summary &summary(uint32_t slice) const {
    return global<Summary>(p.summaries, uint64_t(row) * p.slices + slice);
  }
  DEVICE uint32_t first_edit(uint32_t slice) const {
    return global<uint32_t>(p.tasks, task.bounds_at + slice);
  }
  DEVICE uint32_t &changed(uint32_t word) const {
    return global<uint32_t>(p.changed, uint64_t(row) * p.slices * (SAMPLE_SLICE / 32) + word);
  }
};

// The tokens of a row that rank no lower than `limit`, among some others.
template <class T> struct SteeredLogits {
  const Logits<T> &raw;
  const Ranking ranking;
  const Peaks peaks;
  uint32_t limit;

  // Calls `visit(token, logit)` for this thread's tokens, always in one order. It may also be
  // called with a logit of -inf and any token. The whole warp calls this.
  template <class Visit> DEVICE void for_each(Visit visit) const {
    constexpr int BATCH = 8;
    const SampleParams &p = raw.p;
    for (uint32_t first = threadIdx.x / WARP; first < peaks.runs; first += SAMPLE_THREADS) {
      const uint32_t run = first + lane_id() * Peaks::WARPS;
      uint32_t left =
          __ballot_sync(ALL_LANES, run < peaks.runs && ranking.rank(peaks.of_run(run)) <= limit);
      while (left) {
        const int count = __popc(left);
        uint32_t tokens[BATCH];
        float batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) {
          if (i >= count) break;
          tokens[i] = first * WARP + (__ffs(left) - 1) * SAMPLE_THREADS + lane_id();
          batch[i] = raw[tokens[i]], left &= left - 1;
        }
        UNROLL for (int i = 0; i < BATCH && raw.task.bounds_at; ++i) {
          if (i >= count) break;
          if (raw.changed(tokens[i] / 32) >> lane_id() & 1) batch[i] = -INFINITY;
        }
        UNROLL for (int i = 0; i < BATCH; ++i) {
          if (i >= count) break;
          visit(tokens[i], batch[i]);
        }
      }
    }
    if (!raw.task.bounds_at) return;
    const uint32_t end = raw.first_edit(p.slices);
    for (uint32_t i = raw.first_edit(0) + threadIdx.x; i < end; i += SAMPLE_THREADS)
      visit(global<LogitEdit>(p.edits, i).token & ~REPEATED, global<float>(p.edited_logits, i));
  }
};
