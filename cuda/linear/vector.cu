// A linear layer for one token, with its norm, bias, residual or SwiGLU (sm_80).
//
// Contract: out = W x + bias + residual, or silu(W x) * (U x), where x may be normalised first. In
// f16 or bf16, with x and the rows of a dense weight 16-byte aligned.
// Tiling: a block has a run of units, each two dense rows or one packed tile. Its warps take turns
// at steps of 256 columns, each through a ring of its own in shared memory, and add up at the end.
// The rings fill while the kernel ahead still runs. Unlike loads into registers, they don't depend
// on the size of the L1 cache, which an attention kernel leaves at its smallest.
//
// One token needs one column of a tensor core's result. So the lanes of each column are given
// another piece of x, which lets one 16-byte read serve several products.
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "common/vec.cuh"
#include "linear/formats.cuh"

constexpr int WARPS = LINEAR_THREADS / WARP;

// Copies the token into shared memory, padded with zeros, and normalised if there is a norm.
template <class T>
DEVICE void stage_token(const LinearParams &p, Pack<T, CHUNK> *staged, int chunks) {
  for (int i = threadIdx.x; i < chunks; i += LINEAR_THREADS) {
    const bool inside = i * CHUNK < p.columns;
    copy_chunk_async(shared_address(staged + i), p.x + 16 * i, inside);
    if (p.norm.data)
      copy_chunk_async(shared_address(staged + chunks + i), p.norm.data + 16 * i, inside);
  }
  commit_copies();
  await_copies<0>();
  if (p.norm.data) {
    __shared__ float squares_of_warp[WARPS];
    float squares = 0.f;
    for (int i = threadIdx.x; i < chunks; i += LINEAR_THREADS) {
      const auto x = staged[i];
      UNROLL for (int j = 0; j < CHUNK; ++j) squares += x[j] * x[j];
    }
    squares = lanes_sum(squares);
    if (lane_id() == 0) squares_of_warp[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = 0.f;
    UNROLL for (float part : squares_of_warp) squares += part;
    const float scale = rsqrtf(__fdividef(squares, p.columns) + p.norm.eps);
    for (int i = threadIdx.x; i < chunks; i += LINEAR_THREADS) {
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

  static DEVICE void fetch(const LinearParams &p, int unit, int step, uint32_t to) {
    const int column = step * VECTOR_STEP + lane_id() * CHUNK;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int which = p.weights[1] ? half : 0;
      const uint32_t row = p.weights[1] ? unit : min(2 * unit + half, p.rows - 1);
      const Address from = p.weights[which] + row * p.weight_strides[which] + 2 * column;
      copy_chunk_async(to + 16 * (half * WARP + lane_id()), from, column < p.columns);
    }
  }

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

  static DEVICE void fetch(const LinearParams &p, int unit, int step, uint32_t to) {
    const int which = p.weights[1] ? unit % 2 : 0;
    const uint32_t tile = p.weights[1] ? unit / 2 : unit;
    const Address from = p.weights[which] + tile * p.weight_strides[which] + step * STEP_BYTES;
    const int left = int(p.weight_strides[0]) - step * STEP_BYTES;
    UNROLL for (int first = 0; first < STEP_BYTES; first += 16 * WARP) {
      const int at = first + 16 * lane_id();
      if (at < STEP_BYTES) copy_chunk_async(to + at, from + at, at < left);
    }
  }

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
  __shared__ float sums_of_warp[WARPS][VECTOR_ROWS];
  extern __shared__ __align__(16) char shared[];
  const int warp = warp_id(), steps = ceil_div(p.columns, VECTOR_STEP);
  const char *const ring = shared + warp * RING_BYTES;
  uint4 *const staged = reinterpret_cast<uint4 *>(shared + WARPS * VECTOR_RING_BYTES);

  const bool gated = p.weights[1];
  const int first_output = blockIdx.x * p.block_outputs;
  const int outputs = min(p.block_outputs, p.rows - first_output);
  const int first_unit = (first_output << gated) / Unit::ROWS;
  // Gated, runs of the gate's rows and of up's alternate.
  constexpr int RUN = Unit::ROWS == 2 ? 1 : Unit::ROWS;
  const int units = ceil_div(ceil_div(outputs, RUN) * RUN << gated, Unit::ROWS);

  int next_unit = warp < steps ? 0 : units, next_step = warp;
  const auto fetch = [&](int stage) {
    if (next_unit < units)
      Unit::fetch(p, first_unit + next_unit, next_step,
                  shared_address(ring) + stage * Unit::STEP_BYTES);
    commit_copies();
    next_step += WARPS;
    if (next_step >= steps) next_step = warp, ++next_unit;
  };
  if (blockIdx.x == 0 && threadIdx.x == 0 && p.norm.data)
    prefetch_to_l2(p.norm.data, 2 * p.columns);
  if (!p.weights_settled) await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage);
  if (p.weights_settled) await_previous_kernel();

  const float addend =
      threadIdx.x < outputs ? bias_and_residual<T>(p, 0, first_output + threadIdx.x) : 0.f;
  stage_token(p, reinterpret_cast<Pack<T, CHUNK> *>(staged), steps * VECTOR_STEP / CHUNK);

#pragma unroll 1
  for (int u = 0, stage = 0; u < units; ++u) {
    Unit unit;
#pragma unroll 1
    for (int step = warp; step < steps;
         step += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      await_copies<STAGES - 1>();
      __syncwarp();
      unit.multiply(ring + stage * Unit::STEP_BYTES, staged + step * VECTOR_STEP / CHUNK);
      __syncwarp();
      fetch(stage);
    }
    unit.finish(&sums_of_warp[warp][u * Unit::ROWS]);
  }
  __syncthreads();
  if (threadIdx.x >= outputs) return;

  const auto total = [&](int row) {
    float sum = 0.f;
    UNROLL for (int w = 0; w < WARPS; ++w) sum += sums_of_warp[w][row];
    return sum;
  };
  const int gate = threadIdx.x + threadIdx.x / RUN * RUN;
  const float y = gated ? silu(total(gate)) * total(gate + RUN) : total(threadIdx.x) + addend;
  global<T>(p.out, first_output + threadIdx.x) = from_f32<T>(y);
}

#define VECTOR_KERNEL(T, FORMAT, ...)                                                              \
  extern "C" __global__ void __launch_bounds__(LINEAR_THREADS, 4)                                  \
      vector_##T##_##FORMAT(const __grid_constant__ LinearParams params) {                         \
    vector<T, __VA_ARGS__, VECTOR_RING_BYTES / __VA_ARGS__::STEP_BYTES>(params);                   \
  }
#define VECTOR(T)                                                                                  \
  VECTOR_KERNEL(T, Dense, DenseUnit<T>)                                                            \
  VECTOR_KERNEL(T, Binary, PackedUnit<T, Binary<T>>)                                               \
  VECTOR_KERNEL(T, Ternary, PackedUnit<T, Ternary<T>>)
VECTOR(f16)
VECTOR(bf16)
