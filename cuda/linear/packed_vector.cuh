// A GEMV: a packed linear layer for one token, with its norm and its order of columns (sm_80).
//
// Contract: as vector.cu, for packed weights. Weights are not rounded, and x is rounded as the
// `Step` says. In f32 there is no norm and no order. The kernels that end in `norm_add` do a
// `NormAdd` first, and take no order. Those named `chosen` take a token's experts as one matrix.
// Tiling: a unit is a tile of 16 rows; gated, the gate's and up's alternate. A warp takes a step of
// 256 columns through all of the block's units, and then its next step. If there are fewer steps
// than warps, teams of warps take turns at units.
#pragma once
#include "common/transpose.cuh"
#include "linear/bit_step.cuh"
#include "linear/byte_step.cuh"
#include "linear/fp8_step.cuh"
#include "linear/one_token.cuh"
#include "linear/weight_ring.cuh"

static_assert(VECTOR_STEP == BLOCK_COLUMNS && WARPS <= MAX_BATCH_WARPS);

// A lane's four pairs of a step, from `column` on, of x and of the norm's weight.
template <class T, class Codes> struct Elements {
  // Only weights with GPTQ's codes can have an order of columns.
  static constexpr bool MAY_HAVE_ORDER =
      sizeof(T) == 2 && (std::is_same_v<Codes, Int4> || std::is_same_v<Codes, Int8>);
  Pack<T, 8> token = {}, norm = {};

  DEVICE Elements(const LinearParams &p, Address x, uint32_t column) {
    const auto each_pair = [&](auto load) {
      UNROLL for (int i = 0; i < 4; ++i) {
        if (8 * i < p.columns - int(column)) load(i);
      }
    };
    const auto load = [&](Pack<T, 8> &to, Address from) {
      if constexpr (sizeof(T) == 2) {
        // Eight neighbouring elements, which `sort` exchanges for this lane's pairs.
        const int at = first_neighbour(column);
        if (at < p.columns) to = Pack<T, 8>::load(from + 2 * at);
      } else {
        const uint2 *const pairs = &global<uint2>(from, column / 2);
        each_pair([&](int i) { reinterpret_cast<uint2 *>(to.words)[i] = pairs[4 * i]; });
      }
    };
    if (!MAY_HAVE_ORDER || !p.column_order) {
      load(token, x);
      if (sizeof(T) == 2 && p.norm.data) load(norm, p.norm.data);
    } else if constexpr (MAY_HAVE_ORDER) {
      uint2 from[4] = {};
      each_pair([&](int i) { from[i] = global<uint2>(p.column_order, column / 2 + 4 * i); });
      each_pair([&](int i) { token.words[i] = gather(x, from[i]); });
      if (p.norm.data) each_pair([&](int i) { norm.words[i] = gather(p.norm.data, from[i]); });
    }
  }

  static DEVICE int first_neighbour(uint32_t column) { return column / 32 * 32 + column % 8 * 4; }

  // The whole block does a `NormAdd`, before any sorting. The warps that `count` hold all of x.
  DEVICE void normalize_and_add(const LinearParams &p, uint32_t column, bool counts,
                                float (&squares_of_warp)[WARPS]) {
    const NormAdd &step = p.norm_add;
    const int at = first_neighbour(column);
    Pack<T, 8> weight = {}, residual = {};
    if (at < p.columns) {
      weight = Pack<T, 8>::load(step.norm.data + at * sizeof(T));
      residual = Pack<T, 8>::load(step.residual + at * sizeof(T));
    }
    float squares = 0.f;
    UNROLL for (int i = 0; i < 8; ++i) squares += token[i] * token[i];
    squares = lanes_sum(squares);
    if (lane_id() == 0) squares_of_warp[threadIdx.x / WARP] = counts ? squares : 0.f;
    __syncthreads();
    const float scale = norm_factor(step.norm, p.columns, squares_of_warp);
    if (at >= p.columns) return;
    token = Pack<T, 8>::of([&](int i) {
      return rounded_to<T>(token[i] * scale * (weight[i] + step.norm.offset)) + residual[i];
    });
    if (step.out && counts && blockIdx.x == 0) token.store(step.out + at * sizeof(T));
  }

  // This waits for the loads.
  template <int LANES_APART> DEVICE void sort(const LinearParams &p) {
    if constexpr (sizeof(T) == 2) {
      if (p.column_order) return;
      transpose_among_four<LANES_APART>(token.words);
      if (p.norm.data) transpose_among_four<LANES_APART>(norm.words);
    }
  }

  static DEVICE uint32_t gather(Address vector, uint2 from) {
    return global<uint16_t>(vector, from.x) | uint32_t(global<uint16_t>(vector, from.y)) << 16;
  }
};

// Each warp's sum for each of the block's weight rows. A row's sums are rotated by its number,
// which spreads both a warp's and a row's over the banks.
struct RowSums {
  float (*const of_row)[WARPS];

  DEVICE float &own(int row, int warp) const { return of_row[row][(warp + row) % WARPS]; }

  DEVICE float total(int row) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < WARPS / 4; ++i) {
      const float4 four = reinterpret_cast<const float4 *>(of_row[row])[i ^ row >> 1 & 3];
      sum += (four.x + four.y) + (four.z + four.w);
    }
    return sum;
  }
};

