// The operands of cuBLAS's FP8 product: a weight's codes row after row, and x rounded to E4M3.
//
// Contract: the weight has a multiple of 16 rows and of 128 columns. There is a scale for each of
// its rows and for each token, or `in_blocks` for each 128 x 128 weights and for each 128 elements
// of x. x is f16 or bf16, in aligned rows, and may be normalised first. Tokens past its end come
// out as zeros.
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
  // This follows `fp8_tokens`, which has already waited for all that this one reads. One block
  // still waits, so that this kernel cannot end before the previous one.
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

// Eight elements of a token. The norm's weight is in them, and its factor goes into the scales.
struct Elements {
  float x[8], squares = 0.f, largest = FLT_MIN * LARGEST_FP8;
};

template <class T> DEVICE Elements load_elements(const Fp8Params &p, uint64_t token, int column) {
  const bool inside = token < p.rows && column < p.columns;
  const auto load = [&](Address row, bool exists) {
    return exists ? Pack<T, 8>::load(row + sizeof(T) * column) : Pack<T, 8>{};
  };
  const Pack<T, 8> x = load(p.from + token * p.from_stride, inside);
  const Pack<T, 8> weight = load(p.norm.data, inside && p.norm.data);
  const float offset = p.norm.data ? p.norm.offset : 1.f;
  Elements own;
  UNROLL for (int i = 0; i < 8; ++i) {
    own.x[i] = x[i] * (weight[i] + offset);
    own.squares = fmaf(x[i], x[i], own.squares), own.largest = fmaxf(own.largest, fabsf(own.x[i]));
  }
  return own;
}

template <class T> DEVICE void round_token(const Fp8Params &p) {
  constexpr int STEP = 8 * MAP_THREADS;
  const uint64_t token = blockIdx.x;
  float largest = 0.f, squares = 0.f;
  if (!p.in_blocks || p.norm.data) {
    __shared__ float2 of_warp[MAP_THREADS / WARP];
#pragma unroll 4
    for (int column = 8 * threadIdx.x; column < p.columns; column += STEP) {
      const Elements own = load_elements<T>(p, token, column);
      largest = fmaxf(largest, own.largest), squares += own.squares;
    }
    const float2 of_lanes{lanes_max(largest), lanes_sum(squares)};
    if (lane_id() == 0) of_warp[threadIdx.x / WARP] = of_lanes;
    __syncthreads();
    squares = 0.f;
    UNROLL for (float2 other : of_warp) largest = fmaxf(largest, other.x), squares += other.y;
  }
  const bool is_normed = p.norm.data && token < p.rows;
  const float unit = (is_normed ? inverse_rms(squares, p.columns, p.norm.eps) : 1.f) / LARGEST_FP8;
  if (!p.in_blocks && threadIdx.x == 0) global<float>(p.scales, token) = largest * unit;
#pragma unroll 2
  for (int first = 0; first < p.columns; first += STEP) {
    const int column = first + 8 * threadIdx.x;
    const Elements own = load_elements<T>(p, token, column);
    if (p.in_blocks) largest = lanes_max(own.largest, FP8_BLOCK / 8);
    if (column >= p.columns) continue;
    if (p.in_blocks && column % FP8_BLOCK == 0)
      global<float>(p.scales, column / FP8_BLOCK * p.scale_stride + token) = largest * unit;
    const float factor = LARGEST_FP8 / largest;
    const auto four = [&](const float *x) {
      return __nv_fp8x4_e4m3(float4{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor})
          .__x;
    };
    global<uint2>(p.codes + token * p.columns + column) = {four(own.x), four(own.x + 4)};
  }
}

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    fp8_tokens(const __grid_constant__ Fp8Params p) {
  await_previous_kernel();
  p.dtype == DTYPE_F16 ? round_token<f16>(p) : round_token<bf16>(p);
}
