// A linear layer for one token, with its norm, bias, residual or SwiGLU (sm_80).
//
// Contract: out = W x + bias + residual, or silu(W x) * (U x), where x may be normalised first. In
// f16 or bf16, with x and the rows of a dense weight 16-byte aligned.
// Tiling: a block has an even share of the units, each two dense rows or one packed tile. Its two
// teams take turns at units, and a team's warps take turns at steps of 256 columns, each through a
// ring of its own in shared memory. The rings fill while the kernel ahead still runs. Unlike loads
// into registers, they don't depend on the L1 cache, which an attention kernel leaves at its
// smallest.
//
// A multiprocessor holds two blocks, and a launch has one block for each. So every block takes the
// place of one from the launch before last, and no multiprocessor gets a double share.
//
// One token needs one column of a tensor core's result. So the lanes of each column are given
// another piece of x, which lets one 16-byte read serve several products.
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "common/vec.cuh"
#include "linear/formats.cuh"

constexpr int WARPS = VECTOR_THREADS / WARP, TEAMS = 2, TEAM_WARPS = WARPS / TEAMS;

// Starts to copy the token into shared memory, padded with zeros, and after it the norm's weight.
template <class T>
DEVICE void fetch_token(const LinearParams &p, Pack<T, CHUNK> *staged, int chunks) {
  for (int i = threadIdx.x; i < chunks; i += VECTOR_THREADS) {
    const bool inside = i * CHUNK < p.columns;
    copy_chunk_async(shared_address(staged + i), p.x + 16 * i, inside);
    if (p.norm.data)
      copy_chunk_async(shared_address(staged + chunks + i), p.norm.data + 16 * i, inside);
  }
  commit_copies();
}

// Waits for those copies, and applies the norm if there is one.
template <class T>
DEVICE void normalize_token(const LinearParams &p, Pack<T, CHUNK> *staged, int chunks) {
  await_copies<0>();
  if (p.norm.data) {
    __shared__ float squares_of_warp[WARPS];
    float squares = 0.f;
    for (int i = threadIdx.x; i < chunks; i += VECTOR_THREADS) {
      const auto x = staged[i];
      UNROLL for (int j = 0; j < CHUNK; ++j) squares += x[j] * x[j];
    }
    squares = lanes_sum(squares);
    if (lane_id() == 0) squares_of_warp[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = 0.f;
    UNROLL for (float part : squares_of_warp) squares += part;
    const float scale = rsqrtf(__fdividef(squares, p.columns) + p.norm.eps);
    for (int i = threadIdx.x; i < chunks; i += VECTOR_THREADS) {
      const auto x = staged[i], weight = staged[chunks + i];
      staged[i] = x.of([&](int j) { return x[j] * scale * (weight[j] + p.norm.offset); });
    }
  }
  __syncthreads();
}

// Gated, the rows of a dense unit are the gate's and up's; the weights are lane-contiguous, and the
// wanted sums lie on the result's diagonal.
template <class T> struct DenseUnit {
  static constexpr int ROWS = 2, STEP_BYTES = 2 * 2 * VECTOR_STEP;
  float sums[4] = {};

  // Where a lane copies its share of a unit from.
  struct Source {
    Address rows[2];

    DEVICE Source(const LinearParams &p, int unit) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int which = p.weights[1] ? half : 0;
        const uint32_t row = p.weights[1] ? unit : min(2 * unit + half, p.rows - 1);
        rows[half] = p.weights[which] + row * p.weight_strides[which] + 16 * lane_id();
      }
    }
    DEVICE void fetch(const LinearParams &p, int step, uint32_t to) const {
      const bool inside = step * VECTOR_STEP + lane_id() * CHUNK < p.columns;
      UNROLL for (int half = 0; half < 2; ++half) {
        copy_chunk_async(to + 16 * WARP * half, rows[half] + uint32_t(step * 2 * VECTOR_STEP),
                         inside);
      }
    }
  };

  DEVICE void multiply(const char *stage, const uint4 *x) {
    const uint4 *rows = reinterpret_cast<const uint4 *>(stage) + lane_id();
    const uint4 first = rows[0], second = rows[WARP], b = x[lane_id()];
    mma<T>(sums, {first.x, second.x, first.y, second.y}, b.x, b.y);
    mma<T>(sums, {first.z, second.z, first.w, second.w}, b.z, b.w);
  }

  DEVICE void finish(float *rows) const {
    const int group = lane_id() / 4;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float mine = group % 2 ? sums[2 * half + 1] : sums[2 * half];
      const float total = lanes_sum(lane_id() % 4 == group / 2 ? mine : 0.f);
      if (lane_id() == 0) rows[half] = total;
    }
  }
};

