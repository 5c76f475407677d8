// A split-K GEMM: a packed linear layer for any number of tokens (sm_80, and wgmma on Hopper).
//
// Contract: as few.cuh without a norm. Weights are rounded to T on their way into the tensor cores.
// The kernels that end in `mapped` follow a `RowMap`.
// Tiling: a block has up to TOKENS tokens, and a warp a tile of 16 weight rows. The taller a block,
// the less often x is read, but a matrix has few that tall, so teams of warps or whole blocks share
// out the columns: see tile_sums.cuh. A warp streams its tile through its own ring, which fills
// while the previous kernel still runs, and decodes it into left operands. A team shares a ring of
// tokens.
#pragma once
#include "common/mma.cuh"
#include "formats/scales.cuh"
#include "linear/token_ring.cuh"
#include "linear/weight_ring.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "common/wgmma.cuh"
template <int TOKENS> constexpr bool BY_WARPGROUP = TOKENS > MAX_TEAM_TOKENS;
#else
template <int TOKENS> constexpr bool BY_WARPGROUP = false;
#endif

// sums += a x^T over STEPS times 16 columns of a stage, from step `first` on. By warpgroups, the
// products run on while the caller decodes the next weights, and only earlier ones have ended.
template <class T, int TILES, int STEPS, class Stage>
DEVICE void multiply_steps(float (&sums)[TILES][4], const Fragment (&a)[STEPS], Stage x,
                           int first) {
  if constexpr (BY_WARPGROUP<8 * TILES>) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const Descriptor b(x);
    begin_products();
    UNROLL for (int s = 0; s < STEPS; ++s) {
      wgmma<T, true, true>(sums, a[s], b.advanced(depth_offset<Stage>(first + s)));
    }
    commit_products();
    await_product_groups<1>();
#endif
  } else {
    UNROLL for (int i = 0; i < STEPS / 2 * TILES; ++i) {
      const int s = i / TILES * 2, t = i % TILES;
      uint32_t b[4];
      load_matrices(b, x.at(lane_id() % 8, lane_id() / 8, 8 * t, 2 * (first + s)));
      mma<T>(sums[t], a[s], b[0], b[1]);
      mma<T>(sums[t], a[s + 1], b[2], b[3]);
    }
  }
}

