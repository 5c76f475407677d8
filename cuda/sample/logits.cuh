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

template <class T> struct SteeredLogits {
  const Logits<T> &raw;

  // Calls `visit(token, logit)` for this thread's tokens, always in one order. It may also be
  // called with a logit of -inf and any token.
  template <class Visit> DEVICE void for_each(Visit visit) const {
    constexpr int BATCH = 16;
    const SampleParams &p = raw.p;
    for (uint32_t first = threadIdx.x; first < p.vocab; first += BATCH * SAMPLE_THREADS) {
      float batch[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = raw[first + i * SAMPLE_THREADS];
      if (raw.task.bounds_at) {
        UNROLL for (int i = 0; i < BATCH; ++i) {
          const uint32_t token = min(first + i * SAMPLE_THREADS, p.vocab - 1);
          if (raw.changed(token / 32) >> lane_id() & 1) batch[i] = -INFINITY;
        }
      }
      UNROLL for (int i = 0; i < BATCH; ++i) visit(first + i * SAMPLE_THREADS, batch[i]);
    }
    if (!raw.task.bounds_at) return;
    const uint32_t end = raw.first_edit(p.slices);
    for (uint32_t i = raw.first_edit(0) + threadIdx.x; i < end; i += SAMPLE_THREADS)
      visit(global<LogitEdit>(p.edits, i).token & ~REPEATED, global<float>(p.edited_logits, i));
  }
};
