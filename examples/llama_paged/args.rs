//! The command line.

use candle_core::DType;
use candle_fused::{Quantization, Sampling, lowbit::Format};
use clap::{Parser, ValueEnum};
use std::path::PathBuf;

fn positive(text: &str) -> anyhow::Result<usize> {
    let number = text.parse()?;
    anyhow::ensure!(number > 0, "it must be at least 1");
    Ok(number)
}

/// Runs Llama, Mistral, Qwen2 and Qwen3 models through candle-fused's paged KV cache.
#[derive(Parser)]
#[command(name = "llama_paged")]
pub struct Args {
    /// A Hub id, a folder, a .gguf file, or owner/repo:file.gguf on the Hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// Use this tokenizer, not the model's: a tokenizer.json, its folder or a Hub id
    #[arg(long)]
    pub tokenizer: Option<String>,
    /// The layout of GGUF type 42, for a file whose content doesn't tell
    #[arg(long, value_name = "FORMAT")]
    pub type_42: Option<Type42>,
    /// Round a dense model's weights as they load
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    pub quantize: Option<Quantize>,

    /// One user turn. Repeat it for a batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// A batch: .jsonl lines with "prompt" or "prompt_tokens", or else one prompt a line
    #[arg(long, value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    /// Skip the chat template
    #[arg(long)]
    pub raw: bool,
    /// Hold a conversation in the terminal
    #[arg(long, conflicts_with_all = ["prompt", "prompts", "raw", "json"])]
    pub chat: bool,
    /// Print only one JSON object for each prompt, in order
    #[arg(long)]
    pub json: bool,

    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = positive)]
    pub max_tokens: usize,
    /// 0 is greedy [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Draw among the K likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Draw among the likeliest tokens that add up to P
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// The first prompt's seed. Each later prompt takes the next number
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// [default: f32 on the CPU; bf16 on a GPU that has it, else f16]
    #[arg(long)]
    pub dtype: Option<Precision>,
    /// Use the CPU even if there is a GPU
    #[arg(long, conflicts_with = "gpu")]
    pub cpu: bool,
    /// Which GPU to use [default: 0]
    #[arg(long, value_name = "N")]
    pub gpu: Option<usize>,
    /// Tokens in a block of the cache
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = positive)]
    pub block_size: usize,
    /// Blocks in the cache [default: what the prompts need, if memory allows]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub num_blocks: Option<usize>,
    /// The most tokens in one step; longer prompts go in chunks [default: 512 on the CPU, else 4096]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub max_batch_tokens: Option<usize>,
    /// Launch every kernel from the host, without CUDA graphs
    #[arg(long)]
    pub no_graphs: bool,
}

impl Args {
    /// For the `index`th prompt or turn.
    pub fn sampling(&self, index: usize) -> Sampling {
        let implied = if self.top_k.is_some() || self.top_p.is_some() { 1. } else { 0. };
        Sampling::random(self.temperature.unwrap_or(implied), self.seed.wrapping_add(index as u64))
            .top_k(self.top_k.unwrap_or(usize::MAX))
            .top_p(self.top_p.unwrap_or(1.))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Type42 {
    #[value(name = "Q2_0")]
    Group64,
    #[value(name = "Q2_0_G128")]
    ScaleFirst,
    #[value(name = "TQ2_0_G128")]
    ScaleLast,
}

impl From<Type42> for Format {
    fn from(layout: Type42) -> Self {
        match layout {
            Type42::Group64 => Self::Q2_0,
            Type42::ScaleFirst => Self::Q2_0_G128,
            Type42::ScaleLast => Self::TQ2_0_G128,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Quantize {
    #[value(name = "q8_0")]
    Q8,
    #[value(name = "q4_k")]
    Q4,
    Fp8,
}

impl From<Quantize> for Quantization {
    fn from(choice: Quantize) -> Self {
        match choice {
            Quantize::Q8 => Self::Q8_0,
            Quantize::Q4 => Self::Q4K,
            Quantize::Fp8 => Self::Fp8,
        }
    }
}
