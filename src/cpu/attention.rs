//! Attention with a running softmax, so that memory doesn't grow with the context.
//!
//! A task is a few tokens of one sequence in all the heads of one KV head. It converts each tile of
//! keys and values once, for all of its rows.

use super::math::{self, dot, exp, finite_max, reciprocal_or_zero, sum, vectorized};
use super::output::{Output, TASK_SIZE};
use super::rows::{Rows, read_indices};
use crate::inputs::Inputs;
use crate::spec::attention::{AttentionCall, AttentionOptions, AttentionSizes, Sequence};
use candle_core::{CpuStorage, Result};
use rayon::prelude::*;
use std::ops::Range;

const TASK_ROWS: usize = 32;
const TILE_KEYS: usize = 64;

struct Task<'a> {
    sequence: &'a Sequence,
    kv_head: usize,
    /// Counted from the sequence's first.
    tokens: Range<usize>,
}

struct Attention<'a> {
    sizes: AttentionSizes,
    options: AttentionOptions,
    query: Rows<'a>,
    keys: Rows<'a>,
    values: Rows<'a>,
    mask: Option<Rows<'a>>,
}

/// One query row's running softmax.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

impl Attention<'_> {
    /// The task's rows, through the heads first.
    #[inline(always)]
    fn run(&self, task: &Task) -> Vec<f32> {
        let (sizes, sequence) = (self.sizes, task.sequence);
        let (key_dim, value_dim, group) = (sizes.key_dim, sizes.value_dim, sizes.group());
        let rows = task.tokens.len() * group;
        let token_of = |row| task.tokens.start + row / group;
        let index_of = |row| {
            [
                sequence.outer,
                sequence.tokens.start + token_of(row),
                task.kv_head * group + row % group,
            ]
        };
        let visible =
            |row| self.options.visible(sequence.context_len, sequence.tokens.len(), token_of(row));

        let mut queries = vec![0.; rows * key_dim];
        for (row, query) in queries.chunks_exact_mut(key_dim).enumerate() {
            self.query.copy(&index_of(row), query);
        }
        let mut out = vec![0.; rows * value_dim];
        let mut running = vec![Running { max: f32::MIN, sum: 0. }; rows];
        let (mut keys, mut values) =
            (vec![0.; TILE_KEYS * key_dim], vec![0.; TILE_KEYS * value_dim]);
        let (mut scores, mut mask_buffer) = ([0.; TILE_KEYS], [0.; TILE_KEYS]);

        let end = visible(rows - 1).end;
        for first in (visible(0).start..end).step_by(TILE_KEYS) {
            let tile = first..end.min(first + TILE_KEYS);
            for (i, key) in tile.clone().enumerate() {
                let (page, offset) = (key / sizes.block_size, key % sizes.block_size);
                let index = [sequence.blocks[page - sequence.first_page], offset, task.kv_head];
                self.keys.copy(&index, &mut keys[i * key_dim..][..key_dim]);
                self.values.copy(&index, &mut values[i * value_dim..][..value_dim]);
            }
            for (row, running) in running.iter_mut().enumerate() {
                let seen = visible(row).start.max(first)..visible(row).end.min(tile.end);
                if seen.is_empty() {
                    continue;
                }
                let (scores, skipped) = (&mut scores[..seen.len()], seen.start - first);
                self.score(
                    &queries[row * key_dim..][..key_dim],
                    &keys[skipped * key_dim..],
                    scores,
                );
                if let Some(mask) = self.mask {
                    let [outer, token, head] = index_of(row);
                    let mask =
                        mask.at(&[outer, token, head, seen.start], &mut mask_buffer[..seen.len()]);
                    scores.iter_mut().zip(mask).for_each(|(score, mask)| *score += mask);
                }
                let out = &mut out[row * value_dim..][..value_dim];
                running.absorb(scores, &values[skipped * value_dim..], out);
            }
        }
        for (out, running) in out.chunks_exact_mut(value_dim).zip(running) {
            math::scale(out, reciprocal_or_zero(running.sum));
        }
        out
    }

    #[inline(always)]
    fn score(&self, query: &[f32], keys: &[f32], scores: &mut [f32]) {
        for (score, key) in scores.iter_mut().zip(keys.chunks_exact(query.len())) {
            *score = dot(query, key) * self.options.scale;
        }
        if let Some(cap) = self.options.soft_cap {
            scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
    }
}

