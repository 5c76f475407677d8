// Exchanging words between lanes, so that each can load or store 16 bytes in one piece.
#pragma once
#include "common/index.cuh"

// Among four lanes that are APART apart, lane c's word j becomes lane j's word c.
template <int APART> DEVICE void transpose_among_four(uint32_t (&words)[4]) {
  UNROLL for (int step : {1, 2}) {
    const bool upper = lane_id() & step * APART;
    UNROLL for (int i : {0, 3 - step}) {
      uint32_t &low = words[i], &high = words[i + step];
      const uint32_t traded = __shfl_xor_sync(ALL_LANES, upper ? low : high, step * APART);
      low = upper ? traded : low, high = upper ? high : traded;
    }
  }
}
