// packed_batch.cuh in bf16. Each dtype is a module, so that they compile side by side.
#include "linear/packed_batch.cuh"

#define KERNELS(CODES) PACKED_BATCH_KERNELS(bf16, CODES)
EACH_CODES(KERNELS)
