// A 1-bit or ternary linear layer for one token, with its norm, bias, residual or SwiGLU (sm_80).
//
// Contract: as vector.cu, for packed weights of any width.
// Tiling: a unit is a tile of 16 rows; gated, the gate's and up's alternate. A warp takes a step of
// 256 columns through all of the block's units, and then its next step. If there are fewer steps
// than warps, teams of warps take turns at units.
//
// Unpacking is what takes the time, so this uses the integer tensor cores, for which one AND makes
// four weights: a code stays where it is in its byte, and x is divided by that place's value. x
// goes in as the four bytes of a 32-bit fixed-point number, in columns of the right operand that
// one token would leave idle. That keeps 23 bits below a step's largest element, as a sum in f32
// does.
#include "linear/formats.cuh"
#include "linear/one_token.cuh"

constexpr int DIGITS = 4;

// Turns four words into the words of their first, second, third and fourth bytes.
DEVICE void transpose_bytes(uint32_t (&w)[4]) {
  const uint32_t low[2] = {__byte_perm(w[0], w[1], 0x5140), __byte_perm(w[2], w[3], 0x5140)};
  const uint32_t high[2] = {__byte_perm(w[0], w[1], 0x7362), __byte_perm(w[2], w[3], 0x7362)};
  w[0] = __byte_perm(low[0], low[1], 0x5410), w[1] = __byte_perm(low[0], low[1], 0x7632);
  w[2] = __byte_perm(high[0], high[1], 0x5410), w[3] = __byte_perm(high[0], high[1], 0x7632);
}

// A lane's eight elements of a step: four from the first half of a record, and four from the
// second.
template <class T, class Record> struct Elements {
  static constexpr int RECORD_LANES = Record::COLUMNS / 8;
  Pack<T, 4> halves[2] = {};

  DEVICE Elements(Address vector, int step, int columns) {
    const int column = step * VECTOR_STEP + lane_id() / RECORD_LANES * Record::COLUMNS +
                       lane_id() % RECORD_LANES * 4;
    if (!vector || column >= columns) return;
    UNROLL for (int i = 0; i < 2; ++i) {
      halves[i] = Pack<T, 4>::load(vector + sizeof(T) * (column + i * Record::COLUMNS / 2));
    }
  }
  DEVICE float operator[](int i) const { return halves[i / 4][i % 4]; }
};

