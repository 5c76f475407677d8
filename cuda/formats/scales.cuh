// A block's scales, zeros and offsets, and weights made from those and its codes.
//
// Reading them costs more than a record's codes do, so the lanes of a row share it out: lane 4g + c
// reads those of record c, for rows g (x) and g + 8 (y).
#pragma once
#include "common/branchless.cuh"
#include "formats/codes.cuh"

// Where in a block a lane finds its factors, its scales and its offsets.
struct ScalePlaces {
  uint32_t factors, scales, offsets;

  // A lane whose record is not among the first `columns` reads the first record's.
  DEVICE explicit ScalePlaces(const BlockLayout &layout, int columns = BLOCK_COLUMNS) {
    const int g = lane_id() / 4, c = lane_id() % 4 * RECORD_COLUMNS < columns ? lane_id() % 4 : 0;
    const uint32_t record = layout.scales_at[c];
    factors = 4 * g, scales = record + g * layout.pair_bytes[0];
    offsets = record + layout.offsets_after + g * layout.pair_bytes[1];
    hold(factors), hold(scales), hold(offsets);
  }
};

// A weight is scale * (value - zero) + offset, for a value as `Codes::pair` gives it. Unless EXACT,
// the zero is folded into the offset.
template <class Codes, bool EXACT = false> class Scales {
  static constexpr int GROUPS = Codes::GROUPS;
  const BlockLayout &layout;
  const char *const block;
  const ScalePlaces &places;

public:
  float2 scale[GROUPS], zero[GROUPS], offset[GROUPS];

  // `columns` counts from the block's start to the row's end. Records past it weigh nothing.
  DEVICE Scales(const BlockLayout &layout, const char *block, const ScalePlaces &places,
                int columns)
      : layout(layout), block(block), places(places) {
    const Number number = std::is_same_v<Codes, Fp4> ? Number::Power : Number(layout.scale);
    const Number second = Number(layout.offset);
    if constexpr (Codes::CODEBOOK) {
      const float2 by = factors(0, layout.unit);
      read<uint8_t>(scale, 0, [&](uint32_t n) { return times(by, n << 1 & 30 | 1, n >> 3 | 1); });
    } else if constexpr (std::is_same_v<Codes, Int2>) {
      read_nibbles(scale, 0), read_nibbles(offset, 1), fold_zero(-Codes::CENTER);
    } else if (Codes::GROUP == 16 || Codes::GROUP == 32 && number == Number::I8) {
      read_bytes(scale, 0);
      if constexpr (Codes::OFFSETS) read_bytes(offset, 1), fold_zero(-Codes::CENTER);
    } else {
      read_float_scales(number);
      if constexpr (Codes::OFFSETS) read_float_offsets(second);
    }
    if (columns < BLOCK_COLUMNS) {
      const auto keep = [&](float2 &n) {
        const bool present = lane_id() % 4 * RECORD_COLUMNS < columns;
        n = {present ? n.x : 0.f, present ? n.y : 0.f};
      };
      // Only a row's last block comes here, so this should stay a branch.
      __syncwarp();
      UNROLL for (int k = 0; k < GROUPS; ++k) {
        keep(scale[k]);
        if constexpr (Codes::OFFSETS) keep(offset[k]);
      }
    }
  }

  // The weight for a value of -`bias`.
  DEVICE float2 intercept(int k, float bias) const {
    if constexpr (!Codes::OFFSETS) return times(scale[k], -bias, -bias);
    return {fmaf(scale[k].x, -bias, offset[k].x), fmaf(scale[k].y, -bias, offset[k].y)};
  }

private:
  static DEVICE float2 times(float2 by, float x, float y) { return {by.x * x, by.y * y}; }

  DEVICE float2 factors(int which, float unit = 1.f) const {
    const auto *at = reinterpret_cast<const uint32_t *>(block + places.factors);
    return times(unpack_pair<f16>(at[8 * which]), unit, unit);
  }

  // `which` is 0 for the scales and 1 for the offsets.
  template <class Stored, class Convert>
  DEVICE void read(float2 (&to)[GROUPS], int which, Convert convert) const {
    UNROLL for (int k = 0; k < GROUPS; ++k) {
      const auto &steps = which ? layout.offset_steps : layout.scale_steps;
      const char *const group = block + (k ? steps[k * Codes::GROUP / 16] : 0);
      to[k] = convert(
          *reinterpret_cast<const Stored *>(group + (which ? places.offsets : places.scales)));
    }
  }

  DEVICE void read_bytes(float2 (&to)[GROUPS], int which) const {
    const float2 by = factors(which);
    read<uint16_t>(to, which, [&](uint32_t n) {
      const float2 numbers = widen_signed_bytes(n);
      return times(by, numbers.x, numbers.y);
    });
  }

  DEVICE void read_nibbles(float2 (&to)[GROUPS], int which) const {
    const float2 by = factors(which);
    read<uint8_t>(to, which, [&](uint32_t n) { return times(by, n & 15, n >> 4); });
  }

  DEVICE void read_float_scales(Number number) {
    const auto in_units = [](float2 n) { return times(n, Codes::UNIT, Codes::UNIT); };
    if (number == Number::F16) {
      read<uint32_t>(scale, 0, [&](uint32_t n) { return in_units(unpack_pair<f16>(n)); });
    } else if constexpr (std::is_base_of_v<Table, Codes>) {
      // This is 2^(e - 128). The second term is the greater for the two that are subnormal.
      const auto power = [](int e) {
        return __int_as_float(max((e - 1) * (1 << 23), (e + 1) << 21));
      };
      read<uint16_t>(scale, 0, [&](uint32_t n) { return float2{power(n & 255), power(n >> 8)}; });
    } else if (number == Number::Bf16) {
      read<uint32_t>(scale, 0, [&](uint32_t n) { return in_units(unpack_pair<bf16>(n)); });
    } else {
      read<float2>(scale, 0, in_units);
    }
  }

  DEVICE void read_float_offsets(Number number) {
    if (number == Number::F16) {
      read<uint32_t>(offset, 1, [](uint32_t n) { return unpack_pair<f16>(n); });
      return fold_zero(-Codes::CENTER);
    }
    // Adding -0 changes nothing, not even the sign of a zero.
    UNROLL for (int k = 0; k < GROUPS; ++k) offset[k] = {-0.f, -0.f}, zero[k] = {};
    if (number == Number::None) return;
    read<uint16_t>(zero, 1, [](uint32_t n) {
      const float2 zeros = widen_signed_bytes(n ^ 0x8080);
      return float2{zeros.x + (128 - Codes::CENTER), zeros.y + (128 - Codes::CENTER)};
    });
    UNROLL for (int k = 0; k < GROUPS && !EXACT; ++k) offset[k] =
        times(scale[k], -zero[k].x, -zero[k].y);
  }

  DEVICE void fold_zero(float of_all) {
    UNROLL for (int k = 0; k < GROUPS; ++k) {
      zero[k] = {of_all, of_all};
      if constexpr (!EXACT) offset[k] = intercept(k, of_all);
    }
  }
};

