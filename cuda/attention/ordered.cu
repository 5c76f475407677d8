// Attention for few query rows, with the bits that the prefill kernels give them (sm_80).
//
// Contract: as decode.cu, on the short schedule under batch invariance. A tiling has as many keys
// as the prefill kernel's for the same heads. A split context has a part for each segment (see
// segments.cuh), and the block that finishes the last folds them.
// Tiling: blocks are persistent, and each has 16 rows. Tiles of K and V alternate in one ring. The
// four warps share out a tile's keys for the scores, each does the whole softmax, and they share
// out V's columns. So every sum runs through the keys in turn.
#include "attention/online_softmax.cuh"
#include "attention/pages.cuh"
#include "attention/results.cuh"
#include "attention/segments.cuh"
#include "common/mma.cuh"

constexpr int WARPS = 4, EARLY_KEYS = 512;

template <class T, int THREADS> DEVICE void fold_if_last(const AttentionParams &p, Work work) {
  constexpr int BATCH = 16;
  if (!is_last_to_arrive(work.counter(p, work.seq), work.parts)) return;
  const int quads = p.value_dim / 4;
  work.slot = UNSPLIT;
  for (int i = threadIdx.x; i < work.rows * quads; i += THREADS) {
    const QueryRow query(p, work, i / quads);
    const int column = i % quads * 4;
    ExpSum softmax = ExpSum::empty();
    float values[4] = {};
    for (int first = 0; first < work.parts; first += BATCH) {
      ExpSum softmaxes[BATCH];
      Pack<f32, 4> parts[BATCH];
      UNROLL for (int b = 0; b < BATCH; ++b) {
        const int slot = work.first_slot + min(first + b, work.parts - 1);
        const uint64_t row = partial_row(p, slot, query.token, query.head);
        softmaxes[b] = global<ExpSum>(p.partial_softmax, row);
        parts[b] = Pack<f32, 4>::load(p.partial_values + (row * p.value_dim + column) * 4);
      }
      UNROLL for (int b = 0; b < BATCH; ++b) {
        if (first + b >= work.parts) break;
        const Fold fold(softmax, softmaxes[b]);
        UNROLL for (int j = 0; j < 4; ++j) values[j] = fold(values[j], parts[b][j]);
        softmax = fold.softmax;
      }
    }
    ResultRow(p, work, i / quads, softmax, false).store<T, 4>(column, values);
  }
}

