// Takes a state through a sequence's chunks, with wgmma (sm_90a).
//
// Contract: see chunks.cuh.
// Tiling: see `Carried`. A chunk is a chain of products that each wait for the last, so one
// warpgroup does nothing else. The other fetches the operands into a ring, and writes out the
// results, which take the values' place there.
#include "common/pipeline.cuh"
#include "common/wgmma.cuh"
#include "recurrent/chunks.cuh"

struct alignas(1024) Stage {
  char key_bytes[KeyTile::BYTES], query_bytes[KeyTile::BYTES];
  char triangle_bytes[TriangleTile::BYTES], value_bytes[SquareTile::BYTES];
  Factors factors[TOKENS];

  DEVICE KeyTile keys() const { return {shared_address(key_bytes)}; }
  DEVICE KeyTile queries() const { return {shared_address(query_bytes)}; }
  DEVICE TriangleTile triangles() const { return {shared_address(triangle_bytes)}; }
  DEVICE SquareTile values() const { return {shared_address(value_bytes)}; }
};

struct Shared {
  Stage stages[HOPPER_CARRY_STAGES];
  Ring<HOPPER_CARRY_STAGES, WARP> ring;
};
static_assert(sizeof(Shared) == HOPPER_CARRY_SHARED_BYTES);

DEVICE void produce(const Carried &own, Span span, Shared &shared) {
  const DeltaParams &p = own.p;
#pragma unroll 1
  for (int n = 0; n < ceil_div(span.count, TOKENS) + HOPPER_CARRY_STAGES; ++n) {
    Stage &stage = shared.stages[n % HOPPER_CARRY_STAGES];
    if (const int spent = (n - HOPPER_CARRY_STAGES) * TOKENS; spent >= 0) {
      shared.ring.await_empty(n);
      const uint64_t first =
          record_of(p, span.first + spent, own.head) * p.value_dim + own.first_column;
      write_back(stage.values(), p.out + 2 * first, 2 * p.heads.value * p.value_dim,
                 span.count - spent, p.value_dim - own.first_column);
    }
    const int token = span.first + n * TOKENS, rows = span.count - n * TOKENS;
    if (rows <= 0) continue;
    fetch_keys(p, stage.keys(), p.keys, token, own.head, rows);
    fetch_keys(p, stage.queries(), p.query, token, own.head, rows);
    own.fetch_values(stage.values(), token, rows);
    own.fetch_triangles(stage.triangles(), token, rows);
    own.fetch_factors(stage.factors, token, rows);
    shared.ring.publish(n);
  }
}

template <class T> DEVICE void consume(const Carried &own, Span span, Shared &shared) {
  const int warp = warp_id() - 4;
  float state[KEY_TILES][4];
  own.read(state, warp);
#pragma unroll 1
  for (int n = 0; n < ceil_div(span.count, TOKENS); ++n) {
    const Stage &in = shared.stages[n % HOPPER_CARRY_STAGES];
    Fragment before[USUAL_KEY_DIM / 16], values[TOKENS / 16], errors[TOKENS / 16];
    float recalled[TOKEN_TILES][4], y[TOKEN_TILES][4], u[TOKEN_TILES][4];
    make_operand<T>(before, [&](int t, int c) { return state[t][c]; });
    shared.ring.await_full(n);
    start_multiply_transposed<T, USUAL_KEY_DIM>(recalled, before, in.keys());
    start_multiply_transposed<T, USUAL_KEY_DIM>(y, before, in.queries());
    UNROLL for (int step = 0; step < TOKENS / 16; ++step) {
      load_matrices_transposed(values[step], own_values(in.values(), warp, step));
    }
    await_products<1>(recalled);
    make_errors<T>(errors, values, recalled, in.factors);
    start_multiply_transposed<T, TOKENS>(u, errors, SquareTile{in.triangles().base});
    const float decay = in.factors[0].decay_of_chunk;
    UNROLL for (int i = 0; i < 4 * KEY_TILES; ++i) state[i / 4][i % 4] *= decay;
    await_products<1>(y);
    UNROLL for (int i = 0; i < 4 * TOKEN_TILES; ++i) y[i / 4][i % 4] *=
        factors_of(in.factors, i / 4, i % 4).read;
    await_products<0>(u), pin(state);

    Fragment written[TOKENS / 16], stored[TOKENS / 16];
    make_operand<T>(written, [&](int t, int c) { return u[t][c]; });
    const Descriptor weights(SquareTile{in.triangles().base + SquareTile::BYTES});
    pin(y);
    begin_products();
    UNROLL for (int step = 0; step < TOKENS / 16; ++step) {
      wgmma<T, true, true>(y, written[step], weights.advanced(depth_offset<SquareTile>(step)));
    }
    commit_products();
    make_operand<T>(stored,
                    [&](int t, int c) { return u[t][c] * factors_of(in.factors, t, c).store; });
    start_multiply<T>(state, stored, in.keys());
    await_products<1>(y);
    to_fragments<T>(values, y);
    UNROLL for (int step = 0; step < TOKENS / 16; ++step) {
      store_matrices_transposed(values[step], own_values(in.values(), warp, step));
    }
    await_products<0>(state);
    shared.ring.release(n);
  }
  own.write(state, warp);
}

template <class T> DEVICE void hopper_carry(const DeltaParams &p) {
  extern __shared__ __align__(1024) char bytes[];
  Shared &shared = *reinterpret_cast<Shared *>(bytes);
  const Carried own{p};
  if (threadIdx.x == 0) shared.ring.init(4);
  __syncthreads();
  await_previous_kernel();
  const Span span(p.members, own.seq);
  if (span.count <= p.short_len) return;
  if (warp_id() < 4)
    produce(own, span, shared);
  else
    consume<T>(own, span, shared);
}

CHUNK_KERNEL(hopper_carry, f16, 2 * CHUNK_THREADS, 1)
CHUNK_KERNEL(hopper_carry, bf16, 2 * CHUNK_THREADS, 1)
