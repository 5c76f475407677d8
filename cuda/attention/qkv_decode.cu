// A whole decode step of one layer: qkv.cu, decode.cu and merge.cu in one launch (sm_80).
//
// Contract: as decode.cu, with up to FEW_TOKENS queries for each sequence. A sequence's new
// tokens are the last of its context. Their Q and K are optionally normalised and rotated, and
// their K and V are stored. No kernel that may still run writes the tables, the lengths, the
// positions, the RoPE table or the older keys, so those are read while the previous kernels work.
// Tiling: see decode.cuh. Each block prepares the heads that it needs, a unit (see rotary.cuh) to a
// thread. The new K and V go straight into their tile, without a trip through the cache. Blocks
// that need the same new key store the same bits.
#include "attention/decode.cuh"
#include "common/rotary.cuh"

// The tile's first 16 rows hold the queries, and then come each new token's K and V.
constexpr int FIRST_NEW_ROW = 16;
template <class Shape> using HeadTile = Tile<FIRST_NEW_ROW + 2 * FEW_TOKENS, Shape::KEY_DIM>;

// The new keys that a block attends to.
struct NewKeys {
  int first, count;

  DEVICE explicit NewKeys(const Work &work)
      : first(work.sequence.position(0)),
        count(min(max(work.end_key - first, 0), work.sequence.query_len)) {}
};

// What a thread can know of the head that it prepares before the previous kernel ends. A block's
// heads are its queries, and then the new keys and values.
template <class Shape> struct NewHead {
  // The number of threads that prepare one head.
  static constexpr int LANES = Shape::KEY_DIM <= 64 ? 4 : Shape::KEY_DIM <= 128 ? 8 : 16;
  using UnitAngles = Angles<f32, CHUNK>;
  // 0, 1 and 2 are Q, K and V. Threads past the last head repeat a query and have a negative row,
  // so that warps stay whole.
  int which, tile_row, head, token;
  KeyPlace place;
  UnitAngles angles = UnitAngles::unknown();

  DEVICE NewHead(const QkvDecodeParams &params, const Work &work, NewKeys keys, int first,
                 bool rotated) {
    const AttentionParams &p = params.attention;
    const int row = first + threadIdx.x / LANES, past_queries = row - work.rows;
    const bool is_stored = past_queries >= 0 && past_queries < 2 * keys.count;
    const QueryRow query(p, work, min(row, work.rows - 1));
    which = is_stored ? 1 + past_queries % 2 : 0;
    tile_row = is_stored ? FIRST_NEW_ROW + past_queries : past_queries < 0 ? row : -1;
    head = is_stored ? work.kv_head : query.head;
    const int own = is_stored ? past_queries / 2 : query.token;
    token = p.query_starts.data ? work.sequence.first_token + own : work.seq;
    place = KeyPlace(p, work.seq, keys.first + own, is_stored ? work.end_key : 0);
    const uint32_t position = params.table ? global<uint32_t>(params.positions, token) : 0;
    if (rotated && position < params.table_positions)
      angles =
          UnitAngles::load(params.table, params.parts[0].rotary_dim, position, threadIdx.x % LANES);
  }
};

// Waits for the previous kernel, fills the tile, and stores the new keys and values.
template <class T, class Shape, bool FP8>
DEVICE void prepare_heads(const QkvDecodeParams &params, const Work &work, NewKeys keys,
                          const Unit<CHUNK> &unit, NewHead<Shape> own, HeadTile<Shape> tile) {
  using Values = Pack<T, CHUNK>;
  constexpr int LANES = NewHead<Shape>::LANES;
  const AttentionParams &p = params.attention;
#pragma unroll 1
  for (int first = 0;;) {
    const int which = own.which;
    const QkvPart &part = params.parts[which];
    const Address source = head_address(part.source, 0, own.token, own.head);
    const bool normed = part.norm.data, rotated = unit.rotated && part.rotary_dim;
    const bool stores = which && !own.place.absent() && own.place.in_range(p);
    const Address slot =
        head_address(part.destination, own.place.block.low, own.place.offset, own.head);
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
    if (rotated) own.angles.rotate(y, params.interleaved);

    UNROLL for (int side = 0; side < 2; ++side) {
      if (!unit.present[side] || own.tile_row < 0) continue;
      const Values pack = Values::of([&](int j) { return y[side * CHUNK + j]; });
      const int tile_row = own.tile_row, chunk = unit.packs[side];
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
    if (first >= work.rows + 2 * keys.count) return;
    own = NewHead<Shape>(params, work, keys, first, unit.rotated);
  }
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void qkv_decode(const QkvDecodeParams &params) {
  static_assert(HeadTile<Shape>::BYTES + WarpKeys<Shape, FP8>::BLOCK_BYTES == Shape::SHARED_BYTES);
  extern __shared__ __align__(128) char shared[];
  const AttentionParams &p = params.attention;

  release_next_kernel();
  const Work work = short_work(p, Splits(p), blockIdx.x, Shape::ROWS, WARP_KEYS);
  // An idle block stays resident until the next kernel's blocks have been placed: see
  // `Grid::paired`.
  if (work.rows <= 0) return await_previous_kernel();
  const NewKeys added(work);
  WarpKeys<Shape, FP8> keys(p, work, shared + HeadTile<Shape>::BYTES,
                            min(work.end_key, added.first));
  // Which columns are rotated depends on the table alone, and is the same for Q and K.
  const Unit<CHUNK> unit(params.parts[0], threadIdx.x % NewHead<Shape>::LANES, params.interleaved);
  const NewHead<Shape> own(params, work, added, 0, unit.rotated);

  // Rows past the queries and columns past the head stay zero.
  const HeadTile<Shape> heads{shared_address(shared)};
  for (int at = 16 * threadIdx.x; at < heads.BYTES; at += 16 * Shape::THREADS) {
    store_chunk(heads.base + at, {});
  }
  keys.fill_ring();
  __syncthreads();
  prepare_heads<T, Shape, FP8>(params, work, added, unit, own, heads);
  __syncthreads();

  keys.template attend<T, ADJUSTED>(heads, [&](int first_key, auto key_tile, auto value_tile) {
    const int first_row = added.first - first_key, chunk = lane_id();
    if (first_row >= WARP_KEYS) return;
#pragma unroll 1
    for (int n = max(-first_row, 0); n < min(added.count, WARP_KEYS - first_row); ++n) {
      if (chunk >= Shape::KEY_DIM / CHUNK >> FP8) break;
      const auto of = [&](int which) {
        return load_chunk(heads.at(FIRST_NEW_ROW + 2 * n + which, 0, 0, chunk));
      };
      store_chunk(key_tile.at(first_row + n, 0, 0, chunk), of(0));
      store_chunk(value_tile.at(first_row + n, 0, 0, chunk), of(1));
    }
    __syncwarp();
  });
  if (work.slot != UNSPLIT) merge_if_last<T, Shape::THREADS>(p, work);
}

#define QKV_DECODE(...) DECODE_KERNELS(qkv_decode, QkvDecodeParams, 2, __VA_ARGS__)
QKV_DECODE_TILINGS(QKV_DECODE)