template <class Codes>
using StepFor = std::conditional_t<
    std::is_same_v<Codes, Binary>, BitStep<1>,
    std::conditional_t<std::is_same_v<Codes, Ternary>, BitStep<2>,
                       std::conditional_t<std::is_same_v<Codes, Fp8>, Fp8Step, ByteStep<Codes>>>>;

template <class Step> struct Scratch {
  typename Step::Exchange exchanges[WARPS];
  float squares_of_warp[WARPS], earlier_squares[WARPS];
};

// `matrices` says where each step's weights and x are, and has the epilogue. A "place" is an offset
// along a tile's columns, in whatever unit `matrices.place_of` and `matrices.block` agree on.
template <class T, class Codes, bool NORM_ADD, class Matrices>
DEVICE void packed_vector(const LinearParams &p, Matrices matrices) {
  using Step = StepFor<Codes>;
  // TMA is a fifth slower for a ring that doesn't start on a line.
  extern __shared__ __align__(128) char shared[];
  __shared__ Scratch<Step> declared;
  Scratch<Step> &scratch = *held(&declared);
  const int warp = warp_id(), lane = lane_id();
  char *const codebook = held(shared), *const rings = codebook + p.layout.codebook_bytes;
  const RowSums sums{
      reinterpret_cast<float(*)[WARPS]>(rings + WARPS * p.weight_stages * p.layout.bytes)};

  const int steps = matrices.steps();
  const int team_log2 = 32 - __clz(min(steps, WARPS) - 1), teams = WARPS >> team_log2;
  const int team = warp >> team_log2, member = warp - (team << team_log2);
  const BlockShare<TILE_ROWS, TILE_ROWS> share(p, matrices.own_block(), matrices.blocks());

  typename Step::Ring ring(p, rings, warp);
  const int first_unit = share.first_unit + team, end_unit = share.first_unit + share.units;
  const uint32_t bytes = ring.block_bytes(), end_place = matrices.end();
  int next_unit = first_unit;
  uint32_t next_place = first_unit < end_unit ? matrices.place_of(member, bytes) : end_place;
  const auto fetch = [&](int stage) {
    if (next_place >= end_place) return ring.skip();
    const Address weight = next_unit & share.gated ? p.weights[1] : p.weights[0];
    ring.fetch(stage, matrices.block(weight, next_unit >> share.gated, next_place, bytes));
    next_unit += teams;
    if (next_unit >= end_unit)
      next_unit = first_unit, next_place += matrices.place_of(WARPS, bytes);
  };
  const ScalePlaces places(p.layout);
  uint32_t column, own_sums;
  await_weights(p, matrices.yield_ns());
  matrices.read_choices();
  fill_ring(p, ring.stages(), fetch, [&] {
    column = Step::column();
    own_sums = shared_address(&sums.own(lane / 4 + lane % 2 * 8, warp));
    hold(column), hold(own_sums);
#pragma unroll 1
    for (int row = lane; row < p.block_rows; row += WARP) sums.own(row, warp) = 0.f;
    stage_codebook<Codes>(p.layout, codebook);
    Codes::CODEBOOK ? __syncthreads() : __syncwarp();
  });

  const auto elements_of = [&](int step) {
    const Stretch stretch = matrices.stretch(step);
    return Elements<T, Codes>(p, stretch.x, stretch.first_column + column);
  };
  Elements<T, Codes> next = elements_of(member);
  const auto addends = matrices.addends(share);
  if constexpr (NORM_ADD)
    next.normalize_and_add(p, member * VECTOR_STEP + column, team == 0, scratch.earlier_squares);
  float squares = 0.f;
#pragma unroll 1
  for (int step = member; step < steps; step += WARPS) {
    float x[8];
    next.template sort<Step::LANES_APART>(p);
    UNROLL for (int i = 0; i < 8; ++i) x[i] = next.token[i];
    // The norm's factor waits until the end, so no warp waits for another here.
    if (sizeof(T) == 2 && p.norm.data) {
      UNROLL for (int i = 0; i < 8; ++i) squares += x[i] * x[i],
          x[i] *= next.norm[i] + p.norm.offset;
    }
    if (step + WARPS < steps) next = elements_of(step + WARPS);
    const Stretch stretch = matrices.stretch(step);
    const Step operand(x, scratch.exchanges[warp]);

#pragma unroll 1
    for (int unit = team; unit < share.units; unit += teams) {
      const float2 shares =
          operand.times(p.layout, ring.front(), places, codebook, p.columns - stretch.first_column);
      fetch(ring.pop());
      const bool odd = lane & 1;
      float product =
          (odd ? shares.y : shares.x) + __shfl_xor_sync(ALL_LANES, odd ? shares.x : shares.y, 1);
      product += __shfl_xor_sync(ALL_LANES, product, 2);
      add_if(lane % 4 < 2, own_sums + unit * TILE_ROWS * sizeof(*sums.of_row),
             product * stretch.factor);
    }
  }
  if (p.norm.data) {
    squares = lanes_sum(squares);
    if (lane == 0) scratch.squares_of_warp[warp] = team == 0 ? squares : 0.f;
  }
  __syncthreads();
  if (!share.has_output()) return;
  const float scale = p.norm.data ? norm_factor(p.norm, p.columns, scratch.squares_of_warp) : 1.f;
  const auto total = [&](int row) { return sums.total(row) * scale; };
  share.finish(total, [&](int output, float product, float up) {
    matrices.write(addends, output, product, up);
  });
}