// A step of x as right operands. Their columns 0 to 3 hold the digits for an even record and 4 to 7
// those for the next, so a lane gets two of the digits' sums for one record of each couple.
template <class Record> struct FixedStep {
  static constexpr int RECORDS = VECTOR_STEP / Record::COLUMNS, COUPLES = RECORDS / 2;
  static constexpr int RECORD_LANES = WARP / RECORDS;
  // Word n of a couple goes with `Record::bytes(codes, n)`.
  uint32_t words[COUPLES * Record::PLACES];
  // A record's product over its scale is the sum, among its two lanes, of `sum * unit + offset`.
  float unit, offsets[COUPLES];

  DEVICE FixedStep(const float (&x)[8], uint4 (&exchange)[WARP]) {
    const int lane = lane_id(), record = lane / RECORD_LANES, within = lane % RECORD_LANES;
    uint32_t largest = 0;
    float sum = 0.f;
    UNROLL for (float element : x) largest = max(largest, __float_as_uint(fabsf(element))),
                                   sum += element;
    // Every element is under 2^(exponent - 126), which becomes 2^30.
    const int exponent = max(__reduce_max_sync(ALL_LANES, largest) >> 23, 32u);
    const bool high_digits = lane % 2;
    unit = exponent == 255 ? NAN
                           : Record::CODE_VALUE * power_of_two(exponent - 156 + 16 * high_digits);
    sum = lanes_sum(sum, RECORD_LANES);
    UNROLL for (int couple = 0; couple < COUPLES; ++couple) {
      const float of_record =
          __shfl_sync(ALL_LANES, sum, (2 * couple + lane % 4 / 2) * RECORD_LANES);
      offsets[couple] = high_digits ? Record::ZERO_VALUE * of_record : 0.f;
    }

    const int first_place = within / 8 * 4 + within % 2 * 2;
    uint32_t digits[2][DIGITS];
    UNROLL for (int n = 0; n < 2; ++n) {
      const float to_fixed = power_of_two(156 - exponent - Record::lowest_bit(first_place + n));
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const float element = x[4 * Record::half_in(byte) + 2 * n + byte / 2];
        // Each byte is then a signed digit.
        digits[n][byte] = (__float2int_rn(element * to_fixed) + 0x80808080u) ^ 0x80808080u;
      }
      transpose_bytes(digits[n]);
    }
    UNROLL for (int quad = 0; quad < COUPLES * Record::PLACES / 4; ++quad) {
      if ((record / 2 * Record::PLACES + first_place) / 4 == quad) {
        uint2 *to = reinterpret_cast<uint2 *>(&exchange[record % 2 * 16]) + within % 8;
        UNROLL for (int d = 0; d < DIGITS; ++d) to[8 * d] = {digits[0][d], digits[1][d]};
      }
      __syncwarp();
      const uint4 four = exchange[lane];
      __syncwarp();
      uint32_t *const into = &words[4 * quad];
      into[0] = four.x, into[1] = four.y, into[2] = four.z, into[3] = four.w;
    }
  }

  // The product with a step of a tile, for row `lane / 4 + 8 (lane % 2)`.
  DEVICE float times(const char *records) const {
    const int lane = lane_id();
    const bool second = lane & 2, odd = lane & 1;
    float totals[2] = {};
    UNROLL for (int couple = 0; couple < COUPLES; ++couple) {
      const char *const both = records + 2 * couple * Record::BYTES;
      Record even, following, own;
      even.read(both, lane), following.read(both + Record::BYTES, lane);
      own.read(both + second * Record::BYTES, lane);
      int sums[2][4] = {};
      UNROLL for (int n = 0; n < Record::PLACES; n += 2) {
        UNROLL for (int r = 0; r < 2; ++r) {
          const uint2 codes = r ? following.codes : even.codes;
          const uint32_t *x = &words[couple * Record::PLACES + n];
          mma_bytes(sums[r],
                    {Record::bytes(codes.x, n), Record::bytes(codes.y, n),
                     Record::bytes(codes.x, n + 1), Record::bytes(codes.y, n + 1)},
                    x[0], x[1]);
        }
      }
      const float2 scales = unpack_pair<f16>(own.scales);
      UNROLL for (int half = 0; half < 2; ++half) {
        const auto joined = [&](int r) { return sums[r][2 * half] + 256 * sums[r][2 * half + 1]; };
        const int even_sum = joined(0), odd_sum = joined(1);
        totals[half] +=
            (half ? scales.y : scales.x) * fmaf(second ? odd_sum : even_sum, unit, offsets[couple]);
      }
    }
    const float total =
        (odd ? totals[1] : totals[0]) + __shfl_xor_sync(ALL_LANES, odd ? totals[0] : totals[1], 1);
    return total + __shfl_xor_sync(ALL_LANES, total, 2);
  }
};

