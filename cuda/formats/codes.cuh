// How each kind of code becomes numbers in registers. src/kernel/abi/encoding.rs defines them.
//
// Each type here is a lane's share of a record, in the order of a tensor core's left operand. Lane
// 4g + c has eight quads: quad j + 4h is of row g + 8h and of columns 16j + 2c + (0, 1, 8, 9),
// which are its two pairs.
//
// `pair<T>(quad, which)` gives two values in T, exactly, over UNIT. Values count from the middle of
// their range, CENTER, so that rounding a scale costs little. Where they are whole numbers,
// `bytes(quad)` gives four of them, each plus BIAS.
#pragma once
#include "abi_linear.cuh"
#include "common/index.cuh"

template <class T> constexpr bool IS_F16 = std::is_same_v<T, f16>;
template <class T> using Pair = std::conditional_t<IS_F16<T>, __half2, __nv_bfloat162>;

template <class T> DEVICE Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T> &>(bits);
}
template <class P> DEVICE uint32_t as_bits(P pair) {
  return reinterpret_cast<const uint32_t &>(pair);
}
template <class T> DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return as_bits(__hsub2(as_pair<T>(a), as_pair<T>(b)));
}

// The high byte of the power of two whose last place is 1. A byte set into its mantissa is added to
// it, which saves a conversion. In bf16 only seven bits fit.
template <class T> constexpr uint32_t MAGIC_BYTE = IS_F16<T> ? 0x64 : 0x43;

// That power plus n, twice.
template <class T> DEVICE constexpr uint32_t magic_plus(int n) {
  return (MAGIC_BYTE<T> * 256 + n) * 0x10001u;
}
// A byte permutation takes only one immediate operand. If the compiler knew this value, it would
// spend a move instruction on each permutation.
__constant__ uint32_t MAGIC_BYTES = MAGIC_BYTE<f16> << 8 | MAGIC_BYTE<bf16>;

template <class T> DEVICE uint32_t raise_bytes(uint32_t bytes, int low, int high) {
  return select_bytes(bytes, MAGIC_BYTES, (IS_F16<T> ? 0x5050 : 0x4040) | high << 8 | low);
}

// The two low bytes of a word.
DEVICE float2 widen_signed_bytes(uint32_t word) {
  return {float(int8_t(word)), float(int32_t(select_bytes(word, 0, 0x9991)))};
}

// BITS of each code. A word's bytes each hold 8 / BITS quads' codes.
template <int BITS> struct Plane {
  static constexpr int BYTES = 4 * BITS * WARP, VECTOR = BITS < 4 ? BITS : 4;
  struct alignas(4 * VECTOR) Vector {
    uint32_t words[VECTOR];
  } vectors[BITS / VECTOR];

  DEVICE explicit Plane(const char *at) {
    UNROLL for (int i = 0; i < BITS / VECTOR; ++i) {
      vectors[i] = reinterpret_cast<const Vector *>(at)[i * WARP + lane_id()];
    }
  }
  DEVICE uint32_t word(int i) const { return vectors[i / VECTOR].words[i % VECTOR]; }
  // A quad's codes from bit `to` of each byte on, among other bits.
  DEVICE uint32_t moved(int quad, int to) const {
    const int from = quad * BITS % 8;
    return from < to ? word(quad * BITS / 8) << (to - from) : word(quad * BITS / 8) >> (from - to);
  }
  DEVICE uint32_t bytes(int quad, int to = 0) const {
    return moved(quad, to) & (0x01010101u * ((1 << BITS) - 1) << to);
  }
  // Changes the signs of two numbers where a pair's bits are set.
  DEVICE uint32_t signed_pair(int quad, int pair, uint32_t numbers) const {
    const uint32_t of_all_quads = __byte_perm(word(0), 0, pair ? 0x3322 : 0x1100);
    return and_xor(of_all_quads << (7 - quad), 0x80008000u, numbers);
  }
};
template <> struct Plane<0> {
  DEVICE explicit Plane(const char *) {}
  DEVICE uint32_t bytes(int, int) const { return 0; }
};

// Where a record is, and what decoding it may need.
struct RecordPlace {
  const char *at;
  const BlockLayout &layout;
  const char *codebook;
};

// GROUP is the narrowest group that goes with these codes, and OFFSETS whether groups may have
// offsets or zeros of their own.
template <int GROUP_, bool OFFSETS_ = false, int CENTER_ = 0> struct CodesBase {
  static constexpr int GROUP = GROUP_, GROUPS = RECORD_COLUMNS / GROUP, CENTER = CENTER_;
  static constexpr bool OFFSETS = OFFSETS_, CODEBOOK = false;
  static constexpr float UNIT = 1.f;
  static constexpr int BIAS = CENTER;

  // Which of the eight values of an even quad and the next a byte of `bytes` holds.
  static DEVICE int element(int quad, int byte) { return 4 * quad + byte; }
};

