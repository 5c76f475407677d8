// Copies the long sequences' pages out of an FP8 cache into one of 16 bits, which is exact.
//
// Contract: see `WidenParams`. The cache's heads are multiples of 8 codes, and aligned. A page
// whose block doesn't exist gets none in the copy either. The grid has a block for each of the
// copy's, and those that are spare write nothing.
// Tiling: a block has a page. Each warp finds that for itself, and a thread takes 8 codes at once.
#include "attention/schedule.cuh"
#include "common/fp8.cuh"

struct Page {
  int seq, number;
};

// The long sequences' pages are counted in order. `seq` is negative past the last.
DEVICE Page find_page(const AttentionParams &p, int index) {
#pragma unroll 1
  for (int first = 0; first < p.seqs; first += WARP) {
    const int seq = first + lane_id();
    const Sequence sequence = load_sequence(p, min(seq, p.seqs - 1));
    const bool counts = seq < p.seqs && !sequence.is_short(p);
    const int pages = counts ? ceil_div(sequence.context_len, int(p.block_size.value)) : 0;
    int end = pages;
    UNROLL for (int step = 1; step < WARP; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, step);
      if (lane_id() >= step) end += before;
    }
    if (const uint32_t reached = __ballot_sync(ALL_LANES, index < end)) {
      const int lane = __ffs(reached) - 1;
      return {first + lane, index - __shfl_sync(ALL_LANES, end - pages, lane)};
    }
    index -= __shfl_sync(ALL_LANES, end, WARP - 1);
  }
  return {-1, 0};
}

template <class T>
DEVICE void widen_page(const AttentionParams &p, const Heads &cache, uint32_t block, int dim,
                       Address copy) {
  const uint32_t chunks = dim / CHUNK, all = p.block_size.value * p.kv_heads.value * chunks;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < all; i += MAP_THREADS) {
    int token = i / chunks;
    const int head = split_off(token, p.kv_heads);
    const uint2 codes = global<uint2>(head_address(cache, block, token, head), i % chunks);
    global<uint4>(copy, uint64_t(blockIdx.x) * all + i) = widen_chunk<T>(codes);
  }
}

template <class T> DEVICE void widen(const WidenParams &params) {
  const AttentionParams &p = params.attention;
  await_previous_kernel();
  const Page page = find_page(p, blockIdx.x);
  if (page.seq < 0) return;
  const RawIndex block = load_index(p.block_tables, page.number, page.seq * p.table_row_stride);
  if (threadIdx.x == 0)
    global<uint32_t>(params.tables + page.seq * params.table_row_stride, page.number) =
        block.below(p.blocks) ? blockIdx.x : ~0u;
  if (!block.below(p.blocks)) return;
  widen_page<T>(p, p.keys, block.low, p.key_dim, params.keys);
  widen_page<T>(p, p.values, block.low, p.value_dim, params.values);
}

#define KERNEL(T)                                                                                  \
  extern "C" __global__ void __launch_bounds__(MAP_THREADS)                                        \
      widen_##T(const __grid_constant__ WidenParams params) {                                      \
    widen<T>(params);                                                                              \
  }
KERNEL(f16)
KERNEL(bf16)
