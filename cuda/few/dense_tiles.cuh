// A warp's dense weights, and their products with a step of tokens.
//
// Of each run a lane takes eight neighbours, from the weight and from x alike, so x goes from
// memory straight into its registers. The ring holds one tile's step, and is refilled a panel at a
// time.
#pragma once
#include "common/vec.cuh"
#include "few/tokens.cuh"

template <class T> class DenseTiles {
  static constexpr int PANELS = BLOCK_COLUMNS / PANEL_COLUMNS;
  static constexpr int PANEL_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
  const LinearParams &p;
  const uint32_t ring;
  Runs next_x;
  // What the next panels are copied from. A lane has a chunk of every fourth row.
  Address rows[4];
  int columns_left;
  bool has_next;

  // Odd rows have their halves exchanged, which spreads two rows' runs over the banks.
  DEVICE uint32_t at(int row, int chunk) const {
    return ring + row * PANEL_ROW_BYTES + 16 * (chunk ^ row % 2 * 4);
  }

  DEVICE void fetch_panel(int panel) const {
    if (has_next) {
      UNROLL for (int i = 0; i < 4; ++i) {
        copy_chunk_async(at(lane_id() / 8, lane_id() % 8) + panel * PANEL_BYTES +
                             4 * i * PANEL_ROW_BYTES,
                         rows[i] + panel * PANEL_ROW_BYTES, panel * PANEL_COLUMNS < columns_left);
      }
    }
    commit_copies();
  }

  DEVICE void load_runs(Runs &to, Address row, int first_column, bool exists) const {
    const int column = first_column + lane_id() % 4 * CHUNK;
    UNROLL for (int run = 0; run < RUNS; ++run) {
      uint4 words = {};
      if (exists && run * RUN_COLUMNS < p.columns - column)
        words = load_16_bytes(row + 2 * column + 2 * run * RUN_COLUMNS);
      to[run][0] = words.x, to[run][1] = words.y, to[run][2] = words.z, to[run][3] = words.w;
    }
  }

public:
  DEVICE DenseTiles(const LinearParams &p, char *shared, int warp)
      : p(p), ring(shared_address(shared) + warp * PANELS * PANEL_BYTES) {}

  DEVICE int stages() const { return 1; }
  DEVICE void prepare() const {}

  // With a stage of -1, `multiply` starts the copies.
  DEVICE void fetch(int stage, bool exists, bool up, Place place) {
    const int column = place.step * BLOCK_COLUMNS + lane_id() % 8 * CHUNK;
    const uint64_t stride = up ? p.weight_strides[1] : p.weight_strides[0];
    const Address first = (up ? p.weights[1] : p.weights[0]) +
                          uint64_t(place.expert) * p.map.pitch * stride + 2 * column;
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t row = min(place.tile * TILE_ROWS + 4 * i + lane_id() / 8, p.rows - 1);
      rows[i] = first + row * stride;
    }
    columns_left = p.columns - column, has_next = exists;
    UNROLL for (int panel = 0; panel < PANELS && stage == 0; ++panel) fetch_panel(panel);
  }

  DEVICE void fetch_tokens(const StepSource &source) {
    const int token = lane_id() / 4;
    load_runs(next_x, source.x + token * p.x_stride, source.first_column,
              source.tokens >> token & 1);
  }

  DEVICE void take_tokens(Runs &x) const {
    UNROLL for (int i = 0; i < 4 * RUNS; ++i) x[i / 4][i % 4] = next_x[i / 4][i % 4];
  }

  DEVICE void take_norm(Runs &weight, const StepSource &source) const {
    load_runs(weight, p.norm.data, source.first_column, true);
  }

  DEVICE void begin_step(const Runs &) const {}

  template <class Refill>
  DEVICE void multiply(float (&totals)[4], const Runs &x, int, Refill refill) {
    refill(-1);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      await_copies<PANELS - 1>();
      __syncwarp();
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint32_t own = at(lane_id() / 4, 4 * half + lane_id() % 4) + panel * PANEL_BYTES;
        const uint4 upper = load_chunk(own), lower = load_chunk(own + 8 * PANEL_ROW_BYTES);
        const Fragment &b = x[2 * panel + half];
        mma<T>(totals, {upper.x, lower.x, upper.y, lower.y}, b[0], b[1]);
        mma<T>(totals, {upper.z, lower.z, upper.w, lower.w}, b[2], b[3]);
      }
      __syncwarp();
      fetch_panel(panel);
    }
  }
};
