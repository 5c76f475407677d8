//! Integer weights with a scale and a zero for each group: AWQ, GPTQ and compressed-tensors.

use super::ScaleGrid;
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Codes, Encoding, Number};
use crate::kernel::call::Check;
use crate::kernel::call::linear::{ColumnOrder, Matrix};
use crate::nn::weight::load::{self, Bytes};
use crate::nn::weight::slice::{Slice, Target};
use candle_core::{Result, Tensor};
use std::sync::Arc;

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
    /// The fields of a row, by their columns.
    fn row(&self, row: usize) -> impl Fn(usize) -> u8 {
        let each_log2 = (32 / self.bits).ilog2();
        let (first, place, shift) = match self.sharing {
            Sharing::Columns => (row, 0, each_log2),
            Sharing::Rows => (row >> each_log2, row % (1 << each_log2), 0),
            Sharing::AwqRows => (row / 8, AWQ_PLACES[row % 8], 0),
        };
        let words = &self.bytes.as_chunks().0[first * self.strides[0]..];
        move |column| {
            let word = u32::from_le_bytes(words[(column >> shift) * self.strides[1]]);
            let field = word >> ((place + (column & ((1 << shift) - 1))) * self.bits);
            (field as u8).wrapping_add(self.plus) & u8::MAX >> (8 - self.bits)
        }
    }

    /// Writes whole rows of `row_words` words from row `first` on, in which neighbouring columns share
    /// a word. Where the fields are stored column by column, they are transposed a square of cache
    /// lines at a time.
    fn write_rows(&self, first: usize, row_words: usize, out: &mut [[u8; 4]]) {
        let (words, rows) = (self.bytes.as_chunks::<4>().0, first..first + out.len() / row_words);
        let [row_stride, column_stride] = self.strides;
        if row_stride == row_words && column_stride == 1 && matches!(self.sharing, Sharing::Columns)
        {
            return out.copy_from_slice(&words[first * row_words..][..out.len()]);
        }
        // So many rows share a stored word, and so many stored lines make a word of each.
        let together = if matches!(self.sharing, Sharing::AwqRows) { 8 } else { 1 };
        let stored_rows = rows.start / together..rows.end.div_ceil(together);
        // Squares that are below each other are stored side by side, so they are read together.
        for left in (0..row_words).step_by(LINE) {
            for top in stored_rows.clone().step_by(LINE) {
                let height = LINE.min(stored_rows.end - top);
                let (width, mut square) = (LINE.min(row_words - left), [[[0; LINE]; 8]; LINE]);
                for (word, lines) in (left..).zip(&mut square[..width]) {
                    for (column, line) in (word * together..).zip(&mut lines[..together]) {
                        let stored = words.get(column * column_stride + top..).unwrap_or_default();
                        // A copy of a fixed length needs no call, so the cache misses of many overlap.
                        match stored.first_chunk() {
                            Some(whole) => *line = whole.map(u32::from_le_bytes),
                            None => line
                                .iter_mut()
                                .zip(stored)
                                .for_each(|(to, from)| *to = u32::from_le_bytes(*from)),
                        }
                    }
                    if together == 8 {
                        transpose_nibbles(lines);
                    }
                }
                for row in rows.start.max(top * together)..rows.end.min((top + height) * together) {
                    let (place, within) = (AWQ_PLACES[row % together], row / together - top);
                    let out = &mut out[(row - first) * row_words + left..][..width];
                    out.iter_mut()
                        .zip(&square)
                        .for_each(|(to, lines)| *to = lines[place][within].to_le_bytes());
                }
            }
        }
    }
}

/// Words in a cache line.
const LINE: usize = 16;

/// In each of a line's places, nibble `j` of word `i` becomes nibble `i` of word `j`.
fn transpose_nibbles(lines: &mut [[u32; LINE]; 8]) {
    for (apart, low_fields) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for run in lines.chunks_exact_mut(2 * apart) {
            let (upper, lower) = run.split_at_mut(apart);
            for (a, b) in upper.as_flattened_mut().iter_mut().zip(lower.as_flattened_mut()) {
                let differing = (*a >> (4 * apart) ^ *b) & low_fields;
                (*a, *b) = (*a ^ differing << (4 * apart), *b ^ differing);
            }
        }
    }
}

