//! The few vector instructions that products rest on. In their nested loops the compiler often vectorises
//! along the wrong axis, so an instruction set names its own for each. A kernel is written once, over these.

use crate::kernel::cpu::math;
use half::bf16;

pub const WIDTH: usize = 8;
pub const LINE_BYTES: usize = 64;
/// The 32-bit lanes of a cache line, and of the widest register.
pub const LANES: usize = LINE_BYTES / 4;

/// Four bytes in each lane, the first in the lowest bits.
pub type Quad = [u32; LANES];

/// Evaluates `$body` compiled for the first of the listed instruction sets that the CPU has, or else for
/// AVX2, or else for any CPU. That reaches only what is inlined, so mark whatever it calls `#[inline(always)]`.
macro_rules! with_simd {
    ($(x86: $($x86:ident),+;)? $(arm: $arm:ident;)? |$simd:ident| $body:expr) => {{
        // On another architecture than theirs, no instruction set may be listed.
        #[allow(unused_labels)]
        let result = 'chosen: {
            $crate::kernel::cpu::machine::simd::if_simd!('chosen, $(x86: $($x86),+;)? $(arm: $arm;)? |$simd| $body);
            let $simd = $crate::kernel::cpu::machine::simd::Portable;
            $body
        };
        result
    }};
}