struct Binary : CodesBase<64> {
  Plane<1> signs;

  DEVICE explicit Binary(RecordPlace place) : signs(place.at) {}
  template <class T> DEVICE uint32_t pair(int quad, int which) const {
    return signs.signed_pair(quad, which, IS_F16<T> ? 0x3c003c00u : 0x3f803f80u);
  }
};

template <int LOW, int HIGH, int GROUP, bool OFFSETS, int CENTER = 1 << (LOW + HIGH - 1)>
struct Integers : CodesBase<GROUP, OFFSETS, CENTER> {
  Plane<LOW> low;
  Plane<HIGH> high;

  DEVICE explicit Integers(RecordPlace place) : low(place.at), high(place.at + low.BYTES) {}
  DEVICE uint32_t bytes(int quad) const { return low.bytes(quad) | high.bytes(quad, LOW); }
  template <class T> DEVICE uint32_t pair(int quad, int which) const {
    const uint32_t both = raise_bytes<T>(bytes(quad), 2 * which, 2 * which + 1);
    if constexpr (LOW < 8 || IS_F16<T>) return subtract_pairs<T>(both, magic_plus<T>(CENTER));
    // The eighth bit has landed in the exponent, where it chooses between 128 and 256.
    return subtract_pairs<T>(both & 0xff7fff7fu, and_xor(both, 0xff80ff80u, 0x00800080u));
  }
};
using Ternary = Integers<2, 0, 64, false, 1>;
using Int2 = Integers<2, 0, 16, true>;
using Int3 = Integers<2, 1, 16, false>;
using Int4 = Integers<4, 0, 32, true>;
using Int5 = Integers<4, 1, 32, true>;
using Int6 = Integers<4, 2, 16, false>;
using Int8 = Integers<8, 0, 32, true>;

// A code's bits go into the same fields of T, which leaves only the exponent's bias to correct.
struct Fp8 : CodesBase<64> {
  static constexpr float UNIT = 256.f;
  // A code's bits, read as bf16 and multiplied by this, give its value divided by UNIT.
  static constexpr float BF16_FACTOR = 0x1p112f;
  Plane<8> codes;

  DEVICE explicit Fp8(RecordPlace place) : codes(place.at) {}
  template <class T> DEVICE Pair<T> fields(int quad, int which) const {
    const uint32_t extended = select_bytes(codes.word(quad), 0, which ? 0xb3a2 : 0x9180);
    return as_pair<T>(IS_F16<T> ? extended << 7 & 0xbf80bf80u : extended << 4 & 0x87f087f0u);
  }
  template <class T> DEVICE uint32_t pair(int quad, int which) const {
    if constexpr (IS_F16<T>)
      return as_bits(fields<T>(quad, which));
    else
      return as_bits(__hmul2(fields<T>(quad, which), __float2bfloat162_rn(BF16_FACTOR)));
  }
};

// A byte permutation looks up four codes at once among eight magnitudes, and gives zero for a code
// with its top bit set. So a value is what the positive half gives, less what the negative does.
struct Table : CodesBase<32> {
  static constexpr int BIAS = 128;
  Plane<4> codes;
  Array<uint32_t, 4> table;

  DEVICE explicit Table(RecordPlace place) : codes(place.at), table(place.layout.table) {}

  // Neighbouring codes are of two quads, so these bytes are one pair of each, interleaved.
  static DEVICE int element(int quad, int byte) { return byte % 2 * 4 + 2 * quad + byte / 2; }
  DEVICE uint32_t bytes(int quad) const {
    return 0x01010101u * BIAS + sizes(quad / 2, quad % 2, 1) - sizes(quad / 2, quad % 2, 0);
  }
  // The two halves of those bytes, without the bias.
  DEVICE uint32_t magnitudes(int quad, bool positive) const {
    return sizes(quad / 2, quad % 2, positive);
  }
  template <class T> DEVICE uint32_t pair(int quad, int which) const {
    const auto raised = [&](int half) {
      return raise_bytes<T>(sizes(quad / 2, which, half), quad % 2, quad % 2 + 2);
    };
    return subtract_pairs<T>(raised(1), raised(0));
  }

protected:
  DEVICE uint32_t sizes(int word, int which, int half) const {
    const uint32_t selectors = codes.word(word) >> 16 * which ^ half * 0x8888u;
    return select_bytes(table[2 * half], table[2 * half + 1], selectors);
  }
};

// MXFP4's table in bf16, for a quarter fewer instructions. Its values fit a mantissa with a bias,
// so the two halves join before they are raised. And as its scales are powers of two, the
// multiplication by one can take off RAISED_BY too, exactly.
struct Fp4 : Table {
  static constexpr float RAISED_BY = 192.f;

