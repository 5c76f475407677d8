// A step of up to eight tokens, as the tensor cores' right operands.
#pragma once
#include "abi_linear.cuh"
#include "common/mma.cuh"
#include "formats/codes.cuh"

constexpr int FEW_WARPS = FEW_THREADS / WARP, RUN_COLUMNS = 32, RUNS = BLOCK_COLUMNS / RUN_COLUMNS;

// Lane 4g + c has token g. Of each run of 32 columns it has two words for one product, and two for
// the next. The same four words make a left operand in which rows g and g + 8 are both token g's.
using Runs = Fragment[RUNS];

// Which tile of whose matrix, and which step of its columns.
struct Place {
  uint32_t expert;
  int tile, step;
};

// Where a step finds x.
struct StepSource {
  Address x;
  int first_column;
  // A bit for each token that takes part.
  uint32_t tokens;
  // On the products of tokens 2c and 2c + 1.
  float2 factors;
};

// Multiplies x by the norm's weight, and adds token g's squares to `squares`. The norm's factor
// waits until the end, so no warp waits for another. Returns what the products of tokens 2c and
// 2c + 1 must be multiplied by.
template <class T> DEVICE float2 weigh(Runs &x, const Runs &weight, bool adds_one, float &squares) {
  float crossed[2][4] = {};
  UNROLL for (const Fragment &run : x) {
    UNROLL for (int half = 0; half < 2; ++half)
        mma<T>(crossed[half], run, run[half], run[2 + half]);
  }
  const int token = lane_id() / 4;
  const float diagonal = token % 2 ? crossed[0][1] + crossed[1][3] : crossed[0][0] + crossed[1][2];
  const float own = __shfl_sync(ALL_LANES, diagonal, token / 2, 4);
  squares += own;

  float2 units = {1.f, 1.f};
  if constexpr (IS_F16<T>) {
    // A power of two brings x to about the size that the norm will, so that f16 holds the product.
    const int exponent = min(max((__float_as_int(own) >> 24) - 67, -15), 14);
    const __half2 factor = __float2half2_rn(power_of_two(-exponent));
    UNROLL for (Fragment &run : x) {
      UNROLL for (uint32_t &word : run) word = as_bits(__hmul2(as_pair<T>(word), factor));
    }
    const auto unit_of = [&](int odd) {
      return __shfl_sync(ALL_LANES, power_of_two(exponent), lane_id() % 4 * 8 + 4 * odd);
    };
    units = {unit_of(0), unit_of(1)};
  }
  const auto each_word = [&](auto weighed) {
    UNROLL for (int i = 0; i < 4 * RUNS; ++i) {
      uint32_t &word = x[i / 4][i % 4];
      word = as_bits(weighed(as_pair<T>(word), as_pair<T>(weight[i / 4][i % 4])));
    }
  };
  if (adds_one)
    each_word([](Pair<T> value, Pair<T> by) { return __hfma2(value, by, value); });
  else
    each_word([](Pair<T> value, Pair<T> by) { return __hmul2(value, by); });
  return units;
}
