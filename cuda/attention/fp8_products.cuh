// A warp's products with 16 keys and values that lie in shared memory as FP8 codes.
//
// Codes become f16 in registers, and so the queries are f16 too. A tile of codes is loaded as if it
// had half as many columns of 16 bits, which distributes them over the lanes in another order than
// the tensor cores expect. The queries' columns are put in that order, and the result's are left in
// it.
#pragma once
#include "common/fp8.cuh"
#include "common/mma.cuh"

// The block turns the first 16 rows of a tile of T into such queries, in place. They saturate.
template <class T, int THREADS, int ROWS, int COLUMNS>
DEVICE void arrange_queries(Tile<ROWS, COLUMNS> tile) {
  for (int i = threadIdx.x; i < COLUMNS; i += THREADS) {
    const uint32_t first = tile.at(i % 16, 0, 0, i / 16 * 2);
    const uint32_t second = tile.at(i % 16, 0, 0, i / 16 * 2 + 1);
    const uint4 a = load_chunk(first), b = load_chunk(second);
    const auto as_f16 = [](uint32_t pair) {
      const float2 both = unpack_pair<T>(pair);
      return pack_pair<f16>(saturate_f16(both.x), saturate_f16(both.y));
    };
    store_chunk(first, {as_f16(a.x), as_f16(a.z), as_f16(b.x), as_f16(b.z)});
    store_chunk(second, {as_f16(a.y), as_f16(a.w), as_f16(b.y), as_f16(b.w)});
  }
  __syncthreads();
}

// scores += queries keys^T.
template <int DEPTH, class QueryTile, class KeyTile>
DEVICE void multiply_by_key_codes(float (&scores)[2][4], QueryTile queries, KeyTile keys) {
  UNROLL for (int step = 0; step < DEPTH / 16; step += 2) {
    uint32_t codes[4];
    load_operands(codes, keys, 0, step / 2);
    UNROLL for (int s = 0; s < 2; ++s) {
      Fragment a;
      load_fragment(a, queries, 0, step + s);
      UNROLL for (int t = 0; t < 2; ++t) {
        mma<f16>(scores[t], a, widen_codes(codes[2 * t + s], 0), widen_codes(codes[2 * t + s], 1));
      }
    }
  }
}

// out += probabilities values. Of each 16 columns, one tile of `out` has the even and the next the
// odd.
template <int TILES, class ValueTile>
DEVICE void multiply_by_value_codes(float (&out)[TILES][4], const Fragment &probabilities,
                                    ValueTile values) {
  UNROLL for (int t = 0; t < TILES; t += 4) {
    uint32_t codes[4];
    load_matrices_transposed(codes, values.at(lane_id() % 16, lane_id() / 16, 0, t / 2));
    UNROLL for (uint32_t &word : codes) word = __byte_perm(word, 0, 0x3120);
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t *const both = &codes[i / 2 * 2];
      mma<f16>(out[t + i], probabilities, widen_codes(both[0], i % 2), widen_codes(both[1], i % 2));
    }
  }
}
