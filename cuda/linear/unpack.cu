// Rows of a weight as a dense tensor: an embedding lookup, or a slab for cuBLAS.
//
// Contract: output row i is weight row ids[i], or first_row + i. The padding id gives zeros, and
// any other that is out of range gives NaN. For a packed weight, first_row is a multiple of 16, and
// f32 results are exact.
// Tiling: a thread writes one element of a dense weight. A warp decodes one block of a packed
// weight's tile, a record at a time, into shared memory, and writes the wanted rows from there.
#include "common/sync.cuh"
#include "common/vec.cuh"
#include "formats/scales.cuh"

DEVICE RawIndex source_row(const UnpackParams &p, uint32_t out_row) {
  if (!p.ids.data) return {p.first_row + out_row, 0};
  if (p.padding_id == UINT8_MAX) return {global<uint8_t>(p.ids.data + out_row * p.ids.stride), 0};
  return load_index(p.ids, out_row);
}

DEVICE bool is_padding(const UnpackParams &p, RawIndex row) {
  return p.ids.data && (uint64_t(row.high) << 32 | row.low) == p.padding_id;
}

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    unpack_Dense(const __grid_constant__ UnpackParams p) {
  const uint64_t index = uint64_t(blockIdx.x) * MAP_THREADS + threadIdx.x;
  const uint32_t out_row = divide(index, p.pieces_per_row);
  const uint32_t column = index - out_row * p.pieces_per_row.value;
  await_previous_kernel();
  if (index >= p.pieces) return;

  const RawIndex row = source_row(p, out_row);
  const Address at = p.weight + row.low * p.weight_stride + column * p.column_stride;
  const float value = is_padding(p, row)  ? 0.f
                      : row.below(p.rows) ? load_as_f32(at, p.weight_dtype)
                                          : NAN;
  with_dtype(p.dtype, [&](auto zero) {
    global<decltype(zero)>(p.out, index) = from_f32<decltype(zero)>(value);
  });
}

// The padding spreads a warp's writes over the banks.
using Decoded = float[TILE_ROWS][RECORD_COLUMNS + 8];

// Writes `rows` rows of a record, eight lanes to a row.
template <class T>
DEVICE void write_rows(const UnpackParams &p, const float (*from)[RECORD_COLUMNS + 8], int rows,
                       uint32_t out_row, uint32_t first_column) {
  const int local = lane_id() % 8 * 8;
  const uint32_t column = first_column + local;
  if (column >= p.columns) return;
#pragma unroll 1
  for (int row = lane_id() / 8; row < rows; row += 4) {
    const auto values = *reinterpret_cast<const Pack<f32, 8> *>(&from[row][local]);
    const Address to = p.out + (uint64_t(out_row + row) * p.columns + column) * sizeof(T);
    if (p.columns % 8 == 0) {
      Pack<T, 8>::of([&](int j) { return values[j]; }).store(to);
    } else {
      for (int j = 0; j < min(8u, p.columns - column); ++j)
        global<T>(to, j) = from_f32<T>(from[row][local + j]);
    }
  }
}

template <class Codes> DEVICE void unpack(const UnpackParams &p) {
  __shared__ __align__(16) Decoded of_warp[MAP_THREADS / WARP];
  const int warp = warp_id(), lane = lane_id();
  const uint64_t index = uint64_t(blockIdx.x) * (MAP_THREADS / WARP) + warp;
  const uint32_t run = divide(index, p.pieces_per_row);
  const uint32_t block = index - run * p.pieces_per_row.value;
  await_previous_kernel();
  if (index >= p.pieces) return;

  const uint32_t out_row = p.ids.data ? run : run * TILE_ROWS;
  const int rows = p.ids.data ? 1 : min(TILE_ROWS, p.out_rows - out_row);
  const RawIndex source = source_row(p, out_row);
  const uint32_t row = source.below(p.rows) ? source.low : 0;
  const char *const at =
      &global<char>(p.weight + row / TILE_ROWS * p.weight_stride, uint64_t(block) * p.layout.bytes);
  const int columns = min(BLOCK_COLUMNS, p.columns - block * BLOCK_COLUMNS);
  if (lane * LINE_BYTES < p.layout.bytes && columns == BLOCK_COLUMNS)
    prefetch_line(Address(at) + lane * LINE_BYTES);
  const ScalePlaces places(p.layout, columns);
  Scales<Codes, true> scales(p.layout, at, places, columns);
  if (!source.below(p.rows)) {
    UNROLL for (float2 &scale : scales.scale) scale = {NAN, NAN};
  }
#pragma unroll 1
  for (int record = 0; record * RECORD_COLUMNS < columns; ++record) {
    const Codes codes({at + p.layout.codes_at[record], p.layout, global_codebook<Codes>(p.layout)});
    float2 weights[2][8];
    decode_floats(weights, codes, scales, record);
    UNROLL for (int i = 0; i < 16; ++i) {
      if (is_padding(p, source)) weights[i / 8][i % 8] = {};
      float &to = of_warp[warp][lane / 4 + i / 8 * 8][i % 8 * 8 + lane % 4 * 2];
      reinterpret_cast<float2 &>(to) = weights[i / 8][i % 8];
    }
    __syncwarp();
    with_dtype(p.dtype, [&](auto zero) {
      write_rows<decltype(zero)>(p, of_warp[warp] + row % TILE_ROWS, rows, out_row,
                                 block * BLOCK_COLUMNS + record * RECORD_COLUMNS);
    });
    __syncwarp();
  }
}

#define UNPACK_KERNEL(CODES)                                                                       \
  extern "C" __global__ void __launch_bounds__(MAP_THREADS)                                        \
      unpack_##CODES(const __grid_constant__ UnpackParams params) {                                \
    unpack<CODES>(params);                                                                         \
  }
EACH_CODES(UNPACK_KERNEL)
