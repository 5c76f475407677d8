// The core of the kernels for few query rows.
//
// A block has 16 rows, one tensor-core tile. Its warps take turns at tiles of 16 keys, each through
// a ring of its own in shared memory, so the loop has no barrier. They merge at the end.
#pragma once
#include "attention/fp8_products.cuh"
#include "attention/online_softmax.cuh"
#include "attention/pages.cuh"
#include "attention/parts.cuh"
#include "common/mma.cuh"

constexpr int WARP_KEYS = 16;

// A warp's result, which takes the place of its ring. The padding spreads rows over the banks.
template <class Shape> struct WarpResult {
  alignas(16) float values[Shape::ROWS][Shape::VALUE_DIM + 8];
  ExpSum softmax[Shape::ROWS];
};

template <class T, class Shape, int RING_BYTES>
DEVICE void merge_warps(const AttentionParams &p, const Work &work, const char *rings) {
  constexpr int WARPS = Shape::THREADS / WARP, QUADS = Shape::VALUE_DIM / 4;
  for (int i = threadIdx.x; i < work.rows * QUADS; i += Shape::THREADS) {
    const int row = i / QUADS, column = i % QUADS * 4;
    const auto whole = Partial<4>::join<WARPS>([&](int warp) -> Partial<4> {
      const auto &result = *reinterpret_cast<const WarpResult<Shape> *>(rings + warp * RING_BYTES);
      const auto quad = reinterpret_cast<const Pack<f32, 4> &>(result.values[row][column]);
      return {result.softmax[row], {quad[0], quad[1], quad[2], quad[3]}};
    });
    const int at = first_value_column<Shape>(work) + column;
    if (at < p.value_dim)
      ResultRow(p, work, row, whole.softmax, at == 0).store<T, 4>(at, whole.values);
  }
}

