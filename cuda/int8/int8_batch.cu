// A split-K GEMM on the integer tensor cores: a packed linear layer for many tokens that have been
// rounded to int8 (sm_80). A GeForce card multiplies those four times as fast as halves.
//
// Contract: as packed_batch.cuh, for any codes but FP8, where x is what int8_tokens.cu wrote and
// `x_stride` leads from one tile of tokens to the next. Codes and scales are exact. What a group
// adds to each of its weights is rounded to bf16, as is its sum of x.
// Tiling: a block has WIDEST_BATCH tokens, and each of its warps a tile of 16 weight rows, which it
// streams through a ring of its own. The warps share a ring of tokens. Blocks may share out the
// columns: see tile_sums.cuh.
#include "common/mma.cuh"
#include "formats/scales.cuh"
#include "int8/stage.cuh"
#include "linear/tile_sums.cuh"
#include "linear/weight_ring.cuh"

// A sum of bytes that starts from this float's bits can be read as a float, with no conversion.
constexpr float ORIGIN = 0xc00000;

// A record's values as left operands, one for each 32 columns.
template <class Codes> DEVICE void signed_values(Fragment (&a)[2], const Codes &codes) {
  UNROLL for (int i = 0; i < 8; ++i) {
    const int quad = i / 2 + i % 2 * 4;
    uint32_t &bytes = a[i / 4][i % 4];
    if constexpr (std::is_same_v<Codes, Binary>)
      bytes = codes.signs.bytes(quad) * 0xfe + 0x01010101u;
    else
      bytes = (codes.bytes(quad) + (128 - Codes::BIAS) * 0x01010101u) ^ 0x80808080u;
  }
  UNROLL for (int i = 0; i < 4 && std::is_same_v<Codes, Table>; ++i) {
    uint32_t &even = a[i / 2][i % 2], &odd = a[i / 2][2 + i % 2], first = even;
    even = __byte_perm(first, odd, 0x6420), odd = __byte_perm(first, odd, 0x7531);
  }
}

template <class Codes, int TILES>
DEVICE void multiply_record(float (&totals)[TILES][4], const Codes &codes,
                            const Scales<Codes> &scales, const Int8Stage &stage, int record) {
  // Groups of weights within one group of x.
  constexpr int WITHIN = Codes::GROUP == 16 ? 2 : 1;
  Fragment a[2];
  signed_values(a, codes);
  float of_row[2][WITHIN][2], origins[2][2] = {};
  UNROLL for (int i = 0; i < 4 * WITHIN; ++i) {
    const int half = i / 2 / WITHIN, n = i / 2 % WITHIN, row = i % 2;
    const float2 own = scales.scale[(32 * half + 16 * n) / Codes::GROUP];
    of_row[half][n][row] = from_owner(row ? own.y : own.x, record);
    origins[half][row] -= ORIGIN * of_row[half][n][row];
  }
  UNROLL for (int t = 0; t < TILES; ++t) {
    const uint4 x = stage.codes[record % 2][t][lane_id()];
    const float4 of_token = stage.scales[record % 2][t][lane_id() % 4];
    UNROLL for (int half = 0; half < 2; ++half) {
      const uint32_t b[2] = {half ? x.z : x.x, half ? x.w : x.y};
      float sums[4];
      UNROLL for (int n = 0; n < WITHIN; ++n) {
        int exact[4];
        if constexpr (WITHIN == 1)
          mma_signed_bytes(exact, a[half], b[0], b[1], __float_as_int(ORIGIN));
        else
          mma_signed_bytes(exact, a[half][2 * n], a[half][2 * n + 1], b[n], __float_as_int(ORIGIN));
        UNROLL for (int i = 0; i < 4; ++i) sums[i] = fmaf(
            __int_as_float(exact[i]), of_row[half][n][i / 2], n ? sums[i] : origins[half][i / 2]);
      }
      UNROLL for (int i = 0; i < 4; ++i) totals[t][i] =
          fmaf(sums[i], (&of_token.x)[2 * half + i % 2], totals[t][i]);
    }
  }
}

// For the tiles whose sums of x the block's stage `half` has.
template <class Codes, int TILES>
DEVICE void add_offsets(float (&totals)[TILES][4], const Scales<Codes> &scales,
                        const Int8Stage &stage, int half) {
  const auto pairs = [&](int row, int first, int second) {
    const float2 low = scales.offset[first], high = scales.offset[second];
    return pack_pair<bf16>(row ? low.y : low.x, row ? high.y : high.x);
  };
  UNROLL for (int t = half * TOKEN_TILES / 2; t < min((half + 1) * TOKEN_TILES / 2, TILES); ++t) {
    const uint2 sums = stage.sums[t % (TOKEN_TILES / 2)][lane_id()];
    if constexpr (Codes::GROUP == 16) {
      mma<bf16>(totals[t], {pairs(0, 0, 2), pairs(1, 0, 2), pairs(0, 1, 3), pairs(1, 1, 3)}, sums.x,
                sums.y);
    } else {
      const uint32_t both = as_bits(__hadd2(as_pair<bf16>(sums.x), as_pair<bf16>(sums.y)));
      mma_8_columns(totals[t], pairs(0, 0, 1), pairs(1, 0, 1), both);
    }
  }
}

