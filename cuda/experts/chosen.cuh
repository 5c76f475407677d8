// The matrices of the experts that one token chose, seen as one: see `ChosenParams`.
//
// Several tokens take turns at the blocks. If two chose the same expert, the later finds it in the
// L2 cache.
#pragma once
#include "abi_experts.cuh"
#include "experts/gating.cuh"
#include "experts/routing.cuh"
#include "linear/weight_ring.cuh"

// For a router that chooses by logits of 16 bits, which leave room for the expert's number in a
// key. It is short enough for every warp of the experts' products to repeat.
template <class T> class ChoiceByLogit {
  const RouteParams &p;
  const Address logits;

  DEVICE float logit(int expert) const {
    return to_f32(global<T>(logits, min(expert, p.experts - 1)));
  }

  template <int SLOTS> DEVICE uint32_t choose_among() const {
    uint32_t keys[SLOTS], last = 0, own = 0;
    UNROLL for (int i = 0; i < SLOTS; ++i) {
      const int expert = i * WARP + lane_id();
      const uint32_t order = (order_of(logit(expert)) ^ INT_MIN) | (MAX_EXPERTS - 1);
      keys[i] = expert < p.experts ? order - expert : 0;
    }
#pragma unroll 1
    for (int choice = 0; choice < p.choices; ++choice) {
      // The subtraction wraps round, which makes the key just below the last choice's the largest.
      uint32_t best = 0;
      UNROLL for (uint32_t key : keys) best = max(best, key - last);
      last += __reduce_max_sync(ALL_LANES, best);
      if (lane_id() == choice) own = ~last % MAX_EXPERTS;
    }
    return own;
  }

public:
  DEVICE ChoiceByLogit(const RouteParams &p, uint32_t token)
      : p(p), logits(element_address(p.logits, token, 0)) {}

  // Lane n gets the n-th choice.
  DEVICE uint32_t expert() const {
    return p.experts <= 4 * WARP ? choose_among<4>() : choose_among<MAX_EXPERTS / WARP>();
  }

  DEVICE float weight(uint32_t expert) const {
    const float largest = fmaxf(-FLT_MAX, logit(__shfl_sync(ALL_LANES, expert, 0)));
    float sum = 0.f;
    bool spoilt = false;
#pragma unroll 1
    for (int other = lane_id(); other < p.experts; other += WARP)
      sum = __fadd_rn(sum, term_of(p, logit(other), largest)), spoilt |= isnan(logit(other));
    const float share = reciprocal_or_zero(lanes_sum(sum));
    return weight_of_choice(p, expert, score_of(p, term_of(p, logit(expert), largest), share),
                            __any_sync(ALL_LANES, spoilt));
  }
};

template <class T> class ChosenMatrices {
  const ChosenParams &params;
  const LinearParams &p;
  const uint32_t token = blockIdx.x % p.tokens;
  // Each lane holds the choice with its own number. An expert out of range becomes the first, with
  // a weight of NaN.
  uint32_t expert = 0;
  float weight = 0.f;

  // Lanes may ask for different choices, but the whole warp must ask.
  DEVICE uint32_t expert_of(int choice) const { return __shfl_sync(ALL_LANES, expert, choice); }
  DEVICE float weight_of(int choice) const { return __shfl_sync(ALL_LANES, weight, choice); }

  // Converts a step's or a tile's index, in place, to one within its expert's matrix, and returns
  // which choice that expert is.
  DEVICE int split_choice(int &number) const {
    int choice = number;
    number = split_off(choice, params.each);
    return choice;
  }

public:
  DEVICE explicit ChosenMatrices(const ChosenParams &params) : params(params), p(params.linear) {}

  DEVICE uint32_t own_block() const { return blockIdx.x / p.tokens; }
  DEVICE uint32_t blocks() const { return (gridDim.x - token + p.tokens - 1) / p.tokens; }
  DEVICE uint32_t yield_ns() const { return params.yield_ns; }

  DEVICE void read_choices() {
    if (params.router.logits.data) {
      const ChoiceByLogit<T> choice(params.router, token);
      expert = choice.expert(), weight = params.sums ? choice.weight(expert) : 1.f;
      return;
    }
    if (lane_id() >= params.choices) return;
    const RawIndex index = load_index(params.chosen, lane_id(), token * params.chosen_row_stride);
    weight = params.sums ? element(params.weights, token, lane_id()) : 1.f;
    expert = index.below(params.experts) ? index.low : 0;
    weight = index.below(params.experts) ? weight : NAN;
  }

  DEVICE int steps() const {
    return params.sums ? params.choices * params.each.value : ceil_div(p.columns, VECTOR_STEP);
  }
  DEVICE uint32_t place_of(int step, uint32_t) const { return step; }
  DEVICE uint32_t end() const { return steps(); }

  DEVICE Block block(Address weights, int tile, int step, uint32_t block_bytes) const {
    const int choice = params.sums ? split_choice(step) : split_choice(tile);
    const uint64_t first_tile = uint64_t(expert_of(choice)) * p.map.pitch;
    return {p, weights + (first_tile + tile) * p.weight_strides[0], step * block_bytes};
  }

  DEVICE Stretch stretch(int step) const {
    // A team may have more warps than there are steps. Those get columns past the end.
    const int choice = params.sums && step < steps() ? split_choice(step) : 0;
    const uint32_t row = params.sums ? token * params.choices + choice : token;
    return {p.x + row * p.x_stride, step * VECTOR_STEP, params.sums ? weight_of(choice) : 1.f};
  }

  // What is added to an output's products: the gate's and up's biases, or for down, its bias, the
  // shared expert and the residual.
  template <class Share> DEVICE float2 addends(const Share &share) const {
    if (warp_id() * WARP >= share.outputs) return {};
    const int output = share.first_output + min(int(threadIdx.x), share.outputs - 1);
    if (!params.sums) {
      int tile = output / TILE_ROWS;
      const uint32_t own = expert_of(split_choice(tile));
      return biases_of(p.map.gating, own, tile * TILE_ROWS + output % TILE_ROWS);
    }
    const auto of = [&](const Numbers &matrix, uint32_t row, uint32_t column) {
      return matrix.data ? to_f32(global<T>(element_address(matrix, row, column))) : 0.f;
    };
    const float gate = params.shared_gate.data ? sigmoid(of(params.shared_gate, token, 0)) : 1.f;
    float sum = gate * of(params.shared, token, output) + of(params.residual, token, output);
#pragma unroll 4
    for (int choice = 0; choice < params.choices && params.bias.data; ++choice)
      sum += weight_of(choice) * of(params.bias, expert_of(choice), output);
    return {sum, 0.f};
  }

  DEVICE void write(float2 addends, int output, float product, float up) const {
    const float sum = product + addends.x;
    global<T>(p.out, token * p.rows + output) =
        from_f32<T>(params.sums ? sum : gated(p.map.gating, p.activation, sum, up + addends.y));
  }
};
