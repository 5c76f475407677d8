//! Ready-made model families, from a `transformers` folder or a GGUF file: Llama, Mistral, Ministral 3,
//! Mixtral, Qwen2, Qwen3, Qwen3.5, Phi-3, Granite, Gemma 3, Gemma 4, gpt-oss, DeepSeek-V3 and GLM-4.7-Flash.
//!
//! A folder means what `transformers` takes it to mean, and a GGUF file what llama.cpp does. A
//! setting or a tensor that would change the result is used, or refused by name.

mod blocks;
mod config;
mod decoder;
mod families;
mod pretrained;
mod share;
mod tensors;

pub use config::sampling::SamplingDefaults;
pub use pretrained::Pretrained;

use crate::engine::{Model, ModelInfo};
use crate::{CacheConfig, Step};
use candle_core::{Result, Tensor};
use config::Config;
use std::fmt::Debug;
use tensors::Tensors;

/// A model's settings, from either kind of file.
trait Blueprint: Debug + Send {
    fn common(&self) -> &Config;

    fn check(&self) -> Result<()>;

    fn attention(&self) -> Vec<blocks::attention::AttentionConfig>;

    fn overflows_f16(&self) -> bool {
        false
    }

    /// For sequences of up to `context` tokens.
    fn load(&self, context: usize, from: &mut Tensors) -> Result<Box<dyn Network>>;
}

trait Network: Debug + Send + Sync {
    fn cache(&self) -> CacheConfig;

    fn forward(&self, step: &Step) -> Result<Tensor>;
}

/// A [loaded](Pretrained::load) model, for an [`Engine`](crate::engine::Engine).
#[derive(Debug)]
pub struct Decoder {
    network: Box<dyn Network>,
    info: ModelInfo,
}

impl Model for Decoder {
    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        self.network.forward(step)
    }
}
