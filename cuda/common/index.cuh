// From numbers to addresses: division, strided rows and index tensors.
#pragma once
#include "common/numeric.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x % WARP; }

// The shuffle tells the compiler that the result is the same in every lane. So the whole warp must
// call this: under a branch that only some lanes take, it hangs.
DEVICE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// `n` must not be negative.
DEVICE int divide(int n, const Divisor &by) { return (__umulhi(n, by.multiplier) + n) >> by.shift; }

// Divides `n` in place, and returns the remainder.
DEVICE int split_off(int &n, const Divisor &by) {
  const int whole = n;
  n = divide(whole, by);
  return whole - n * int(by.value);
}

DEVICE uint64_t divide(uint64_t n, const Divisor &by) {
  return n >> 31 ? n / by.value : uint64_t(divide(int(n), by));
}

DEVICE Address row_address(const Rows &rows, uint64_t row) {
  Address address = rows.data;
#pragma unroll 1
  for (int i = 0; i < rows.inner_rank; ++i) {
    const uint64_t outer = divide(row, rows.inner_sizes[i]);
    address += (row - outer * rows.inner_sizes[i].value) * rows.inner_strides[i];
    row = outer;
  }
  return address + row * rows.outer_stride;
}

DEVICE Address head_address(const Heads &heads, uint32_t outer, uint32_t token, uint32_t head) {
  return heads.data + outer * heads.outer_stride + token * heads.token_stride +
         head * heads.head_stride;
}

DEVICE Address element_address(const Numbers &matrix, uint32_t row, uint32_t column) {
  return matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

DEVICE float element(const Numbers &matrix, uint32_t row, uint32_t column) {
  return load_as_f32(element_address(matrix, row, column), matrix.dtype);
}

// An index as it lies in memory. The halves stay apart so that loading one doesn't wait for it.
struct RawIndex {
  uint32_t low, high;

  // Every limit is at most 2^31, so a negative index of either width fails too.
  DEVICE bool below(uint32_t limit) const { return high == 0 && low < limit; }
};

DEVICE RawIndex load_index(const Indices &indices, uint32_t i, uint64_t row_offset = 0) {
  const Address at = indices.data + row_offset + i * indices.stride;
  return {global<uint32_t>(at), indices.wide ? global<uint32_t>(at, 1) : 0};
}
