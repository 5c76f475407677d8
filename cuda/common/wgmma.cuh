// Asynchronous matrix products of a warpgroup, 64 rows at a time (sm_90a).
//
// Operands in shared memory are Tiles that begin on a multiple of 1024 bytes. Accumulators and
// fragments are laid out as in mma.cuh, each warp holding 16 of the rows.
#pragma once
#include "common/mma.cuh"

// An operand in shared memory: groups of 8 rows 1024 bytes apart, in the 128-byte swizzle.
struct Descriptor {
  uint32_t low;

  template <class ATile> DEVICE explicit Descriptor(ATile tile) {
    low = (tile.base & 0x3ffff) >> 4 | ATile::PANEL_BYTES >> 4 << 16;
  }
  DEVICE uint64_t advanced(int bytes) const {
    constexpr uint64_t HIGH = 1024 >> 4 | 1 << 30;
    return HIGH << 32 | (low + (bytes >> 4));
  }
};

// Bytes from a tile's start to its columns 16 step..16 step + 16.
template <class ATile> DEVICE int depth_offset(int step) {
  return step / 4 * ATile::PANEL_BYTES + step % 4 * 32;
}

// clang-format off
#define WGMMA_TILE(c, t) "+f"(c[t][0]), "+f"(c[t][1]), "+f"(c[t][2]), "+f"(c[t][3])
#define WGMMA_TILES(c, t) \
  WGMMA_TILE(c, t), WGMMA_TILE(c, t + 1), WGMMA_TILE(c, t + 2), WGMMA_TILE(c, t + 3), \
  WGMMA_TILE(c, t + 4), WGMMA_TILE(c, t + 5), WGMMA_TILE(c, t + 6), WGMMA_TILE(c, t + 7)
#define WGMMA_FIRST_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_NEXT_32 \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_OP(N, TYPE) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " "
#define WGMMA_OF(TYPE, TAIL_64, TAIL_128, ...) \
  if constexpr (TILES == 8) \
    asm volatile(WGMMA_OP(64, TYPE) "{" WGMMA_FIRST_32 "}, " TAIL_64 \
                 : WGMMA_TILES(c, 0) : __VA_ARGS__ : "memory"); \
  else \
    asm volatile(WGMMA_OP(128, TYPE) "{" WGMMA_FIRST_32 "," WGMMA_NEXT_32 "}, " TAIL_128 \
                 : WGMMA_TILES(c, 0), WGMMA_TILES(c, 8) : __VA_ARGS__ : "memory");
#define WGMMA(...) \
  static_assert(TILES == 8 || TILES == 16); \
  if constexpr (std::is_same_v<T, f16>) { WGMMA_OF("f16", __VA_ARGS__) } \
  else { WGMMA_OF("bf16", __VA_ARGS__) }

#define WGMMA_NARROW(TYPE, TAIL, ...) \
  asm volatile(WGMMA_OP(32, TYPE) "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, " TAIL \
               : WGMMA_TILE(c, 0), WGMMA_TILE(c, 1), WGMMA_TILE(c, 2), WGMMA_TILE(c, 3) \
               : __VA_ARGS__ : "memory");
#define WGMMA_32(...) \
  if constexpr (std::is_same_v<T, f16>) { WGMMA_NARROW("f16", __VA_ARGS__) } \
  else { WGMMA_NARROW("bf16", __VA_ARGS__) }

// c = a b^T, plus c if ADD.
template <class T, bool ADD, int TILES>
DEVICE void wgmma(float (&c)[TILES][4], uint64_t a, uint64_t b) {
  if constexpr (TILES == 4) {
    WGMMA_32("%16, %17, %18, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int(ADD)))
  } else {
    WGMMA("%32, %33, %34, 1, 1, 0, 0;", "%64, %65, %66, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int(ADD)))
  }
}

// c = a b or, if TRANSPOSED, a b^T, plus c if ADD, with a in registers.
template <class T, bool ADD, bool TRANSPOSED, int TILES>
DEVICE void wgmma(float (&c)[TILES][4], const Fragment &a, uint64_t b) {
  if constexpr (TILES == 4) {
    WGMMA_32("{%16,%17,%18,%19}, %20, %21, 1, 1, %22;",
             "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)), "n"(int(!TRANSPOSED)))
  } else {
    WGMMA("{%32,%33,%34,%35}, %36, %37, 1, 1, %38;", "{%64,%65,%66,%67}, %68, %69, 1, 1, %70;",
          "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)), "n"(int(!TRANSPOSED)))
  }
}

// c += a b^T over 32 columns of E4M3 codes, with a in registers.
template <int TILES> DEVICE void wgmma_e4m3(float (&c)[TILES][4], const Fragment &a, uint64_t b) {
  static_assert(TILES == 8 || TILES == 16);
  if constexpr (TILES == 8)
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" WGMMA_FIRST_32 "}, "
                 "{%32,%33,%34,%35}, %36, 1, 1, 1;"
                 : WGMMA_TILES(c, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory");
  else
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" WGMMA_FIRST_32 "," WGMMA_NEXT_32 "}, "
                 "{%64,%65,%66,%67}, %68, 1, 1, 1;"
                 : WGMMA_TILES(c, 0), WGMMA_TILES(c, 8) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory");
}
// clang-format on

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups are running.
template <int PENDING> DEVICE void await_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The same, where `c` is the accumulator of the group that has then ended.
template <int PENDING, int TILES> DEVICE void await_products(float (&c)[TILES][4]) {
  await_product_groups<PENDING>();
  pin(c);
}

// Starts c = a b^T over DEPTH columns, as one group.
template <class T, int DEPTH, int TILES, class ATile, class BTile>
DEVICE void start_multiply_transposed(float (&c)[TILES][4], ATile a_tile, BTile b_tile) {
  const Descriptor a(a_tile), b(b_tile);
  begin_products();
  wgmma<T, false>(c, a.advanced(0), b.advanced(0));
  UNROLL for (int step = 1; step < DEPTH / 16; ++step) {
    wgmma<T, true>(c, a.advanced(depth_offset<ATile>(step)), b.advanced(depth_offset<BTile>(step)));
  }
  commit_products();
}

// The same with a in registers.
template <class T, int DEPTH, int TILES, class BTile>
DEVICE void start_multiply_transposed(float (&c)[TILES][4], const Fragment (&a)[DEPTH / 16],
                                      BTile b_tile) {
  const Descriptor b(b_tile);
  begin_products();
  wgmma<T, false, true>(c, a[0], b.advanced(0));
  UNROLL for (int step = 1; step < DEPTH / 16; ++step) {
    wgmma<T, true, true>(c, a[step], b.advanced(depth_offset<BTile>(step)));
  }
  commit_products();
}

// Starts c += a b, as one group.
template <class T, int TILES, int STEPS, class BTile>
DEVICE void start_multiply(float (&c)[TILES][4], const Fragment (&a)[STEPS], BTile b_tile) {
  const Descriptor b(b_tile);
  pin(c);
  begin_products();
  UNROLL for (int step = 0; step < STEPS; ++step) {
    // Wider results are made in strips of 128 columns.
    constexpr int STRIP = TILES < 16 ? TILES : 16;
    UNROLL for (int t = 0; t < TILES; t += STRIP) {
      const int offset = step * 16 * PANEL_ROW_BYTES + t / 8 * BTile::PANEL_BYTES;
      wgmma<T, true, false>(reinterpret_cast<float(&)[STRIP][4]>(c[t]), a[step],
                            b.advanced(offset));
    }
  }
  commit_products();
}