template <class Value> DEVICE Value from_owner(Value own, int record) {
  return __shfl_sync(ALL_LANES, own, record, 4);
}

// The power of two nearest to a scale, with the scale's sign. It is never zero, and never so large
// that its product with BF16_FACTOR overflows.
DEVICE float nearest_power(float scale) {
  const float power = __uint_as_float(__float_as_uint(scale) + (1u << 22) & 0x7f800000u);
  return copysignf(fminf(fmaxf(power, FLT_MIN), 0x1p127f / Fp8::BF16_FACTOR), scale);
}

// The scales rounded to T, to make left operands with.
template <class T, class Codes> struct HalfScales {
  static constexpr bool IS_FP4 = std::is_same_v<Codes, Fp4>;
  // A whole FP8 tensor may have one scale, and rounding that to bf16 would bias every result by up
  // to 0.4%. So it is kept as two numbers, power * (1 + fraction). That is off by at most 0.08% if
  // the stored scale is at most 128. It adds no instruction for each weight, because the power of
  // two is folded into BF16_FACTOR, by which the codes must be multiplied anyway.
  static constexpr bool SPLITS_SCALE = std::is_same_v<Codes, Fp8> && !IS_F16<T>;
  uint32_t scales[Codes::GROUPS], intercepts[Codes::GROUPS], fractions[Codes::GROUPS];

  DEVICE explicit HalfScales(const Scales<Codes> &exact) {
    UNROLL for (int k = 0; k < Codes::GROUPS; ++k) {
      const float2 scale = exact.scale[k];
      if constexpr (SPLITS_SCALE) {
        const float2 power = {nearest_power(scale.x), nearest_power(scale.y)};
        scales[k] = pack_pair<T>(power.x * Fp8::BF16_FACTOR, power.y * Fp8::BF16_FACTOR);
        fractions[k] =
            pack_pair<T>(__fdividef(scale.x, power.x) - 1.f, __fdividef(scale.y, power.y) - 1.f);
      } else {
        scales[k] = pack_pair<T>(scale.x, scale.y);
      }
      if constexpr (Codes::OFFSETS)
        intercepts[k] = pack_pair<T>(exact.offset[k].x, exact.offset[k].y);
    }
  }

  // The weights of STEPS times 16 columns of a record, from step `first` on.
  template <int STEPS>
  DEVICE void decode(uint32_t (&a)[STEPS][4], const Codes &codes, int record, int first) const {
    Pair<T> scale, intercept, fraction;
    UNROLL for (int s = 0; s < STEPS; ++s) {
      const int step = first + s, k = 16 * step / Codes::GROUP;
      if (s == 0 || 16 * step % Codes::GROUP == 0) {
        scale = as_pair<T>(from_owner(scales[k], record));
        if constexpr (Codes::OFFSETS) intercept = as_pair<T>(from_owner(intercepts[k], record));
        if constexpr (SPLITS_SCALE) fraction = as_pair<T>(from_owner(fractions[k], record));
        if constexpr (IS_FP4) intercept = __hmul2(scale, __float2bfloat162_rn(-Fp4::RAISED_BY));
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        const int half = i % 2, quad = step + 4 * half, pair = i / 2;
        const auto of_row = [&](Pair<T> both) {
          return half ? Pair<T>{both.y, both.y} : Pair<T>{both.x, both.x};
        };
        const Pair<T> values = as_pair<T>(codes.template pair<T>(quad, pair));
        if constexpr (std::is_same_v<Codes, Binary>) {
          a[s][i] = codes.signs.signed_pair(quad, pair, as_bits(of_row(scale)));
        } else if constexpr (Codes::OFFSETS || IS_FP4) {
          a[s][i] = as_bits(__hfma2(values, of_row(scale), of_row(intercept)));
        } else if constexpr (SPLITS_SCALE) {
          const Pair<T> raised = __hmul2(codes.template fields<T>(quad, pair), of_row(scale));
          a[s][i] = as_bits(__hfma2(raised, of_row(fraction), raised));
        } else {
          a[s][i] = as_bits(__hmul2(values, of_row(scale)));
        }
      }
    }
  }
};

