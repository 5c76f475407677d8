//! [`Simd`] on x86-64.
//!
//! Every `unsafe` here is sound for two reasons. A value of `X86<LEVEL>` exists only if the CPU has that
//! level's instructions. And each `transmute` is between plain numbers of one size, for which any bits are valid.

use super::MAX_LEVEL;
use super::simd::{LANES, Quad, Simd, WIDTH, lanes};
use half::bf16;
use std::arch::x86_64::*;
use std::mem::transmute;

const AVX2: usize = 1;
const AVX_VNNI: usize = 2;
const AVX512: usize = 3;
const AVX512_BF16: usize = 4;

#[derive(Clone, Copy)]
pub struct X86<const LEVEL: usize>(());

pub type Avx2 = X86<AVX2>;
pub type AvxVnni = X86<AVX_VNNI>;
pub type Avx512 = X86<AVX512>;
pub type Avx512Bf16 = X86<AVX512_BF16>;

macro_rules! level {
    ($kind:ty: $level:ident, $($feature:tt),+) => {
        impl $kind {
            #[inline]
            pub fn new() -> Option<Self> {
                (*MAX_LEVEL >= Some($level) $(&& is_x86_feature_detected!($feature))+).then_some(Self(()))
            }

            /// Runs `body` compiled for these instructions.
            #[inline(always)]
            pub fn run<T>(self, body: impl FnOnce() -> T) -> T {
                $(#[target_feature(enable = $feature)])+
                fn compiled<T>(body: impl FnOnce() -> T) -> T {
                    body()
                }
                unsafe { compiled(body) }
            }
        }
    };
}

level!(Avx2: AVX2, "avx2", "fma", "f16c", "bmi2");
level!(AvxVnni: AVX_VNNI, "avx2", "fma", "f16c", "bmi2", "avxvnni");
level!(Avx512: AVX512, "avx2", "fma", "f16c", "bmi2", "avx512f", "avx512bw", "avx512vl", "avx512vnni");
level!(Avx512Bf16: AVX512_BF16, "avx2", "fma", "f16c", "bmi2", "avx512f", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16");

/// The `i`th vector of some floats.
#[inline(always)]
fn floats(all: &[f32], i: usize) -> __m256 {
    unsafe { transmute::<[f32; WIDTH], _>(all.as_chunks().0[i]) }
}

#[inline(always)]
fn wide_floats(all: &[f32]) -> __m512 {
    unsafe { transmute::<[f32; LANES], _>(all.as_chunks().0[0]) }
}

#[inline(always)]
fn halves(quad: Quad) -> [__m256i; 2] {
    unsafe { transmute(quad) }
}

#[inline(always)]
fn whole(quad: Quad) -> __m512i {
    unsafe { transmute(quad) }
}

#[inline(always)]
fn by_vectors<const N: usize>(vector: impl Fn(usize) -> __m256) -> [f32; N] {
    let mut all = [0.; N];
    for (i, out) in all.as_chunks_mut().0.iter_mut().enumerate() {
        *out = unsafe { transmute::<__m256, [f32; WIDTH]>(vector(i)) };
    }
    all
}

/// `N` is [`LANES`].
#[inline(always)]
fn from_wide<const N: usize>(vector: __m512) -> [f32; N] {
    let mut all = [0.; N];
    all.copy_from_slice(&unsafe { transmute::<__m512, [f32; LANES]>(vector) });
    all
}

#[inline(always)]
fn word(bytes: [i8; 4]) -> i32 {
    bytemuck::cast(bytes)
}

impl<const LEVEL: usize> X86<LEVEL> {
    /// Half of `dot_bytes`, without VNNI. Pairs of products are summed in 16 bits for as long as they can't
    /// overflow, so a code of 8 bits goes in as two nibbles.
    #[inline(always)]
    fn dot_in_16_bits<const QUADS: usize, const BITS: u32>(
        self,
        codes: impl Fn(usize) -> __m256i,
        x: &[[i8; 4]; QUADS],
        mut sum: __m256i,
    ) -> __m256i {
        let run = if BITS == 6 { 2 } else { QUADS };
        unsafe {
            for first in (0..QUADS).step_by(run) {
                let [mut low, mut high] = [_mm256_setzero_si256(); 2];
                for (quad, &x) in x.iter().enumerate().skip(first).take(run) {
                    let (mut codes, x) = (codes(quad), _mm256_set1_epi32(word(x)));
                    if BITS == 8 {
                        let upper =
                            _mm256_and_si256(_mm256_srli_epi16::<4>(codes), _mm256_set1_epi8(15));
                        high = _mm256_add_epi16(high, _mm256_maddubs_epi16(upper, x));
                        codes = _mm256_and_si256(codes, _mm256_set1_epi8(15));
                    }
                    low = _mm256_add_epi16(low, _mm256_maddubs_epi16(codes, x));
                }
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(low, _mm256_set1_epi16(1)));
                if BITS == 8 {
                    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(high, _mm256_set1_epi16(16)));
                }
            }
        }
        sum
    }
}

/// Applies an instruction to two quads, in the widest form that there is.
macro_rules! of_quads {
    ($wide:ident, $narrow:ident, $a:expr, $b:expr) => {{
        let (a, b): (Quad, Quad) = ($a, $b);
        if Self::IS_WIDE {
            unsafe { transmute::<__m512i, Quad>($wide(whole(a), whole(b))) }
        } else {
            let (a, b) = (halves(a), halves(b));
            unsafe { transmute::<[__m256i; 2], Quad>([$narrow(a[0], b[0]), $narrow(a[1], b[1])]) }
        }
    }};
}

