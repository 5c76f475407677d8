// A linear layer for a batch of tokens, with its bias, residual or SwiGLU (sm_90).
//
// Contract: as product.cu, for at most TOKENS tokens, launched in clusters of `splits` blocks.
// Tiling: a cluster has ROWS weight rows, and each warp some of them; gated, half are the gate's
// and half are up's. The taller a tile, the less often x is read, but a matrix has few this tall.
// So a cluster's blocks share out the columns, and add up through each other's shared memory. The
// weights' ring fills while the kernel ahead still runs.
#include "common/mma.cuh"
#include "common/sync.cuh"
#include "common/vec.cuh"
#include "linear/epilogue.cuh"
#include "linear/formats.cuh"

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

// A block's weights: how a stage of them is copied, and how a warp multiplies its share.
template <class T, class Record, int ROWS, int COLUMNS> struct PackedWeights {
  static constexpr int RECORDS = COLUMNS / Record::COLUMNS, TILE_BYTES = RECORDS * Record::BYTES;
  static constexpr int BYTES = ROWS / TILE_ROWS * TILE_BYTES;
  Address tile;

  template <class RowAddress>
  DEVICE explicit PackedWeights(RowAddress address) : tile(address(threadIdx.x)) {}

  DEVICE void copy(const LinearParams &p, char *stage, int step) const {
    const uint32_t to = shared_address(stage) + threadIdx.x / TILE_ROWS * TILE_BYTES;
    UNROLL for (int first = 0; first < TILE_BYTES; first += 16 * TILE_ROWS) {
      const uint32_t at = first + threadIdx.x % TILE_ROWS * 16, offset = step * TILE_BYTES + at;
      if (at < TILE_BYTES)
        copy_chunk_async(to + at, tile + offset, offset < uint32_t(p.weight_strides[0]));
    }
  }

  // Neighbouring columns take tokens four apart, whose pieces lie in different banks.
  static DEVICE int token_in(int column) { return column % 2 * 4 + column / 2; }

  template <int SLABS, int TILES, class TokenTile>
  static DEVICE void multiply(float (&sums)[SLABS][TILES][4], const char *stage, int warp,
                              TokenTile x) {
    constexpr int PIECES = Record::COLUMNS / 32;
    const int lane = lane_id();
    Record records[RECORDS][SLABS];
    UNROLL for (int i = 0; i < SLABS * RECORDS; ++i) {
      records[i % RECORDS][i / RECORDS].read(stage + (warp * SLABS * RECORDS + i) * Record::BYTES,
                                             lane);
    }
    UNROLL for (int piece = 0; piece < COLUMNS / 32; ++piece) {
      uint4 b[TILES];
      UNROLL for (int t = 0; t < TILES; ++t) {
        b[t] = load_chunk(x.at(token_in(lane / 4), lane % 4, 8 * t, 4 * piece));
      }
      UNROLL for (int i = 0; i < 2 * SLABS; ++i) {
        const int slab = i % SLABS, second = i / SLABS;
        Fragment a;
        fragment_of(a, records[piece / PIECES][slab], 2 * (piece % PIECES) + second);
        UNROLL for (int t = 0; t < TILES; ++t) {
          mma<T>(sums[slab][t], a, second ? b[t].z : b[t].x, second ? b[t].w : b[t].y);
        }
      }
    }
  }
};

template <class T, int ROWS, int COLUMNS, int THREADS> struct DenseWeights {
  using WeightTile = Tile<ROWS, COLUMNS>;
  static constexpr int BYTES = WeightTile::BYTES;
  RowCopier<ROWS, COLUMNS, THREADS> rows;

  template <class RowAddress> DEVICE explicit DenseWeights(RowAddress address) : rows(address) {}

  DEVICE void copy(const LinearParams &p, char *stage, int step) const {
    rows.copy({shared_address(stage)}, step * COLUMNS, ROWS, p.columns);
  }

  static DEVICE int token_in(int column) { return column; }

  template <int SLABS, int TILES, class TokenTile>
  static DEVICE void multiply(float (&sums)[SLABS][TILES][4], const char *stage, int warp,
                              TokenTile x) {
    const WeightTile own_rows{shared_address(stage) + warp * SLABS * TILE_ROWS * PANEL_ROW_BYTES};
    multiply_transposed<T, COLUMNS>(sums, own_rows, x);
  }
};

template <class T, class Record, int THREADS, int ROWS, int COLUMNS, int TOKENS, int STAGES,
          int SHARED_BYTES>
