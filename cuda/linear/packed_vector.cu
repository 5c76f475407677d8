// packed_vector.cuh for a whole matrix.
#include "linear/packed_vector.cuh"

template <class T> class WholeMatrix {
  const LinearParams &p;

public:
  DEVICE explicit WholeMatrix(const LinearParams &p) : p(p) {}

  DEVICE uint32_t own_block() const { return blockIdx.x; }
  DEVICE uint32_t blocks() const { return gridDim.x; }
  DEVICE void read_choices() {}
  DEVICE uint32_t yield_ns() const { return USUAL_YIELD_NS; }
  DEVICE int steps() const { return ceil_div(p.columns, VECTOR_STEP); }
  DEVICE uint32_t place_of(int step, uint32_t block_bytes) const { return step * block_bytes; }
  DEVICE uint32_t end() const { return p.weight_strides[0]; }
  DEVICE Block block(Address weights, uint32_t tile, uint32_t place, uint32_t) const {
    return {p, weights + uint64_t(tile) * end(), place};
  }
  DEVICE Stretch stretch(int step) const { return {p.x, step * VECTOR_STEP, 1.f}; }

  template <class Share> DEVICE Output<T> addends(const Share &share) const {
    return share.template output<T>();
  }
  DEVICE void write(Output<T> addends, int output, float product, float up) const {
    addends.write(p, 0, output, product, up);
  }
};

template <class T, class Codes, bool NORM_ADD = false> DEVICE void whole(const LinearParams &p) {
  packed_vector<T, Codes, NORM_ADD>(p, WholeMatrix<T>(p));
}

// `NormAdd` has kernels of its own, as a branch for it would make the others spill registers. They
// are bf16 only, because the models that use it overflow f16.
#define KERNELS(CODES)                                                                             \
  ONE_TOKEN_KERNEL(vector_f16_##CODES, LinearParams, whole<f16, CODES>)                            \
  ONE_TOKEN_KERNEL(vector_bf16_##CODES, LinearParams, whole<bf16, CODES>)                          \
  ONE_TOKEN_KERNEL(vector_bf16_##CODES##_norm_add, LinearParams, whole<bf16, CODES, true>)
EACH_CODES(KERNELS)

// For candle's quantised tensors, whose models run in f32.
#define WIDE_KERNEL(CODES) ONE_TOKEN_KERNEL(vector_f32_##CODES, LinearParams, whole<f32, CODES>)
WIDE_KERNEL(Int2)
WIDE_KERNEL(Int3)
WIDE_KERNEL(Int4)
WIDE_KERNEL(Int5)
WIDE_KERNEL(Int6)
WIDE_KERNEL(Int8)
