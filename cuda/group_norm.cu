// GroupNorm, alone or with SiLU.
//
// Contract: x and out are contiguous [samples, channels, ..], and a row is one group of one sample.
// out = (x - mean) / deviation * weight[channel] + bias[channel], and then SiLU of that if asked. A
// pack lies within one channel.
// Tiling: a RowTiling. A row stays in registers between its one read and its one write. If it is
// too wide for a cluster, as in a VAE, one launch measures it and a second reads it again.
#include "common/reduce.cuh"

// The hardware's tanh has 11 good bits, three more than bf16, and takes half of sigmoid's time.
template <class T> DEVICE float silu_for(float x) {
  if constexpr (!std::is_same_v<T, bf16>) return silu(x);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
  return fmaf(0.5f * x, tanh, 0.5f * x);
}

template <class T, int N> DEVICE void group_norm(const GroupNormParams &p) {
  using Values = Pack<T, N>;
  const RowShare<GROUP_NORM_PACKS> share(p.tiling);
  const uint64_t first = share.output_pack(0) * Values::BYTES;
  const uint32_t step = share.threads * Values::BYTES;
  // The first launch has waited for the inputs, so the second needs to wait only for the moments.
  const bool is_second = p.tiling.phase == PHASE_APPLY;
  if (!is_second) await_previous_kernel();

  Values x[GROUP_NORM_PACKS] = {};
  UNROLL for (int i = 0; i < GROUP_NORM_PACKS; ++i) {
    if (share.has(i)) x[i] = Values::stream(p.x + first + i * step);
  }
  // Each pack's weight and bias, which travel while the row is reduced.
  Pack<T, 2> factors[GROUP_NORM_PACKS] = {};
  const uint32_t group = share.row - divide(share.row, p.groups) * p.groups.value;
  UNROLL for (int i = 0; i < GROUP_NORM_PACKS; ++i) {
    if (!share.has(i) || p.tiling.phase == PHASE_MEASURE) break;
    const uint32_t channel = group * p.group_channels + divide(int(share.pack(i)), p.channel_packs);
    factors[i] = Pack<T, 2>::of([&](int j) {
      return to_f32(
          global<T>(j ? p.bias + channel * p.bias_stride : p.weight + channel * p.weight_stride));
    });
  }
  Moments row;
  if (is_second) {
    await_previous_kernel();
    row = share.merge_many_slices<Moments>();
  } else {
    row = moments(share, x);
    UNROLL for (Values &pack : x) pack.forget_unpacked();
    row = share.reduce(row);
  }
  if (p.tiling.phase == PHASE_MEASURE) return;

  const float scale = rsqrtf(__fdividef(row.squares, float(p.tiling.packs * N)) + p.eps);
  const auto finish = [&](auto function) {
    UNROLL for (int i = 0; i < GROUP_NORM_PACKS; ++i) {
      if (!share.has(i)) break;
      const float gain = scale * factors[i][0];
      Values::of([&](int j) {
        return function(fmaf(x[i][j] - row.mean, gain, factors[i][1]));
      }).store(p.out + first + i * step);
    }
  };
  if (p.silu)
    finish([](float y) { return silu_for<T>(y); });
  else
    finish([](float y) { return y; });
}

PACKED_KERNELS(group_norm, GroupNormParams, ROW_MAX_THREADS)