template <class Codes, bool MAPPED> DEVICE void int8_batch(const LinearParams &p) {
  extern __shared__ __align__(128) char shared[];
  Int8Stage *const stages = reinterpret_cast<Int8Stage *>(shared);
  char *const codebook = shared + INT8_STAGES * sizeof(Int8Stage);
  TileShare share(p, INT8_THREADS / WARP * TILE_ROWS, WIDEST_BATCH);
  MappedTile mapped;
  int token_tile = share.first_token / WIDEST_BATCH;
  if constexpr (MAPPED) {
    share.follow(mapped = MappedTile(p.map));
    if (share.tokens == 0) return;
    token_tile = divide(int(blockIdx.x), p.map.blocks_per_tile);
  }
  const int warp = warp_id(), blocks = ceil_div(p.columns, BLOCK_COLUMNS);
  const int first_block = share.bound(p, blocks, 0), end_block = share.bound(p, blocks, 1);
  const Address tile =
      weight_address<TILE_ROWS>(p, share.first_output, share.outputs, warp * TILE_ROWS) +
      mapped.offset(p, warp * TILE_ROWS >= share.outputs);

  WeightRing weights(p, codebook + p.layout.codebook_bytes, warp, false);
  await_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < min(p.weight_stages, end_block - first_block); ++i)
    weights.fetch(i, {p, tile, (first_block + i) * p.layout.bytes});
  Address next = p.x + token_tile * p.x_stride + 2 * first_block * sizeof(Int8Stage);
  int stages_left = 2 * (end_block - first_block), stage = INT8_STAGES - 1;
  const auto fetch_tokens = [&](int into) {
    if (stages_left-- > 0) {
      UNROLL for (int at = 0; at < sizeof(Int8Stage); at += 16 * INT8_THREADS)
          copy_chunk_async(shared_address(stages + into) + 16 * threadIdx.x + at,
                           next + 16 * threadIdx.x + at, true);
    }
    commit_copies();
    next += sizeof(Int8Stage);
  };
  static_assert(sizeof(Int8Stage) % (16 * INT8_THREADS) == 0);
  UNROLL for (int i = 0; i < INT8_STAGES - 1; ++i) fetch_tokens(i);
  stage_codebook<Codes>(p.layout, codebook);
  const ScalePlaces places(p.layout);

  float sums[TOKEN_TILES][4] = {};
  share.with_tiles<MAPPED>(sums, [&](auto &totals) {
#pragma unroll 1
    for (int block = first_block; block < end_block; ++block) {
      const char *const at = weights.front();
      const Scales<Codes> scales(p.layout, at, places, p.columns - block * BLOCK_COLUMNS);
      const auto codes_of = [&](int record) {
        return Codes({at + p.layout.codes_at[record], p.layout, codebook});
      };
      const Codes codes[4] = {codes_of(0), codes_of(1), codes_of(2), codes_of(3)};
      const uint32_t freed = weights.pop(), ahead = block + p.weight_stages;
      if (ahead < end_block) weights.fetch(freed, {p, tile, ahead * p.layout.bytes});
      UNROLL for (int half = 0; half < 2; ++half) {
        await_copies<INT8_STAGES - 2>();
        __syncthreads();
        const int freed_stage = stage;
        stage = stage + 1 == INT8_STAGES ? 0 : stage + 1;
        UNROLL for (int record : {2 * half, 2 * half + 1}) {
          multiply_record(totals, codes[record], scales, stages[stage], record);
          // Straight after the barrier, all warps would copy at once and idle the tensor cores.
          if (record % 2 == 0) fetch_tokens(freed_stage);
        }
        if constexpr (Codes::OFFSETS) add_offsets(totals, scales, stages[stage], half);
      }
    }
  });
  if (p.dtype == DTYPE_F16)
    share.finish<f16, MAPPED>(p, sums, shared);
  else
    share.finish<bf16, MAPPED>(p, sums, shared);
}

#define KERNEL(NAME, CODES, MAPPED)                                                                \
  extern "C" __global__ void __launch_bounds__(INT8_THREADS, 1)                                    \
      NAME(const __grid_constant__ LinearParams params) {                                          \
    int8_batch<CODES, MAPPED>(params);                                                             \
  }
#define KERNELS(CODES)                                                                             \
  KERNEL(int8_batch_##CODES, CODES, false) KERNEL(int8_batch_##CODES##_mapped, CODES, true)
EACH_WHOLE_CODES(KERNELS)