// Gated, packed units alternate between the gate's tiles and up's. Piece j of every four has an
// accumulator of its own, and its sums lie in that one's column j.
template <class T, class Record> struct PackedUnit {
  static constexpr int ROWS = TILE_ROWS, RECORDS = VECTOR_STEP / Record::COLUMNS;
  static constexpr int STEP_BYTES = RECORDS * Record::BYTES, PIECES = Record::COLUMNS / 32;
  float sums[4][4] = {};

  struct Source {
    Address tile;

    DEVICE Source(const LinearParams &p, int unit) {
      const bool gated = p.weights[1];
      const Address weight = gated && unit % 2 ? p.weights[1] : p.weights[0];
      tile = weight + uint64_t(uint32_t(unit >> gated)) * uint32_t(p.weight_strides[0]) +
             16 * lane_id();
    }
    DEVICE void fetch(const LinearParams &p, int step, uint32_t to) const {
      const uint32_t offset = step * STEP_BYTES;
      const int left = int(p.weight_strides[0]) - 16 * lane_id() - offset;
      UNROLL for (int at = 0; at < STEP_BYTES; at += 16 * WARP) {
        if (at + 16 * lane_id() < STEP_BYTES)
          copy_chunk_async(to + at, tile + offset + at, at < left);
      }
    }
  };

  DEVICE void multiply(const char *stage, const uint4 *x) {
    Record records[RECORDS];
    UNROLL for (int r = 0; r < RECORDS; ++r) records[r].read(stage + r * Record::BYTES, lane_id());
    UNROLL for (int first = 0; first < VECTOR_STEP / 32; first += 4) {
      const uint4 b = x[4 * first + lane_id() % 16];
      UNROLL for (int n = 0; n < 8; ++n) {
        const int piece = first + n % 4, second = n / 4;
        Fragment a;
        fragment_of(a, records[piece / PIECES], 2 * (piece % PIECES) + second);
        mma<T>(sums[n % 4], a, second ? b.z : b.x, second ? b.w : b.y);
      }
    }
  }

  DEVICE void finish(float *rows) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float low = sums[0][2 * half] + sums[1][2 * half + 1];
      const float high = __shfl_xor_sync(ALL_LANES, sums[2][2 * half] + sums[3][2 * half + 1], 1);
      if (lane_id() % 4 == 0) rows[lane_id() / 4 + 8 * half] = low + high;
    }
  }
};

