//! Integer weights with a scale and a zero for each group: AWQ, GPTQ and compressed-tensors.

use super::{ScaleGrid, words::Fields};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Codes, Encoding, Number};
use crate::kernel::call::Check;
use crate::kernel::call::linear::{ColumnOrder, Matrix};
use crate::nn::weight::load::{self, Bytes};
use crate::nn::weight::pack::{Order, nibbles};
use crate::nn::weight::slice::{Slice, Target};
use candle_core::{Result, Tensor};
use std::sync::Arc;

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

        let numbers = |row, column| {
            let zero = self.zeros.as_ref().map_or(0, |zeros| zeros.get(row, column / span));
            [self.scales.bits(row, column), zero.into()]
        };
        // Whole words of 4-bit codes can be packed as they are. All else is widened to bytes first.
        if codes == Codes::Int4
            && columns.is_multiple_of(8)
            && order.is_none()
            && to.slice.is_none()
        {
            return load::tiled(encoding, self.shape, to.device, |rows, out, _| {
                let read = |rows, words, band: &mut _| self.codes.read_band(rows, words, band);
                nibbles::tiles(
                    (encoding, Order::of(to.device)),
                    (rows, columns),
                    out,
                    read,
                    numbers,
                );
                Ok(())
            });
        }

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
            for (k, column) in own.step_by(group).enumerate() {
                [out.scales[k], out.offsets[k]] = numbers(row, column);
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
