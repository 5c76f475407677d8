//! Attention with a running softmax, so that memory doesn't grow with the context.
//!
//! A task is a few tokens of one sequence in all the heads of one KV head. It converts each tile of
//! keys and values once, for all of its rows. With few rows there may be fewer such tasks than threads, so the keys are
//! split into parts too.

mod lanes;
mod rows;

use super::machine::{simd::with_simd, threads};
use super::math;
use super::output::{Output, TASK_SIZE};
use super::rows::{Rows, read_indices};
use crate::kernel::call::attention::{AttentionCall, AttentionOptions, AttentionSizes, Sequence};
use crate::kernel::inputs::Inputs;
use candle_core::{CpuStorage, Result};
use std::ops::Range;

/// A task's rows: the usual number, and a larger one for a call that has `MANY_TASKS` even at that size. Larger
/// tasks load each key less often.
const TASK_ROWS: [usize; 2] = [64, 256];
const MANY_TASKS: usize = 64;
const TILE_KEYS: usize = 64;
/// The parts depend only on a context's length, so that the threads change no bit.
const MIN_PART_KEYS: usize = 2 * TILE_KEYS;
const MAX_PARTS: usize = 16;

#[derive(Clone)]
struct Task<'a> {
    sequence: &'a Sequence,
    kv_head: usize,
    /// Counted from the sequence's first.
    tokens: Range<usize>,
    /// Those that any of its rows sees, or a part of them.
    keys: Range<usize>,
    /// Only the first part counts the sinks.
    is_first: bool,
}

struct Attention<'a> {
    sizes: AttentionSizes,
    options: &'a AttentionOptions,
    query: Rows<'a>,
    keys: Rows<'a>,
    values: Rows<'a>,
    mask: Option<Rows<'a>>,
    /// For each head.
    sinks: Option<Vec<f32>>,
    alibi_slopes: Option<Vec<f32>>,
    value_scale: f32,
}

/// A task's rows go through the heads first.
impl Attention<'_> {
    fn rows(&self, task: &Task) -> usize {
        task.tokens.len() * self.sizes.group()
    }

    /// Where a row is in the query.
    fn index(&self, Task { sequence, kv_head, tokens, .. }: &Task, row: usize) -> [usize; 3] {
        let group = self.sizes.group();
        [
            sequence.outer,
            sequence.tokens.start + tokens.start + row / group,
            kv_head * group + row % group,
        ]
    }

    /// Where a key is in the cache.
    #[inline(always)]
    fn key_index(&self, Task { sequence, kv_head, .. }: &Task, key: usize) -> [usize; 3] {
        let (page, offset) = (key / self.sizes.block_size, key % self.sizes.block_size);
        [sequence.blocks[page - sequence.first_page], sequence.first_slot + offset, *kv_head]
    }

    fn visible(&self, Task { sequence, tokens, .. }: &Task, row: usize) -> Range<usize> {
        let token = tokens.start + row / self.sizes.group();
        self.options.visible(sequence.context_len, sequence.tokens.len(), token)
    }

    /// Its keys, a tile at a time. Tiles end at the same keys for every task.
    fn tiles(&self, task: &Task) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = task.keys;
        let firsts = (start / TILE_KEYS * TILE_KEYS..end).step_by(TILE_KEYS);
        firsts
            .map(move |first| first.max(start)..end.min(first + TILE_KEYS))
            .filter(|keys| !keys.is_empty())
    }

    /// A row's maximum and sum before its first key.
    fn empty_softmax(&self, task: &Task, row: usize) -> (f32, f32) {
        match self
            .sinks
            .as_ref()
            .filter(|_| task.is_first)
            .map(|sinks| sinks[self.index(task, row)[2]])
        {
            None | Some(f32::NEG_INFINITY) => (f32::MIN, 0.),
            Some(sink) => (sink, if sink.is_finite() { 1. } else { f32::NAN }),
        }
    }

    /// What the mask and ALiBi add to a row's scores, if anything, from `first_key` on.
    #[inline(always)]
    fn addends<'b>(
        &self,
        task: &Task,
        row: usize,
        first_key: usize,
        buffer: &'b mut [f32],
    ) -> Option<&'b [f32]> {
        if self.mask.is_none() && self.alibi_slopes.is_none() {
            return None;
        }
        let (Sequence { tokens, context_len, .. }, [outer, token, head]) =
            (task.sequence, self.index(task, row));
        match self.mask {
            Some(mask) => mask.copy(&[outer, token, head, first_key], buffer),
            None => buffer.fill(0.),
        }
        if let Some(slopes) = &self.alibi_slopes {
            for (key, addend) in (first_key..).zip(buffer.iter_mut()) {
                *addend -= slopes[head] * (key + tokens.end).abs_diff(context_len + token) as f32;
            }
        }
        Some(buffer)
    }

    /// Turns products into scores.
    #[inline(always)]
    fn adjust(&self, products: &mut [f32]) {
        math::scale(products, self.options.scale);
        if let Some(cap) = self.options.soft_cap {
            products.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
    }
}

