// A warp's packed weights, and their products with a step of tokens.
//
// Codes go into the tensor cores unscaled, and so exactly, and a group's scale multiplies its sums.
// What a group adds to each of its weights is multiplied by its sum of x, in one more product.
#pragma once
#include "few/tokens.cuh"
#include "formats/scales.cuh"
#include "linear/weight_ring.cuh"

// By how much the left operand exceeds the values. Codes that fit bf16's mantissa stay as they are
// set into it, which saves a subtraction for each pair. In f16 that would cost too many bits.
template <class T, class Codes> constexpr float RAISED_BY = 0.f;
template <int LOW, int HIGH, int GROUP, bool OFFSETS, int CENTER>
constexpr float RAISED_BY<bf16, Integers<LOW, HIGH, GROUP, OFFSETS, CENTER>> =
    LOW < 8 ? 128 + CENTER : 0;

// A number as the sum of two that tf32 holds.
struct SplitFloat {
  uint32_t high, low;

  SplitFloat() = default;
  DEVICE explicit SplitFloat(float whole)
      : high((__float_as_uint(whole) + 0x1000) & 0xffffe000u),
        low(__float_as_uint(whole - __uint_as_float(high))) {}
};

template <class T, class Codes> class PackedTiles {
  static constexpr float RAISED = RAISED_BY<T, Codes>;
  static constexpr bool HAS_INTERCEPTS = Codes::OFFSETS || RAISED != 0.f;
  static constexpr int GROUPS = Codes::GROUPS;
  const LinearParams &p;
  char *const codebook, *const rings;
  WeightRing ring;
  const ScalePlaces places;
  // A row for each token, and then one for the norm's weight.
  const uint32_t staged;
  // Token g's, over each group of record c.
  SplitFloat x_sums[GROUPS];

  static DEVICE uint32_t operand(const Codes &codes, int quad, int which) {
    if constexpr (RAISED != 0.f)
      return raise_bytes<T>(codes.bytes(quad), 2 * which, 2 * which + 1);
    else
      return codes.template pair<T>(quad, which);
  }

  DEVICE void load_runs(Runs &to, int row) const {
    const uint32_t first = staged + row * STAGED_ROW_BYTES + lane_id() / 8 * 16;
    UNROLL for (int run = 0; run < RUNS; ++run) load_matrices(to[run], first + 64 * run);
  }

public:
  DEVICE PackedTiles(const LinearParams &p, char *shared, int warp)
      : p(p), codebook(shared), rings(shared + p.layout.codebook_bytes), ring(p, rings, warp),
        places(p.layout),
        staged(shared_address(rings) + FEW_WARPS * p.weight_stages * p.layout.bytes +
               warp * (p.tokens + (p.norm.data != 0)) * STAGED_ROW_BYTES) {
    ring.hold_barriers();
  }

  DEVICE int stages() const { return ring.stages(); }

  // The whole block calls this.
  DEVICE void prepare() const {
    stage_codebook<Codes>(p.layout, codebook);
    if (Codes::CODEBOOK) __syncthreads();
  }

  DEVICE void fetch(int stage, bool exists, bool up, Place place) const {
    const uint64_t tile = uint32_t(place.tile);
    const Address weights = up ? p.weights[1] : p.weights[0];
    ring.fetch(stage,
               {p, weights + tile * uint32_t(p.weight_strides[0]), place.step * p.layout.bytes},
               exists);
  }

  DEVICE void fetch_tokens(const StepSource &source) const {
    const int column = source.first_column + lane_id() * CHUNK;
    const uint32_t to = staged + 16 * lane_id();
    const bool inside = column < p.columns;
    __syncwarp();
    if (p.norm.data && source.tokens)
      copy_chunk_async(to + p.tokens * STAGED_ROW_BYTES, p.norm.data + 2 * column, inside);
    Address from = source.x + 2 * column;
    uint32_t at = to;
#pragma unroll 1
    for (uint32_t left = source.tokens; left; left >>= 2) {
      if (left & 1) copy_chunk_async(at, from, inside);
      if (left & 2) copy_chunk_async(at + STAGED_ROW_BYTES, from + p.x_stride, inside);
      at += 2 * STAGED_ROW_BYTES, from += 2 * p.x_stride;
    }
    commit_copies();
  }

  DEVICE void take_tokens(Runs &x) const {
    await_copies<0>();
    __syncwarp();
    load_runs(x, min(lane_id() % 8, p.tokens - 1));
  }

  DEVICE void take_norm(Runs &weight, const StepSource &) const { load_runs(weight, p.tokens); }

  // As a left operand, x is summed by a right one that has ones in a group's column.
  DEVICE void begin_step(const Runs &x) {
    if constexpr (!HAS_INTERCEPTS) return;
    const auto ones_in = [](int column) {
      return lane_id() / 4 == column ? pack_pair<T>(1.f, 1.f) : 0u;
    };
    float sums[2][4] = {};
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const int first = run / 2 * 2;
      mma<T>(sums[run % 2], x[run], ones_in(first), ones_in(first + (GROUPS == 4)));
    }
    const auto of = [&](int half, int column) {
      return sums[half][column] + sums[half][2 + column];
    };
    UNROLL for (int k = 0; k < GROUPS; ++k) {
      x_sums[k] = SplitFloat(GROUPS == 4   ? of(k / 2, k % 2)
                             : GROUPS == 2 ? of(k % 2, 0)
                                           : of(0, 0) + of(1, 0));
    }
  }

  // Multiplies the oldest block, and calls `refill` with its stage.
  template <class Refill>
  DEVICE void multiply(float (&totals)[4], const Runs &x, int columns, Refill refill) {
    const char *const block = ring.front();
    const auto codes_of = [&](int record) {
      return Codes({block + p.layout.codes_at[record], p.layout, codebook});
    };
    // These loads run under those of the scales, which have branches.
    const Codes all[4] = {codes_of(0), codes_of(1), codes_of(2), codes_of(3)};
    const Scales<Codes> scales(p.layout, block, places, columns);
    refill(ring.pop());
    if constexpr (HAS_INTERCEPTS) add_intercepts(totals, scales);
    UNROLL for (int record = 0; record < 4; ++record) {
      UNROLL for (int k = 0; k < GROUPS; ++k) {
        float sums[4] = {};
        UNROLL for (int within = 0; within < 4 / GROUPS; ++within) {
          const int quad = k * 4 / GROUPS + within;
          const uint32_t *const b = &x[2 * record + quad / 2][quad % 2 * 2];
          Fragment a;
          UNROLL for (int i = 0; i < 4; ++i) a[i] = operand(all[record], quad + i % 2 * 4, i / 2);
          mma<T>(sums, a, b[0], b[1]);
        }
        const float of_row[2] = {from_owner(scales.scale[k].x, record),
                                 from_owner(scales.scale[k].y, record)};
        UNROLL for (int i = 0; i < 4; ++i) totals[i] = fmaf(of_row[i / 2], sums[i], totals[i]);
      }
    }
  }

private:
  // The intercepts of record c lie just where a tf32 product wants them.
  DEVICE void add_intercepts(float (&totals)[4], const Scales<Codes> &scales) const {
    UNROLL for (int k = 0; k < GROUPS; k += 2) {
      SplitFloat a[4] = {}, b[2] = {};
      UNROLL for (int n = 0; n < 2 && n < GROUPS; ++n) {
        const float2 intercept = scales.intercept(k + n, RAISED);
        a[2 * n] = SplitFloat(intercept.x), a[2 * n + 1] = SplitFloat(intercept.y);
        b[n] = x_sums[k + n];
      }
      mma_tf32(totals, {a[0].low, a[1].low, a[2].low, a[3].low}, b[0].high, b[1].high);
      mma_tf32(totals, {a[0].high, a[1].high, a[2].high, a[3].high}, b[0].low, b[1].low);
      mma_tf32(totals, {a[0].high, a[1].high, a[2].high, a[3].high}, b[0].high, b[1].high);
    }
  }
};
