// Writing a Work's results: finished rows to the output, or partial ones for merge.cu.
#pragma once
#include "attention/schedule.cuh"
#include "common/reduce.cuh"
#include "common/vec.cuh"

DEVICE uint64_t partial_row(const AttentionParams &p, int slot, int token, int head) {
  return (uint64_t(slot) * p.short_len + token) * p.heads + head;
}

// One row's destination.
struct ResultRow {
  Address address;
  // The factor that turns a weighted sum of values into the output.
  float scale;
  bool partial;

  // Of all the threads and blocks that share a row, the `first` alone records its softmax.
  DEVICE ResultRow(const AttentionParams &p, const Work &work, int row, ExpSum softmax, bool first)
      : partial(work.slot != UNSPLIT) {
    const QueryRow query(p, work, row);
    scale = p.value_scale;
    // A sink is one more key, with a value of zero. In a split context, only the first part counts
    // it.
    if (p.sinks.data && (!partial || work.slot == work.first_slot)) {
      const ExpSum with_sink = softmax.merged({of_head(p.sinks, query.head), 1.f});
      scale *= softmax.factor_to(with_sink.max), softmax = with_sink;
    }
    if (partial) {
      address = record(p, work, query, softmax, first);
    } else {
      address = query.in(p.out, work);
      scale = work.sequence.valid ? scale * reciprocal_or_zero(softmax.sum) : NAN;
    }
  }

  // The same for a part that is stored as it is, with no sink and no scale.
  static DEVICE ResultRow of_segment(const AttentionParams &p, const Work &work, int row,
                                     ExpSum softmax, bool first) {
    return ResultRow(record(p, work, QueryRow(p, work, row), softmax, first));
  }

  // Writes N columns from `column` on, which must be a multiple of N, as the head size must.
  template <class T, int N> DEVICE void store(int column, const float *values) const {
    const auto scaled = [&](int i) { return values[i] * scale; };
    if (partial)
      Pack<f32, N>::of(scaled).store(address + column * sizeof(f32));
    else
      Pack<T, N>::of(scaled).store(address + column * sizeof(T));
  }

private:
  DEVICE explicit ResultRow(Address part) : address(part), scale(1.f), partial(true) {}

  // Returns where the part's values go.
  static DEVICE Address record(const AttentionParams &p, const Work &work, QueryRow query,
                               ExpSum softmax, bool first) {
    const uint64_t index = partial_row(p, work.slot, query.token, query.head);
    if (first) global<ExpSum>(p.partial_softmax, index) = softmax;
    return p.partial_values + index * p.value_dim * sizeof(float);
  }
};

// Among the four lanes of a quad, lane l's word w becomes lane w's word l.
DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_id() & bit;
    UNROLL for (int w = 0; w < 4; ++w) {
      if (w & bit) continue;
      const uint32_t received = __shfl_xor_sync(ALL_LANES, upper ? words[w] : words[w | bit], bit);
      words[w] = upper ? received : words[w];
      words[w | bit] = upper ? words[w | bit] : received;
    }
  }
}

// Writes a warp's accumulator (see mma.cuh), whose corner is at `first_row` and `first_column`.
template <class T, bool MAY_BE_SPLIT, int TILES>
DEVICE void store_accumulator(const AttentionParams &p, const Work &work, int first_row,
                              int first_column, const float (&out)[TILES][4],
                              const ExpSum (&softmax)[2]) {
  const int quad_lane = lane_id() % 4;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane_id() / 4 + 8 * half;
    const bool present = row < work.rows, first = present && quad_lane == 0 && first_column == 0;
    const ResultRow result(p, work, row, softmax[half], first);
    if (MAY_BE_SPLIT && result.partial) {
      UNROLL for (int t = 0; t < TILES; ++t) {
        const int column = first_column + 8 * t + 2 * quad_lane;
        if (present && column < p.value_dim) result.store<T, 2>(column, &out[t][2 * half]);
      }
      continue;
    }
    // A lane holds 4 bytes of each tile; exchanging them within the quad gives it 16 bytes of one.
    UNROLL for (int t = 0; t < TILES; t += 4) {
      Pack<T, 8> pack;
      UNROLL for (int w = 0; w < 4; ++w) {
        const float *pair = &out[t + w][2 * half];
        pack.words[w] = pack_pair<T>(pair[0] * result.scale, pair[1] * result.scale);
      }
      transpose_in_quad(pack.words);
      const int column = first_column + 8 * (t + quad_lane);
      if (present && column < p.value_dim) pack.store(result.address + column * sizeof(T));
    }
  }
}
