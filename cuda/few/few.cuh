// A linear layer for up to eight tokens, with its norm (sm_80).
//
// Contract: the result that epilogue.cuh describes, in f16 or bf16, where x may be normalised
// first. Rows of x and of a dense weight are 16-byte aligned. Packed weights are not rounded. The
// kernels named `few_chosen` take the dense experts that any of the tokens chose as one matrix.
// Tiling: a block has an even share of the tiles of 16 rows. A unit is a tile; gated, the gate's
// and up's alternate. A warp holds a step of 256 columns of every token in its registers, takes
// that through its units, and then its next step. Teams of `splits` warps take turns at units, and
// a team's warps at steps. Each warp streams its weights through a ring of its own, which fills
// while the previous kernel still runs, and keeps its sums in shared memory.
#pragma once
#include "common/reduce.cuh"
#include "few/dense_tiles.cuh"
#include "few/packed_tiles.cuh"
#include "linear/early_weights.cuh"
#include "linear/epilogue.cuh"

DEVICE float sum_of_eight(const float (&x)[8]) {
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

// Each member's accumulator for each unit, without the lanes that have no token.
struct MemberSums {
  float4 *const all;
  const int members, token_pairs;

  DEVICE float4 *of(int unit, int member, int row, int token) const {
    return all + ((unit * members + member) * 8 + row % 8) * token_pairs + token / 2;
  }

  DEVICE float total(int unit, int row, int token) const {
    const float *const first = &of(unit, 0, row, token)->x + row / 8 * 2 + token % 2;
    float parts[FEW_WARPS];
    UNROLL for (int member = 0; member < FEW_WARPS; ++member) parts[member] =
        member < members ? first[member * 32 * token_pairs] : 0.f;
    return sum_of_eight(parts);
  }
};

// `matrices` says where each step's weights and x are, and has the epilogue.
template <class T, class Tiles, class Matrices>
DEVICE void few(const LinearParams &p, Matrices matrices) {
  extern __shared__ __align__(128) char declared[];
  __shared__ __align__(16) float squares_of_token[FEW_TOKENS][FEW_WARPS];
  char *const shared = held(declared);
  const int warp = warp_id(), lane = lane_id(), gated = is_gated(p);
  const int members = p.splits, members_log2 = __ffs(members) - 1;
  const int teams = FEW_WARPS >> members_log2, team = warp >> members_log2;
  const int member = warp & (members - 1), own_token = lane % 4 * 2;
  const MemberSums sums{reinterpret_cast<float4 *>(shared + p.sums_at), members,
                        p.block_tokens / 2};
  Tiles tiles(p, shared, warp);

  await_weights(p, matrices.yield_ns());
  matrices.read_choices();
  const int steps = matrices.steps();
  const int each = matrices.tiles() / gridDim.x, extra = matrices.tiles() % gridDim.x;
  const int first_tile = blockIdx.x * each + min(int(blockIdx.x), extra);
  const int own_tiles = each + (blockIdx.x < extra), units = own_tiles << gated;
  const int own_steps = team < units ? steps : 0;

  int next_unit = team, next_step = member;
  const auto fetch = [&](int stage) {
    tiles.fetch(stage, next_step < own_steps, next_unit & gated,
                matrices.place(first_tile + (next_unit >> gated), next_step));
    next_unit += teams;
    if (next_unit >= units) next_unit = team, next_step += members;
  };
  uint32_t own_sums = shared_address(sums.of(0, member, lane / 4, own_token));
  const int unit_bytes = sizeof(float4) * (sums.of(1, 0, 0, 0) - sums.all);
  const bool has_token = own_token < p.block_tokens;
  fill_ring(p, tiles.stages(), fetch, [&] {
    hold(own_sums);
#pragma unroll 1
    for (int unit = team; unit < units; unit += teams)
      store_if(has_token, own_sums + unit * unit_bytes, {});
    tiles.prepare();
  });

  const auto source_of = [&](int step) {
    StepSource source = matrices.source(step);
    if (step >= own_steps) source.tokens = 0;
    return source;
  };
  StepSource next = source_of(member);
  tiles.fetch_tokens(next);
  // A thread has one result at a time. They run through a tile's rows, the tokens, and the tiles.
  const int row = lane % TILE_ROWS, token = threadIdx.x / TILE_ROWS & (p.block_tokens - 1);
  const int first_result = threadIdx.x / TILE_ROWS >> (__ffs(p.block_tokens) - 1);
  const auto ending_of = [&](int tile) {
    return matrices.template ending<T>(first_tile + tile, row, token, tile < own_tiles);
  };
  auto ending = ending_of(first_result);

  float squares = 0.f;
#pragma unroll 1
  for (int step = member; step < own_steps; step += members) {
    StepSource source = next;
    Runs x;
    tiles.take_tokens(x);
    if (p.norm.data) {
      Runs weight;
      tiles.take_norm(weight, source);
      const float2 units = weigh<T>(x, weight, p.norm.offset != 0.f, squares);
      source.factors = {source.factors.x * units.x, source.factors.y * units.y};
    }
    next = source_of(step + members);
    tiles.fetch_tokens(next);
    tiles.begin_step(x);
#pragma unroll 1
    for (int unit = team; unit < units; unit += teams) {
      float4 sum = load_if(has_token, own_sums + unit * unit_bytes);
      float products[4] = {};
      tiles.multiply(products, x, p.columns - source.first_column, fetch);
      const auto add = [&](float &to, int i) {
        if (!Matrices::SKIPS_TOKENS || source.tokens >> own_token >> i % 2 & 1)
          to = fmaf(products[i], i % 2 ? source.factors.y : source.factors.x, to);
      };
      add(sum.x, 0), add(sum.y, 1), add(sum.z, 2), add(sum.w, 3);
      store_if(has_token, own_sums + unit * unit_bytes, sum);
    }
  }
  if (lane % 4 == 0) squares_of_token[lane / 4][warp] = team == 0 ? squares : 0.f;
  __syncthreads();

  const float scale =
      p.norm.data ? inverse_rms(sum_of_eight(squares_of_token[token]), p.columns, p.norm.eps) : 1.f;
  const int at_once = FEW_THREADS / TILE_ROWS >> (__ffs(p.block_tokens) - 1);
#pragma unroll 1
  for (int tile = first_result; tile < own_tiles; tile += at_once) {
    if (tile > first_result) ending = ending_of(tile);
    const auto total = [&](int up) { return sums.total((tile << gated) + up, row, token) * scale; };
    matrices.write(ending, total(0), gated ? total(1) : 1.f);
  }
}

template <class T, class Codes> struct TilesOf {
  using Tiles = PackedTiles<T, Codes>;
};
struct Dense;
template <class T> struct TilesOf<T, Dense> {
  using Tiles = DenseTiles<T>;
};

#define FEW_KERNEL(NAME, PARAMS, T, CODES)                                                         \
  extern "C" __global__ void __launch_bounds__(FEW_THREADS, 2)                                     \
      NAME##_##T##_##CODES(const __grid_constant__ PARAMS params) {                                \
    NAME<T, CODES>(params);                                                                        \
  }
