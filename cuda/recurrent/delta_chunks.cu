// The gated delta rule in chunks of CHUNK_TOKENS, on tensor cores (sm_80).
//
// Let S be the state before a chunk, g[i] the decay from there to token i, and Q and K be scaled to
// length 1. What the tokens write is U, and
//   U = T (V - g K S)       T = (I + A)^-1 diag(beta),  A[i, j] = beta[i] g[i] / g[j] k[i].k[j] for
//   j < i Y = g Q S + P U         P[i, j] = g[i] / g[j] q[i].k[j] for j <= i S' = g[last] S +
//   (g[last] / g K)^T U
//
// Contract: as delta_recurrent.cu, for the sequences of more than `short_len` tokens. Rows are
// aligned, and keys have up to USUAL_KEY_DIM columns. The state is carried in f32. It is rounded to
// the dtype where it is an operand, as are T, P and U; in f16 those saturate.
// Tiling: `solve` makes T and P, which don't depend on S, with a block for each chunk and head. In
// `carry`, a block takes CHUNK_COLUMNS of one head's state through all of a sequence's chunks. A
// warp holds 16 of them, transposed, in an accumulator. So every product's result is the left
// operand of the next, and warps exchange nothing.
#include "common/mma.cuh"
#include "common/sync.cuh"
#include "recurrent/members.cuh"

constexpr int TOKENS = CHUNK_TOKENS, TOKEN_TILES = TOKENS / 8, KEY_TILES = USUAL_KEY_DIM / 8;
static_assert(CHUNK_THREADS == 2 * TOKENS && CHUNK_THREADS / WARP * 16 == TOKENS &&
              TOKENS == CHUNK_COLUMNS);

using KeyTile = Tile<TOKENS, USUAL_KEY_DIM>;
using SquareTile = Tile<TOKENS, TOKENS>;
// T and P side by side.
using TriangleTile = Tile<TOKENS, 2 * TOKENS>;

// Q and K stay as they came, and these hold their scales.
struct alignas(16) Factors {
  // g times the key's scale, and times the query's.
  float recall, read;
  // g[last] / g times the key's scale.
  float store;
  float decay_of_chunk;
};

// Rows from `rows` on and columns from `columns` on become zeros.
template <int COLUMNS>
DEVICE void fetch(Tile<TOKENS, COLUMNS> tile, Address from, uint64_t row_stride, int rows,
                  int columns) {
  constexpr int ROW_CHUNKS = COLUMNS / CHUNK, PASS_ROWS = CHUNK_THREADS / ROW_CHUNKS;
  const int own_row = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;
  UNROLL for (int row = 0; row < TOKENS; row += PASS_ROWS) {
    const bool read = own_row + row < rows && chunk * CHUNK < columns;
    const Address at = from + (read ? (own_row + row) * row_stride + chunk * 16 : 0);
    copy_chunk_async(tile.at(own_row, chunk % 8, row, chunk / 8 * 8), at, read);
  }
}

DEVICE void fetch_keys(const DeltaParams &p, KeyTile tile, const Heads &source, int token, int head,
                       int rows) {
  fetch(tile, head_address(source, 0, token, key_head_of(p, head)), source.token_stride, rows,
        p.key_dim);
}

// Where a token's part of the scratch begins, counted in parts.
DEVICE uint64_t record_of(const DeltaParams &p, int token, int head) {
  return uint64_t(token) * p.heads.value + head;
}

template <class T> DEVICE float operand(float x) {
  return std::is_same_v<T, f16> ? saturate_f16(x) : x;
}

struct TokenTerms {
  float k_scale[TOKENS], q_scale[TOKENS], beta[TOKENS], log_g[TOKENS];

