//! Tokens that are rounded to 8 bits, times a packed weight, by integer dot products.
//!
//! A vector holds four columns of a tile's sixteen rows. A record's weights stay in registers while the tokens
//! go by, four broadcast bytes at a time, so no sum crosses lanes. Each group's integer sum is exact, and is
//! scaled and added in f32, in the order of the columns. So a token has the same bits in any batch.

use super::Lanes;
use super::decode::{Record, Tile, in_row_order, unsigned_form};
use crate::kernel::abi::encoding::{
    BLOCK_RECORDS, Codes, Encoding, Lookup, Number, RECORD_COLUMNS,
};
use crate::kernel::cpu::machine::simd::{Simd, if_simd, lanes, with_simd};
use crate::kernel::cpu::machine::threads;
use crate::kernel::cpu::math::vectorized;
use crate::kernel::cpu::rows::Rows;

const QUADS: usize = RECORD_COLUMNS / 4;
/// Tokens that share the decoding of a record. Their sums stay in the first-level cache.
const TOGETHER: usize = 64;
/// As many `Rounded` as stay in the second-level cache while a strip's tiles go by.
const CACHED: usize = 2048;

/// A record's columns of one token. Each [group](has_small_groups) has its own numbers.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
struct Rounded {
    codes: [[i8; 4]; QUADS],
    scales: [f32; 4],
    /// Of the rounded elements, for the weight's offsets.
    sums: [f32; 4],
    /// What cancels the bias that makes a weight's values unsigned.
    corrections: [i32; 4],
}

impl Rounded {
    /// An element that is not finite makes its group's scale so too.
    #[inline(always)]
    fn set<const GROUP: usize>(&mut self, x: &[f32; RECORD_COLUMNS], bias: u8) {
        // Adding this leaves the nearest integer in the low bits of the mantissa.
        const ROUND: f32 = 12_582_912.;
        let codes = self.codes.as_flattened_mut().as_chunks_mut::<GROUP>().0;
        for (k, (x, codes)) in x.as_chunks::<GROUP>().0.iter().zip(codes).enumerate() {
            let scale =
                f32::from_bits(x.iter().fold(0, |most, x| x.abs().to_bits().max(most))) / 127.;
            let inverse = if scale >= f32::MIN_POSITIVE { 1. / scale } else { 0. };
            *codes = lanes(|i| (x[i] * inverse + ROUND).to_bits() as i8);
            let sum = codes.iter().fold(0i32, |sum, &code| sum.wrapping_add(code.into()));
            (self.scales[k], self.sums[k]) = (scale, scale * sum as f32);
            self.corrections[k] = -i32::from(bias) * sum;
        }
    }
}

/// `[runs of up to TOGETHER tokens, records, tokens of the run]`.
pub struct Tokens(Vec<Rounded>);

impl Tokens {
    pub fn new(x: Rows, [tokens, columns]: [usize; 2], encoding: Encoding) -> Self {
        let (records, (bias, _)) = (columns.div_ceil(RECORD_COLUMNS), unsigned_form(encoding));
        let mut all = vec![Rounded::default(); tokens * records];
        let runs = all.chunks_mut(TOGETHER * records).enumerate();
        threads::for_each(
            runs,
            || vec![[0.; RECORD_COLUMNS]; records],
            |row, (run, out)| {
                let count = out.len() / records;
                vectorized(
                    #[inline(always)]
                    || {
                        for token in 0..count {
                            x.copy(
                                &[run * TOGETHER + token],
                                &mut row.as_flattened_mut()[..columns],
                            );
                            for (x, out) in row.iter().zip(out[token..].iter_mut().step_by(count)) {
                                if has_small_groups(encoding) {
                                    out.set::<16>(x, bias)
                                } else {
                                    out.set::<32>(x, bias)
                                }
                            }
                        }
                    },
                );
            },
        );
        Self(all)
    }

