// The rotation at the heart of RoPE.
//
// A unit is two packs of N elements that hold N whole pairs. Half-split, the packs lie half a
// rotary width apart and pair up element by element. Interleaved, they are neighbours and each
// pair is two neighbouring elements.
#pragma once
#include "common/vec.cuh"

// Which pack of the rotary columns is side 0 or 1 of a unit, where there are `units` in all.
template <class Int> DEVICE Int unit_pack(Int unit, int side, Int units, bool interleaved) {
  return interleaved ? 2 * unit + side : unit + side * units;
}

// The packs of one unit of a head. Columns that are not rotated are paired into units too.
template <int N> struct Unit {
  int packs[2];
  bool present[2], rotated;

  DEVICE Unit(const QkvPart &part, int unit, bool interleaved) {
    const int first_rotary = part.rotary_start / N, rotary_units = part.rotary_dim / (2 * N);
    rotated = unit < rotary_units;
    UNROLL for (int side = 0; side < 2; ++side) {
      const int plain = 2 * (unit - rotary_units) + side;
      packs[side] = rotated ? first_rotary + unit_pack(unit, side, rotary_units, interleaved)
                            : plain + (plain < first_rotary ? 0 : 2 * rotary_units);
      present[side] = packs[side] < part.dim / N;
    }
  }
};

// The angles of a unit's pairs.
template <class T, int N> struct Angles {
  Pack<T, N> cos, sin;

  // For a position that the table lacks.
  static DEVICE Angles unknown() {
    const auto nan = Pack<T, N>::of([](int) { return NAN; });
    return {nan, nan};
  }

  // A row of a RopeTable is its cosines and then its sines.
  static DEVICE Angles load(Address table, uint32_t rotary_dim, uint32_t position, int unit) {
    constexpr int BYTES = sizeof(T);
    const Address at = table + (uint64_t(position) * rotary_dim + unit * N) * BYTES;
    return {Pack<T, N>::load(at), Pack<T, N>::load(at + rotary_dim / 2 * BYTES)};
  }

  DEVICE void rotate(float (&x)[2 * N], bool interleaved) const {
    const auto turn = [&](int pair, float &a, float &b) {
      const float turned_a = fmaf(a, cos[pair], -b * sin[pair]);
      b = fmaf(a, sin[pair], b * cos[pair]);
      a = turned_a;
    };
    if (interleaved) {
      UNROLL for (int i = 0; i < N; ++i) turn(i, x[2 * i], x[2 * i + 1]);
    } else {
      UNROLL for (int i = 0; i < N; ++i) turn(i, x[i], x[N + i]);
    }
  }
};
