//! The flags that choose a model and say how it runs.

use candle_core::DType;
use candle_fused::{Quantization, lowbit::Format};
use clap::ValueEnum;

pub fn positive(text: &str) -> anyhow::Result<usize> {
    let number = text.parse()?;
    anyhow::ensure!(number > 0, "it must be at least 1");
    Ok(number)
}

#[derive(clap::Args)]
#[command(next_help_heading = "The model")]
pub struct ModelFlags {
    /// A folder, a .gguf file, or on the Hub: owner/repo, owner/repo:Q4_K_M, owner/repo:file.gguf or a URL
    #[arg(
        short = 'm',
        long = "model",
        value_name = "MODEL",
        default_value = "HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    pub name: String,
    /// The model's branch, tag or commit on the Hub [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// Use this tokenizer, not the model's: a tokenizer.json, its folder, a .gguf file or a Hub id
    #[arg(long)]
    pub tokenizer: Option<String>,
    /// Use the chat template in this Jinja file, not the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<std::path::PathBuf>,
    /// The vision tower, for images [default: the model's own, or an mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<String>,
    /// The layout of GGUF type 42, for a file whose content doesn't tell
    #[arg(long, value_name = "FORMAT")]
    pub type_42: Option<Type42>,
    /// Round a dense model's weights as they load
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    pub quantize: Option<Quantize>,
    /// Guess ahead: by "lookup" in the request's own text, with a smaller model, with Gemma 4's assistant or an mtp-*.gguf, or "none" [default: the model's own head, if it has one]
    #[arg(long, value_name = "lookup|none|MODEL")]
    pub draft: Option<String>,
    /// Give each request the same bits in any batch
    #[arg(long)]
    pub batch_invariant: bool,

    /// Of the activations [default: on the CPU, f32 that products round as llama.cpp's do; bf16 on a GPU that has it, else f16, or f32 for Gemma]
    #[arg(long)]
    pub dtype: Option<Precision>,
    /// Of the KV cache. fp8 holds twice the tokens of 16 bits [default: that of --dtype]
    #[arg(long, value_name = "DTYPE")]
    pub kv_dtype: Option<CachePrecision>,
    /// Use the CPU even if there is a GPU
    #[arg(long, conflicts_with = "gpu")]
    pub cpu: bool,
    /// Threads for work on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Which GPU to use [default: 0]
    #[arg(long, value_name = "N")]
    pub gpu: Option<usize>,
    /// Tokens in a block of the cache
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = positive)]
    pub block_size: usize,
    /// Blocks in the cache [default: what the prompts need, if memory allows]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub num_blocks: Option<usize>,
    /// The most tokens in one step; longer prompts go in chunks [default: 512 on the CPU, else 4096; four times that to embed]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub max_batch_tokens: Option<usize>,
    /// Launch every kernel from the host, without CUDA graphs
    #[arg(long)]
    pub no_graphs: bool,

    #[command(flatten)]
    pub split: SplitFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Several GPUs")]
pub struct SplitFlags {
    /// Split the model among these GPUs of this machine, each with a process and a rank
    #[arg(long, value_name = "N,N", value_delimiter = ',', conflicts_with_all = ["gpu", "cpu"])]
    pub gpus: Vec<usize>,
    /// Among how many in all. Without --leader, all run here [default: one for each of --gpus]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub ranks: Option<u8>,
    /// This machine's first rank. Rank 0 takes the prompts
    #[arg(long, value_name = "N", requires = "leader")]
    pub rank: Option<u8>,
    /// Where rank 0 listens for the ranks of other machines. The network must be trusted
    #[arg(long, value_name = "HOST:PORT", requires_all = ["rank", "ranks"])]
    pub leader: Option<String>,
    /// How many ranks this process comes after the one that started it
    #[arg(long, hide = true, default_value_t = 0)]
    pub started_as: usize,
    /// The leader's address, as that process knows it
    #[arg(long, hide = true)]
    pub started_for: Option<String>,
}

impl SplitFlags {
    pub fn own_rank(&self) -> usize {
        usize::from(self.rank.unwrap_or(0)).saturating_add(self.started_as)
    }

    pub fn all_ranks(&self) -> usize {
        self.ranks.map_or(self.gpus.len().max(1), usize::from)
    }

    /// How many run on this machine.
    pub fn local_ranks(&self) -> usize {
        if self.leader.is_some() { self.gpus.len().max(1) } else { self.all_ranks() }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CachePrecision {
    F32,
    F16,
    Bf16,
    Fp8,
}

impl From<CachePrecision> for DType {
    fn from(precision: CachePrecision) -> Self {
        match precision {
            CachePrecision::F32 => Self::F32,
            CachePrecision::F16 => Self::F16,
            CachePrecision::Bf16 => Self::BF16,
            CachePrecision::Fp8 => Self::F8E4M3,
        }
    }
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
