//! Every stored model, and what `transformers` generates from it.

use super::Result;
use candle_fused::models::Pretrained;

const FOLDERS: [&str; 10] = [
    "tiny-gemma3",
    "tiny-gemma4",
    "tiny-granite-dynamic",
    "tiny-llama3",
    "tiny-ministral3",
    "tiny-mistral-window",
    "tiny-phi3-longrope",
    "tiny-qwen2",
    "tiny-qwen3-yarn",
    "tiny-qwen3.5",
];
const EXPERTS: [&str; 4] = ["gpt-oss", "deepseek-v3.gguf", "gemma4-moe.gguf", "glm4-moe-lite"];
const LOW_BIT: [&str; 6] =
    ["llama-q4_0", "llama-tq2_0", "qwen3-pq2_0", "qwen3-q1_0", "qwen3-q2_0-g128", "qwen3-q2_0-g64"];
const QUANTIZED: [&str; 8] = [
    "k-quants.gguf",
    "simple-quants.gguf",
    "i-quants.gguf",
    "awq",
    "gptq",
    "w4a16",
    "fp8-block",
    "fp8-channel",
];

/// The tolerances for a log-probability in f32, and in half precision.
pub const EXACT: f64 = 0.005;
pub const ROUNDED: f64 = 0.25;
/// Where activations, keys or values are rounded to FP8, which has four bits fewer than bf16.
pub const LOSSY: f64 = 1.;
/// A mean, as in half precision a router may choose another expert.
pub const ROUTED: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct Stored {
    pub model: String,
    pub golden: String,
    /// One that is stored apart from the model.
    pub drafter: Option<String>,
}

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Golden {
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f64>,
    pub margins: Vec<f64>,
    /// A built-in drafter's after each token, with their log-probabilities.
    #[serde(default)]
    pub proposals: Vec<Vec<(u32, f64)>>,
}

impl Stored {
    /// By its path within `tests/data`.
    pub fn named(name: &str) -> Self {
        let model = format!("tests/data/{name}");
        let golden = match name.contains('/') {
            true => format!("{}.jsonl", model.trim_end_matches(".gguf")),
            false => format!("{model}/expected.jsonl"),
        };
        Self { model, golden, drafter: None }
    }

    pub fn open(&self) -> candle_core::Result<Pretrained> {
        self.drafter.iter().try_fold(Pretrained::open(&self.model)?, Pretrained::with_drafter)
    }

    pub fn lines(&self) -> Result<Vec<Golden>> {
        let text = std::fs::read_to_string(&self.golden)?;
        Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    pub fn has_router(&self) -> bool {
        self.model.contains("/experts/")
    }

    /// With dynamic RoPE, a token's rotation depends on whether it is part of the prompt.
    pub fn depends_on_prompt_length(&self) -> bool {
        self.model.contains("dynamic")
    }
}

pub fn dense_families() -> Vec<Stored> {
    FOLDERS.map(Stored::named).into()
}

/// Qwen3.5 with its head, and Gemma 4 with each kind of assistant.
pub fn with_drafters() -> Vec<Stored> {
    let folders = ["qwen3.5", "assistant", "assistant-clusters"]
        .map(|name| format!("tests/data/drafters/{name}"));
    let stored = |folder: String| {
        let golden = format!("{folder}/expected.jsonl");
        match folder.contains("assistant") {
            true => Stored { golden, drafter: Some(folder), ..Stored::named("tiny-gemma4") },
            false => Stored { golden, model: folder, drafter: None },
        }
    };
    folders.map(stored).into()
}

pub fn mixtures() -> Vec<Stored> {
    EXPERTS.map(|name| Stored::named(&format!("experts/{name}"))).into()
}

pub fn low_bit() -> Vec<Stored> {
    LOW_BIT.map(|name| Stored::named(&format!("gguf/{name}.gguf"))).into()
}

pub fn quantized() -> Vec<Stored> {
    QUANTIZED.map(|name| Stored::named(&format!("quantized/{name}"))).into()
}

#[cfg_attr(not(feature = "grammar"), expect(dead_code))]
pub fn all() -> Vec<Stored> {
    [dense_families(), mixtures(), low_bit(), quantized()].concat()
}
