//! Many tokens times a dense weight. One factor is transposed into *panels*, and the other is read as it lies.
//!
//! A vector holds one *step* of sixteen of the first factor's rows: a column in f32, or two in bf16. Each element of
//! the second is broadcast, and a register tile is six of its rows by a panel of one to four vectors. The tokens are
//! the first factor, unless there are so many that the weight is less to transpose. The order of sums depends on the
//! number of tokens.

use super::{Aligned, Lanes};
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::linear::Matrix;
use crate::kernel::cpu::machine::simd::{LANES, Simd, lanes, with_simd};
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

/// Of a weight's panel, as many vectors as stay in the first-level cache while the tokens go by.
const NEAREST: usize = 384;
/// The most tokens that go by a weight's panels at once. They stay in the second-level cache.
pub const BLOCK_TOKENS: usize = 16 * ROWS;
/// A weight's widest panel.
pub const PANEL_ROWS: usize = 4 * LANES;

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

/// Whether the weight goes into panels, and not the tokens. With the tokens in panels, both x and the result must be
/// transposed, which for many tokens costs more than transposing the weight.
pub fn transposes_weight(tokens: usize, matrix: &Matrix, allows_bf16: bool) -> bool {
    let (&Matrix { rows, columns, .. }, is_faster_in_pairs) =
        (matrix, allows_bf16 && abilities().1);
    !is_faster_in_pairs && rows * columns / (rows + columns) <= 2 * tokens
}

pub struct Panels {
    /// `[panels, steps, vectors of the panel]`.
    vectors: Aligned,
    /// The vectors of each.
    panels: Vec<Range<usize>>,
    rows: usize,
    steps: usize,
    in_pairs: bool,
}

