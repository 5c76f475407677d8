// Barriers in shared memory that count threads and copies (sm_80). Counting bytes needs sm_90.
#pragma once
#include "common/tile.cuh"

#if __CUDA_ARCH__ >= 900
#define BARRIER_WAIT "try_wait"
#else
#define BARRIER_WAIT "test_wait"
#endif

struct Barrier {
  uint64_t state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once all of this thread's asynchronous copies so far have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // Makes the phase wait for this many bytes of boxes too. It comes before this thread's arrival.
  DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  DEVICE void wait(uint32_t parity) {
    asm volatile("{\n.reg .pred done;\n"
                 "again: mbarrier." BARRIER_WAIT ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// True in one lane of the warp, which must be whole (sm_90).
DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected;
}

// Lets TMA see the barriers that this thread has initialised (sm_90).
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// What is read only once should leave the L2 cache first, and not displace what the next layer uses
// again (sm_80).
DEVICE uint64_t eviction_policy(bool read_once) {
  uint64_t policy;
  if (read_once)
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Has TMA bring a multiple of 16 bytes, and arrives at `landed` expecting them (sm_90).
// The whole warp calls this, with the same arguments. A branch to one lane would stop the compiler
// from keeping the caller's counters in uniform registers.
//
// The destination is `shared::cta`. For `shared::cluster`, ptxas has sm_120 call a routine of the
// driver, which then reserves gigabytes of the GPU's memory for its stack.
DEVICE void copy_bytes_async(uint32_t to, Address from, uint32_t bytes, Barrier &landed,
                             uint64_t policy, bool wanted = true) {
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\n"
               "setp.ne.and.u32 one, %5, 0, one;\n"
               "@one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
               "@one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;\n}" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(policy),
               "r"(uint32_t(wanted))
               : "memory");
}

// Whether the caller is the last of `arrivals` at a counter in shared memory, which is then zero
// again.
DEVICE bool count_arrival(uint32_t *counter, uint32_t arrivals) {
  return atomicInc(counter, arrivals - 1) == arrivals - 1;
}
