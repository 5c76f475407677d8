// Puts a matrix's columns in another order, for a weight whose own were sorted by group.
//
// Contract: column i of the result is column order[i] of x. `order` is a permutation that the host
// has made, so it needs no bound.
// Tiling: a thread moves one element.
#include "abi_linear.cuh"
#include "common/index.cuh"
#include "common/sync.cuh"

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    gather_columns(const __grid_constant__ GatherParams p) {
  const uint64_t index = uint64_t(blockIdx.x) * MAP_THREADS + threadIdx.x;
  const uint64_t row = divide(index, p.width), column = index - row * p.width.value;
  await_previous_kernel();
  if (index >= p.count) return;
  const Address from =
      row_address(p.x, row) + global<uint32_t>(p.order, column) * p.x.column_stride;
  with_dtype(p.dtype, [&](auto zero) {
    global<decltype(zero)>(p.out, index) = global<decltype(zero)>(from);
  });
}