impl Panels {
    /// `allows_bf16` says that the weight's rows are in bf16 without gaps, and that x may be rounded to that.
    pub fn new(factor: Rows, [all_rows, columns]: [usize; 2], allows_bf16: bool) -> Self {
        let (count, (is_wide, has_bf16_dots)) = (all_rows.div_ceil(LANES), abilities());
        let in_pairs = allows_bf16 && has_bf16_dots && columns.is_multiple_of(2);
        let (steps, widest) = (columns >> usize::from(in_pairs), if is_wide { 4 } else { 1 });
        let panel_at = |first: usize| {
            (first < count).then(|| first..first + widest.min(1 << (count - first).ilog2()))
        };
        let panels =
            Vec::from_iter(std::iter::successors(panel_at(0), |panel| panel_at(panel.end)));
        let mut vectors = Aligned::new(count * steps);
        let mut rest = vectors.lines_mut();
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
                            for (index, row) in (first..).zip(rows.chunks_exact_mut(columns)) {
                                factor.copy(&[index.min(all_rows - 1)], row);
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
        Self { vectors, panels, rows: all_rows, steps, in_pairs }
    }

    /// For a weight's panels. `out` is `[tiles, tokens]`, with the tokens padded to whole register tiles, and `rows`
    /// begins at a multiple of [`PANEL_ROWS`].
    pub fn times_tokens(
        &self,
        x: Rows,
        [tokens, rows]: [&Range<usize>; 2],
        out: &mut [Lanes],
        buffer: &mut Vec<f32>,
    ) {
        let first_at = |row: usize| self.panels.partition_point(|panel| panel.start * LANES < row);
        let (panels, groups) =
            (&self.panels[first_at(rows.start)..first_at(rows.end)], tokens.len().div_ceil(ROWS));
        let (weights, out, run) =
            (self.vectors.lines(), out.as_chunks_mut().0, NEAREST / panels[0].len());
        with_simd!(x86: Avx512; |simd| for first in (0..self.steps).step_by(run) {
            let len = run.min(self.steps - first);
            buffer.resize(groups * ROWS * len, 0.);
            // Tokens past the end repeat the last.
            let mut words: [&[[u8; 4]]; BLOCK_TOKENS] = [&[]; _];
            for ((token, words), buffer) in (tokens.start..).zip(&mut words).zip(buffer.chunks_mut(len)) {
                *words = bytemuck::cast_slice(x.at(&[token.min(tokens.end - 1), first], buffer));
            }
            let groups = &words.as_chunks::<ROWS>().0[..groups];
            let next_rows = words[ROWS].as_ptr().addr().wrapping_sub(words[0].as_ptr().addr());
            for panel in panels {
                let weights = &weights[panel.start * self.steps + first * panel.len()..];
                for (group, &words) in groups.iter().enumerate() {
                    let out = &mut out[(panel.start - panels[0].start) * groups.len() + group..];
                    add_panel::<_, false>(simd, (words, next_rows), (weights, panel.len()), (out, groups.len()));
                }
            }
        })
    }

    /// For the tokens' panels. `out` is `[tiles, tokens]`, for the weight's `rows`.
    pub fn times_weight(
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
                        add_panel::<S, IN_PAIRS>(
                            simd,
                            (words, next_rows),
                            (x, panel.len()),
                            (sums, 1),
                        );
                    }
                }
            }
            for row in 0..rows.len() {
                let out =
                    &mut out[row / TILE_ROWS * self.rows..][..self.rows][first_vector * LANES..];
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

/// From sixteen rows to a vector for each step.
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

/// The rows that come `next_rows` bytes on are prefetched meanwhile. Each vector's sums are `stride` apart.
#[inline(always)]
fn add_panel<S: Simd, const IN_PAIRS: bool>(
    simd: S,
    (rows, next_rows): ([&[[u8; 4]]; ROWS], usize),
    (panel, vectors): (&[Lanes], usize),
    out: (&mut [[Lanes; ROWS]], usize),
) {
    match vectors {
        4 if S::IS_WIDE => add_products::<S, IN_PAIRS, 4>(simd, rows, next_rows, panel, out),
        2 if S::IS_WIDE => add_products::<S, IN_PAIRS, 2>(simd, rows, next_rows, panel, out),
        _ => add_products::<S, IN_PAIRS, 1>(simd, rows, next_rows, panel, out),
    }
}

#[inline(always)]
fn add_products<S: Simd, const IN_PAIRS: bool, const VECTORS: usize>(
    simd: S,
    rows: [&[[u8; 4]]; ROWS],
    next_rows: usize,
    x: &[Lanes],
    (out, stride): (&mut [[Lanes; ROWS]], usize),
) {
    let (lines, rest) = x.as_chunks::<VECTORS>().0[..rows[0].len()].as_chunks::<LANES>();
    let of_rows: [&[[[u8; 4]; LANES]]; ROWS] = lanes(|r| &rows[r].as_chunks().0[..lines.len()]);
    let mut sums = [[[0.; LANES]; ROWS]; VECTORS];
    for (line, x) in lines.iter().enumerate() {
        for row in of_rows {
            simd.prefetch(&row[line], next_rows);
        }
        for (step, x) in x.iter().enumerate() {
            add_step::<S, IN_PAIRS, VECTORS>(simd, |r| of_rows[r][line][step], x, &mut sums);
        }
    }
    for (step, x) in (lines.len() * LANES..).zip(rest) {
        add_step::<S, IN_PAIRS, VECTORS>(simd, |r| rows[r][step], x, &mut sums);
    }
    for v in 0..VECTORS {
        for r in 0..ROWS {
            out[v * stride][r] = simd.mul_add(sums[v][r], [1.; LANES], out[v * stride][r]);
        }
    }
}

#[inline(always)]
fn add_step<S: Simd, const IN_PAIRS: bool, const VECTORS: usize>(
    simd: S,
    of_row: impl Fn(usize) -> [u8; 4],
    x: &[Lanes; VECTORS],
    sums: &mut [[Lanes; ROWS]; VECTORS],
) {
    for r in 0..ROWS {
        let broadcast = [f32::from_ne_bytes(of_row(r)); LANES];
        for (sums, &x) in sums.iter_mut().zip(x) {
            sums[r] = match IN_PAIRS {
                true => simd.add_bf16_pairs(broadcast, x, sums[r]),
                false => simd.mul_add(broadcast, x, sums[r]),
            };
        }
    }
}
