// Reductions over lanes, and over the rows of a RowTiling.
//
// A thread holds PACKS packs of a row. A row has a power of two of threads, so several narrow
// rows share a warp; a row too wide for one block is cut into slices, one block each. Every merge
// runs in a fixed order, so results repeat bit for bit.
#pragma once
#include "common/index.cuh"
#include "common/sync.cuh"
#include "common/vec.cuh"

// Over each aligned group of `lanes` lanes, a power of two.
DEVICE float lanes_sum(float x, int lanes = WARP) {
  UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
    if (step < lanes) x += __shfl_xor_sync(ALL_LANES, x, step);
  }
  return x;
}

DEVICE float lanes_max(float x, int lanes = WARP) {
  UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
    if (step < lanes) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  }
  return x;
}

DEVICE int warp_max(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL_LANES, x);
#else
  UNROLL for (int step = WARP / 2; step > 0; step /= 2) x =
      max(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
#endif
}

struct Sum {
  float sum;

  static DEVICE Sum empty() { return {0.f}; }
  DEVICE Sum merged(Sum other) const { return {sum + other.sum}; }
  DEVICE Sum over_lanes(int lanes) const { return {lanes_sum(sum, lanes)}; }
};

// A mean, and the sum of squares around it. Unlike a plain sum of squares, it doesn't cancel.
struct alignas(16) Moments {
  float count, mean, squares;

  static DEVICE Moments empty() { return {}; }

  DEVICE float squares_around(float center) const {
    return squares + count * (mean - center) * (mean - center);
  }
  template <class Total> DEVICE Moments joined(Total total) const {
    const float all = total([](Moments part) { return part.count; });
    const float center =
        __fdividef(total([](Moments part) { return part.count * part.mean; }), fmaxf(all, 1.f));
    return {all, center, total([&](Moments part) { return part.squares_around(center); })};
  }
  DEVICE Moments merged(Moments other) const {
    return joined([&](auto term) { return term(*this) + term(other); });
  }
  DEVICE Moments over_lanes(int lanes) const {
    return joined([&](auto term) { return lanes_sum(term(*this), lanes); });
  }
};

// A softmax's denominator so far: the sum of exp(x - max). Starting `max` at the lowest finite
// number, not at -inf, keeps inf - inf out of every formula.
struct alignas(8) ExpSum {
  float max, sum;

  static DEVICE ExpSum empty() { return {-FLT_MAX, 0.f}; }

  // The factor that rescales a term from this maximum to the `larger` one.
  DEVICE float factor_to(float larger) const { return fast_exp(max - larger); }

  DEVICE ExpSum merged(ExpSum other) const {
    const float larger = fmaxf(max, other.max);
    return {larger, sum * factor_to(larger) + other.sum * other.factor_to(larger)};
  }

  DEVICE ExpSum over_lanes(int lanes) const {
    const float larger = lanes_max(max, lanes);
    return {larger, lanes_sum(sum * factor_to(larger), lanes)};
  }
};

// A row with nothing in it comes out as zeros.
DEVICE float reciprocal_or_zero(float sum) { return sum == 0.f ? 0.f : __fdividef(1.f, sum); }

// A norm's factor. Its roundings are spelled out, so that every kernel has the same.
DEVICE float inverse_rms(float squares, float count, float eps) {
  return rsqrtf(__fadd_rn(__fdividef(squares, count), eps));
}

