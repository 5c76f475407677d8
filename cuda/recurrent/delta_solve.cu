// T, P and the factors of each chunk (sm_80).
//
// Contract: see chunks.cuh.
// Tiling: a block has one chunk of one head. A warp makes 16 rows of A and P, and inverts the 16 x
// 16 block of I + A on their diagonal. Then it solves for the blocks below that one on tensor
// cores, transposed, so that each result is the next left operand.
#include "recurrent/chunks.cuh"

constexpr int BLOCKS = TOKENS / 16;
// The padding spreads a column over the banks.
using Matrix = float (*)[TOKENS + 8];

struct TokenTerms {
  float k_scale[TOKENS], q_scale[TOKENS], beta[TOKENS], log_g[TOKENS];

  // One warp does this. Tokens past the end change nothing.
  DEVICE void read_gates(const DeltaParams &p, int first, int count, int head) {
    // A decay that is as good as zero, and keeps the sums small enough to subtract.
    constexpr float LOG_FLOOR = -24.f;
    const auto raw = [&](int row) { return RawGates(p, first + min(row, count - 1), head); };
    const RawGates both[2] = {raw(lane_id()), raw(WARP + lane_id())};
    float before = 0.f;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = half * WARP + lane_id();
      const Gates gates = both[half].activated(p);
      float sum = row >= count ? 0.f : gates.log_decay < LOG_FLOOR ? LOG_FLOOR : gates.log_decay;
      UNROLL for (int step = 1; step < WARP; step *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane_id() >= step) sum += earlier;
      }
      sum += before;
      beta[row] = row < count ? gates.beta : 0.f, log_g[row] = sum;
      before = __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
  }

  DEVICE Factors factors(int row) const {
    const float g = expf(log_g[row]), last = log_g[TOKENS - 1];
    return {g * k_scale[row], g * q_scale[row], expf(last - log_g[row]) * k_scale[row], expf(last)};
  }
};

// A warp's 16 rows of K K^T or Q K^T, up to the diagonal.
struct Products {
  Fragment rows;
  float with_keys[TOKEN_TILES][4] = {}, with_own[2][4] = {};

  template <class T> DEVICE void begin_step(KeyTile tile, int warp, int step) {
    load_fragment(rows, tile, 16 * warp, step);
    UNROLL for (int t = 0; t < 2; ++t) mma<T>(with_own[t], rows, rows[t], rows[2 + t]);
  }
  template <class T> DEVICE void add(int t, const uint32_t (&keys)[4]) {
    mma<T>(with_keys[t], rows, keys[0], keys[1]), mma<T>(with_keys[t + 1], rows, keys[2], keys[3]);
  }

  // The factor that scales each row to a length of `length`.
  DEVICE void store_scales(float *to, float length) const {
    const int g = lane_id() / 4;
    UNROLL for (int t = 0; t < 2; ++t) {
      const float squares = g % 2 ? with_own[t][2 * t + 1] : with_own[t][2 * t];
      if (lane_id() % 4 == g / 2) to[8 * t + g] = unit_scale(squares) * length;
    }
  }
};

// Forward substitution in place, a lane to each column.
DEVICE void invert_diagonal_block(Matrix a, int first) {
  const int j = lane_id() % 16;
  float column[16] = {};
  UNROLL for (int i = 0; i < 16; ++i) {
    float sum = 0.f;
    UNROLL for (int m = 0; m < i; m += 4) {
      const float4 four = reinterpret_cast<const float4 &>(a[first + i][first + m]);
      sum += (four.x * column[m] + four.y * column[m + 1]) +
             (four.z * column[m + 2] + four.w * column[m + 3]);
    }
    column[i] = (i == j) - sum;
  }
  __syncwarp();
  UNROLL for (int i = 0; i < 16; ++i) {
    if (lane_id() < 16) a[first + i][first + j] = column[i];
  }
}

// A left operand with 16 good bits, as the sum of two in bf16. Sums here cancel where keys are
// alike.
struct FineOperand {
  Fragment high, low;

  static DEVICE void split(float2 pair, uint32_t &high, uint32_t &low) {
    high = pack_pair<bf16>(pair.x, pair.y);
    const float2 rounded = unpack_pair<bf16>(high);
    low = pack_pair<bf16>(pair.x - rounded.x, pair.y - rounded.y);
  }

  DEVICE void set(const float (&c)[2][4], float factor) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const float *pair = &c[i / 2][i % 2 * 2];
      split({pair[0] * factor, pair[1] * factor}, high[i], low[i]);
    }
  }

  // c += this b^T, for a block of `a`.
  DEVICE void add_product(float (&c)[2][4], Matrix a, int block_row, int block_column) const {
    UNROLL for (int t = 0; t < 2; ++t) {
      const float *row =
          &a[16 * block_row + 8 * t + lane_id() / 4][16 * block_column + lane_id() % 4 * 2];
      uint32_t b_high[2], b_low[2];
      UNROLL for (int k = 0; k < 2; ++k)
          split(*reinterpret_cast<const float2 *>(row + 8 * k), b_high[k], b_low[k]);
      mma<bf16>(c[t], low, b_high[0], b_high[1]), mma<bf16>(c[t], high, b_low[0], b_low[1]);
      mma<bf16>(c[t], high, b_high[0], b_high[1]);
    }
  }
};

