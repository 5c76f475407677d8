// Attention for everything that the tensor-core kernels decline, in f32 arithmetic.
//
// Contract: AttentionParams on either schedule, with any dtypes, head sizes and strides.
// Tiling: a block has 16 rows, assigned round-robin to its four warps, and steps through 32 keys at
// a time. Q, K and V pass through shared memory as f32, 128 columns at a time. In Q K^T a lane owns
// a key; in P V it owns four columns.
#include "attention/mask.cuh"
#include "attention/online_softmax.cuh"
#include "attention/pages.cuh"
#include "attention/results.cuh"

template <class Cached> DEVICE float load_cached(Address at) {
  if constexpr (std::is_same_v<Cached, e4m3>)
    return unpack_pair<f16>(widen_codes(global<uint8_t>(at), 0)).x;
  else
    return to_f32(global<Cached>(at));
}

template <class Cached, class Shape> DEVICE void general(const AttentionParams &p) {
  constexpr int COLUMNS = Shape::KEY_DIM, WARPS = Shape::THREADS / WARP;
  constexpr int WARP_ROWS = Shape::ROWS / WARPS, WARP_KEYS = Shape::KEYS / WARPS;
  constexpr int VALUE_STAGES = Shape::VALUE_DIM / COLUMNS;
  static_assert(Shape::KEYS == WARP && COLUMNS == 4 * WARP);
  using Four = Pack<f32, 4>;
  __shared__ alignas(16) float queries[Shape::ROWS][COLUMNS];
  __shared__ alignas(16) float staged[Shape::KEYS][COLUMNS + 4];
  __shared__ float probabilities[Shape::ROWS][Shape::KEYS];

  const Work work = await_work(p, Shape::ROWS, Shape::KEYS);
  if (work.rows <= 0) return;
  const int warp = warp_id(), lane = lane_id();
  const auto row_of = [&](int r) { return warp + r * WARPS; };

  // Each warp stages, and later reads, only its own rows of Q.
  const auto stage_queries = [&](int first_column) {
    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
      const Address row = QueryRow(p, work, row_of(r)).in(p.query, work);
      for (int c = lane; c < COLUMNS; c += WARP) {
        const bool present = row_of(r) < work.rows && first_column + c < p.key_dim;
        const Address at = row + (first_column + c) * p.query.dim_stride;
        queries[row_of(r)][c] = present ? load_as_f32(at, p.dtype) : 0.f;
      }
    }
  };
  const auto stage_cache = [&](const Heads &cache, KeyPlace place, int first_column, int dim) {
    const bool readable = !place.absent() && place.in_range(p);
    const Address mine =
        readable ? head_address(cache, place.block.low, place.offset, work.kv_head) : 0;
    float loaded[WARP_KEYS][4];
    UNROLL for (int k = 0; k < WARP_KEYS; ++k) {
      const Address row = __shfl_sync(ALL_LANES, mine, warp * WARP_KEYS + k);
      UNROLL for (int j = 0; j < 4; ++j) {
        const int column = first_column + lane + j * WARP;
        loaded[k][j] = 0.f;
        if (row && column < dim)
          loaded[k][j] = load_cached<Cached>(row + column * cache.dim_stride);
      }
    }
    __syncthreads();
    UNROLL for (int i = 0; i < WARP_KEYS * 4; ++i) {
      staged[warp * WARP_KEYS + i / 4][lane + i % 4 * WARP] = loaded[i / 4][i % 4];
    }
    __syncthreads();
  };

  ExpSum softmax[WARP_ROWS];
  UNROLL for (int r = 0; r < WARP_ROWS; ++r) softmax[r] = ExpSum::empty();
  float out[WARP_ROWS][VALUE_STAGES][4] = {};
  const int first_value = work.value_slice * Shape::VALUE_DIM;

  for (int first_key = work.first_key; first_key < work.end_key; first_key += Shape::KEYS) {
    const int key = first_key + lane;
    const KeyPlace place(p, work, key);
    float products[WARP_ROWS] = {};
    for (int first_column = 0; first_column < p.key_dim; first_column += COLUMNS) {
      __syncwarp();
      if (first_key == work.first_key || p.key_dim > COLUMNS) stage_queries(first_column);
      stage_cache(p.keys, place, first_column, p.key_dim);
#pragma unroll 4
      for (int c = 0; c < min(COLUMNS, p.key_dim - first_column); c += 4) {
        const Four k = reinterpret_cast<const Four &>(staged[lane][c]);
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
          const Four q = reinterpret_cast<const Four &>(queries[row_of(r)][c]);
          products[r] += (q[0] * k[0] + q[1] * k[1]) + (q[2] * k[2] + q[3] * k[3]);
        }
      }
    }

    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
      const QueryRow query(p, work, min(row_of(r), work.rows - 1));
      float score = -INFINITY;
      if (!place.absent() && key >= work.sequence.first_key(p, query.token) &&
          key < work.sequence.end_key(p, query.token)) {
        score = place.in_range(p) ? products[r] * p.scale : NAN;
        if (p.soft_cap) score = p.soft_cap * tanhf(score / p.soft_cap);
        if (p.alibi_slopes.data)
          score -=
              of_head(p.alibi_slopes, query.head) * abs(key - work.sequence.position(query.token));
        if (p.mask.data)
          score += load_mask_addend(query.in(p.mask, work) + key * p.mask.dim_stride, p.mask_dtype);
      }
      const float largest = fmaxf(softmax[r].max, lanes_max(score));
      const float factor = softmax[r].factor_to(largest), term = fast_exp(score - largest);
      softmax[r] = {largest, softmax[r].sum * factor + lanes_sum(term)};
      probabilities[row_of(r)][lane] = term;
      UNROLL for (int i = 0; i < VALUE_STAGES * 4; ++i) out[r][i / 4][i % 4] *= factor;
    }

    UNROLL for (int s = 0; s < VALUE_STAGES; ++s) {
      if (first_value + s * COLUMNS >= p.value_dim) break;
      stage_cache(p.values, place, first_value + s * COLUMNS, p.value_dim);
#pragma unroll 8
      for (int k = 0; k < Shape::KEYS; ++k) {
        const Four v = reinterpret_cast<const Four &>(staged[k][4 * lane]);
        UNROLL for (int i = 0; i < WARP_ROWS * 4; ++i) {
          out[i / 4][s][i % 4] += probabilities[row_of(i / 4)][k] * v[i % 4];
        }
      }
    }
  }

  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    if (row_of(r) >= work.rows) break;
    const ResultRow result(p, work, row_of(r), softmax[r], lane == 0 && first_value == 0);
    with_dtype(p.dtype, [&](auto zero) {
      UNROLL for (int i = 0; i < VALUE_STAGES * 4; ++i) {
        const int column = first_value + i / 4 * COLUMNS + 4 * lane + i % 4;
        if (column < p.value_dim) result.store<decltype(zero), 1>(column, &out[r][i / 4][i % 4]);
      }
    });
  }
}

#define GENERAL_KERNEL(T, ...)                                                                     \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::THREADS)                               \
      general_##T(const __grid_constant__ AttentionParams params) {                                \
    general<T, __VA_ARGS__>(params);                                                               \
  }
#define GENERAL(INDEX, ...)                                                                        \
  GENERAL_KERNEL(e4m3, __VA_ARGS__)                                                                \
  GENERAL_KERNEL(f32, __VA_ARGS__)                                                                 \
  GENERAL_KERNEL(f16, __VA_ARGS__) GENERAL_KERNEL(bf16, __VA_ARGS__)
GENERAL_TILINGS(GENERAL)
