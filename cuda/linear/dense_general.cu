// A dense linear layer in f32 arithmetic on any GPU, where cuBLAS won't do: it can't follow a
// `RowMap`, nor keep to one order of sums.
//
// Contract: as few.cuh without a norm, with or without a `RowMap`, for x in f32. The weight has the
// result's dtype, and any number of columns.
// Tiling: a block has a tile of up to GENERAL_TOKENS tokens, and each warp one output. Its lanes
// take turns at the columns.
#include "common/reduce.cuh"
#include "linear/row_map.cuh"

template <class T> DEVICE void dense_general(const LinearParams &p) {
  const MappedTile tile = p.map.tiles ? MappedTile(p.map) : MappedTile(p, GENERAL_TOKENS);
  await_previous_kernel();
  const int row = tile.row_block * (GENERAL_THREADS / WARP) + warp_id();
  if (tile.tokens == 0 || row >= p.rows) return;
  // Lane t gets token t's.
  const auto product = [&](bool up) {
    const Address weights = weight_address(p, row, 1, up) + tile.offset(p, up);
    float sums[GENERAL_TOKENS] = {}, own = 0.f;
    for (int column = lane_id(); column < p.columns; column += WARP) {
      const float weight = to_f32(global<T>(weights, column));
      UNROLL for (int t = 0; t < GENERAL_TOKENS; ++t) {
        if (t < tile.tokens)
          sums[t] += weight * global<float>(p.x + (tile.first_token + t) * p.x_stride, column);
      }
    }
    UNROLL for (int t = 0; t < GENERAL_TOKENS; ++t) {
      const float sum = lanes_sum(sums[t]);
      if (lane_id() == t) own = sum;
    }
    return own;
  };
  const float gate = product(false), up = is_gated(p) ? product(true) : 1.f;
  const int token = tile.first_token + lane_id();
  if (lane_id() >= tile.tokens) return;
  if (p.map.tiles)
    tile.write<T>(p, token, row, gate, up);
  else
    Output<T>(p, token, row).write(p, token, row, gate, up);
}

#define KERNEL(T)                                                                                  \
  extern "C" __global__ void __launch_bounds__(GENERAL_THREADS)                                    \
      dense_general_##T(const __grid_constant__ LinearParams params) {                             \
    dense_general<T>(params);                                                                      \
  }
KERNEL(f32)
KERNEL(f16)
KERNEL(bf16)
