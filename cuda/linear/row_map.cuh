// A block's part in a product over experts: see `RowMap`.
#pragma once
#include "common/sync.cuh"
#include "experts/gating.cuh"
#include "linear/epilogue.cuh"

// The row of x that a sorted row stands for.
DEVICE uint32_t row_of_x(Address sources, int row) {
  return sources ? global<uint2>(sources, row).x : row;
}

struct MappedTile {
  uint32_t expert = 0;
  int first_token = 0, tokens = 0;
  // Which of the blocks that share the tile this is.
  int row_block = 0;

  MappedTile() = default;

  // If x is sorted, the previous kernel wrote it and an earlier one made the map. A kernel that
  // waits later may then read the map `early`. A block's neighbours have the same tokens, and often
  // the same expert, so both come from the L2 cache.
  DEVICE explicit MappedTile(const RowMap &map, bool early = false) {
    int number = blockIdx.x;
    row_block = split_off(number, map.blocks_per_tile);
    if (!early || map.sources) await_previous_kernel();
    const uint4 tile = global<uint4>(map.tiles, number);
    expert = tile.x, first_token = tile.y, tokens = tile.z;
  }

  // Without a map, where a tile has up to `most` neighbouring tokens. This doesn't wait.
  DEVICE MappedTile(const LinearParams &p, int most) {
    const int token_tiles = ceil_div(p.tokens, most);
    row_block = blockIdx.x / token_tiles, first_token = blockIdx.x % token_tiles * most;
    tokens = min(most, p.tokens - first_token);
  }

  // From the first expert's matrix to this one's.
  DEVICE uint64_t offset(const LinearParams &p, bool up) const {
    return uint64_t(expert) * p.map.pitch * (up ? p.weight_strides[1] : p.weight_strides[0]);
  }

  template <class T>
  DEVICE void write(const LinearParams &p, int token, int row, float product, float up) const {
    const float2 biases = biases_of(p.map.gating, expert, row);
    global<T>(Output<T>::address(p, token, row)) =
        from_f32<T>(gated(p.map.gating, p.activation, product + biases.x, up + biases.y));
  }
};
