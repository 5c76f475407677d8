// Ordering between kernels, warps and the blocks of a cluster. Before sm_90 there is neither
// programmatic dependent launch (PDL) nor are there clusters, and their functions do nothing.
#pragma once
#include "common/numeric.cuh"

// Lets the next kernel start once there is room for it.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel may start while earlier ones still run, so each calls this before it touches memory that
// they might write. No pointer here is `__restrict__`: that would let a load move above the wait.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  // The next kernel is released only after the wait, so that it may read early whatever this kernel
  // has waited for.
  release_next_kernel();
}

constexpr int LINE_BYTES = 128;

// Starts to bring a line into the L2 cache. This may come before the wait: it yields no value, so
// it can't see a stale one.
DEVICE void prefetch_line(Address address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Barriers among some of a block's threads. Number 0 is __syncthreads'.
DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts this block in, and tells all of its threads whether it is the last of `blocks`. That one
// sees what the others wrote before they arrived, and leaves the counter at zero again.
DEVICE bool is_last_to_arrive(Address counter, uint32_t blocks) {
  uint32_t before = UINT32_MAX;
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
  }
  return __syncthreads_or(before == blocks - 1);
}

// Announces that this block runs, and so that its shared memory may be written.
DEVICE void cluster_announce() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;");
#endif
}

DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

DEVICE void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
  cluster_wait();
}

// The same shared variable in another block of the cluster.
template <class T> DEVICE T *in_block(T *variable, int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T *>(__cluster_map_shared_rank(variable, rank));
#else
  return variable;
#endif
}
