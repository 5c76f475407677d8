// few.cuh for a whole matrix.
#include "few/few.cuh"

struct WholeMatrix {
  static constexpr bool SKIPS_TOKENS = false;
  const LinearParams &p;

  DEVICE uint32_t yield_ns() const { return USUAL_YIELD_NS; }
  DEVICE void read_choices() const {}
  DEVICE int tiles() const { return ceil_div(p.rows, TILE_ROWS); }
  DEVICE int steps() const { return ceil_div(p.columns, BLOCK_COLUMNS); }
  DEVICE Place place(int tile, int step) const { return {0, tile, step}; }
  DEVICE StepSource source(int step) const {
    return {p.x, step * BLOCK_COLUMNS, (1u << p.tokens) - 1, {1.f, 1.f}};
  }

  template <class T> struct Ending {
    // Zero if there is no such result.
    Address out;
    Output<T> addends;
  };
  template <class T> DEVICE Ending<T> ending(int tile, int row, int token, bool exists) const {
    row += tile * TILE_ROWS;
    if (!exists || token >= p.tokens || row >= p.rows) return {};
    return {Output<T>::address(p, token, row), {p, token, row}};
  }
  template <class T> DEVICE void write(Ending<T> ending, float product, float up) const {
    if (ending.out) global<T>(ending.out) = from_f32<T>(ending.addends.value(p, product, up));
  }
};

template <class T, class Codes> DEVICE void few_whole(const LinearParams &p) {
  few<T, typename TilesOf<T, Codes>::Tiles>(p, WholeMatrix{p});
}

#define KERNELS(CODES)                                                                             \
  FEW_KERNEL(few_whole, LinearParams, f16, CODES) FEW_KERNEL(few_whole, LinearParams, bf16, CODES)
KERNELS(Dense)
EACH_CODES(KERNELS)
