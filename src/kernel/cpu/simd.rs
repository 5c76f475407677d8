//! The few vector instructions that products rest on. In their nested loops the compiler often
//! vectorises along the wrong axis, so with AVX2 these name the instruction.

use super::math;
use half::bf16;
#[cfg(target_arch = "x86_64")]
use pulp::{cast, x86::V3};

pub const WIDTH: usize = 8;
#[cfg(target_arch = "x86_64")]
const LINE_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub struct Simd(#[cfg(target_arch = "x86_64")] Option<V3>);

/// As [`math::vectorized`].
#[inline(always)]
pub fn with_simd<T>(body: impl FnOnce(Simd) -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    return match V3::try_new() {
        Some(v3) => v3.vectorize(
            #[inline(always)]
            || body(Simd(Some(v3))),
        ),
        None => body(Simd(None)),
    };
    #[cfg(not(target_arch = "x86_64"))]
    body(Simd())
}

/// `std::array::from_fn`, which is not always inlined, and then not compiled for AVX2.
#[inline(always)]
pub fn lanes<T: Copy + Default, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [T::default(); N];
    for (i, out) in all.iter_mut().enumerate() {
        *out = lane(i);
    }
    all
}

/// Every `N` is a multiple of [`WIDTH`].
impl Simd {
    /// `a b + c`, in one instruction where the CPU has that. Elsewhere `mul_add` is a slow call.
    #[inline(always)]
    pub fn mul_add<const N: usize>(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { fma, .. }) = self.0 {
            return by_vectors(
                #[inline(always)]
                |i| {
                    cast(fma._mm256_fmadd_ps(
                        cast(vector(&a, i)),
                        cast(vector(&b, i)),
                        cast(vector(&c, i)),
                    ))
                },
            );
        }
        lanes(|i| {
            if cfg!(target_arch = "aarch64") {
                a[i].mul_add(b[i], c[i])
            } else {
                a[i] * b[i] + c[i]
            }
        })
    }

    /// Where `a` is NaN, this is `b`.
    #[inline(always)]
    pub fn max<const N: usize>(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { avx, .. }) = self.0 {
            return by_vectors(
                #[inline(always)]
                |i| cast(avx._mm256_max_ps(cast(vector(&a, i)), cast(vector(&b, i)))),
            );
        }
        lanes(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    /// The sum of each vector's lanes.
    #[inline(always)]
    pub fn totals(self, vectors: [[f32; WIDTH]; 4]) -> [f32; 4] {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { avx, .. }) = self.0 {
            let [a, b, c, d] = cast(vectors);
            let fours = avx._mm256_hadd_ps(avx._mm256_hadd_ps(a, b), avx._mm256_hadd_ps(c, d));
            let [low, high]: [[f32; 4]; 2] = cast(fours);
            return lanes(|i| low[i] + high[i]);
        }
        vectors.map(|[a, b, c, d, e, f, g, h]| ((a + b) + (c + d)) + ((e + f) + (g + h)))
    }

    /// The bytes are signed.
    #[inline(always)]
    pub fn widen_bytes<const N: usize>(self, bytes: [u8; N]) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { avx, avx2, .. }) = self.0 {
            return by_vectors(
                #[inline(always)]
                |i| {
                    cast(avx._mm256_cvtepi32_ps(
                        avx2._mm256_cvtepi8_epi32(cast([vector(&bytes, i), [0; _]])),
                    ))
                },
            );
        }
        lanes(|i| f32::from(bytes[i] as i8))
    }

    #[inline(always)]
    pub fn widen_bf16(self, halves: [bf16; WIDTH]) -> [f32; WIDTH] {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { avx2, .. }) = self.0 {
            return cast(avx2._mm256_slli_epi32::<16>(avx2._mm256_cvtepu16_epi32(cast(halves))));
        }
        lanes(|i| math::widen_bf16(halves[i]))
    }

    /// Replaces each of a multiple of 32 codes with its entry.
    #[inline(always)]
    pub fn look_up(self, table: [u8; 16], codes: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { avx2, .. }) = self.0 {
            for codes in codes.as_chunks_mut::<32>().0 {
                *codes = cast(avx2._mm256_shuffle_epi8(cast([table; 2]), cast(*codes)));
            }
            return;
        }
        codes.iter_mut().for_each(|code| *code = table[usize::from(*code % 16)]);
    }

    /// Prefetches `len` bytes from `ahead` bytes after `at` on, which need not exist. The CPU's own
    /// prefetching stops at the end of each page.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn prefetch<T>(self, at: &T, ahead: usize, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if let Some(V3 { sse, .. }) = self.0 {
            for line in 0..len.div_ceil(LINE_BYTES) {
                let address = std::ptr::from_ref(at).wrapping_byte_add(ahead + line * LINE_BYTES);
                sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn vector<T: Copy>(all: &[T], i: usize) -> [T; WIDTH] {
    all.as_chunks().0[i]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn by_vectors<const N: usize>(vector: impl Fn(usize) -> [f32; WIDTH]) -> [f32; N] {
    let mut all = [0.; N];
    for (i, out) in all.as_chunks_mut().0.iter_mut().enumerate() {
        *out = vector(i);
    }
    all
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_without_avx2_gets_the_same() {
        let (bytes, table): ([u8; 32], _) =
            (lanes(|i| (37 * i) as u8), lanes(|i| (200 - 9 * i) as u8));
        let all = |simd: Simd| {
            let (wide, mut codes) = (simd.widen_bytes(bytes), bytes.map(|byte| byte % 16));
            simd.look_up(table, &mut codes);
            let halves = simd.widen_bf16(lanes(|i| bf16::from_f32(wide[i])));
            let floors = [wide, [f32::NAN; _]].map(|x| simd.max(x, [3.; _]));
            let totals = simd.totals(cast(wide.map(|x| x / 7.)));
            (simd.mul_add(wide, [3.; _], wide), floors, totals, halves, codes)
        };
        assert_eq!(with_simd(all), all(Simd(None)));
    }
}
