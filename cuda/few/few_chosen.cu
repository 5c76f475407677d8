// few.cuh for the dense experts that a few tokens chose: see `ChosenParams`.
//
// Every expert that was chosen has a slot, in the order of their numbers, and is read once for all
// of its tokens. Between the products, each slot has a row for every token, of which only those of
// its own tokens are written or read.
#include "abi_experts.cuh"
#include "experts/gating.cuh"
#include "few/few.cuh"

struct Choice {
  uint32_t expert;
  float weight;
};

class ChosenExperts {
  // Lane 4g + c has choices g and g + 8 of tokens 2c and 2c + 1, as it has an accumulator's
  // elements.
  static constexpr int EACH = 4, NO_SLOT = -1;
  const ChosenParams &params;
  const LinearParams &p;
  uint32_t experts[EACH] = {};
  int slots[EACH], count = 0;
  float weights[EACH] = {};

  static DEVICE int token_of(int i) { return lane_id() % 4 * 2 + i % 2; }

  // An expert out of range becomes the first, with a weight of NaN.
  DEVICE Choice choice_of(int token, int choice) const {
    const RawIndex index = load_index(params.chosen, choice, token * params.chosen_row_stride);
    const float weight = params.sums ? element(params.weights, token, choice) : 1.f;
    return index.below(params.experts) ? Choice{index.low, weight} : Choice{0, NAN};
  }

  // The whole warp must ask these two, about one slot.
  DEVICE uint32_t expert_in(int slot) const {
    uint32_t own = 0;
    UNROLL for (int i = 0; i < EACH; ++i) own = slots[i] == slot ? experts[i] : own;
    return __reduce_or_sync(ALL_LANES, own);
  }
  DEVICE uint32_t tokens_in(int slot) const {
    uint32_t own = 0;
    UNROLL for (int i = 0; i < EACH; ++i) own |= uint32_t(slots[i] == slot) << i % 2;
    return __reduce_or_sync(ALL_LANES, own << token_of(0));
  }

  // Converts a step's or a tile's index, in place, to one within its expert's matrix, and returns
  // that expert's slot.
  DEVICE int split_slot(int &number) const {
    int slot = number;
    number = split_off(slot, params.each);
    return slot;
  }

public:
  static constexpr bool SKIPS_TOKENS = true;

  DEVICE explicit ChosenExperts(const ChosenParams &params) : params(params), p(params.linear) {}

  DEVICE uint32_t yield_ns() const { return params.yield_ns; }

  DEVICE void read_choices() {
    UNROLL for (int i = 0; i < EACH; ++i) {
      const int choice = lane_id() / 4 + i / 2 * 8;
      slots[i] = token_of(i) < p.tokens && choice < params.choices ? 0 : NO_SLOT;
      const Choice own = slots[i] == NO_SLOT ? Choice{} : choice_of(token_of(i), choice);
      experts[i] = own.expert, weights[i] = own.weight;
    }
    // A slot's number is that of the chosen experts below its own, which are counted 32 at a time.
#pragma unroll 1
    for (uint32_t first = 0; first < params.experts; first += 32) {
      uint32_t own = 0;
      UNROLL for (int i = 0; i < EACH; ++i) {
        if (slots[i] != NO_SLOT && experts[i] - first < 32) own |= 1u << (experts[i] - first);
      }
      const uint32_t chosen = __reduce_or_sync(ALL_LANES, own);
      UNROLL for (int i = 0; i < EACH; ++i) {
        if (slots[i] != NO_SLOT && experts[i] - first < 32)
          slots[i] = count + __popc(chosen & ((1u << (experts[i] - first)) - 1));
      }
      count += __popc(chosen);
    }
  }

  DEVICE int tiles() const {
    return params.sums ? ceil_div(p.rows, TILE_ROWS) : count * int(params.each.value);
  }
  DEVICE int steps() const {
    return params.sums ? count * int(params.each.value) : ceil_div(p.columns, BLOCK_COLUMNS);
  }

  DEVICE Place place(int tile, int step) const {
    const int slot = params.sums ? split_slot(step) : split_slot(tile);
    return {expert_in(slot), tile, step};
  }

  DEVICE StepSource source(int step) const {
    if (!params.sums) return {p.x, step * BLOCK_COLUMNS, (1u << p.tokens) - 1, {1.f, 1.f}};
    const int slot = split_slot(step);
    // A token may have chosen an expert more than once.
    float factors[2] = {};
    UNROLL for (int i = 0; i < EACH; ++i) factors[i % 2] += slots[i] == slot ? weights[i] : 0.f;
    UNROLL for (int apart : {4, 8, 16}) {
      UNROLL for (float &factor : factors) factor += __shfl_xor_sync(ALL_LANES, factor, apart);
    }
    return {p.x + slot * p.tokens * p.x_stride,
            step * BLOCK_COLUMNS,
            tokens_in(slot),
            {factors[0], factors[1]}};
  }

  template <class T> struct Ending {
    // Zero if there is no such result.
    Address out;
    // The gate's and up's biases, or for down, its bias, the shared expert and the residual.
    float2 addends;
  };

  template <class T> DEVICE void write(Ending<T> ending, float product, float up) const {
    const float sum = product + ending.addends.x;
    if (ending.out)
      global<T>(ending.out) = from_f32<T>(
          params.sums ? sum : gated(p.map.gating, p.activation, sum, up + ending.addends.y));
  }

  // The whole warp must ask, about one tile.
  template <class T> DEVICE Ending<T> ending(int tile, int row, int token, bool exists) const {
    const int slot = params.sums ? 0 : split_slot(tile);
    const uint32_t expert = expert_in(slot), tokens = params.sums ? ~0u : tokens_in(slot);
    row += tile * TILE_ROWS;
    if (!exists || token >= p.tokens || row >= p.rows || !(tokens >> token & 1)) return {};
    const Address out = Output<T>::address(p, slot * p.tokens + token, row);
    if (!params.sums) return {out, biases_of(p.map.gating, expert, row)};

    const auto of = [&](const Numbers &matrix, uint32_t row, uint32_t column) {
      return matrix.data ? to_f32(global<T>(element_address(matrix, row, column))) : 0.f;
    };
    const float gate = params.shared_gate.data ? sigmoid(of(params.shared_gate, token, 0)) : 1.f;
    float sum = gate * of(params.shared, token, row) + of(params.residual, token, row);
#pragma unroll 4
    for (int choice = 0; choice < params.choices && params.bias.data; ++choice) {
      const Choice own = choice_of(token, choice);
      sum += own.weight * of(params.bias, own.expert, row);
    }
    return {out, {sum, 0.f}};
  }
};

template <class T, class Codes> DEVICE void few_chosen(const ChosenParams &params) {
  few<T, DenseTiles<T>>(params.linear, ChosenExperts(params));
}

FEW_KERNEL(few_chosen, ChosenParams, f16, Dense)
FEW_KERNEL(few_chosen, ChosenParams, bf16, Dense)
