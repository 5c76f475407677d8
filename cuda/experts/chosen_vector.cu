// packed_vector.cuh for the experts that each of a few tokens chose.
#include "experts/chosen.cuh"
#include "linear/packed_vector.cuh"

template <class T, class Codes> DEVICE void chosen(const ChosenParams &params) {
  packed_vector<T, Codes, false>(params.linear, ChosenMatrices<T>(params));
}

#define KERNELS(CODES)                                                                             \
  ONE_TOKEN_KERNEL(chosen_f16_##CODES, ChosenParams, chosen<f16, CODES>)                           \
  ONE_TOKEN_KERNEL(chosen_bf16_##CODES, ChosenParams, chosen<bf16, CODES>)
EACH_CODES(KERNELS)
