// The gated delta rule, token by token, in f32.
//
// Contract: for each sequence of up to `short_len` tokens, reads the state in its read slot,
// advances it, and writes it to its write slot, which may be the same. With `conv`, each sequence
// has one token, the slots differ, and there is one slice. Q, K and V then pass through the
// convolution first, and the result through a gated RMSNorm. Tiling: a block holds RECURRENT_PACKS
// packs of every row of one head's state, in registers. A warp has four packs, and its eight groups
// of four lanes share the rows, so a sum over rows is three shuffles.
#include "common/reduce.cuh"
#include "common/vec.cuh"
#include "recurrent/members.cuh"

constexpr int WARPS = RECURRENT_THREADS / WARP, GROUPS = 8, GROUP_LANES = WARP / GROUPS;
static_assert(WARPS * GROUP_LANES == RECURRENT_PACKS);

DEVICE float groups_sum(float x) {
  UNROLL for (int step = GROUP_LANES; step < WARP; step *= 2) x +=
      __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// One element of Q, K or V.
template <class T> struct Input {
  // By age, as in conv.cu. The first is the element itself.
  float window[FEW_CONV_TAPS] = {}, weights[FEW_CONV_TAPS] = {};
  // In the convolution, or negative for padding.
  int channel = -1;
  // Of the blocks that share a key head, one stores its channels.
  bool stores;

  // The block's inputs are ROWS of Q, ROWS of K, and then its columns of V.
  template <int ROWS>
  DEVICE void load(const DeltaParams &p, int index, int seq, int token, int head,
                   int first_column) {
    const int part = min(index / ROWS, 2), key_head = key_head_of(p, head);
    const Heads &source = part == 0 ? p.query : part == 1 ? p.keys : p.values;
    const int own_head = part < 2 ? key_head : head, dim = part < 2 ? p.key_dim : p.value_dim;
    const int column = index - part * ROWS + (part < 2 ? 0 : first_column);
    if (column >= dim) return;
    window[0] =
        to_f32(global<T>(head_address(source, 0, token, own_head) + column * source.dim_stride));
    if (!p.conv.taps) return;

    channel = part * p.key_heads * p.key_dim + own_head * dim + column;
    stores =
        part == 2 || head == (p.tiled ? key_head : key_head * (int(p.heads.value) / p.key_heads));
    const Slot from(p.conv.states, p.members.read_slots, seq);
    const int kept = p.conv.taps - 1;
    UNROLL for (int age = 0; age < FEW_CONV_TAPS; ++age) {
      if (age <= kept) weights[age] = element(p.conv.weight, channel, kept - age);
      if (age <= kept && age > 0) window[age] = from.read(kept - age, channel);
    }
  }

  DEVICE float finish(const DeltaParams &p, int seq) const {
    if (channel < 0) return window[0];
    const Slot to(p.conv.states, p.members.write_slots, seq);
    const int kept = p.conv.taps - 1;
    float sum = 0.f;
    UNROLL for (int age = FEW_CONV_TAPS - 1; age >= 0; --age) {
      sum += weights[age] * window[age];
      if (stores && age < kept) to.write(kept - 1 - age, channel, window[age]);
    }
    return rounded_to<T>(silu(sum));
  }
};

// All of the block's threads call this. `y` is the same in each group of lanes.
template <class T, int N>
DEVICE void gated_norm(const DeltaParams &p, float (&y)[N], int token, int head, int column) {
  __shared__ float squares_of_warp[WARPS];
  float weight[N] = {}, gate[N] = {}, squares = 0.f;
  UNROLL for (int i = 0; i < N; ++i) {
    if (column >= p.value_dim) break;
    weight[i] = to_f32(global<T>(p.norm.data + (column + i) * p.norm.stride)) + p.norm.offset;
    gate[i] =
        to_f32(global<T>(head_address(p.gate, 0, token, head) + (column + i) * p.gate.dim_stride));
    y[i] = rounded_to<T>(y[i]);
    squares += y[i] * y[i];
  }
  squares = lanes_sum(squares, GROUP_LANES);
  if (lane_id() == 0) squares_of_warp[threadIdx.x / WARP] = squares;
  __syncthreads();
  squares = 0.f;
  UNROLL for (float part : squares_of_warp) squares += part;
  const float scale = rsqrtf(squares / p.value_dim + p.norm.eps);
  UNROLL for (int i = 0; i < N; ++i) y[i] = rounded_to<T>(y[i] * scale * weight[i]) * silu(gate[i]);
}

template <class T, int N, int ROWS> DEVICE void delta_recurrent(const DeltaParams &p) {
  constexpr int COLUMNS = RECURRENT_PACKS * N, INPUTS = 2 * ROWS + COLUMNS,
                OWN_ROWS = ROWS / GROUPS;
  constexpr int ROUNDS = ceil_div(INPUTS, RECURRENT_THREADS);
  // Tokens take turns at the two, which spares each a second barrier.
  __shared__ __align__(16) float staged[2][INPUTS];
  int seq = blockIdx.x;
  const int first_column = split_off(seq, p.slices) * COLUMNS, head = split_off(seq, p.heads);
  const int group = lane_id() / GROUP_LANES;
  const int own_column = (threadIdx.x / WARP * GROUP_LANES + lane_id() % GROUP_LANES) * N;
  const int column = first_column + own_column;
  // Runs of four, so that a lane reads its keys 16 bytes at a time.
  const auto row_of = [&](int r) { return (r / 4 * GROUPS + group) * 4 + r % 4; };
  const auto is_inside = [&](int r) { return row_of(r) < p.key_dim && column < p.value_dim; };
  await_previous_kernel();
  const Span span(p.members, seq);
  if (span.count == 0 || span.count > p.short_len) return;

  using Values = Pack<float, N>;
  const Slot from(p.states, p.members.read_slots, seq, head);
  const Slot to(p.states, p.members.write_slots, seq, head);
  Values state[OWN_ROWS];
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    state[r] = Values::of([&](int) { return is_inside(r) ? from.filler : 0.f; });
    if (from.start && is_inside(r)) state[r] = Values::load(from.address(row_of(r), column));
  }

#pragma unroll 1
  for (int token = span.first; token < span.first + span.count; ++token) {
    float *const q = staged[token % 2], *const k = q + ROWS, *const v = k + ROWS;
    const auto each_input = [&](auto visit) {
      UNROLL for (int i = 0; i < ROUNDS; ++i) {
        const int index = i * RECURRENT_THREADS + threadIdx.x;
        if (index < INPUTS) visit(i, index);
      }
    };
    Input<T> inputs[ROUNDS];
    each_input([&](int i, int index) {
      inputs[i].template load<ROWS>(p, index, seq, token, head, first_column);
    });
    const Gates gates(p, token, head);
    each_input([&](int i, int index) { q[index] = inputs[i].finish(p, seq); });
    __syncthreads();

    float q_squares = 0.f, k_squares = 0.f, recalled[N] = {}, y[N] = {}, delta[N];
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      const float query = q[row_of(r)], key = k[row_of(r)];
      q_squares += query * query, k_squares += key * key;
      UNROLL for (int i = 0; i < N; ++i) recalled[i] += key * state[r].words[i];
    }
    const float q_scale = unit_scale(groups_sum(q_squares)) * rsqrtf(p.key_dim);
    const float k_scale = unit_scale(groups_sum(k_squares)), decay = expf(gates.log_decay);
    UNROLL for (int i = 0; i < N; ++i) {
      delta[i] =
          k_scale * gates.beta * (v[own_column + i] - decay * k_scale * groups_sum(recalled[i]));
    }
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      UNROLL for (int i = 0; i < N; ++i) {
        float &x = state[r].words[i];
        x = decay * x + k[row_of(r)] * delta[i];
        y[i] += q[row_of(r)] * x;
      }
    }
    UNROLL for (int i = 0; i < N; ++i) y[i] = q_scale * groups_sum(y[i]);

    if (p.norm.data) gated_norm<T>(p, y, token, head, column);
    const uint64_t row = uint64_t(token) * p.heads.value + head;
    if (group == 0 && column < p.value_dim)
      Pack<T, N>::of([&](int i) {
        return y[i];
      }).store(p.out + (row * p.value_dim + column) * sizeof(T));
  }
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    if (to.start && is_inside(r)) state[r].store(to.address(row_of(r), column));
  }
}

#define KERNEL(T, FORM, N, ROWS)                                                                   \
  extern "C" __global__ void __launch_bounds__(RECURRENT_THREADS, MAX_KEY_DIM / ROWS)              \
      delta_recurrent_##T##_##FORM##_##ROWS(const __grid_constant__ DeltaParams params) {          \
    delta_recurrent<T, N, ROWS>(params);                                                           \
  }
#define KERNELS(T)                                                                                 \
  KERNEL(T, wide, 4, 128)                                                                          \
  KERNEL(T, scalar, 1, 128) KERNEL(T, wide, 4, 256) KERNEL(T, scalar, 1, 256)
static_assert(USUAL_KEY_DIM == 128 && MAX_KEY_DIM == 256);
KERNELS(f32)
KERNELS(f16)
KERNELS(bf16)
