// The rotation at the heart of RoPE.
//
// A unit is two packs of N elements that hold N whole pairs. Half-split, the packs lie half a
// rotary width apart and pair up element by element. Interleaved, they are neighbours and each
// pair is two neighbouring elements.
#pragma once
#include "common/numeric.cuh"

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

template <int N, class Angles>
DEVICE void rotate_unit(float (&x)[2 * N], const Angles &cos, const Angles &sin, bool interleaved) {
  const auto rotate = [&](int pair, float &a, float &b) {
    const float rotated_a = fmaf(a, cos[pair], -b * sin[pair]);
    b = fmaf(a, sin[pair], b * cos[pair]);
    a = rotated_a;
  };
  if (interleaved) {
    UNROLL for (int i = 0; i < N; ++i) rotate(i, x[2 * i], x[2 * i + 1]);
  } else {
    UNROLL for (int i = 0; i < N; ++i) rotate(i, x[i], x[N + i]);
  }
}
