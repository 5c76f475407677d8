// A dense linear layer for a few tokens (sm_80).
//
// Contract: the result that epilogue.cuh describes, in f16 or bf16. Rows of x and of a dense weight
// are 16-byte aligned.
// Tiling: a block has 16 weight rows and PRODUCT_TOKENS tokens; gated, half of its rows are the
// gate's and half are up's. Its warps take turns at runs of columns, which go from memory straight
// into the tensor cores' left operand, and add up at the end. Of every 32 columns a lane takes
// eight neighbours, from the weight and from x alike, so that nothing needs a shuffle.
#include "common/mma.cuh"
#include "common/sync.cuh"
#include "linear/epilogue.cuh"

constexpr int WARPS = PRODUCT_THREADS / WARP;
// A run has PIECES times 32 columns, and a warp has DEPTH runs in flight.
constexpr int PIECES = 2, DEPTH = 2;

template <class T> DEVICE void product(const LinearParams &p) {
  const int outputs = TILE_ROWS >> is_gated(p), first_output = blockIdx.x * outputs;
  const int warp = warp_id(), lane = lane_id(), group = lane / 4, first_column = lane % 4 * CHUNK;
  const int runs = ceil_div(p.columns, 32 * PIECES);

  const Address weight_at[2] = {weight_address(p, first_output, outputs, group),
                                weight_address(p, first_output, outputs, group + 8)};
  const Address x_at = p.x + min(group, p.tokens - 1) * p.x_stride;
  const auto column_of = [&](int run, int piece) {
    return 32 * (run * PIECES + piece) + first_column;
  };
  uint4 ring[DEPTH][2][PIECES], x[PIECES];
  const auto load_weights = [&](int d, int run) {
    UNROLL for (int i = 0; i < 2 * PIECES; ++i) {
      const int half = i / PIECES, column = column_of(run, i % PIECES);
      uint4 &piece = ring[d][half][i % PIECES] = {};
      if (column < p.columns) piece = stream_16_bytes(weight_at[half] + 2 * column);
    }
  };
  const auto load_x = [&](int run, int piece) {
    const int column = column_of(run, piece);
    x[piece] = {};
    if (column < p.columns) x[piece] = load_16_bytes(x_at + 2 * column);
  };
  if (!p.weights_settled) await_previous_kernel();
  UNROLL for (int d = 0; d < DEPTH; ++d) load_weights(d, warp + d * WARPS);
  if (p.weights_settled) await_previous_kernel();
  UNROLL for (int piece = 0; piece < PIECES; ++piece) load_x(warp, piece);

  float sums[4] = {};
#pragma unroll 1
  for (int first = warp; first < runs; first += DEPTH * WARPS) {
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      const int run = first + d * WARPS;
      if (run >= runs) break;
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const uint4 &upper = ring[d][0][piece], &lower = ring[d][1][piece], &b = x[piece];
        mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
        load_x(run + WARPS, piece);
      }
      load_weights(d, run + DEPTH * WARPS);
    }
  }

  __shared__ float sums_of_warp[WARPS][PRODUCT_TOKENS][TILE_ROWS + SUMS_PADDING];
  UNROLL for (int i = 0; i < 4; ++i) {
    sums_of_warp[warp][2 * (lane % 4) + i % 2][i / 2 * 8 + group] = sums[i];
  }
  __syncthreads();
  const int token = threadIdx.x >> (__ffs(outputs) - 1), local = threadIdx.x & (outputs - 1);
  const int row = first_output + local;
  if (token >= p.tokens || row >= p.rows) return;
  const auto total = [&](int at) {
    float sum = 0.f;
    UNROLL for (int w = 0; w < WARPS; ++w) sum += sums_of_warp[w][token][at];
    return sum;
  };
  const Output<T> output(p, token, row);
  output.write(p, token, row, total(local), is_gated(p) ? total(local + outputs) : 1.f);
}

#define PRODUCT_KERNEL(T)                                                                          \
  extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS, 3)                                 \
      product_##T##_Dense(const __grid_constant__ LinearParams params) {                           \
    product<T>(params);                                                                            \
  }
PRODUCT_KERNEL(f16)
PRODUCT_KERNEL(bf16)
