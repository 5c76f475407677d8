// A causal depthwise convolution with SiLU, over packed sequences.
//
// Contract: out = silu(sum of weight[channel, tap] x[token - (taps - 1) + tap, channel]). The
// tokens before a sequence's first come from its read slot, and its last taps - 1 go to its write
// slot, which may be the same. Those up to each earlier token go to that token's slot, if it has
// one. Without `has_silu` the result is the sum. The wide form takes up to FEW_CONV_TAPS.
// Tiling: a thread slides a window down one pack of channels, for a run of CONV_RUN tokens. The
// thread with a sequence's first run is the only one to touch those channels of its state.
#include "common/sync.cuh"
#include "common/vec.cuh"
#include "recurrent/members.cuh"

static_assert(MAX_CONV_TAPS <= CONV_RUN);

// Tokens that a thread loads before it computes any.
constexpr int AHEAD = 8;

template <class T, int N> DEVICE void conv(const ConvParams &p) {
  using Values = Pack<T, N>;
  constexpr int TAPS = N > 1 ? FEW_CONV_TAPS : MAX_CONV_TAPS;
  int number = blockIdx.x;
  const int channel = (split_off(number, p.tiles) * CONV_THREADS + threadIdx.x) * N;
  await_previous_kernel();
  const Run<CONV_RUN> run(p.members, number);
  if (channel >= p.channels || run.count == 0) return;

  const int kept = p.conv.taps - 1;
  const Slot from(p.conv.states, p.members.read_slots, run.seq);
  const Address x = p.x.data + run.span.first * p.x.row_stride + channel * p.x.column_stride;
  // Before the sequence's first token, this reaches into the state.
  const auto fetch = [&](float(&to)[N], int token) {
    if (token < 0) {
      UNROLL for (int i = 0; i < N; ++i) to[i] = from.read(kept + token, channel + i);
    } else {
      const Values values = Values::load(x + token * p.x.row_stride);
      UNROLL for (int i = 0; i < N; ++i) to[i] = values[i];
    }
  };

  // In both arrays, entry n belongs to the token n places before the current one.
  float weights[TAPS][N] = {}, window[TAPS][N] = {};
  UNROLL for (int age = 0; age < TAPS; ++age) {
    if (age > kept) break;
    UNROLL for (int i = 0; i < N; ++i) weights[age][i] =
        element(p.conv.weight, channel + i, kept - age);
    if (age > 0) fetch(window[age], run.offset - age);
  }
  if (run.offset == 0) {
    const int count = run.span.count;
#pragma unroll 1
    for (int seen = p.members.token_slots.data ? 1 : count; seen <= count; ++seen) {
      const bool is_last = seen == count;
      const Slot to(p.conv.states, is_last ? p.members.write_slots : p.members.token_slots,
                    is_last ? run.seq : run.span.first + seen - 1);
      // When the state is updated in place, each row overwrites one that has already been read.
#pragma unroll 1
      for (int row = 0; row < kept; ++row) {
        float values[N];
        fetch(values, seen - kept + row);
        UNROLL for (int i = 0; i < N; ++i) to.write(row, channel + i, values[i]);
      }
    }
  }

  const int end = run.offset + run.count;
#pragma unroll 1
  for (int first = run.offset; first < end; first += AHEAD) {
    Values loaded[AHEAD];
    UNROLL for (int t = 0; t < AHEAD; ++t) loaded[t] =
        Values::load(x + min(first + t, end - 1) * p.x.row_stride);
    UNROLL for (int t = 0; t < AHEAD; ++t) {
      const Values result = Values::of([&](int i) {
        float sum = 0.f;
        window[0][i] = loaded[t][i];
        UNROLL for (int age = TAPS - 1; age >= 0; --age) {
          if (age <= kept) sum += weights[age][i] * window[age][i];
          if (age > 0) window[age][i] = window[age - 1][i];
        }
        return p.has_silu ? silu(sum) : sum;
      });
      const uint64_t token = run.span.first + first + t;
      if (first + t < end) result.store(p.out + (token * p.channels + channel) * sizeof(T));
    }
  }
}

PACKED_KERNELS(conv, ConvParams, CONV_THREADS)
