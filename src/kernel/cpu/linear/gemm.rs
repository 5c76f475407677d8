//! Many tokens times a dense weight, which is read as it lies.
//!
//! A vector holds one *step* of sixteen tokens: a column in f32, or two in bf16. Each weight is broadcast, and a
//! register tile is six rows by a *panel* of one to four vectors. The order of sums depends on the number of
//! tokens.

use super::{Aligned, Lanes};
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::linear::Matrix;
use crate::kernel::cpu::machine::simd::{LANES, Simd, with_simd};
use crate::kernel::cpu::machine::threads;
use crate::kernel::cpu::math::{narrow_bf16, vectorized};
use crate::kernel::cpu::rows::Rows;
use std::ops::Range;

/// With four vectors their sums take 24 of AVX-512's 32 registers, and with one, 12 of AVX2's 16.
pub const ROWS: usize = 6;
/// The vectors of tokens that share each read of the weight.
const TOGETHER: usize = 16;
/// As many vectors of steps as stay in the second-level cache while a strip's rows go by.
const CACHED: usize = 4096;
/// Steps that one accumulator adds up. Summing runs keeps a long row's error small.
const LONGEST_RUN: usize = 2048;

/// Whether registers are wide, and whether there are dot products in bf16.
fn abilities() -> (bool, bool) {
    fn of<S: Simd>(_: S) -> (bool, bool) {
        (S::IS_WIDE, S::HAS_BF16_DOTS)
    }
    with_simd!(x86: Avx512Bf16, Avx512; |simd| of(simd))
}

/// With fewer tokens, too much of a vector is padding.
pub fn pays_for(tokens: usize) -> bool {
    tokens >= if abilities().0 { 10 } else { 40 }
}

pub struct Tokens {
    /// `[panels, steps, vectors of the panel]`.
    vectors: Aligned,
    /// The vectors of each.
    panels: Vec<Range<usize>>,
    tokens: usize,
    steps: usize,
    in_pairs: bool,
}

impl Tokens {
    /// `allows_bf16` says that the weight's rows are in bf16 without gaps, and that x may be rounded to that.
    pub fn new(x: Rows, [tokens, columns]: [usize; 2], allows_bf16: bool) -> Self {
        let (count, (is_wide, has_bf16_dots)) = (tokens.div_ceil(LANES), abilities());
        let in_pairs = allows_bf16 && has_bf16_dots && columns.is_multiple_of(2);
        let (steps, widest) = (columns >> usize::from(in_pairs), if is_wide { 4 } else { 1 });
        let panel_at = |first: usize| {
            (first < count).then(|| first..first + widest.min(1 << (count - first).ilog2()))
        };
        let panels =
            Vec::from_iter(std::iter::successors(panel_at(0), |panel| panel_at(panel.end)));
        let mut vectors = Aligned::default();
        let mut rest = vectors.zeroed(count * steps);
        let tasks = panels
            .iter()
            .map(|panel| (panel, rest.split_off_mut(..panel.len() * steps).unwrap_or_default()));
        threads::for_each(
            tasks,
            || vec![0.; LANES * columns],
            |rows, (panel, out)| {
                for (vector, first) in
                    (panel.start * LANES..panel.end * LANES).step_by(LANES).enumerate()
                {
                    vectorized(
                        #[inline(always)]
                        || {
                            for (token, row) in (first..).zip(rows.chunks_exact_mut(columns)) {
                                x.copy(&[token.min(tokens - 1)], row);
                            }
                            transpose(
                                rows,
                                in_pairs,
                                out[vector..].iter_mut().step_by(panel.len()),
                            );
                        },
                    );
                }
            },
        );
        Self { vectors, panels, tokens, steps, in_pairs }
    }

    /// `out` is `[tiles, tokens]`, for the weight's `rows`.
    pub fn multiply(
        &self,
        weight: (Rows, &Matrix),
        rows: Range<usize>,
        out: &mut [Lanes],
        scratch: &mut Aligned,
    ) {
        match self.in_pairs {
            true => {
                with_simd!(x86: Avx512Bf16; |simd| self.multiply_with::<_, true>(simd, weight, &rows, out, scratch))
            }
            false => {
                with_simd!(x86: Avx512; |simd| self.multiply_with::<_, false>(simd, weight, &rows, out, scratch))
            }
        }
    }

