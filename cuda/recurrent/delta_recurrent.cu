// The gated delta rule, token by token, in f32.
//
// Contract: for each sequence of up to `short_len` tokens, reads the state in its read slot,
// advances it, and writes it to its write slot, which may be the same. In the `layer` form, and the
// `rewinding` one that is like it, each has up to FEW_TOKENS, the slots differ, and there is one
// slice. Q, K and V then pass through the convolution first, and the result through a gated
// RMSNorm. The state after each earlier token goes to that token's slot, if it has one.
// Tiling: a block holds RECURRENT_PACKS packs of every row of one head's state, in registers. A
// pack is N floats: 4, 2 or 1. A warp has four packs, and its eight groups of four lanes share the
// rows, so a sum over rows is three shuffles. If `by_token` is set, each token has blocks of its
// own. They advance the state through the sequence's earlier tokens again, which takes less time
// than it would to finish and store those.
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

// One element of Q, K or V. A block's are ROWS of Q, ROWS of K, and then its columns of V.
template <class T, int ROWS> class Input {
  // The address for token 0. Padding reads a head's last column, and gives zero.
  Address first;
  uint64_t token_stride;
  bool present;
  // Its channel in the convolution. Of the blocks that share a key head, one stores its channels.
  int channel;
  bool stores;
  // Entry n belongs to the token n places before the current one.
  float window[FEW_CONV_TAPS], weights[FEW_CONV_TAPS];

public:
  DEVICE void locate(const DeltaParams &p, int index, int head, int first_column) {
    const int part = min(index / ROWS, 2), key_head = key_head_of(p, head);
    const Heads &source = part == 0 ? p.query : part == 1 ? p.keys : p.values;
    const int own_head = part < 2 ? key_head : head, dim = part < 2 ? p.key_dim : p.value_dim;
    const int wanted = index - part * ROWS + (part < 2 ? 0 : first_column),
              column = min(wanted, dim - 1);
    first = head_address(source, 0, 0, own_head) + column * source.dim_stride;
    token_stride = source.token_stride, present = wanted < dim;
    channel = part * p.key_heads * p.key_dim + own_head * dim + column;
    const int first_sharer = p.tiled ? key_head : key_head * (int(p.heads.value) / p.key_heads);
    stores = present && (part == 2 || head == first_sharer);
  }

  DEVICE void locate_gate(const DeltaParams &p, int head, int column) {
    first = head_address(p.gate, 0, 0, head) + min(column, p.value_dim - 1) * p.gate.dim_stride;
    token_stride = p.gate.token_stride, stores = false;
  }

  DEVICE void load_history(const DeltaParams &p, const Slot &from) {
    const int kept = p.conv.taps - 1;
    UNROLL for (int age = 0; age < FEW_CONV_TAPS; ++age) {
      weights[age] = element(p.conv.weight, channel, max(kept - age, 0));
      if (age > 0) window[age] = from.read(max(kept - age, 0), channel);
    }
  }

  DEVICE T load(int token) const { return global<T>(first + token * token_stride); }

  DEVICE float plain(T loaded) const { return present ? to_f32(loaded) : 0.f; }

  // Takes the tokens in turn.
  DEVICE float convolved(const DeltaParams &p, T loaded) {
    float sum = 0.f;
    window[0] = to_f32(loaded);
    UNROLL for (int age = FEW_CONV_TAPS - 1; age >= 0; --age) {
      if (age < p.conv.taps) sum += weights[age] * window[age];
      if (age > 0) window[age] = window[age - 1];
    }
    return present ? rounded_to<T>(silu(sum)) : 0.f;
  }

  DEVICE void store_history(const DeltaParams &p, const Slot &to) const {
    UNROLL for (int age = 1; age < FEW_CONV_TAPS; ++age) {
      if (stores && age < p.conv.taps) to.write(p.conv.taps - 1 - age, channel, window[age]);
    }
  }
};

