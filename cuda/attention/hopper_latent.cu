// Latent attention, with wgmma (sm_90a).
//
// Contract: as latent.cu, but a mask must be the same for all queries, as a padding mask is.
// Tiling: a block has 64 rows and two buffers of 64 keys. One warpgroup copies.
// The output is too wide for one warpgroup's registers, so two share it: the left one also
// does Q K^T and the softmax, and hands the probabilities to the right one through shared memory.
#include "attention/hopper_fetch.cuh"
#include "attention/online_softmax.cuh"
#include "attention/results.cuh"
#include "common/wgmma.cuh"

template <class Shape> struct Shared {
  using QueryTile = Tile<Shape::ROWS, Shape::KEY_DIM>;
  using KeyTile = Tile<Shape::KEYS, Shape::KEY_DIM>;
  static constexpr int STEPS = Shape::KEYS / 16;

  char query_bytes[QueryTile::BYTES];
  char key_bytes[Shape::STAGES][KeyTile::BYTES];
  // A thread of the right warpgroup reads what the same thread of the left one wrote.
  union {
    uint4 probabilities[STEPS][WARPGROUP];
    ExpSum totals[2][WARPGROUP];
  };
  float2 factors[WARPGROUP];
  Barrier handed, taken;
  Ring<Shape::STAGES> keys;

  DEVICE QueryTile query_tile() { return {shared_address(query_bytes)}; }
  DEVICE KeyTile key_tile(uint32_t n) { return {shared_address(key_bytes[n % Shape::STAGES])}; }
};

template <class T, bool FP8, class Shape>
DEVICE void produce(const HopperParams &params, const Work &work, Shared<Shape> &shared) {
  const AttentionParams &p = params.attention;
  const HeadSource source{p.keys, params.key_map, work.kv_head, 0, p.key_dim};
  static_assert(Shape::ROWS == 64 && Shape::KEYS == 64);
  const int first_row = 16 * warp_id(), row = first_row + lane_id() % 16;
  KeyPlace place(p, work, work.first_key + row);
  // Q arrives with the first K.
  copy_rows_async<16>(shared.query_tile(), first_row, query_row(p, work, row), 0, p.key_dim);
#pragma unroll 1
  for (int n = 0; n < work.key_tiles(Shape::KEYS); ++n) {
    const KeyPlace next(p, work, work.first_key + (n + 1) * Shape::KEYS + row);
    fetch_keys<T, FP8>(params, source, place, shared.keys, n, shared.key_tile(n));
    place = next;
  }
  commit_copies();
  await_copies<0>();
}

template <class T, class Shape, bool ADJUSTED, bool LEFT>
DEVICE void consume(const AttentionParams &p, const Work &work, Shared<Shape> &shared) {
  constexpr int STEPS = Shared<Shape>::STEPS, COLUMNS = Shape::VALUE_DIM / 2, STRIP = 128;
  constexpr int FIRST_COLUMN = LEFT ? 0 : COLUMNS;
  const int thread = threadIdx.x % WARPGROUP, first_row = warp_id() % 4 * 16;
  OnlineSoftmax<ADJUSTED> softmax;
  float out[COLUMNS / STRIP][STRIP / 8][4] = {};
  const int tiles = work.key_tiles(Shape::KEYS);

#pragma unroll 1
  for (int n = 0; n < tiles; ++n) {
    Fragment probabilities[STEPS];
    bool moved;
    shared.keys.await_full(n);
    if constexpr (LEFT) {
      float scores[Shape::KEYS / 8][4];
      start_multiply_transposed<T, Shape::KEY_DIM>(scores, shared.query_tile(), shared.key_tile(n));
      const int key = work.first_key + n * Shape::KEYS;
      const auto adjustments = softmax.template adjustments<Shape::KEYS, false>(p, work, key);
      await_products<0>(scores);
      moved = softmax.step(p, work, first_row, key, scores, adjustments);
      to_fragments<T>(probabilities, scores);
      shared.taken.wait(~n & 1);
      UNROLL for (int s = 0; s < STEPS; ++s) {
        const Fragment &f = probabilities[s];
        shared.probabilities[s][thread] = {f[0], f[1], f[2], f[3]};
      }
      shared.factors[thread] = {softmax.factor[0], softmax.factor[1]};
      shared.handed.arrive();
    } else {
      shared.handed.wait(n & 1);
      UNROLL for (int s = 0; s < STEPS; ++s) {
        const uint4 words = shared.probabilities[s][thread];
        Fragment &f = probabilities[s];
        f[0] = words.x, f[1] = words.y, f[2] = words.z, f[3] = words.w;
      }
      const float2 factors = shared.factors[thread];
      softmax.factor[0] = factors.x, softmax.factor[1] = factors.y;
      moved = __any_sync(ALL_LANES, factors.x != 1.f || factors.y != 1.f);
      shared.taken.arrive();
    }

    if (moved) {
      UNROLL for (auto &strip : out) rescale(strip, softmax.factor);
    }
    UNROLL for (auto &strip : out) pin(strip);
    UNROLL for (int s = 0; s < COLUMNS / STRIP; ++s) {
      auto values = shared.key_tile(n);
      values.base += (FIRST_COLUMN + s * STRIP) / PANEL_COLUMNS * values.PANEL_BYTES;
      start_multiply<T>(out[s], probabilities, values);
    }
    UNROLL for (auto &strip : out) await_products<0>(strip);
    shared.keys.release(n);
  }

  ExpSum totals[2];
  if constexpr (LEFT) {
    softmax.totals(p, totals);
    shared.taken.wait(~tiles & 1);
    shared.totals[0][thread] = totals[0], shared.totals[1][thread] = totals[1];
    shared.handed.arrive();
  } else {
    shared.handed.wait(tiles & 1);
    totals[0] = shared.totals[0][thread], totals[1] = shared.totals[1][thread];
  }
  UNROLL for (int s = 0; s < COLUMNS / STRIP; ++s) {
    store_accumulator<T, true>(p, work, first_row, FIRST_COLUMN + s * STRIP, out[s], totals);
  }
}

template <class T, class Shape, bool ADJUSTED, bool FP8>
DEVICE void hopper_latent(const HopperParams &params) {
  const AttentionParams &p = params.attention;
  static_assert(sizeof(Shared<Shape>) <= Shape::SHARED_BYTES);
  extern __shared__ __align__(1024) char bytes[];
  auto &shared = *reinterpret_cast<Shared<Shape> *>(bytes);
  if (threadIdx.x == 0) {
    shared.keys.init(8);
    shared.handed.init(WARPGROUP);
    shared.taken.init(WARPGROUP);
  }
  __syncthreads();
  const Work work = await_work(p, Shape::ROWS, Shape::KEYS);
  if (work.rows <= 0) return;

  const int warpgroup = warp_id() / 4;
  if (warpgroup == 0) {
    RegisterSplit<2>::become_producer();
    produce<T, FP8>(params, work, shared);
  } else {
    RegisterSplit<2>::become_consumer();
    if (warpgroup == 1)
      consume<T, Shape, ADJUSTED, true>(p, work, shared);
    else
      consume<T, Shape, ADJUSTED, false>(p, work, shared);
  }
}

#define HOPPER_LATENT(...) ATTENTION_KERNELS(hopper_latent, HopperParams, 1, __VA_ARGS__)
HOPPER_LATENT_TILINGS(HOPPER_LATENT)