impl<const LEVEL: usize> Simd for X86<LEVEL> {
    const HAS_SIGNED_CODES: bool = false;
    const ADDS_IN_16_BITS: bool = LEVEL == AVX2;
    const IS_WIDE: bool = LEVEL >= AVX512;
    const HAS_BF16_DOTS: bool = LEVEL == AVX512_BF16;

    #[inline(always)]
    fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn mul_add<const N: usize>(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        if const { Self::IS_WIDE && N == LANES } {
            return from_wide(unsafe {
                _mm512_fmadd_ps(wide_floats(&a), wide_floats(&b), wide_floats(&c))
            });
        }
        by_vectors(
            #[inline(always)]
            |i| unsafe { _mm256_fmadd_ps(floats(&a, i), floats(&b, i), floats(&c, i)) },
        )
    }

    #[inline(always)]
    fn max<const N: usize>(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        if const { Self::IS_WIDE && N == LANES } {
            return from_wide(unsafe { _mm512_max_ps(wide_floats(&a), wide_floats(&b)) });
        }
        by_vectors(
            #[inline(always)]
            |i| unsafe { _mm256_max_ps(floats(&a, i), floats(&b, i)) },
        )
    }

    #[inline(always)]
    fn totals(self, vectors: [[f32; WIDTH]; 4]) -> [f32; 4] {
        let [low, high]: [[f32; 4]; 2] = unsafe {
            let [a, b, c, d]: [__m256; 4] = transmute(vectors);
            transmute(_mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d)))
        };
        lanes(|i| low[i] + high[i])
    }

    #[inline(always)]
    fn widen_byte(self, quad: Quad, which: usize) -> [f32; LANES] {
        by_vectors(
            #[inline(always)]
            |i| unsafe {
                let at_top =
                    _mm256_sllv_epi32(halves(quad)[i], _mm256_set1_epi32(24 - 8 * which as i32));
                _mm256_cvtepi32_ps(_mm256_srai_epi32::<24>(at_top))
            },
        )
    }

    #[inline(always)]
    fn widen_f16(self, halves: [u16; LANES]) -> [f32; LANES] {
        if Self::IS_WIDE {
            return from_wide(unsafe {
                _mm512_cvtph_ps(transmute::<[u16; LANES], __m256i>(halves))
            });
        }
        by_vectors(
            #[inline(always)]
            |i| unsafe { _mm256_cvtph_ps(transmute::<[u16; LANES], [__m128i; 2]>(halves)[i]) },
        )
    }

    #[inline(always)]
    fn widen_bf16(self, halves: [bf16; WIDTH]) -> [f32; WIDTH] {
        unsafe {
            transmute(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(transmute::<
                [bf16; WIDTH],
                __m128i,
            >(halves))))
        }
    }

    #[inline(always)]
    fn fields(self, quad: Quad, first: u32, bits: u32) -> Quad {
        let mask = [u32::from_ne_bytes([u8::MAX >> (8 - bits); 4]); _];
        let shifted = of_quads!(_mm512_srlv_epi32, _mm256_srlv_epi32, quad, [first; _]);
        of_quads!(_mm512_and_si512, _mm256_and_si256, shifted, mask)
    }

    #[inline(always)]
    fn shift_left(self, quad: Quad, bits: u32) -> Quad {
        of_quads!(_mm512_sllv_epi32, _mm256_sllv_epi32, quad, [bits; _])
    }

    #[inline(always)]
    fn add_bytes(self, a: Quad, b: Quad) -> Quad {
        of_quads!(_mm512_add_epi8, _mm256_add_epi8, a, b)
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: Quad) -> Quad {
        of_quads!(_mm512_shuffle_epi8, _mm256_shuffle_epi8, bytemuck::cast([table; 4]), codes)
    }

    #[inline(always)]
    fn dot_bytes<const QUADS: usize, const BITS: u32>(
        self,
        codes: &[Quad; QUADS],
        x: &[[i8; 4]; QUADS],
        start: i32,
    ) -> [f32; LANES] {
        if Self::IS_WIDE {
            let mut sum = unsafe { _mm512_set1_epi32(start) };
            for (&quad, &x) in codes.iter().zip(x) {
                sum = unsafe { _mm512_dpbusd_epi32(sum, whole(quad), _mm512_set1_epi32(word(x))) };
            }
            return from_wide(unsafe { _mm512_cvtepi32_ps(sum) });
        }
        by_vectors(
            #[inline(always)]
            |half| unsafe {
                let mut sum = _mm256_set1_epi32(start);
                if Self::ADDS_IN_16_BITS {
                    sum = self.dot_in_16_bits::<QUADS, BITS>(
                        |quad| halves(codes[quad])[half],
                        x,
                        sum,
                    );
                } else {
                    for (&quad, &x) in codes.iter().zip(x) {
                        sum = _mm256_dpbusd_avx_epi32(
                            sum,
                            halves(quad)[half],
                            _mm256_set1_epi32(word(x)),
                        );
                    }
                }
                _mm256_cvtepi32_ps(sum)
            },
        )
    }

    #[inline(always)]
    fn add_bf16_pairs(self, a: [f32; LANES], b: [f32; LANES], c: [f32; LANES]) -> [f32; LANES] {
        if !Self::HAS_BF16_DOTS {
            return super::simd::Portable.add_bf16_pairs(a, b, c);
        }
        let pairs = |bits| unsafe { transmute::<[f32; LANES], __m512bh>(bits) };
        from_wide(unsafe { _mm512_dpbf16_ps(wide_floats(&c), pairs(a), pairs(b)) })
    }

    #[inline(always)]
    fn prefetch<T>(self, at: &T, ahead: usize) {
        // A prefetch never faults, whatever its address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(at).wrapping_byte_add(ahead).cast())
        }
    }
}
