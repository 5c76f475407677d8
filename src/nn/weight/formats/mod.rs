//! A reader for each published format. Each gives [`RowBlock`]s in one [`Encoding`].

pub mod fp8;
pub mod ggml;
pub mod ggml_iq;
pub mod integers;
pub mod lowbit;
pub mod words;

use super::load::{self, Bytes};
use super::{pack::RowBlock, slice::Target};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, Number};
use crate::kernel::call::linear::Matrix;
use candle_core::Result;

/// A format whose rows are runs of blocks, each with its own scales.
#[derive(Clone, Copy, Debug)]
pub struct BlockFormat {
    /// In a block. It divides 256.
    pub weights: usize,
    pub bytes: usize,
    pub encoding: Encoding,
    /// Reads a block, given its number among the blocks of these 256 columns.
    pub read: fn(&[u8], usize, &mut RowBlock),
}

impl BlockFormat {
    /// The rows must be whole blocks.
    pub fn load<'a>(
        self,
        bytes: &Bytes,
        shape: [usize; 2],
        to: impl Into<Target<'a>>,
    ) -> Result<Matrix> {
        let rows = (bytes, shape[1] / self.weights * self.bytes);
        load::packed(self.encoding, shape, rows, to.into(), |_, row, block, out| {
            let together = BLOCK_COLUMNS / self.weights;
            let blocks = row[block * together * self.bytes..].chunks(self.bytes).take(together);
            blocks.enumerate().for_each(|(n, bytes)| (self.read)(bytes, n, out));
        })
    }
}

/// A matrix of scales as a checkpoint holds it. Each serves `span` rows and columns of the weight.
pub struct ScaleGrid {
    pub number: Number,
    pub bytes: Vec<u8>,
    pub span: [usize; 2],
    /// In scales.
    pub strides: [usize; 2],
}

impl ScaleGrid {
    pub const GROUPS: [usize; 3] = [128, 64, 32];

    /// The widest group of an encoding that never lies across two scales.
    pub fn group(&self, columns: usize) -> Option<usize> {
        let span = self.span[1];
        Self::GROUPS.into_iter().find(|group| span >= columns || span.is_multiple_of(*group))
    }

    #[inline]
    fn bits(&self, row: usize, column: usize) -> u32 {
        let index = row / self.span[0] * self.strides[0] + column / self.span[1] * self.strides[1];
        match self.number {
            Number::F32 => u32::from_le_bytes(self.bytes.as_chunks().0[index]),
            _ => u16_at(&self.bytes, 2 * index).into(),
        }
    }
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Calls `put` for each of `out` with its field of `BITS` bits. The fields run through the lowest
/// bits of `RUN` bytes, then through their next bits, and then on through the next `RUN` bytes.
#[inline(always)]
fn fields<const BITS: usize, const RUN: usize, T>(
    bytes: &[u8],
    out: &mut [T],
    put: impl Fn(&mut T, u8),
) {
    for (run, out) in bytes.as_chunks::<RUN>().0.iter().zip(out.chunks_exact_mut(RUN * 8 / BITS)) {
        for (place, out) in out.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for (out, byte) in out.iter_mut().zip(run) {
                put(out, byte >> (place * BITS) & ((1 << BITS) - 1));
            }
        }
    }
}

fn set<T: From<u8>>(out: &mut T, field: u8) {
    *out = field.into();
}
