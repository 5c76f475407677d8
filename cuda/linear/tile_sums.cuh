// From a block's accumulators to the result, for kernels whose blocks may share out the columns.
//
// A block has `rows` weight rows; gated, half are the gate's and half are up's. It has one or more
// teams, with a warp for every 16 rows, and each team has its own share of the columns. The
// `splits` blocks with the same rows are neighbours, and where there are clusters they form one.
// Each adds up some of the tokens, in the order of the columns, so results repeat bit for bit.
#pragma once
#include "common/mma.cuh"
#include "common/sync.cuh"
#include "common/transpose.cuh"
#include "common/vec.cuh"
#include "linear/pack_epilogue.cuh"
#include "linear/row_map.cuh"

struct TileShare {
  int rows, block_tokens, teams, outputs, split, first_output, first_token, tokens;
  uint32_t expert = 0;

  // Blocks with the same weights and other tokens run together, so the weights are read once for
  // each band of tokens, and a band stays in the L2 cache.
  DEVICE TileShare(const LinearParams &p, int rows, int block_tokens, int teams = 1)
      : rows(rows), block_tokens(block_tokens), teams(teams), outputs(rows >> is_gated(p)) {
    uint32_t tile = blockIdx.x / p.splits, token_tiles = ceil_div(p.tokens, block_tokens);
    split = blockIdx.x - tile * p.splits, first_token = 0;
    if (block_tokens == WIDEST_BATCH && token_tiles > BAND_TILES && !p.map.tiles) {
      const uint32_t band_blocks = gridDim.x / p.splits / token_tiles * BAND_TILES;
      const uint32_t band = tile / band_blocks;
      tile -= band * band_blocks, first_token = band * BAND_TILES * block_tokens;
      token_tiles = min(token_tiles - band * BAND_TILES, BAND_TILES);
    }
    const uint32_t row_tile = token_tiles == 1 ? tile : tile / token_tiles;
    first_output = row_tile * outputs;
    first_token += (tile - row_tile * token_tiles) * block_tokens;
    tokens = min(block_tokens, p.tokens - first_token);
  }

  DEVICE void follow(const MappedTile &tile) {
    split = 0, first_output = tile.row_block * outputs;
    first_token = tile.first_token, tokens = tile.tokens, expert = tile.expert;
  }

  // The blocks after the first `tall_blocks` have a warpgroup's rows fewer.
  DEVICE void shorten(const LinearParams &p) {
    const int shorter_above = first_output / outputs - p.tall_blocks;
    if (shorter_above < 0) return;
    const int fewer = WARPGROUP_ROWS >> is_gated(p);
    first_output -= shorter_above * fewer, outputs -= fewer, rows -= WARPGROUP_ROWS;
  }

  // A matrix's last block has no more warpgroups than its rows need.
  DEVICE void trim(const LinearParams &p) {
    const int each = WARPGROUP_ROWS >> is_gated(p);
    outputs = min(outputs, (p.rows - first_output + each - 1) & -each);
    rows = outputs << is_gated(p);
  }

  // Where a team's share of `steps` begins, and that of the team before ends.
  DEVICE int bound(const LinearParams &p, uint32_t steps, int team) const {
    return steps * (split * teams + team) / (p.splits * teams);
  }

  // Calls `multiply` with a part of the accumulator that holds the tokens. An expert's last tile
  // often has few, and would take as long as a whole one.
  template <bool MAPPED, int TILES, class Multiply>
  DEVICE void with_tiles(float (&sums)[TILES][4], Multiply multiply) const {
    if constexpr (MAPPED && 8 * TILES == WIDEST_BATCH) {
      // A vote tells the compiler that the warp stays whole, so the loop's counters stay in uniform
      // registers.
      if (__all_sync(ALL_LANES, tokens <= 32))
        return multiply(reinterpret_cast<float(&)[4][4]>(sums));
      if (__all_sync(ALL_LANES, tokens <= 64))
        return multiply(reinterpret_cast<float(&)[8][4]>(sums));
    }
    multiply(sums);
  }

  // Floats from one token's sums to the next's, and from one team's to the next's.
  DEVICE int pitch() const { return rows + SUMS_PADDING; }
  DEVICE int team_pitch() const { return block_tokens * pitch(); }