template <class T, class Codes, int TOKENS, bool MAPPED>
DEVICE void packed_batch(const BatchParams &params) {
  // Published files use MXFP4 only for experts, so only the mapped kernels have its faster decoder.
  if constexpr (MAPPED && std::is_same_v<Codes, Table> && !IS_F16<T>) {
    if (Number(params.linear.layout.scale) == Number::Power)
      return packed_batch<T, Fp4, TOKENS, MAPPED>(params);
  }
  constexpr bool TEAMS = !MAPPED && TOKENS <= MAX_TEAM_TOKENS;
  // An expert has few columns, so it pays to skip the records past the end of its last block. In
  // the widest tile, `mma.sync` has no registers to spare for that.
  constexpr bool ENDS_EARLY = MAPPED && (TOKENS < WIDEST_BATCH || BY_WARPGROUP<TOKENS>);
  extern __shared__ __align__(1024) char shared[];
  const LinearParams &p = params.linear;
  TileShare share(p, p.block_rows, TOKENS, TEAMS ? p.teams : 1);
  MappedTile mapped;
  if constexpr (MAPPED) {
    share.follow(mapped = MappedTile(p.map, p.weights_settled));
    if (share.tokens == 0) return await_previous_kernel();
  }
  if (MAPPED && TOKENS == WIDEST_BATCH) share.trim(p);
  if (!MAPPED && TOKENS == WIDEST_BATCH && p.tall_blocks) share.shorten(p);
  char *const codebook = shared + share.teams * p.token_stages * TokenStage<TOKENS>::BYTES;

  const int warp = warp_id(), team_warps = share.rows / TILE_ROWS;
  const int own_team = TEAMS ? warp / team_warps : 0, blocks = ceil_div(p.columns, BLOCK_COLUMNS);
  const int first_block = share.bound(p, blocks, own_team);
  const int end_block = share.bound(p, blocks, own_team + 1);
  const Team team{own_team, team_warps, warp - own_team * team_warps, first_block * BLOCK_COLUMNS,
                  min(end_block * BLOCK_COLUMNS, ENDS_EARLY ? p.columns : INT_MAX)};
  const Address tile =
      weight_address<TILE_ROWS>(p, share.first_output, share.outputs, team.warp * TILE_ROWS) +
      mapped.offset(p, team.warp * TILE_ROWS >= share.outputs);

  const bool idle = TOKENS == WIDEST_BATCH && warp >= team_warps;

  WeightRing weights(p, codebook + p.layout.codebook_bytes, warp, TOKENS < WIDEST_BATCH);
  if (!p.weights_settled) await_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < min(p.weight_stages, end_block - first_block) && !idle; ++i)
    weights.fetch(i, {p, tile, (first_block + i) * p.layout.bytes});
  TokenRing<TOKENS, MAPPED> tokens(params, share, team, shared);
  stage_codebook<Codes>(p.layout, codebook);
  const ScalePlaces places(p.layout);
  __syncthreads();
  if (idle) return;
  if (p.weights_settled) p.follows_in_stack ? release_next_kernel() : await_previous_kernel();
  tokens.fill();

  float sums[TOKENS / 8][4] = {};
  share.with_tiles<MAPPED>(sums, [&](auto &own) {
    constexpr int WIDTH = 8 * std::extent_v<std::remove_reference_t<decltype(own)>>;
    // Steps of 16 columns that are decoded at a time.
    constexpr int STEPS = WIDTH == 64 || WIDTH < TOKENS ? 4 : 2;
    // Each way out of the loop has its own wait. With one for all, ptxas serialises every wgmma.
    const auto await_sums = [&] {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      if constexpr (BY_WARPGROUP<TOKENS>) await_products<0>(own);
#endif
    };
    pin(own);
#pragma unroll 1
    for (int block = first_block; block < end_block; ++block) {
      const char *const at = weights.front();
      const HalfScales<T, Codes> scales({p.layout, at, places, p.columns - block * BLOCK_COLUMNS});
      UNROLL for (int record = 0; record < BLOCK_COLUMNS / RECORD_COLUMNS; ++record) {
        if (ENDS_EARLY && record > 0 &&
            block * BLOCK_COLUMNS + record * RECORD_COLUMNS >= p.columns)
          return await_sums();
        const Codes codes({at + p.layout.codes_at[record], p.layout, codebook});
        if ((record + 1) * RECORD_COLUMNS == BLOCK_COLUMNS) {
          const uint32_t freed = weights.pop(), ahead = block + p.weight_stages;
          if (ahead < end_block) weights.fetch(freed, {p, tile, ahead * p.layout.bytes});
        }
        UNROLL for (int first = 0; first < RECORD_COLUMNS / 16; first += STEPS) {
          Fragment a[STEPS];
          scales.decode(a, codes, record, first);
          const int step = (record * RECORD_COLUMNS / 16 + first) % (STAGE_COLUMNS<TOKENS> / 16);
          if (step == 0) tokens.next();
          multiply_steps<T>(own, a, tokens.current(), step);
          if (step == 0) tokens.leave_previous();
        }
      }
    }
    await_sums();
  });
  share.finish<T, MAPPED>(p, sums, shared, team.index);
  // The next kernel waits for a stack's last launch alone, so that must not end before the others.
  if (p.follows_in_stack && blockIdx.x == 0) await_previous_kernel();
}

// With few tokens there is room for the next kernel's block too, so that it can start early.
constexpr int most_threads(int tokens) {
  return WARP * (tokens == NARROW_BATCH ? MAX_NARROW_WARPS : MAX_BATCH_WARPS);
}
#define BATCH_KERNEL(T, CODES, MAPPED, SUFFIX, TOKENS)                                             \
  extern "C" __global__ void __launch_bounds__(most_threads(TOKENS),                               \
                                               TOKENS <= NARROW_BATCH ? 2 : 1)                     \
      batch_##T##_##CODES##_##TOKENS##SUFFIX(const __grid_constant__ BatchParams params) {         \
    packed_batch<T, CODES, TOKENS, MAPPED>(params);                                                \
  }
#define PACKED_BATCH_KERNELS(T, CODES)                                                             \
  EACH_BATCH_TOKENS(BATCH_KERNEL, T, CODES, false, )                                               \
  EACH_MAPPED_TOKENS(BATCH_KERNEL, T, CODES, true, _mapped)
