// The weight formats, behind one interface. src/spec/tiles.rs defines the packed layout.
//
// A record is a lane's share of 16 rows by COLUMNS columns. Lane 4g + c holds rows g (half 0) and
// g + 8 (half 1), and of every 32 columns the eight from 8c on: one piece, or four pairs. Products
// take the same pieces of x, so this order needs no shuffle on its way into a tensor core.
//
// A packed weight is its scale times ZERO_VALUE + CODE_VALUE code. Each byte of a word has PLACES
// codes, and place n holds pair n of one half of the record: `half_in(byte)`. The even columns are
// in the word's two low bytes.
#pragma once
#include "common/index.cuh"

template <class T> using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

template <class T> struct Dense {
  static constexpr int COLUMNS = 64;
  static constexpr bool PACKED = false;
  uint4 pieces[2][2];

  // Returns pair i % 4 of piece i / 4.
  DEVICE uint32_t pair(int half, int i) const {
    return reinterpret_cast<const uint32_t *>(pieces[half])[i];
  }
};

template <class T> struct PackedRecord {
  static constexpr bool PACKED = true;
  static constexpr int BYTES = 4 * RECORD_WORDS;
  uint2 codes;
  uint32_t scales;

  DEVICE void load(Address record, int lane) {
    codes = global<uint2>(record, lane);
    scales = global<uint32_t>(record, 2 * WARP + lane / 4);
  }
  DEVICE void read(const char *record, int lane) {
    codes = reinterpret_cast<const uint2 *>(record)[lane];
    scales = reinterpret_cast<const uint32_t *>(record)[2 * WARP + lane / 4];
  }
  DEVICE uint32_t word(int half) const { return half ? codes.y : codes.x; }

  // A row's scale, twice. In bf16 it is rounded, as the dequantised weight would be.
  DEVICE uint32_t scale(int half) const {
    if constexpr (std::is_same_v<T, f16>) return __byte_perm(scales, 0, half ? 0x3232 : 0x1010);
    const float2 both = unpack_pair<f16>(scales);
    return half ? pack_pair<T>(both.y, both.y) : pack_pair<T>(both.x, both.x);
  }
};

template <class T> struct Binary : PackedRecord<T> {
  static constexpr int COLUMNS = 128, PLACES = 8;
  static constexpr float ZERO_VALUE = 1.f, CODE_VALUE = -2.f;

  static DEVICE constexpr int half_in(int byte) { return 1 - byte % 2; }
  static DEVICE int lowest_bit(int place) { return 7 - place; }
  static DEVICE uint32_t bytes(uint32_t codes, int place) {
    return codes & 0x01010101u << lowest_bit(place);
  }

  // A set bit flips the scale's sign.
  DEVICE uint32_t pair(int half, int i) const {
    return and_xor(this->word(half) << i, 0x80008000u, this->scale(half));
  }
};

template <class T> struct Ternary : PackedRecord<T> {
  static constexpr int COLUMNS = 64, PLACES = 4;
  static constexpr float ZERO_VALUE = -1.f, CODE_VALUE = 1.f;

  static DEVICE constexpr int half_in(int byte) { return byte % 2; }
  static DEVICE int lowest_bit(int place) { return 2 * place; }
  static DEVICE uint32_t bytes(uint32_t codes, int place) {
    return codes & 0x03030303u << lowest_bit(place);
  }

  // A code, set into the mantissa of a power of two whose unit is its lower bit, reads as that
  // power plus the code. Three codes fit a mantissa, so one shift serves three pairs.
  DEVICE uint32_t pair(int half, int i) const {
    constexpr int MANTISSA = std::is_same_v<T, f16> ? 10 : 7, BIAS = MANTISSA == 10 ? 15 : 127;
    const int bit = 2 * (i % 3);
    const uint32_t power = ((BIAS + MANTISSA - bit) << MANTISSA) * 0x10001u;
    uint32_t raised = and_xor(this->word(half) >> (i / 3 * 6), 0x30003u << bit, power);
    uint32_t zero = power | 0x10001u << bit, scale = this->scale(half);
    const auto as_pair = [](uint32_t &bits) { return reinterpret_cast<Pair<T> &>(bits); };
    const Pair<T> weights = __hmul2(__hsub2(as_pair(raised), as_pair(zero)), as_pair(scale));
    return reinterpret_cast<const uint32_t &>(weights);
  }
};

// The left operand for one half of a piece: `index` counts those halves.
template <class Record> DEVICE void fragment_of(uint32_t (&a)[4], const Record &record, int index) {
  UNROLL for (int i = 0; i < 4; ++i) a[i] = record.pair(i % 2, 2 * index + i / 2);
}

// The start of a block's row `local`, or of the packed tile that holds it. The block's `outputs`
// rows are followed by as many of up's, if it is gated. Rows past the end repeat the last.
template <class Record>
DEVICE Address weight_address(const LinearParams &p, int first_output, int outputs, int local) {
  const bool up = local >= outputs;
  const uint32_t row = min(first_output + local - (up ? outputs : 0), p.rows - 1);
  return p.weights[up] + (Record::PACKED ? row / TILE_ROWS : row) * p.weight_strides[up];
}
