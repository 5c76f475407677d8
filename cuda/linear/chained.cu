// A packed linear layer for a few tokens, with its norm, and with the bits that norm.cu and
// packed_batch.cuh give them (sm_80).
//
// Contract: as few.cuh, but weights are rounded to T. The columns are summed in `teams` chains,
// each in the order of the columns. A row has up to CHAINED_NORM_COLUMNS if it is normalised.
// Tiling: a block has an even share of the tiles of 16 rows, and all of x in shared memory. A warp
// has one chain of one tile; gated, the gate's and up's tiles alternate. It streams that through a
// ring of its own, which fills while the previous kernel still runs.
#include "formats/scales.cuh"
#include "linear/one_token.cuh"
#include "linear/weight_ring.cuh"

static_assert(CHAINED_NORM_COLUMNS == VECTOR_THREADS * NORM_PACKS * CHUNK);

// Its rows are padded with zeros to whole blocks, and then so that they spread over the banks.
struct StagedTokens {
  uint32_t base;
  int chunks;

  DEVICE uint32_t at(int token, int chunk) const {
    return base + 16 * (token * (chunks + 1) + chunk);
  }

  DEVICE void copy(const LinearParams &p) const {
#pragma unroll 1
    for (int token = 0; token < p.tokens; ++token) {
      for (int i = threadIdx.x; i < chunks; i += VECTOR_THREADS)
        copy_chunk_async(at(token, i), p.x + token * p.x_stride + 16 * i, i * CHUNK < p.columns);
    }
    commit_copies();
    await_copies<0>();
  }

  // The threads share out a row as norm.cu's do, and so sum its squares in the same order.
  template <class T> DEVICE void normalize(const LinearParams &p) const {
    using Values = Pack<T, CHUNK>;
    __shared__ float of_warp[FEW_TOKENS][WARPS];
    const int packs = p.columns / CHUNK, fewest = max(ceil_div(packs, NORM_PACKS), min(packs, 4));
    const int threads_log2 = 32 - __clz(fewest - 1), threads = 1 << threads_log2;
    const int own = threadIdx.x & (threads - 1);
#pragma unroll 1
    for (int first = 0; first < p.tokens; first += VECTOR_THREADS >> threads_log2) {
      const int token = first + (threadIdx.x >> threads_log2);
      const bool exists = token < p.tokens;
      Values x[NORM_PACKS] = {}, weight[NORM_PACKS] = {};
      UNROLL for (int i = 0; i < NORM_PACKS; ++i) {
        const int pack = own + i * threads;
        if (!exists || pack >= packs) continue;
        x[i] = Values::load(p.x + token * p.x_stride + 16 * pack);
        weight[i] = Values::load(p.norm.data + 16 * pack);
      }
      float squares = 0.f;
      UNROLL for (int i = 0; i < NORM_PACKS * CHUNK; ++i) squares =
          fmaf(x[i / CHUNK][i % CHUNK], x[i / CHUNK][i % CHUNK], squares);
      UNROLL for (Values &pack : x) pack.forget_unpacked();
      squares = lanes_sum(squares, min(threads, WARP));
      if (threads > WARP) {
        if (exists && lane_id() == 0) of_warp[token][own / WARP] = squares;
        __syncthreads();
        squares = lanes_sum(exists && lane_id() < threads / WARP ? of_warp[token][lane_id()] : 0.f);
      }
      const float scale = inverse_rms(squares, p.columns, p.norm.eps);
      UNROLL for (int i = 0; i < NORM_PACKS; ++i) {
        const Values y =
            Values::of([&](int j) { return x[i][j] * scale * (weight[i][j] + p.norm.offset); });
        if (exists && own + i * threads < packs)
          store_chunk(at(token, own + i * threads), reinterpret_cast<const uint4 &>(y));
      }
    }
    const int token = threadIdx.x / WARP, padding = packs + lane_id();
    if (token < p.tokens && padding < chunks) store_chunk(at(token, padding), {});
  }
};

