// Where a Work's queries and keys lie in memory.
#pragma once
#include "attention/schedule.cuh"
#include "common/fp8.cuh"

// A key's place in the cache. Looking one up starts a load and doesn't wait for it, so kernels do
// that a step ahead of the copy.
struct KeyPlace {
  RawIndex block;
  // Within the block; negative for a key outside the work, whose entry is never read.
  int offset;

  KeyPlace() = default;
  DEVICE KeyPlace(const AttentionParams &p, const Work &work, int key)
      : KeyPlace(p, work.seq, key, key < work.first_held_key ? 0 : work.end_key) {}
  DEVICE KeyPlace(const AttentionParams &p, int seq, int key, int end_key)
      : block{p.key_starts.data ? 0 : uint32_t(seq), 0}, offset(key < end_key ? key : -1) {
    if (p.block_tables.data && offset >= 0) {
      const int page = divide(key, p.block_size);
      offset -= page * int(p.block_size.value);
      block = load_index(p.block_tables, page, seq * p.table_row_stride);
    }
  }
  DEVICE bool absent() const { return offset < 0; }
  DEVICE bool in_range(const AttentionParams &p) const { return block.below(p.blocks); }
};

// Dummy rows for the tensor-core kernels, which then need no other special case. Unused slots may
// hold NaN, which even a weight of zero would spread, so absent rows read zeros. Rows in a block
// that doesn't exist read all ones, which is NaN in f16, bf16 and E4M3 alike.
struct alignas(128) FilledRow {
  uint16_t bits[MAX_TUNED_HEAD];

  constexpr FilledRow(uint16_t value) : bits{} {
    for (uint16_t &element : bits) element = value;
  }
};
__device__ const FilledRow ZERO_ROW(0), NAN_ROW(0xffff);

DEVICE Address address_of(const FilledRow &row) { return __cvta_generic_to_global(&row); }

DEVICE Address key_row(const AttentionParams &p, const Heads &cache, int kv_head, KeyPlace place) {
  const Address row = head_address(cache, place.block.low, place.offset, kv_head);
  return place.absent() ? address_of(ZERO_ROW) : place.in_range(p) ? row : address_of(NAN_ROW);
}

DEVICE Address query_row(const AttentionParams &p, const Work &work, int row) {
  return row < work.rows ? QueryRow(p, work, row).in(p.query, work) : address_of(ZERO_ROW);
}

// Starts to bring a warp's COUNT rows of a cache into a tile of T, from `first_column` of `dim` on.
template <class T, bool FP8, int COUNT, class ATile>
DEVICE void fetch_rows(ATile tile, int first_row, Address rows, int first_column, int dim) {
  if constexpr (FP8)
    widen_rows<T, COUNT>(tile, first_row, rows + first_column, dim - first_column);
  else
    copy_rows_async<COUNT>(tile, first_row, rows + first_column * sizeof(T), 0, dim - first_column);
}

// The first column of V that a block makes.
template <class Shape> DEVICE int first_value_column(const Work &work) {
  return Shape::KEY_DIM > 256 ? work.value_slice * Shape::VALUE_DIM : 0;
}
