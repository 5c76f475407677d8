// A team's queue of tokens in shared memory (sm_80, and TMA on Hopper).
//
// A stage is TOKENS tokens by some columns. What lies outside x arrives as zeros. Every warp of the
// team calls `next` for each stage, and `leave_previous` once it no longer reads the one before.
#pragma once
#include "linear/tile_sums.cuh"

template <int TOKENS>
constexpr int STAGE_COLUMNS = 2 * TOKENS * BLOCK_COLUMNS > TOKEN_STAGE_BYTES
                                  ? TOKEN_STAGE_BYTES / (2 * TOKENS)
                                  : BLOCK_COLUMNS;
template <int TOKENS> using TokenStage = Tile<TOKENS, STAGE_COLUMNS<TOKENS>>;

// The warps that share a ring, and their columns.
struct Team {
  int index, warps, warp, first_column, end_column;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "common/pipeline.cuh"

// There is no producer warp, whose registers the others need: the last warp to leave a stage asks
// for the next. TMA brings neighbouring rows, so a mapped tile's x must be sorted. Threads that
// gathered them would hold up their warpgroups' products for longer than sorting x takes.
template <int TOKENS, bool MAPPED = false> class TokenRing {
  using Stage = TokenStage<TOKENS>;
  static constexpr int COLUMNS = STAGE_COLUMNS<TOKENS>;
  struct Control {
    Barrier landed[MAX_STAGES];
    uint32_t leavers[MAX_STAGES];
  };
  const BatchParams &p;
  const Team team;
  const uint32_t slots;
  const int first_token;
  // The stage in use and its first column, and the stage before.
  int stage = -1, column, previous;
  uint32_t parity = 0;

  DEVICE Control &control() const {
    __shared__ Control of_team[MAX_TEAMS];
    return of_team[team.index];
  }

  DEVICE void fetch(int into, int from_column) const {
    Barrier &landed = control().landed[into];
    landed.arrive_expecting(Stage::BYTES);
    UNROLL for (int panel = 0; panel < Stage::PANELS; ++panel) {
      copy_box_async(slots + into * Stage::BYTES + panel * Stage::PANEL_BYTES, p.x_map,
                     {from_column + panel * PANEL_COLUMNS, first_token, 0, 0}, landed);
    }
  }

public:
  // The block must synchronise before `fill`.
  DEVICE TokenRing(const BatchParams &p, const TileShare &share, Team team, char *rings)
      : p(p), team(team),
        slots(shared_address(rings) + team.index * p.linear.token_stages * Stage::BYTES),
        first_token(share.first_token), column(team.first_column - COLUMNS) {
    if (team.warp > 0 || lane_id() > 0) return;
    prefetch_map(p.x_map);
#pragma unroll 1
    for (int i = 0; i < p.linear.token_stages; ++i)
      control().landed[i].init(1), control().leavers[i] = 0;
    publish_barriers();
  }

  // The warps share this out, as each request takes a while.
  DEVICE void fill() const {
#pragma unroll 1
    for (int i = team.warp; i < p.linear.token_stages; i += team.warps) {
      const int from = team.first_column + i * COLUMNS;
      if (from < team.end_column && is_elected()) fetch(i, from);
    }
  }

  DEVICE void next() {
    previous = stage, column += COLUMNS;
    if (++stage == p.linear.token_stages) stage = 0, parity ^= 1;
    control().landed[stage].wait(parity);
  }

  DEVICE Stage current() const { return {slots + stage * Stage::BYTES}; }

  DEVICE void leave_previous() const {
    const int from = column + (p.linear.token_stages - 1) * COLUMNS;
    if (previous < 0 || from >= team.end_column || !is_elected()) return;
    if (count_arrival(&control().leavers[previous], team.warps)) fetch(previous, from);
  }
};

#else

// If MAPPED, it gathers the tokens from where the map says.
template <int TOKENS, bool MAPPED = false> class TokenRing {
  using Stage = TokenStage<TOKENS>;
  static constexpr int STAGES = COPIED_TOKEN_STAGES;
  const LinearParams &p;
  const Team team;
  const uint32_t slots;
  const Address x;
  const int tokens;
  int stage = STAGES - 1, next_column;

  static DEVICE uint32_t &mapped_row(int token) {
    __shared__ uint32_t of_token[TOKENS];
    return of_token[token];
  }

  DEVICE void fetch(int into) {
    const Stage tile{slots + into * Stage::BYTES};
    const int chunk = lane_id() % 8;
    for (int token = 4 * team.warp + lane_id() / 8; token < TOKENS && next_column < team.end_column;
         token += 4 * team.warps) {
      const Address row = x + (MAPPED ? mapped_row(token) : uint32_t(token)) * p.x_stride;
      UNROLL for (int panel = 0; panel < Stage::PANELS; ++panel) {
        const int column = next_column + panel * PANEL_COLUMNS + chunk * CHUNK;
        copy_chunk_async(tile.at(token, chunk, 0, 8 * panel), row + 2 * column,
                         token < tokens && column < p.columns);
      }
    }
    commit_copies();
    next_column += STAGE_COLUMNS<TOKENS>;
  }

public:
  // The block must synchronise before `fill`.
  DEVICE TokenRing(const BatchParams &params, const TileShare &share, Team team, char *rings)
      : p(params.linear), team(team),
        slots(shared_address(rings) + team.index * STAGES * Stage::BYTES),
        x(p.x + (MAPPED ? 0 : share.first_token) * p.x_stride), tokens(share.tokens),
        next_column(team.first_column) {
    if constexpr (MAPPED) {
      for (int i = threadIdx.x; i < TOKENS; i += blockDim.x)
        mapped_row(i) = row_of_x(p.map.sources, share.first_token + min(i, tokens - 1));
    }
  }

  DEVICE void fill() {
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) fetch(i);
  }

  DEVICE void next() {
    await_copies<STAGES - 2>();
    named_sync(1 + team.index, team.warps * WARP);
    fetch(stage);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  DEVICE Stage current() const { return {slots + stage * Stage::BYTES}; }

  // Nothing is left to do: the barrier in `next` already keeps the stage from being refilled early.
  DEVICE void leave_previous() const {}
};
#endif
