// A split-K GEMM: a dense linear layer for a batch of tokens (sm_80).
//
// Contract: as few.cuh without a norm, launched in clusters of `splits` blocks. The kernels that
// end in `mapped` follow a `RowMap`, and need no clusters.
// Tiling: a cluster has a shape's TOKENS tokens and ROWS weight rows, and each warp 16 of the rows.
// The taller a tile, the less often x is read, but a matrix has few this tall. So a cluster's
// blocks share out the columns: see tile_sums.cuh. The weights' ring fills while the previous
// kernel still runs.
#include "common/mma.cuh"
#include "linear/tile_sums.cuh"

template <int ROWS_, int COLUMNS_, int TOKENS_, int STAGES_> struct Shape {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, TOKENS = TOKENS_, STAGES = STAGES_;
  static constexpr int THREADS = ROWS / TILE_ROWS * WARP;
};
using Narrow = Shape<DENSE_BATCH_ROWS, DENSE_BATCH_COLUMNS, DENSE_BATCH_TOKENS, DENSE_BATCH_STAGES>;
using Wide = Shape<WIDE_BATCH_ROWS, PANEL_COLUMNS, WIDEST_BATCH, WIDE_BATCH_STAGES>;

// A thread's share of copying ROWS rows of a matrix, a stage at a time: eight threads to a row.
template <int ROWS, int COLUMNS, int THREADS> struct RowCopier {
  static constexpr int AT_ONCE = THREADS / 8, PASSES = ROWS / AT_ONCE;
  Address rows[PASSES];

  template <class RowAddress> DEVICE explicit RowCopier(RowAddress address) {
    UNROLL for (int i = 0; i < PASSES; ++i) rows[i] = address(i * AT_ONCE + threadIdx.x / 8);
  }

  // Rows from `present` on, and columns from `columns` on, become zeros.
  DEVICE void copy(Tile<ROWS, COLUMNS> tile, int first_column, int present, int columns) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    UNROLL for (int i = 0; i < PASSES; ++i) {
      UNROLL for (int panel = 0; panel < tile.PANELS; ++panel) {
        const int column = first_column + panel * PANEL_COLUMNS + chunk * CHUNK;
        copy_chunk_async(tile.at(row, chunk, i * AT_ONCE, panel * 8), rows[i] + 2 * column,
                         column < columns && i * AT_ONCE + row < present);
      }
    }
  }
};

template <class T, class Shape, bool MAPPED> DEVICE void batch(const LinearParams &p) {
  constexpr int ROWS = Shape::ROWS, COLUMNS = Shape::COLUMNS, TOKENS = Shape::TOKENS;
  constexpr int STAGES = Shape::STAGES, THREADS = Shape::THREADS;
  using WeightTile = Tile<ROWS, COLUMNS>;
  using TokenTile = Tile<TOKENS, COLUMNS>;
  constexpr int STAGE_BYTES = WeightTile::BYTES + TokenTile::BYTES;
  extern __shared__ __align__(128) char shared[];

  TileShare share(p, ROWS, TOKENS);
  MappedTile mapped;
  if constexpr (MAPPED) {
    share.follow(mapped = MappedTile(p.map, p.weights_settled));
    if (share.tokens == 0) return await_previous_kernel();
  }
  // Both shapes share out the columns alike, and so give the same bits.
  const int present = share.tokens, runs = ceil_div(p.columns, DENSE_BATCH_COLUMNS);
  const auto bound = [&](int side) {
    return share.bound(p, runs, side) * (DENSE_BATCH_COLUMNS / COLUMNS);
  };
  const int first_step = bound(0), steps = bound(1) - first_step;

  const RowCopier<ROWS, COLUMNS, THREADS> weights([&](int local) {
    return weight_address(p, share.first_output, share.outputs, local) +
           mapped.offset(p, local >= share.outputs);
  });
  const RowCopier<TOKENS, COLUMNS, THREADS> tokens([&](int token) {
    const int row = share.first_token + min(token, present - 1);
    return p.x + (MAPPED ? row_of_x(p.map.sources, row) : row) * p.x_stride;
  });
  const auto weights_at = [&](int stage) { return shared_address(shared) + stage * STAGE_BYTES; };
  const auto token_tile = [&](int stage) {
    return TokenTile{weights_at(stage) + WeightTile::BYTES};
  };
  const auto fetch_weights = [&](int step, int stage) {
    if (step < steps)
      weights.copy({weights_at(stage)}, (first_step + step) * COLUMNS, ROWS, p.columns);
  };
  const auto fetch_tokens = [&](int step, int stage) {
    if (step < steps)
      tokens.copy(token_tile(stage), (first_step + step) * COLUMNS, present, p.columns);
    commit_copies();
  };

  if (!p.weights_settled) await_previous_kernel();
  UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch_weights(step, step);
  if (p.weights_settled) await_previous_kernel();
  UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch_tokens(step, step);

  const uint32_t own_rows = warp_id() * TILE_ROWS * PANEL_ROW_BYTES;
  float sums[1][TOKENS / 8][4] = {};
#pragma unroll 1
  for (int step = 0, stage = 0, freed = STAGES - 1; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch_weights(step + STAGES - 1, freed);
    fetch_tokens(step + STAGES - 1, freed);
    multiply_transposed<T, COLUMNS>(sums, WeightTile{weights_at(stage) + own_rows},
                                    token_tile(stage));
    freed = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  share.finish<T, MAPPED>(p, sums[0], shared);
}

#define BATCH_KERNEL(T, SHAPE, MAPPED, SUFFIX)                                                     \
  extern "C" __global__ void __launch_bounds__(SHAPE::THREADS)                                     \
      batch_##T##_Dense##SUFFIX(const __grid_constant__ LinearParams params) {                     \
    batch<T, SHAPE, MAPPED>(params);                                                               \
  }
#define BATCH_KERNELS(T)                                                                           \
  BATCH_KERNEL(T, Narrow, false, )                                                                 \
  BATCH_KERNEL(T, Narrow, true, _mapped)                                                           \
  BATCH_KERNEL(T, Wide, false, _wide) BATCH_KERNEL(T, Wide, true, _wide_mapped)
BATCH_KERNELS(f16)
BATCH_KERNELS(bf16)
