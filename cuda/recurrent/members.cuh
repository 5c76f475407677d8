// The sequences of a recurrent op: their tokens, their slots and their gates. Every index is
// bounded.
#pragma once
#include "abi_recurrent.cuh"
#include "common/index.cuh"

// One sequence's tokens. It has none if its starts make no sense.
struct Span {
  int first, count;

  DEVICE Span(const Members &members, int seq) : first(seq), count(1) {
    if (!members.starts.data) return;
    const RawIndex start = load_index(members.starts, seq),
                   end = load_index(members.starts, seq + 1);
    const bool sound = end.below(members.tokens + 1) && start.below(end.low);
    first = sound ? start.low : 0, count = sound ? end.low - start.low : 0;
  }
};

// The number of the sequence that has a token, among no more than a warp has lanes.
DEVICE int sequence_of(const Members &members, int token) {
  const RawIndex end = load_index(members.starts, min(lane_id() + 1, members.seqs));
  return __popc(__ballot_sync(ALL_LANES, lane_id() < members.seqs && end.below(token + 1)));
}

// Up to LEN tokens of one sequence, from a multiple of LEN on. Sequence s has the runs from number
// starts[s] / LEN + s on, which needs no running sum. Some runs are empty.
template <int LEN> struct Run {
  int seq, offset, count;
  Span span;

  DEVICE Run(const Members &members, int number)
      : seq(members.starts.data ? search(members, number) : number), span(members, seq) {
    const int own = members.starts.data ? number - span.first / LEN - seq : 0;
    offset = own * LEN;
    count = own < 0 || own > span.count / LEN ? 0 : min(span.count - offset, LEN);
  }

private:
  static DEVICE int search(const Members &members, uint32_t number) {
    int low = 0, high = members.seqs;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (load_index(members.starts, middle).low / LEN + middle <= number ? low : high) = middle;
    }
    return low;
  }
};

// One head of the state in a sequence's slot.
struct Slot {
  const States &states;
  // Zero if there is no such slot.
  Address start;
  // The value to use when there is no slot to read: zero for a new sequence, and NaN for a slot out
  // of range.
  float filler;

  DEVICE Slot(const States &states, const Indices &slots, int seq, int head = 0) : states(states) {
    const RawIndex slot = load_index(slots, seq);
    const Address at = states.data + slot.low * states.slot_stride + head * states.head_stride;
    start = slot.below(states.slots) ? at : 0;
    filler = int(slots.wide ? slot.high : slot.low) < 0 ? 0.f : NAN;
  }

  DEVICE Address address(int row, int column) const {
    return start + row * states.row_stride + column * states.column_stride;
  }
  DEVICE float read(int row, int column) const {
    return start ? global<float>(address(row, column)) : filler;
  }
  DEVICE void write(int row, int column, float value) const {
    if (start) global<float>(address(row, column)) = value;
  }
};

DEVICE int key_head_of(const DeltaParams &p, int head) {
  return p.tiled ? head % p.key_heads : head / (int(p.heads.value) / p.key_heads);
}

struct Gates {
  float log_decay, beta;
};

// The constructor only starts the loads, and doesn't wait for them.
struct RawGates {
  float log_decay, beta, a_log, dt_bias;

  DEVICE RawGates(const DeltaParams &p, int token, int head) {
    // Without weights the value is unused, so any readable address will do.
    const auto own = [&](const PerHead &of) {
      return load_as_f32(of.data ? of.data + head * of.stride : p.beta.data,
                         of.data ? of.dtype : p.beta.dtype);
    };
    log_decay = element(p.log_decay, token, head), beta = element(p.beta, token, head);
    a_log = own(p.a_log), dt_bias = own(p.dt_bias);
  }

  DEVICE Gates activated(const DeltaParams &p) const {
    if (!p.a_log.data) return {log_decay, beta};
    const float x = log_decay + dt_bias;
    return {-expf(a_log) * (fmaxf(x, 0.f) + log1pf(expf(-fabsf(x)))), sigmoid(beta)};
  }
};

// The factor that scales a query or a key to length 1.
DEVICE float unit_scale(float squares) { return rsqrtf(squares + 1e-6f); }
