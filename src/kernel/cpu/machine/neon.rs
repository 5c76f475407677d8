//! [`Simd`] on 64-bit Arm with the dot-product extension. The compiler vectorises the other methods.
//!
//! Every `unsafe` here is sound for two reasons. A `Neon` exists only if the CPU has the extension. And each
//! `transmute` is between plain numbers of one size, for which any bits are valid.

use super::MAX_LEVEL;
use super::simd::{LANES, Quad, Simd};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    #[inline]
    pub fn new() -> Option<Self> {
        (*MAX_LEVEL >= Some(1) && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }

    /// Runs `body` compiled for these instructions.
    #[inline(always)]
    pub fn run<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn compiled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        unsafe { compiled(body) }
    }
}

/// Its intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int32x4_t) -> int32x4_t {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

impl Simd for Neon {
    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: Quad) -> Quad {
        unsafe {
            let (table, mut codes): (uint8x16_t, [uint8x16_t; 4]) =
                (transmute(table), transmute(codes));
            for codes in &mut codes {
                *codes = vqtbl1q_u8(table, *codes);
            }
            transmute(codes)
        }
    }

    #[inline(always)]
    fn dot_bytes<const QUADS: usize, const BITS: u32>(
        self,
        codes: &[Quad; QUADS],
        x: &[[i8; 4]; QUADS],
        start: i32,
    ) -> [f32; LANES] {
        unsafe {
            let mut sums = [vdupq_n_s32(start); 4];
            for (&quad, &x) in codes.iter().zip(x) {
                let x = vdupq_n_s32(bytemuck::cast(x));
                for (sum, codes) in sums.iter_mut().zip(transmute::<Quad, [int8x16_t; 4]>(quad)) {
                    *sum = sdot(*sum, codes, x);
                }
            }
            let [a, b, c, d] = sums;
            transmute([vcvtq_f32_s32(a), vcvtq_f32_s32(b), vcvtq_f32_s32(c), vcvtq_f32_s32(d)])
        }
    }
}
