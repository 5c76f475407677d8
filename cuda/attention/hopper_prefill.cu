// Attention for many query rows, with wgmma (sm_90a).
//
// Contract: as prefill.cu, but a mask must be the same for all queries, as a padding mask is.
// Tiling: blocks are persistent, and take work items round-robin or from an atomic counter. One
// warpgroup finds the work and fetches Q, K and V, running ahead into the next item. Each of the
// others owns 64 rows. These take turns to start their products, so that one's softmax runs under
// another's, and each also overlaps its softmax with its own previous P V.
#include "attention/hopper_fetch.cuh"
#include "attention/online_softmax.cuh"
#include "attention/results.cuh"
#include "attention/segments.cuh"
#include "common/wgmma.cuh"

enum NamedBarrier { PRODUCERS = 1, FIRST_TURN };

template <class Shape> struct Shared {
  using QueryTile = Tile<Shape::ROWS, Shape::KEY_DIM>;
  using KeyTile = Tile<Shape::KEYS, Shape::KEY_DIM>;
  using ValueTile = Tile<Shape::KEYS, Shape::VALUE_DIM>;

  static constexpr int QUERY_STAGES = Shape::KEY_DIM <= TWO_QUERY_TILES_DIM ? 2 : 1;

  char query_bytes[QUERY_STAGES][QueryTile::BYTES];
  char key_bytes[Shape::STAGES][KeyTile::BYTES];
  char value_bytes[Shape::STAGES][ValueTile::BYTES];
  Ring<QUERY_STAGES, WARP> queries;
  Ring<Shape::STAGES> keys, values;
  // Work items are double-buffered: the consumers read one while the producer writes the next. They
  // are done with item n once they release the queries of item n + 1. No rows means no more work.
  Work works[2 * QUERY_STAGES];
  Barrier works_ready[QUERY_STAGES];
  uint32_t drawn[2];

  DEVICE Work &work(uint32_t n) { return works[n % (2 * QUERY_STAGES)]; }
  DEVICE Barrier &work_ready(uint32_t n) { return works_ready[n % QUERY_STAGES]; }
  DEVICE QueryTile query_tile(uint32_t n) {
    return {shared_address(query_bytes[n % QUERY_STAGES])};
  }
  DEVICE KeyTile key_tile(uint32_t n) { return {shared_address(key_bytes[n % Shape::STAGES])}; }
  DEVICE ValueTile value_tile(uint32_t n) {
    return {shared_address(value_bytes[n % Shape::STAGES])};
  }
};

template <class T, bool FP8, class Shape>
DEVICE void produce(const HopperParams &params, Shared<Shape> &shared) {
  const AttentionParams &p = params.attention;
  constexpr int WARP_KEYS = Shape::KEYS / 4;
  const int warp = warp_id();
  uint32_t works = 0, tiles = 0, draws = 0;
  const auto announce = [&](const Work &work) {
    shared.queries.await_empty(works);
    if (threadIdx.x == 0) {
      shared.work(works) = work;
      shared.work_ready(works).arrive();
    }
  };

  for (uint32_t item = blockIdx.x; item < p.items; ++draws) {
    const Work work = long_work(p, item, Shape::ROWS);
    const auto look_up = [&](int key) {
      return KeyPlace(p, work, key + warp * WARP_KEYS + lane_id() % WARP_KEYS);
    };
    const auto fetch_k = [&](uint32_t n, KeyPlace place) {
      const HeadSource source{p.keys, params.key_map, work.kv_head, 0, p.key_dim};
      fetch_keys<T, FP8>(params, source, place, shared.keys, n, shared.key_tile(n));
    };
    const auto fetch_v = [&](uint32_t n, KeyPlace place) {
      const HeadSource source{p.values, params.value_map, work.kv_head,
                              first_value_column<Shape>(work), p.value_dim};
      fetch_keys<T, FP8>(params, source, place, shared.values, n, shared.value_tile(n));
    };

    if (work.rows > 0) {
      KeyPlace place = look_up(work.first_key);
      if (work.first_key < work.end_key) fetch_k(tiles, place);
      KeyPlace next = look_up(work.first_key + Shape::KEYS);
      announce(work);
#pragma unroll 1
      for (int row = 16 * warp; row < Shape::ROWS; row += 64) {
        const Address from = query_row(p, work, row + lane_id() % 16);
        copy_rows_async<16>(shared.query_tile(works), row, from, 0, p.key_dim);
      }
      shared.queries.publish(works++);

      // The consumers want each K before the V that precedes it.
#pragma unroll 1
      for (int key = work.first_key; key < work.end_key; key += Shape::KEYS, ++tiles) {
        const KeyPlace after_next = look_up(key + 2 * Shape::KEYS);
        if (key + Shape::KEYS < work.end_key) fetch_k(tiles + 1, next);
        fetch_v(tiles, place);
        place = next, next = after_next;
      }
    }
    if (!p.next_item) {
      item += gridDim.x;
      continue;
    }
    if (threadIdx.x == 0)
      shared.drawn[draws % 2] = gridDim.x + atomicAdd(&global<uint32_t>(p.next_item), 1);
    named_sync(PRODUCERS, WARPGROUP);
    item = shared.drawn[draws % 2];
  }
  announce(Work{});
  commit_copies();
  await_copies<0>();
}