  // If SHORT, it may leave out the sums that belong to no token.
  template <bool SHORT = false, int TILES>
  DEVICE void store(const float (&sums)[TILES][4], float *to, int team) const {
    const int row = threadIdx.x / WARP * TILE_ROWS - team * rows + lane_id() / 4;
    to += team * team_pitch() + lane_id() % 4 * 2 * pitch() + row;
    UNROLL for (int i = 0; i < 4 * TILES; ++i) {
      if (SHORT && i > 0 && i % 16 == 0 && 2 * i >= tokens) break;
      to[(i / 4 * 8 + i % 2) * pitch() + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
  }

  // Adds the other teams' sums to the first's.
  DEVICE void join_teams(float *sums) const {
    for (int i = threadIdx.x; i < tokens * pitch(); i += blockDim.x) {
      float total = sums[i];
      UNROLL for (int team = 1; team < MAX_TEAMS; ++team) {
        if (team < teams) total += sums[team * team_pitch() + i];
      }
      sums[i] = total;
    }
  }

  // `sums_of(split)` is where a block has stored its sums, once the whole block has called
  // `await_sums`. A thread takes N rows.
  template <class T, int N, bool MAPPED = false, class AwaitSums, class SumsOf>
  DEVICE void write(const LinearParams &p, AwaitSums await_sums, SumsOf sums_of) const {
    using Sums = Pack<f32, N>;
    const uint32_t packs = outputs / N, step = p.splits * 2 * N * teams << is_gated(p);
    const int first = threadIdx.x / packs, local = (threadIdx.x - first * packs) * N;
    int i = first_output + local < p.rows ? first * p.splits + split : tokens;
    PackEpilogue<T, N, MAPPED> epilogue(p, first_output + local);
    if (i < tokens) epilogue.load_biases(expert), epilogue.load_residual(first_token + i);
    await_sums();
#pragma unroll 1
    for (; i < tokens; i += step) {
      const auto current = epilogue;
      if (i + step < tokens) epilogue.load_residual(first_token + i + step);
      const auto total = [&](int at) {
        const auto part = [&](int from) {
          return *reinterpret_cast<const Sums *>(sums_of(from) + i * pitch() + at);
        };
        Sums sum = part(0);
#pragma unroll 1
        for (int from = 1; !MAPPED && from < p.splits; from += 3) {
          Sums parts[3] = {};
          UNROLL for (int n = 0; n < 3; ++n) {
            if (from + n < p.splits) parts[n] = part(from + n);
          }
          sum = Sums::of([&](int j) { return sum[j] + parts[0][j] + parts[1][j] + parts[2][j]; });
        }
        return sum;
      };
      const Sums products = total(local);
      const Sums up = is_gated(p) ? total(local + outputs) : Sums::of([](int) { return 1.f; });
      current.write(first_token + i, products, up);
    }
  }

  // Sums that are results as they stand need no barrier: each warp writes its own, 16 tokens at a
  // time.
  template <class T, int TILES>
  DEVICE void write_from_registers(const LinearParams &p, const float (&sums)[TILES][4]) const {
    const int row = first_output + threadIdx.x / WARP * TILE_ROWS;
    const int own_token = lane_id() / 4 + lane_id() / 2 % 2 * 8;
    if (row >= p.rows) return;
    const Address to = Output<T>::address(p, first_token + own_token, row + lane_id() % 2 * 8);
    UNROLL for (int t = 0; t < TILES; t += 2) {
      if (8 * t >= tokens) break;
      uint32_t words[4] = {};
      UNROLL for (int i = 0; i < (TILES > 1 ? 4 : 2); ++i) {
        const float *const pair = sums[t + i / 2] + i % 2 * 2;
        words[i] = transposed_matrix(pack_pair<T>(pair[0], pair[1]));
      }
      transpose_among_four<1>(words);
      if (8 * t + own_token < tokens)
        global<uint4>(to + 8 * t * p.out_stride) = {words[0], words[1], words[2], words[3]};
    }
  }

  // Where a block of this tile leaves its sums for join.cu.
  DEVICE float *partial_sums(const LinearParams &p, int of_split) const {
    const uint64_t block = blockIdx.x - split + of_split;
    return &global<float>(p.partial_sums, block * team_pitch());
  }

  // The whole block calls this once it has no more use for `shared`. Without clusters, a block that
  // shares its rows has one team.
  template <class T, bool MAPPED, int TILES>
  DEVICE void finish(const LinearParams &p, const float (&sums)[TILES][4], char *shared,
                     int team = 0) const {
    if constexpr (MAPPED) {
      if (!is_gated(p) && p.rows % TILE_ROWS == 0) return write_from_registers<T>(p, sums);
    }
#if __CUDA_ARCH__ < 900
    if (p.splits > 1) return store(sums, partial_sums(p, split), team);
#endif
    float *const own = reinterpret_cast<float *>(shared);
    const auto share_sums = [&] {
      __syncthreads();
      store<MAPPED>(sums, own, team);
      if (teams > 1) __syncthreads(), join_teams(own);
      p.splits > 1 ? cluster_sync() : __syncthreads();
    };
    const auto sums_of = [&](int from) { return p.splits > 1 ? in_block(own, from) : own; };
    // Eight rows to a thread halve a wide tile's turns. But each of a warp's loads then skips every
    // other 16 bytes, so sums that come from other blocks of a cluster are read four at a time.
    if (8 * TILES == WIDEST_BATCH && (MAPPED || __CUDA_ARCH__ < 900 || p.splits == 1))
      write<T, 8, MAPPED>(p, share_sums, sums_of);
    else
      write<T, 4, MAPPED>(p, share_sums, sums_of);
    // A block's shared memory goes with it, so none leaves while another may still read.
    if (p.splits > 1) cluster_sync();
  }
};