impl Running {
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32], values: &[f32], out: &mut [f32]) {
        const COLUMNS: usize = 32;
        let max = finite_max(scores).max(self.max);
        let factor = exp(self.max - max);
        for score in scores.iter_mut() {
            *score = exp(*score - max);
        }
        *self = Self { max, sum: self.sum * factor + sum(scores) };

        // A strip of columns stays in registers while the keys go by.
        let dim = out.len();
        let (strips, rest) = out.as_chunks_mut::<COLUMNS>();
        for (s, strip) in strips.iter_mut().enumerate() {
            let mut mixed = [0.; COLUMNS];
            for (weight, row) in scores.iter().zip(values.chunks_exact(dim)) {
                let row = &row[s * COLUMNS..][..COLUMNS];
                for c in 0..COLUMNS {
                    mixed[c] += weight * row[c];
                }
            }
            for c in 0..COLUMNS {
                strip[c] = strip[c] * factor + mixed[c];
            }
        }
        math::scale(rest, factor);
        let first = dim - rest.len();
        for (weight, row) in scores.iter().zip(values.chunks_exact(dim)) {
            rest.iter_mut().zip(&row[first..]).for_each(|(out, value)| *out += weight * value);
        }
    }
}

pub fn attention(call: &AttentionCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let sizes = call.sizes;
    let sequences = call.sequences(|tensor| read_indices(inputs, tensor))?;
    let attention = Attention {
        sizes,
        options: call.options,
        query: Rows::new(inputs, &call.query)?,
        keys: Rows::new(inputs, &call.keys)?,
        values: Rows::new(inputs, &call.values)?,
        mask: Rows::optional(inputs, call.mask.as_ref())?,
    };

    let (group, task_tokens) = (sizes.group(), TASK_ROWS.div_ceil(sizes.group()));
    let mut tasks = Vec::new();
    for sequence in &sequences {
        let len = sequence.tokens.len();
        for (kv_head, first) in
            (0..sizes.kv_heads).flat_map(|h| (0..len).step_by(task_tokens).map(move |t| (h, t)))
        {
            tasks.push(Task { sequence, kv_head, tokens: first..len.min(first + task_tokens) });
        }
    }
    let products: usize = sequences.iter().map(|s| s.tokens.len() * s.context_len).sum();
    let run = |task| {
        vectorized(
            #[inline(always)]
            || attention.run(task),
        )
    };
    let results: Vec<Vec<f32>> = match products.saturating_mul(sizes.heads * sizes.key_dim) {
        work if work < 8 * TASK_SIZE => tasks.iter().map(run).collect(),
        _ => tasks.par_iter().map(run).collect(),
    };

    let [outer_stride, token_stride, head_stride] =
        call.result_strides().map(|s| s / sizes.value_dim);
    let mut rows: Vec<&[f32]> = vec![&[]; call.query.elem_count() / sizes.key_dim];
    for (task, result) in tasks.iter().zip(&results) {
        for (i, row) in result.chunks_exact(sizes.value_dim).enumerate() {
            let token = task.sequence.tokens.start + task.tokens.start + i / group;
            let head = task.kv_head * group + i % group;
            rows[task.sequence.outer * outer_stride + token * token_stride + head * head_stride] =
                row;
        }
    }
    let copy = |row: usize, out: &mut [f32], _: &mut [f32]| out.copy_from_slice(rows[row]);
    Ok(Output::of_rows(call.query.dtype(), [rows.len(), sizes.value_dim], 0, copy))
}