// A part is stored as it is: sinks and scales come after the fold.
template <class T, int TILES>
DEVICE void store_rows(const AttentionParams &p, const Work &work, int first_column,
                       const float (&out)[TILES][4], const ExpSum (&totals)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = lane_id() / 4 + 8 * half, own = first_column + lane_id() % 4 * 2;
    if (row >= work.rows) continue;
    const ResultRow result = work.slot == UNSPLIT
                                 ? ResultRow(p, work, row, totals[half], false)
                                 : ResultRow::of_segment(p, work, row, totals[half], own == 0);
    UNROLL for (int t = 0; t < TILES; ++t) {
      if (own + 8 * t < p.value_dim) result.store<T, 2>(own + 8 * t, &out[t][2 * half]);
    }
  }
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void attend(const AttentionParams &p, const Work &work, bool is_first, char *shared) {
  using QueryTile = Tile<Shape::ROWS, Shape::KEY_DIM>;
  using KeyTile = Tile<Shape::KEYS, Shape::KEY_DIM>;
  constexpr int KEYS = Shape::KEYS, WARP_KEYS = KEYS / WARPS, STAGES = Shape::STAGES;
  constexpr int WARP_COLUMNS = Shape::VALUE_DIM / WARPS, TILES = WARP_COLUMNS / 8;
  using Scores = float4[KEYS / 8][WARP];
  static_assert(sizeof(Scores) + QueryTile::BYTES + STAGES * KeyTile::BYTES == Shape::SHARED_BYTES);
  Scores &exchanged = *reinterpret_cast<Scores *>(shared);
  const QueryTile queries{shared_address(shared + sizeof(Scores))};
  const uint32_t ring = queries.base + QueryTile::BYTES;
  const int warp = warp_id(), lane = lane_id();

  const auto look_up = [&](int n) {
    return KeyPlace(p, work, work.first_key + n / 2 * KEYS + warp * WARP_KEYS + lane % WARP_KEYS);
  };
  int fetched = 0, stage = 0;
  KeyPlace place = look_up(0);
  const auto fetch = [&] {
    const KeyPlace own = place;
    place = look_up(fetched + 1);
    if (work.first_key + fetched / 2 * KEYS < work.end_key) {
      const Address row = key_row(p, fetched % 2 ? p.values : p.keys, work.kv_head, own);
      fetch_rows<T, FP8, WARP_KEYS>(KeyTile{ring + fetched % STAGES * KeyTile::BYTES},
                                    warp * WARP_KEYS, row, 0,
                                    fetched % 2 ? p.value_dim : p.key_dim);
    }
    commit_copies();
    ++fetched;
  };
  const auto next_tile = [&] {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch();
    const uint32_t tile = ring + stage * KeyTile::BYTES;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    return KeyTile{tile};
  };
  // The previous kernel stores the newest keys, so until it ends they go only to the L2 cache.
  if (p.lengths_settled && is_first) {
    UNROLL for (int tile = 0; tile < EARLY_KEYS / KEYS; ++tile) {
      const KeyPlace early = look_up(2 * tile);
      const auto prefetch = [&](const Heads &cache, int dim) {
        const Address row = key_row(p, cache, work.kv_head, early);
        for (int at = 0; at < dim << !FP8; at += LINE_BYTES) prefetch_line(row + at);
      };
      prefetch(p.keys, p.key_dim), prefetch(p.values, p.value_dim);
    }
  }
  await_previous_kernel();
  if (warp == 0) copy_rows_async<Shape::ROWS>(queries, 0, query_row(p, work, lane), 0, p.key_dim);
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) fetch();

  EarlierSegments<TILES> earlier;
  float out[TILES][4] = {};
  ExpSum totals[2];
  int key = work.first_key;
  do {
    const int first = key, end = segment_end(p, work, key);
    OnlineSoftmax<ADJUSTED> softmax;
#pragma unroll 1
    for (; key < end; key += KEYS) {
      float own[1][WARP_KEYS / 8][4] = {}, scores[KEYS / 8][4];
      multiply_transposed<T, Shape::KEY_DIM>(
          own, queries, KeyTile{next_tile().base + warp * WARP_KEYS * PANEL_ROW_BYTES});
      UNROLL for (int t = 0; t < WARP_KEYS / 8; ++t) exchanged[warp * WARP_KEYS / 8 + t][lane] = {
          own[0][t][0], own[0][t][1], own[0][t][2], own[0][t][3]};

      const KeyTile values = next_tile();
      UNROLL for (int t = 0; t < KEYS / 8; ++t) {
        const float4 four = exchanged[t][lane];
        scores[t][0] = four.x, scores[t][1] = four.y, scores[t][2] = four.z, scores[t][3] = four.w;
      }
      if (softmax.step(p, work, 0, key, scores)) rescale(out, softmax.factor);
      Fragment probabilities[KEYS / 16];
      to_fragments<T>(probabilities, scores);
      UNROLL for (int i = 0; i < KEYS / 16 * TILES; i += 2) {
        const int step = i / TILES, t = i % TILES;
        uint32_t b[4];
        load_matrices_transposed(b, values.at(lane % 16, lane / 16, 16 * step, warp * TILES + t));
        mma<T>(out[t], probabilities[step], b[0], b[1]);
        mma<T>(out[t + 1], probabilities[step], b[2], b[3]);
      }
    }
    softmax.totals(p, totals);
    earlier.join(out, totals, first == work.first_key, key >= work.end_key);
  } while (key < work.end_key);
  await_copies<0>();

  store_rows<T>(p, work, warp * WARP_COLUMNS, out, totals);
  if (work.slot != UNSPLIT) fold_if_last<T, Shape::THREADS>(p, work);
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void ordered(const AttentionParams &p) {
  extern __shared__ __align__(128) char shared[];
  release_next_kernel();
  if (!p.lengths_settled) await_lengths(p);
  const Splits splits(p);
  const int items = splits.pieces() * int(p.kv_heads.value * p.row_tiles.value);
#pragma unroll 1
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Work work = short_work(p, splits, item, Shape::ROWS, SEGMENT_KEYS);
    if (work.rows > 0) attend<T, Shape, ADJUSTED, FP8>(p, work, item == blockIdx.x, shared);
    __syncthreads();
  }
  await_previous_kernel();
}

#define ORDERED(...) ATTENTION_KERNELS(ordered, AttentionParams, 2, __VA_ARGS__)
#if __CUDA_ARCH__ == 900
HOPPER_ORDERED_TILINGS(ORDERED)
#else
ORDERED_TILINGS(ORDERED)
#endif
