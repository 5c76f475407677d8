//! Every test that needs only the public API. Most run twice, as `name::cpu` and, with the `cuda`
//! feature, as `name::cuda`, which fails if there is no GPU.

#[macro_use]
mod support;

mod cache;
mod cache_groups;
mod cache_states;
mod cross_attention;
mod decode_step;
#[cfg(feature = "models")]
mod drafters;
mod drop_in;
#[cfg(feature = "models")]
mod embed;
#[cfg(feature = "models")]
mod engine;
mod experts;
mod flash_attn;
mod fp8_products;
mod gguf;
mod graphs;
mod group_norm;
#[cfg(feature = "cuda")]
mod huge;
#[cfg(feature = "vision")]
mod images;
#[cfg(feature = "models")]
mod invariance;
mod kv_store;
mod latent_layer;
#[cfg(all(feature = "cuda", feature = "models"))]
mod launching_ahead;
mod layering;
mod linear;
#[cfg(feature = "grammar")]
mod llama_paged;
mod lowbit;
#[cfg(feature = "models")]
mod mixes;
mod own_model;
mod paged_attention;
#[cfg(feature = "models")]
mod parallel;
mod qk;
mod quantized;
mod recurrent;
mod rope_table;
mod rounded_activations;
mod router;
mod row_ops;
mod safetensors;
mod sample;
mod scheduler;
mod sdpa;
#[cfg(feature = "models")]
mod shortage;
mod skipped_layers;
#[cfg(feature = "cuda")]
mod soundness;
#[cfg(feature = "models")]
mod speculation;
mod steering;
#[cfg(feature = "cuda")]
mod streams;
#[cfg(feature = "models")]
mod text;
mod threads;
#[cfg(feature = "grammar")]
mod tools;
#[cfg(feature = "models")]
mod transcribe;
mod variables;
