// Rounds tokens to int8 for int8_batch.cu, with a scale for each 32 columns (sm_80).
//
// Contract: x is in f16 or bf16, with 16-byte aligned rows. Every stage is written whole, with
// zeros for what lies outside x. With a row map, each of its tiles has stages of its own, and its
// rows are gathered. A group that is not finite gets a scale of NaN.
// Tiling: a warp has eight tokens and a block of 256 columns.
#include "common/branchless.cuh"
#include "common/sync.cuh"
#include "common/transpose.cuh"
#include "common/vec.cuh"
#include "int8/stage.cuh"
#include "linear/row_map.cuh"

template <class T> DEVICE void int8_tokens(const Int8TokensParams &p) {
  int group = blockIdx.x * (MAP_THREADS / WARP) + threadIdx.x / WARP;
  const int tile = group % TOKEN_TILES, g = lane_id() / 4, c = lane_id() % 4;
  group /= TOKEN_TILES;
  const int block = split_off(group, p.blocks);
  Int8Stage *const stages = &global<Int8Stage>(p.out, (group * p.blocks.value + block) * 2);
  await_previous_kernel();
  int first_token = group * WIDEST_BATCH, tokens = p.tokens - first_token;
  if (p.tiles) {
    const uint4 mapped = global<uint4>(p.tiles, group);
    first_token = mapped.y, tokens = mapped.z;
    if (tokens == 0) return;
  }

  const int token = 8 * tile + g, first_column = block * BLOCK_COLUMNS + 8 * c;
  const uint32_t source = token < tokens ? row_of_x(p.sources, first_token + token) : 0;
  const Address row = p.x + source * p.x_stride + 2 * first_column;
  Pack<T, 8> groups[8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    if (token < tokens && 32 * i < p.columns - first_column)
      groups[i] = Pack<T, 8>::load(row + 64 * i);
  }
  float own_sums[4] = {};
  UNROLL for (int record = 0; record < 4; ++record) {
    Int8Stage &stage = stages[record / 2];
    uint32_t quads[4];
    UNROLL for (int half = 0; half < 2; ++half) {
      Pack<T, 8> &x = groups[2 * record + half];
      transpose_among_four<1>(x.words);
      float largest = 0.f;
      UNROLL for (int i = 0; i < 8; ++i) largest = max_or_nan(largest, fabsf(x[i]));
      UNROLL for (int other : {1, 2}) largest =
          max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, other));
      // The floor keeps its reciprocal finite.
      const float scale = isfinite(largest) ? fmaxf(largest * (1.f / 127), FLT_MIN) : NAN;
      const float inverse = __frcp_rn(scale);
      if (c == 0) (&stage.scales[record % 2][tile][g / 2].x)[2 * half + g % 2] = scale;
      UNROLL for (int quad = 0; quad < 2; ++quad) {
        uint32_t &word = quads[2 * half + quad] = 0;
        int sum = 0;
        UNROLL for (int byte = 0; byte < 4; ++byte) {
          const int code = __float2int_rn(x[4 * quad + byte] * inverse);
          word |= (code & 255u) << 8 * byte, sum += code;
        }
        UNROLL for (int other : {1, 2}) sum += __shfl_xor_sync(ALL_LANES, sum, other);
        if (c == record) own_sums[2 * half + quad] = sum * scale;
      }
    }
    stage.codes[record % 2][tile][lane_id()] = {quads[0], quads[1], quads[2], quads[3]};
  }
  stages[tile / 8].sums[tile % 8][lane_id()] = {pack_pair<bf16>(own_sums[0], own_sums[2]),
                                                pack_pair<bf16>(own_sums[1], own_sums[3])};
}

#define KERNEL(T)                                                                                  \
  extern "C" __global__ void __launch_bounds__(MAP_THREADS)                                        \
      int8_tokens_##T(const __grid_constant__ Int8TokensParams params) {                           \
    int8_tokens<T>(params);                                                                        \
  }
KERNEL(f16)
KERNEL(bf16)
