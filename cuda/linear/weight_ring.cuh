// A warp's own queue of packed blocks in shared memory (sm_80). No other warp waits for it.
#pragma once
#include "abi_linear.cuh"
#include "common/barrier.cuh"
#include "common/branchless.cuh"
#include "common/sync.cuh"

// The block at an offset within a tile. The last one may be short.
struct Block {
  Address at;
  uint32_t bytes_left;

  DEVICE Block(const LinearParams &p, Address tile, uint32_t offset)
      : at(tile + offset), bytes_left(uint32_t(p.weight_strides[0]) - offset) {}
};

// A step of the GEMV: its row of x, its first column there, and a factor on its products.
struct Stretch {
  Address x;
  int first_column;
  float factor;
};

class WeightRing {
  const LinearParams &p;
  Barrier *landed;
  char *const slots;
  const bool read_once;
  int stage = 0;
  uint32_t parity = 0;

public:
  // The rings of all warps lie together from `rings` on. Weights are `read_once` unless blocks with
  // other tokens need them too.
  DEVICE WeightRing(const LinearParams &p, char *rings, int warp, bool read_once = true)
      : p(p), landed(barriers(warp)), slots(rings + warp * p.weight_stages * p.layout.bytes),
        read_once(read_once) {
#pragma unroll 1
    for (int i = 0; i < p.weight_stages; ++i) {
      if (lane_id() == 0) landed[i].init(__CUDA_ARCH__ >= 900 ? 1 : WARP);
    }
#if __CUDA_ARCH__ >= 900
    publish_barriers();
#endif
    __syncwarp();
  }

  // For a kernel with a register to spare: see `held`.
  DEVICE void hold_barriers() { landed = held(landed); }

  DEVICE int stages() const { return p.weight_stages; }
  DEVICE uint32_t block_bytes() const { return p.layout.bytes; }

  // Call this or `skip` once for each stage at the start, and then once after each `pop`.
  DEVICE void fetch(int into, Block block, bool exists = true) const {
    const uint32_t to = shared_address(slots) + into * p.layout.bytes;
    const uint32_t bytes = min(block.bytes_left, p.layout.bytes);
#if __CUDA_ARCH__ >= 900
    copy_bytes_async(to, block.at, bytes, landed[into], eviction_policy(read_once), exists);
#else
    if (!exists) return;
    for (uint32_t i = 16 * lane_id(); i < bytes; i += 16 * WARP)
      copy_chunk_async(to + i, block.at + i, true);
    landed[into].arrive_after_copies();
#endif
  }

  DEVICE void skip() const {}

  // Waits for the oldest block.
  DEVICE const char *front() const {
    landed[stage].wait(parity);
    return slots + stage * p.layout.bytes;
  }

  // Drops that block once the warp has read it, and returns its stage for the next fetch.
  DEVICE int pop() {
    const int freed = stage;
    __syncwarp();
    if (++stage == p.weight_stages) stage = 0, parity ^= 1;
    return freed;
  }

private:
  static DEVICE Barrier *barriers(int warp) {
    __shared__ Barrier of_warp[MAX_BATCH_WARPS][MAX_STAGES];
    return of_warp[warp];
  }
};

// The same for blocks of a few hundred bytes, where a barrier would cost as much as the product. A
// short block is filled up with zeros.
template <int BYTES> class SmallBlockRing {
  static constexpr int STAGES = VECTOR_RING_BYTES / BYTES;
  char *const slots;
  uint32_t stage = 0, lane_slots;

public:
  DEVICE SmallBlockRing(const LinearParams &, char *rings, int warp)
      : slots(rings + warp * VECTOR_RING_BYTES),
        lane_slots(shared_address(slots) + 16 * lane_id()) {
    hold(lane_slots);
  }

  DEVICE int stages() const { return STAGES; }
  DEVICE uint32_t block_bytes() const { return BYTES; }

  DEVICE void fetch(int into, Block block) const {
    UNROLL for (int first = 0; first < BYTES; first += 16 * WARP) {
      const uint32_t at = first + 16 * lane_id();
      if (at < BYTES)
        copy_chunk_async(lane_slots + into * BYTES + first, block.at + at, at < block.bytes_left);
    }
    commit_copies();
  }

  DEVICE void skip() const { commit_copies(); }

  DEVICE const char *front() const {
    await_copies<STAGES - 1>();
    __syncwarp();
    return slots + stage * BYTES;
  }

  DEVICE int pop() {
    __syncwarp();
    const int freed = stage;
    stage = (stage + 1) % STAGES;
    return freed;
  }
};
