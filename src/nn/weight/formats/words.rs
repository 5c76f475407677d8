//! The 32-bit words in which AWQ, GPTQ and compressed-tensors store their codes and zeros.

use crate::nn::weight::pack::nibbles::{BAND_ROWS, Band, exchange};
use std::ops::Range;

/// The nibble of an AWQ word that holds each of its eight rows.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Which neighbours share a 32-bit word, from its lowest bits up.
#[derive(Clone, Copy)]
pub enum Sharing {
    Columns,
    Rows,
    AwqRows,
}

/// A matrix of 4- or 8-bit fields, addressed by the weight's rows and by its columns or groups.
pub struct Fields {
    pub bytes: Vec<u8>,
    pub bits: usize,
    pub sharing: Sharing,
    /// In words.
    pub strides: [usize; 2],
    /// Added to each field, which then wraps round.
    pub plus: u8,
}

impl Fields {
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> u8 {
        let each_log2 = 5 - self.bits.ilog2();
        let split = |index: usize| (index >> each_log2, index & ((1 << each_log2) - 1));
        let (row, column, place) = match (self.sharing, split(row), split(column)) {
            (Sharing::Columns, _, (word, place)) => (row, word, place),
            (Sharing::Rows, (word, place), _) => (word, column, place),
            (Sharing::AwqRows, (word, place), _) => (word, column, AWQ_PLACES[place]),
        };
        let word = self.bytes.as_chunks().0[row * self.strides[0] + column * self.strides[1]];
        let field = u32::from_le_bytes(word) >> (place * self.bits);
        (field as u8).wrapping_add(self.plus) & u8::MAX >> (8 - self.bits)
    }

    /// Up to eight `words` of up to 128 `rows` of codes, with neighbouring columns sharing a word. The rows start at a multiple
    /// of eight. The rest of `band` becomes zero.
    pub fn read_band(&self, rows: Range<usize>, words: Range<usize>, band: &mut Band) {
        let (stored, [row_stride, column_stride]) = (self.bytes.as_chunks().0, self.strides);
        if rows.len() * words.len() < size_of::<Band>() / 4 {
            *band = Band::default();
        }
        if !matches!(self.sharing, Sharing::AwqRows) {
            for (word, lines) in words.zip(band) {
                let stored = &stored[rows.start * row_stride + word * column_stride..];
                for row in 0..rows.len() {
                    lines[row % 8][row / 8] = u32::from_le_bytes(stored[row * row_stride]);
                }
            }
            return;
        }
        let (stored, len) = (&stored[rows.start / 8..], rows.len().div_ceil(8));
        let lines = band.as_flattened_mut().iter_mut().zip(8 * words.start..8 * words.end);
        let lines = lines.map(|(line, n)| (line, (n / 8 * 8 + AWQ_PLACES[n % 8]) * column_stride));
        // Whole lines have a loop of their own: a copy of a known length is a few instructions, so many cache misses overlap.
        if len == BAND_ROWS / 8 {
            lines.for_each(|(line, at)| copy(&stored[at..at + BAND_ROWS / 8], line));
        } else {
            lines.for_each(|(line, at)| copy(&stored[at..at + len], line));
        }
        // So far a word has eight rows of a column. This gives it eight columns of a row, and undoes `AWQ_PLACES`.
        exchange::<2, 1>(band);
        exchange::<0, 2>(band);
        exchange::<1, 4>(band);
    }

    /// Writes whole rows of `row_words` words from row `first` on, with neighbouring columns sharing a word.
    pub fn write_rows(&self, first: usize, row_words: usize, out: &mut [[u8; 4]]) {
        if self.strides == [row_words, 1] && matches!(self.sharing, Sharing::Columns) {
            return out
                .copy_from_slice(&self.bytes.as_chunks().0[first * row_words..][..out.len()]);
        }
        let (end, mut band) = (first + out.len() / row_words, Band::default());
        for left in (0..row_words).step_by(band.len()) {
            let words = left..row_words.min(left + band.len());
            for top in (first - first % 8..end).step_by(BAND_ROWS) {
                let bottom = end.min(top + BAND_ROWS);
                self.read_band(top..bottom, words.clone(), &mut band);
                for row in first.max(top)..bottom {
                    let out = &mut out[(row - first) * row_words..][words.clone()];
                    for (to, lines) in out.iter_mut().zip(&band) {
                        *to = lines[row % 8][(row - top) / 8].to_le_bytes();
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn copy(stored: &[[u8; 4]], line: &mut [u32]) {
    line.iter_mut().zip(stored).for_each(|(to, &from)| *to = u32::from_le_bytes(from));
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    /// A rank's share of a matrix may begin and end anywhere in a word or a band.
    #[test]
    fn any_run_of_rows_has_its_own_fields() {
        let (mut random, [rows, columns]) = (StdRng::seed_from_u64(2), [296, 88]);
        for (sharing, bits, strides) in [
            (Sharing::AwqRows, 4, [1, rows / 8]),
            (Sharing::Columns, 4, [1, rows]),
            (Sharing::Columns, 8, [1, rows]),
        ] {
            let row_bytes = columns * bits / 8;
            let bytes = Vec::from_iter((0..rows * row_bytes).map(|_| random.random()));
            let stored = Fields { bytes, bits, sharing, strides, plus: 0 };
            for _ in 0..20 {
                let first = random.random_range(0..rows);
                let run = first..random.random_range(first + 1..=rows);
                let mut bytes = vec![0; run.len() * row_bytes];
                stored.write_rows(first, row_bytes / 4, bytes.as_chunks_mut().0);
                let (sharing, strides) = (Sharing::Columns, [row_bytes / 4, 1]);
                let written = Fields { bytes, bits, sharing, strides, plus: 0 };
                for (row, column) in run.flat_map(|row| (0..columns).map(move |at| (row, at))) {
                    assert_eq!(written.get(row - first, column), stored.get(row, column));
                }
            }
        }
    }
}
