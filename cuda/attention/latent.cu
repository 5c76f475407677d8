// Latent attention for few query rows, at the speed of memory (sm_80).
//
// Contract: as decode.cu, but V is the leading columns of K, and is not loaded again.
// Tiling: a block has 16 rows, and its teams take turns at tiles of 16 keys. A row is too wide for
// one warp's registers, so each of a team's three warps owns a third of the columns: it holds those
// of Q, copies those of K through a ring of its own, and sums those of V. Only the partial scores
// are exchanged, and each warp then does the same softmax.
#include "attention/online_softmax.cuh"
#include "attention/pages.cuh"
#include "attention/results.cuh"
#include "common/mma.cuh"

constexpr int TEAM_KEYS = 16, SCORE_TILES = TEAM_KEYS / 8;

template <class Shape> struct WarpShared {
  static constexpr int COLUMNS = Shape::KEY_DIM / LATENT_TEAM_WARPS;
  using Strip = Tile<TEAM_KEYS, COLUMNS>;

  union {
    char ring[Shape::STAGES][Strip::BYTES];
    struct {
      float4 out[COLUMNS / 8][WARP];
      ExpSum totals[2][WARP];
    } result;
  };
  // The partial scores are double-buffered, so that one barrier a step is enough.
  float4 scores[2][SCORE_TILES][WARP];

  DEVICE Strip strip(int stage) const { return {shared_address(ring[stage])}; }

  // FP8 codes take the place of all strips but the last, into which each stage is widened in turn.
  using Codes = Tile<TEAM_KEYS, COLUMNS / 2>;
  static constexpr int CODE_STAGES = (Shape::STAGES - 1) * Strip::BYTES / Codes::BYTES;
  DEVICE Codes codes(int stage) const { return {shared_address(ring) + stage * Codes::BYTES}; }
};

DEVICE float4 as_vector(const float (&c)[4]) { return {c[0], c[1], c[2], c[3]}; }

// Leaves every warp of a team with the sum of their scores, added in the same order.
template <class Shared>
DEVICE void sum_over_team(float (&scores)[SCORE_TILES][4], Shared *team, int member, int set,
                          int barrier) {
  UNROLL for (int t = 0; t < SCORE_TILES; ++t) {
    team[member].scores[set][t][lane_id()] = as_vector(scores[t]);
  }
  named_sync(barrier, LATENT_TEAM_WARPS * WARP);
  UNROLL for (int t = 0; t < SCORE_TILES; ++t) {
    float(&sum)[4] = scores[t];
    sum[0] = sum[1] = sum[2] = sum[3] = 0.f;
    UNROLL for (int w = 0; w < LATENT_TEAM_WARPS; ++w) {
      const float4 part = team[w].scores[set][t][lane_id()];
      sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
    }
  }
}

