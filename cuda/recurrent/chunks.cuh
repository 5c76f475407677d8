// The gated delta rule in chunks of CHUNK_TOKENS, on tensor cores (sm_80).
//
// Let S be the state before a chunk, g[i] the decay from there to token i, and Q and K be scaled to
// length 1. What the tokens write is U:
//
//   A[i, j] = beta[i] g[i] / g[j] k[i].k[j] for j < i
//   P[i, j] = g[i] / g[j] q[i].k[j] for j <= i
//   T = (I + A)^-1 diag(beta)
//   U = T (V - g K S)
//   Y = g Q S + P U
//   S' = g[last] S + (g[last] / g K)^T U
//
// delta_solve.cu makes T and P, which don't depend on S. Then delta_carry.cu or hopper_carry.cu
// takes S through the chunks.
//
// Contract: as delta_recurrent.cu, for the sequences of more than `short_len` tokens. Rows are
// aligned, and keys have up to USUAL_KEY_DIM columns. The state is carried in f32. It is rounded to
// the dtype where it is an operand, as are T, P and U; in f16 those saturate.
#pragma once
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
constexpr int TRIANGLE_ROW_BYTES = TriangleTile::BYTES / TOKENS;

// Q and K stay as they came, and these hold their scales.
struct alignas(16) Factors {
  // g times the key's scale, and times the query's.
  float recall, read;
  // g[last] / g times the key's scale.
  float store;
  float decay_of_chunk;
};

// Calls `visit(place, offset, inside)` for each of this thread's chunks of a tile. `place` is in
// shared memory, and `offset` within a matrix of `rows` by `columns`, if the chunk is inside that.
template <int COLUMNS, class Visit>
DEVICE void each_own_chunk(Tile<TOKENS, COLUMNS> tile, uint64_t row_stride, int rows, int columns,
                           Visit visit) {
  constexpr int ROW_CHUNKS = COLUMNS / CHUNK, PASS_ROWS = CHUNK_THREADS / ROW_CHUNKS;
  const int own_row = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;
  UNROLL for (int row = 0; row < TOKENS; row += PASS_ROWS) {
    const bool inside = own_row + row < rows && chunk * CHUNK < columns;
    const uint64_t offset = (own_row + row) * row_stride + chunk * 16;
    visit(tile.at(own_row, chunk % 8, row, chunk / 8 * 8), offset, inside);
  }
}

// Rows from `rows` on and columns from `columns` on become zeros.
template <int COLUMNS>
DEVICE void fetch(Tile<TOKENS, COLUMNS> tile, Address from, uint64_t row_stride, int rows,
                  int columns) {
  each_own_chunk(tile, row_stride, rows, columns,
                 [&](uint32_t place, uint64_t offset, bool inside) {
                   copy_chunk_async(place, from + (inside ? offset : 0), inside);
                 });
}

DEVICE void fetch_keys(const DeltaParams &p, KeyTile tile, const Heads &source, int token, int head,
                       int rows) {
  fetch(tile, head_address(source, 0, token, key_head_of(p, head)), source.token_stride, rows,
        p.key_dim);
}

// The reverse of `fetch`, in which a thread has the same chunks.
template <int COLUMNS>
DEVICE void write_back(Tile<TOKENS, COLUMNS> tile, Address to, uint64_t row_stride, int rows,
                       int columns) {
  each_own_chunk(tile, row_stride, rows, columns,
                 [&](uint32_t place, uint64_t offset, bool inside) {
                   const uint4 words = load_chunk(place);
                   if (inside) store_16_bytes(to + offset, words);
                 });
}

// Where a token's part of the scratch begins, counted in parts.
DEVICE uint64_t record_of(const DeltaParams &p, int token, int head) {
  return uint64_t(token) * p.heads.value + head;
}

template <class T> DEVICE float operand(float x) {
  return std::is_same_v<T, f16> ? saturate_f16(x) : x;
}

