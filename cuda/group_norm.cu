// GroupNorm, alone or with SiLU.
//
// Contract: x and out are contiguous [samples, channels, ..], and a row is one group of one sample.
// out = (x - mean) / deviation * weight[channel] + bias[channel], and then SiLU of that if asked. A
// pack lies within one channel.
// Tiling: a RowTiling. A row stays in registers between its one read and its one write. If it is
// too wide for a cluster, as in a VAE, a cooperative launch holds it in the registers of many
// blocks. That grid has the blocks of a few whole rows, and loops over the others.
#include "common/reduce.cuh"

template <class T, int N>
DEVICE void normalize_groups(const GroupNormParams &p, RowTiling tiling, uint32_t block) {
  using Values = Pack<T, N>;
  const RowShare<GROUP_NORM_PACKS> share(tiling, block);
  const uint64_t first = share.output_pack(0) * Values::BYTES;
  const uint32_t step = share.threads * Values::BYTES;
  const uint32_t group = share.row - divide(share.row, p.groups) * p.groups.value;
  const uint32_t first_channel = group * p.group_channels;
  // With few rows, no other block has brought these into the cache yet.
  if (share.has(0)) {
    const uint32_t channel = first_channel + divide(int(share.first_pack), p.channel_packs);
    prefetch_line(p.weight + channel * p.weight_stride);
    prefetch_line(p.bias + channel * p.bias_stride);
  }
  await_previous_kernel();

  Values x[GROUP_NORM_PACKS] = {};
  UNROLL for (int i = 0; i < GROUP_NORM_PACKS; ++i) {
    if (share.has(i)) x[i] = Values::load(p.x + first + i * step);
  }
  Moments row = Moments::empty();
  if (tiling.phase != PHASE_APPLY) row = moments(share, x);
  UNROLL for (Values &pack : x) pack.forget_unpacked();
  if (tiling.phase == PHASE_COOPERATIVE) {
    tiling.phase = PHASE_MEASURE;
    share.reduce(row);
    await_blocks(p.arrivals + share.row * sizeof(uint32_t), tiling.slices);
    tiling.phase = PHASE_APPLY;
  }
  row = share.reduce(row);
  if (tiling.phase == PHASE_MEASURE) return;

  const float scale = rsqrtf(__fdividef(row.squares, float(tiling.packs * N)) + p.eps);
  const auto finish = [&](auto function) {
    UNROLL for (int i = 0; i < GROUP_NORM_PACKS; ++i) {
      if (!share.has(i)) break;
      const uint32_t channel = first_channel + divide(int(share.pack(i)), p.channel_packs);
      const float gain = scale * to_f32(global<T>(p.weight + channel * p.weight_stride));
      const float bias = to_f32(global<T>(p.bias + channel * p.bias_stride));
      Values::of([&](int j) {
        return function(fmaf(x[i][j] - row.mean, gain, bias));
      }).store(p.out + first + i * step);
    }
  };
  if (p.silu)
    finish([](float y) { return silu(y); });
  else
    finish([](float y) { return y; });
}

template <class T, int N> DEVICE void group_norm(const GroupNormParams &p) {
  const uint32_t blocks = p.tiling.phase == PHASE_COOPERATIVE ? p.tiling.rows * p.tiling.slices : 0;
  uint32_t block = blockIdx.x;
  do normalize_groups<T, N>(p, p.tiling, block);
  while ((block += gridDim.x) < blocks);
}

PACKED_KERNELS(group_norm, GroupNormParams, ROW_MAX_THREADS)
