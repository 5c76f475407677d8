//! Whole models, on random weights or from a file, through the library's engine.

use crate::bench::{Bench, OURS, Work, median, random_weight};
use anyhow::{Context, Result};
use candle_core::{DType, Device, Error, Tensor};
use candle_fused::engine::{
    Draft, Drafter, Engine, EngineConfig, Model, ModelInfo, Request, Stats,
};
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::{Sampling, Steering, Step, Weight, checkpoint::Checkpoint, lowbit::Format};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::time::{Duration, Instant};
use std::{path::Path, sync::Arc};

const GENERATED: usize = 128;
const WHOLE_ANSWER: usize = 256;
const SHORT_ANSWER: usize = 32;
const ROUND: usize = 3;
/// A drafter has made its first proposals by then.
const WARM_UP: usize = 8;
const RUNS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Prefill,
    Decode,
    /// The same for a short answer.
    ShortDecode,
    /// Three proposals by the model's own drafter and the step that checks them, counted as one token. The drafter must
    /// always propose token 0.
    Round,
    /// Decoding at a temperature.
    Sampled,
    /// The same with top-k 40 and top-p 0.9.
    Truncated,
    /// The same with every kind of steering.
    Steered,
    /// Steps of a token and seven proposals, each counted as one token.
    Verified,
    /// Generated tokens over the whole time of 256-token answers, with the engine's default settings.
    Whole,
    /// Prefill into an FP8 cache.
    Fp8Prefill,
    /// These two are under batch invariance.
    InvariantPrefill,
    InvariantDecode,
}
use Phase::*;

impl Phase {
    fn is_prefill(self) -> bool {
        matches!(self, Prefill | Fp8Prefill | InvariantPrefill)
    }
}

const PHASES: [(&str, Phase); 12] = [
    ("short decode", ShortDecode),
    ("round", Round),
    ("prefill", Prefill),
    ("decode", Decode),
    ("sampled", Sampled),
    ("top-k top-p", Truncated),
    ("steered", Steered),
    ("whole", Whole),
    ("FP8-cache prefill", Fp8Prefill),
    ("verified", Verified),
    ("invariant prefill", InvariantPrefill),
    ("invariant decode", InvariantDecode),
];

/// A phase, for a batch of sequences with a context each.
pub type Job = (Phase, usize, usize);

pub struct Architecture {
    pub layers: usize,
    pub hidden: usize,
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    head_dim: usize,
    pub vocab: usize,
    pub tied_head: bool,
    pub qk_norm: bool,
}

fn config(
    [layers, hidden, ffn, heads, kv_heads, head_dim, vocab]: [usize; 7],
    tied_head: bool,
    qk_norm: bool,
) -> Architecture {
    Architecture { layers, hidden, ffn, heads, kv_heads, head_dim, vocab, tied_head, qk_norm }
}

impl Architecture {
    fn json(&self) -> serde_json::Value {
        serde_json::json!({
            "model_type": if self.qk_norm { "qwen3" } else { "llama" }, "num_hidden_layers": self.layers,
            "hidden_size": self.hidden, "intermediate_size": self.ffn, "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads, "head_dim": self.head_dim, "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied_head, "rope_theta": 5e5, "max_position_embeddings": 1 << 17,
        })
    }
}

struct Random(Option<Format>);