  DEVICE explicit Fp4(RecordPlace place) : Table(place) {
    UNROLL for (int i = 0; i < 4; ++i) table.items[i] =
        0x40404040u + (i < 2 ? -table[i] : table[i]);
  }
  template <class T> DEVICE uint32_t pair(int quad, int which) const {
    static_assert(!IS_F16<T>);
    return raise_bytes<T>(sizes(quad / 2, which, 0) + sizes(quad / 2, which, 1), quad % 2,
                          quad % 2 + 2);
  }
};

// The lanes that share a codebook's entry all read its index, and each takes its own pair of it.
// Index 2 quad + pair has its low byte among `low`, and its other bits as a plane would.
template <int ENTRY, int GROUP, bool SIGNS> struct Grid : CodesBase<GROUP> {
  static constexpr bool CODEBOOK = true;
  static constexpr int SHARERS = ENTRY / 2, LOW_BYTES = 16 * WARP / SHARERS;
  static constexpr int BIAS = SIGNS ? 128 : 9;
  uint4 low;
  uint2 high = {};
  Plane<SIGNS> signs;
  const char *entries;

  DEVICE explicit Grid(RecordPlace place)
      : signs(place.at + LOW_BYTES), entries(place.codebook + lane_id() % SHARERS * 2) {
    const int owner = lane_id() / SHARERS;
    low = reinterpret_cast<const uint4 *>(place.at)[owner];
    if constexpr (!SIGNS)
      high = reinterpret_cast<const uint2 *>(place.at + LOW_BYTES)[owner];
    else if (place.layout.high_bits)
      high.x = reinterpret_cast<const uint32_t *>(place.at + LOW_BYTES + signs.BYTES)[owner];
  }
  DEVICE uint32_t bytes(int quad) const {
    const uint32_t sizes = __byte_perm(entry(quad, 0), entry(quad, 1), 0x5410);
    if constexpr (SIGNS) {
      // No magnitude is zero, so negating one carries nothing out of its byte.
      const uint32_t negative = select_bytes(signs.moved(quad, 7), 0, 0xba98);
      return (sizes ^ negative ^ 0x80808080u) + (negative & 0x01010101u);
    } else {
      return sizes | select_bytes(shifts(quad), 0, quad % 2 ? 0x3322 : 0x1100);
    }
  }
  template <class T> DEVICE uint32_t pair(int quad, int which) const {
    const uint32_t both = raise_bytes<T>(entry(quad, which), 0, 1);
    if constexpr (SIGNS) {
      return signs.signed_pair(quad, which, subtract_pairs<T>(both, magic_plus<T>(0)));
    } else {
      const uint32_t shift = select_bytes(shifts(quad), 0, 0x4040 + 0x101 * (quad % 2 * 2 + which));
      return subtract_pairs<T>(both | shift, magic_plus<T>(BIAS));
    }
  }

private:
  DEVICE uint32_t high_bits(int quad) const {
    return SIGNS ? high.x >> quad / 2 * 2 : (quad < 4 ? high.x : high.y) >> quad / 2 % 2 * 4;
  }
  // Without signs, what is added to the entries of an even quad and the next.
  DEVICE uint32_t shifts(int quad) const { return high_bits(quad) >> 2 & 0x02020202u; }
  DEVICE uint32_t entry(int quad, int which) const {
    const uint32_t index = select_bytes(reinterpret_cast<const uint32_t *>(&low)[quad / 2],
                                        high_bits(quad) & (SIGNS ? 0x03030303u : 0x07070707u),
                                        0xcc40 + 0x11 * (quad % 2 * 2 + which));
    return *reinterpret_cast<const uint16_t *>(entries + index * ENTRY);
  }
};
using Grid1 = Grid<8, 16, false>;
using Grid2 = Grid<8, 16, true>;
using Grid3 = Grid<4, 32, true>;

template <class Codes> DEVICE const char *global_codebook(const BlockLayout &layout) {
  if constexpr (Codes::CODEBOOK)
    return reinterpret_cast<const char *>(CODEBOOKS) + layout.codebook_at;
  return nullptr;
}

// The whole block copies the codebook into shared memory, and must synchronise before it is used.
template <class Codes> DEVICE void stage_codebook(const BlockLayout &layout, char *to) {
  if constexpr (Codes::CODEBOOK) {
    const uint4 *from = reinterpret_cast<const uint4 *>(global_codebook<Codes>(layout));
    for (int i = threadIdx.x; i < layout.codebook_bytes / 16; i += blockDim.x)
      reinterpret_cast<uint4 *>(to)[i] = from[i];
  }
}
