// The matrices of the experts that one token chose, seen as one: see `ChosenParams`.
#pragma once
#include "abi_experts.cuh"
#include "experts/gating.cuh"
#include "linear/weight_ring.cuh"

class ChosenMatrices {
  const ChosenParams &params;
  const LinearParams &p;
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

  DEVICE uint32_t yield_ns() const { return params.yield_ns; }

  DEVICE void read_choices() {
    if (lane_id() >= params.choices) return;
    const RawIndex index = load_index(params.chosen, lane_id());
    weight = params.sums ? element(params.weights, 0, lane_id()) : 1.f;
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
    return {p.x + choice * p.x_stride, step * VECTOR_STEP, params.sums ? weight_of(choice) : 1.f};
  }

  // What is added to an output's products: the gate's and up's biases, or for down, its bias, the
  // shared expert and the residual.
  template <class T, class Share> DEVICE float2 addends(const Share &share) const {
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
    const float gate = params.shared_gate.data ? sigmoid(of(params.shared_gate, 0, 0)) : 1.f;
    float sum = gate * of(params.shared, 0, output) + of(params.residual, 0, output);
#pragma unroll 4
    for (int choice = 0; choice < params.choices && params.bias.data; ++choice)
      sum += weight_of(choice) * of(params.bias, expert_of(choice), output);
    return {sum, 0.f};
  }

  template <class T> DEVICE void write(float2 addends, int output, float product, float up) const {
    const float sum = product + addends.x;
    global<T>(p.out, output) =
        from_f32<T>(params.sums ? sum : gated(p.map.gating, p.activation, sum, up + addends.y));
  }
};