  // A thread for each row of K, and of Q.
  template <class T> DEVICE void measure(const DeltaParams &p, KeyTile keys, KeyTile queries) {
    const int row = threadIdx.x % TOKENS;
    const bool of_keys = threadIdx.x < TOKENS;
    float squares = 0.f;
    UNROLL for (int chunk = 0; chunk < USUAL_KEY_DIM / CHUNK; ++chunk) {
      const uint4 words = load_chunk((of_keys ? keys : queries).at(row, 0, 0, chunk));
      for (uint32_t word : {words.x, words.y, words.z, words.w}) {
        const float2 pair = unpack_pair<T>(word);
        squares += pair.x * pair.x + pair.y * pair.y;
      }
    }
    (of_keys ? k_scale : q_scale)[row] = unit_scale(squares) * (of_keys ? 1.f : rsqrtf(p.key_dim));
  }

  // One warp does this. Tokens past the end change nothing.
  DEVICE void read_gates(const DeltaParams &p, int first, int count, int head) {
    // A decay that is as good as zero, and keeps the sums small enough to subtract.
    constexpr float LOG_FLOOR = -24.f;
    float before = 0.f;
    UNROLL for (int row = lane_id(); row < TOKENS; row += WARP) {
      const Gates gates(p, first + min(row, count - 1), head);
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

template <class T> DEVICE void delta_solve(const DeltaParams &p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ TokenTerms terms;
  const KeyTile keys{shared_address(shared)}, queries{keys.base + KeyTile::BYTES};
  // Its rows are padded, which spreads a column over the banks.
  float(*const a)[TOKENS + 4] = reinterpret_cast<float(*)[TOKENS + 4]>(shared + 2 * KeyTile::BYTES);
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
  terms.measure<T>(p, keys, queries);
  float kk[1][TOKEN_TILES][4] = {}, qk[1][TOKEN_TILES][4] = {};
  const uint32_t own_rows = 16 * warp * PANEL_ROW_BYTES;
  multiply_transposed<T, USUAL_KEY_DIM>(kk, KeyTile{keys.base + own_rows}, keys);
  multiply_transposed<T, USUAL_KEY_DIM>(qk, KeyTile{queries.base + own_rows}, keys);
  __syncthreads();

  const auto triangle_at = [&](int row, int column) {
    return p.triangles + (record_of(p, first + row, head) * 2 * TOKENS + column) * sizeof(T);
  };
  UNROLL for (int pair = 0; pair < 2 * TOKEN_TILES; ++pair) {
    const int t = pair / 2, i = 16 * warp + lane / 4 + pair % 2 * 8, first_j = 8 * t + lane % 4 * 2;
    float weights[2];
    UNROLL for (int e = 0; e < 2; ++e) {
      const int j = first_j + e, c = pair % 2 * 2 + e;
      const float reach = terms.k_scale[j] * fast_exp(terms.log_g[i] - terms.log_g[j]);
      a[i][j] = j < i ? terms.beta[i] * terms.k_scale[i] * kk[0][t][c] * reach : 0.f;
      weights[e] = j <= i ? terms.q_scale[i] * qk[0][t][c] * reach : 0.f;
    }
    if (i < run.count)
      global<uint32_t>(triangle_at(i, TOKENS + first_j)) = pack_pair<T>(weights[0], weights[1]);
  }
  __syncthreads();

  const int j = threadIdx.x % TOKENS;
  if (threadIdx.x >= TOKENS) {
    if (j < run.count) global<Factors>(p.factors, record_of(p, first + j, head)) = terms.factors(j);
    return;
  }
  // Forward substitution, a thread to each column of T.
  float column[TOKENS] = {};
  UNROLL for (int i = 0; i < TOKENS; ++i) {
    if (i >= run.count) break;
    float4 sums = {};
    UNROLL for (int m = 0; m < i; m += 4) {
      const float4 four = reinterpret_cast<const float4 &>(a[i][m]);
      sums.x += four.x * column[m], sums.y += four.y * column[m + 1];
      sums.z += four.z * column[m + 2], sums.w += four.w * column[m + 3];
    }
    column[i] = (i == j ? terms.beta[j] : 0.f) - ((sums.x + sums.y) + (sums.z + sums.w));
    global<T>(triangle_at(i, j)) = from_f32<T>(operand<T>(column[i]));
  }
}

// A left operand whose element (t, c) of an accumulator's layout is `value(t, c)`.
template <class T, int STEPS, class Value>
DEVICE void make_operand(Fragment (&a)[STEPS], Value value) {
  UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
    const int t = i / 2, c = i % 2 * 2;
    a[i / 4][i % 4] = pack_pair<T>(operand<T>(value(t, c)), operand<T>(value(t, c + 1)));
  }
}

// c += a b^T, where b is lower triangular.
template <class T>
DEVICE void multiply_triangle(float (&c)[TOKEN_TILES][4], const Fragment (&a)[TOKENS / 16],
                              SquareTile b_tile) {
  UNROLL for (int step = 0; step < TOKENS / 16; ++step) {
    UNROLL for (int t = 2 * step; t < TOKEN_TILES; t += 2) {
      uint32_t b[4];
      load_operands(b, b_tile, t, step);
      mma<T>(c[t], a[step], b[0], b[1]);
      mma<T>(c[t + 1], a[step], b[2], b[3]);
    }
  }
}

// A block's operands. The next chunk's arrive as soon as the current one's are spent. Keys and
// factors are needed from first to last, so there is room for two chunks of those.
struct Operands {
  const DeltaParams &p;
  char *const shared;
  const Span span;
  const int head, first_column;

  static constexpr int FACTORS_AT = 3 * KeyTile::BYTES + TriangleTile::BYTES + SquareTile::BYTES;
  static_assert(FACTORS_AT + 2 * TOKENS * sizeof(Factors) == CARRY_SHARED_BYTES);

  static DEVICE int turn(int offset) { return offset / TOKENS % 2; }
  DEVICE KeyTile keys(int offset) const {
    return {shared_address(shared) + turn(offset) * KeyTile::BYTES};
  }
  DEVICE KeyTile queries() const { return {shared_address(shared) + 2 * KeyTile::BYTES}; }
  DEVICE TriangleTile triangles() const { return {queries().base + KeyTile::BYTES}; }
  DEVICE SquareTile values() const { return {triangles().base + TriangleTile::BYTES}; }
  DEVICE const Factors *factors(int offset) const {
    return reinterpret_cast<const Factors *>(shared + FACTORS_AT) + turn(offset) * TOKENS;
  }

  DEVICE void fetch_keys_and_factors(int offset) const {
    const int token = span.first + offset, rows = span.count - offset, row = threadIdx.x;
    if (rows <= 0) return;
    fetch_keys(p, keys(offset), p.keys, token, head, rows);
    const Address own =
        p.factors + record_of(p, token + min(row, rows - 1), head) * sizeof(Factors);
    if (row < TOKENS) copy_chunk_async(shared_address(factors(offset) + row), own, row < rows);
  }

  template <class T> DEVICE void fetch_queries_and_values(int offset) const {
    const int token = span.first + offset, rows = span.count - offset;
    if (rows > 0) {
      fetch_keys(p, queries(), p.query, token, head, rows);
      const Address from = head_address(p.values, 0, token, head) + first_column * sizeof(T);
      fetch(values(), from, p.values.token_stride, rows, p.value_dim - first_column);
    }
    commit_copies();
  }

  template <class T> DEVICE void fetch_triangles(int offset) const {
    constexpr int BYTES = 2 * TOKENS * sizeof(T);
    const Address from = p.triangles + record_of(p, span.first + offset, head) * BYTES;
    if (offset < span.count)
      fetch(triangles(), from, p.heads.value * BYTES, span.count - offset, 2 * TOKENS);
    commit_copies();
  }
};

template <class T> DEVICE void delta_carry(const DeltaParams &p) {
  extern __shared__ __align__(128) char shared[];
  int seq = blockIdx.x;
  const int first_column = split_off(seq, p.slices) * CHUNK_COLUMNS, head = split_off(seq, p.heads);
  const int warp = warp_id(), lane = lane_id(), own_columns = first_column + 16 * warp;
  await_previous_kernel();
  const Operands in{p, shared, Span(p.members, seq), head, first_column};
  if (in.span.count <= p.short_len) return;
  in.fetch_keys_and_factors(0);
  in.fetch_queries_and_values<T>(0);
  in.fetch_triangles<T>(0);

  float state[1][KEY_TILES][4];
  const auto each_element = [&](auto visit) {
    UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2,
                column = own_columns + lane / 4 + i / 2 % 2 * 8;
      visit(state[0][i / 4][i % 4], row, column, row < p.key_dim && column < p.value_dim);
    }
  };
  const Slot from(p.states, p.members.read_slots, seq, head);
  each_element([&](float &x, int row, int column, bool inside) {
    x = inside ? from.read(row, column) : 0.f;
  });

#pragma unroll 1
  for (int offset = 0; offset < in.span.count; offset += TOKENS) {
    await_copies<1>();
    __syncthreads();
    in.fetch_keys_and_factors(offset + TOKENS);
    const Factors *const factors = in.factors(offset);
    const auto of = [&](int t, int c) -> const Factors & {
      return factors[8 * t + lane % 4 * 2 + c % 2];
    };

    Fragment before[USUAL_KEY_DIM / 16], values[TOKENS / 16], errors[TOKENS / 16];
    float recalled[TOKEN_TILES][4] = {}, y[TOKEN_TILES][4] = {};
    make_operand<T>(before, [&](int t, int c) { return state[0][t][c]; });
    multiply_transposed<T>(recalled, before, in.keys(offset));
    multiply_transposed<T>(y, before, in.queries());
    UNROLL for (int step = 0; step < TOKENS / 16; ++step) {
      load_matrices_transposed(values[step], in.values().at(lane % 8 + lane / 16 * 8, lane / 8 % 2,
                                                            16 * step, 2 * warp));
    }
    make_operand<T>(errors, [&](int t, int c) {
      const float2 pair = unpack_pair<T>(values[t / 2][t % 2 * 2 + c / 2]);
      return (c % 2 ? pair.y : pair.x) - of(t, c).recall * recalled[t][c];
    });
    await_copies<0>();
    __syncthreads();
    in.fetch_queries_and_values<T>(offset + TOKENS);

    float u[TOKEN_TILES][4] = {};
    Fragment written[1][TOKENS / 16];
    multiply_triangle<T>(u, errors, {in.triangles().base});
    make_operand<T>(written[0], [&](int t, int c) { return u[t][c]; });
    UNROLL for (int i = 0; i < 4 * TOKEN_TILES; ++i) y[i / 4][i % 4] *= of(i / 4, i % 4).read;
    multiply_triangle<T>(y, written[0], {in.triangles().base + SquareTile::BYTES});
    __syncthreads();
    in.fetch_triangles<T>(offset + TOKENS);

    const float decay = factors[0].decay_of_chunk;
    UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) state[0][i / 4][i % 4] *= decay;
    make_operand<T>(written[0], [&](int t, int c) { return u[t][c] * of(t, c).store; });
    multiply<T>(state, written, in.keys(offset));

    UNROLL for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      const int t = i / 2, c = i % 2 * 2;
      const uint32_t pair = transposed_matrix(pack_pair<T>(y[t][c], y[t][c + 1]));
      const int token = offset + 8 * t + lane / 4, column = own_columns + 4 * c + lane % 4 * 2;
      const uint64_t at = record_of(p, in.span.first + token, head) * p.value_dim + column;
      if (token < in.span.count && column < p.value_dim)
        global<uint32_t>(p.out + at * sizeof(T)) = pair;
    }
  }
  const Slot to(p.states, p.members.write_slots, seq, head);
  each_element([&](float x, int row, int column, bool inside) {
    if (inside) to.write(row, column, x);
  });
}

#define KERNEL(NAME, T)                                                                            \
  extern "C" __global__ void __launch_bounds__(CHUNK_THREADS)                                      \
      NAME##_##T(const __grid_constant__ DeltaParams params) {                                     \
    NAME<T>(params);                                                                               \
  }
KERNEL(delta_solve, f16)
KERNEL(delta_solve, bf16)
KERNEL(delta_carry, f16)
KERNEL(delta_carry, bf16)