    #[inline(always)]
    fn multiply_with<S: Simd, const IN_PAIRS: bool>(
        &self,
        simd: S,
        (weights, matrix): (Rows, &Matrix),
        rows: &Range<usize>,
        out: &mut [Lanes],
        scratch: &mut Aligned,
    ) {
        let (x, mut widened) = (self.vectors.lines(), Vec::new());
        let next_rows = ROWS * matrix.data.stride()[0] * matrix.data.dtype().size_in_bytes();
        for panels in self.panels.chunk_by(|a, b| a.start / TOGETHER == b.start / TOGETHER) {
            let (first_vector, vectors) =
                (panels[0].start, panels.iter().map(Range::len).sum::<usize>());
            let run = (CACHED / vectors).next_multiple_of(LANES).min(LONGEST_RUN);
            // `[rows / ROWS, vectors, ROWS]`.
            let sums = scratch
                .zeroed(rows.len().div_ceil(ROWS) * vectors * ROWS)
                .as_chunks_mut::<ROWS>()
                .0;
            for first in (0..self.steps).step_by(run) {
                let len = run.min(self.steps - first);
                widened.resize(ROWS * len, 0.);
                for (top, sums) in rows.clone().step_by(ROWS).zip(sums.chunks_mut(vectors)) {
                    let mut words = [&[][..]; ROWS];
                    for ((row, words), buffer) in
                        (top..).zip(&mut words).zip(widened.chunks_mut(len))
                    {
                        // Rows past the end repeat the last.
                        let row = row.min(matrix.rows - 1);
                        *words = match weights.bf16_row(row, matrix.columns) {
                            Some(halves) if IN_PAIRS => {
                                bytemuck::cast_slice(&halves[2 * first..][..2 * len])
                            }
                            _ => bytemuck::cast_slice(weights.at(&[row, first], buffer)),
                        };
                    }
                    for panel in panels {
                        let x = &x[panel.start * self.steps + first * panel.len()..];
                        let sums = &mut sums[panel.start - first_vector..];
                        match panel.len() {
                            4 if S::IS_WIDE => {
                                add_products::<S, IN_PAIRS, 4>(simd, words, next_rows, x, sums)
                            }
                            2 if S::IS_WIDE => {
                                add_products::<S, IN_PAIRS, 2>(simd, words, next_rows, x, sums)
                            }
                            _ => add_products::<S, IN_PAIRS, 1>(simd, words, next_rows, x, sums),
                        }
                    }
                }
            }
            for row in 0..rows.len() {
                let out = &mut out[row / TILE_ROWS * self.tokens..][..self.tokens]
                    [first_vector * LANES..];
                for (out, sums) in
                    out.chunks_mut(LANES).zip(&sums[row / ROWS * vectors..][..vectors])
                {
                    out.iter_mut()
                        .zip(sums[row % ROWS])
                        .for_each(|(out, sum)| out[row % TILE_ROWS] = sum);
                }
            }
        }
    }
}

/// From a row for each of a vector's tokens to a vector for each step.
#[inline(always)]
fn transpose<'a>(rows: &mut [f32], in_pairs: bool, steps: impl Iterator<Item = &'a mut Lanes>) {
    let columns = rows.len() / LANES;
    if in_pairs {
        for pair in rows.as_chunks_mut::<2>().0 {
            let [low, high] = [pair[0], pair[1]].map(|x| u32::from(narrow_bf16(x).to_bits()));
            pair[0] = f32::from_bits(low | high << 16);
        }
    }
    for (step, out) in steps.enumerate() {
        for (token, out) in out.iter_mut().enumerate() {
            *out = rows[token * columns + (step << usize::from(in_pairs))];
        }
    }
}

/// The rows that come `next_rows` bytes on are prefetched meanwhile.
#[inline(always)]
fn add_products<S: Simd, const IN_PAIRS: bool, const VECTORS: usize>(
    simd: S,
    mut rows: [&[[u8; 4]]; ROWS],
    next_rows: usize,
    x: &[Lanes],
    out: &mut [[Lanes; ROWS]],
) {
    let x = &x.as_chunks::<VECTORS>().0[..rows[0].len()];
    for row in &mut rows {
        *row = &row[..x.len()];
    }
    let mut sums = [[[0.; LANES]; ROWS]; VECTORS];
    for (step, x) in x.iter().enumerate() {
        if step % LANES == 0 {
            for row in rows {
                simd.prefetch(&row[step], next_rows);
            }
        }
        for r in 0..ROWS {
            let weight = [f32::from_ne_bytes(rows[r][step]); LANES];
            for v in 0..VECTORS {
                sums[v][r] = match IN_PAIRS {
                    true => simd.add_bf16_pairs(weight, x[v], sums[v][r]),
                    false => simd.mul_add(weight, x[v], sums[v][r]),
                };
            }
        }
    }
    for v in 0..VECTORS {
        for r in 0..ROWS {
            out[v][r] = simd.mul_add(sums[v][r], [1.; LANES], out[v][r]);
        }
    }
}