template <class T, class Shape, bool ADJUSTED>
DEVICE void consume(const AttentionParams &p, Shared<Shape> &shared) {
  constexpr int CONSUMERS = Shape::ROWS / 64;
  // Where registers allow it, Q moves into them. That spares shared memory a fifth of its reads,
  // and frees the buffer for the next item's Q.
  constexpr bool HOLDS_QUERIES = CONSUMERS == 2 && Shape::KEY_DIM <= 128 && !ADJUSTED;
  const int warp = warp_id() - 4, consumer = warp / 4, first_row = 16 * warp;
  const auto await_turn = [&] { named_sync(FIRST_TURN + consumer, 2 * WARPGROUP); };
  const auto pass_turn = [&] {
    named_arrive(FIRST_TURN + (consumer + 1 == CONSUMERS ? 0 : consumer + 1), 2 * WARPGROUP);
  };
  if (consumer == CONSUMERS - 1) pass_turn();

  uint32_t tile = 0;
  for (uint32_t works = 0;; ++works) {
    shared.work_ready(works).wait(works / shared.QUERY_STAGES % 2);
    const Work &work = shared.work(works);
    if (work.rows <= 0) break;
    const int first_key = work.first_key, end_key = work.end_key;
    // A warpgroup without rows still releases its buffers and passes on its turn, or the others
    // would wait for it.
    if (64 * consumer >= work.rows) {
      shared.queries.await_full(works);
      shared.queries.release(works);
#pragma unroll 1
      for (int key = first_key; key < end_key; key += Shape::KEYS, ++tile) {
        shared.keys.await_full(tile), shared.keys.release(tile);
        await_turn(), pass_turn();
        shared.values.await_full(tile), shared.values.release(tile);
      }
      continue;
    }
    float out[Shape::VALUE_DIM / 8][4] = {};
    auto queries = shared.query_tile(works);
    queries.base += consumer * 64 * PANEL_ROW_BYTES;
    shared.queries.await_full(works);
    Fragment held[Shape::KEY_DIM / 16];
    if constexpr (HOLDS_QUERIES) {
      auto own_rows = queries;
      own_rows.base += warp % 4 * 16 * PANEL_ROW_BYTES;
      load_fragments(held, own_rows);
    }
    if (HOLDS_QUERIES || first_key >= end_key) shared.queries.release(works);
    const auto start_scores = [&](auto &scores, uint32_t n) {
      if constexpr (HOLDS_QUERIES)
        start_multiply_transposed<T, Shape::KEY_DIM>(scores, held, shared.key_tile(n));
      else
        start_multiply_transposed<T, Shape::KEY_DIM>(scores, queries, shared.key_tile(n));
    };

    EarlierSegments<Shape::VALUE_DIM / 8> earlier;
    ExpSum totals[2] = {ExpSum::empty(), ExpSum::empty()};
#pragma unroll 1
    for (int first = first_key, end; first < work.end_key; first = end) {
      end = segment_end(p, work, first);
      OnlineSoftmax<ADJUSTED> softmax;
      const auto release_queries_after = [&](int key) {
        if (!HOLDS_QUERIES && key + Shape::KEYS >= work.end_key) shared.queries.release(works);
      };
      float scores[Shape::KEYS / 8][4];
      Fragment probabilities[Shape::KEYS / 16];
      const auto adjustments_at = [&](int key) {
        return softmax.template adjustments<Shape::KEYS, false>(p, work, key);
      };
      auto adjustments = adjustments_at(first);
      shared.keys.await_full(tile);
      await_turn();
      start_scores(scores, tile);
      pass_turn();
      await_products<0>(scores);
      shared.keys.release(tile);
      release_queries_after(first);
      softmax.step(p, work, first_row, first, scores, adjustments);
      to_fragments<T>(probabilities, scores);
      if (first + Shape::KEYS < end) shared.keys.await_full(tile + 1);

#pragma unroll 1
      for (int key = first + Shape::KEYS; key < end; key += Shape::KEYS, ++tile) {
        adjustments = adjustments_at(key);
        await_turn();
        start_scores(scores, tile + 1);
        shared.values.await_full(tile);
        start_multiply<T>(out, probabilities, shared.value_tile(tile));
        pass_turn();
        await_products<1>(scores);
        shared.keys.release(tile + 1);
        release_queries_after(key);
        const bool moved = softmax.step(p, work, first_row, key, scores, adjustments);
        pin(scores);
        // The branch also stops ptxas from hoisting the next wait above the softmax.
        if (key + Shape::KEYS < end) shared.keys.await_full(tile + 2);
        await_products<0>(out);
        shared.values.release(tile);
        if (moved) rescale(out, softmax.factor);
        to_fragments<T>(probabilities, scores);
      }

      shared.values.await_full(tile);
      start_multiply<T>(out, probabilities, shared.value_tile(tile));
      await_products<0>(out);
      shared.values.release(tile++);
      softmax.totals(p, totals);
      earlier.join(out, totals, first == work.first_key, end == work.end_key);
    }
    store_accumulator<T, false>(p, work, first_row, first_value_column<Shape>(work), out, totals);
  }
  // Waits for the turn that was passed last, so that every arrival at a barrier is matched by a
  // wait.
  if (consumer == 0) await_turn();
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void hopper_prefill(const HopperParams &params) {
  constexpr int CONSUMERS = Shape::ROWS / 64;
  static_assert(sizeof(Shared<Shape>) <= Shape::SHARED_BYTES);
  extern __shared__ __align__(1024) char bytes[];
  auto &shared = *reinterpret_cast<Shared<Shape> *>(bytes);
  if (threadIdx.x == 0) {
    shared.queries.init(4 * CONSUMERS);
    shared.keys.init(4 * CONSUMERS);
    shared.values.init(4 * CONSUMERS);
    UNROLL for (Barrier &ready : shared.works_ready) ready.init(1);
  }
  __syncthreads();
  await_previous_kernel();

  if (warp_id() < 4) {
    RegisterSplit<CONSUMERS>::become_producer();
    produce<T, FP8>(params, shared);
  } else {
    RegisterSplit<CONSUMERS>::become_consumer();
    consume<T, Shape, ADJUSTED>(params.attention, shared);
  }
}

#define HOPPER_PREFILL(...) ATTENTION_KERNELS(hopper_prefill, HopperParams, 1, __VA_ARGS__)
HOPPER_PREFILL_TILINGS(HOPPER_PREFILL)