pub fn attention(call: &AttentionCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let sizes = call.sizes;
    let sequences = call.sequences(|tensor| read_indices(inputs, tensor))?;
    let of_heads = |numbers| {
        let mut all = vec![0.; sizes.heads];
        Rows::new(inputs, numbers).map(|numbers| numbers.copy(&[], &mut all)).map(|()| all)
    };
    let attention = Attention {
        sinks: call.sinks().map(of_heads).transpose()?,
        alibi_slopes: call.alibi_slopes().map(of_heads).transpose()?,
        value_scale: call.value_scale,
        sizes,
        options: &call.options,
        query: Rows::new(inputs, &call.query)?,
        keys: Rows::new(inputs, &call.keys)?,
        values: Rows::new(inputs, &call.values)?,
        mask: Rows::optional(inputs, call.mask.as_ref())?,
    };

    let is_invariant = call.invariant;
    let takes_lanes = |task: &Task| is_invariant || 2 * attention.rows(task) >= lanes::ROWS;
    let all_rows = call.query.elem_count() / sizes.key_dim;
    let task_tokens =
        TASK_ROWS[usize::from(all_rows >= MANY_TASKS * TASK_ROWS[1])].div_ceil(sizes.group());
    let mut tasks = Vec::new();
    for sequence in &sequences {
        let len = sequence.tokens.len();
        for (kv_head, first) in
            (0..sizes.kv_heads).flat_map(|h| (0..len).step_by(task_tokens).map(move |t| (h, t)))
        {
            let tokens = first..len.min(first + task_tokens);
            let [start, end] = [tokens.start, tokens.end - 1]
                .map(|token| call.options.visible(sequence.context_len, len, token));
            let task =
                Task { sequence, kv_head, tokens, keys: start.start..end.end, is_first: true };
            let parts = if takes_lanes(&task) {
                1
            } else {
                (task.keys.len() / MIN_PART_KEYS).clamp(1, MAX_PARTS)
            };
            let edge = |part: usize| task.keys.start + task.keys.len() * part / parts;
            tasks.extend((0..parts).map(|part| Task {
                keys: edge(part)..edge(part + 1),
                is_first: part == 0,
                ..task.clone()
            }));
        }
    }
    let products: usize = sequences.iter().map(|s| s.tokens.len() * s.context_len).sum();
    let run = |buffer: &mut Vec<f32>,
               (task, (whole, part)): (&Task, (&mut Vec<f32>, &mut rows::Partial))| {
        match takes_lanes(task) {
            true => *whole = with_simd!(x86: Avx512; |simd| lanes::run(simd, &attention, task)),
            false => *part = with_simd!(|simd| rows::run(simd, &attention, task, buffer)),
        }
    };
    let (mut results, mut parts) = (
        vec![Vec::new(); tasks.len()],
        Vec::from_iter(tasks.iter().map(|_| rows::Partial::default())),
    );
    // A causal sequence's last tasks are its longest, so they go first.
    let (each, mut buffer) =
        (tasks.iter().zip(results.iter_mut().zip(&mut parts)).rev(), Vec::new());
    match products.saturating_mul(sizes.heads * sizes.key_dim) {
        work if work < 2 * TASK_SIZE => each.for_each(|task| run(&mut buffer, task)),
        _ => threads::for_each(each, Vec::new, run),
    }
    let mut first = 0;
    for of_rows in tasks.chunk_by(|_, next| !next.is_first) {
        if !takes_lanes(&of_rows[0]) {
            results[first] = rows::merge(&attention, &mut parts[first..][..of_rows.len()]);
        }
        first += of_rows.len();
    }

    let [outer_stride, token_stride, head_stride] =
        call.result_strides().map(|s| s / sizes.value_dim);
    let mut rows: Vec<&[f32]> = vec![&[]; all_rows];
    for (task, result) in tasks.iter().zip(&results) {
        for (i, row) in result.chunks_exact(sizes.value_dim).enumerate() {
            let [outer, token, head] = attention.index(task, i);
            rows[outer * outer_stride + token * token_stride + head * head_stride] = row;
        }
    }
    let copy = |row: usize, out: &mut [f32], _: &mut [f32]| out.copy_from_slice(rows[row]);
    Ok(Output::of_rows(call.query.dtype(), [rows.len(), sizes.value_dim], 0, copy))
}
