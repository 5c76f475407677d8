// Adds up the blocks of packed_batch.cuh that shared out the columns, on a GPU without clusters.
//
// Contract: as few.cuh without a norm, with the products taken from `partial_sums`.
// Tiling: the grid is that of the launch before. See tile_sums.cuh.
#include "linear/tile_sums.cuh"

extern "C" __global__ void __launch_bounds__(MAX_BATCH_WARPS *WARP)
    join(const __grid_constant__ LinearParams p) {
  const TileShare share(p, p.block_rows, p.block_tokens);
  const auto sums_of = [&](int split) { return share.partial_sums(p, split); };
  await_previous_kernel();
  if (p.dtype == DTYPE_F16)
    share.write<f16, 4>(p, [] {}, sums_of);
  else
    share.write<bf16, 4>(p, [] {}, sums_of);
}
