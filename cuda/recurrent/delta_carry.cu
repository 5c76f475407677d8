// Takes a state through a sequence's chunks, with mma.sync (sm_80).
//
// Contract: see chunks.cuh.
// Tiling: see `Carried`. All four warps fetch the operands.
#include "recurrent/chunks.cuh"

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
  const Carried &own;
  char *const shared;
  const Span span;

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
    const int token = span.first + offset, rows = span.count - offset;
    if (rows <= 0) return;
    fetch_keys(own.p, keys(offset), own.p.keys, token, own.head, rows);
    own.fetch_factors(factors(offset), token, rows);
  }

  DEVICE void fetch_queries_and_values(int offset) const {
    const int token = span.first + offset, rows = span.count - offset;
    if (rows > 0) {
      fetch_keys(own.p, queries(), own.p.query, token, own.head, rows);
      own.fetch_values(values(), token, rows);
    }
    commit_copies();
  }

  DEVICE void fetch_triangles(int offset) const {
    if (offset < span.count)
      own.fetch_triangles(triangles(), span.first + offset, span.count - offset);
    commit_copies();
  }
};

template <class T> DEVICE void delta_carry(const DeltaParams &p) {
  extern __shared__ __align__(128) char shared[];
  const Carried own{p};
  const int warp = warp_id(), lane = lane_id(), own_columns = own.first_column + 16 * warp;
  await_previous_kernel();
  const Operands in{own, shared, Span(p.members, own.seq)};
  if (in.span.count <= p.short_len) return;
  in.fetch_keys_and_factors(0);
  in.fetch_queries_and_values(0);
  in.fetch_triangles(0);
  float state[1][KEY_TILES][4];
  own.read(state[0], warp);

#pragma unroll 1
  for (int offset = 0; offset < in.span.count; offset += TOKENS) {
    await_copies<1>();
    __syncthreads();
    in.fetch_keys_and_factors(offset + TOKENS);
    const Factors *const factors = in.factors(offset);

    Fragment before[USUAL_KEY_DIM / 16], values[TOKENS / 16], errors[TOKENS / 16];
    float recalled[TOKEN_TILES][4] = {}, y[TOKEN_TILES][4] = {};
    make_operand<T>(before, [&](int t, int c) { return state[0][t][c]; });
    multiply_transposed<T>(recalled, before, in.keys(offset));
    multiply_transposed<T>(y, before, in.queries());
    UNROLL for (int step = 0; step < TOKENS / 16; ++step) {
      load_matrices_transposed(values[step], own_values(in.values(), warp, step));
    }
    make_errors<T>(errors, values, recalled, factors);
    await_copies<0>();
    __syncthreads();
    in.fetch_queries_and_values(offset + TOKENS);

    float u[TOKEN_TILES][4] = {};
    Fragment written[1][TOKENS / 16];
    multiply_triangle<T>(u, errors, {in.triangles().base});
    make_operand<T>(written[0], [&](int t, int c) { return u[t][c]; });
    UNROLL for (int i = 0; i < 4 * TOKEN_TILES; ++i) y[i / 4][i % 4] *=
        factors_of(factors, i / 4, i % 4).read;
    multiply_triangle<T>(y, written[0], {in.triangles().base + SquareTile::BYTES});
    __syncthreads();
    in.fetch_triangles(offset + TOKENS);

    const float decay = factors[0].decay_of_chunk;
    UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) state[0][i / 4][i % 4] *= decay;
    make_operand<T>(written[0],
                    [&](int t, int c) { return u[t][c] * factors_of(factors, t, c).store; });
    multiply<T>(state, written, in.keys(offset));

    UNROLL for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      const int t = i / 2, c = i % 2 * 2;
      const uint32_t pair = transposed_matrix(pack_pair<T>(y[t][c], y[t][c + 1]));
      const int token = offset + 8 * t + lane / 4, column = own_columns + 4 * c + lane % 4 * 2;
      const uint64_t at = record_of(p, in.span.first + token, own.head) * p.value_dim + column;
      if (token < in.span.count && column < p.value_dim)
        global<uint32_t>(p.out + at * sizeof(T)) = pair;
    }
  }
  own.write(state[0], warp);
}

CHUNK_KERNEL(delta_carry, f16, CHUNK_THREADS)
CHUNK_KERNEL(delta_carry, bf16, CHUNK_THREADS)