// A left operand whose element (t, c) of an accumulator's layout is `value(t, c)`.
template <class T, int STEPS, class Value>
DEVICE void make_operand(Fragment (&a)[STEPS], Value value) {
  UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
    const int t = i / 2, c = i % 2 * 2;
    a[i / 4][i % 4] = pack_pair<T>(operand<T>(value(t, c)), operand<T>(value(t, c + 1)));
  }
}

// The factors of the token that element (t, c) of an accumulator belongs to.
DEVICE const Factors &factors_of(const Factors *all, int t, int c) {
  return all[8 * t + lane_id() % 4 * 2 + c % 2];
}

// A lane's row of the four matrices that hold a warp's 16 columns of 16 tokens.
DEVICE uint32_t own_values(SquareTile values, int warp, int step) {
  const int lane = lane_id();
  return values.at(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * step, 2 * warp);
}

// V - g K S, transposed.
template <class T>
DEVICE void make_errors(Fragment (&errors)[TOKENS / 16], const Fragment (&values)[TOKENS / 16],
                        const float (&recalled)[TOKEN_TILES][4], const Factors *factors) {
  make_operand<T>(errors, [&](int t, int c) {
    const float2 pair = unpack_pair<T>(values[t / 2][t % 2 * 2 + c / 2]);
    return (c % 2 ? pair.y : pair.x) - factors_of(factors, t, c).recall * recalled[t][c];
  });
}

// A block's part in carrying: CHUNK_COLUMNS of one head of one sequence. A warp holds 16 of them,
// transposed, in an accumulator. So every product's result is the left operand of the next, and
// warps exchange nothing.
struct Carried {
  const DeltaParams &p;
  int seq = blockIdx.x;
  const int first_column = split_off(seq, p.slices) * CHUNK_COLUMNS, head = split_off(seq, p.heads);

  DEVICE void read(float (&state)[KEY_TILES][4], int warp) const {
    const Slot from(p.states, p.members.read_slots, seq, head);
    each_element(warp, [&](int i, int row, int column, bool inside) {
      state[i / 4][i % 4] = inside ? from.read(row, column) : 0.f;
    });
  }

  DEVICE void write(const float (&state)[KEY_TILES][4], int warp) const {
    const Slot to(p.states, p.members.write_slots, seq, head);
    each_element(warp, [&](int i, int row, int column, bool inside) {
      if (inside) to.write(row, column, state[i / 4][i % 4]);
    });
  }

  // Each of these starts to copy for `rows` tokens from `token` on.
  DEVICE void fetch_factors(const Factors *to, int token, int rows) const {
    const int row = threadIdx.x;
    const Address own =
        p.factors + record_of(p, token + min(row, rows - 1), head) * sizeof(Factors);
    if (row < TOKENS) copy_chunk_async(shared_address(to + row), own, row < rows);
  }
  DEVICE void fetch_values(SquareTile to, int token, int rows) const {
    const Address from = head_address(p.values, 0, token, head) + 2 * first_column;
    fetch(to, from, p.values.token_stride, rows, p.value_dim - first_column);
  }
  DEVICE void fetch_triangles(TriangleTile to, int token, int rows) const {
    fetch(to, p.triangles + record_of(p, token, head) * TRIANGLE_ROW_BYTES,
          p.heads.value * TRIANGLE_ROW_BYTES, rows, 2 * TOKENS);
  }

private:
  template <class Visit> DEVICE void each_element(int warp, Visit visit) const {
    UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) {
      const int row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      const int column = first_column + 16 * warp + lane_id() / 4 + i / 2 % 2 * 8;
      visit(i, row, column, row < p.key_dim && column < p.value_dim);
    }
  }
};

#define CHUNK_KERNEL(NAME, T, ...)                                                                 \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                                        \
      NAME##_##T(const __grid_constant__ DeltaParams params) {                                     \
    NAME<T>(params);                                                                               \
  }
