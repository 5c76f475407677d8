// One token times a block whose values are whole numbers, on the integer tensor cores (sm_80).
//
// Decoding is what takes the time, and a register holds four bytes but only two halves. So x goes
// in as 16-bit fixed-point numbers, with an exponent for each 32 of them, and each as two signed
// digits. Columns 2c and 2c + 1 of the right operand hold the digits for record c, and are zero for
// the other records. Lane 4g + c then gets the sums of record c, whose scales it has read, and they
// are exact.
#pragma once
#include "common/branchless.cuh"
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "formats/scales.cuh"
#include "linear/step.cuh"

template <class Codes> struct ByteStep : StepByRecords {
  // A record has this many runs of columns with one scale and one exponent.
  static constexpr int RUNS = Codes::GROUP == 16 ? 4 : 2;
  // A table's positive and negative halves take a product each, which costs less than joining them.
  static constexpr bool BY_HALVES = std::is_same_v<Codes, Table>;
  // Digit g % 2 of each quad of record g / 2.
  uint32_t digits[4];
  // Of record c: each half's unit, and each run's sum of x as it was rounded.
  float units[2], x_sums[RUNS];

  DEVICE ByteStep(const float (&x)[8], Exchange &) {
    const auto of_half = [](float own, int half) {
      return __shfl_sync(ALL_LANES, own, lane_id() % 4 * 8 + half * 4);
    };
    float largest = 0.f;
    UNROLL for (float element : x) largest = max_or_nan(largest, fabsf(element));
    UNROLL for (int other : {1, 2}) {
      largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, other));
    }
    // 2^(exponent - 126) becomes 2^15. Two signed digits end a little under that, hence the margin.
    const int exponent = max((__float_as_uint(largest) + (1 << 17)) >> 23, 32u);
    const float unit = isfinite(largest) ? power_of_two(exponent - 141) : NAN;
    UNROLL for (int half = 0; half < 2; ++half) units[half] = of_half(unit, half);

    // Added to this, a number has a last place of 1, and its two low bytes are its digits plus 128.
    constexpr float ROUNDER = 0xc00000 + 0x8080;
    uint32_t fixed[8], sums[RUNS / 2] = {};
    UNROLL for (int i = 0; i < 8; ++i) {
      fixed[i] = __float_as_uint(fmaf(x[i], power_of_two(141 - exponent), ROUNDER));
      sums[i * RUNS / 16] += fixed[i] - __float_as_uint(ROUNDER);
    }
    UNROLL for (int run = 0; run < RUNS / 2; ++run) {
      const float sum = lanes_sum(int(sums[run]), 4) * unit;
      x_sums[run] = of_half(sum, 0), x_sums[RUNS / 2 + run] = of_half(sum, 1);
    }

    // This lane has half of a record and wants one digit of all of it, as does the lane four away.
    const bool high = lane_id() & 4;
    UNROLL for (int quad = 0; quad < 2; ++quad) {
      const auto pair = [&](int byte) {
        const int first = Codes::element(quad, byte), second = Codes::element(quad, byte + 1);
        return __byte_perm(fixed[first], fixed[second], 0x5140) ^ 0x80808080u;
      };
      const uint32_t kept = __byte_perm(pair(0), pair(2), high ? 0x7632 : 0x5410);
      const uint32_t traded =
          __shfl_xor_sync(ALL_LANES, __byte_perm(pair(0), pair(2), high ? 0x5410 : 0x7632), 4);
      digits[quad] = high ? traded : kept, digits[2 + quad] = high ? kept : traded;
    }
  }

  // Left to itself, the compiler would keep all sixteen of these in registers, and spill others.
  DEVICE uint32_t operand(int record, int quad) const {
    return zero_unless_equal(digits[quad], lane_id() / 8, record);
  }

  // This lane's share of the products for rows g and g + 8.
  DEVICE float2 times(const BlockLayout &layout, const char *block, const ScalePlaces &places,
                      const char *codebook, int columns) const {
    int sums[RUNS][4] = {}, negative[RUNS][4] = {};
    // A whole block of 8-bit codes doesn't fit the registers.
#pragma unroll(std::is_same_v<Codes, Int8> ? 1 : 2)
    for (int record = 0; record < 4; record += 2) {
      const Codes even({block + layout.codes_at[record], layout, codebook});
      const Codes odd({block + layout.codes_at[record + 1], layout, codebook});
      UNROLL for (int j = 0; j < 4; ++j) {
        const uint32_t b[2] = {operand(record, j), operand(record + 1, j)};
        const auto add = [&](int(&to)[4], auto bytes) {
          mma_bytes(to, {bytes(even, j), bytes(even, j + 4), bytes(odd, j), bytes(odd, j + 4)},
                    b[0], b[1]);
        };
        if constexpr (BY_HALVES) {
          add(sums[j * RUNS / 4], [](auto &of, int quad) { return of.magnitudes(quad, true); });
          add(negative[j * RUNS / 4],
              [](auto &of, int quad) { return of.magnitudes(quad, false); });
        } else {
          add(sums[j * RUNS / 4], [](auto &of, int quad) { return of.bytes(quad); });
        }
      }
    }
    float2 products[RUNS];
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const float unit = units[2 * run / RUNS];
      const auto of_row = [&](int i) {
        return sums[run][i] - negative[run][i] + 256 * (sums[run][i + 1] - negative[run][i + 1]);
      };
      products[run] = {unit * of_row(0), unit * of_row(2)};
    }
    const Scales<Codes> scales(layout, block, places, columns);
    float2 total = {};
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const int k = run * Codes::GROUPS / RUNS;
      const float2 scale = scales.scale[k], base = scales.intercept(k, Codes::BIAS);
      if constexpr (!BY_HALVES)
        total = {fmaf(base.x, x_sums[run], total.x), fmaf(base.y, x_sums[run], total.y)};
      total = {fmaf(scale.x, products[run].x, total.x), fmaf(scale.y, products[run].y, total.y)};
    }
    return total;
  }
};
