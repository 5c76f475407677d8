//! A few tokens times a tile of a dense weight, which is widened in registers.

use super::Lanes;
use crate::abi::encoding::TILE_ROWS;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Simd, WIDTH, lanes, with_simd};
use crate::spec::linear::Matrix;

/// Rows that share each load of x.
const ROWS: usize = 4;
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
    with_simd(
        #[inline(always)]
        |simd| {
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
                for ((wide, row), buffer) in
                    wide.iter_mut().zip(rows).zip(buffer.chunks_mut(columns))
                {
                    *wide = weights.at(&[row], buffer);
                }
                each_token(simd, wide, tokens, first, out);
            }
        },
    );
}

trait Element: Copy + Into<f32> {
    fn widen(simd: Simd, vector: [Self; WIDTH]) -> [f32; WIDTH];
}

impl Element for f32 {
    #[inline(always)]
    fn widen(_: Simd, vector: [Self; WIDTH]) -> [f32; WIDTH] {
        vector
    }
}

impl Element for half::bf16 {
    #[inline(always)]
    fn widen(simd: Simd, vector: [Self; WIDTH]) -> [f32; WIDTH] {
        simd.widen_bf16(vector)
    }
}

#[inline(always)]
fn each_token(
    simd: Simd,
    rows: [&[impl Element]; ROWS],
    tokens: &[f32],
    first: usize,
    out: &mut [Lanes],
) {
    let width = tokens.len() / out.len();
    for (x, out) in tokens.chunks(2 * width).zip(out.chunks_mut(2)) {
        match out {
            [a, b] => {
                add_dots(simd, rows, [&x[..width], &x[width..]], [&mut a[first..], &mut b[first..]])
            }
            _ => add_dots(simd, rows, [x], [&mut out[0][first..]]),
        }
    }
}

#[inline(always)]
fn add_dots<W: Element, const TOKENS: usize>(
    simd: Simd,
    rows: [&[W]; ROWS],
    x: [&[f32]; TOKENS],
    out: [&mut [f32]; TOKENS],
) {
    let (columns, step_bytes) = (rows[0].len(), ROWS * size_of::<[W; WIDTH]>());
    for start in (0..columns).step_by(RUN) {
        let steps = RUN.min(columns - start) / WIDTH;
        let (mut weights, mut tokens) = ([&[][..]; ROWS], [&[][..]; TOKENS]);
        for r in 0..ROWS {
            weights[r] = &rows[r][start..].as_chunks::<WIDTH>().0[..steps];
        }
        for t in 0..TOKENS {
            tokens[t] = &x[t][start..].as_chunks::<WIDTH>().0[..steps];
        }
        // The next rows arrive in their order in memory, at the pace at which these are used.
        let next_rows = ROWS * size_of::<W>() * (columns + start);
        let mut sums = [[[0.; WIDTH]; ROWS]; TOKENS];
        for step in 0..steps {
            simd.prefetch(&rows[0][0], next_rows + step * step_bytes, step_bytes);
            for r in 0..ROWS {
                let wide = W::widen(simd, weights[r][step]);
                for t in 0..TOKENS {
                    sums[t][r] = simd.mul_add(wide, tokens[t][step], sums[t][r]);
                }
            }
        }
        for t in 0..TOKENS {
            for r in 0..ROWS {
                let rest = start + WIDTH * steps..columns.min(start + RUN);
                let rest: f32 = rest.map(|i| rows[r][i].into() * x[t][i]).sum();
                let half: [f32; 4] = lanes(|i| sums[t][r][i] + sums[t][r][i + 4]);
                out[t][r] += (half[0] + half[2]) + (half[1] + half[3]) + rest;
            }
        }
    }
}
