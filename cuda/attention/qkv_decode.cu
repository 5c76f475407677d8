// A whole decode step of one layer: qkv.cu, decode.cu and merge.cu in one launch (sm_80).
//
// Contract: as decode.cu, with one query for each sequence and a group of at most 16 heads. A
// sequence's new token is the last of its context. Its Q and K are optionally normalised and
// rotated, and its K and V are stored. No kernel that may still run writes the tables, the lengths,
// the positions, the RoPE table or the older keys, so those are read while the previous kernels
// work.
// Tiling: see decode.cuh. Each block prepares the heads that it needs, a unit (see rotary.cuh) to a
// thread. The new K and V go straight into their tile, without a trip through the cache.
#include "attention/decode.cuh"
#include "common/rotary.cuh"

// The tile's first 16 rows hold the queries, and the next two hold the new K and V.
constexpr int KEY_ROW = 16, VALUE_ROW = 17;
template <class Shape> using HeadTile = Tile<QKV_DECODE_TILE_ROWS, Shape::KEY_DIM>;

// What a thread can know of the new token before the previous kernel ends.
template <class Shape> struct NewToken {
  // The number of threads that prepare one head.
  static constexpr int LANES = Shape::KEY_DIM <= 64 ? 4 : Shape::KEY_DIM <= 128 ? 8 : 16;
  const KeyPlace place;
  // Which columns are rotated depends on the table alone, and is the same for Q and K.
  const Unit<CHUNK> unit;
  using UnitAngles = Angles<f32, CHUNK>;
  UnitAngles angles = UnitAngles::unknown();

  DEVICE NewToken(const QkvDecodeParams &params, const Work &work, int key)
      : place(params.attention, work, key),
        unit(params.parts[0], threadIdx.x % LANES, params.interleaved) {
    const uint32_t rotary_dim = params.parts[0].rotary_dim;
    const uint32_t position = params.table ? global<uint32_t>(params.positions, work.seq) : 0;
    if (unit.rotated && position < params.table_positions)
      angles = UnitAngles::load(params.table, rotary_dim, position, threadIdx.x % LANES);
  }
};

