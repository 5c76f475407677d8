//! Fused CUDA kernels and a paged KV cache for [candle](https://github.com/huggingface/candle).
//!
//! | Where | What |
//! |---|---|
//! | [`engine`] | Serves many requests at once, from your model or one of ours |
//! | `models`, `text`, `checkpoint` | Model families, tokenizers and their files, with the default feature `models`. The feature `grammar` adds JSON schemas |
//! | `serve` | An HTTP server for any engine, with the feature `serve` |
//! | [`ops`], [`rotary_emb`], [`RmsNorm`], [`LayerNorm`], [`linear()`], [`embedding()`] | candle-nn's paths and signatures, and fused ops |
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
pub mod engine;
mod graph;
mod kernel;
#[cfg(feature = "models")]
pub mod models;
mod nn;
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

pub use cache::{CacheConfig, CacheError, CacheLayer, CacheUsage, PagedKvCache, SeqId, Step};
pub use candle_nn::LayerNormConfig;
pub use graph::{DecodeGraphs, Graph, free_memory, keep_freed_memory};
pub use kernel::call::attention::{AttentionOptions, KernelTier};
pub use kernel::call::invariance::batch_invariant;
pub use kernel::call::layer_norm::LayerNorm;
pub use kernel::call::norm::RmsNorm;
pub use kernel::call::packed::PackedSequences;
pub use kernel::call::rope_table::{RopeConfig, RopeTable, Yarn};
pub use kernel::call::sample::{Sample, Sampling};
pub use kernel::call::steering::{Choice, Steering};
pub use kernel::call::workspace::Workspace;
pub use kernel::reference;
pub use nn::latent::LatentAttention;
pub use nn::linear::{
    Activation, Embedding, GatedLinear, Linear, embedding, linear, linear_no_bias,
};
pub use nn::weight::{Quantization, Weight};
pub use nn::{experts, lowbit, recurrent};
pub use ops::layer_norm::{layer_norm_no_bias, load_layer_norm as layer_norm};
pub use ops::norm::load_rms_norm as rms_norm;
pub use ops::sample::{sample, sample_speculative, sample_steered};

#[cfg(all(doctest, feature = "models"))]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/serving.md"), include_str!("../docs/recurrent.md"), include_str!("../docs/experts.md"), include_str!("../docs/parallel.md"))]
struct Manual;

#[cfg(all(doctest, feature = "stock-candle"))]
#[doc = include_str!("../docs/porting.md")]
struct Porting;