impl Checkpoint for Random {
    fn tensor_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn matrix(
        &mut self,
        _: &str,
        shape: [usize; 2],
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Weight> {
        random_weight(self.0, shape, dtype, device).map_err(Error::msg)
    }

    fn dense(
        &mut self,
        _: &str,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        Tensor::ones(shape, dtype, device)
    }
}

/// A model with no end token, so that every answer has its full length.
#[derive(Clone)]
struct Endless(Arc<Decoder>);

impl Model for Endless {
    fn info(&self) -> ModelInfo {
        self.0.info().end_tokens(Vec::new())
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        self.0.forward(step)
    }
}

/// Always right, for an answer that a bias holds to token 0.
struct Zeros;

impl Drafter for Zeros {
    fn propose(&mut self, requests: &[Draft]) -> candle_core::Result<Vec<Vec<u32>>> {
        Ok(requests.iter().map(|request| vec![0; request.most]).collect())
    }
}

pub fn dtype_on(device: &Device) -> DType {
    if device.is_cuda() { DType::BF16 } else { DType::F32 }
}

pub fn micros_each(time: Duration, tokens: usize) -> f64 {
    time.as_secs_f64() * 1e6 / tokens as f64
}

pub fn positions(jobs: &[Job]) -> usize {
    jobs.iter().map(|job| job.2).max().unwrap_or(0) + WHOLE_ANSWER
}

fn every_steering(vocab: u32) -> Steering {
    Steering::new()
        .repetition_penalty(1.1)
        .frequency_penalty(0.2)
        .presence_penalty(0.2)
        .min_p(0.05)
        .logit_bias((0..vocab).step_by(1000).map(|token| (token, -1.)))
        .allowed_tokens((0..vocab).step_by(2).collect())
        .top_logprobs(20)
}

/// Microseconds a token, scheduling and sampling included, and the most memory that the job took.
/// The first run captures the graphs.
fn time_job(
    bench: &Bench,
    model: &Endless,
    vocab: u32,
    (phase, batch, context): Job,
) -> Result<(f64, Option<usize>)> {
    let free_before = bench.free_memory(true)?;
    let config = EngineConfig::new()
        .room_for(vec![context + GENERATED; batch])
        .max_batch_tokens(batch * context)
        .max_sequences(batch)
        .batch_invariant(matches!(phase, InvariantPrefill | InvariantDecode));
    let engine = match phase {
        Whole => Engine::new(
            model.clone(),
            EngineConfig::new().room_for(vec![context + WHOLE_ANSWER; batch]),
        )?,
        Fp8Prefill => Engine::new(model.clone(), config.cache_dtype(DType::F8E4M3))?,
        Verified => Engine::with_drafter(model.clone(), Zeros, config.always_draft(true))?,
        Round => Engine::new(model.clone(), config.always_draft(true).max_proposals(ROUND))?,
        _ => Engine::new(model.clone(), config)?,
    };
    let mut rng = StdRng::seed_from_u64(0);
    let of_phase = |stats: Stats| if phase.is_prefill() { stats.prefill } else { stats.decode };
    let mut run = |generated: usize| {
        let request = |_| {
            // A drafter scores its whole vocabulary after rare tokens.
            let tokens = if phase == Round { 0..context as u32 } else { 0..vocab };
            let prompt = (0..context).map(|_| rng.random_range(tokens.clone())).collect();
            let (request, warm) = (Request::new(prompt), Sampling::random(0.8, rng.random()));
            match phase {
                Prefill | Fp8Prefill | InvariantPrefill => request.max_tokens(1),
                Whole => request.max_tokens(if generated == GENERATED {
                    WHOLE_ANSWER
                } else {
                    generated
                }),
                Decode | InvariantDecode => request.max_tokens(1 + generated),
                ShortDecode => request.max_tokens(1 + generated.min(SHORT_ANSWER)),
                Verified | Round => request
                    .max_tokens(1 + generated)
                    .steering(Steering::new().logit_bias([(0, 100.)])),
                Sampled => request.max_tokens(1 + generated).sampling(warm),
                Truncated => {
                    let sampling = Sampling::random(0.7, rng.random()).top_k(40).top_p(0.9);
                    request.max_tokens(1 + generated).sampling(sampling)
                }
                Steered => {
                    request.max_tokens(1 + generated).sampling(warm).steering(every_steering(vocab))
                }
            }
        };
        let (before, accepted) = (of_phase(engine.stats()), engine.stats().accepted_tokens);
        let (requests, start) = (Vec::from_iter((0..batch).map(request)), Instant::now());
        for generation in engine.submit_all(requests) {
            generation?.try_for_each(|event| event.map(drop))?;
        }
        let (after, accepted) =
            (of_phase(engine.stats()), engine.stats().accepted_tokens - accepted);
        anyhow::Ok(match phase {
            Whole => (start.elapsed(), batch * WHOLE_ANSWER),
            _ => (after.time - before.time, after.tokens - before.tokens - accepted),
        })
    };
    run(if matches!(phase, Verified | Round) { GENERATED } else { WARM_UP })?;
    let mut sample = |_| {
        let (mut time, mut steps) = run(GENERATED)?;
        // An answer's first and last rounds are shorter, so those of another answer are taken off.
        if phase == Round {
            let (its_time, its_steps) = run(SHORT_ANSWER)?;
            (time, steps) = (time - its_time, steps - its_steps);
            anyhow::ensure!(
                (1 + ROUND) * steps == GENERATED - SHORT_ANSWER,
                "the drafter was not always right: {steps} rounds"
            );
        }
        Ok(micros_each(time, steps))
    };
    let runs = if batch > 1 { 1 } else { RUNS };
    let micros = median((0..runs).map(&mut sample).collect::<Result<_>>()?);
    let free = free_before.zip(bench.free_memory(false)?);
    Ok((micros, free.map(|(before, after)| before.saturating_sub(after))))
}

fn time_jobs(bench: &Bench, name: &str, pretrained: Pretrained, jobs: &[Job]) -> Result<()> {
    let (vocab, device) = (pretrained.vocab_size() as u32, &bench.device);
    let model =
        Endless(pretrained.max_context(positions(jobs)).load(dtype_on(device), device)?.into());
    for job in jobs {
        report(bench, name, job, OURS, time_job(bench, &model, vocab, *job)?);
    }
    Ok(())
}

pub fn job_name(model: &str, &(phase, batch, context): &Job) -> String {
    let name = PHASES.iter().find(|named| named.1 == phase).map_or("", |named| named.0);
    format!("{model} {name} {batch}x{context}")
}

fn parse_job(text: &str) -> Option<Job> {
    let (phase, sizes) = text.rsplit_once(' ')?;
    let (batch, context) = sizes.split_once('x')?;
    let phase = PHASES.into_iter().find(|p| p.0 == phase)?.1;
    Some((phase, batch.parse().ok()?, context.parse().ok()?))
}

pub fn report(
    bench: &Bench,
    model: &str,
    job: &Job,
    who: &str,
    (micros, memory): (f64, Option<usize>),
) {
    let tokens = if job.0.is_prefill() { job.1 * job.2 } else { job.1 };
    let name = format!("model {}", job_name(model, job));
    bench.report(&name, who, Work::Step { tokens, memory }, micros * tokens as f64);
}

/// The model is named after its file.
pub fn run_file(bench: &Bench, path: &Path, jobs: &[String]) -> Result<()> {
    let parse = |text: &String| parse_job(text).with_context(|| format!("{text:?} is not a job"));
    let jobs = jobs.iter().map(parse).collect::<Result<Vec<_>>>()?;
    time_jobs(
        bench,
        &path.file_stem().unwrap_or_default().to_string_lossy(),
        // The programs round activations too, and so does llama.cpp.
        Pretrained::open(path)?.round_activations(true),
        &jobs,
    )
}

fn time_model(
    bench: &Bench,
    name: &str,
    shape: &Architecture,
    format: Option<Format>,
    jobs: &[Job],
) -> Result<()> {
    let wanted = |job: &&Job| bench.wants(&format!("model {}", job_name(name, job)));
    let ours: Vec<Job> = jobs.iter().filter(wanted).copied().collect();
    if !ours.is_empty() {
        time_jobs(
            bench,
            name,
            Pretrained::from_checkpoint(&shape.json().to_string(), Random(format))?
                .round_activations(bench.device.is_cuda()),
            &ours,
        )?;
    }
    #[cfg(feature = "stock-candle")]
    crate::stock::run(bench, name, shape, jobs)?;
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
    time_model(
        bench,
        "Bonsai-8B Q1_0",
        &bonsai_8b,
        binary,
        &[one, (Decode, 1, 4096), many, prefill],
    )?;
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
