//! candle-transformers' own Llama on random weights, as a peer of whole models.

use crate::bench::Bench;
use crate::models::{
    Architecture, Job, Phase::Prefill, dtype_on, job_name, micros_each, positions, report,
};
use anyhow::Result;
use candle_core::{D, DType, Device, Shape, Tensor};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use candle_transformers::models::llama;
use std::time::Instant;

pub struct RandomBackend;

impl SimpleBackend for RandomBackend {
    fn get(
        &self,
        shape: Shape,
        _: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        match *shape.dims() {
            [rows, _, ..] => {
                let columns = shape.elem_count() / rows;
                Tensor::randn(0f32, (columns as f32).powf(-0.5), shape, device)?.to_dtype(dtype)
            }
            _ => Tensor::ones(shape, dtype, device),
        }
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} was asked for without a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

fn config(shape: &Architecture, positions: usize) -> llama::Config {
    llama::Config {
        hidden_size: shape.hidden,
        intermediate_size: shape.ffn,
        vocab_size: shape.vocab,
        num_hidden_layers: shape.layers,
        num_attention_heads: shape.heads,
        num_key_value_heads: shape.kv_heads,
        max_position_embeddings: positions,
        tie_word_embeddings: shape.tied_head,
        ..llama::Config::config_7b_v2(false)
    }
}

/// Stock candle is slow enough to be measured over fewer tokens.
fn time(
    model: &llama::Llama,
    config: &llama::Config,
    device: &Device,
    (phase, batch, context): Job,
) -> Result<f64> {
    let run = |steps: usize| {
        let mut cache = llama::Cache::new(true, dtype_on(device), config, device)?;
        let mut advance = |tokens: Vec<u32>, position| {
            let tokens = Tensor::from_vec(tokens, (batch, ()), device)?;
            model.forward(&tokens, position, &mut cache)?.argmax(D::Minus1)?.to_vec1::<u32>()
        };
        let start = Instant::now();
        let mut tokens = advance((0..(batch * context) as u32).collect(), 0)?;
        if let Prefill = phase {
            return anyhow::Ok(micros_each(start.elapsed(), batch * context));
        }
        tokens = advance(tokens, context)?;
        let start = Instant::now();
        for step in 1..=steps {
            tokens = advance(tokens, context + step)?;
        }
        Ok(micros_each(start.elapsed(), batch * steps))
    };
    if let Prefill = phase {
        run(0)?;
    }
    run(if batch > 1 { 12 } else { 48 })
}

pub fn run(bench: &Bench, name: &str, shape: &Architecture, jobs: &[Job]) -> Result<()> {
    // It has no QK-norm, and holds every score of a prefill at once.
    let runs = |job: &&Job| {
        bench.wants(&format!("stock {}", job_name(name, job)))
            && !shape.qk_norm
            && job.1 * job.2 * job.2 <= 1 << 25
    };
    if !jobs.iter().any(|job| runs(&job)) {
        return Ok(());
    }
    let (config, device) = (config(shape, positions(jobs)), &bench.device);
    let weights =
        VarBuilder::from_backend(Box::new(RandomBackend), dtype_on(device), device.clone());
    let model = llama::Llama::load(weights, &config)?;
    for job in jobs.iter().filter(runs) {
        report(bench, name, job, "stock candle", (time(&model, &config, device, *job)?, None));
    }
    Ok(())
}
