// Rows of a weight as a dense tensor: an embedding lookup, or a slab for cuBLAS.
//
// Contract: output row i is weight row ids[i], or first_row + i. An id out of range gives NaN.
// Tiling: a thread writes one piece: eight columns of a packed weight, or one of a dense one.
#include "common/sync.cuh"
#include "common/vec.cuh"
#include "linear/formats.cuh"

template <class T, template <class> class Format> DEVICE void unpack(const UnpackParams &p) {
  // Every packed weight is exact in f16, so f32 goes through it.
  using Half = std::conditional_t<std::is_same_v<T, f32>, f16, T>;
  using Record = Format<Half>;
  using Piece = Pack<T, Record::PACKED ? 8 : 1>;
  const uint64_t index = uint64_t(blockIdx.x) * MAP_THREADS + threadIdx.x;
  const uint32_t out_row = divide(index, p.pieces_per_row);
  const uint32_t piece = index - out_row * p.pieces_per_row.value;
  await_previous_kernel();
  if (index >= p.pieces) return;

  const RawIndex row = p.ids.data ? load_index(p.ids, out_row) : RawIndex{p.first_row + out_row, 0};
  Piece result = Piece::of([](int) { return NAN; });
  if (row.below(p.rows)) {
    if constexpr (Record::PACKED) {
      constexpr int PIECES = Record::COLUMNS / 8;
      const Address tile = p.weight + row.low / TILE_ROWS * p.weight_stride;
      Record record;
      record.load(tile + piece / PIECES * Record::BYTES, row.low % 8 * 4 + piece % 4);
      // Brings the wanted row and piece to where those numbered zero would be.
      if (row.low % TILE_ROWS >= 8) record.codes.x = record.codes.y, record.scales >>= 16;
      const int skipped = piece % PIECES / 4;
      record.codes.x = PIECES == 16 ? record.codes.x << 4 * skipped : record.codes.x >> 8 * skipped;
      Pack<Half, 8> halves;
      UNROLL for (int i = 0; i < 4; ++i) halves.words[i] = record.pair(0, i);
      if constexpr (std::is_same_v<T, Half>)
        result = halves;
      else
        result = Piece::of([&](int j) { return halves[j]; });
    } else {
      const Address at = p.weight + row.low * p.weight_stride + piece * p.column_stride;
      result = Piece::of([&](int) { return load_as_f32(at, p.weight_dtype); });
    }
  }
  result.store(p.out + index * Piece::BYTES);
}

#define UNPACK_KERNEL(T, FORMAT)                                                                   \
  extern "C" __global__ void __launch_bounds__(MAP_THREADS)                                        \
      unpack_##T##_##FORMAT(const __grid_constant__ UnpackParams params) {                         \
    unpack<T, FORMAT>(params);                                                                     \
  }
#define UNPACK(T) UNPACK_KERNEL(T, Dense) UNPACK_KERNEL(T, Binary) UNPACK_KERNEL(T, Ternary)
UNPACK(f32)
UNPACK(f16)
UNPACK(bf16)
