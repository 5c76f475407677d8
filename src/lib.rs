//! Fused CUDA kernels and a paged KV cache for [candle](https://github.com/huggingface/candle).
//!
//! | Where | What |
//! |---|---|
//! | [`ops`], [`rotary_emb`], [`RmsNorm`] | candle-nn's paths and signatures, and fused ops |
//! | [`PagedKvCache`] | A block pool with its tables, for a model's attention layers |
//! | [`paged`] | Paged attention for engines that keep their own tables |
//! | [`Linear`], [`GatedLinear`] | Linear layers fused with their norm, residual or SwiGLU |
//! | [`lowbit`], [`gguf`] | 1-bit and ternary [`Weight`]s, and the files that hold them |
//! | [`DecodeGraphs`], [`sample()`], [`scheduler`] | CUDA graphs, sampling and continuous batching |
//! | [`mod@reference`] | Every op as plain tensor math |
//!
//! Everything runs on the CPU, and with the `cuda` feature on NVIDIA GPUs.
#![warn(missing_docs, missing_debug_implementations)]
#![deny(unsafe_code)]

#[cfg(feature = "cuda")]
mod abi;
mod cache;
mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;
mod dispatch;
pub mod gguf;
mod graph;
mod inputs;
mod linear;
pub mod lowbit;
pub mod ops;
pub mod paged;
pub mod reference;
pub mod rotary_emb;
mod sample;
pub mod scheduler;
mod spec;

pub use cache::{CacheConfig, CacheError, CacheUsage, PagedKvCache, SeqId, Step};
pub use graph::{DecodeGraphs, Graph, keep_freed_memory};
pub use linear::{GatedLinear, Linear, Weight};
pub use ops::norm::load_rms_norm as rms_norm;
pub use sample::sample;
pub use spec::attention::{AttentionOptions, KernelTier};
pub use spec::norm::RmsNorm;
pub use spec::rope_table::{RopeConfig, RopeTable, Yarn};
pub use spec::sample::{Sample, Sampling};
pub use spec::workspace::Workspace;

#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/porting.md"))]
struct Manual;
