// Rounds activations as candle's quantised products will, and leaves them in f32.
//
// Contract: rows of x are a multiple of 32 wide. Each run of 32 comes out as multiples of a 127th
// of its largest magnitude.
// Tiling: a warp has a run.
#include "common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    round_runs(const __grid_constant__ RoundParams p) {
  const uint64_t index = uint64_t(blockIdx.x) * MAP_THREADS + threadIdx.x;
  const uint64_t row = divide(index, p.width), column = index - row * p.width.value;
  await_previous_kernel();
  if (index >= p.count) return;
  const float x = load_as_f32(row_address(p.x, row) + column * p.x.column_stride, p.dtype);
  const float step = lanes_max(fabsf(x)) / 127.f;
  global<f32>(p.out, index) = step > 0.f ? roundf(x / step) * step : x;
}
