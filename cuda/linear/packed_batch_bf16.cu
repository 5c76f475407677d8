// packed_batch.cuh in bf16. Each dtype is a module, so that they compile side by side.
#include "linear/packed_batch.cuh"

#define KERNELS(CODES) EACH_BATCH_TOKENS(PACKED_BATCH_KERNEL, bf16, CODES)
EACH_CODES(KERNELS)
