use super::machine::threads;
use super::math::{dot, scale, sigmoid, vectorized};
use super::output::{Output, TASK_SIZE};
use super::rows::{Rows, offset_of, read_indices};
use crate::kernel::call::recurrent::{ConvCall, DeltaCall, L2_EPS};
use crate::kernel::inputs::{CachesMut, Inputs};
use candle_core::{CpuStorage, Layout, Result, bail};

/// A state for each slot, in any strides.
struct States<'a> {
    data: &'a mut [f32],
    layout: &'a Layout,
}

impl<'a> States<'a> {
    fn new(caches: CachesMut<'a, CpuStorage>) -> Result<Self> {
        let CpuStorage::F32(data) = caches.keys else { bail!("internal error: states are f32") };
        Ok(Self { data, layout: caches.layouts[0] })
    }

    fn step(&self) -> usize {
        self.layout.stride().last().map_or(1, |&step| step.max(1))
    }

    fn read_row(&self, index: &[usize], row: &mut [f32]) {
        let stored = &self.data[offset_of(self.layout, index)..];
        match self.step() {
            1 => row.copy_from_slice(&stored[..row.len()]),
            step => row.iter_mut().zip(stored.iter().step_by(step)).for_each(|(to, x)| *to = *x),
        }
    }

    fn write_row(&mut self, index: &[usize], row: &[f32]) {
        let (step, stored) = (self.step(), &mut self.data[offset_of(self.layout, index)..]);
        match step {
            1 => stored[..row.len()].copy_from_slice(row),
            _ => stored.iter_mut().step_by(step).zip(row).for_each(|(to, x)| *to = *x),
        }
    }
}

/// Nothing is written unless every index is in range, here and in [`delta_rule`].
pub fn convolve(
    call: &ConvCall,
    inputs: &Inputs<CpuStorage>,
    states: CachesMut<CpuStorage>,
) -> Result<CpuStorage> {
    let ([tokens, channels], kept) = (call.shape(), call.taps - 1);
    let members =
        call.batch.members(call.check, [tokens, call.slots], |t| read_indices(inputs, t))?;
    let (x, mut states) = (Rows::new(inputs, &call.x)?, States::new(states)?);
    let mut by_tap = vec![0.; call.taps * channels];
    let weight = Rows::new(inputs, call.weight)?;
    for (tap, row) in by_tap.chunks_exact_mut(channels).enumerate() {
        weight.copy_column(tap, row);
    }

    let mut output = Output::new(call.x.dtype(), tokens * channels);
    for member in members {
        let (first, count) = (member.tokens.start, member.tokens.len());
        let mut earlier = vec![0.; kept * channels];
        if let Some(slot) = member.read {
            let rows = earlier.chunks_exact_mut(channels).enumerate();
            rows.for_each(|(row, to)| states.read_row(&[slot, row], to));
        }
        let history = History { earlier: &earlier, x, first };
        output.fill(
            first * channels,
            [count, channels],
            channels,
            #[inline(always)]
            |token, out, buffer| {
                out.fill(0.);
                for (tap, weights) in by_tap.chunks_exact(channels).enumerate() {
                    let terms = history.row(token + tap, buffer).iter().zip(weights);
                    out.iter_mut().zip(terms).for_each(|(sum, (x, weight))| *sum += x * weight);
                }
                if call.has_silu {
                    out.iter_mut().for_each(|sum| *sum *= sigmoid(*sum));
                }
            },
        );
        if let Some(slot) = member.write {
            let mut buffer = vec![0.; channels];
            (0..kept).for_each(|row| {
                states.write_row(&[slot, row], history.row(count + row, &mut buffer))
            });
        }
    }
    Ok(output.0)
}

/// The tokens that a state holds, followed by a sequence's new ones.
struct History<'a> {
    earlier: &'a [f32],
    x: Rows<'a>,
    first: usize,
}

impl History<'_> {
    #[inline(always)]
    fn row<'b>(&'b self, at: usize, buffer: &'b mut [f32]) -> &'b [f32] {
        let channels = buffer.len();
        match at.checked_sub(self.earlier.len() / channels) {
            Some(token) => self.x.row(self.first + token, buffer),
            None => &self.earlier[at * channels..][..channels],
        }
    }
}

