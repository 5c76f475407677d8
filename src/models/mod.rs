//! Ready-made model families, from a `transformers` folder or a GGUF file: Llama, Mistral, Ministral 3,
//! Mixtral, Qwen2, Qwen3, Qwen3.5, Phi-3, Granite, Gemma 3, Gemma 4, gpt-oss, DeepSeek-V3, GLM-4.7-Flash and SmolVLM.
//!
//! A folder means what `transformers` takes it to mean, and a GGUF file what llama.cpp does. A
//! setting or a tensor that would change the result is used, or refused by name.

pub(crate) mod backbone;
mod blocks;
pub(crate) mod config;
mod decoder;
mod drafters;
pub(crate) mod encoders;
mod families;
mod layer;
mod pretrained;
mod shard;
mod tensors;
pub(crate) mod top;
#[cfg(feature = "vision")]
mod vision;

pub use config::sampling::SamplingDefaults;
pub use decoder::Decoder;
pub use pretrained::Pretrained;
