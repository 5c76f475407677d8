// Combines the parts of split contexts into the output.
//
// Contract: launched straight after a kernel on the short schedule, with the same parameters.
// Tiling: a strip is 128 columns of one row, four to a lane. A few blocks share the strips of each
// split sequence. With few parts a warp has a strip to itself; with many, a block's warps take
// turns at the parts of one strip, and meet in shared memory.
#include "attention/results.cuh"

constexpr int WARPS = MERGE_THREADS / WARP, LANE_COLUMNS = MERGE_COLUMNS / WARP;
// Parts that a warp loads before it uses any.
constexpr int BATCH = 4;

struct Partial {
  ExpSum softmax;
  float values[LANE_COLUMNS];

  static DEVICE Partial empty() { return {ExpSum::empty(), {}}; }

  template <int N> DEVICE void absorb(const Partial (&others)[N]) {
    float largest = softmax.max;
    UNROLL for (const Partial &other : others) largest = fmaxf(largest, other.softmax.max);
    const float own = softmax.factor_to(largest);
    softmax = {largest, softmax.sum * own};
    UNROLL for (float &value : values) value *= own;
    UNROLL for (const Partial &other : others) {
      const float factor = other.softmax.factor_to(largest);
      softmax.sum += factor * other.softmax.sum;
      UNROLL for (int j = 0; j < LANE_COLUMNS; ++j) values[j] += factor * other.values[j];
    }
  }
};

extern "C" __global__ void __launch_bounds__(MERGE_THREADS, 4)
    merge(const __grid_constant__ AttentionParams p) {
  __shared__ Partial of_warp[WARPS][WARP];
  // The lengths were ready before the kernel ahead began, so they are read while it runs.
  const Splits::Found found = Splits(p).find<true>(blockIdx.x / p.merge_blocks);
  const Sequence sequence = load_sequence(p, found.seq);
  const int heads = p.kv_heads * int(p.group.value), slices = ceil_div(p.value_dim, MERGE_COLUMNS);
  const int strips = found.parts ? sequence.query_len * heads * slices : 0;
  // One block always waits, or this kernel could end before that one and release the next.
  if (strips == 0 && blockIdx.x > 0) return;

  const int warp = warp_id(), lane = lane_id(), block_strips = WARPS / p.merge_warps;
  int strip = blockIdx.x % p.merge_blocks * block_strips + warp / p.merge_warps;
  const int first_part = warp % p.merge_warps;
  const int stride = p.merge_blocks * block_strips;
  if (strip >= strips) await_previous_kernel();

  for (; strip < strips; strip += stride) {
    const int token = strip / slices / heads, head = strip / slices % heads;
    const int first_column = strip % slices * MERGE_COLUMNS + lane;
    const Address out = head_address(p.out, found.seq, sequence.first_token + token, head);
    // As late as can be: the divisions above are a good part of this kernel's time.
    asm volatile("" ::"l"(out), "r"(first_column));
    if (strip < stride) await_previous_kernel();
    Partial mine = Partial::empty();
    for (int first = first_part; first < found.parts; first += p.merge_warps * BATCH) {
      Partial parts[BATCH];
      UNROLL for (int b = 0; b < BATCH; ++b) {
        const int part = first + b * p.merge_warps;
        parts[b] = Partial::empty();
        if (part >= found.parts) continue;
        const uint64_t row = partial_row(p, found.first_slot + part, token, head);
        parts[b].softmax = global<ExpSum>(p.partial_softmax, row);
        UNROLL for (int j = 0; j < LANE_COLUMNS; ++j) {
          const int column = first_column + j * WARP;
          if (column < p.value_dim)
            parts[b].values[j] = global<float>(p.partial_values, row * p.value_dim + column);
        }
      }
      mine.absorb(parts);
    }

    const auto store = [&](int j, float value, float sum) {
      with_dtype(p.dtype, [&](auto zero) {
        const int column = first_column + j * WARP;
        if (column < p.value_dim)
          global<decltype(zero)>(out, column) =
              from_f32<decltype(zero)>(value * reciprocal_or_zero(sum));
      });
    };
    if (p.merge_warps == 1) {
      UNROLL for (int j = 0; j < LANE_COLUMNS; ++j) store(j, mine.values[j], mine.softmax.sum);
      continue;
    }
    of_warp[warp][lane] = mine;
    __syncthreads();
    if (warp < LANE_COLUMNS) {
      float largest = -FLT_MAX, sum = 0.f, value = 0.f;
      UNROLL for (const auto &each : of_warp) largest = fmaxf(largest, each[lane].softmax.max);
      UNROLL for (const auto &each : of_warp) {
        const float factor = each[lane].softmax.factor_to(largest);
        sum += factor * each[lane].softmax.sum, value += factor * each[lane].values[warp];
      }
      store(warp, value, sum);
    }
    __syncthreads();
  }
}