// A lane's share of a record in f32: if EXACT, just as its format defines it. `weights[h][i]` is of
// row g + 8h, and of columns 8i + 2c and the next.
template <class Codes, bool EXACT>
DEVICE void decode_floats(float2 (&weights)[2][8], const Codes &codes,
                          const Scales<Codes, EXACT> &own, int record) {
  UNROLL for (int n = 0; n < 2 * Codes::GROUPS; ++n) {
    const int half = n % 2, k = n / 2;
    const auto of_row = [&](float2 both) { return from_owner(half ? both.y : both.x, record); };
    const float scale = of_row(own.scale[k]);
    const float zero = Codes::OFFSETS && EXACT ? of_row(own.zero[k]) : 0.f;
    const float offset = Codes::OFFSETS ? of_row(own.offset[k]) : -0.f;
    // With bounds that depend on k, this isn't always unrolled, and `weights` goes to local memory.
    UNROLL for (int within = 0; within < Codes::GROUP / 8; ++within) {
      const int i = k * Codes::GROUP / 8 + within;
      const float2 values = unpack_pair<f16>(codes.template pair<f16>(i / 2 + 4 * half, i % 2));
      weights[half][i] = {fmaf(scale, values.x - zero, offset),
                          fmaf(scale, values.y - zero, offset)};
    }
  }
}
