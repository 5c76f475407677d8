// Ordering between kernels, and between the blocks of a cluster. Before sm_90 there are neither
// overlapping launches nor clusters, and these do nothing.
#pragma once
#include "common/numeric.cuh"

// A kernel may start while the one before it still runs, so each calls this before it touches
// memory that the other might write. No pointer in this project is `__restrict__`: that would let a
// load move above the wait.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // Only now, so that the next kernel may read early whatever was ready before this one.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts to bring an aligned range into the L2 cache. This may come before the wait: it
// yields no value, so it can't see a stale one.
DEVICE void prefetch_to_l2(Address address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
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
