// A split-K GEMM of FP8 weights and FP8 tokens, for up to a thousand or so of those (sm_90a).
//
// Contract: as packed_batch.cuh, for a weight that has a multiple of 128 columns. It has a scale
// for each row or, in the kernels that end in `blocks`, for each 128 columns of one. x is as
// `fp8_tokens` leaves it for this kernel: in the order of the weight's codes, with a token's scale
// behind its row.
// Tiling: that of packed_batch.cuh in warpgroups. The codes go to the tensor cores as they are. The
// ring of tokens takes two codes for one of its columns.
#include "common/wgmma.cuh"
#include "formats/scales.cuh"
#include "linear/token_ring.cuh"
#include "linear/weight_ring.cuh"

// The columns of one product.
constexpr int DEPTH = 32;

// The sums of a lane's two rows are kept in units of their latest scales, so that one accumulator
// serves all blocks of columns.
struct Units {
  float2 latest{1.f, 1.f}, largest{FLT_MIN, FLT_MIN};

  template <int TILES> DEVICE void change_to(float2 scale, float (&sums)[TILES][4]) {
    largest = {fmaxf(largest.x, fabsf(scale.x)), fmaxf(largest.y, fabsf(scale.y))};
    const float2 next{bounded(scale.x, largest.x), bounded(scale.y, largest.y)};
    const float2 by{__fdividef(latest.x, next.x), __fdividef(latest.y, next.y)};
    UNROLL for (int i = 0; i < 4 * TILES; ++i) sums[i / 4][i % 4] *= i % 4 < 2 ? by.x : by.y;
    latest = next;
  }

private:
  // In a smaller unit the sums could overflow, and a block this light changes none of their bits.
  static DEVICE float bounded(float scale, float largest) {
    return copysignf(fmaxf(fabsf(scale), fmaxf(largest * 0x1p-40f, 0x1p-100f)), scale);
  }
};

template <class T, int TOKENS, bool IN_BLOCKS> DEVICE void hopper_fp8(const BatchParams &params) {
  constexpr int STAGE_DEPTH = 2 * STAGE_COLUMNS<TOKENS>;
  static_assert(STAGE_DEPTH <= BLOCK_COLUMNS);
  extern __shared__ __align__(1024) char shared[];
  const LinearParams &p = params.linear;
  TileShare share(p, p.block_rows, TOKENS);
  if (TOKENS == WIDEST_BATCH && p.tall_blocks) share.shorten(p);
  const int warp = warp_id(), warps = share.rows / TILE_ROWS;
  const int blocks = ceil_div(p.columns, BLOCK_COLUMNS);
  const int first_block = share.bound(p, blocks, 0), end_block = share.bound(p, blocks, 1);
  const int end_column = min(end_block * BLOCK_COLUMNS, p.columns);
  const Team team{0, warps, warp, first_block * BLOCK_COLUMNS / 2, end_column / 2};
  const Address tile =
      weight_address<TILE_ROWS>(p, share.first_output, share.outputs, warp * TILE_ROWS);

  WeightRing weights(p, shared + p.token_stages * TokenStage<TOKENS>::BYTES, warp,
                     p.tokens <= TOKENS);
  if (!p.weights_settled) await_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < min(p.weight_stages, end_block - first_block) && warp < warps; ++i)
    weights.fetch(i, {p, tile, (first_block + i) * p.layout.bytes});
  TokenRing<TOKENS> tokens(params, share, team, shared);
  __syncthreads();
  if (warp >= warps) return;
  if (p.weights_settled) await_previous_kernel();
  tokens.fill();

  float sums[TOKENS / 8][4] = {};
  Units units;
  pin(sums);
#pragma unroll 1
  for (int block = first_block; block < end_block; ++block) {
    const char *const at = weights.front();
    const int columns = p.columns - block * BLOCK_COLUMNS;
    float2 scale = units.latest;
    if (IN_BLOCKS || block == first_block) {
      scale = Scales<Fp8>(p.layout, at, ScalePlaces(p.layout, columns), columns).scale[0];
    }
    UNROLL for (int first = 0; first < BLOCK_COLUMNS; first += FP8_BLOCK) {
      if (first >= columns) break;
      // A lane has the scales of one record of its rows.
      const int owner = lane_id() / 4 * 4 + first / RECORD_COLUMNS;
      if (IN_BLOCKS || (block == first_block && first == 0)) {
        const float2 own{__shfl_sync(ALL_LANES, scale.x, owner),
                         __shfl_sync(ALL_LANES, scale.y, owner)};
        if constexpr (IN_BLOCKS)
          units.change_to(own, sums);
        else
          units.latest = own;
      }
      Fragment a[FP8_BLOCK / DEPTH];
      UNROLL for (int record = 0; record < FP8_BLOCK / RECORD_COLUMNS; ++record) {
        const Plane<8> codes(at + p.layout.codes_at[first / RECORD_COLUMNS + record]);
        UNROLL for (int i = 0; i < 8; ++i) {
          a[2 * record + i / 4][i % 4] = codes.word(i % 2 * 4 + i / 2);
        }
      }
      if (first % STAGE_DEPTH == 0) tokens.next();
      const Descriptor b(tokens.current());
      pin(sums);
      begin_products();
      UNROLL for (int s = 0; s < FP8_BLOCK / DEPTH; ++s) {
        const int step = first % STAGE_DEPTH / DEPTH + s;
        wgmma_e4m3(sums, a[s], b.advanced(depth_offset<TokenStage<TOKENS>>(step)));
      }
      commit_products();
      if (first % STAGE_DEPTH == 0) tokens.leave_previous();
      if (first + FP8_BLOCK == BLOCK_COLUMNS) {
        const uint32_t freed = weights.pop(), ahead = block + p.weight_stages;
        if (ahead < end_block) weights.fetch(freed, {p, tile, ahead * p.layout.bytes});
      }
      // The other warpgroups keep the tensor cores busy meanwhile.
      await_products<0>(sums);
    }
  }

  UNROLL for (int i = 0; i < TOKENS / 4; ++i) {
    const int token =
        share.first_token + min(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, share.tokens - 1);
    const float of_token = global<float>(p.x + token * p.x_stride + p.columns) / Fp8::UNIT;
    sums[i / 2][i % 2] *= of_token * units.latest.x;
    sums[i / 2][2 + i % 2] *= of_token * units.latest.y;
  }
  share.finish<T, false>(p, sums, shared);
}

#define FP8_KERNEL(T, TOKENS, IN_BLOCKS, SUFFIX)                                                   \
  extern "C" __global__ void __launch_bounds__(WARP *MAX_BATCH_WARPS, 1)                           \
      hopper_fp8_##T##_##TOKENS##SUFFIX(const __grid_constant__ BatchParams params) {              \
    hopper_fp8<T, TOKENS, IN_BLOCKS>(params);                                                      \
  }
#define FP8_KERNELS(T, TOKENS) FP8_KERNEL(T, TOKENS, false, ) FP8_KERNEL(T, TOKENS, true, _blocks)
FP8_KERNELS(f16, 64)
FP8_KERNELS(f16, 128)
FP8_KERNELS(bf16, 64)
FP8_KERNELS(bf16, 128)
