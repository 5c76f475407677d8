//! Products that read each weight as it is stored. Activations and sums are f32.

mod decode;
mod dense;
mod packed;
mod transposed;

use super::activation::activate;
use super::output::Output;
use super::rows::{Rows, read_indices};
use crate::kernel::abi::encoding::{RECORD_COLUMNS, TILE_ROWS};
use crate::kernel::call::linear::{JoinCall, Matrix, PADDING_ROW, Part, ProductCall, UnpackCall};
use crate::kernel::inputs::Inputs;
use candle_core::{CpuStorage, DType, Result, bail};
use decode::{Record, Tile};
use rayon::prelude::*;
use std::sync::{Mutex, PoisonError};

/// Multiplications that are worth handing to another thread.
const TASK_PRODUCTS: usize = 1 << 16;

/// A number for each row of a tile.
type Lanes = [f32; TILE_ROWS];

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

/// Makes a product as `[tiles, tokens]`, by `multiply(first tile, out, scratch)` for up to `together` tiles.
///
/// The calling thread takes tiles too. Handing all of them to the pool would have it sleep and be
/// woken, which costs as much as a small product does.
fn by_tiles<S: Default>(
    matrix: &Matrix,
    [tokens, together]: [usize; 2],
    multiply: impl Fn(usize, &mut [Lanes], &mut S) + Sync,
) -> Vec<Lanes> {
    let mut product = vec![[0.; TILE_ROWS]; matrix.rows.div_ceil(TILE_ROWS) * tokens];
    let task_tiles =
        TASK_PRODUCTS.div_ceil(TILE_ROWS * matrix.columns * tokens).next_multiple_of(together);
    let tasks = product.chunks_mut(task_tiles * tokens).enumerate();
    let helpers = rayon::current_num_threads().min(tasks.len().div_ceil(2)) - 1;
    let tasks = Mutex::new(tasks);
    let work = || {
        let mut scratch = S::default();
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        while let Some((task, out)) = next() {
            for (tile, out) in
                (task * task_tiles..).step_by(together).zip(out.chunks_mut(together * tokens))
            {
                multiply(tile, out, &mut scratch);
            }
        }
    };
    rayon::in_place_scope(|scope| {
        (0..helpers).for_each(|_| scope.spawn(|_| work()));
        work();
    });
    product
}

/// The products of a part's matrix and of its `up`.
fn multiply(part: &Part, invariant: bool, inputs: &Inputs<CpuStorage>) -> Result<Vec<Vec<Lanes>>> {
    let (x, tokens) = (Rows::new(inputs, &part.x)?, part.tokens());
    let width = part.matrix.columns.next_multiple_of(RECORD_COLUMNS);
    let mut padded = vec![0.; tokens * width];
    for (token, out) in padded.chunks_mut(width).enumerate() {
        x.copy(&[token], &mut out[..part.matrix.columns]);
    }
    let prepared =
        part.matrix.packed.map(|encoding| packed::Tokens::new(&padded, width, encoding, invariant));
    let times_x = |matrix: &Matrix| {
        Ok(match (Source::new(inputs, matrix)?, &prepared) {
            (Source::Dense(weights), _) if matrix.is_transposed() => {
                by_tiles(matrix, [tokens, transposed::STRIP_TILES], |tile, out, ()| {
                    transposed::multiply((weights, matrix), tile, padded.chunks(width), out);
                })
            }
            (Source::Dense(weights), _) => by_tiles(matrix, [tokens, 1], |tile, out, buffer| {
                dense::multiply(weights, matrix, tile, &padded, out, buffer);
            }),
            (Source::Packed(first), Some(x)) => {
                by_tiles(matrix, [tokens, 1], |tile, out, panel| {
                    x.multiply(first.skip(tile), out, panel);
                })
            }
            _ => bail!("internal error: a gate and its up differ in kind"),
        })
    };
    part.matrices().map(times_x).collect()
}

/// Each `x` has been normalised already, and put in its matrix's order.
pub fn product(call: &ProductCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let products = call
        .parts
        .iter()
        .map(|part| multiply(part, call.invariant, inputs))
        .collect::<Result<Vec<_>>>()?;
    let bias = Rows::optional(inputs, call.bias.as_ref())?;
    let residual = Rows::optional(inputs, call.residual.as_ref())?;
    let (shape @ [tokens, rows], gated) = (call.shape(), call.parts[0].up.is_some());
    Ok(Output::of_rows(
        call.dtype,
        shape,
        rows,
        #[inline(always)]
        |token, out, scratch| {
            let gather = |which: usize, mut out: &mut [f32]| {
                for (part, products) in call.parts.iter().zip(&products) {
                    let own;
                    (own, out) = out.split_at_mut(part.matrix.rows);
                    for (tile, own) in own.chunks_mut(TILE_ROWS).enumerate() {
                        own.copy_from_slice(&products[which][tile * tokens + token][..own.len()]);
                    }
                }
            };
            gather(0, scratch);
            add(bias, token, scratch, out);
            activate(call.activation, scratch, out);
            if gated {
                gather(1, scratch);
                out.iter_mut().zip(&*scratch).for_each(|(out, up)| *out *= up);
            }
            add(residual, token, out, scratch);
        },
    ))
}

#[inline(always)]
fn add(terms: Option<Rows>, token: usize, sums: &mut [f32], buffer: &mut [f32]) {
    if let Some(terms) = terms {
        sums.iter_mut().zip(terms.row(token, buffer)).for_each(|(sum, term)| *sum += term);
    }
}

pub fn join(call: &JoinCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let slabs = call.slabs.iter().map(|slab| Ok((Rows::new(inputs, slab)?, slab.dim(1)?)));
    let slabs = slabs.collect::<Result<Vec<_>>>()?;
    let (bias, residual) =
        (Rows::optional(inputs, call.bias)?, Rows::optional(inputs, call.residual)?);
    Ok(Output::of_rows(
        call.dtype,
        call.shape,
        call.shape[1],
        #[inline(always)]
        |token, out, scratch| {
            let mut first = 0;
            for (slab, rows) in &slabs {
                slab.copy(&[token], &mut scratch[first..first + rows]);
                first += rows;
            }
            add(bias, 0, scratch, out);
            activate(call.activation, scratch, out);
            add(residual, token, out, scratch);
        },
    ))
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
    runs.into_par_iter().filter(|(run, _)| run[0] != PADDING_ROW).for_each(|(run, out)| {
        let tile = first.skip(run[0] / TILE_ROWS);
        out.into_iter().for_each(|out| Record::unpack_rows(tile, run, out));
    });
    Ok(match call.dtype {
        DType::F32 => CpuStorage::F32(values),
        dtype => Output::of_rows(dtype, call.shape(), 0, |i, out, _| {
            out.copy_from_slice(&values[i * columns..][..columns]);
        }),
    })
}
