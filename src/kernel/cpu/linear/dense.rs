//! A few tokens times a tile of a dense weight, which is widened in registers.

use super::Lanes;
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::linear::Matrix;
use crate::kernel::cpu::machine::simd::{LINE_BYTES, Simd, WIDTH, lanes, with_simd};
use crate::kernel::cpu::rows::Rows;

/// Rows that share each load of x.
const ROWS: usize = 4;
/// Tokens that share each load of a weight. Their sums take 12 of AVX2's 16 registers.
const TOGETHER: usize = 3;
/// Columns that one accumulator adds up. Summing runs keeps a long row's error small.
const RUN: usize = 2048;

/// `tokens` has a padded row for each of `out`.
pub fn multiply(
    weights: Rows,
    matrix: &Matrix,
    tile: usize,
    tokens: &[f32],
    out: &mut [Lanes],
    buffer: &mut Vec<f32>,
) {
    let (columns, top) = (matrix.columns, tile * TILE_ROWS);
    with_simd!(|simd| {
        for first in (0..TILE_ROWS.min(matrix.rows - top)).step_by(ROWS) {
            // Rows past the end repeat the last.
            let rows: [_; ROWS] = lanes(|i| (top + first + i).min(matrix.rows - 1));
            if let [Some(a), Some(b), Some(c), Some(d)] =
                lanes(|i| weights.bf16_row(rows[i], columns))
            {
                each_token(simd, [a, b, c, d], tokens, first, out);
                continue;
            }
            buffer.resize(ROWS * columns, 0.);
            let mut wide = [&[][..]; ROWS];
            for ((wide, row), buffer) in wide.iter_mut().zip(rows).zip(buffer.chunks_mut(columns)) {
                *wide = weights.at(&[row], buffer);
            }
            each_token(simd, wide, tokens, first, out);
        }
    });
}

trait Element: Copy + Into<f32> {
    fn widen(simd: impl Simd, vector: [Self; WIDTH]) -> [f32; WIDTH];
}

impl Element for f32 {
    #[inline(always)]
    fn widen(_: impl Simd, vector: [Self; WIDTH]) -> [f32; WIDTH] {
        vector
    }
}

impl Element for half::bf16 {
    #[inline(always)]
    fn widen(simd: impl Simd, vector: [Self; WIDTH]) -> [f32; WIDTH] {
        simd.widen_bf16(vector)
    }
}

#[inline(always)]
fn each_token<W: Element>(
    simd: impl Simd,
    rows: [&[W]; ROWS],
    tokens: &[f32],
    first: usize,
    out: &mut [Lanes],
) {
    let (width, passes) = (tokens.len() / out.len(), out.len().div_ceil(TOGETHER));
    // The next rows arrive in their order in memory, a part in each pass, so that loads and arithmetic overlap.
    let mut next_rows =
        Prefetch { ahead: ROWS * size_of_val(rows[0]), pace: step_bytes::<W>().div_ceil(passes) };
    for (x, out) in tokens.chunks(TOGETHER * width).zip(out.chunks_mut(TOGETHER)) {
        match out.len() {
            1 => add_dots::<W, 1>(simd, rows, x, first, out, &mut next_rows),
            2 => add_dots::<W, 2>(simd, rows, x, first, out, &mut next_rows),
            _ => add_dots::<W, TOGETHER>(simd, rows, x, first, out, &mut next_rows),
        }
    }
}

/// In bytes: how far it is past the first row, and how much further it goes at each step.
struct Prefetch {
    ahead: usize,
    pace: usize,
}

const fn step_bytes<W>() -> usize {
    ROWS * size_of::<[W; WIDTH]>()
}

/// A sum's order doesn't depend on `TOKENS`.
#[inline(always)]
fn add_dots<W: Element, const TOKENS: usize>(
    simd: impl Simd,
    rows: [&[W]; ROWS],
    x: &[f32],
    first: usize,
    out: &mut [Lanes],
    next_rows: &mut Prefetch,
) {
    let (columns, width) = (rows[0].len(), x.len() / TOKENS);
    let whole = columns - columns % WIDTH;
    for start in (0..whole).step_by(RUN) {
        let steps = RUN.min(whole - start) / WIDTH;
        let (mut weights, mut tokens) = ([&[][..]; ROWS], [&[][..]; TOKENS]);
        for r in 0..ROWS {
            weights[r] = &rows[r][start..].as_chunks::<WIDTH>().0[..steps];
        }
        for t in 0..TOKENS {
            tokens[t] = &x[t * width + start..].as_chunks::<WIDTH>().0[..steps];
        }
        let mut sums = [[[0.; WIDTH]; ROWS]; TOKENS];
        for step in 0..steps {
            for line in 0..step_bytes::<W>() / LINE_BYTES {
                simd.prefetch(&rows[0][0], next_rows.ahead + line * LINE_BYTES);
            }
            next_rows.ahead += next_rows.pace;
            let x: [_; TOKENS] = lanes(|t| tokens[t][step]);
            for r in 0..ROWS {
                let wide = W::widen(simd, weights[r][step]);
                for t in 0..TOKENS {
                    sums[t][r] = simd.mul_add(wide, x[t], sums[t][r]);
                }
            }
        }
        let totals: [_; TOKENS] = lanes(
            #[inline(always)]
            |t| simd.totals(sums[t]),
        );
        for (out, totals) in out.iter_mut().zip(totals) {
            out[first..].iter_mut().zip(totals).for_each(|(out, total)| *out += total);
        }
    }
    for column in whole..columns {
        for (out, x) in out.iter_mut().zip(x.chunks(width)) {
            for (out, row) in out[first..].iter_mut().zip(rows) {
                *out += row[column].into() * x[column];
            }
        }
    }
}
