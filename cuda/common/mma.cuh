// Warp-wide matrix products on tensor cores (sm_80).
//
// An accumulator `float c[TILES][4]` covers 16 rows and 8 TILES columns. In tile t a lane holds
// columns 8t + 2 (lane % 4) and the next: c[t][0..1] of row lane / 4, and c[t][2..3] of the row 8
// below. wgmma lays out each warp's share of its accumulator in the same way.
#pragma once
#include "common/tile.cuh"

// The left operand of a product: 16 rows by 16 columns.
using Fragment = uint32_t[4];

DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// The reverse of that (sm_90).
DEVICE void store_matrices_transposed(const uint32_t (&r)[4], uint32_t address) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(address)
               : "memory");
}

// Of an 8 x 8 matrix of halves, in which a lane holds one pair.
DEVICE uint32_t transposed_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class T> DEVICE void mma(float (&c)[4], const Fragment &a, uint32_t b0, uint32_t b1) {
#define MMA(TYPE)                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                               \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, f16>)
    MMA("f16");
  else
    MMA("bf16");
#undef MMA
}

// The same over 32 columns, with unsigned bytes on the left and signed ones on the right.
DEVICE void mma_bytes(int (&c)[4], const Fragment &a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with signed bytes on both sides, where every sum starts from `origin`.
DEVICE void mma_signed_bytes(int (&c)[4], const Fragment &a, uint32_t b0, uint32_t b1, int origin) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
      : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(origin));
}

// The same over 16 columns.
DEVICE void mma_signed_bytes(int (&c)[4], uint32_t a0, uint32_t a1, uint32_t b, int origin) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
      : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
      : "r"(a0), "r"(a1), "r"(b), "r"(origin));
}

// A product over 8 columns of bf16.
DEVICE void mma_8_columns(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// The same over 8 columns of tf32, which is a float without its low 13 bits. A lane has columns c
// and c + 4.
DEVICE void mma_tf32(float (&c)[4], const Fragment &a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Stops the compiler from moving uses of an accumulator across this point.
template <int TILES> DEVICE void pin(float (&c)[TILES][4]) {
  UNROLL for (int i = 0; i < 4 * TILES; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// Rows `row..row + 16` and columns `16 step..16 step + 16` of a tile.
template <class ATile> DEVICE void load_fragment(Fragment &a, ATile tile, int row, int step) {
  load_matrices(a, tile.at(lane_id() % 16, lane_id() / 16, row, 2 * step));
}

// The whole of a tile's first 16 rows.
template <int STEPS, class ATile> DEVICE void load_fragments(Fragment (&a)[STEPS], ATile tile) {
  UNROLL for (int step = 0; step < STEPS; ++step) load_fragment(a[step], tile, 0, step);
}

// Rows `8 t..8 t + 16` and columns `16 step..16 step + 16` of a tile, as two right operands.
template <class BTile> DEVICE void load_operands(uint32_t (&b)[4], BTile tile, int t, int step) {
  const int lane = lane_id();
  load_matrices(b, tile.at(lane % 8 + lane / 16 * 8, lane / 8 % 2, 8 * t, 2 * step));
}

// Rounds an accumulator into the left operand of the next product.
template <class T, int STEPS>
DEVICE void to_fragments(Fragment (&a)[STEPS], const float (&c)[2 * STEPS][4]) {
  UNROLL for (int t = 0; t < 2 * STEPS; ++t) {
    a[t / 2][t % 2 * 2] = pack_pair<T>(c[t][0], c[t][1]);
    a[t / 2][t % 2 * 2 + 1] = pack_pair<T>(c[t][2], c[t][3]);
  }
}

// c += a b^T over DEPTH columns, for SLABS slabs of 16 rows.
template <class T, int DEPTH, int SLABS, int TILES, class ATile, class BTile>
DEVICE void multiply_transposed(float (&c)[SLABS][TILES][4], ATile a_tile, BTile b_tile) {
  UNROLL for (int step = 0; step < DEPTH / 16; ++step) {
    Fragment a[SLABS];
    UNROLL for (int s = 0; s < SLABS; ++s) load_fragment(a[s], a_tile, 16 * s, step);
    UNROLL for (int t = 0; t < TILES; t += 2) {
      uint32_t b[4];
      load_operands(b, b_tile, t, step);
      UNROLL for (int s = 0; s < SLABS; ++s) {
        mma<T>(c[s][t], a[s], b[0], b[1]);
        mma<T>(c[s][t + 1], a[s], b[2], b[3]);
      }
    }
  }
}

// c += a b^T, with a in registers.
template <class T, int TILES, int STEPS, class BTile>
DEVICE void multiply_transposed(float (&c)[TILES][4], const Fragment (&a)[STEPS], BTile b_tile) {
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int t = 0; t < TILES; t += 2) {
      uint32_t b[4];
      load_operands(b, b_tile, t, step);
      mma<T>(c[t], a[step], b[0], b[1]);
      mma<T>(c[t + 1], a[step], b[2], b[3]);
    }
  }
}

// c += a b, with a in registers.
template <class T, int SLABS, int TILES, int STEPS, class BTile>
DEVICE void multiply(float (&c)[SLABS][TILES][4], const Fragment (&a)[SLABS][STEPS], BTile b_tile) {
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int t = 0; t < TILES; t += 2) {
      uint32_t b[4];
      load_matrices_transposed(b, b_tile.at(lane_id() % 16, lane_id() / 16, 16 * step, t));
      UNROLL for (int s = 0; s < SLABS; ++s) {
        mma<T>(c[s][t], a[s][step], b[0], b[1]);
        mma<T>(c[s][t + 1], a[s][step], b[2], b[3]);
      }
    }
  }
}
