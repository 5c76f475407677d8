//! Fused CUDA kernels and a paged KV cache for [candle](https://github.com/huggingface/candle).
//!
//! It has all of candle-nn, under the same paths, so `candle-nn = { package = "candle-fused", .. }` in
//! `Cargo.toml` moves a model over. What we don't speed up is candle-nn's own.
//!
//! | Where | What |
//! |---|---|
//! | [`engine`] | Serves many requests at once, from your model or one of ours |
//! | `models`, `text`, `checkpoint` | Model families, tokenizers, conversations and their files, with the feature `models`. The default feature `grammar` adds tools and JSON schemas, and `vision` images |
//! | `embed` | Vectors for texts and scores for pairs, from sentence-transformers' models, with the same feature |
//! | `openai`, `serve` | A reader for OpenAI's requests, and with the feature `serve` an HTTP server for any engine |
//! | [`ops`], [`rotary_emb`], [`RmsNorm`], [`LayerNorm`], [`GroupNorm`], [`Embedding`], [`Activation`] | What replaces candle-nn's, and fused ops |
//! | [`flash_attn`], [`flash_attn_varlen`] and their other forms | What replaces candle-flash-attn's |
//! | [`PagedKvCache`] | A block pool with its tables, for a model's attention layers |
//! | [`paged`] | Paged attention for engines that keep their own tables |
//! | [`recurrent`] | The gated delta rule and its convolution, for hybrid models |
//! | [`Linear`], [`GatedLinear`] | Linear layers fused with their norm, activation, residual or gate |
//! | [`experts`] | A mixture of experts, and its router |
//! | [`gguf`], [`safetensors`], [`Quantization`], [`lowbit`] | [`Weight`]s of 1 to 8 bits, and the files that hold them |
//! | [`DecodeGraphs`], [`sample()`], [`sample_steered`], [`sample_speculative`], [`scheduler`] | CUDA graphs, sampling and continuous batching |
//! | [`parallel`] | One model on several GPUs, with the feature `nccl`, or on several CPUs |
//! | [`batch_invariant`] | The same bits for a token in any batch |
//! | [`mod@reference`] | Every op as plain tensor math |
//!
//! Everything runs on the CPU, and with the `cuda` feature on NVIDIA GPUs.
#![warn(missing_docs, missing_debug_implementations)]
#![deny(unsafe_code)]

// Each folder is a layer. See docs/architecture.md.
mod cache;
#[cfg(feature = "models")]
pub mod checkpoint;
#[cfg(feature = "models")]
pub mod embed;
pub mod engine;
mod graph;
mod kernel;
#[cfg(feature = "models")]
pub mod models;
mod nn;
#[cfg(feature = "models")]
pub mod openai;
pub mod ops;
pub mod parallel;
#[cfg(feature = "serve")]
pub mod serve;
#[cfg(feature = "models")]
pub mod text;

// These have a path of their own, and their files are in their layer's folder.
#[path = "checkpoint/files.rs"]
mod files;
#[path = "checkpoint/gguf/mod.rs"]
pub mod gguf;
#[path = "ops/paged.rs"]
pub mod paged;
#[path = "ops/rotary_emb.rs"]
pub mod rotary_emb;
#[path = "checkpoint/safetensors/mod.rs"]
pub mod safetensors;
#[path = "engine/scheduler/mod.rs"]
pub mod scheduler;

/// candle-nn's module, with our [`Activation`].
pub mod activation {
    pub use crate::Activation;
    pub use candle_nn::activation::*;
}

/// candle-nn's module, with our [`Embedding`].
pub mod embedding {
    pub use crate::nn::embedding::{Embedding, embedding};
}

/// candle-nn's module, with our [`GroupNorm`].
pub mod group_norm {
    pub use crate::{GroupNorm, ops::group_norm::load_group_norm as group_norm};
}

/// candle-nn's module, with our [`LayerNorm`] and [`RmsNorm`].
pub mod layer_norm {
    pub use crate::ops::layer_norm::load_layer_norm as layer_norm;
    pub use crate::{LayerNorm, LayerNormConfig, RmsNorm, layer_norm_no_bias, rms_norm};
}

/// candle-nn's module, with our [`Linear`].
pub mod linear {
    pub use crate::nn::linear::{Linear, linear, linear_b, linear_no_bias};
}

pub use cache::{CacheConfig, CacheError, CacheLayer, CacheUsage, PagedKvCache, SeqId, Step};
// Each name that this crate exports itself hides candle-nn's.
pub use candle_nn::*;
pub use graph::{DecodeGraphs, Graph, free_memory, keep_freed_memory};
pub use kernel::call::attention::{AttentionOptions, KernelTier};
pub use kernel::call::group_norm::GroupNorm;
pub use kernel::call::invariance::batch_invariant;
pub use kernel::call::layer_norm::LayerNorm;
pub use kernel::call::norm::RmsNorm;
pub use kernel::call::packed::PackedSequences;
pub use kernel::call::rope_table::{RopeConfig, RopeTable, Yarn};
pub use kernel::call::sample::{Sample, Sampling};
pub use kernel::call::steering::{Choice, Steering};
pub use kernel::call::workspace::Workspace;
pub use kernel::reference;
pub use nn::embedding::{Embedding, embedding};
pub use nn::latent::LatentAttention;
pub use nn::linear::{GatedLinear, Linear, linear, linear_b, linear_no_bias};
pub use nn::weight::{Quantization, Weight};
pub use nn::{experts, lowbit, recurrent};
pub use ops::any_activation::Activation;
pub use ops::flash::{
    flash_attn, flash_attn_alibi, flash_attn_alibi_windowed, flash_attn_alibi_windowed_softcap,
    flash_attn_varlen, flash_attn_varlen_alibi, flash_attn_varlen_alibi_windowed,
    flash_attn_varlen_alibi_windowed_softcap, flash_attn_varlen_windowed, flash_attn_windowed,
};
pub use ops::group_norm::load_group_norm as group_norm;
pub use ops::layer_norm::{layer_norm_no_bias, load_layer_norm as layer_norm};
pub use ops::norm::load_rms_norm as rms_norm;
pub use ops::sample::{sample, sample_speculative, sample_steered};

#[cfg(all(doctest, feature = "models"))]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/serving.md"), include_str!("../docs/drafting.md"), include_str!("../docs/chat.md"), include_str!("../docs/embedding.md"), include_str!("../docs/recurrent.md"), include_str!("../docs/experts.md"), include_str!("../docs/parallel.md"))]
struct Manual;

#[cfg(all(doctest, feature = "vision"))]
#[doc = include_str!("../docs/images.md")]
struct Images;

#[cfg(all(doctest, feature = "stock-candle"))]
#[doc = include_str!("../docs/porting.md")]
struct Porting;
