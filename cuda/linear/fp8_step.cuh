// One token times an FP8 block, on the f16 tensor cores (sm_80).
//
// One token needs one column of a result, so each column is given another 32 elements of x. Then
// lane 4g + c gets the sums of record c, whose scales it has read. So scales multiply sums and not
// weights, which go in unrounded.
#pragma once
#include "common/mma.cuh"
#include "formats/scales.cuh"
#include "linear/step.cuh"

struct Fp8Step : StepByRecords {
  uint32_t operands[4];
  float unit;

  DEVICE Fp8Step(const float (&x)[8], Exchange &) {
    // The largest element goes to 2^14, within the range of f16.
    uint32_t largest = 0;
    UNROLL for (float element : x) largest = max(largest, __float_as_uint(fabsf(element)));
    const int exponent = max(__reduce_max_sync(ALL_LANES, largest) >> 23, 32u);
    const float factor = power_of_two(141 - exponent);
    unit = power_of_two(exponent - 141);
    UNROLL for (int i = 0; i < 4; ++i) {
      operands[i] = pack_pair<f16>(x[2 * i] * factor, x[2 * i + 1] * factor);
    }
  }

  // This lane's share of the products for rows g and g + 8.
  DEVICE float2 times(const BlockLayout &layout, const char *block, const ScalePlaces &places,
                      const char *, int columns) const {
    float2 total = {};
#pragma unroll 1
    for (int record = 0; record < 4; ++record) {
      const Fp8 codes({block + layout.codes_at[record], layout, nullptr});
      float sums[2][4] = {};
      UNROLL for (int j = 0; j < 4; ++j) {
        Fragment a;
        UNROLL for (int i = 0; i < 4; ++i) a[i] = codes.pair<f16>(j + i % 2 * 4, i / 2);
        mma<f16>(sums[j / 2], a, operands[j % 2 * 2], operands[j % 2 * 2 + 1]);
      }
      if (lane_id() % 4 == record) total = {sums[0][0] + sums[1][1], sums[0][2] + sums[1][3]};
    }
    const float2 scale = Scales<Fp8>(layout, block, places, columns).scale[0];
    return {total.x * scale.x * unit, total.y * scale.y * unit};
  }
};