/// Every tensor of one weight. Their shapes have been checked.
pub struct Integers {
    pub shape: [usize; 2],
    pub codes: Fields,
    pub scales: ScaleGrid,
    /// If absent, half the codes' range.
    pub zeros: Option<Fields>,
    /// Each column's group, if the checkpoint says.
    pub groups: Option<Vec<i32>>,
}

impl Integers {
    pub fn load(&self, check: Check, name: &str, to: Target) -> Result<Matrix> {
        let ([_, columns], span) = (self.shape, self.scales.span[1]);
        let group = self.scales.group(columns).ok_or_else(|| {
            check.mismatch(&format!("the group size of {name}"), span, "a multiple of 32")
        })?;
        let order = self.sorted_columns(check, name)?;
        let codes = if self.codes.bits == 4 { Codes::Int4 } else { Codes::Int8 };
        let encoding = Encoding::new(codes, group, self.scales.number);
        let encoding =
            if self.zeros.is_some() { encoding.with_offset(Number::Zero) } else { encoding };

        let widened = to.slice.filter(|_| order.is_some()).map(Slice::with_all_columns);
        let to @ Target { device, .. } = Target { slice: widened.as_ref().or(to.slice), ..to };
        let (bits, row_words) = (self.codes.bits, (columns * self.codes.bits).div_ceil(32));
        let write = |start: usize, out: &mut [u8]| {
            self.codes.write_rows(start / 4 / row_words, row_words, out.as_chunks_mut().0);
        };
        let rows = (&Bytes::Computed(&write), 4 * row_words);
        let matrix = load::packed(encoding, self.shape, rows, to, |row, bytes, block, out| {
            let own = block * BLOCK_COLUMNS..columns.min((block + 1) * BLOCK_COLUMNS);
            let codes = &mut out.codes[..own.len()];
            let code = |column: usize| {
                bytes[column * bits / 8] >> (column * bits % 8) & u8::MAX >> (8 - bits)
            };
            match (&order, bits) {
                (Some(order), _) => codes
                    .iter_mut()
                    .zip(&order[own.clone()])
                    .for_each(|(to, &from)| *to = code(from as usize)),
                (None, 8) => codes.copy_from_slice(&bytes[own.clone()]),
                (None, _) => {
                    let (pairs, odd) = codes.as_chunks_mut();
                    for (pair, &byte) in pairs.iter_mut().zip(&bytes[own.start / 2..]) {
                        *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le_bytes();
                    }
                    odd.fill(code(own.end - 1));
                }
            }
            let zero = self.zeros.as_ref().map(|zeros| zeros.row(row));
            for (k, column) in own.step_by(group).enumerate() {
                out.scales[k] = self.scales.bits(row, column);
                out.offsets[k] = zero.as_ref().map_or(0, |zero| zero(column / span).into());
            }
        })?;
        let Some(columns) = order else { return Ok(matrix) };
        let mut inverse = vec![0; columns.len()];
        columns.iter().zip(0u32..).for_each(|(&column, place)| inverse[column as usize] = place);
        let (sort, unsort) = (Tensor::new(&columns[..], device)?, Tensor::new(inverse, device)?);
        Ok(Matrix { order: Some(Arc::new(ColumnOrder { columns, sort, unsort })), ..matrix })
    }

    /// The columns by group, unless they are in that order already.
    fn sorted_columns(&self, check: Check, name: &str) -> Result<Option<Vec<u32>>> {
        let (Some(groups), span) = (&self.groups, self.scales.span[1]) else { return Ok(None) };
        let mut columns: Vec<u32> = (0..groups.len() as u32).collect();
        columns.sort_by_key(|&column| groups[column as usize]);
        let sorted = columns.iter().map(|&column| groups[column as usize]);
        if !sorted.eq((0..groups.len()).map(|place| (place / span) as i32)) {
            return Err(check.error(format_args!(
                "the g_idx of {name} doesn't put {span} columns in each group"
            )));
        }
        Ok((!columns.is_sorted()).then_some(columns))
    }
}
