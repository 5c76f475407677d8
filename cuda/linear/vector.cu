// A GEMV: a dense linear layer for one token, with its norm (sm_80).
//
// Contract: as few.cuh.
// Tiling: a unit is two rows; gated, the gate's and up's. Teams of `splits` warps take turns at
// units, and a team's warps at steps of 256 columns. One token needs one column of a tensor core's
// result, so the lanes of each column are given another piece of x, and the sums lie on the
// diagonal.
#include "linear/one_token.cuh"

constexpr int STEP_BYTES = 2 * 2 * VECTOR_STEP, STAGES = VECTOR_RING_BYTES / STEP_BYTES;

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
    const float scale = norm_factor(p.norm, p.columns, squares_of_warp);
    for (int i = threadIdx.x; i < chunks; i += VECTOR_THREADS) {
      const auto x = staged[i], weight = staged[chunks + i];
      staged[i] = x.of([&](int j) { return x[j] * scale * (weight[j] + p.norm.offset); });
    }
  }
  __syncthreads();
}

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

// If the rings cannot be filled until the previous kernel ends, the same bytes are prefetched into
// the L2 cache meanwhile.
DEVICE void prefetch_units(const LinearParams &p, int first_unit, int units) {
  constexpr int LINES = VECTOR_RING_BYTES / LINE_BYTES / 2;
  if (warp_id() >= units) return;
  const Source source(p, first_unit + warp_id());
  for (int line = lane_id(); line < LINES && line * LINE_BYTES < 2 * p.columns; line += WARP) {
    UNROLL for (Address row : source.rows) prefetch_line(row - 16 * lane_id() + line * LINE_BYTES);
  }
}

DEVICE void store_diagonals(const float (&sums)[4], float *rows) {
  const int group = lane_id() / 4;
  UNROLL for (int half = 0; half < 2; ++half) {
    const float mine = group % 2 ? sums[2 * half + 1] : sums[2 * half];
    const float total = lanes_sum(lane_id() % 4 == group / 2 ? mine : 0.f);
    if (lane_id() == 0) rows[half] = total;
  }
}

template <class T> DEVICE void vector(const LinearParams &p) {
  __shared__ float sums_of_warp[VECTOR_TEAM_WARPS][VECTOR_ROWS];
  extern __shared__ __align__(16) char shared[];
  const int team_warps = p.splits, team_log2 = __ffs(team_warps) - 1, teams = WARPS >> team_log2;
  const int team = warp_id() >> team_log2, member = warp_id() & (team_warps - 1);
  const int steps = ceil_div(p.columns, VECTOR_STEP), chunks = steps * VECTOR_STEP / CHUNK;
  const char *const lane_ring = shared + warp_id() * STAGES * STEP_BYTES + 16 * lane_id();
  auto *const staged = reinterpret_cast<Pack<T, CHUNK> *>(shared + WARPS * VECTOR_RING_BYTES);
  const BlockShare<2, 1> share(p);

  int next_unit = member < steps ? team : share.units, next_step = member;
  Source source(p, share.first_unit + next_unit);
  const auto fetch = [&](int stage) {
    if (next_unit < share.units) {
      source.fetch(p, next_step, shared_address(lane_ring) + stage * STEP_BYTES);
      next_step += team_warps;
      if (next_step >= steps) {
        next_step = member, next_unit += teams;
        source = Source(p, share.first_unit + next_unit);
      }
    }
    commit_copies();
  };
  if (!p.weights_settled) prefetch_units(p, share.first_unit, share.units);
  await_weights(p);
  fill_ring(p, STAGES, fetch, [] {});
  fetch_token(p, staged, chunks);
  const Output<T> output = share.output<T>();
  normalize_token(p, staged, chunks);

#pragma unroll 1
  for (int unit = team, stage = 0; unit < share.units; unit += teams) {
    float sums[4] = {};
#pragma unroll 1
    for (int step = member; step < steps;
         step += team_warps, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      await_copies<STAGES - 1>();
      __syncwarp();
      const uint4 *rows = reinterpret_cast<const uint4 *>(lane_ring + stage * STEP_BYTES);
      const uint4 first = rows[0], second = rows[WARP];
      const uint4 x = reinterpret_cast<const uint4 *>(staged)[step * WARP + lane_id()];
      mma<T>(sums, {first.x, second.x, first.y, second.y}, x.x, x.y);
      mma<T>(sums, {first.z, second.z, first.w, second.w}, x.z, x.w);
      __syncwarp();
      fetch(stage);
    }
    store_diagonals(sums, &sums_of_warp[member][2 * unit]);
  }
  __syncthreads();
  const auto total = [&](int row) {
    float sum = 0.f;
    UNROLL for (int w = 0; w < VECTOR_TEAM_WARPS; ++w) sum +=
        w < team_warps ? sums_of_warp[w][row] : 0.f;
    return sum;
  };
  share.finish(total,
               [&](int row, float product, float up) { output.write(p, 0, row, product, up); });
}

ONE_TOKEN_KERNEL(vector_f16_Dense, LinearParams, vector<f16>)
ONE_TOKEN_KERNEL(vector_bf16_Dense, LinearParams, vector<bf16>)