// One warp's share of a Work's keys.
template <class Shape, bool FP8> struct WarpKeys {
  // Two FP8 codes fit one 16-bit column, so the same memory holds more stages.
  using KeyTile = Tile<WARP_KEYS, Shape::KEY_DIM / (1 + FP8)>;
  using ValueTile = Tile<WARP_KEYS, Shape::VALUE_DIM / (1 + FP8)>;
  static constexpr int BLOCK_BYTES = Shape::STAGES * (Tile<Shape::KEYS, Shape::KEY_DIM>::BYTES +
                                                      Tile<Shape::KEYS, Shape::VALUE_DIM>::BYTES);
  static constexpr int RING_BYTES = BLOCK_BYTES / (Shape::THREADS / WARP);
  static constexpr int STAGE_BYTES = KeyTile::BYTES + ValueTile::BYTES,
                       STAGES = RING_BYTES / STAGE_BYTES;
  static_assert(sizeof(WarpResult<Shape>) <= RING_BYTES);

  const AttentionParams &p;
  const Work &work;
  char *const rings;
  // Keys from here on are not read from the cache, and arrive as zeros.
  const int end_stored;
  const int warp = warp_id(), first_key = work.first_key + warp * WARP_KEYS;
  const int steps = ceil_div(work.end_key - first_key, Shape::KEYS);
  const uint32_t ring = shared_address(rings) + warp * RING_BYTES;
  // The lower half of the warp finds the rows of K, and the upper half those of V.
  const Heads cache = lane_id() < WARP_KEYS ? p.keys : p.values;
  KeyPlace places[STAGES + 1];

  DEVICE WarpKeys(const AttentionParams &p, const Work &work, char *rings, int end_stored)
      : p(p), work(work), rings(rings), end_stored(end_stored) {
    UNROLL for (int step = 0; step <= STAGES; ++step) places[step] = look_up(step);
  }

  // Commits STAGES groups of copies.
  DEVICE void fill_ring() {
    UNROLL for (int step = 0; step < STAGES; ++step) fetch(step, step, places[step]);
  }

  // The whole block calls this, once the queries are in. `amend(first_key, keys, values)` may
  // change a step's tiles before they are used.
  template <class T, bool ADJUSTED, class QueryTile, class Amend>
  DEVICE void attend(QueryTile queries, Amend amend) {
    if constexpr (FP8) arrange_queries<T, Shape::THREADS>(queries);
    OnlineSoftmax<ADJUSTED> softmax;
    float out[1][Shape::VALUE_DIM / 8][4] = {};
    KeyPlace next_place = places[STAGES];
    for (int step = 0, stage = 0; step < steps;
         ++step, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      await_copies<STAGES - 1>();
      __syncwarp();
      const KeyTile keys{ring + stage * STAGE_BYTES};
      const ValueTile values{keys.base + KeyTile::BYTES};
      amend(first_key + step * Shape::KEYS, keys, values);
      float scores[1][WARP_KEYS / 8][4] = {};
      if constexpr (FP8)
        multiply_by_key_codes<Shape::KEY_DIM>(scores[0], queries, keys);
      else
        multiply_transposed<T, Shape::KEY_DIM>(scores, queries, keys);
      if (softmax.step(p, work, 0, first_key + step * Shape::KEYS, scores[0]))
        rescale(out[0], softmax.factor);
      Fragment probabilities[1][1];
      to_fragments<std::conditional_t<FP8, f16, T>>(probabilities[0], scores[0]);
      if constexpr (FP8)
        multiply_by_value_codes(out[0], probabilities[0][0], values);
      else
        multiply<T>(out, probabilities, values);
      __syncwarp();
      // A load waits behind earlier asynchronous copies, so the block table is read first.
      const KeyPlace place = next_place;
      next_place = look_up(step + STAGES + 1);
      fetch(step + STAGES, stage, place);
    }

    auto &mine = *reinterpret_cast<WarpResult<Shape> *>(rings + warp * RING_BYTES);
    const int lane = lane_id();
    ExpSum totals[2];
    softmax.totals(p, totals);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      if (row >= work.rows) continue;
      if (lane % 4 == 0) mine.softmax[row] = totals[half];
      UNROLL for (int t = 0; t < Shape::VALUE_DIM / 8; ++t) {
        const float *const pair = &out[0][t][2 * half];
        float *const to = mine.values[row];
        if constexpr (FP8) {
          const int column = t / 2 * 16 + 4 * (lane % 4) + t % 2;
          to[column] = pair[0], to[column + 2] = pair[1];
        } else {
          reinterpret_cast<float2 &>(to[8 * t + 2 * (lane % 4)]) = {pair[0], pair[1]};
        }
      }
    }
    __syncthreads();
    merge_warps<T, Shape, RING_BYTES>(p, work, rings);
  }

private:
  DEVICE KeyPlace look_up(int step) const {
    return KeyPlace(p, work.seq, first_key + step * Shape::KEYS + lane_id() % WARP_KEYS,
                    end_stored);
  }

  DEVICE void fetch(int step, int stage, KeyPlace place) const {
    if (step < steps) {
      const int skipped = first_value_column<Shape>(work) >> FP8;
      const Address row =
          key_row(p, cache, work.kv_head, place) + (lane_id() < WARP_KEYS ? 0 : 2 * skipped);
      const uint32_t to = ring + stage * STAGE_BYTES;
      copy_rows_async<WARP_KEYS>(KeyTile{to}, 0, row, 0, p.key_dim >> FP8);
      copy_rows_async<WARP_KEYS>(ValueTile{to + KeyTile::BYTES}, 0, row, WARP_KEYS,
                                 (p.value_dim >> FP8) - skipped);
    }
    commit_copies();
  }
};

// An FP8 cache halves the memory traffic, so the arithmetic for adjusting scores is no longer
// hidden. NAME_..._plain_fp8 leaves it out.
#define DECODE_KERNELS(NAME, PARAMS, RESIDENT, INDEX, ...)                                         \
  ATTENTION_KERNELS(NAME, PARAMS, RESIDENT, INDEX, __VA_ARGS__)                                    \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, f16, INDEX, plain_fp8, false, true, __VA_ARGS__)        \
  ATTENTION_KERNEL(NAME, PARAMS, RESIDENT, bf16, INDEX, plain_fp8, false, true, __VA_ARGS__)
