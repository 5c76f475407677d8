// A packed linear layer for a few tokens, in f32 arithmetic on any GPU.
//
// Contract: as few.cuh without a norm, with x in f32 and its rows 8-byte aligned, an even number of
// columns, and the result in any dtype. Weights are not rounded. The kernels that end in `mapped`
// follow a `RowMap`.
// Tiling: a block has a tile of 16 rows and up to GENERAL_TOKENS tokens; gated, half of its warps
// take up's tile. Warps take turns at blocks of columns, and add up at the end.
#include "common/reduce.cuh"
#include "formats/scales.cuh"
#include "linear/row_map.cuh"

constexpr int WARPS = GENERAL_THREADS / WARP;

template <class Codes, bool MAPPED> DEVICE void packed_general(const LinearParams &p) {
  __shared__ float sums_of_warp[WARPS][GENERAL_TOKENS][TILE_ROWS];
  const int warp = warp_id(), lane = lane_id(), team_warps = WARPS >> is_gated(p);
  const MappedTile mapped = MAPPED ? MappedTile(p.map) : MappedTile(p, GENERAL_TOKENS);
  const int first_output = mapped.row_block * TILE_ROWS, first_token = mapped.first_token;
  const int tokens = mapped.tokens;
  if (MAPPED && tokens == 0) return;
  const Address tile =
      weight_address<TILE_ROWS>(p, first_output, TILE_ROWS, warp / team_warps * TILE_ROWS) +
      (MAPPED ? mapped.offset(p, warp >= team_warps) : 0);
  const auto prefetch = [&](uint64_t block) {
    for (uint64_t at = block * p.layout.bytes + lane * LINE_BYTES;
         at < min((block + 1) * p.layout.bytes, p.weight_strides[0]); at += WARP * LINE_BYTES)
      prefetch_line(tile + at);
  };
  prefetch(warp % team_warps);
  await_previous_kernel();

  float sums[GENERAL_TOKENS][2] = {};
#pragma unroll 1
  for (int block = warp % team_warps; block * BLOCK_COLUMNS < p.columns; block += team_warps) {
    prefetch(block + team_warps);
    const char *const at = &global<char>(tile, uint64_t(block) * p.layout.bytes);
    const int columns = min(BLOCK_COLUMNS, p.columns - block * BLOCK_COLUMNS);
    const auto codes_of = [&](int record) {
      return Codes({at + p.layout.codes_at[record], p.layout, global_codebook<Codes>(p.layout)});
    };
    Codes codes = codes_of(0);
    const ScalePlaces places(p.layout, columns);
    const Scales<Codes> scales(p.layout, at, places, columns);
#pragma unroll 1
    for (int record = 0; record * RECORD_COLUMNS < columns; ++record) {
      float2 weights[2][8];
      decode_floats(weights, codes, scales, record);
      if ((record + 1) * RECORD_COLUMNS < columns) codes = codes_of(record + 1);
      const int column = block * BLOCK_COLUMNS + record * RECORD_COLUMNS + lane % 4 * 2;
      UNROLL for (int t = 0; t < GENERAL_TOKENS; ++t) {
        if (t >= tokens) break;
        const Address x = p.x + (first_token + t) * p.x_stride + sizeof(f32) * column;
        UNROLL for (int i = 0; i < 8; ++i) {
          const float2 pair = column + 8 * i < p.columns ? global<float2>(x, 4 * i) : float2{};
          UNROLL for (int h = 0; h < 2; ++h) {
            sums[t][h] = fmaf(weights[h][i].y, pair.y, fmaf(weights[h][i].x, pair.x, sums[t][h]));
          }
        }
      }
    }
  }
  UNROLL for (int i = 0; i < 2 * GENERAL_TOKENS; ++i) {
    const float sum = lanes_sum(sums[i / 2][i % 2], 4);
    if (lane % 4 == 0) sums_of_warp[warp][i / 2][i % 2 * 8 + lane / 4] = sum;
  }
  __syncthreads();

  const int t = threadIdx.x / TILE_ROWS, local = threadIdx.x % TILE_ROWS;
  const int token = first_token + t, row = first_output + local;
  if (t >= tokens || row >= p.rows) return;
  const auto total = [&](int first_warp) {
    float sum = 0.f;
    for (int w = 0; w < team_warps; ++w) sum += sums_of_warp[first_warp + w][t][local];
    return sum;
  };
  const float product = total(0), up = is_gated(p) ? total(team_warps) : 1.f;
  with_dtype(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (MAPPED)
      mapped.write<T>(p, token, row, product, up);
    else
      Output<T>(p, token, row).write(p, token, row, product, up);
  });
}

// With a map, the registers of three blocks a multiprocessor would spill.
#define GENERAL_KERNEL(CODES, MAPPED, SUFFIX)                                                      \
  extern "C" __global__ void __launch_bounds__(GENERAL_THREADS, MAPPED ? 2 : 3)                    \
      packed_general_##CODES##SUFFIX(const __grid_constant__ LinearParams params) {                \
    packed_general<CODES, MAPPED>(params);                                                         \
  }
#define KERNELS(CODES) GENERAL_KERNEL(CODES, false, ) GENERAL_KERNEL(CODES, true, _mapped)
EACH_CODES(KERNELS)
