//! A task of a few rows, as in decoding. SIMD runs along each row, and keys and values in f32 are read where
//! they lie.

use super::{Attention, TILE_KEYS, Task};
use crate::kernel::cpu::machine::simd::{LANES, Simd, WIDTH, lanes};
use crate::kernel::cpu::math::{self, exp, finite_max, reciprocal_or_zero, sum};

/// Keys that share each load of a query.
const STRIP: usize = 4;
/// A head's keys lie far apart, where the CPU's own prefetching doesn't follow.
const PREFETCHED_KEYS: usize = 2 * STRIP;

/// The softmax of a task's rows over its keys.
#[derive(Default)]
pub struct Partial {
    running: Vec<Running>,
    /// Not yet divided by the sums.
    out: Vec<f32>,
}

#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

#[inline(always)]
fn prefetch(simd: impl Simd, rows: &[&[f32]]) {
    for line in rows.iter().flat_map(|row| row.iter().step_by(LANES)) {
        simd.prefetch(line, 0);
    }
}

/// `buffer` is the thread's, for any task.
#[inline(always)]
pub fn run(simd: impl Simd, attention: &Attention, task: &Task, buffer: &mut Vec<f32>) -> Partial {
    let (rows, key_dim, value_dim) =
        (attention.rows(task), attention.sizes.key_dim, attention.sizes.value_dim);
    buffer.resize(TILE_KEYS * (key_dim + value_dim + rows) + rows * key_dim, 0.);
    let (queries, rest) = buffer.split_at_mut(rows * key_dim);
    let (scores, widened) = rest.split_at_mut(rows * TILE_KEYS);
    let scores = scores.as_chunks_mut::<TILE_KEYS>().0;
    for (row, query) in queries.chunks_exact_mut(key_dim).enumerate() {
        attention.query.copy(&attention.index(task, row), query);
    }
    let empty = (0..rows).map(|row| attention.empty_softmax(task, row));
    let running = empty.map(|(max, sum)| Running { max, sum }).collect();
    let mut partial = Partial { running, out: vec![0.; rows * value_dim] };

    for tile in attention.tiles(task) {
        let (mut keys, mut values) = ([&[][..]; TILE_KEYS + PREFETCHED_KEYS], [&[][..]; TILE_KEYS]);
        for (i, (key, own)) in
            tile.clone().zip(widened.chunks_exact_mut(key_dim + value_dim)).enumerate()
        {
            let (index, (for_key, for_value)) =
                (attention.key_index(task, key), own.split_at_mut(key_dim));
            (keys[i], values[i]) =
                (attention.keys.at(&index, for_key), attention.values.at(&index, for_value));
        }
        prefetch(simd, &keys[..PREFETCHED_KEYS]);
        for first in (0..tile.len()).step_by(STRIP) {
            prefetch(simd, &keys[first + PREFETCHED_KEYS..][..STRIP]);
            prefetch(simd, &values[first..][..STRIP]);
            let strip = lanes(|i| keys[(first + i).min(tile.len() - 1)]);
            for (query, scores) in queries.chunks_exact(key_dim).zip(&mut *scores) {
                scores[first..][..STRIP].copy_from_slice(&dots(simd, query, strip));
            }
        }
        for (row, scores) in scores.iter_mut().enumerate() {
            let visible = attention.visible(task, row);
            let [start, end] =
                [visible.start, visible.end].map(|key| key.clamp(tile.start, tile.end));
            if start < end {
                let (seen, mut addends) = (start - tile.start..end - tile.start, [0.; TILE_KEYS]);
                let scores = &mut scores[seen.clone()];
                attention.adjust(scores);
                if let Some(addends) =
                    attention.addends(task, row, start, &mut addends[..seen.len()])
                {
                    scores.iter_mut().zip(addends).for_each(|(score, addend)| *score += addend);
                }
                let out = &mut partial.out[row * value_dim..][..value_dim];
                partial.running[row].absorb(simd, scores, &values[seen], out);
            }
        }
    }
    partial
}

#[inline(always)]
fn dots(simd: impl Simd, query: &[f32], keys: [&[f32]; STRIP]) -> [f32; STRIP] {
    let (vectors, rest) = query.as_chunks::<WIDTH>();
    let of_keys: [&[[f32; WIDTH]]; STRIP] = lanes(|i| &keys[i].as_chunks().0[..vectors.len()]);
    let mut sums = [[0.; WIDTH]; STRIP];
    for (at, &query) in vectors.iter().enumerate() {
        for i in 0..STRIP {
            sums[i] = simd.mul_add(query, of_keys[i][at], sums[i]);
        }
    }
    let mut totals = simd.totals(sums);
    for (column, query) in (query.len() - rest.len()..).zip(rest) {
        totals = lanes(|i| totals[i] + query * keys[i][column]);
    }
    totals
}

impl Running {
    #[inline(always)]
    fn absorb(&mut self, simd: impl Simd, scores: &mut [f32], values: &[&[f32]], out: &mut [f32]) {
        let max = finite_max(scores).max(self.max);
        let factor = exp(self.max - max);
        for score in scores.iter_mut() {
            *score = exp(*score - max);
        }
        *self = Self { max, sum: self.sum * factor + sum(scores) };

        let done = mix::<64>(simd, (scores, values), factor, 0, out);
        let done = mix::<WIDTH>(simd, (scores, values), factor, done, out);
        for (column, out) in out.iter_mut().enumerate().skip(done) {
            *out = scores
                .iter()
                .zip(values)
                .fold(*out * factor, |sum, (weight, row)| sum + weight * row[column]);
        }
    }
}

/// Does the columns from `first` on in strips, each of which stays in registers while the keys go by. Returns the
/// first column that is left.
#[inline(always)]
fn mix<const COLUMNS: usize>(
    simd: impl Simd,
    (weights, values): (&[f32], &[&[f32]]),
    factor: f32,
    mut first: usize,
    out: &mut [f32],
) -> usize {
    for strip in out[first..].as_chunks_mut::<COLUMNS>().0 {
        let mut mixed = [0.; COLUMNS];
        for (&weight, row) in weights.iter().zip(values) {
            mixed = simd.mul_add([weight; _], row[first..].as_chunks().0[0], mixed);
        }
        (*strip, first) = (simd.mul_add(*strip, [factor; _], mixed), first + COLUMNS);
    }
    first
}

/// The result of tasks that have the same rows and different keys. They are merged in their order.
pub fn merge(attention: &Attention, parts: &mut [Partial]) -> Vec<f32> {
    let (Partial { running, mut out }, dim) =
        (std::mem::take(&mut parts[0]), attention.sizes.value_dim);
    for (row, (out, mut total)) in out.chunks_exact_mut(dim).zip(running).enumerate() {
        for part in &parts[1..] {
            let (next, max) = (part.running[row], part.running[row].max.max(total.max));
            let [old, new] = [total.max, next.max].map(|own| exp(own - max));
            out.iter_mut()
                .zip(&part.out[row * dim..])
                .for_each(|(out, more)| *out = *out * old + more * new);
            total = Running { max, sum: total.sum * old + next.sum * new };
        }
        math::scale(out, attention.value_scale * reciprocal_or_zero(total.sum));
    }
    out
}
