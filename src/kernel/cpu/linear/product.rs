//! A layer as one round of tasks. Each takes a *strip* of the weight's rows for a *block* of tokens, which is
//! mostly all of them, and ends with the epilogue.

use super::{Aligned, Lanes, Source, dense, gemm, integer, packed, transposed};
use crate::kernel::abi::encoding::{Codes, RECORD_COLUMNS, TILE_ROWS};
use crate::kernel::call::linear::{JoinCall, Matrix, Part, ProductCall, Rounding};
use crate::kernel::cpu::activation::activate;
use crate::kernel::cpu::machine::{self, threads};
use crate::kernel::cpu::math::vectorized;
use crate::kernel::cpu::output::{Output, RowMut};
use crate::kernel::cpu::rows::Rows;
use crate::kernel::inputs::{Few, Inputs};
use candle_core::{CpuStorage, DType, Result};
use std::{cell::Cell, ops::Range};

/// A strip is whole tiles, and whole register tiles of the GEMM.
const STRIP_UNIT: usize = TILE_ROWS * gemm::ROWS / 2;
/// Multiplications that are worth handing to another thread.
const TASK_PRODUCTS: usize = 1 << 16;
/// A strip's sums should stay in the second-level cache.
const STRIP_SUMS: usize = 1 << 15;

/// The most rows in a strip when the weight is in panels, so that a task's sums stay in the second-level cache.
const BLOCK_ROWS: usize = 6 * gemm::PANEL_ROWS;

/// A part's x, as its kernel reads it.
enum Tokens<'a> {
    /// Each row is padded to a whole number of records.
    Few(Vec<f32>),
    Many(gemm::Panels),
    /// So many tokens that x is read in place, and each of the part's matrices is transposed into panels.
    Crowd(Rows<'a>, Vec<gemm::Panels>),
    Packed(packed::Tokens),
    Rounded(integer::Tokens),
}

/// A part, ready to multiply.
struct Factors<'a> {
    /// Its matrix, and any `up`.
    weights: smallvec::SmallVec<[(Source<'a>, &'a Matrix); 2]>,
    x: Tokens<'a>,
    tokens: usize,
}

#[derive(Default)]
struct Scratch {
    sums: Aligned,
    of_gemm: Aligned,
    rows: Vec<f32>,
}

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
}

/// A thread's scratch, which it gets back for its next product.
struct Borrowed(Scratch);

impl Scratch {
    fn borrow() -> Borrowed {
        Borrowed(SCRATCH.take())
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // Thousands of tokens take more, which is not kept.
        if self.0.sums.0.capacity().max(self.0.rows.capacity()) <= 4 * STRIP_SUMS {
            SCRATCH.set(std::mem::take(&mut self.0));
        }
    }
}

impl<'a> Factors<'a> {
    fn new(part: &'a Part, is_invariant: bool, inputs: &Inputs<'a, CpuStorage>) -> Result<Self> {
        let (x, matrix) = (Rows::new(inputs, &part.x)?, part.matrix);
        let shape @ [tokens, columns] = [part.tokens(), matrix.columns];
        let (width, is_coarse) =
            (columns.next_multiple_of(RECORD_COLUMNS), matrix.rounding == Rounding::Coarse);
        let padded = || {
            let mut padded = vec![0.; tokens * width];
            padded
                .chunks_mut(width)
                .enumerate()
                .for_each(|(token, out)| x.copy(&[token], &mut out[..columns]));
            padded
        };
        let x = match matrix.packed {
            Some(encoding) if is_coarse && encoding.codes != Codes::Fp8 => {
                Tokens::Rounded(integer::Tokens::new(x, shape, encoding))
            }
            Some(encoding) => {
                Tokens::Packed(packed::Tokens::new(padded(), width, encoding, is_invariant))
            }
            None if is_invariant || matrix.is_transposed() || !gemm::pays_for(tokens) => {
                Tokens::Few(padded())
            }
            None => {
                let is_bf16 =
                    |of: &Matrix| of.data.dtype() == DType::BF16 && of.data.stride()[1] == 1;
                let allows_bf16 =
                    part.matrices().all(is_bf16) && (is_coarse || part.x.dtype() == DType::BF16);
                let panels = |of: &'a Matrix| {
                    Ok(gemm::Panels::new(Rows::new(inputs, &of.data)?, [of.rows, columns], false))
                };
                match gemm::transposes_weight(tokens, matrix, allows_bf16) {
                    true => Tokens::Crowd(x, part.matrices().map(panels).collect::<Result<_>>()?),
                    false => Tokens::Many(gemm::Panels::new(x, shape, allows_bf16)),
                }
            }
        };
        let weights = part.matrices().map(|matrix| Ok((Source::new(inputs, matrix)?, matrix)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, x, tokens })
    }

    /// Strips shrink towards the end, so that the threads finish together. No sum depends on them.
    fn strips(&self) -> impl Iterator<Item = Range<usize>> {
        let matrix = self.weights[0].1;
        let unit = if matrix.is_transposed() { transposed::STRIP_ROWS } else { STRIP_UNIT };
        let fewest = TASK_PRODUCTS.div_ceil(matrix.columns * self.tokens);
        let strip_at = move |first: usize| {
            let left = matrix.rows - first;
            if let Tokens::Crowd(..) = self.x {
                let strips = (4 * rayon::current_num_threads())
                    .div_ceil(self.tokens.div_ceil(gemm::BLOCK_TOKENS));
                let len =
                    matrix.rows.div_ceil(strips).next_multiple_of(gemm::PANEL_ROWS).min(BLOCK_ROWS);
                return (left > 0).then(|| first..first + len.min(left));
            }
            let share = (left / (2 * rayon::current_num_threads())).min(STRIP_SUMS / self.tokens);
            (left > 0).then(|| first..first + share.max(fewest).next_multiple_of(unit).min(left))
        };
        std::iter::successors(strip_at(0), move |strip| strip_at(strip.end))
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let len = if let Tokens::Crowd(..) = self.x { gemm::BLOCK_TOKENS } else { self.tokens };
        (0..self.tokens).step_by(len).map(move |first| first..self.tokens.min(first + len))
    }

    /// Returns `[matrices, tiles, tokens]`, and the last of those sizes, which may be padded.
    fn multiply<'s>(
        &self,
        [block, rows]: [&Range<usize>; 2],
        [sums, of_gemm]: [&'s mut Aligned; 2],
        buffer: &mut Vec<f32>,
    ) -> (&'s [Lanes], usize) {
        let padded = match self.x {
            Tokens::Crowd(..) => block.len().next_multiple_of(gemm::ROWS),
            _ => block.len(),
        };
        let (first, each) = (rows.start / TILE_ROWS, rows.len().div_ceil(TILE_ROWS) * padded);
        let sums = sums.zeroed(self.weights.len() * each);
        for (index, (&(source, matrix), out)) in
            self.weights.iter().zip(sums.chunks_mut(each)).enumerate()
        {
            match (source, &self.x) {
                (_, Tokens::Crowd(x, panels)) => {
                    panels[index].times_tokens(*x, [block, rows], out, buffer)
                }
                (Source::Packed(all), Tokens::Rounded(x)) => x.multiply(all.skip(first), out),
                (Source::Packed(all), Tokens::Packed(x)) => {
                    x.multiply(all.skip(first), self.tokens, out)
                }
                (Source::Dense(weights), Tokens::Many(x)) => {
                    x.times_weight((weights, matrix), rows.clone(), out, of_gemm)
                }
                (Source::Dense(weights), Tokens::Few(x)) if matrix.is_transposed() => {
                    transposed::multiply(
                        (weights, matrix),
                        first,
                        x.chunks(x.len() / self.tokens),
                        out,
                    );
                }
                (Source::Dense(weights), Tokens::Few(x)) => {
                    for (tile, out) in (first..).zip(out.chunks_mut(self.tokens)) {
                        dense::multiply(weights, matrix, tile, x, out, buffer);
                    }
                }
                _ => unreachable!("a gate and its up are of one kind"),
            }
        }
        (sums, padded)
    }
}

