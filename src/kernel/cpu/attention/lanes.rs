//! A task of many rows. Each SIMD lane is one row, so the softmax needs no sum across lanes, and
//! both products broadcast keys and values. A *strip* is the keys, or the columns of V, that share each load of the rows.

use super::{Attention, TILE_KEYS, Task};
use crate::kernel::cpu::machine::simd::{Simd, WIDTH, lanes};
use crate::kernel::cpu::math::{exp_with, reciprocal_or_zero};
use std::ops::Range;

pub const ROWS: usize = 2 * WIDTH;

type Lanes = [f32; ROWS];

/// Up to [`ROWS`] rows, with their running softmax.
struct Panel<const STRIP: usize> {
    first_row: usize,
    visible: Vec<Range<usize>>,
    /// Column by column.
    queries: Vec<Lanes>,
    out: Vec<Lanes>,
    max: Lanes,
    sum: Lanes,
}

/// Some keys and their values, in f32.
struct Tile<const STRIP: usize> {
    range: Range<usize>,
    /// With room for a strip to pass the last key.
    keys: Vec<f32>,
    value_strips: Vec<[[f32; STRIP]; TILE_KEYS]>,
    value: Vec<[f32; STRIP]>,
}

impl<const STRIP: usize> Tile<STRIP> {
    fn new(attention: &Attention) -> Self {
        let strips = attention.sizes.value_dim.div_ceil(STRIP);
        Self {
            range: 0..0,
            keys: vec![0.; (TILE_KEYS + STRIP) * attention.sizes.key_dim],
            value_strips: vec![[[0.; STRIP]; TILE_KEYS]; strips],
            value: vec![[0.; STRIP]; strips],
        }
    }

    #[inline(always)]
    fn load(&mut self, attention: &Attention, task: &Task, range: Range<usize>) {
        let keys = self.keys.chunks_exact_mut(attention.sizes.key_dim);
        for (i, (key, out)) in range.clone().zip(keys).enumerate() {
            let index = attention.key_index(task, key);
            attention.keys.copy(&index, out);
            attention
                .values
                .copy(&index, &mut self.value.as_flattened_mut()[..attention.sizes.value_dim]);
            self.value_strips
                .iter_mut()
                .zip(&self.value)
                .for_each(|(strips, strip)| strips[i] = *strip);
        }
        self.range = range;
    }
}

/// With AVX2 and with AVX-512, a strip's sums take eight registers, which hides the latency of a multiply-add. A strip's
/// size changes no bit of the result.
#[inline(always)]
pub fn run<S: Simd>(simd: S, attention: &Attention, task: &Task) -> Vec<f32> {
    if S::IS_WIDE {
        run_in_strips::<8>(simd, attention, task)
    } else {
        run_in_strips::<4>(simd, attention, task)
    }
}

#[inline(always)]
fn run_in_strips<const STRIP: usize>(
    simd: impl Simd,
    attention: &Attention,
    task: &Task,
) -> Vec<f32> {
    let (rows, value_dim) = (attention.rows(task), attention.sizes.value_dim);
    let mut panels: Vec<_> = (0..rows)
        .step_by(ROWS)
        .map(|first| Panel::<STRIP>::new(attention, task, first..rows.min(first + ROWS)))
        .collect();
    let (mut tile, mut scores) = (Tile::new(attention), [[0.; ROWS]; TILE_KEYS]);
    for keys in attention.tiles(task) {
        tile.load(attention, task, keys);
        for panel in &mut panels {
            // The first and the last key that a row sees never decrease from one row to the next.
            let start = panel.visible[0].start.max(tile.range.start);
            let end = panel.visible[panel.visible.len() - 1].end.min(tile.range.end);
            if start < end {
                panel.score(simd, attention, &tile, start..end, &mut scores);
                panel.restrict(attention, task, start..end, &mut scores);
                panel.absorb(simd, &tile, start, &mut scores[..end - start]);
            }
        }
    }
    let mut out = vec![0.; rows * value_dim];
    for (row, out) in out.chunks_exact_mut(value_dim).enumerate() {
        let (panel, lane) = (&panels[row / ROWS], row % ROWS);
        let scale = attention.value_scale * reciprocal_or_zero(panel.sum[lane]);
        out.iter_mut().zip(&panel.out).for_each(|(out, column)| *out = column[lane] * scale);
    }
    out
}

