//! Tokens times a dense weight that is stored column by column.

use super::Lanes;
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::linear::Matrix;
use crate::kernel::cpu::math::vectorized;
use crate::kernel::cpu::rows::Rows;

/// The shortest strip whose part of a column is a long enough run for the processor to prefetch.
pub const STRIP_ROWS: usize = 512;
/// Columns that are added to the sums in one pass over them.
const TOGETHER: usize = 4;

/// Makes a strip from `first_tile` on, as `[tiles, tokens]`. `x` has a padded row for each token.
pub fn multiply(
    (weights, matrix): (Rows, &Matrix),
    first_tile: usize,
    x: std::slice::Chunks<f32>,
    out: &mut [Lanes],
) {
    let (top, tokens) = (first_tile * TILE_ROWS, x.len());
    let len = (out.len() / tokens * TILE_ROWS).min(matrix.rows - top);
    let (mut sums, mut buffers) = (vec![0.; tokens * len], [(); TOGETHER].map(|()| vec![0.; len]));
    vectorized(
        #[inline(always)]
        || {
            for first in (0..matrix.columns).step_by(TOGETHER) {
                // Columns past the end are zeros, as x's padding is.
                let mut columns = [&[][..]; TOGETHER];
                for ((column, buffer), at) in columns.iter_mut().zip(&mut buffers).zip(first..) {
                    if at >= matrix.columns {
                        buffer.fill(0.);
                    }
                    *column = if at < matrix.columns {
                        weights.column([top, at], buffer)
                    } else {
                        buffer
                    };
                }
                let [a, b, c, d] = columns.map(|column| &column[..len]);
                for (sums, x) in sums.chunks_exact_mut(len).zip(x.clone()) {
                    let x = &x[first..first + TOGETHER];
                    for i in 0..len {
                        sums[i] += (a[i] * x[0] + b[i] * x[1]) + (c[i] * x[2] + d[i] * x[3]);
                    }
                }
            }
        },
    );
    for (token, sums) in sums.chunks(len).enumerate() {
        for (tile, sums) in sums.chunks(TILE_ROWS).enumerate() {
            out[tile * tokens + token][..sums.len()].copy_from_slice(sums);
        }
    }
}
