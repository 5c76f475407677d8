// packed_batch.cuh in f16. Each dtype is a module, so that they compile side by side.
#include "linear/packed_batch.cuh"

#define KERNELS(CODES) PACKED_BATCH_KERNELS(f16, CODES)
EACH_CODES(KERNELS)
