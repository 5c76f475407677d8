// Joining the parts of a split context.
#pragma once
#include "attention/results.cuh"

// Some columns of a row, over some of its keys.
template <int COLUMNS> struct Partial {
  ExpSum softmax;
  float values[COLUMNS];

  static DEVICE Partial empty() { return {ExpSum::empty(), {}}; }

  // Joins `part(0)` to `part(N - 1)`.
  template <int N, class Part> static DEVICE Partial join(Part part) {
    Partial whole = part(0), others[N - 1];
    UNROLL for (int i = 1; i < N; ++i) others[i - 1] = part(i);
    whole.absorb(others);
    return whole;
  }

  template <int N> DEVICE void absorb(const Partial (&others)[N]) {
    float largest = softmax.max;
    UNROLL for (const Partial &other : others) largest = fmaxf(largest, other.softmax.max);
    const float own = softmax.factor_to(largest);
    softmax = {largest, softmax.sum * own};
    UNROLL for (float &value : values) value *= own;
    UNROLL for (const Partial &other : others) {
      const float factor = other.softmax.factor_to(largest);
      softmax.sum += factor * other.softmax.sum;
      UNROLL for (int j = 0; j < COLUMNS; ++j) values[j] += factor * other.values[j];
    }
  }
};

// Lets the block that finishes a context's last part merge them all, which saves a launch of
// merge.cu. The order of the sum is that of the parts, whichever block it is. The whole block calls
// this, once it has written its own part.
template <class T, int THREADS>
DEVICE void merge_if_last(const AttentionParams &p, const Work &work) {
  constexpr int BATCH = 16;
  if (!is_last_to_arrive(work.counter(p, work.first_slot), work.parts)) return;

  const int quads = p.value_dim / 4;
  const uint32_t slot_rows = partial_row(p, 1, 0, 0), row_bytes = p.value_dim * sizeof(f32);
  for (int i = threadIdx.x; i < work.rows * quads; i += THREADS) {
    const QueryRow query(p, work, i / quads);
    const int column = i % quads * 4;
    const uint64_t first_row = partial_row(p, work.first_slot, query.token, query.head);
    const Address softmax = p.partial_softmax + first_row * sizeof(ExpSum);
    const Address values = p.partial_values + (first_row * p.value_dim + column) * sizeof(f32);
    auto whole = Partial<4>::empty();
    for (int first = 0; first < work.parts; first += BATCH) {
      Partial<4> parts[BATCH];
      // Past the end, the last part is read again and given no weight. Branches would be slower.
      UNROLL for (int b = 0; b < BATCH; ++b) {
        const uint32_t row = min(first + b, work.parts - 1) * slot_rows;
        const auto quad = Pack<f32, 4>::load(values + uint64_t(row) * row_bytes);
        parts[b] = {global<ExpSum>(softmax, row), {quad[0], quad[1], quad[2], quad[3]}};
        if (first + b >= work.parts) parts[b].softmax.max = -INFINITY;
      }
      whole.absorb(parts);
    }
    const float scale = reciprocal_or_zero(whole.softmax.sum);
    const auto divided = [&](int j) { return whole.values[j] * scale; };
    Pack<T, 4>::of(divided).store(query.in(p.out, work) + column * sizeof(T));
  }
}
