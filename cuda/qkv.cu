// Everything between a QKV projection and attention: norm, RoPE and the cache write.
//
// Contract: each head of up to three parts is optionally normalised, optionally rotated, rounded
// to T, and written to a new tensor or to its token's cache slot. A slot out of range is skipped,
// and a position out of range makes the rotated columns NaN. A finite value stays finite in an
// f16 cache, and an FP8 one saturates.
// Tiling: a group of lanes takes up to QKV_HEADS heads of one token, a unit (see rotary.cuh)
// a lane. Only a head of more than 32 units makes a lane loop, and then a norm reads the later
// units twice.
#include "common/fp8.cuh"
#include "common/reduce.cuh"
#include "common/rotary.cuh"
#include "common/vec.cuh"

template <class T, int N>
DEVICE void store_converted(const QkvPart &part, Address head, int pack, const float *x) {
  if (part.destination_dtype == DTYPE_E4M3) {
    global<CodeWord<N>>(head + pack * pack_stride<e4m3, N>(part.destination.dim_stride)) =
        to_codes<N>([&](int j) { return rounded_to<T>(x[j]) * part.inverse_scale; });
    return;
  }
  with_dtype(part.destination_dtype, [&](auto zero) {
    using Stored = decltype(zero);
    Pack<Stored, N>::of([&](int j) {
      if constexpr (std::is_same_v<Stored, T>)
        return x[j];
      else if constexpr (std::is_same_v<Stored, f16>)
        return saturate_f16(rounded_to<T>(x[j]));
      else
        return rounded_to<T>(x[j]);
    }).store(head + pack * pack_stride<Stored, N>(part.destination.dim_stride));
  });
}

// The angles of a unit's pairs, each at the token's position on its own axis.
template <int N>
DEVICE Angles<f32, N> angles_on_axes(const QkvParams &p, uint32_t rotary_dim, uint32_t token,
                                     int unit) {
  Angles<f32, N> angles = Angles<f32, N>::unknown();
  UNROLL for (int j = 0; j < N; ++j) {
    const uint32_t pair = unit * N + j, axis = global<uint32_t>(p.pair_axes, pair);
    const RawIndex position = load_index(p.positions, token, axis * p.axis_stride);
    if (!position.below(p.table_positions)) continue;
    const auto own = Angles<f32, 1>::load(p.table, rotary_dim, position.low, pair);
    angles.cos.words[j] = own.cos[0], angles.sin.words[j] = own.sin[0];
  }
  return angles;
}

