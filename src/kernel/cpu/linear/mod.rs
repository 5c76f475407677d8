//! Products that read each weight as it is stored. Sums are in f32, or exact.

mod decode;
mod dense;
mod gemm;
mod integer;
mod packed;
mod product;
mod transposed;

pub use product::{join, product};

use super::machine::simd::LINE_BYTES;
use super::machine::threads;
use super::output::Output;
use super::rows::{Rows, read_indices};
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::linear::{Matrix, PADDING_ROW, UnpackCall};
use crate::kernel::inputs::Inputs;
use candle_core::{CpuStorage, DType, Result, bail};
use decode::{Record, Tile};

/// A number for each row of a tile.
type Lanes = [f32; TILE_ROWS];

/// Vectors that each fill one cache line. One that lay across two would take twice as long to load.
#[derive(Default)]
struct Aligned(Vec<f32>);

impl Aligned {
    /// Zeroed vectors, which all threads help to clear.
    fn new(count: usize) -> Self {
        Self(threads::zeroed((count + 1) * TILE_ROWS))
    }

    fn zeroed(&mut self, count: usize) -> &mut [Lanes] {
        self.0.clear();
        self.0.resize((count + 1) * TILE_ROWS, 0.);
        &mut self.lines_mut()[..count]
    }

    fn lines_mut(&mut self) -> &mut [Lanes] {
        let start = self.start();
        self.0[start..].as_chunks_mut().0
    }

    fn lines(&self) -> &[Lanes] {
        self.0[self.start()..].as_chunks().0
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % LINE_BYTES / size_of::<f32>()
    }
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Dense(Rows<'a>),
    Packed(Tile<'a>),
}

impl<'a> Source<'a> {
    fn new(inputs: &Inputs<'a, CpuStorage>, matrix: &'a Matrix) -> Result<Self> {
        match (matrix.packed, inputs.storage(&matrix.data)?) {
            (None, _) => Ok(Self::Dense(Rows::new(inputs, &matrix.data)?)),
            (Some(encoding), CpuStorage::U32(words)) => {
                let words = &words[matrix.data.layout().start_offset()..];
                Ok(Self::Packed(Tile::first(encoding, bytemuck::cast_slice(words), matrix.columns)))
            }
            _ => bail!("internal error: a packed weight is not made of words"),
        }
    }
}

pub fn unpack(call: &UnpackCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (rows, columns) =
        (call.checked_rows(|ids| read_indices(inputs, ids))?, call.matrix.columns);
    let first = match Source::new(inputs, call.matrix)? {
        Source::Packed(first) => first,
        Source::Dense(weights) => {
            return Ok(Output::of_rows(
                call.dtype,
                call.shape(),
                0,
                #[inline(always)]
                |i, out, _| match rows[i] {
                    PADDING_ROW => out.fill(0.),
                    row => weights.copy(&[row], out),
                },
            ));
        }
    };
    // A tile is decoded once for all the neighbours that lie in it.
    let mut values = vec![0.; rows.len() * columns];
    let mut rest = &mut values[..];
    let runs = rows.chunk_by(|a, b| a / TILE_ROWS == b / TILE_ROWS);
    let runs: Vec<_> = runs.map(|run| (run, rest.split_off_mut(..run.len() * columns))).collect();
    threads::for_each(
        runs.into_iter(),
        || (),
        |(), (run, out)| {
            let Some(out) = out.filter(|_| run[0] != PADDING_ROW) else { return };
            Record::unpack_rows(first.skip(run[0] / TILE_ROWS), run, out);
        },
    );
    Ok(match call.dtype {
        DType::F32 => CpuStorage::F32(values),
        dtype => Output::of_rows(dtype, call.shape(), 0, |i, out, _| {
            out.copy_from_slice(&values[i * columns..][..columns]);
        }),
    })
}