// One thread's share of a row.
template <int PACKS> struct RowShare {
  const RowTiling &tiling;
  uint64_t row, first_pack;
  int threads, slice;
  // Packs from `first_pack` to the end of the row or slice; zero past the last row.
  int reach;

  DEVICE explicit RowShare(const RowTiling &tiling)
      : tiling(tiling), threads(1 << tiling.threads_per_row_log2) {
    const uint32_t row_block = tiling.slices == 1 ? blockIdx.x : blockIdx.x / tiling.slices;
    slice = blockIdx.x - row_block * tiling.slices;
    row = (uint64_t(row_block) * blockDim.x + threadIdx.x) >> tiling.threads_per_row_log2;
    first_pack = uint64_t(slice) * threads * PACKS + (threadIdx.x & (threads - 1));
    const bool inside = row < tiling.rows && first_pack < tiling.packs;
    reach = inside ? min(tiling.packs - first_pack, uint64_t(threads * PACKS)) : 0;
    if (tiling.slices > 1 && tiling.phase == PHASE_WHOLE) cluster_announce();
  }

  DEVICE bool has(int i) const { return i * threads < reach; }
  DEVICE uint64_t pack(int i) const { return first_pack + i * threads; }
  DEVICE uint64_t output_pack(int i) const { return row * tiling.packs + pack(i); }

  // Merges every thread's statistic into the row's. All threads of the block call this, once. In
  // PHASE_MEASURE it only records the slice's, and the caller should return.
  template <class Statistic> DEVICE Statistic reduce(Statistic mine) const {
    const auto recorded = [&](int i) -> Statistic & {
      return global<Statistic>(tiling.statistics, row * tiling.slices + i);
    };
    if (tiling.phase == PHASE_APPLY) return merge_all<Statistic>(tiling.slices, recorded);

    mine = over_threads(mine);
    if (tiling.phase == PHASE_MEASURE) {
      if (threadIdx.x == 0) recorded(slice) = mine;
    } else if (tiling.slices > 1) {
      __shared__ Statistic of_slice[MAX_CLUSTER];
      cluster_wait();
      if (threadIdx.x < tiling.slices) *in_block(&of_slice[slice], threadIdx.x) = mine;
      cluster_sync();
      mine = merge_all<Statistic>(tiling.slices, [&](int i) { return of_slice[i]; });
    }
    return mine;
  }

  // `reduce` in PHASE_APPLY, for rows of hundreds of slices: the whole block reads them.
  template <class Statistic> DEVICE Statistic merge_many_slices() const {
    Statistic mine = Statistic::empty();
#pragma unroll 1
    for (int i = threadIdx.x; i < tiling.slices; i += threads)
      mine = mine.merged(global<Statistic>(tiling.statistics, row * tiling.slices + i));
    return over_threads(mine);
  }

private:
  template <class Statistic> DEVICE Statistic over_threads(Statistic mine) const {
    if (threads <= WARP) return mine.over_lanes(threads);
    // A constant count of lanes leaves no branches between the shuffles.
    mine = mine.over_lanes(WARP);
    __shared__ Statistic of_warp[ROW_MAX_THREADS / WARP];
    if (lane_id() == 0) of_warp[threadIdx.x / WARP] = mine;
    __syncthreads();
    const int first_warp = (threadIdx.x & -threads) / WARP;
    const int warps = min(threads / WARP, WARP);
    return merge_all<Statistic>(warps, [&](int i) { return of_warp[first_warp + i]; });
  }

  template <class Statistic, class Each> static DEVICE Statistic merge_all(int count, Each each) {
    Statistic mine = lane_id() < count ? each(lane_id()) : Statistic::empty();
#pragma unroll 1
    for (int i = lane_id() + WARP; i < count; i += WARP) mine = mine.merged(each(i));
    return mine.over_lanes(WARP);
  }
};

// The moments of a thread's share of a row.
// Sums are taken from the thread's first element, which is near enough to its mean.
template <class T, int N, int PACKS>
DEVICE Moments moments(const RowShare<PACKS> &share, Pack<T, N> (&x)[PACKS]) {
  const float origin = x[0][0];
  float count = 0.f, sum = 0.f, squares = 0.f;
  UNROLL for (int i = 0; i < PACKS; ++i) {
    if (!share.has(i)) continue;
    count += N;
    UNROLL for (int j = 0; j < N; ++j) {
      const float offset = x[i][j] - origin;
      sum += offset, squares += offset * offset;
    }
  }
  const float shift = __fdividef(sum, fmaxf(count, 1.f));
  return {count, origin + shift, squares - sum * shift};
}