/// Each token's decay and beta, as `[tokens, heads]`.
fn gates(call: &DeltaCall, inputs: &Inputs<CpuStorage>) -> Result<[Vec<f32>; 2]> {
    let heads = call.heads.heads;
    let read = |tensor| {
        let (rows, mut all) = (Rows::new(inputs, tensor)?, vec![0.; tensor.elem_count()]);
        all.chunks_exact_mut(heads).enumerate().for_each(|(row, to)| rows.copy(&[row], to));
        Result::Ok(all)
    };
    let (mut decay, mut beta) = (read(call.log_decay)?, read(call.beta)?);
    if let Some(weights) = call.gate_weights {
        let (a_log, dt_bias) = (read(&weights.a_log)?, read(&weights.dt_bias)?);
        for (raw, (a_log, dt_bias)) in decay.iter_mut().zip(a_log.iter().zip(&dt_bias).cycle()) {
            let x = *raw + dt_bias;
            *raw = -a_log.exp() * (x.max(0.) + (-x.abs()).exp().ln_1p());
        }
        beta.iter_mut().for_each(|beta| *beta = sigmoid(*beta));
    }
    decay.iter_mut().for_each(|log| *log = log.exp());
    Ok([decay, beta])
}

/// Applies one token to one head's `[key_dim, value_dim]` state. `delta` comes in as the value.
#[inline(always)]
fn advance(
    state: &mut [f32],
    [q, k]: [&[f32]; 2],
    [decay, beta]: [f32; 2],
    delta: &mut [f32],
    out: &mut [f32],
) {
    out.fill(0.);
    for (row, k) in state.chunks_exact(out.len()).zip(k) {
        out.iter_mut().zip(row).for_each(|(recalled, x)| *recalled += k * x);
    }
    delta.iter_mut().zip(&*out).for_each(|(v, recalled)| *v = beta * (*v - decay * recalled));
    out.fill(0.);
    for (row, (q, k)) in state.chunks_exact_mut(out.len()).zip(q.iter().zip(k)) {
        for ((x, delta), out) in row.iter_mut().zip(&*delta).zip(&mut *out) {
            *x = decay * *x + k * delta;
            *out += q * *x;
        }
    }
}

pub fn delta_rule(
    call: &DeltaCall,
    inputs: &Inputs<CpuStorage>,
    states: CachesMut<CpuStorage>,
) -> Result<CpuStorage> {
    let (tokens, [heads, key_dim, value_dim]) = (call.tokens(), call.heads.state_shape());
    let members =
        call.batch.members(call.check, [tokens, call.slots], |t| read_indices(inputs, t))?;
    let [q, k, v] = call.qkv.map(|tensor| Rows::new(inputs, tensor));
    let ((q, k, v), [decay, beta]) = ((q?, k?, v?), gates(call, inputs)?);
    let mut states = States::new(states)?;

    let mut output = Output::new(call.qkv[2].dtype(), tokens * heads * value_dim);
    let mut working = vec![0.; heads * key_dim * value_dim];
    for member in members {
        let count = member.tokens.len();
        let mut by_head = vec![0.; heads * count * value_dim];
        let run_head = |(head, (state, results)): (usize, (&mut [f32], &mut [f32]))| {
            for (row, to) in state.chunks_exact_mut(value_dim).enumerate() {
                match member.read {
                    Some(slot) => states.read_row(&[slot, head, row], to),
                    None => to.fill(0.),
                }
            }
            let (mut query, mut key, mut value) =
                (vec![0.; key_dim], vec![0.; key_dim], vec![0.; value_dim]);
            let turns = member.tokens.clone().zip(results.chunks_exact_mut(value_dim));
            vectorized(
                #[inline(always)]
                || {
                    for (token, out) in turns {
                        for (from, to, width) in [(&q, &mut query, key_dim), (&k, &mut key, 1)] {
                            from.copy(&[token, call.heads.key_head(head)], to);
                            let squares = dot(to, to) + L2_EPS as f32;
                            scale(to, (squares * width as f32).sqrt().recip());
                        }
                        v.copy(&[token, head], &mut value);
                        let at = token * heads + head;
                        advance(state, [&query, &key], [decay[at], beta[at]], &mut value, out);
                    }
                },
            );
        };
        let each =
            working.chunks_mut(key_dim * value_dim).zip(by_head.chunks_mut(count * value_dim));
        match heads * count * key_dim * value_dim < 2 * TASK_SIZE {
            true => each.enumerate().for_each(run_head),
            false => threads::for_each(each.enumerate(), || (), |(), head| run_head(head)),
        }

        output.fill(
            member.tokens.start * heads * value_dim,
            [count * heads, value_dim],
            0,
            |row, out, _| {
                out.copy_from_slice(
                    &by_head[(row % heads * count + row / heads) * value_dim..][..value_dim],
                );
            },
        );
        if let Some(slot) = member.write {
            for (row, from) in working.chunks_exact(value_dim).enumerate() {
                states.write_row(&[slot, row / key_dim, row % key_dim], from);
            }
        }
    }
    Ok(output.0)
}