// The gated RMSNorm, for a lane's columns.
template <class T, int N> struct GatedNorm {
  T weight[N];

  DEVICE void load_weight(const DeltaParams &p, int column) {
    UNROLL for (int i = 0; i < N; ++i) weight[i] =
        global<T>(p.norm.data + min(column + i, p.value_dim - 1) * p.norm.stride);
  }

  // All of the block's threads call this. `y` is the same in each group of lanes. Two calls in a
  // row must differ in `turn`, which spares a second barrier.
  DEVICE void apply(const DeltaParams &p, float (&y)[N], const float *gate, int column,
                    int turn) const {
    __shared__ float both[2][WARPS];
    float(&squares_of_warp)[WARPS] = both[turn];
    float squares = 0.f;
    UNROLL for (float &x : y) x = rounded_to<T>(x), squares += x * x;
    squares = lanes_sum(column < p.value_dim ? squares : 0.f, GROUP_LANES);
    if (lane_id() == 0) squares_of_warp[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = 0.f;
    UNROLL for (float part : squares_of_warp) squares += part;
    const float scale = rsqrtf(squares / p.value_dim + p.norm.eps);
    UNROLL for (int i = 0; i < N; ++i) {
      y[i] = rounded_to<T>(y[i] * scale * (to_f32(weight[i]) + p.norm.offset)) * silu(gate[i]);
    }
  }
};

// Starts to bring a block's part of a state into the L2 cache, while the previous kernel still
// runs. A stale slot would only waste that.
template <int COLUMNS>
DEVICE void prefetch_state(const DeltaParams &p, int seq, int head, int first_column) {
  constexpr int LINE_COLUMNS = LINE_BYTES / sizeof(float), LINES = COLUMNS / LINE_COLUMNS;
  if (blockIdx.x >= p.early_blocks) return;
  const Slot slot(p.states, p.members.read_slots, seq, head);
  const int column = first_column + threadIdx.x % LINES * LINE_COLUMNS;
  if (!slot.start || column >= p.value_dim) return;
  for (int row = threadIdx.x / LINES; row < p.key_dim; row += RECURRENT_THREADS / LINES)
    prefetch_line(slot.address(row, column));
}

// Without TOKEN_SLOTS those are ignored, which leaves the layer form enough registers.
template <class T, int N, int ROWS, bool LAYER, bool TOKEN_SLOTS>
DEVICE void delta_recurrent(const DeltaParams &p) {
  constexpr int COLUMNS = RECURRENT_PACKS * N, INPUTS = 2 * ROWS + COLUMNS,
                OWN_ROWS = ROWS / GROUPS;
  constexpr int ROUNDS = ceil_div(INPUTS, RECURRENT_THREADS);
  // The layer form stages all of its tokens at once, each with the norm's gate behind it. In the
  // others, tokens alternate between two buffers, so each needs only one barrier.
  __shared__ __align__(16) float staged[LAYER ? FEW_TOKENS : 2][INPUTS + LAYER * COLUMNS];
  __shared__ Gates staged_gates[FEW_TOKENS];
  int seq = blockIdx.x;
  const int first_column = split_off(seq, p.slices) * COLUMNS, head = split_off(seq, p.heads);
  const int group = lane_id() / GROUP_LANES;
  const int own_column = (threadIdx.x / WARP * GROUP_LANES + lane_id() % GROUP_LANES) * N;
  const int column = first_column + own_column;
  // Runs of four, so that a lane reads its keys 16 bytes at a time.
  const auto row_of = [&](int r) { return (r / 4 * GROUPS + group) * 4 + r % 4; };
  const auto is_inside = [&](int r) { return row_of(r) < p.key_dim && column < p.value_dim; };
  // With a few tokens, idle blocks stay resident until the next kernel's blocks have been placed:
  // see `Grid::paired`.
  const bool reads_early = LAYER && p.settled;
  if (reads_early && p.is_paired) release_next_kernel();
  const bool by_token = LAYER && TOKEN_SLOTS && p.by_token;
  const int own_token = seq;
  if (by_token) {
    if (!reads_early) await_previous_kernel();
    seq = sequence_of(p.members, own_token);
  }
  if (seq >= p.members.seqs) return await_previous_kernel();
  Input<T, ROWS> inputs[ROUNDS];
  UNROLL for (int i = 0; i < ROUNDS; ++i) inputs[i].locate(
      p, min(i * RECURRENT_THREADS + int(threadIdx.x), INPUTS - 1), head, first_column);
  if (!reads_early) prefetch_state<COLUMNS>(p, seq, head, first_column), await_previous_kernel();
  Span span(p.members, seq);
  if (span.count == 0 || span.count > (LAYER ? FEW_TOKENS : p.short_len))
    return await_previous_kernel();

  using Values = Pack<float, N>;
  const Slot from(p.states, p.members.read_slots, seq, head);
  const bool ends_early = by_token && own_token + 1 < span.first + span.count;
  if (ends_early) span.count = own_token + 1 - span.first;
  const Indices &last_slots = ends_early ? p.members.token_slots : p.members.write_slots;
  const Slot to(p.states, last_slots, ends_early ? own_token : seq, head);
  const Slot conv_from(p.conv.states, p.members.read_slots, seq),
      conv_to(p.conv.states, last_slots, ends_early ? own_token : seq);
  Values state[OWN_ROWS];
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    state[r] = Values::of([&](int) { return is_inside(r) ? from.filler : 0.f; });
    if (from.start && is_inside(r)) state[r] = Values::load(from.address(row_of(r), column));
  }

  const auto store_state = [&](const Slot &slot) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      if (slot.start && is_inside(r)) state[r].store(slot.address(row_of(r), column));
    }
  };
  const auto has_own_slot = [&](int t) {
    return TOKEN_SLOTS && !by_token && p.members.token_slots.data && t + 1 < span.count;
  };

  GatedNorm<T, N> norm;
  if constexpr (LAYER) {
    UNROLL for (auto &input : inputs) input.load_history(p, conv_from);
    norm.load_weight(p, column);
    for (const PerHead *of : {&p.a_log, &p.dt_bias}) prefetch_line(of->data + head * of->stride);
    if (reads_early) await_previous_kernel();

    // The threads that have no input in the last round take the gate.
    static_assert(INPUTS + COLUMNS == ROUNDS * RECURRENT_THREADS);
    const int gate_column = threadIdx.x + (ROUNDS - 1) * RECURRENT_THREADS - INPUTS;
    if (gate_column >= 0) inputs[ROUNDS - 1].locate_gate(p, head, gate_column);
    T loaded[ROUNDS][FEW_TOKENS];
    UNROLL for (int t = 0; t < FEW_TOKENS; ++t) {
      if (t >= span.count) break;
      UNROLL for (int i = 0; i < ROUNDS; ++i) loaded[i][t] = inputs[i].load(span.first + t);
    }
    if (threadIdx.x < span.count)
      staged_gates[threadIdx.x] = RawGates(p, span.first + threadIdx.x, head).activated(p);
    UNROLL for (int t = 0; t < FEW_TOKENS; ++t) {
      if (t >= span.count) break;
      UNROLL for (int i = 0; i < ROUNDS; ++i) {
        const int index = i * RECURRENT_THREADS + threadIdx.x;
        staged[t][index] =
            index < INPUTS ? inputs[i].convolved(p, loaded[i][t]) : to_f32(loaded[i][t]);
      }
      if (has_own_slot(t)) {
        const Slot own(p.conv.states, p.members.token_slots, span.first + t);
        UNROLL for (auto &input : inputs) input.store_history(p, own);
      }
    }
    UNROLL for (auto &input : inputs) input.store_history(p, conv_to);
    __syncthreads();
  }