// Adds the result that the same warp of another team has left.
template <class Shared, int TILES>
DEVICE void absorb(float (&out)[TILES][4], ExpSum (&totals)[2], const Shared &other) {
  float own[2], theirs[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const ExpSum part = other.result.totals[half][lane_id()], both = totals[half].merged(part);
    own[half] = totals[half].factor_to(both.max), theirs[half] = part.factor_to(both.max);
    totals[half] = both;
  }
  UNROLL for (int t = 0; t < TILES; ++t) {
    const float4 vector = other.result.out[t][lane_id()];
    const float part[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL for (int i = 0; i < 4; ++i) out[t][i] = out[t][i] * own[i / 2] + part[i] * theirs[i / 2];
  }
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void latent(const AttentionParams &p) {
  using Shared = WarpShared<Shape>;
  constexpr int STAGES = FP8 ? Shared::CODE_STAGES : Shape::STAGES, COLUMNS = Shared::COLUMNS,
                TEAMS = Shape::KEYS / TEAM_KEYS;
  static_assert(Shape::THREADS / WARP * sizeof(Shared) == Shape::SHARED_BYTES);
  extern __shared__ __align__(128) char bytes[];

  const Work work = await_work(p, Shape::ROWS, TEAM_KEYS);
  if (work.rows <= 0) return;

  const int team = warp_id() / LATENT_TEAM_WARPS, member = warp_id() % LATENT_TEAM_WARPS;
  Shared *const of_team = reinterpret_cast<Shared *>(bytes) + team * LATENT_TEAM_WARPS;
  Shared &mine = of_team[member];
  const int first_key = work.first_key + team * TEAM_KEYS, first_column = member * COLUMNS;
  const int steps = ceil_div(work.end_key - first_key, Shape::KEYS);

  const auto last_strip = mine.strip(Shape::STAGES - 1);
  const auto look_up = [&](int step) {
    return KeyPlace(p, work, first_key + step * Shape::KEYS + lane_id() % TEAM_KEYS);
  };
  const auto fetch = [&](int step, int stage, KeyPlace place) {
    if (step < steps) {
      const Address row = key_row(p, p.keys, work.kv_head, place);
      if constexpr (FP8)
        copy_rows_async<TEAM_KEYS>(mine.codes(stage), 0, row + first_column, 0,
                                   (p.key_dim - first_column) / 2);
      else
        fetch_rows<T, false, TEAM_KEYS>(mine.strip(stage), 0, row, first_column, p.key_dim);
    }
    commit_copies();
  };

  KeyPlace places[STAGES + 1];
  UNROLL for (int step = 0; step <= STAGES; ++step) places[step] = look_up(step);
  // Q passes through the last stage on its way to registers.
  fetch_rows<T, false, TEAM_KEYS>(last_strip, 0, query_row(p, work, lane_id()), first_column,
                                  p.key_dim);
  commit_copies();
  UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch(step, step, places[step]);
  await_copies<STAGES - 1>();
  __syncwarp();
  Fragment queries[COLUMNS / 16];
  load_fragments(queries, last_strip);
  __syncwarp();
  fetch(STAGES - 1, STAGES - 1, places[STAGES - 1]);
  KeyPlace next_place = places[STAGES];

  OnlineSoftmax<ADJUSTED> softmax;
  float out[1][COLUMNS / 8][4] = {};
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    await_copies<STAGES - 1>();
    __syncwarp();
    if constexpr (FP8) widen_tile<T>(last_strip, mine.codes(stage)), __syncwarp();
    const auto keys = FP8 ? last_strip : mine.strip(stage);
    float scores[SCORE_TILES][4] = {};
    multiply_transposed<T>(scores, queries, keys);
    sum_over_team(scores, of_team, member, step % 2, 1 + team);
    if (softmax.step(p, work, 0, first_key + step * Shape::KEYS, scores))
      rescale(out[0], softmax.factor);
    Fragment probabilities[1][1];
    to_fragments<T>(probabilities[0], scores);
    multiply<T>(out, probabilities, keys);
    __syncwarp();
    // A load waits behind earlier asynchronous copies, so the block table is read first.
    const KeyPlace place = next_place;
    next_place = look_up(step + STAGES + 1);
    fetch(step + STAGES, stage, place);
  }

  ExpSum totals[2];
  softmax.totals(p, totals);
  if constexpr (TEAMS > 1) {
    if (team > 0) {
      UNROLL for (int t = 0; t < COLUMNS / 8; ++t) {
        mine.result.out[t][lane_id()] = as_vector(out[0][t]);
      }
      UNROLL for (int half = 0; half < 2; ++half) mine.result.totals[half][lane_id()] =
          totals[half];
    }
    __syncthreads();
    if (team > 0) return;
    UNROLL for (int other = 1; other < TEAMS; ++other) {
      absorb(out[0], totals, (&mine)[other * LATENT_TEAM_WARPS]);
    }
  }
  store_accumulator<T, true>(p, work, 0, first_column, out[0], totals);
}

#define LATENT(...) ATTENTION_KERNELS(latent, AttentionParams, 1, __VA_ARGS__)
LATENT_TILINGS(LATENT)
