// Attention for many query rows, with mma.sync (sm_80).
//
// Contract: AttentionParams on the long schedule, in f16 or bf16, with 16-byte aligned rows and a
// positive scale. The cache has that dtype, or is FP8 and is widened on its way in.
// Tiling: four warps share tiles of keys, and each owns a quarter of the block's rows. K and V
// have one buffer each and load in turn: V during Q K^T, and the next K during the softmax and P V.
#include "attention/online_softmax.cuh"
#include "attention/pages.cuh"
#include "attention/results.cuh"
#include "attention/segments.cuh"
#include "common/mma.cuh"

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void prefill(const AttentionParams &p) {
  using QueryTile = Tile<Shape::ROWS, Shape::KEY_DIM>;
  using KeyTile = Tile<Shape::KEYS, Shape::KEY_DIM>;
  using ValueTile = Tile<Shape::KEYS, Shape::VALUE_DIM>;
  constexpr int WARPS = Shape::THREADS / WARP;
  constexpr int WARP_ROWS = Shape::ROWS / WARPS, SLABS = WARP_ROWS / 16;
  constexpr int WARP_KEYS = Shape::KEYS / WARPS;
  static_assert(QueryTile::BYTES + KeyTile::BYTES + ValueTile::BYTES == Shape::SHARED_BYTES);
  extern __shared__ __align__(128) char shared[];

  await_previous_kernel();
  const Work work = long_work(p, blockIdx.x, Shape::ROWS);
  if (work.rows <= 0) return;

  const int warp = warp_id(), first_row = warp * WARP_ROWS;
  const QueryTile queries{shared_address(shared) + first_row * PANEL_ROW_BYTES};
  const KeyTile keys{shared_address(shared) + QueryTile::BYTES};
  const ValueTile values{keys.base + KeyTile::BYTES};
  const auto look_up = [&](int first_key) {
    return KeyPlace(p, work, first_key + warp * WARP_KEYS + lane_id() % WARP_KEYS);
  };
  const auto fetch = [&](auto tile, const Heads &cache, KeyPlace place, int first_column, int dim) {
    const Address row = key_row(p, cache, work.kv_head, place);
    fetch_rows<T, FP8, WARP_KEYS>(tile, warp * WARP_KEYS, row, first_column, dim);
    commit_copies();
  };
  const auto await_tile = [] {
    await_copies<0>();
    __syncthreads();
  };

  KeyPlace place = look_up(work.first_key);
  copy_rows_async<WARP_ROWS>(queries, 0, query_row(p, work, first_row + lane_id()), 0, p.key_dim);
  fetch(keys, p.keys, place, 0, p.key_dim);

  EarlierSegments<Shape::VALUE_DIM / 8> earlier[SLABS];
  float out[SLABS][Shape::VALUE_DIM / 8][4] = {};
  ExpSum totals[SLABS][2];
  int key = work.first_key;
  do {
    const int first = key, end = segment_end(p, work, key);
    OnlineSoftmax<ADJUSTED> softmax[SLABS];
    for (; key < end; key += Shape::KEYS) {
      await_tile();
      fetch(values, p.values, place, first_value_column<Shape>(work), p.value_dim);
      place = look_up(key + Shape::KEYS);
      float scores[SLABS][Shape::KEYS / 8][4] = {};
      multiply_transposed<T, Shape::KEY_DIM>(scores, queries, keys);

      await_tile();
      if (key + Shape::KEYS < work.end_key) fetch(keys, p.keys, place, 0, p.key_dim);
      Fragment probabilities[SLABS][Shape::KEYS / 16];
      UNROLL for (int s = 0; s < SLABS; ++s) {
        if (softmax[s].step(p, work, first_row + 16 * s, key, scores[s]))
          rescale(out[s], softmax[s].factor);
        to_fragments<T>(probabilities[s], scores[s]);
      }
      multiply<T>(out, probabilities, values);
    }
    UNROLL for (int s = 0; s < SLABS; ++s) {
      softmax[s].totals(p, totals[s]);
      earlier[s].join(out[s], totals[s], first == work.first_key, key >= work.end_key);
    }
  } while (key < work.end_key);
  // With no keys at all, the first copies are still in flight.
  await_copies<0>();

  UNROLL for (int s = 0; s < SLABS; ++s) {
    store_accumulator<T, false>(p, work, first_row + 16 * s, first_value_column<Shape>(work),
                                out[s], totals[s]);
  }
}

#define PREFILL(...) ATTENTION_KERNELS(prefill, AttentionParams, 1, __VA_ARGS__)
PREFILL_TILINGS(PREFILL)