template <class T, int N, bool AXES = false> DEVICE void qkv(const QkvParams &p) {
  using Values = Pack<T, N>;
  constexpr int HEADS = QKV_HEADS;
  const int lanes = 1 << p.lanes_per_group_log2, lane = threadIdx.x & (lanes - 1);
  const uint64_t thread = uint64_t(blockIdx.x) * QKV_THREADS + threadIdx.x;
  // Threads past the end repeat the last group and store nothing, so that warps stay whole.
  const uint64_t group = min(thread >> p.lanes_per_group_log2, p.groups - 1);
  bool stores = thread >> p.lanes_per_group_log2 < p.groups;
  const uint32_t token = divide(group, p.groups_per_token);
  const uint32_t token_group = group - token * p.groups_per_token.value;
  const QkvPart &part =
      p.parts[(token_group >= p.parts[1].first_group) + (token_group >= p.parts[2].first_group)];
  const uint32_t first_head = (token_group - part.first_group) * p.heads_per_group;
  const int heads = min(p.heads_per_group, part.heads - first_head);
  const int units = ceil_div(part.dim, 2 * N);
  const Address source = head_address(part.source, 0, token, first_head);
  if (p.is_paired) release_next_kernel();
  await_previous_kernel();

  Values x[HEADS][2];
  const auto load = [&](const Unit<N> &unit) {
    UNROLL for (int h = 0; h < HEADS; ++h) {
      UNROLL for (int side = 0; side < 2; ++side) {
        const uint64_t offset = unit.packs[side] * pack_stride<T, N>(part.source.dim_stride);
        x[h][side] = {};
        if (unit.present[side] && h < heads)
          x[h][side] = Values::load(source + h * part.source.head_stride + offset);
      }
    }
  };
  float squares[HEADS] = {};
  const auto add_squares = [&] {
    UNROLL for (int h = 0; h < HEADS; ++h) {
      UNROLL for (int j = 0; j < 2 * N; ++j) squares[h] += x[h][j / N][j % N] * x[h][j / N][j % N];
    }
  };

  const RawIndex position = part.rotary_dim ? load_index(p.positions, token) : RawIndex{};
  const RawIndex slot = part.cached ? load_index(p.slots, token) : RawIndex{};
#pragma unroll 1
  for (int later = lane + lanes; part.norm.data && later < units; later += lanes) {
    load(Unit<N>(part, later, p.interleaved));
    add_squares();
  }
  Unit<N> unit(part, lane, p.interleaved);
  Values weight[2];
  Angles<f32, N> angles;
  const auto load_with_factors = [&](int index) {
    load(unit);
    UNROLL for (int side = 0; side < 2; ++side) {
      const uint64_t offset = unit.packs[side] * pack_stride<T, N>(part.norm.stride);
      weight[side] = {};
      if (part.norm.data && unit.present[side])
        weight[side] = Values::load(part.norm.data + offset);
    }
    angles = Angles<f32, N>::unknown();
    if (AXES && unit.rotated)
      angles = angles_on_axes<N>(p, part.rotary_dim, token, index);
    else if (unit.rotated && position.below(p.table_positions))
      angles = Angles<f32, N>::load(p.table, part.rotary_dim, position.low, index);
  };
  load_with_factors(lane);

  // A position and then its angles take two trips to memory, with too few threads to hide them. So
  // each token brings into the L2 cache what a later one will read.
  RawIndex later_position{UINT32_MAX, 0};
  if (N > 1 && token < p.prefetch_end) {
    const uint32_t head = lane % HEADS, offset = lane / HEADS * LINE_BYTES;
    const Address later =
        head_address(part.source, 0, token + p.prefetch_distance, first_head + head);
    if (head < heads && offset < part.dim * sizeof(T)) prefetch_line(later + offset);
    if (token_group == 0 && lane * LINE_BYTES < part.rotary_dim * 4)
      later_position = load_index(p.positions, token + p.prefetch_distance);
  }

  float scale[HEADS];
  UNROLL for (float &each : scale) each = 1.f;
  if (p.parts[0].norm.data) {
    add_squares();
    UNROLL for (int h = 0; h < HEADS; ++h) {
      const float mean = __fdividef(lanes_sum(squares[h], lanes), part.dim);
      if (part.norm.data) scale[h] = rsqrtf(mean + part.norm.eps);
      x[h][0].forget_unpacked(), x[h][1].forget_unpacked();
    }
  }

  Address destination = head_address(part.destination, 0, token, first_head);
  if (part.cached) {
    stores &= slot.below(p.slot_count);
    const uint32_t block = divide(int(slot.low & INT32_MAX), p.block_size);
    const uint32_t offset = slot.low - block * uint32_t(p.block_size.value);
    destination = head_address(part.destination, block, offset, first_head);
  }
  if (!stores) return;

  // COMMON is the usual case: every head has a whole unit that is rotated, and is stored as T.
  // Without branches between them, the heads' instructions fill each other's latencies.
  const auto finish = [&](auto common, bool interleaved) {
    constexpr bool COMMON = decltype(common)::value;
    float gains[2 * N];
    UNROLL for (int j = 0; j < 2 * N; ++j) gains[j] =
        weight[j / N][j % N] + (part.norm.data ? part.norm.offset : 1.f);
    UNROLL for (int h = 0; h < HEADS; ++h) {
      if (!COMMON && h >= heads) break;
      float y[2 * N];
      UNROLL for (int j = 0; j < 2 * N; ++j) y[j] = x[h][j / N][j % N] * scale[h] * gains[j];
      if (COMMON || unit.rotated) angles.rotate(y, interleaved);
      const Address head = destination + h * part.destination.head_stride;
      UNROLL for (int side = 0; side < 2; ++side) {
        if constexpr (COMMON)
          Values::of([&](int j) {
            return y[side * N + j];
          }).store(head + unit.packs[side] * Values::BYTES);
        else if (unit.present[side])
          store_converted<T, N>(part, head, unit.packs[side], y + side * N);
      }
    }
  };
#pragma unroll 1
  for (int index = lane; index < units;) {
    const bool common =
        N > 1 && heads == HEADS && unit.rotated && part.destination_dtype == dtype_of<T>;
    if (!common)
      finish(std::false_type{}, p.interleaved);
    else if (p.interleaved)
      finish(std::true_type{}, true);
    else
      finish(std::true_type{}, false);
    index += lanes;
    if (index < units) {
      unit = Unit<N>(part, index, p.interleaved);
      load_with_factors(index);
    }
  }
  if (later_position.below(p.table_positions))
    prefetch_line(p.table + uint64_t(later_position.low) * part.rotary_dim * 4 + lane * LINE_BYTES);
}

// The launch bound is four times the block's size, which limits registers so that four blocks fit a
// multiprocessor.
PACKED_KERNELS(qkv, QkvParams, 4 * QKV_THREADS)

template <class T, int N> DEVICE void qkv_axes(const QkvParams &p) { qkv<T, N, true>(p); }
PACKED_KERNELS(qkv_axes, QkvParams, 4 * QKV_THREADS)
