//! Whole models on random weights, through the example's own model and engine, beside stock candle.

use crate::bench::{Bench, OURS, Work, median};
use crate::engine::{Engine, Throughput};
use crate::example::{args::Args, source::Source};
use crate::model::{Checkpoint, Config, Model};
use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Shape, Tensor};
use candle_fused::{
    PagedKvCache, RopeConfig, Sampling, Weight, lowbit::Format, scheduler::Scheduler,
};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use candle_transformers::models::llama;
use clap::Parser;
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::{path::Path, time::Instant};

const GENERATED: usize = 128;
const RUNS: usize = 3;

#[derive(Clone, Copy)]
enum Phase {
    Prefill,
    Decode,
}
use Phase::{Decode, Prefill};

/// A phase, for a batch of sequences with a context each.
type Job = (Phase, usize, usize);

fn config(
    [layers, hidden, ffn, heads, kv_heads, head_dim, vocab]: [usize; 7],
    tied_head: bool,
    qk_norm: bool,
) -> Config {
    let (windows, rope) = (vec![None; layers], RopeConfig::new(head_dim, 5e5));
    Config {
        vocab,
        hidden,
        ffn,
        heads,
        kv_heads,
        head_dim,
        windows,
        norm_eps: 1e-5,
        rope,
        qk_norm,
        tied_head,
    }
}

struct Random<'a> {
    bench: &'a Bench,
    format: Option<Format>,
    dtype: DType,
}

impl<'a> Random<'a> {
    fn new(bench: &'a Bench, format: Option<Format>) -> Self {
        Self { bench, format, dtype: if bench.device.is_cuda() { DType::BF16 } else { DType::F32 } }
    }
}

