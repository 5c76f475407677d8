// Completes a step's metadata from the sampler's results, so that the step can be launched before
// the host has read them.
//
// Contract: each amendment counts its sequence's accepted proposals in the first source, and writes
// the value that it has for that number, or the token that the value points to. The host has made
// every index, so none needs a bound.
// Tiling: a thread writes one word.
#include "abi_amend.cuh"
#include "common/index.cuh"
#include "common/sync.cuh"

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    amend(const __grid_constant__ AmendParams p) {
  const uint32_t index = blockIdx.x * MAP_THREADS + threadIdx.x;
  await_previous_kernel();
  if (index >= p.count) return;
  const Amendment &own = global<Amendment>(p.amendments, index);
  uint32_t accepted = 0;
  for (uint32_t next = 1; next <= own.run.proposed; ++next) {
    const uint32_t row = next < own.run.proposed ? own.run.first_inner + next : own.run.last;
    accepted += global<uint32_t>(p.sources[0], row * p.row_words + 1) != REJECTED_BITS;
  }
  const uint32_t value = own.values[accepted];
  global<uint32_t>(p.words, own.to) =
      own.source ? global<uint32_t>(p.sources[own.source - 1], value) : value;
}
