//! Products for few tokens, which read each weight once and as it is stored.

use super::math::{dot, sigmoid, vectorized};
use super::output::{Output, TASK_SIZE};
use super::rows::{Rows, read_indices};
use crate::inputs::Inputs;
use crate::spec::linear::{Matrix, ProductCall, UnpackCall};
use crate::spec::tiles::{CODE_WORDS, Packed, RECORD_WORDS, TILE_ROWS, code_word, scale_place};
use candle_core::{CpuStorage, Result, bail};
use half::{f16, slice::HalfFloatSliceExt};
use rayon::prelude::*;

/// Past this many tokens, a blocked matrix product is faster.
pub const MAX_TOKENS: usize = 4;

type Record = [u32; RECORD_WORDS];

#[derive(Clone, Copy)]
enum Source<'a> {
    Dense(Rows<'a>),
    Packed(Packed, &'a [Record]),
}

impl<'a> Source<'a> {
    fn new(inputs: &Inputs<'a, CpuStorage>, matrix: &'a Matrix) -> Result<Self> {
        match (matrix.packed, inputs.storage(&matrix.data)?) {
            (None, _) => Ok(Self::Dense(Rows::new(inputs, &matrix.data)?)),
            (Some(packed), CpuStorage::U32(words)) => Ok(Self::Packed(packed, words.as_chunks().0)),
            _ => bail!("internal error: a packed weight is not made of words"),
        }
    }
}

/// The records of the tile that holds `row`.
#[inline(always)]
fn tile_of(records: &[Record], packed: Packed, columns: usize, row: usize) -> &[Record] {
    let groups = columns / packed.group();
    &records[row / TILE_ROWS * groups..][..groups]
}

/// A record's eight code words for rows `g` and `g + 8` make one vector. For each code's place in a
/// word, this holds the vector of the activations that those codes multiply.
fn spread(x: &[f32], packed: Packed) -> Vec<[f32; 8]> {
    let places = 32 / packed.bits();
    let mut vectors = vec![[0.; 8]; x.len() / packed.group() * places];
    for (group, vectors) in x.chunks_exact(packed.group()).zip(vectors.chunks_exact_mut(places)) {
        for (column, &value) in group.iter().enumerate() {
            vectors[packed.shift(column) / packed.bits()][code_word(0, column)..][..2].fill(value);
        }
    }
    vectors
}

/// Each word's codes, times their activations. The compiler won't vectorise this unaided.
#[inline(always)]
fn sum_products(packed: Packed, words: [[u32; 8]; 4], vectors: &[[f32; 8]]) -> [[f32; 8]; 4] {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new() {
        use pulp::{cast, f32x8, i32x8, u32x8};
        let (mut words, mut sums): ([u32x8; 4], _) = (cast(words), [simd.splat_f32x8(0.); 4]);
        let (one, three) = (simd.splat_i32x8(1), simd.splat_u32x8(3));
        for x in vectors {
            for (word, sum) in words.iter_mut().zip(&mut sums) {
                let term: f32x8 = if packed == Packed::Binary {
                    let flip = simd.shl_const_u32x8::<31>(*word);
                    *word = simd.shr_const_u32x8::<1>(*word);
                    cast(simd.xor_u32x8(flip, cast(*x)))
                } else {
                    let code: i32x8 = cast(simd.and_u32x8(*word, three));
                    *word = simd.shr_const_u32x8::<2>(*word);
                    simd.mul_f32x8(
                        simd.convert_i32x8_to_f32x8(simd.wrapping_sub_i32x8(code, one)),
                        cast(*x),
                    )
                };
                *sum = simd.add_f32x8(*sum, term);
            }
        }
        return cast(sums);
    }
    words.map(|words| {
        let term = |lane: usize, (place, x): (usize, &[f32; 8])| {
            packed.unit(words[lane], place * packed.bits()) * x[lane]
        };
        std::array::from_fn(|lane| vectors.iter().enumerate().map(|each| term(lane, each)).sum())
    })
}

#[inline(always)]
fn tile_product<const BITS: usize>(records: &[Record], spread: &[[f32; 8]], out: &mut [f32]) {
    let packed = if BITS == 1 { Packed::Binary } else { Packed::Ternary };
    let mut totals = [[0f32; 8]; 8];
    for (record, vectors) in records.iter().zip(spread.chunks_exact(32 / BITS)) {
        let (codes, scale_words) = record.split_at(CODE_WORDS);
        let halves: [f16; TILE_ROWS] =
            std::array::from_fn(|i| f16::from_bits((scale_words[i / 2] >> (i % 2 * 16)) as u16));
        let mut scales = [0.; TILE_ROWS];
        halves.convert_to_f32_slice(&mut scales);
        // Four vectors at a time keep their words and their sums in registers.
        for (half, words) in codes.as_chunks::<8>().0.as_chunks::<4>().0.iter().enumerate() {
            let sums = sum_products(packed, *words, vectors);
            for (g, sums) in (4 * half..).zip(sums) {
                for lane in 0..8 {
                    totals[g][lane] += sums[lane] * scales[2 * g + lane % 2];
                }
            }
        }
    }
    let totals = totals.as_flattened();
    for (row, out) in out.iter_mut().enumerate() {
        *out = (0..4).map(|piece| totals[code_word(row, 8 * piece)]).sum();
    }
}

/// The product as `[tiles, tokens, TILE_ROWS]`.
fn multiply(source: Source, matrix: &Matrix, tokens: &[Vec<f32>]) -> Vec<f32> {
    let spreads: Vec<_> = matrix
        .packed
        .iter()
        .flat_map(|&packed| tokens.iter().map(move |x| spread(x, packed)))
        .collect();
    let (rows, columns) = (matrix.rows, matrix.columns);
    let mut product = vec![0.; rows.next_multiple_of(TILE_ROWS) * tokens.len()];
    let tiles = product
        .par_chunks_mut(TILE_ROWS * tokens.len())
        .with_min_len((4 * TASK_SIZE).div_ceil(TILE_ROWS * columns));
    tiles.enumerate().for_each_init(
        || vec![0.; columns],
        |buffer, (tile, out)| {
            let first = tile * TILE_ROWS;
            vectorized(
                #[inline(always)]
                || match source {
                    Source::Dense(weights) => {
                        for row in first..rows.min(first + TILE_ROWS) {
                            let weights = weights.at(&[row], buffer);
                            for (x, out) in tokens.iter().zip(out.chunks_exact_mut(TILE_ROWS)) {
                                out[row - first] = dot(weights, x);
                            }
                        }
                    }
                    Source::Packed(packed, records) => {
                        let records = tile_of(records, packed, columns, first);
                        for (spread, out) in spreads.iter().zip(out.chunks_exact_mut(TILE_ROWS)) {
                            match packed {
                                Packed::Binary => tile_product::<1>(records, spread, out),
                                Packed::Ternary => tile_product::<2>(records, spread, out),
                            }
                        }
                    }
                },
            );
        },
    );
    product
}

/// The call has no norm.
pub fn product(call: &ProductCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (x, rows) = (Rows::new(inputs, &call.x)?, call.matrix.rows);
    let mut tokens = vec![vec![0.; call.matrix.columns]; call.tokens()];
    tokens.iter_mut().enumerate().for_each(|(token, out)| x.copy(&[token], out));
    let times_x = |matrix| Ok(multiply(Source::new(inputs, matrix)?, matrix, &tokens));
    let products = call.matrices().map(times_x).collect::<Result<Vec<_>>>()?;
    let addends = [
        Rows::optional(inputs, call.bias.as_ref())?,
        Rows::optional(inputs, call.residual.as_ref())?,
    ];

    Ok(Output::of_rows(
        call.x.dtype(),
        [tokens.len(), rows],
        rows,
        #[inline(always)]
        |token, out, scratch| {
            for (tile, out) in out.chunks_mut(TILE_ROWS).enumerate() {
                let at = (tile * tokens.len() + token) * TILE_ROWS;
                out.copy_from_slice(&products[0][at..at + out.len()]);
                if let Some(up) = products.get(1) {
                    out.iter_mut()
                        .zip(&up[at..])
                        .for_each(|(gate, up)| *gate *= sigmoid(*gate) * up);
                }
            }
            for addend in addends.iter().flatten() {
                out.iter_mut().zip(addend.row(token, scratch)).for_each(|(out, term)| *out += term);
            }
        },
    ))
}

#[inline(always)]
fn unpack_row<const BITS: usize>(records: &[Record], row: usize, out: &mut [f32]) {
    let packed = if BITS == 1 { Packed::Binary } else { Packed::Ternary };
    let (scale_word, scale_shift) = scale_place(row);
    for (record, out) in records.iter().zip(out.chunks_exact_mut(packed.group())) {
        let scale = f16::from_bits((record[scale_word] >> scale_shift) as u16).to_f32();
        for (piece, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let word = record[code_word(row, 8 * piece)];
            for (i, out) in out.iter_mut().enumerate() {
                *out = packed.unit(word, packed.shift(8 * piece + i)) * scale;
            }
        }
    }
}

pub fn unpack(call: &UnpackCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (source, rows) =
        (Source::new(inputs, call.matrix)?, call.checked_rows(|ids| read_indices(inputs, ids))?);
    Ok(Output::of_rows(
        call.dtype,
        call.shape(),
        0,
        #[inline(always)]
        |i, out, _| match source {
            Source::Dense(weights) => weights.copy(&[rows[i]], out),
            Source::Packed(packed, records) => {
                let (records, row) =
                    (tile_of(records, packed, out.len(), rows[i]), rows[i] % TILE_ROWS);
                match packed {
                    Packed::Binary => unpack_row::<1>(records, row, out),
                    Packed::Ternary => unpack_row::<2>(records, row, out),
                }
            }
        },
    ))
}
