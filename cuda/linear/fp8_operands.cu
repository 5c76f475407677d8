// The operands of cuBLAS's FP8 product: a weight's codes row after row, and x rounded to E4M3.
//
// Contract: the weight has a multiple of 16 rows and of 128 columns. There is a scale for each of
// its rows and for each token, or `in_blocks` for each 128 x 128 weights and for each 128 elements
// of x. x is f16 or bf16, in aligned rows. Tokens past its end come out as zeros.
// Tiling: a warp has one block of a weight's tile, and a block of threads has one token.
#include "common/reduce.cuh"
#include "common/transpose.cuh"
#include "common/vec.cuh"
#include "formats/scales.cuh"

#include <cuda_fp8.h>

constexpr float LARGEST_FP8 = 448.f;

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    fp8_weight(const __grid_constant__ Fp8Params p) {
  const uint32_t blocks = ceil_div(p.columns, BLOCK_COLUMNS);
  const uint32_t index = blockIdx.x * (MAP_THREADS / WARP) + warp_id();
  const uint32_t tile = index / blocks, block = index - tile * blocks;
  const int g = lane_id() / 4, c = lane_id() % 4, columns = p.columns - block * BLOCK_COLUMNS;
  const uint64_t row = tile * TILE_ROWS + g;
  // The previous kernel is `fp8_tokens`, which has already waited for all that this one reads. One
  // block still waits, so that this kernel cannot end before it.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
  if (row >= p.rows) return;

  const char *const at = &global<char>(p.from + tile * p.from_stride, block * p.layout.bytes);
  uint4 quads[4][2];
  UNROLL for (int i = 0; i < 8; ++i) {
    if (i / 2 * RECORD_COLUMNS >= columns) break;
    quads[i / 2][i % 2] =
        stream_16_bytes(Address(at) + p.layout.codes_at[i / 2] + 16 * (i % 2 * WARP + lane_id()));
  }
  const float2 scale = Scales<Fp8>(p.layout, at, ScalePlaces(p.layout, columns), columns).scale[0];
  UNROLL for (int i = 0; i < 8; ++i) {
    if (i / 2 * RECORD_COLUMNS >= columns) break;
    const uint4 own = quads[i / 2][i % 2];
    uint32_t w[4] = {own.x, own.y, own.z, own.w};
    transpose_among_four<1>(w);
    const uint32_t column = block * BLOCK_COLUMNS + i / 2 * RECORD_COLUMNS + 16 * c;
    store_16_bytes(p.codes + (row + i % 2 * 8) * p.columns + column,
                   {__byte_perm(w[0], w[1], 0x5410), __byte_perm(w[2], w[3], 0x5410),
                    __byte_perm(w[0], w[1], 0x7632), __byte_perm(w[2], w[3], 0x7632)});
  }

  if (!p.in_blocks && block == 0 && c == 0) {
    global<float>(p.scales, row) = scale.x / Fp8::UNIT;
    global<float>(p.scales, row + 8) = scale.y / Fp8::UNIT;
  } else if (p.in_blocks && row % FP8_BLOCK == 0 && c % 2 == 0) {
    global<float>(p.scales, row / FP8_BLOCK * p.scale_stride + 2 * block + c / 2) =
        scale.x / Fp8::UNIT;
  }
}

template <class T> DEVICE void round_token(const Fp8Params &p) {
  constexpr int STEP = 8 * MAP_THREADS;
  const uint64_t token = blockIdx.x;
  const auto load = [&](int column) {
    const bool inside = token < p.rows && column < p.columns;
    return inside ? Pack<T, 8>::load(p.from + token * p.from_stride + sizeof(T) * column)
                  : Pack<T, 8>{};
  };
  const auto largest_of = [](Pack<T, 8> x) {
    float largest = FLT_MIN * LARGEST_FP8;
    UNROLL for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(x[i]));
    return largest;
  };

  float largest = 0.f;
  if (!p.in_blocks) {
    __shared__ float of_warp[MAP_THREADS / WARP];
#pragma unroll 4
    for (int i = 8 * threadIdx.x; i < p.columns; i += STEP)
      largest = fmaxf(largest, largest_of(load(i)));
    largest = lanes_max(largest);
    if (lane_id() == 0) of_warp[threadIdx.x / WARP] = largest;
    __syncthreads();
    UNROLL for (float other : of_warp) largest = fmaxf(largest, other);
    if (threadIdx.x == 0) global<float>(p.scales, token) = largest / LARGEST_FP8;
  }
#pragma unroll 2
  for (int first = 0; first < p.columns; first += STEP) {
    const int column = first + 8 * threadIdx.x;
    const Pack<T, 8> x = load(column);
    if (p.in_blocks) largest = lanes_max(largest_of(x), FP8_BLOCK / 8);
    if (column >= p.columns) continue;
    if (p.in_blocks && column % FP8_BLOCK == 0)
      global<float>(p.scales, column / FP8_BLOCK * p.scale_stride + token) = largest / LARGEST_FP8;
    const float factor = LARGEST_FP8 / largest;
    const auto four = [&](int i) {
      return __nv_fp8x4_e4m3(
                 float4{x[i] * factor, x[i + 1] * factor, x[i + 2] * factor, x[i + 3] * factor})
          .__x;
    };
    global<uint2>(p.codes + token * p.columns + column) = {four(0), four(4)};
  }
}

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    fp8_tokens(const __grid_constant__ Fp8Params p) {
  await_previous_kernel();
  p.dtype == DTYPE_F16 ? round_token<f16>(p) : round_token<bf16>(p);
}
