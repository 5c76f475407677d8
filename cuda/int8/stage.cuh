// Tokens that have been rounded to int8, as `int8_tokens` leaves them for `int8_batch`.
//
// A stage is WIDEST_BATCH tokens by two records of columns. It lies in the order in which lanes
// read it, so it is copied as it is. Tile t of its 16 has tokens 8t to 8t + 7.
#pragma once
#include "abi_linear.cuh"
#include "common/index.cuh"

constexpr int TOKEN_TILES = WIDEST_BATCH / 8;

struct Int8Stage {
  // Lane 4g + c has four quads of token g, as codes.cuh has them of a weight's row.
  uint4 codes[2][TOKEN_TILES][WARP];
  // Of tokens 2c and 2c + 1, for the record's first 32 columns and then for the others.
  float4 scales[2][TOKEN_TILES][4];
  // A block of columns has two stages, each with these for half of the tiles. Lane 4g + c has token
  // g's sums over record c's runs of 16 columns, in bf16: runs 0 and 2, and then 1 and 3.
  uint2 sums[TOKEN_TILES / 2][WARP];
};
static_assert(sizeof(Int8Stage) == INT8_STAGE_BYTES);
