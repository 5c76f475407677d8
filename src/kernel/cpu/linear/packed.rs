//! Tokens times a packed weight, in f32. A vector holds one column of a tile's rows, so an
//! element of x is broadcast, and no sum crosses lanes.

use super::Lanes;
use super::decode::{Record, Tile, in_row_order, widen_fp8};
use crate::kernel::abi::encoding::{
    BLOCK_RECORDS, Codes, Encoding, Number, RECORD_COLUMNS, TILE_ROWS,
};
use crate::kernel::cpu::machine::simd::{Quad, Simd, lanes, with_simd};
use crate::kernel::cpu::math;

/// Tokens whose sums stay in registers.
const TOGETHER: usize = 6;

pub enum Tokens {
    /// The token, and the sum of each group of it, or of each record if groups are wider.
    One(Vec<f32>, Vec<f32>),
    /// The token, summed in the order of `Several`.
    OneInOrder(Vec<f32>),
    /// `[runs of TOGETHER tokens, columns]`.
    Several(Vec<[f32; TOGETHER]>),
}

impl Tokens {
    /// `x` has rows of `width`, which is a whole number of records.
    pub fn new(x: Vec<f32>, width: usize, encoding: Encoding, invariant: bool) -> Self {
        if x.len() == width && invariant {
            return Self::OneInOrder(x);
        }
        if x.len() == width {
            let sums = x.chunks(encoding.group.min(RECORD_COLUMNS)).map(math::sum).collect();
            return Self::One(x, sums);
        }
        let mut runs = vec![[0.; TOGETHER]; (x.len() / width).div_ceil(TOGETHER) * width];
        for (token, row) in x.chunks(width).enumerate() {
            let run = runs[token / TOGETHER * width..].iter_mut();
            run.zip(row).for_each(|(run, &x)| run[token % TOGETHER] = x);
        }
        Self::Several(runs)
    }

    /// `out` is `[tiles, tokens]` from the `first` tile on, and starts as zeros.
    pub fn multiply(&self, first: Tile, tokens: usize, out: &mut [Lanes]) {
        with_simd!(|simd| {
            let mut panel = None;
            for (tile, out) in out.chunks_mut(tokens).enumerate() {
                let tile = &first.skip(tile);
                match self {
                    Self::One(x, sums) => out[0] = one_token(simd, tile, x, sums),
                    Self::OneInOrder(x) => out[0] = one_token_in_order(simd, tile, x),
                    Self::Several(runs) => {
                        several_tokens(simd, tile, runs, out, panel.get_or_insert_default())
                    }
                }
                in_row_order(out);
            }
        });
    }
}

/// Scales multiply each group's sum, and not its weights.
#[inline(always)]
fn one_token(simd: impl Simd, tile: &Tile, x: &[f32], x_sums: &[f32]) -> Lanes {
    let (encoding, mut record, mut total) = (tile.encoding, Record::new(), [0.; TILE_ROWS]);
    let (group, groups) = (encoding.group.min(RECORD_COLUMNS), encoding.groups_together());
    for (index, x) in x.as_chunks::<RECORD_COLUMNS>().0.iter().enumerate() {
        record.read(simd, tile, index, 0);
        for k in 0..groups {
            let (values, x) =
                (&record.values[k * group / 4..][..group / 4], &x[k * group..][..group]);
            let sum = match encoding.codes {
                Codes::Fp8 => dot::<true>(simd, values, x),
                _ => dot::<false>(simd, values, x),
            };
            total = simd.mul_add(record.scales[k], sum, total);
            if encoding.offset != Number::None {
                let base =
                    lanes(|i| record.offsets[k][i] - record.scales[k][i] * record.zeros[k][i]);
                total = simd.mul_add(base, [x_sums[index * groups + k]; _], total);
            }
        }
    }
    total
}

#[inline(always)]
fn dot<const FP8: bool>(simd: impl Simd, values: &[Quad], x: &[f32]) -> Lanes {
    // Several sums, so that an addition seldom waits for the one before.
    let mut sums = [[0.; TILE_ROWS]; 4];
    for (values, x) in values.as_chunks::<4>().0.iter().zip(x.as_chunks::<16>().0) {
        for i in 0..16 {
            let wide = if FP8 {
                widen_fp8(values[i / 4], i % 4)
            } else {
                simd.widen_byte(values[i / 4], i % 4)
            };
            sums[i % 4] = simd.mul_add(wide, [x[i]; _], sums[i % 4]);
        }
    }
    lanes(|row| (sums[0][row] + sums[1][row]) + (sums[2][row] + sums[3][row]))
}

/// Each addition waits for the one before, and the next weights are decoded in that time.
#[inline(always)]
fn one_token_in_order(simd: impl Simd, tile: &Tile, x: &[f32]) -> Lanes {
    let (mut record, mut total) = (Record::new(), [0.; TILE_ROWS]);
    for (block, x) in x.chunks(BLOCK_RECORDS * RECORD_COLUMNS).enumerate() {
        let mut sum = [0.; TILE_ROWS];
        for (index, x) in (block * BLOCK_RECORDS..).zip(x.as_chunks::<RECORD_COLUMNS>().0) {
            record.read(simd, tile, index, 0);
            record.each_column(
                simd,
                tile.encoding,
                x,
                #[inline(always)]
                |weights, &x| sum = simd.mul_add(weights, [x; _], sum),
            );
        }
        total = lanes(|row| total[row] + sum[row]);
    }
    total
}

/// A block's weights as f32, which stay in the first-level cache while every token passes.
#[repr(align(64))]
struct Panel([[Lanes; RECORD_COLUMNS]; BLOCK_RECORDS]);

impl Default for Panel {
    fn default() -> Self {
        Self([[[0.; _]; _]; _])
    }
}

#[inline(always)]
fn several_tokens(
    simd: impl Simd,
    tile: &Tile,
    runs: &[[f32; TOGETHER]],
    out: &mut [Lanes],
    panel: &mut Panel,
) {
    let mut record = Record::new();
    for first in (0..tile.records).step_by(BLOCK_RECORDS) {
        let panel = &mut panel.0[..BLOCK_RECORDS.min(tile.records - first)];
        for (index, weights) in (first..).zip(panel.iter_mut()) {
            record.read(simd, tile, index, 0);
            record.weights(simd, tile.encoding, weights);
        }
        for (run, out) in runs.chunks(tile.records * RECORD_COLUMNS).zip(out.chunks_mut(TOGETHER)) {
            let (weights, x) = (panel.as_flattened(), &run[first * RECORD_COLUMNS..]);
            match out.len() {
                1 => add_products::<1>(simd, weights, x, out),
                2 => add_products::<2>(simd, weights, x, out),
                3 | 4 => add_products::<4>(simd, weights, x, out),
                _ => add_products::<TOGETHER>(simd, weights, x, out),
            }
        }
    }
}

#[inline(always)]
fn add_products<const TOKENS: usize>(
    simd: impl Simd,
    weights: &[Lanes],
    x: &[[f32; TOGETHER]],
    out: &mut [Lanes],
) {
    let mut sums = [[0.; TILE_ROWS]; TOKENS];
    for (weights, x) in weights.iter().zip(x) {
        for t in 0..TOKENS {
            sums[t] = simd.mul_add(*weights, [x[t]; _], sums[t]);
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        *out = lanes(|row| out[row] + sums[row]);
    }
}