/// For each of a strip's numbers, the sum over the steps of that number times the rows.
#[inline(always)]
fn products<const STRIP: usize>(
    simd: impl Simd,
    rows: &[Lanes],
    strip: impl Fn(usize) -> [f32; STRIP],
) -> [Lanes; STRIP] {
    let mut sums = [[0.; ROWS]; STRIP];
    for (step, rows) in rows.iter().enumerate() {
        for (sum, number) in sums.iter_mut().zip(strip(step)) {
            *sum = simd.mul_add([number; ROWS], *rows, *sum);
        }
    }
    sums
}

impl<const STRIP: usize> Panel<STRIP> {
    #[inline(always)]
    fn new(attention: &Attention, task: &Task, rows: Range<usize>) -> Self {
        let (mut queries, mut buffer) =
            (vec![[0.; ROWS]; attention.sizes.key_dim], vec![0.; attention.sizes.key_dim]);
        let (mut max, mut sum) = ([f32::MIN; ROWS], [0.; ROWS]);
        for (lane, row) in rows.clone().enumerate() {
            (max[lane], sum[lane]) = attention.empty_softmax(task, row);
            let query = attention.query.at(&attention.index(task, row), &mut buffer);
            queries.iter_mut().zip(query).for_each(|(column, &x)| column[lane] = x);
        }
        Self {
            first_row: rows.start,
            visible: rows.map(|row| attention.visible(task, row)).collect(),
            queries,
            out: vec![[0.; ROWS]; attention.sizes.value_dim.next_multiple_of(STRIP)],
            max,
            sum,
        }
    }

    #[inline(always)]
    fn score(
        &self,
        simd: impl Simd,
        attention: &Attention,
        tile: &Tile<STRIP>,
        keys: Range<usize>,
        scores: &mut [Lanes],
    ) {
        let dim = self.queries.len();
        let strips = tile.keys[(keys.start - tile.range.start) * dim..].chunks_exact(STRIP * dim);
        let scores = &mut scores[..keys.len().next_multiple_of(STRIP)];
        for (scores, strip) in scores.as_chunks_mut::<STRIP>().0.iter_mut().zip(strips) {
            let keys: [&[f32]; STRIP] = lanes(|key| &strip[key * dim..][..dim]);
            *scores = products(
                simd,
                &self.queries[..dim],
                #[inline(always)]
                |column| lanes(|key| keys[key][column]),
            );
        }
        attention.adjust(scores.as_flattened_mut());
    }

    /// Applies the mask and ALiBi, and rules out the keys that a row doesn't see.
    #[inline(always)]
    fn restrict(
        &self,
        attention: &Attention,
        task: &Task,
        keys: Range<usize>,
        scores: &mut [Lanes],
    ) {
        let (scores, mut buffer) = (&mut scores[..keys.len()], [0.; TILE_KEYS]);
        for (lane, visible) in self.visible.iter().enumerate() {
            let (row, buffer) = (self.first_row + lane, &mut buffer[..keys.len()]);
            if let Some(addends) = attention.addends(task, row, keys.start, buffer) {
                scores.iter_mut().zip(addends).for_each(|(scores, addend)| scores[lane] += addend);
            }
            let [start, end] = [visible.start, visible.end]
                .map(|key| key.clamp(keys.start, keys.end) - keys.start);
            for key in (0..start).chain(end..keys.len()) {
                scores[key][lane] = f32::NEG_INFINITY;
            }
        }
    }

    #[inline(always)]
    fn absorb(
        &mut self,
        simd: impl Simd,
        tile: &Tile<STRIP>,
        first_key: usize,
        scores: &mut [Lanes],
    ) {
        let mut max = self.max;
        for scores in scores.iter() {
            max = simd.max(*scores, max);
        }
        let factor: Lanes = lanes(
            #[inline(always)]
            |i| exp_with(simd, self.max[i] - max[i]),
        );
        for scores in scores.iter_mut() {
            *scores = simd.mul_add(max, [-1.; ROWS], *scores);
        }
        for score in scores.as_flattened_mut() {
            *score = exp_with(simd, *score);
        }
        let mut sum = [0.; ROWS];
        for weights in scores.iter() {
            sum = simd.mul_add(*weights, [1.; ROWS], sum);
        }
        (self.max, self.sum) = (max, simd.mul_add(self.sum, factor, sum));

        let skipped = first_key - tile.range.start;
        for (out, values) in self.out.as_chunks_mut::<STRIP>().0.iter_mut().zip(&tile.value_strips)
        {
            let values = &values[skipped..][..scores.len()];
            let mixed = products(
                simd,
                scores,
                #[inline(always)]
                |key| values[key],
            );
            for (out, mixed) in out.iter_mut().zip(mixed) {
                *out = simd.mul_add(*out, factor, mixed);
            }
        }
    }
}