DEVICE void batch(const LinearParams &p) {
  using Weights = std::conditional_t<Record::PACKED, PackedWeights<T, Record, ROWS, COLUMNS>,
                                     DenseWeights<T, ROWS, COLUMNS, THREADS>>;
  using TokenTile = Tile<TOKENS, COLUMNS>;
  // The padding spreads a warp's writes over the banks.
  using Sums = float[TOKENS][ROWS + 4];
  static_assert(!Record::PACKED || THREADS == ROWS);
  constexpr int WARP_ROWS = ROWS * WARP / THREADS, SLABS = WARP_ROWS / TILE_ROWS;
  constexpr int STAGE_BYTES = Weights::BYTES + TokenTile::BYTES;
  static_assert(sizeof(Sums) <= SHARED_BYTES && STAGES * STAGE_BYTES == SHARED_BYTES);
  extern __shared__ __align__(128) char shared[];

  const bool gated = p.weights[1];
  const int splits = p.splits, split = blockIdx.x % splits, outputs = ROWS >> gated;
  const int first_output = blockIdx.x / splits * outputs;
  const int all_steps = ceil_div(p.columns, COLUMNS), first_step = all_steps * split / splits;
  const int steps = all_steps * (split + 1) / splits - first_step;

  const Weights weights(
      [&](int local) { return weight_address<Record>(p, first_output, outputs, local); });
  const RowCopier<TOKENS, COLUMNS, THREADS> tokens(
      [&](int token) { return p.x + min(token, p.tokens - 1) * p.x_stride; });
  const auto token_tile = [&](int stage) {
    return TokenTile{shared_address(shared) + stage * STAGE_BYTES + Weights::BYTES};
  };
  const auto fetch_weights = [&](int step, int stage) {
    if (step < steps) weights.copy(p, shared + stage * STAGE_BYTES, first_step + step);
  };
  const auto fetch_tokens = [&](int step, int stage) {
    if (step < steps)
      tokens.copy(token_tile(stage), (first_step + step) * COLUMNS, p.tokens, p.columns);
    commit_copies();
  };

  if (!p.weights_settled) await_previous_kernel();
  UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch_weights(step, step);
  if (p.weights_settled) await_previous_kernel();
  UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch_tokens(step, step);

  // Element i of a lane's accumulator, which has a row for each weight row and a column a token.
  constexpr int TILES = TOKENS / 8, ELEMENTS = SLABS * TILES * 4;
  const int lane = lane_id(), warp = warp_id();
  const auto row_of = [&](int i) {
    return warp * WARP_ROWS + i / (4 * TILES) * 16 + i / 2 % 2 * 8 + lane / 4;
  };
  const auto token_of = [&](int i) {
    return i / 4 % TILES * 8 + Weights::token_in(lane % 4 * 2 + i % 2);
  };
  float sums[SLABS][TILES][4] = {};
  const auto element = [&](int i) -> float & {
    return sums[i / (4 * TILES)][i / 4 % TILES][i % 4];
  };
  // The first block starts from the addends, which arrive while it waits for x.
  const auto start_from = [&](const Rows &addend) {
    if (split > 0 || !addend.data) return;
    UNROLL for (int i = 0; i < ELEMENTS; ++i) {
      const int row = min(first_output + row_of(i), p.rows - 1);
      element(i) += read_addend<T>(addend, min(token_of(i), p.tokens - 1), row);
    }
  };
  start_from(p.bias);
  start_from(p.residual);

#pragma unroll 1
  for (int step = 0, stage = 0, freed = STAGES - 1; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch_weights(step + STAGES - 1, freed);
    fetch_tokens(step + STAGES - 1, freed);
    Weights::multiply(sums, shared + stage * STAGE_BYTES, warp, token_tile(stage));
    freed = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  __syncthreads();
  Sums &partial = *reinterpret_cast<Sums *>(shared);
  UNROLL for (int i = 0; i < ELEMENTS; ++i) partial[token_of(i)][row_of(i)] = element(i);
  if (splits > 1)
    cluster_sync();
  else
    __syncthreads();

  using Quad = Pack<f32, 4>;
  const auto total = [&](int token, int local) {
    Quad parts[MAX_CLUSTER] = {}, *const quad = reinterpret_cast<Quad *>(&partial[token][local]);
    if (splits == 1) return *quad;
    UNROLL for (int rank = 0; rank < MAX_CLUSTER; ++rank) {
      if (rank < splits) parts[rank] = *in_block(quad, rank);
    }
    return Quad::of([&](int j) {
      float sum = 0.f;
      UNROLL for (const Quad &part : parts) sum += part[j];
      return sum;
    });
  };
  const int quads = outputs / 4;
  for (int i = split * THREADS + threadIdx.x; i < p.tokens * quads; i += splits * THREADS) {
    const int token = i >> (__ffs(quads) - 1), local = (i & (quads - 1)) * 4;
    const Quad first = total(token, local), up = gated ? total(token, local + outputs) : first;
    UNROLL for (int j = 0; j < 4; ++j) {
      const int row = first_output + local + j;
      if (row < p.rows) write_output<T>(p, token, row, gated ? silu(first[j]) * up[j] : first[j]);
    }
  }
  // A block's shared memory goes with it, so none leaves while another may still read.
  if (splits > 1) cluster_sync();
}

#define BATCH_KERNEL(T, INDEX, FORMAT, THREADS, ...)                                               \
  extern "C" __global__ void __launch_bounds__(THREADS)                                            \
      batch_##T##_##INDEX(const __grid_constant__ LinearParams params) {                           \
    batch<T, FORMAT<T>, THREADS, __VA_ARGS__>(params);                                             \
  }
#define BATCH(...) BATCH_KERNEL(f16, __VA_ARGS__) BATCH_KERNEL(bf16, __VA_ARGS__)
BATCH_TILINGS(BATCH)
