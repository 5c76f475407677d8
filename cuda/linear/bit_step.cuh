// One token times a 1-bit or ternary block, on the integer tensor cores (sm_80).
//
// Unpacking is what takes the time at these sizes, and here one AND makes four weights: a code
// stays where it is in its byte, and x is divided by that place's value. x goes in as the four
// bytes of a 32-bit fixed-point number, in columns of the right operand that one token would leave
// idle. That keeps 23 bits below a step's largest element, as a sum in f32 does.
#pragma once
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "formats/scales.cuh"
#include "linear/weight_ring.cuh"

constexpr int DIGITS = 4;

// Turns four words into the words of their first, second, third and fourth bytes.
DEVICE void transpose_bytes(uint32_t (&w)[4]) {
  const uint32_t low[2] = {__byte_perm(w[0], w[1], 0x5140), __byte_perm(w[2], w[3], 0x5140)};
  const uint32_t high[2] = {__byte_perm(w[0], w[1], 0x7362), __byte_perm(w[2], w[3], 0x7362)};
  w[0] = __byte_perm(low[0], low[1], 0x5410), w[1] = __byte_perm(low[0], low[1], 0x7632);
  w[2] = __byte_perm(high[0], high[1], 0x5410), w[3] = __byte_perm(high[0], high[1], 0x7632);
}

// A step of x as right operands. Their columns 0 to 3 hold the digits for an even group and 4 to 7
// those for the next, so a lane gets two of the digits' sums for one group of each couple. A group
// has PLACES steps of 16 columns and an f16 scale, and a weight is that times ZERO_VALUE +
// CODE_VALUE code.
template <int BITS> struct BitStep {
  static constexpr int COLUMNS = 128 / BITS, PLACES = COLUMNS / 16;
  static constexpr int RECORDS = COLUMNS / RECORD_COLUMNS, COUPLES = VECTOR_STEP / COLUMNS / 2;
  static constexpr int GROUP_LANES = COLUMNS / 8;
  // A group's scales, and then its records.
  static constexpr int SCALE_BYTES = 2 * TILE_ROWS;
  static constexpr int GROUP_BYTES = SCALE_BYTES + RECORDS * Plane<BITS>::BYTES;
  static constexpr float ZERO_VALUE = BITS == 1 ? 1.f : -1.f, CODE_VALUE = BITS == 1 ? -2.f : 1.f;
  using Ring = SmallBlockRing<2 * COUPLES * GROUP_BYTES>;
  // Between the four lanes that share 32 columns of x.
  static constexpr int LANES_APART = 2;
  uint32_t words[COUPLES * PLACES];
  // A group's product over its scale is the sum, among its two lanes, of `sum * unit + offset`.
  float unit, offsets[COUPLES];

  // A lane prepares one quad of x for each of two places.
  static DEVICE int place_of(int within) { return within / 8 * 4 + within % 2 * 2; }
  static DEVICE int column() {
    const int within = lane_id() % GROUP_LANES;
    return lane_id() / GROUP_LANES * COLUMNS + 16 * place_of(within) + within % 8 / 2 * 2;
  }

  using Exchange = uint4[WARP];

  DEVICE BitStep(const float (&x)[8], Exchange &exchange) {
    const int lane = lane_id(), group = lane / GROUP_LANES, within = lane % GROUP_LANES;
    uint32_t largest = 0;
    float sum = 0.f;
    UNROLL for (float element : x) largest = max(largest, __float_as_uint(fabsf(element))),
                                   sum += element;
    // Every element is under 2^(exponent - 126), which becomes 2^30.
    const int exponent = max(__reduce_max_sync(ALL_LANES, largest) >> 23, 32u);
    const bool high_digits = lane % 2;
    unit = exponent == 255 ? NAN : CODE_VALUE * power_of_two(exponent - 156 + 16 * high_digits);
    sum = lanes_sum(sum, GROUP_LANES);
    UNROLL for (int couple = 0; couple < COUPLES; ++couple) {
      const float of_group = __shfl_sync(ALL_LANES, sum, (2 * couple + lane % 4 / 2) * GROUP_LANES);
      offsets[couple] = high_digits ? ZERO_VALUE * of_group : 0.f;
    }

    const int first_place = place_of(within);
    uint32_t digits[2][DIGITS];
    UNROLL for (int n = 0; n < 2; ++n) {
      const float to_fixed = power_of_two(156 - exponent - (first_place + n) % 4 * BITS);
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        // Each byte is then a signed digit.
        digits[n][byte] = (__float2int_rn(x[4 * n + byte] * to_fixed) + 0x80808080u) ^ 0x80808080u;
      }
      transpose_bytes(digits[n]);
    }
    UNROLL for (int quad = 0; quad < COUPLES * PLACES / 4; ++quad) {
      if ((group / 2 * PLACES + first_place) / 4 == quad) {
        uint2 *to = reinterpret_cast<uint2 *>(&exchange[group % 2 * 16]) + within % 8;
        UNROLL for (int d = 0; d < DIGITS; ++d) to[8 * d] = {digits[0][d], digits[1][d]};
      }
      __syncwarp();
      const uint4 four = exchange[lane];
      __syncwarp();
      uint32_t *const into = &words[4 * quad];
      into[0] = four.x, into[1] = four.y, into[2] = four.z, into[3] = four.w;
    }
  }

  // This lane's share of the products for rows g and g + 8.
  DEVICE float2 times(const BlockLayout &, const char *block, const ScalePlaces &, const char *,
                      int) const {
    const bool second = lane_id() & 2;
    float totals[2] = {};
    UNROLL for (int couple = 0; couple < COUPLES; ++couple) {
      const char *const both = block + 2 * couple * GROUP_BYTES;
      int sums[2][4] = {};
      UNROLL for (int n = 0; n < PLACES; n += 2) {
        UNROLL for (int r = 0; r < 2; ++r) {
          const Plane<BITS> codes(both + r * GROUP_BYTES + SCALE_BYTES +
                                  n / 4 * Plane<BITS>::BYTES);
          Fragment a;
          UNROLL for (int i = 0; i < 4; ++i) {
            const int quad = n % 4 + i / 2 + i % 2 * 4;
            a[i] = codes.bytes(quad, quad * BITS % 8);
          }
          mma_bytes(sums[r], a, words[couple * PLACES + n], words[couple * PLACES + n + 1]);
        }
      }
      const auto *own = reinterpret_cast<const uint32_t *>(both + second * GROUP_BYTES);
      const float2 scales = unpack_pair<f16>(own[lane_id() / 4]);
      UNROLL for (int half = 0; half < 2; ++half) {
        const auto joined = [&](int r) { return sums[r][2 * half] + 256 * sums[r][2 * half + 1]; };
        const int even_sum = joined(0), odd_sum = joined(1);
        // At one bit, row g + 8 has the high half of each byte.
        const float row_unit = BITS == 1 && half ? unit / 16 : unit;
        totals[half] += (half ? scales.y : scales.x) *
                        fmaf(second ? odd_sum : even_sum, row_unit, offsets[couple]);
      }
    }
    return {totals[0], totals[1]};
  }
};