template <class T, class Unit, int STAGES> DEVICE void vector(const LinearParams &p) {
  constexpr int RING_BYTES = STAGES * Unit::STEP_BYTES;
  static_assert(RING_BYTES <= VECTOR_RING_BYTES);
  __shared__ float sums_of_warp[TEAM_WARPS][VECTOR_ROWS];
  extern __shared__ __align__(16) char shared[];
  const int team = warp_id() / TEAM_WARPS, member = warp_id() % TEAM_WARPS;
  const int steps = ceil_div(p.columns, VECTOR_STEP), chunks = steps * VECTOR_STEP / CHUNK;
  const char *const ring = shared + warp_id() * RING_BYTES;
  auto *const staged = reinterpret_cast<Pack<T, CHUNK> *>(shared + WARPS * VECTOR_RING_BYTES);

  // Gated, runs of the gate's rows and of up's alternate.
  constexpr int RUN = Unit::ROWS == 2 ? 1 : Unit::ROWS;
  const bool gated = p.weights[1];
  const int grain = gated ? RUN : Unit::ROWS, grains = ceil_div(p.rows, grain);
  const int each = grains / gridDim.x, extra = grains % gridDim.x;
  const int first_output = (blockIdx.x * each + min(int(blockIdx.x), extra)) * grain;
  const int whole_outputs = (each + (blockIdx.x < extra)) * grain;
  const int outputs = min(whole_outputs, p.rows - first_output);
  const int first_unit = (first_output << gated) / Unit::ROWS,
            units = (whole_outputs << gated) / Unit::ROWS;

  int next_unit = member < steps ? team : units, next_step = member;
  typename Unit::Source source(p, first_unit + next_unit);
  const uint32_t lane_ring = shared_address(ring) + 16 * lane_id();
  const auto fetch = [&](int stage) {
    if (next_unit < units) {
      source.fetch(p, next_step, lane_ring + stage * Unit::STEP_BYTES);
      next_step += TEAM_WARPS;
      if (next_step >= steps) {
        next_step = member, next_unit += TEAMS;
        source = typename Unit::Source(p, first_unit + next_unit);
      }
    }
    commit_copies();
  };
  if (blockIdx.x == 0 && p.norm.data && threadIdx.x * LINE_BYTES < 2 * p.columns)
    prefetch_line(p.norm.data + threadIdx.x * LINE_BYTES);
  if (p.weights_settled)
    release_next_kernel();
  else
    await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage);
  if (p.weights_settled) await_previous_kernel();

  fetch_token(p, staged, chunks);
  const float addend =
      int(threadIdx.x) < outputs ? bias_and_residual<T>(p, 0, first_output + threadIdx.x) : 0.f;
  normalize_token(p, staged, chunks);

#pragma unroll 1
  for (int u = team, stage = 0; u < units; u += TEAMS) {
    Unit unit;
#pragma unroll 1
    for (int step = member; step < steps;
         step += TEAM_WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      await_copies<STAGES - 1>();
      __syncwarp();
      const auto *x = reinterpret_cast<const uint4 *>(staged) + step * (VECTOR_STEP / CHUNK);
      unit.multiply(ring + stage * Unit::STEP_BYTES, x);
      __syncwarp();
      fetch(stage);
    }
    unit.finish(&sums_of_warp[member][u * Unit::ROWS]);
  }
  __syncthreads();
  if (int(threadIdx.x) >= outputs) return;

  const auto total = [&](int row) {
    float sum = 0.f;
    UNROLL for (const auto &of_warp : sums_of_warp) sum += of_warp[row];
    return sum;
  };
  const int gate = threadIdx.x + threadIdx.x / RUN * RUN;
  const float y = gated ? silu(total(gate)) * total(gate + RUN) : total(threadIdx.x) + addend;
  global<T>(p.out, first_output + threadIdx.x) = from_f32<T>(y);
}

#define VECTOR_KERNEL(T, FORMAT, ...)                                                              \
  extern "C" __global__ void __launch_bounds__(VECTOR_THREADS, 2)                                  \
      vector_##T##_##FORMAT(const __grid_constant__ LinearParams params) {                         \
    vector<T, __VA_ARGS__, VECTOR_RING_BYTES / __VA_ARGS__::STEP_BYTES>(params);                   \
  }
#define VECTOR(T)                                                                                  \
  VECTOR_KERNEL(T, Dense, DenseUnit<T>)                                                            \
  VECTOR_KERNEL(T, Binary, PackedUnit<T, Binary<T>>)                                               \
  VECTOR_KERNEL(T, Ternary, PackedUnit<T, Ternary<T>>)
VECTOR(f16)
VECTOR(bf16)
