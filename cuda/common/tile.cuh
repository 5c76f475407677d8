// Half-precision tiles in shared memory, and the asynchronous copies that fill them (sm_80).
#pragma once
#include "common/index.cuh"

// A chunk is 16 bytes: 8 elements.
constexpr int CHUNK = 8, PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128;

DEVICE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Panels of 64 columns, in which chunk c of row r lies at c ^ (r % 8). That keeps eight rows of one
// chunk in different banks, and it is the layout that wgmma calls the 128-byte swizzle.
template <int ROWS, int COLUMNS> struct Tile {
  static constexpr int PANELS = ceil_div(COLUMNS, PANEL_COLUMNS);
  static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES, BYTES = PANELS * PANEL_BYTES;

  uint32_t base;

  // The address of chunk `lane_chunk ^ chunk` of row `lane_row + row`. The first two depend on the
  // lane and the last two are constants, `row` a multiple of 8, which leaves an immediate offset.
  DEVICE uint32_t at(int lane_row, int lane_chunk, int row, int chunk) const {
    const int swizzled = (lane_chunk ^ (lane_row % 8) ^ (chunk % 8)) * 16;
    return base + lane_row * PANEL_ROW_BYTES + swizzled +
           (chunk / 8 * PANEL_BYTES + row * PANEL_ROW_BYTES);
  }
};

DEVICE uint4 load_chunk(uint32_t from) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(from)
               : "memory");
  return chunk;
}

DEVICE void store_chunk(uint32_t to, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(chunk.x), "r"(chunk.y),
               "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

// Copies one chunk, or writes zeros without reading.
DEVICE void copy_chunk_async(uint32_t to, Address from, bool read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(read ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are still in flight.
template <int PENDING> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp copies COUNT rows into `tile` from `first_row` on, eight lanes to a row. Lane
// `first_lane + r` holds row r's address. Columns from `dim` on become zeros.
template <int COUNT, int ROWS, int COLUMNS>
DEVICE void copy_rows_async(Tile<ROWS, COLUMNS> tile, int first_row, Address rows, int first_lane,
                            int dim) {
  const int lane_row = lane_id() / 8, lane_chunk = lane_id() % 8;
  // The swizzle repeats every eight rows.
  const int phase = COUNT < 8 ? first_row % 8 : 0;
  tile.base += (first_row - phase) * PANEL_ROW_BYTES;
  UNROLL for (int row = 0; row < COUNT; row += 4) {
    const Address from =
        __shfl_sync(ALL_LANES, rows, first_lane + row + lane_row) + lane_chunk * 16;
    UNROLL for (int panel = 0; panel < tile.PANELS; ++panel) {
      const uint32_t to = tile.at(lane_row + phase + row % 8, lane_chunk, row / 8 * 8, panel * 8);
      const bool read = lane_chunk * CHUNK < dim - panel * PANEL_COLUMNS;
      copy_chunk_async(to, from + panel * PANEL_ROW_BYTES, read);
    }
  }
}
