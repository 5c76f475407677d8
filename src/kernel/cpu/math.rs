//! Arithmetic on f32 slices, written so that the compiler vectorises it.

use super::machine::simd::{Portable, Simd, with_simd};
use candle_core::DType;
use half::{bf16, f16, slice::HalfFloatSliceExt};

/// Independent accumulators in a reduction: two AVX registers' worth.
const LANES: usize = 16;

/// Runs `body` compiled for AVX2, where the CPU has it. That reaches only what is inlined into
/// `body`, so mark the closure and whatever it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(body: impl FnOnce() -> T) -> T {
    with_simd!(|_simd| body())
}

/// Unlike `half`'s conversions, this is inlined and has no branch.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    let size = i32::from(bits & 0x7fff);
    let bias = if size >= 0x7c00 { 224 } else { 112 };
    let wide = match size < 0x400 {
        true => (size as f32 / 16_777_216.).to_bits(),
        false => (size as u32 + (bias << 10)) << 13,
    };
    f32::from_bits(wide | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
fn fold(x: &[f32], start: f32, merge: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = x.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for i in 0..LANES {
            lanes[i] = merge(lanes[i], chunk[i]);
        }
    }
    rest.iter().fold(fold_lanes(lanes, &merge), |total, &x| merge(total, x))
}

#[inline(always)]
fn fold_lanes(mut lanes: [f32; LANES], merge: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for i in 0..width {
            lanes[i] = merge(lanes[i], lanes[i + width]);
        }
    }
    lanes[0]
}

/// Terms that one accumulator adds up. Summing blocks keeps a long row's error small.
const BLOCK: usize = 256 * LANES;

#[inline(always)]
pub fn sum(x: &[f32]) -> f32 {
    let mut total = 0.;
    for block in x.chunks(BLOCK) {
        total += fold(block, 0., |a, b| a + b);
    }
    total
}

/// At least the lowest finite number, so that subtracting it never makes inf - inf. Ignores NaN.
#[inline(always)]
pub fn finite_max(x: &[f32]) -> f32 {
    fold(x, f32::MIN, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut total = 0.;
    for (a, b) in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
        let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
        let mut lanes = [0.; LANES];
        for (a, b) in a.iter().zip(b) {
            for i in 0..LANES {
                lanes[i] += a[i] * b[i];
            }
        }
        total += fold_lanes(lanes, |a, b| a + b);
        for (a, b) in a_rest.iter().zip(b_rest) {
            total += a * b;
        }
    }
    total
}

/// `e^x` to about 2 ulp, without branches. Results under 1e-37 become zero.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    exp_with(Portable, x)
}

/// The same in half the instructions, where multiplying and adding are one.
#[inline(always)]
pub fn exp_with(simd: impl Simd, x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUND: f32 = 12_582_912.;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = x.clamp(-86., 89.);
    let shifted = simd.fused(bounded, std::f32::consts::LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = simd.fused(n, -LN_2_LOW, simd.fused(n, -LN_2_HIGH, bounded));
    // The series is doubled and the power halved, so that 2^n still fits an f32 at n = 128.
    let mut series = 2. / 5040.;
    for coefficient in [2. / 720., 2. / 120., 2. / 24., 2. / 6., 1., 2., 2.] {
        series = simd.fused(series, r, coefficient);
    }
    let half_power = f32::from_bits(shifted.to_bits().wrapping_add(126) << 23);
    if x < -86. { 0. } else { series * half_power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1. / (1. + exp(-x))
}

/// The normal distribution's integral up to `x`, without branches. It takes `erfc` from the Chebyshev fit of
/// Press and others, whose relative error is about 1e-7 on the whole axis.
#[inline(always)]
pub fn normal_cdf(simd: impl Simd, x: f32) -> f32 {
    const FIT: [f32; 10] = [
        0.170_872_77,
        -0.822_152_2,
        1.488_515_9,
        -1.135_204,
        0.278_868_07,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_96,
        1.000_023_7,
        -1.265_512_2,
    ];
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1. / (1. + 0.5 * z);
    let mut series = 0.;
    for coefficient in FIT {
        series = simd.fused(series, t, coefficient);
    }
    let tail = 0.5 * t * exp_with(simd, simd.fused(z, -z, series));
    if x > 0. { 1. - tail } else { tail }
}

#[inline(always)]
pub fn scale(x: &mut [f32], factor: f32) {
    for x in x {
        *x *= factor;
    }
}

/// A row with nothing in it comes out as zeros.
#[inline(always)]
pub fn reciprocal_or_zero(sum: f32) -> f32 {
    if sum == 0. { 0. } else { 1. / sum }
}

// `half` branches on NaN in both directions, which stops a loop from being vectorised.
#[inline(always)]
pub fn widen_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
pub fn narrow_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if x.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16) as u16)
}

/// Rounds each element to the nearest that `dtype` has.
#[inline(always)]
pub fn round_to(dtype: DType, x: &mut [f32]) {
    match dtype {
        DType::BF16 => x.iter_mut().for_each(|x| *x = widen_bf16(narrow_bf16(*x))),
        DType::F16 => {
            for chunk in x.chunks_mut(256) {
                let halves = &mut [f16::ZERO; 256][..chunk.len()];
                halves.convert_from_f32_slice(chunk);
                halves.convert_to_f32_slice(chunk);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (got, want) = (widen_f16(bits), half::f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn the_normal_integral_is_accurate_in_its_tail_too() {
        for step in -8000..8000 {
            let x = step as f32 / 1000.;
            let want = 0.5 * candle_core::cpu::erf::erfc_f64(-f64::from(x) / 2f64.sqrt());
            for got in [normal_cdf(Portable, x), with_simd!(|simd| normal_cdf(simd, x))] {
                let error = f64::from(got) - want;
                assert!(
                    error.abs() < 3e-7 && (error / want).abs() < 1e-5,
                    "at {x} it is off by {error}"
                );
            }
        }
    }

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for exp in [exp, |x| with_simd!(|simd| exp_with(simd, x))] {
            for step in -85_000..88_700 {
                let x = step as f32 / 1000.;
                let error = f64::from(exp(x)) / f64::from(x).exp() - 1.;
                assert!(error.abs() < 3e-7, "exp({x}) is off by {error}");
            }
            assert_eq!(
                [f32::NEG_INFINITY, 0., 89., f32::INFINITY].map(exp),
                [0., 1., f32::INFINITY, f32::INFINITY]
            );
            assert!(exp(f32::NAN).is_nan());
        }
    }
}
