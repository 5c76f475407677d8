// Attention for few query rows, at the speed of memory (sm_80).
//
// Contract: AttentionParams on either schedule, in f16 or bf16, with 16-byte aligned rows and a
// positive scale. The cache has that dtype or is FP8.
// Tiling: see decode.cuh.
#include "attention/decode.cuh"

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void decode(const AttentionParams &p) {
  using QueryTile = Tile<Shape::ROWS, Shape::KEY_DIM>;
  static_assert(QueryTile::BYTES + WarpKeys<Shape, FP8>::BLOCK_BYTES == Shape::SHARED_BYTES);
  extern __shared__ __align__(128) char shared[];

  const Work work = await_work(p, Shape::ROWS, WARP_KEYS);
  if (work.rows <= 0) return;

  WarpKeys<Shape, FP8> keys(p, work, shared + QueryTile::BYTES, work.end_key);
  const QueryTile queries{shared_address(shared)};
  if (keys.warp == 0)
    copy_rows_async<Shape::ROWS>(queries, 0, query_row(p, work, lane_id()), 0, p.key_dim);
  commit_copies();
  keys.fill_ring();
  await_copies<WarpKeys<Shape, FP8>::STAGES>();
  __syncthreads();
  keys.template attend<T, ADJUSTED>(queries, [](int, auto, auto) {});
}

#define DECODE(...) DECODE_KERNELS(decode, AttentionParams, 1, __VA_ARGS__)
DECODE_TILINGS(DECODE)
