// A linear layer for a few tokens, with its bias, residual or SwiGLU (sm_80).
//
// Contract: out = W x + bias + residual, or silu(W x) * (U x), in f16 or bf16. Rows of x and of a
// dense weight are 16-byte aligned.
// Tiling: a block has TILES tiles of 16 weight rows and up to 8 TOKEN_TILES tokens; gated, half of
// its rows are the gate's and half are up's. Its warps take turns at records along the columns,
// which go from memory straight into the tensor cores' left operand, and add up at the end.
#include "common/mma.cuh"
#include "common/sync.cuh"
#include "linear/epilogue.cuh"
#include "linear/formats.cuh"

constexpr int WARPS = LINEAR_THREADS / WARP;

// DEPTH is how many records of each tile a warp has in flight.
template <class T, class Record, int TILES, int TOKEN_TILES, int DEPTH>
DEVICE void product(const LinearParams &p) {
  constexpr int PIECES = Record::COLUMNS / 32;
  const bool gated = p.weights[1];
  const int outputs = TILES * TILE_ROWS >> gated, first_output = blockIdx.x / p.splits * outputs;
  const int warp = warp_id(), lane = lane_id(), group = lane / 4, first_column = lane % 4 * CHUNK;
  const int first_token = blockIdx.x % p.splits * 8 * TOKEN_TILES;
  const int records = ceil_div(p.columns, Record::COLUMNS);

  Address weight_at[TILES][2], x_at[TOKEN_TILES];
  UNROLL for (int i = 0; i < 2 * TILES; ++i) {
    weight_at[i / 2][i % 2] = weight_address<Record>(p, first_output, outputs, 8 * i + group);
  }
  UNROLL for (int n = 0; n < TOKEN_TILES; ++n) {
    x_at[n] = p.x + min(first_token + 8 * n + group, p.tokens - 1) * p.x_stride;
  }
  const auto column_of = [&](int record, int piece) {
    return record * Record::COLUMNS + 32 * piece + first_column;
  };
  const auto load_weights = [&](Record(&tiles)[TILES], int record) {
    UNROLL for (int t = 0; t < TILES; ++t) {
      if constexpr (Record::PACKED) {
        if (record < records) tiles[t].load(weight_at[t][0] + record * Record::BYTES, lane);
      } else {
        UNROLL for (int i = 0; i < 2 * PIECES; ++i) {
          const int half = i / PIECES, column = column_of(record, i % PIECES);
          uint4 &piece = tiles[t].pieces[half][i % PIECES] = {};
          if (column < p.columns) piece = stream_16_bytes(weight_at[t][half] + 2 * column);
        }
      }
    }
  };
  uint4 x[PIECES][TOKEN_TILES];
  const auto load_x = [&](int record, int piece) {
    const int column = column_of(record, piece);
    UNROLL for (int n = 0; n < TOKEN_TILES; ++n) {
      x[piece][n] = {};
      if (column < p.columns) x[piece][n] = load_16_bytes(x_at[n] + 2 * column);
    }
  };
  if (!p.weights_settled) await_previous_kernel();
  Record ring[DEPTH][TILES];
  UNROLL for (int d = 0; d < DEPTH; ++d) load_weights(ring[d], warp + d * WARPS);
  if (p.weights_settled) await_previous_kernel();
  UNROLL for (int piece = 0; piece < PIECES; ++piece) load_x(warp, piece);

  float sums[TOKEN_TILES][TILES][4] = {};
#pragma unroll 1
  for (int first = warp; first < records; first += DEPTH * WARPS) {
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      const int record = first + d * WARPS;
      if (record >= records) break;
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        UNROLL for (int step = 0; step < 2 * TILES; ++step) {
          const int t = step % TILES, second = step / TILES;
          Fragment a;
          fragment_of(a, ring[d][t], 2 * piece + second);
          UNROLL for (int n = 0; n < TOKEN_TILES; ++n) {
            const uint4 &b = x[piece][n];
            mma<T>(sums[n][t], a, second ? b.z : b.x, second ? b.w : b.y);
          }
        }
        load_x(record + WARPS, piece);
      }
      load_weights(ring[d], record + DEPTH * WARPS);
    }
  }

  constexpr int TOKENS = 8;
  __shared__ float sums_of_warp[WARPS][TOKENS][TILES * TILE_ROWS + 4];
  UNROLL for (int n = 0; n < TOKEN_TILES; ++n) {
    if (n > 0) __syncthreads();
    UNROLL for (int i = 0; i < 4 * TILES; ++i) {
      const int token = 2 * (lane % 4) + i % 2;
      sums_of_warp[warp][token][i / 2 * 8 + group] = sums[n][i / 4][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TOKENS * outputs; i += LINEAR_THREADS) {
      const int local_token = i >> (__ffs(outputs) - 1), local = i & (outputs - 1);
      const int token = first_token + 8 * n + local_token, row = first_output + local;
      if (token >= p.tokens || row >= p.rows) continue;
      const auto total = [&](int at) {
        float sum = 0.f;
        UNROLL for (int w = 0; w < WARPS; ++w) sum += sums_of_warp[w][local_token][at];
        return sum;
      };
      const float y = gated ? silu(total(local)) * total(local + outputs)
                            : total(local) + bias_and_residual<T>(p, token, row);
      write_output<T>(p, token, row, y);
    }
  }
}

#define PRODUCT_KERNEL(T, FORMAT, TILES, TOKENS, DEPTH, RESIDENT)                                  \
  extern "C" __global__ void __launch_bounds__(LINEAR_THREADS, RESIDENT)                           \
      product_##T##_##FORMAT##_##TILES##_##TOKENS(const __grid_constant__ LinearParams params) {   \
    product<T, FORMAT<T>, TILES, TOKENS / 8, DEPTH>(params);                                       \
  }
#define PRODUCT(...) PRODUCT_KERNEL(f16, __VA_ARGS__) PRODUCT_KERNEL(bf16, __VA_ARGS__)
PRODUCT_TILINGS(PRODUCT)