#pragma unroll 1
  for (int t = 0; t < span.count; ++t) {
    const int token = span.first + t;
    float *const q = staged[LAYER ? t : t % 2], *const k = q + ROWS, *const v = k + ROWS;
    Gates gates;
    if constexpr (LAYER) {
      gates = staged_gates[t];
    } else {
      T loaded[ROUNDS];
      UNROLL for (int i = 0; i < ROUNDS; ++i) loaded[i] = inputs[i].load(token);
      gates = RawGates(p, token, head).activated(p);
      UNROLL for (int i = 0; i < ROUNDS; ++i) {
        const int index = i * RECURRENT_THREADS + threadIdx.x;
        if (index < INPUTS) q[index] = inputs[i].plain(loaded[i]);
      }
      __syncthreads();
    }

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
    if (by_token && token != own_token) continue;
    UNROLL for (int i = 0; i < N; ++i) y[i] = q_scale * groups_sum(y[i]);

    if constexpr (LAYER) norm.apply(p, y, q + INPUTS + own_column, column, t % 2);
    const uint64_t row = uint64_t(token) * p.heads.value + head;
    if (group == 0 && column < p.value_dim)
      Pack<T, N>::of([&](int i) {
        return y[i];
      }).store(p.out + (row * p.value_dim + column) * sizeof(T));
    if (has_own_slot(t)) store_state(Slot(p.states, p.members.token_slots, token, head));
  }
  store_state(to);
}

#define KERNEL(T, FORM, N, ROWS, LAYER, TOKEN_SLOTS)                                               \
  extern "C" __global__ void __launch_bounds__(RECURRENT_THREADS, MAX_KEY_DIM / ROWS)              \
      delta_recurrent_##T##_##FORM##_##ROWS(const __grid_constant__ DeltaParams params) {          \
    delta_recurrent<T, N, ROWS, LAYER, TOKEN_SLOTS>(params);                                       \
  }
#define KERNELS_OF(T, ROWS)                                                                        \
  KERNEL(T, wide, 4, ROWS, false, true)                                                            \
  KERNEL(T, pairs, 2, ROWS, false, true)                                                           \
  KERNEL(T, scalar, 1, ROWS, false, true)                                                          \
  KERNEL(T, layer, 4, ROWS, true, false) KERNEL(T, rewinding, 4, ROWS, true, true)
#define KERNELS(T) KERNELS_OF(T, 128) KERNELS_OF(T, 256)
static_assert(USUAL_KEY_DIM == 128 && MAX_KEY_DIM == 256);
KERNELS(f32)
KERNELS(f16)
KERNELS(bf16)