    /// `out` is `[tiles, tokens]` from the `first` tile on, and starts as zeros.
    pub fn multiply(&self, first: Tile, out: &mut [Lanes]) {
        // Reading an encoding at run time costs more than one token's products do. So the loops are compiled once
        // more for each of the usual ones, with the parameters of `add_groups`.
        macro_rules! with_constants {
            ($($encoding:expr => $bits:literal, $quads:literal, $groups:literal;)+) => {'done: {
                $(if first.encoding == const { $encoding } {
                    if_simd!('done, x86: Avx512, AvxVnni; arm: Neon; |simd| self.each_record(
                        &first,
                        out,
                        #[inline(always)]
                        |record, tile, index, x, out| {
                            let encoding = const { $encoding };
                            record.read_as(simd, (tile, encoding), index, bias_for(simd, encoding));
                            add_groups::<_, $bits, $quads, $groups>(simd, encoding, record, x, out);
                        }
                    ));
                })+
                with_simd!(x86: Avx512, AvxVnni; arm: Neon; |simd| self.multiply_any(simd, &first, out))
            }};
        }
        with_constants! {
            Encoding::new(Codes::Int4, 32, Number::I8).with_offset(Number::I8) => 4, 8, 2;
            Encoding::new(Codes::Int5, 32, Number::I8).with_offset(Number::I8) => 6, 8, 2;
            Encoding::new(Codes::Int6, 16, Number::I8) => 6, 4, 4;
            Encoding::new(Codes::Int4, 32, Number::F16) => 4, 8, 2;
            Encoding::new(Codes::Int8, 32, Number::F16) => 8, 4, 4;
            Encoding::new(Codes::Binary, 128, Number::F16) => 4, 8, 2;
            Encoding::new(Codes::Table, 32, Number::Power).with_lookup(Lookup::E2m1) => 6, 8, 2;
        }
    }

    #[inline(always)]
    fn multiply_any<S: Simd>(&self, simd: S, first: &Tile, out: &mut [Lanes]) {
        let (encoding, (_, bits)) = (first.encoding, unsigned_form(first.encoding));
        let bias = bias_for(simd, encoding);
        self.each_record(
            first,
            out,
            #[inline(always)]
            |record, tile, index, x, out| {
                record.read(simd, tile, index, bias);
                match bits {
                    ..=4 if S::ADDS_IN_16_BITS => {
                        add_record::<S, 4>(simd, encoding, record, x, out)
                    }
                    ..=6 if S::ADDS_IN_16_BITS => {
                        add_record::<S, 6>(simd, encoding, record, x, out)
                    }
                    _ => add_record::<S, 8>(simd, encoding, record, x, out),
                }
            },
        );
    }

    /// `add` reads a tile's record of some index, and adds its products with these tokens to their sums.
    #[inline(always)]
    fn each_record(
        &self,
        first: &Tile,
        out: &mut [Lanes],
        add: impl Fn(&mut Record, &Tile, usize, &[Rounded], &mut [Lanes]),
    ) {
        let (records, mut record) = (first.records, Record::new());
        let tokens = self.0.len() / records;
        for (run, x) in self.0.chunks(TOGETHER * records).enumerate() {
            let count = x.len() / records;
            let span = (CACHED / count).next_multiple_of(BLOCK_RECORDS);
            for (start, x) in (0..).step_by(span).zip(x.chunks(span * count)) {
                for (tile, out) in out.chunks_mut(tokens).enumerate() {
                    let (tile, out) = (&first.skip(tile), &mut out[run * TOGETHER..][..count]);
                    for (index, x) in (start..).zip(x.chunks_exact(count)) {
                        add(&mut record, tile, index, x, out);
                    }
                }
            }
        }
        in_row_order(out);
    }
}

/// Whether x has a scale for each 16 columns, and not 32. Beside weights of 8 bits, its own error is most of all.
#[inline(always)]
fn has_small_groups(encoding: Encoding) -> bool {
    encoding.group == 16 || encoding.codes == Codes::Int8
}

#[inline(always)]
fn bias_for<S: Simd>(_: S, encoding: Encoding) -> u8 {
    if S::HAS_SIGNED_CODES { 0 } else { unsigned_form(encoding).0 }
}

#[inline(always)]
fn add_record<S: Simd, const BITS: u32>(
    simd: S,
    encoding: Encoding,
    record: &Record,
    x: &[Rounded],
    out: &mut [Lanes],
) {
    match has_small_groups(encoding) {
        true => add_groups::<S, BITS, 4, 4>(simd, encoding, record, x, out),
        false => add_groups::<S, BITS, 8, 2>(simd, encoding, record, x, out),
    }
}

#[inline(always)]
fn add_groups<S: Simd, const BITS: u32, const GROUP_QUADS: usize, const GROUPS: usize>(
    simd: S,
    encoding: Encoding,
    record: &Record,
    x: &[Rounded],
    out: &mut [Lanes],
) {
    // A group of the weight may be wider than one of the tokens.
    let of_weight = |k: usize| (k * GROUP_QUADS * 4) >> encoding.group.trailing_zeros();
    let (mut scales, mut bases) = ([[0.; _]; GROUPS], [[0.; _]; GROUPS]);
    for k in 0..GROUPS {
        let (zeros, offsets) = (record.zeros[of_weight(k)], record.offsets[of_weight(k)]);
        scales[k] = record.scales[of_weight(k)];
        bases[k] = simd.mul_add(scales[k], simd.mul(zeros, [-1.; _]), offsets);
    }
    let (codes, has_offset) =
        (record.values.as_chunks::<GROUP_QUADS>().0, encoding.offset != Number::None);
    for (x, out) in x.iter().zip(out) {
        let mut total = *out;
        for k in 0..GROUPS {
            let start = if S::HAS_SIGNED_CODES { 0 } else { x.corrections[k] };
            let sums =
                simd.dot_bytes::<GROUP_QUADS, BITS>(&codes[k], &x.codes.as_chunks().0[k], start);
            total = simd.mul_add(simd.mul(scales[k], [x.scales[k]; _]), sums, total);
        }
        if has_offset {
            for (&base, sum) in bases.iter().zip(x.sums) {
                total = simd.mul_add(base, [sum; _], total);
            }
        }
        *out = total;
    }
}
