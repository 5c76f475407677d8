// How the producer warps of a Hopper kernel bring K and V into a ring.
#pragma once
#include "attention/pages.cuh"
#include "common/pipeline.cuh"

// The K or the V of one KV head.
struct HeadSource {
  const Heads &cache;
  const TensorMap &map;
  int kv_head, first_column, dim;
};

// Copies this warp's quarter of the ring's n-th tile, once its buffer is free. Lane l has the place
// of key l % (KEYS / 4) of that quarter.
//
// TMA takes boxes of neighbouring keys for an instruction each. Rows that are absent or out of
// range, boxes that would cross pages, and FP8 codes are left to the threads.
template <class T, bool FP8, class Ring, int KEYS, int COLUMNS>
DEVICE void fetch_keys(const HopperParams &params, const HeadSource &source, KeyPlace place,
                       Ring &ring, uint32_t n, Tile<KEYS, COLUMNS> tile) {
  constexpr int WARP_KEYS = KEYS / 4;
  const AttentionParams &p = params.attention;
  const int first_row = warp_id() * WARP_KEYS, box_rows = params.box_rows;
  const bool aligned = !p.block_tables.data || ((place.offset ^ lane_id()) & (box_rows - 1)) == 0;
  const bool in_box = !FP8 && box_rows && !place.absent() && place.in_range(p) && aligned;
  if (__all_sync(ALL_LANES, in_box)) {
    ring.await_empty(n);
#pragma unroll 1
    for (int row = 0; row < WARP_KEYS; row += box_rows) {
      const int block = __shfl_sync(ALL_LANES, place.block.low, row);
      const int token = __shfl_sync(ALL_LANES, place.offset, row);
      if (!is_elected()) continue;
      Barrier &landed = ring.filled(n);
      landed.expect(tile.PANELS * box_rows * PANEL_ROW_BYTES);
      UNROLL for (int panel = 0; panel < tile.PANELS; ++panel) {
        const uint32_t to =
            tile.base + panel * tile.PANEL_BYTES + (first_row + row) * PANEL_ROW_BYTES;
        copy_box_async(to, source.map,
                       {source.first_column + panel * PANEL_COLUMNS, source.kv_head, token, block},
                       landed);
      }
    }
  } else {
    const Address row = key_row(p, source.cache, source.kv_head, place);
    ring.await_empty(n);
    fetch_rows<T, FP8, WARP_KEYS>(tile, first_row, row, source.first_column, source.dim);
  }
  FP8 ? ring.publish_stores(n) : ring.publish(n);
}
