// What the two GEMV kernels share.
//
// Each warp streams its weights through a ring of its own in shared memory, and the rings fill
// while the previous kernel still runs. Unlike loads into registers, they don't depend on the L1
// cache, which an attention kernel leaves at its smallest.
//
// A multiprocessor holds two blocks, of this launch and of the next: see `Grid::paired`.
#pragma once
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "common/vec.cuh"
#include "linear/early_weights.cuh"
#include "linear/epilogue.cuh"

constexpr int WARPS = VECTOR_THREADS / WARP;

// A block's even share of the outputs, with one thread for each output. Its weight rows come in
// units of UNIT rows, and gated, runs of RUN rows of the gate and of up alternate.
template <int UNIT, int RUN> struct BlockShare {
  const LinearParams &p;
  const bool gated = is_gated(p);
  int first_output, outputs, first_unit, units;

  DEVICE explicit BlockShare(const LinearParams &p, uint32_t block = blockIdx.x,
                             uint32_t blocks = gridDim.x)
      : p(p) {
    const int grain = gated ? RUN : UNIT, grains = ceil_div(p.rows, grain);
    const int each = grains / blocks, extra = grains % blocks;
    const int whole_outputs = (each + (block < extra)) * grain;
    first_output = (block * each + min(int(block), extra)) * grain;
    outputs = min(whole_outputs, p.rows - first_output);
    first_unit = (first_output << gated) / UNIT, units = (whole_outputs << gated) / UNIT;
  }

  DEVICE bool has_output() const { return int(threadIdx.x) < outputs; }

  template <class T> DEVICE Output<T> output() const {
    return has_output() ? Output<T>(p, 0, first_output + threadIdx.x) : Output<T>();
  }

  // `product(i)` is that of the block's weight row i, and `write(output, product, up)` the
  // epilogue.
  template <class Product, class Write> DEVICE void finish(Product product, Write write) const {
    if (!has_output()) return;
    const int row = threadIdx.x + (gated ? threadIdx.x / RUN * RUN : 0);
    write(first_output + threadIdx.x, product(row), gated ? product(row + RUN) : 1.f);
  }
};

// RMSNorm's factor, from each warp's sum of squares.
DEVICE float norm_factor(const NormWeight &norm, int columns,
                         const float (&squares_of_warp)[WARPS]) {
  float quarters[4] = {};
  UNROLL for (int i = 0; i < WARPS; ++i) quarters[i % 4] += squares_of_warp[i];
  const float squares = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
  return inverse_rms(squares, columns, norm.eps);
}

#define ONE_TOKEN_KERNEL(NAME, PARAMS, ...)                                                        \
  extern "C" __global__ void __launch_bounds__(VECTOR_THREADS, 2)                                  \
      NAME(const __grid_constant__ PARAMS params) {                                                \
    __VA_ARGS__(params);                                                                           \
  }
