//! The gated delta rule at Qwen3.5 9B's sizes, alone and with the rest of its layer.

use crate::bench::{Bench, OURS, Work};
use crate::models::dtype_on;
use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fused::recurrent::{GatedDeltaNet, RecurrentBatch, gated_delta_rule};
use candle_fused::{CacheConfig, PagedKvCache, RmsNorm};

const KEY_HEADS: usize = 16;
const HEADS: usize = 32;
const DIM: usize = 128;

/// Each state is read and written, and each token has Q, K, V and a result.
fn bytes(seqs: usize, len: usize) -> usize {
    seqs * (8 * HEADS * DIM * DIM + len * 4 * (KEY_HEADS + HEADS) * DIM)
}

fn rule(bench: &Bench, name: &str, seqs: usize, len: usize) -> Result<()> {
    let (device, tokens) = (&bench.device, seqs * len);
    let inputs = |_| {
        let random = |heads| bench.random((tokens, heads, DIM), dtype_on(device));
        let gate = |from, to| Tensor::rand(from, to, (tokens, HEADS), device);
        let states = bench.random((seqs, HEADS, DIM, DIM), DType::F32)?;
        Ok([
            random(KEY_HEADS)?,
            random(KEY_HEADS)?,
            random(HEADS)?,
            gate(-0.1f32, 0.)?,
            gate(0., 1.)?,
            states,
        ])
    };
    let copies = (0..bench.copies(bytes(seqs, len))).map(inputs).collect::<Result<Vec<_>>>()?;
    let slots = Tensor::arange(0, seqs as u32, device)?;
    let starts = Tensor::arange_step(0, tokens as u32 + 1, len as u32, device)?;
    let batch = RecurrentBatch::new(&slots, &slots);
    let batch = if len > 1 { batch.token_starts(&starts) } else { batch };
    bench.time(name, OURS, Work::Copied(bytes(seqs, len)), |call| {
        let [q, k, v, log_decay, beta, states] = &copies[call % copies.len()];
        gated_delta_rule([q, k, v], log_decay, beta, states, &batch)
    })?;
    Ok(())
}

fn layer(bench: &Bench, name: &str, seqs: usize, len: usize) -> Result<()> {
    let (dtype, channels) = (dtype_on(&bench.device), (2 * KEY_HEADS + HEADS) * DIM);
    let [a_log, dt_bias] = [(); 2].map(|()| bench.random(HEADS, DType::F32));
    let (conv, norm) =
        (bench.random((channels, 4), DType::F32)?, RmsNorm::new(bench.random(DIM, dtype)?, 1e-6));
    let layer = GatedDeltaNet::new(KEY_HEADS, conv, a_log?, dt_bias?, norm)?;
    let copies = bench.copies(bytes(seqs, len));
    let shapes = (0..copies).flat_map(|_| layer.state_shapes()).collect();
    let layout = CacheConfig::gqa(1, 1, 8).states(shapes);
    let layout = layout.num_blocks(seqs * (len + 1)).num_states(2 * seqs);
    let mut cache = PagedKvCache::new(layout, dtype, &bench.device)?;
    let batch: Vec<_> = (0..seqs).map(|_| (cache.add_sequence(), len)).collect();
    // A new sequence would read no state.
    let first = cache.begin_step(&batch)?;
    (0..2 * copies).try_for_each(|index| first.states(index).map(drop))?;
    first.commit();
    let step = cache.begin_step(&batch)?;
    let projected = bench.random((seqs * len, channels + HEADS * (DIM + 2)), dtype)?;
    bench.time(name, OURS, Work::Copied(bytes(seqs, len)), |call| {
        let first = 2 * (call % copies);
        layer.forward(
            &projected,
            [step.states(first)?, step.states(first + 1)?],
            &step.recurrent_batch()?,
        )
    })?;
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    let on_gpu = [(1, 1), (64, 1), (1, 4096), (4, 4096)];
    for &(seqs, len) in if bench.device.is_cpu() { &[(1, 1), (1, 128)][..] } else { &on_gpu } {
        let [alone, whole] = ["rule", "layer"].map(|of| format!("recurrent {of} {seqs}x{len}"));
        if bench.wants(&alone) {
            rule(bench, &alone, seqs, len)?;
        }
        if bench.wants(&whole) {
            layer(bench, &whole, seqs, len)?;
        }
    }
    Ok(())
}