template <class T, class Codes> DEVICE void chained(const LinearParams &p) {
  extern __shared__ __align__(128) char declared[];
  char *const codebook = held(declared);
  const int warp = warp_id(), lane = lane_id(), chains = p.teams;
  const int unit = warp / chains, chain = warp - unit * chains;
  const BlockShare<TILE_ROWS, TILE_ROWS> share(p);
  const int blocks = ceil_div(p.columns, BLOCK_COLUMNS), first_block = blocks * chain / chains;
  const int end_block = unit < share.units ? blocks * (chain + 1) / chains : first_block;
  const int own_unit = share.first_unit + unit;
  const Address tile = (own_unit & share.gated ? p.weights[1] : p.weights[0]) +
                       (own_unit >> share.gated) * p.weight_strides[0];
  const StagedTokens tokens{shared_address(codebook) + p.sums_at, blocks * BLOCK_COLUMNS / CHUNK};

  WeightRing ring(p, codebook + p.layout.codebook_bytes, warp);
  ring.hold_barriers();
  int next_block = first_block;
  const auto fetch = [&](int stage) {
    ring.fetch(stage, {p, tile, next_block * p.layout.bytes}, next_block < end_block);
    ++next_block;
  };
  const ScalePlaces places(p.layout);
  await_weights(p, USUAL_YIELD_NS);
  fill_ring(p, ring.stages(), fetch, [&] { stage_codebook<Codes>(p.layout, codebook); });
  const Output<T> first_addends = share.output<T>();
  p.norm.data ? tokens.normalize<T>(p) : tokens.copy(p);
  __syncthreads();

  float sums[4] = {};
  uint32_t x = tokens.at(min(lane % 8, p.tokens - 1), first_block * WARP + lane / 8);
#pragma unroll 1
  for (int block = first_block; block < end_block; ++block, x += 2 * BLOCK_COLUMNS) {
    const char *const at = ring.front();
    const HalfScales<T, Codes> scales({p.layout, at, places, p.columns - block * BLOCK_COLUMNS});
    UNROLL for (int record = 0; record < 4; ++record) {
      const Codes codes({at + p.layout.codes_at[record], p.layout, codebook});
      if (record == 3) fetch(ring.pop());
      UNROLL for (int first = 0; first < 4; first += 2) {
        Fragment a[2], b;
        scales.decode(a, codes, record, first);
        load_matrices(b, x + 2 * (record * RECORD_COLUMNS + 16 * first));
        mma<T>(sums, a[0], b[0], b[1]);
        mma<T>(sums, a[1], b[2], b[3]);
      }
    }
  }

  // The sums take the place of x.
  __syncthreads();
  const auto of_warp = reinterpret_cast<float(*)[FEW_TOKENS][TILE_ROWS]>(codebook + p.sums_at);
  UNROLL for (int i = 0; i < 4; ++i) of_warp[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] =
      sums[i];
  __syncthreads();
#pragma unroll 1
  for (int token = 0; token < p.tokens; ++token) {
    const auto total = [&](int row) {
      const int first = row / TILE_ROWS * chains;
      float sum = of_warp[first][token][row % TILE_ROWS];
      for (int other = 1; other < chains; ++other)
        sum += of_warp[first + other][token][row % TILE_ROWS];
      return sum;
    };
    share.finish(total, [&](int row, float product, float up) {
      (token ? Output<T>(p, token, row) : first_addends).write(p, token, row, product, up);
    });
  }
}

#define KERNELS(CODES)                                                                             \
  ONE_TOKEN_KERNEL(chained_f16_##CODES, LinearParams, chained<f16, CODES>)                         \
  ONE_TOKEN_KERNEL(chained_bf16_##CODES, LinearParams, chained<bf16, CODES>)
EACH_CODES(KERNELS)