/// Each `x` has been normalised already, and put in its matrix's order.
pub fn product(call: &ProductCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    machine::check_variable()?;
    let parts = call.parts.iter().map(|part| Factors::new(part, call.invariant, inputs));
    let (parts, [tokens, width]) =
        (parts.collect::<Result<smallvec::SmallVec<[_; 3]>>>()?, call.shape());
    let bias = Rows::optional(inputs, call.bias.as_ref())?;
    let residual = Rows::optional(inputs, call.residual.as_ref())?;
    let mut tasks = smallvec::SmallVec::<[_; 32]>::new();
    let mut first_column = 0;
    for part in &parts {
        for rows in part.strips() {
            tasks.extend(
                part.blocks().map(|block| (part, first_column + rows.start, [block, rows.clone()])),
            );
        }
        first_column += part.weights[0].1.rows;
    }

    let mut output = Output::new(call.dtype, tokens * width);
    let mut unwritten = output.rows_mut(width);
    let tasks = tasks.into_iter().map(move |(part, column, [block, rows])| {
        let out: Few<RowMut> =
            unwritten[block.clone()].iter_mut().map(|row| row.take_front(rows.len())).collect();
        (part, column, [block, rows], out)
    });
    threads::for_each(
        tasks,
        Scratch::borrow,
        |Borrowed(scratch), (part, column, [block, rows], out)| {
            let (sums, stride) = part.multiply(
                [&block, &rows],
                [&mut scratch.sums, &mut scratch.of_gemm],
                &mut scratch.rows,
            );
            let (len, tiles) = (rows.len(), rows.len().div_ceil(TILE_ROWS));
            scratch.rows.resize(2 * tiles * TILE_ROWS, 0.);
            let (gathered, result) = scratch.rows.split_at_mut(tiles * TILE_ROWS);
            let result = &mut result[..len];
            vectorized(
                #[inline(always)]
                || {
                    for ((own, token), out) in block.enumerate().zip(out) {
                        gather(&sums[own..], stride, gathered);
                        add(bias, &[token, column], &mut gathered[..len], result);
                        activate(call.activation, gathered, result);
                        if part.weights.len() > 1 {
                            gather(&sums[tiles * stride + own..], stride, gathered);
                            result
                                .iter_mut()
                                .zip(&*gathered)
                                .for_each(|(result, up)| *result *= up);
                        }
                        add(residual, &[token, column], result, &mut gathered[..len]);
                        out.write(result);
                    }
                },
            );
        },
    );
    Ok(output.0)
}

/// One token's sums, from each tile.
#[inline(always)]
fn gather(sums: &[Lanes], tokens: usize, out: &mut [f32]) {
    for (tile, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *out = sums[tile * tokens];
    }
}

#[inline(always)]
fn add(terms: Option<Rows>, at: &[usize], sums: &mut [f32], buffer: &mut [f32]) {
    if let Some(terms) = terms {
        sums.iter_mut().zip(terms.at(at, buffer)).for_each(|(sum, term)| *sum += term);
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
            add(bias, &[], scratch, out);
            activate(call.activation, scratch, out);
            add(residual, &[token], out, scratch);
        },
    ))
}
