// E4M3 as a cache's element. Unlike a weight's codes, these may be NaN.
#pragma once
#include "common/tile.cuh"
#include "common/vec.cuh"

#include <cuda_fp8.h>

enum class e4m3 : uint8_t {};

// Half 0 or 1 of a word's four codes, as a pair of f16. That is exact.
DEVICE uint32_t widen_codes(uint32_t codes, int half) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(codes >> 16 * half)));
  return pair;
#else
  // With one more bit of exponent, a code reads as a 256th of itself. Only NaN's carries into that
  // bit.
  const uint32_t high = __byte_perm(codes, 0, half ? 0x3424 : 0x1404);
  const uint32_t size = high >> 1 & 0x3f803f80u;
  const uint32_t bits = high & 0x80008000u | size | size + 0x00800080u & 0x40004000u;
  const __half2 pair = __hmul2(reinterpret_cast<const __half2 &>(bits), __float2half2_rn(256.f));
  return reinterpret_cast<const uint32_t &>(pair);
#endif
}

template <int N>
using CodeWord =
    std::conditional_t<N == 1, uint8_t, std::conditional_t<N == 4, uint32_t, uint64_t>>;

// The codes of `value(0)` to `value(N - 1)`, saturating.
template <int N, class Value> DEVICE CodeWord<N> to_codes(Value value) {
  uint64_t codes = 0;
  UNROLL for (int i = 0; i < N; i += 2) {
    const float2 pair{value(i), value(min(i + 1, N - 1))};
    codes |= uint64_t(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)) << 8 * i;
  }
  return codes;
}

template <class T> DEVICE uint4 widen_chunk(uint2 codes) {
  const auto pair = [](uint32_t four, int half) {
    const uint32_t halves = widen_codes(four, half);
    const float2 floats = unpack_pair<f16>(halves);
    return std::is_same_v<T, f16> ? halves : pack_pair<T>(floats.x, floats.y);
  };
  return {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
}

// As `copy_rows_async`, from rows of codes to a tile of T. It goes through registers, and so waits.
template <class T, int COUNT, int ROWS, int COLUMNS>
DEVICE void widen_rows(Tile<ROWS, COLUMNS> tile, int first_row, Address rows, int dim) {
  // Each turn takes four rows, and a batch has about eight loads in flight.
  constexpr int PANELS = tile.PANELS, FITTING = PANELS > 4 ? 1 : PANELS > 2 ? 2 : 4;
  constexpr int TURNS = COUNT / 4 < FITTING ? COUNT / 4 : FITTING;
  const int lane_chunk = lane_id() % 8;
#pragma unroll 1
  for (int row = lane_id() / 8; row < COUNT; row += 4 * TURNS) {
    uint2 codes[TURNS][PANELS] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const Address from = __shfl_sync(ALL_LANES, rows, row + 4 * turn);
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        const int chunk = 8 * panel + lane_chunk;
        if (chunk * CHUNK < dim) codes[turn][panel] = global<uint2>(from, chunk);
      }
    }
    UNROLL for (int i = 0; i < TURNS * PANELS; ++i) {
      store_chunk(tile.at(first_row + row + i / PANELS * 4, lane_chunk, 0, i % PANELS * 8),
                  widen_chunk<T>(codes[i / PANELS][i % PANELS]));
    }
  }
}

// A warp widens a tile of codes, two to a column, into one of T.
template <class T, int ROWS, int COLUMNS>
DEVICE void widen_tile(Tile<ROWS, COLUMNS> tile, Tile<ROWS, COLUMNS / 2> codes) {
  static_assert(ROWS == 16);
  const int row = lane_id() % ROWS, odd = lane_id() / ROWS;
  UNROLL for (int chunk = 0; chunk < COLUMNS / 2 / CHUNK; chunk += 2) {
    const uint4 sixteen = load_chunk(codes.at(row, odd, 0, chunk));
    store_chunk(tile.at(row, 2 * odd, 0, 2 * chunk), widen_chunk<T>({sixteen.x, sixteen.y}));
    store_chunk(tile.at(row, 2 * odd + 1, 0, 2 * chunk), widen_chunk<T>({sixteen.z, sixteen.w}));
  }
}