// Waits for the previous kernel, and fills the tile. The block that has the new key also stores it.
template <class T, class Shape, bool FP8>
DEVICE void prepare_heads(const QkvDecodeParams &params, const Work &work,
                          const NewToken<Shape> &token, HeadTile<Shape> tile) {
  using Values = Pack<T, CHUNK>;
  constexpr int LANES = NewToken<Shape>::LANES;
  const AttentionParams &p = params.attention;
  const KeyPlace &place = token.place;
  const Unit<CHUNK> &unit = token.unit;
  int first = 0;
#pragma unroll 1
  do {
    // 0, 1 and 2 are Q, K and V. Threads past those repeat V and keep nothing, so warps stay whole.
    const int row = first + threadIdx.x / LANES, past_queries = row - work.rows;
    const int which = min(max(past_queries + 1, 0), 2);
    const QkvPart &part = params.parts[which];
    const int head = which ? work.kv_head : work.kv_head * work.rows + row;
    const Address source = head_address(part.source, 0, work.seq, head);
    const bool normed = part.norm.data, rotated = unit.rotated && part.rotary_dim;
    const bool stores = which && !place.absent() && place.in_range(p);
    const Address slot = head_address(part.destination, place.block.low, place.offset, head);
    if (normed && unit.present[0]) prefetch_line(part.norm.data + unit.packs[0] * Values::BYTES);
    if (normed && unit.present[1]) prefetch_line(part.norm.data + unit.packs[1] * Values::BYTES);
    await_previous_kernel();

    Values x[2] = {}, weight[2] = {};
    UNROLL for (int side = 0; side < 2; ++side) {
      if (!unit.present[side]) continue;
      x[side] = Values::load(source + unit.packs[side] * Values::BYTES);
      if (normed) weight[side] = Values::load(part.norm.data + unit.packs[side] * Values::BYTES);
    }
    float y[2 * CHUNK];
    UNROLL for (int j = 0; j < 2 * CHUNK; ++j) y[j] = x[j / CHUNK][j % CHUNK];
    if (params.parts[0].norm.data) {
      float squares = 0.f;
      UNROLL for (float element : y) squares += element * element;
      const float scale = rsqrtf(__fdividef(lanes_sum(squares, LANES), p.key_dim) + part.norm.eps);
      UNROLL for (int j = 0; j < 2 * CHUNK; ++j) {
        if (normed) y[j] = y[j] * scale * (weight[j / CHUNK][j % CHUNK] + part.norm.offset);
      }
    }
    if (rotated) token.angles.rotate(y, params.interleaved);

    UNROLL for (int side = 0; side < 2; ++side) {
      if (!unit.present[side] || past_queries >= 2) continue;
      const Values pack = Values::of([&](int j) { return y[side * CHUNK + j]; });
      const int tile_row = which ? KEY_ROW + past_queries : row;
      const int chunk = unit.packs[side];
      if (FP8 && which) {
        const uint64_t codes = to_codes<CHUNK>([&](int j) { return pack[j] * part.inverse_scale; });
        const uint32_t to = tile.at(tile_row, 0, 0, chunk / 2) + chunk % 2 * CHUNK;
        *static_cast<uint64_t *>(__cvta_shared_to_generic(to)) = codes;
        if (stores) global<uint64_t>(slot, chunk) = codes;
      } else {
        store_chunk(tile.at(tile_row, 0, 0, chunk), reinterpret_cast<const uint4 &>(pack));
        if (stores) pack.store(slot + chunk * Values::BYTES);
      }
    }
    first += Shape::THREADS / LANES;
  } while (first < work.rows + 2);
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void qkv_decode(const QkvDecodeParams &params) {
  static_assert(HeadTile<Shape>::BYTES + WarpKeys<Shape, FP8>::BLOCK_BYTES == Shape::SHARED_BYTES);
  extern __shared__ __align__(128) char shared[];
  const AttentionParams &p = params.attention;

  release_next_kernel();
  const Work work = short_work(p, blockIdx.x, Shape::ROWS, WARP_KEYS);
  // An idle block stays resident until the next kernel's blocks have been placed: see
  // `Grid::paired`.
  if (work.rows <= 0) return await_previous_kernel();
  const int new_key = work.sequence.context_len - 1;
  WarpKeys<Shape, FP8> keys(p, work, shared + HeadTile<Shape>::BYTES, min(work.end_key, new_key));
  const NewToken<Shape> token(params, work, new_key);

  // Rows past the group and columns past the head stay zero.
  const HeadTile<Shape> heads{shared_address(shared)};
  for (int at = 16 * threadIdx.x; at < heads.BYTES; at += 16 * Shape::THREADS) {
    store_chunk(heads.base + at, {});
  }
  keys.fill_ring();
  __syncthreads();
  prepare_heads<T, Shape, FP8>(params, work, token, heads);
  __syncthreads();

  keys.template attend<T, ADJUSTED>(heads, [&](int first_key, auto key_tile, auto value_tile) {
    const int row = new_key - first_key, chunk = lane_id();
    if (row >= WARP_KEYS) return;
    if (chunk < Shape::KEY_DIM / CHUNK >> FP8) {
      store_chunk(key_tile.at(row, 0, 0, chunk), load_chunk(heads.at(KEY_ROW, 0, 0, chunk)));
      store_chunk(value_tile.at(row, 0, 0, chunk), load_chunk(heads.at(VALUE_ROW, 0, 0, chunk)));
    }
    __syncwarp();
  });
  if (work.slot != UNSPLIT) merge_if_last<T, Shape::THREADS>(p, work);
}

#define QKV_DECODE(...) DECODE_KERNELS(qkv_decode, QkvDecodeParams, 2, __VA_ARGS__)
QKV_DECODE_TILINGS(QKV_DECODE)