/// The same without the form for any CPU. If there is a result, it ends the labelled block.
macro_rules! if_simd {
    ($block:lifetime, $(x86: $($x86:ident),+;)? $(arm: $arm:ident;)? |$simd:ident| $body:expr) => {
        #[cfg(target_arch = "x86_64")]
        {
            use $crate::kernel::cpu::machine::x86;
            $($(if let Some($simd) = x86::$x86::new() {
                break $block $simd.run(#[inline(always)] || $body);
            })+)?
            if let Some($simd) = x86::Avx2::new() {
                break $block $simd.run(#[inline(always)] || $body);
            }
        }
        $(#[cfg(target_arch = "aarch64")]
        if let Some($simd) = $crate::kernel::cpu::machine::neon::$arm::new() {
            break $block $simd.run(#[inline(always)] || $body);
        })?
    };
}
pub(crate) use {if_simd, with_simd};

/// `std::array::from_fn`, which is not always inlined, and then not compiled for the instruction set.
#[inline(always)]
pub fn lanes<T: Copy + Default, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [T::default(); N];
    for (i, out) in all.iter_mut().enumerate() {
        *out = lane(i);
    }
    all
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {}

/// Each method's default is its definition. Every `N` is a multiple of [`WIDTH`].
pub trait Simd: Copy {
    /// Whether [`Self::dot_bytes`] takes signed codes.
    const HAS_SIGNED_CODES: bool = true;
    /// Whether it is faster there for codes of fewer bits.
    const ADDS_IN_16_BITS: bool = false;
    /// Whether there are 32 registers of [`LANES`] lanes.
    const IS_WIDE: bool = false;
    /// Whether [`Self::add_bf16_pairs`] is one instruction.
    const HAS_BF16_DOTS: bool = false;

    /// `a b + c`, in one instruction where the CPU has that. Elsewhere `f32::mul_add` is a slow call.
    #[inline(always)]
    fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c }
    }

    /// The same in each lane.
    #[inline(always)]
    fn mul_add<const N: usize>(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        lanes(|i| self.fused(a[i], b[i], c[i]))
    }

    #[inline(always)]
    fn mul<const N: usize>(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        self.mul_add(a, b, [-0.; N])
    }

    /// Where `a` is NaN, this is `b`.
    #[inline(always)]
    fn max<const N: usize>(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        lanes(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    /// The sum of each vector's lanes.
    #[inline(always)]
    fn totals(self, vectors: [[f32; WIDTH]; 4]) -> [f32; 4] {
        vectors.map(|[a, b, c, d, e, f, g, h]| ((a + b) + (c + d)) + ((e + f) + (g + h)))
    }

    /// One of each lane's bytes, which is signed.
    #[inline(always)]
    fn widen_byte(self, quad: Quad, which: usize) -> [f32; LANES] {
        lanes(|i| ((quad[i] << (24 - 8 * which)) as i32 >> 24) as f32)
    }

    #[inline(always)]
    fn widen_f16(self, halves: [u16; LANES]) -> [f32; LANES] {
        lanes(|i| math::widen_f16(halves[i]))
    }

    #[inline(always)]
    fn widen_bf16(self, halves: [bf16; WIDTH]) -> [f32; WIDTH] {
        lanes(|i| math::widen_bf16(halves[i]))
    }

    /// Of each byte, so many bits from the `first` on.
    #[inline(always)]
    fn fields(self, quad: Quad, first: u32, bits: u32) -> Quad {
        lanes(|i| quad[i] >> first & u32::from_ne_bytes([u8::MAX >> (8 - bits); 4]))
    }

    #[inline(always)]
    fn shift_left(self, quad: Quad, bits: u32) -> Quad {
        lanes(|i| quad[i] << bits)
    }

    /// The sums wrap around.
    #[inline(always)]
    fn add_bytes(self, a: Quad, b: Quad) -> Quad {
        let [a, b]: [[u8; LINE_BYTES]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast::<[u8; LINE_BYTES], _>(lanes(|i| a[i].wrapping_add(b[i])))
    }

    /// Replaces each byte, which is under 16, with its entry.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: Quad) -> Quad {
        let codes: [u8; LINE_BYTES] = bytemuck::cast(codes);
        bytemuck::cast::<[u8; LINE_BYTES], _>(lanes(|i| table[usize::from(codes[i] % 16)]))
    }

    /// In each lane, `start` plus the product of each code with its element of `x`, which is never -128.
    /// There are four or eight quads. Unsigned codes have at most `BITS` bits: 4, 6 or 8.
    #[inline(always)]
    fn dot_bytes<const QUADS: usize, const BITS: u32>(
        self,
        codes: &[Quad; QUADS],
        x: &[[i8; 4]; QUADS],
        start: i32,
    ) -> [f32; LANES] {
        let mut sums = [start; LANES];
        for (quad, x) in codes.iter().zip(x) {
            let product =
                |i: usize, c: usize| i32::from((quad[i] >> (8 * c)) as i8) * i32::from(x[c]);
            sums = lanes(|i| (0..4).fold(sums[i], |sum, c| sum.wrapping_add(product(i, c))));
        }
        lanes(|i| sums[i] as f32)
    }

    /// `a b + c` twice over, where each lane of `a` and `b` has the bits of two numbers in bf16.
    #[inline(always)]
    fn add_bf16_pairs(self, a: [f32; LANES], b: [f32; LANES], c: [f32; LANES]) -> [f32; LANES] {
        let half = |pairs: [f32; LANES], shift| {
            lanes(|i| f32::from_bits(pairs[i].to_bits() >> shift << 16))
        };
        self.mul_add(half(a, 0), half(b, 0), self.mul_add(half(a, 16), half(b, 16), c))
    }

    /// Prefetches the line `_ahead` bytes after `_at`, which need not exist. The CPU's own prefetching stops
    /// at the end of each page.
    #[inline(always)]
    fn prefetch<T>(self, _at: &T, _ahead: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(always)]
    fn dots<S: Simd, const BITS: u32>(simd: S, pattern: fn(usize) -> u8) -> [[f32; LANES]; 2] {
        let middle = 1u8 << (BITS - 1);
        let shift = if S::HAS_SIGNED_CODES { middle } else { 0 };
        let bytes: [u8; 8 * LINE_BYTES] = lanes(|i| (pattern(i) >> (8 - BITS)).wrapping_sub(shift));
        let (codes, x): ([Quad; 8], [i8; 32]) =
            (bytemuck::cast(bytes), lanes(|i| (pattern(i + 3) as i8 ^ i8::MIN).max(-127)));
        let start =
            |len| -i32::from(middle - shift) * x[..len].iter().map(|&x| i32::from(x)).sum::<i32>();
        let x: [[i8; 4]; 8] = bytemuck::cast(x);
        [
            simd.dot_bytes::<8, BITS>(&codes, &x, start(32)),
            simd.dot_bytes::<4, BITS>(&codes.as_chunks().0[0], &x.as_chunks().0[0], start(16)),
        ]
    }

    #[inline(always)]
    fn everything(simd: impl Simd) -> impl std::fmt::Debug {
        let (quad, table): (Quad, _) =
            (lanes(|i| 0x9e37_79b9u32.wrapping_mul(i as u32)), lanes(|i| (200 - 9 * i) as u8));
        let wide = [0, 1, 2, 3].map(|which| simd.widen_byte(quad, which));
        let halves = (
            simd.widen_f16(lanes(|i| (i * 1987) as u16)),
            simd.widen_bf16(lanes(|i| bf16::from_f32(wide[0][i]))),
        );
        let floors = [wide[1], [f32::NAN; _]].map(|x| simd.max(x, [3.; _]));
        let totals = simd.totals(bytemuck::cast([wide[0], wide[1]].map(|row| row.map(|x| x / 7.))));
        let pairs = lanes(|i| f32::from_bits(wide[2][i].to_bits() | wide[3][i].to_bits() >> 16));
        // The largest codes with the largest x come nearest to overflowing 16 bits.
        let patterns: [fn(usize) -> u8; 3] =
            [|i| (37 * i) as u8, |_| 255, |i| if i < 35 { 0 } else { 255 }];
        let dots = patterns
            .map(|of| [dots::<_, 4>(simd, of), dots::<_, 6>(simd, of), dots::<_, 8>(simd, of)]);
        let products = [
            simd.mul_add(wide[0], wide[1], wide[2]),
            simd.mul(wide[0], wide[3]),
            simd.add_bf16_pairs(pairs, pairs, wide[0]),
        ];
        (
            wide,
            halves,
            floors,
            totals,
            dots,
            products,
            simd.look_up(table, simd.fields(quad, 4, 4)),
            simd.add_bytes(quad, simd.shift_left(simd.fields(quad, 2, 2), 6)),
        )
    }

    #[test]
    fn every_instruction_set_that_this_cpu_has_keeps_to_the_definitions() {
        let text = |results: &dyn std::fmt::Debug| format!("{results:?}");
        let wanted = text(&everything(Portable));
        assert_eq!(with_simd!(arm: Neon; |simd| text(&everything(simd))), wanted);
        assert_eq!(with_simd!(x86: AvxVnni; |simd| text(&everything(simd))), wanted);
        assert_eq!(with_simd!(x86: Avx512; |simd| text(&everything(simd))), wanted);
        assert_eq!(with_simd!(x86: Avx512Bf16; |simd| text(&everything(simd))), wanted);
    }
}
