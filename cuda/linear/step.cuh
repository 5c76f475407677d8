// What the steps of packed_vector.cuh share, but for those of one and two bits.
#pragma once
#include "linear/weight_ring.cuh"

struct StepByRecords {
  using Ring = WeightRing;
  // Lanes exchange x by shuffles, and so need no shared memory.
  struct Exchange {};
  // Between the four lanes that share 32 columns of x.
  static constexpr int LANES_APART = 1;

  // The first column of a lane's first pair. The others follow at steps of 8.
  static DEVICE int column() { return lane_id() / 4 * 32 + lane_id() % 4 * 2; }
};
