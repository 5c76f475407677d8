// Reading weights while the previous kernel still runs: see `Grid::paired`.
#pragma once
#include "abi_linear.cuh"
#include "common/sync.cuh"

// Waits for the previous kernel only if that may be writing the weights.
DEVICE void await_weights(const LinearParams &p, uint32_t yield_ns = 0) {
  const Address norm = blockIdx.x == 0 ? p.norm.data : blockIdx.x == 1 ? p.norm_add.norm.data : 0;
  if (norm && threadIdx.x * LINE_BYTES < 2 * p.columns)
    prefetch_line(norm + threadIdx.x * LINE_BYTES);
  if (!p.weights_settled) return await_previous_kernel();
  release_next_kernel();
  if (__CUDA_ARCH__ >= 900 && yield_ns) __nanosleep(yield_ns);
}

// A block starts at about the time when the previous kernel loads its x. A short delay keeps that
// load from queueing behind this kernel's weights.
constexpr uint32_t USUAL_YIELD_NS = 400;

// Calls `fetch` for each stage and then `meanwhile`, and waits for the previous kernel if
// `await_weights` hasn't.
template <class Fetch, class Work>
DEVICE void fill_ring(const LinearParams &p, int stages, Fetch fetch, Work meanwhile) {
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) fetch(stage);
  meanwhile();
  if (p.weights_settled) await_previous_kernel();
}