impl Checkpoint for Random<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &Device {
        &self.bench.device
    }

    fn matrix(&mut self, _: &str, shape: [usize; 2]) -> Result<Weight> {
        self.bench.weight(self.format, shape, self.dtype)
    }

    fn vector(&mut self, _: &str, len: usize) -> Result<Tensor> {
        Ok(Tensor::ones(len, self.dtype, self.device())?)
    }

    fn bias(&mut self, _: &str, _: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

struct RandomBackend;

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
            [_, columns] => {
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

fn micros_per_token(Throughput { tokens, time }: Throughput) -> f64 {
    time.as_secs_f64() * 1e6 / tokens as f64
}

/// Microseconds a token, scheduling and sampling included, and the most memory that the job took.
/// The first run captures the graphs.
fn ours(
    model: &Model,
    config: &Config,
    from: &Random,
    (phase, batch, context): Job,
) -> Result<(f64, Option<usize>)> {
    let free_before = from.bench.free_memory(true)?;
    let blocks = batch * (context + GENERATED).div_ceil(16);
    let cache = PagedKvCache::new(config.cache().num_blocks(blocks), from.dtype, from.device())?;
    let scheduler = Scheduler::new(batch * context).max_sequences(batch);
    let mut engine = Engine::new(model, cache, scheduler, true, Vec::new());
    let mut rng = StdRng::seed_from_u64(0);
    let mut run = |generated: usize| {
        for tag in 0..batch {
            let prompt = (0..context).map(|_| rng.random_range(0..config.vocab as u32)).collect();
            engine.submit(
                tag,
                prompt,
                1 + if let Decode = phase { generated } else { 0 },
                Sampling::greedy(),
            )?;
        }
        while !engine.scheduler.is_idle() {
            engine.step()?;
        }
        Ok(micros_per_token(std::mem::take(if let Decode = phase {
            &mut engine.decode
        } else {
            &mut engine.prefill
        })))
    };
    run(2)?;
    let runs = if batch > 1 { 1 } else { RUNS };
    let micros = median((0..runs).map(|_| run(GENERATED)).collect::<Result<_>>()?);
    let free = free_before.zip(from.bench.free_memory(false)?);
    Ok((micros, free.map(|(before, after)| before.saturating_sub(after))))
}

fn stock_config(config: &Config, positions: usize) -> llama::Config {
    llama::Config {
        hidden_size: config.hidden,
        intermediate_size: config.ffn,
        vocab_size: config.vocab,
        num_hidden_layers: config.windows.len(),
        num_attention_heads: config.heads,
        num_key_value_heads: config.kv_heads,
        max_position_embeddings: positions,
        tie_word_embeddings: config.tied_head,
        ..llama::Config::config_7b_v2(false)
    }
}

/// Stock candle is slow enough to be measured over fewer tokens.
fn stock(
    model: &llama::Llama,
    config: &llama::Config,
    from: &Random,
    (phase, batch, context): Job,
) -> Result<f64> {
    let run = |steps: usize| {
        let mut cache = llama::Cache::new(true, from.dtype, config, from.device())?;
        let mut advance = |tokens: Vec<u32>, position| {
            let tokens = Tensor::from_vec(tokens, (batch, ()), from.device())?;
            model.forward(&tokens, position, &mut cache)?.argmax(D::Minus1)?.to_vec1::<u32>()
        };
        let start = Instant::now();
        let mut tokens = advance((0..(batch * context) as u32).collect(), 0)?;
        if let Prefill = phase {
            return anyhow::Ok(Throughput { tokens: batch * context, time: start.elapsed() });
        }
        tokens = advance(tokens, context)?;
        let start = Instant::now();
        for step in 1..=steps {
            tokens = advance(tokens, context + step)?;
        }
        Ok(Throughput { tokens: batch * steps, time: start.elapsed() })
    };
    if let Prefill = phase {
        run(0)?;
    }
    Ok(micros_per_token(run(if batch > 1 { 12 } else { 48 })?))
}

fn job_name(model: &str, &(phase, batch, context): &Job) -> String {
    format!("{model} {} {batch}x{context}", if let Decode = phase { "decode" } else { "prefill" })
}

fn parse_job(text: &str) -> Option<Job> {
    let (phase, sizes) = text.split_once(' ')?;
    let (batch, context) = sizes.split_once('x')?;
    let phase = [("decode", Decode), ("prefill", Prefill)].into_iter().find(|p| p.0 == phase)?.1;
    Some((phase, batch.parse().ok()?, context.parse().ok()?))
}

fn report(
    bench: &Bench,
    model: &str,
    job: &Job,
    who: &str,
    (micros, memory): (f64, Option<usize>),
) {
    let tokens = if let (Decode, batch, _) = *job { batch } else { job.1 * job.2 };
    let name = format!("model {}", job_name(model, job));
    bench.report(&name, who, Work::Step { tokens, memory }, micros * tokens as f64);
}

/// The model is named after its file.
pub fn run_file(bench: &Bench, path: &Path, jobs: &[String]) -> Result<()> {
    let parse = |text: &String| parse_job(text).with_context(|| format!("{text:?} is not a job"));
    let (jobs, like) =
        (jobs.iter().map(parse).collect::<Result<Vec<_>>>()?, Random::new(bench, None));
    let args = Args::try_parse_from(["".as_ref(), "--model".as_ref(), path.as_os_str()])?;
    let (Source { config, .. }, mut checkpoint) = Source::open(&args, like.dtype, &bench.device)?;
    let positions = jobs.iter().map(|job| job.2).max().unwrap_or(0) + GENERATED;
    let model = Model::load(&config, positions, &mut *checkpoint)?;
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    for job in &jobs {
        report(bench, &name, job, OURS, ours(&model, &config, &like, *job)?);
    }
    Ok(())
}

fn time_model(
    bench: &Bench,
    model_name: &str,
    config: &Config,
    format: Option<Format>,
    jobs: &[Job],
) -> Result<()> {
    let mut from = Random::new(bench, format);
    let name = |job: &Job| job_name(model_name, job);
    let wanted = |kind: &'static str| {
        jobs.iter().filter(move |job| bench.wants(&format!("{kind} {}", name(job))))
    };
    let report = |job: &Job, who, result| report(bench, model_name, job, who, result);
    let positions = jobs.iter().map(|job| job.2).max().unwrap_or(0) + GENERATED;
    if wanted("model").count() > 0 {
        let model = Model::load(config, positions, &mut from)?;
        for job in wanted("model") {
            report(job, OURS, ours(&model, config, &from, *job)?);
        }
    }
    // Stock candle's llama loads no low-bit weight, and holds every score of a prefill at once.
    let stock_jobs =
        || wanted("stock").filter(|job| !config.qk_norm && job.1 * job.2 * job.2 <= 1 << 25);
    if stock_jobs().count() > 0 {
        let config = stock_config(config, positions);
        let model = llama::Llama::load(
            VarBuilder::from_backend(Box::new(RandomBackend), from.dtype, bench.device.clone()),
            &config,
        )?;
        for job in stock_jobs() {
            report(job, "stock candle", (stock(&model, &config, &from, *job)?, None));
        }
    }
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    let smollm2 = config([30, 576, 1536, 9, 3, 64, 49_152], true, false);
    let llama_1b = config([16, 2048, 8192, 32, 8, 64, 128_256], true, false);
    let llama_8b = config([32, 4096, 14336, 32, 8, 128, 128_256], false, false);
    let bonsai_2b = config([28, 2048, 6144, 16, 8, 128, 151_669], true, true);
    let bonsai_8b = config([36, 4096, 12288, 32, 8, 128, 151_669], false, true);
    let (one, many, prefill) = ((Decode, 1, 128), (Decode, 32, 1024), (Prefill, 1, 4096));
    let (binary, ternary) = (Some(Format::Q1_0), Some(Format::Q2_0));

    if bench.device.is_cpu() {
        time_model(bench, "SmolLM2-135M", &smollm2, None, &[one, (Prefill, 1, 128)])?;
        let narrow = config([30, 640, 1536, 10, 2, 64, 49_152], true, true);
        for (name, format) in [("150M f32", None), ("150M Q1_0", binary), ("150M Q2_0", ternary)] {
            time_model(bench, name, &narrow, format, &[one])?;
        }
        return Ok(());
    }
    time_model(bench, "SmolLM2-135M", &smollm2, None, &[one])?;
    time_model(bench, "Llama-3.2-1B", &llama_1b, None, &[one, many])?;
    time_model(bench, "Llama-3.1-8B", &llama_8b, None, &[one, (Decode, 1, 4096), many, prefill])?;
    time_model(bench, "Bonsai-1.7B Q1_0", &bonsai_2b, binary, &[one])?;
    time_model(bench, "Bonsai-8B Q1_0", &bonsai_8b, binary, &[one, many, prefill])?;
    time_model(bench, "Bonsai-8B Q2_0", &bonsai_8b, ternary, &[one])?;
    // The usual job, then ten times its context and ten times its batch, each in ten times the pool.
    time_model(
        bench,
        "scaled 1B",
        &llama_1b,
        None,
        &[many, (Decode, 32, 10240), (Decode, 320, 1024)],
    )
}