// A lane's pair of an 8 x 8 matrix.
DEVICE void store_pair(TriangleTile tile, int first_row, int chunk, uint32_t pair) {
  const uint32_t at = tile.at(lane_id() / 4, 0, first_row, chunk) + lane_id() % 4 * 4;
  *static_cast<uint32_t *>(__cvta_shared_to_generic(at)) = pair;
}

// A warp's 16 columns of T, from the diagonal down. `a` has the inverted blocks on its diagonal.
template <class T>
DEVICE void solve_columns(Matrix a, const TokenTerms &terms, TriangleTile to, int warp) {
  const int lane = lane_id(), first = 16 * warp;
  FineOperand solved[BLOCKS];
  UNROLL for (int down = 0; down < BLOCKS; ++down) {
    if (warp + down >= BLOCKS) break;
    float block[2][4] = {};
    if (down == 0) {
      UNROLL for (int i = 0; i < 8; ++i) {
        block[i / 4][i % 4] =
            a[first + i / 4 * 8 + lane % 4 * 2 + i % 2][first + lane / 4 + i / 2 % 2 * 8];
      }
    } else {
      float sums[2][4] = {};
      UNROLL for (int above = 0; above < down; ++above) solved[above].add_product(
          sums, a, warp + down, warp + above);
      solved[down].set(sums, -1.f);
      solved[down].add_product(block, a, warp + down, warp + down);
    }
    solved[down].set(block, 1.f);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int t = i / 2, half = i % 2;
      const float beta = terms.beta[first + 8 * half + lane / 4], *pair = &block[t][2 * half];
      const uint32_t both = pack_pair<T>(operand<T>(pair[0] * beta), operand<T>(pair[1] * beta));
      store_pair(to, first + 16 * down + 8 * t, 2 * warp + half, transposed_matrix(both));
    }
  }
}

template <class T> DEVICE void delta_solve(const DeltaParams &p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ TokenTerms terms;
  const KeyTile keys{shared_address(shared)}, queries{keys.base + KeyTile::BYTES};
  // This reuses the queries' shared memory.
  const TriangleTile triangles{queries.base};
  const Matrix a = reinterpret_cast<Matrix>(shared + 2 * KeyTile::BYTES);
  static_assert(2 * KeyTile::BYTES + TOKENS * sizeof(*a) == SOLVE_SHARED_BYTES);
  int number = blockIdx.x;
  const int head = split_off(number, p.heads), warp = warp_id(), lane = lane_id();
  await_previous_kernel();
  const Run<TOKENS> run(p.members, number);
  if (run.count == 0 || run.span.count <= p.short_len) return;

  const int first = run.span.first + run.offset;
  fetch_keys(p, keys, p.keys, first, head, run.count);
  fetch_keys(p, queries, p.query, first, head, run.count);
  commit_copies();
  if (warp == 0) terms.read_gates(p, first, run.count, head);
  await_copies<0>();
  __syncthreads();
  Products of_keys, of_queries;
  UNROLL for (int step = 0; step < USUAL_KEY_DIM / 16; ++step) {
    of_keys.begin_step<T>(keys, warp, step), of_queries.begin_step<T>(queries, warp, step);
    UNROLL for (int t = 0; t < TOKEN_TILES; t += 2) {
      if (t > 2 * warp) break;
      uint32_t b[4];
      load_operands(b, keys, t, step);
      of_keys.add<T>(t, b), of_queries.add<T>(t, b);
    }
  }
  of_keys.store_scales(terms.k_scale + 16 * warp, 1.f);
  of_queries.store_scales(terms.q_scale + 16 * warp, rsqrtf(p.key_dim));
  __syncthreads();

  UNROLL for (int half = 0; half < 2; ++half) {
    const int first_row = 16 * warp + 8 * half, i = first_row + lane / 4;
    const float log_g = terms.log_g[i], writes = terms.beta[i] * terms.k_scale[i],
                reads = terms.q_scale[i];
    UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
      if (t / 2 > warp) {
        store_pair(triangles, first_row, t, 0),
            store_pair(triangles, first_row, TOKEN_TILES + t, 0);
        continue;
      }
      const int first_j = 8 * t + lane % 4 * 2;
      float of_a[2], of_p[2];
      UNROLL for (int e = 0; e < 2; ++e) {
        const int j = first_j + e;
        const float reach = terms.k_scale[j] * fast_exp(log_g - terms.log_g[j]);
        of_a[e] = j < i ? writes * of_keys.with_keys[t][2 * half + e] * reach : 0.f;
        of_p[e] = j <= i ? reads * of_queries.with_keys[t][2 * half + e] * reach : 0.f;
      }
      reinterpret_cast<float2 &>(a[i][first_j]) = {of_a[0], of_a[1]};
      store_pair(triangles, first_row, TOKEN_TILES + t, pack_pair<T>(of_p[0], of_p[1]));
    }
  }
  __syncwarp();
  invert_diagonal_block(a, 16 * warp);
  __syncthreads();
  solve_columns<T>(a, terms, triangles, warp);
  // The last warps have the least to solve.
  if (const int row = threadIdx.x - TOKENS; row >= 0 && row < run.count)
    global<Factors>(p.factors, record_of(p, first + row, head)) = terms.factors(row);
  __syncthreads();
  write_back(triangles, p.triangles + record_of(p, first, head) * TRIANGLE_ROW_BYTES,
             p.heads.value * TRIANGLE_ROW_BYTES, run.count, 2 * TOKENS);
}

CHUNK_KERNEL(delta_solve, f16, CHUNK_THREADS, 4)
CHUNK_KERNEL(delta_solve, bf16, CHUNK_THREADS, 4)
