// The operands of an FP8 product: x rounded to E4M3, and for cuBLAS a weight's codes row after row.
//
// Contract: the weight has a multiple of 16 rows and of 128 columns. There is a scale for each of
// its rows and for each token, or `in_blocks` for each 128 x 128 weights and for each 128 elements
// of x. x is f16 or bf16, in aligned rows, and may first be normalised, or gated. Tokens past its
// end come out as zeros.
// Tiling: a warp has one block of a weight's tile, and a block of threads has one token. That waits
// in registers for its scale, unless it is too wide and is read twice.
#include "common/activations.cuh"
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

template <class T, bool GATED>
DEVICE Elements load_elements(const Fp8Params &p, uint64_t token, int column) {
  const bool inside = token < p.rows && column < p.columns;
  const auto load = [&](Address row, bool exists) {
    return exists ? Pack<T, 8>::load(row + sizeof(T) * column) : Pack<T, 8>{};
  };
  Pack<T, 8> x = load(p.from + token * p.from_stride, inside);
  if constexpr (GATED) {
    const Pack<T, 8> up = load(p.up + token * p.from_stride, inside);
    x = Pack<T, 8>::of([&](int i) { return activate(p.activation, x[i]) * up[i]; });
  }
  const Pack<T, 8> weight = load(p.norm.data, !GATED && inside && p.norm.data);
  const float offset = p.norm.data ? p.norm.offset : 1.f;
  Elements own;
  UNROLL for (int i = 0; i < 8; ++i) {
    own.x[i] = x[i] * (weight[i] + offset);
    own.squares = fmaf(x[i], x[i], own.squares), own.largest = fmaxf(own.largest, fabsf(own.x[i]));
  }
  return own;
}

DEVICE void store_codes(const Fp8Params &p, uint64_t token, int column, const Elements &own,
                        float largest) {
  const float factor = LARGEST_FP8 / largest;
  const auto four = [&](const float *x) {
    return __nv_fp8x4_e4m3(float4{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}).__x;
  };
  uint2 codes{four(own.x), four(own.x + 4)};
  if (p.in_weights_order) {
    // Of 16 columns, a word of a packed weight has a pair from the first eight, and the same pair
    // from the second.
    const bool is_second = threadIdx.x % 2;
    const uint32_t other = __shfl_xor_sync(ALL_LANES, is_second ? codes.x : codes.y, 1);
    const uint32_t low = is_second ? other : codes.x, high = is_second ? codes.y : other;
    codes = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
  }
  if (column < p.columns) global<uint2>(p.codes + token * p.codes_stride + column) = codes;
}

template <class T, bool GATED> DEVICE void round_token(const Fp8Params &p) {
  const uint64_t token = blockIdx.x;
  const int span = 8 * FP8_PACKS * blockDim.x;
  const auto column_of = [&](int first, int pack) {
    return first + 8 * int(pack * blockDim.x + threadIdx.x);
  };
  Elements packs[FP8_PACKS];
  const auto load = [&](int first) {
    UNROLL for (int i = 0; i < FP8_PACKS; ++i) packs[i] =
        load_elements<T, GATED>(p, token, column_of(first, i));
  };
  if (p.norm.data && threadIdx.x * LINE_BYTES < sizeof(T) * p.columns)
    prefetch_line(p.norm.data + threadIdx.x * LINE_BYTES);
  await_previous_kernel();

  const bool needs_whole_token = !p.in_blocks || p.norm.data;
  float largest = 0.f, squares = 0.f;
  if (needs_whole_token) {
    __shared__ float2 of_warp[FP8_THREADS / WARP];
#pragma unroll 1
    for (int first = 0; first < p.columns; first += span) {
      load(first);
      UNROLL for (const Elements &own : packs) largest = fmaxf(largest, own.largest),
                                               squares += own.squares;
    }
    const float2 of_lanes{lanes_max(largest), lanes_sum(squares)};
    if (lane_id() == 0) of_warp[threadIdx.x / WARP] = of_lanes;
    __syncthreads();
    const float2 other = lane_id() * WARP < blockDim.x ? of_warp[lane_id()] : float2{};
    largest = lanes_max(other.x), squares = lanes_sum(other.y);
  }
  const bool is_normed = p.norm.data && token < p.rows;
  const float unit = (is_normed ? inverse_rms(squares, p.columns, p.norm.eps) : 1.f) / LARGEST_FP8;
  if (!p.in_blocks && threadIdx.x == 0)
    global<float>(p.scales, token * p.scale_stride) = largest * unit;
#pragma unroll 1
  for (int first = 0; first < p.columns; first += span) {
    if (!needs_whole_token || p.columns > span) load(first);
    UNROLL for (int i = 0; i < FP8_PACKS; ++i) {
      const int column = column_of(first, i);
      if (p.in_blocks) largest = lanes_max(packs[i].largest, FP8_BLOCK / 8);
      if (p.in_blocks && column % FP8_BLOCK == 0 && column < p.columns)
        global<float>(p.scales, column / FP8_BLOCK * p.scale_stride + token) = largest * unit;
      store_codes(p, token, column, packs[i], largest);
    }
  }
}

#define TOKENS_KERNEL(T, GATED, SUFFIX)                                                            \
  extern "C" __global__ void __launch_bounds__(FP8_THREADS)                                        \
      fp8_tokens_##T##SUFFIX(const __grid_constant__ Fp8Params p) {                                \
    round_token<T, GATED>(p);                                                                      \
  }
TOKENS_KERNEL(f16, false, )
TOKENS_KERNEL(bf16, false, )
TOKENS_KERNEL(f16, true, _gated)
TOKENS_KERNEL(bf16, true, _gated)