template <class T, class Record> DEVICE void packed_vector(const LinearParams &p) {
  constexpr int STEP_BYTES = FixedStep<Record>::RECORDS * Record::BYTES;
  constexpr int STAGES = VECTOR_RING_BYTES / STEP_BYTES;
  struct WarpShared {
    char ring[STAGES][STEP_BYTES];
    uint4 exchange[WARP];
    float sums[VECTOR_ROWS];
  };
  static_assert(WARPS * sizeof(WarpShared) == PACKED_VECTOR_BYTES);
  extern __shared__ __align__(16) char shared[];
  __shared__ float squares_of_warp[WARPS];
  const int warp = warp_id(), lane = lane_id();
  WarpShared *const of_warp = reinterpret_cast<WarpShared *>(shared), &mine = of_warp[warp];

  const int steps = ceil_div(p.columns, VECTOR_STEP);
  const int team_log2 = 32 - __clz(min(steps, WARPS) - 1), teams = WARPS >> team_log2;
  const int team = warp >> team_log2, member = warp - (team << team_log2);
  const BlockShare<TILE_ROWS, TILE_ROWS> share(p);

  const uint32_t tile_bytes = p.weight_strides[0],
                 lane_ring = shared_address(mine.ring) + 16 * lane;
  const int first_unit = share.first_unit + team, end_unit = share.first_unit + share.units;
  int next_unit = first_unit;
  uint32_t next_offset = first_unit < end_unit ? member * STEP_BYTES : tile_bytes;
  const auto fetch = [&](int stage) {
    if (next_offset < tile_bytes) {
      const uint32_t offset = next_offset + 16 * lane;
      const Address weight = next_unit & share.gated ? p.weights[1] : p.weights[0];
      const Address from =
          weight + uint64_t(uint32_t(next_unit >> share.gated)) * tile_bytes + offset;
      UNROLL for (int at = 0; at < STEP_BYTES; at += 16 * WARP) {
        if (at + 16 * lane < STEP_BYTES)
          copy_chunk_async(lane_ring + stage * STEP_BYTES + at, from + at,
                           offset + at < tile_bytes);
      }
      next_unit += teams;
      if (next_unit >= end_unit) next_unit = first_unit, next_offset += WARPS * STEP_BYTES;
    }
    commit_copies();
  };
  fill_ring<STAGES>(p, fetch);

  Elements<T, Record> token(p.x, member, p.columns), norm(p.norm.data, member, p.columns);
  const float addend = share.addend<T>();
  float squares = 0.f;
#pragma unroll 1
  for (int step = member, stage = 0; step < steps; step += WARPS) {
    // The norm's factor waits until the end, so no warp waits for another here.
    float x[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      squares += token[i] * token[i];
      x[i] = p.norm.data ? token[i] * (norm[i] + p.norm.offset) : token[i];
    }
    token = {p.x, step + WARPS, p.columns}, norm = {p.norm.data, step + WARPS, p.columns};
    const FixedStep<Record> fixed(x, mine.exchange);

#pragma unroll 1
    for (int unit = team; unit < share.units;
         unit += teams, stage = (stage + 1) % unsigned(STAGES)) {
      await_copies<STAGES - 1>();
      __syncwarp();
      const float product = fixed.times(mine.ring[stage]);
      float &sum = mine.sums[unit * TILE_ROWS + lane / 4 + lane % 2 * 8];
      if (lane % 4 < 2) sum = step == member ? product : sum + product;
      __syncwarp();
      fetch(stage);
    }
  }
  if (p.norm.data) {
    squares = lanes_sum(squares);
    if (lane == 0) squares_of_warp[warp] = team == 0 ? squares : 0.f;
  }
  __syncthreads();
  share.write<T>(addend, [&](int row) {
    const WarpShared *const of_member = of_warp + ((row / TILE_ROWS & (teams - 1)) << team_log2);
    float sum = 0.f;
    UNROLL for (int w = 0; w < WARPS; ++w) sum += w < steps ? of_member[w].sums[row] : 0.f;
    return p.norm.data ? sum * norm_factor(p, squares_of_warp) : sum;
  });
}

#define PACKED_VECTOR(T, FORMAT)                                                                   \
  ONE_TOKEN_KERNEL(vector_##T##_##FORMAT, packed_vector<T, FORMAT<T>>)
PACKED_VECTOR(f16, Binary)
PACKED_VECTOR(f16, Ternary)
PACKED_VECTOR(bf16, Binary)
PACKED_VECTOR(bf16, Ternary)
