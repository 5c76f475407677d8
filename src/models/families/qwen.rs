//! Qwen2, which has a bias on Q, K and V, and Qwen3, which normalises Q and K and may have experts.

use crate::models::blocks::mixture::MixtureConfig;
use crate::models::config::Config;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::{ConfigJson, LayerType, windows_by_type};
use crate::models::config::rope_json::Partial;
use crate::models::tensors::Bias;
use candle_core::Result;
use serde_json::json;

#[derive(serde::Deserialize)]
struct Qwen {
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
    sliding_window: Option<usize>,
    /// The first layer that slides.
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

fn from_json(json: ConfigJson) -> Result<(Config, Qwen)> {
    let json = json.or(json!({
        "vocab_size": 151_936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "sliding_window": 4096,
    }));
    let own: Qwen = json.read()?;
    let mut config = json.plain_decoder(Partial::No)?;
    let (layers, window) =
        (config.layers.len(), own.sliding_window.filter(|_| own.use_sliding_window));
    let first = own.max_window_layers.unwrap_or(28);
    let windows = match &own.layer_types {
        Some(types) => windows_by_type(types, layers, window)?,
        None => (0..layers).map(|layer| window.filter(|_| layer >= first)).collect(),
    };
    config.set_windows(windows);
    Ok((config, own))
}

pub fn qwen2_from_json(json: ConfigJson) -> Result<Config> {
    let (mut config, _) = from_json(json)?;
    config.attention().for_each(|attention| attention.qkv_bias = Bias::Yes);
    Ok(config)
}

pub fn qwen3_from_json(json: ConfigJson) -> Result<Config> {
    let (mut config, own) = from_json(json.or(json!({ "head_dim": 128 })))?;
    config.attention().for_each(|attention| attention.qk_norm = true);
    config.set_attention_bias(own.attention_bias);
    Ok(config)
}

pub fn qwen3_mixture_from_json(json: ConfigJson) -> Result<Config> {
    #[derive(serde::Deserialize)]
    struct Mixture {
        #[serde(alias = "num_local_experts")]
        num_experts: Option<usize>,
        num_experts_per_tok: usize,
        moe_intermediate_size: usize,
        #[serde(default)]
        norm_topk_prob: bool,
        decoder_sparse_step: std::num::NonZeroUsize,
        #[serde(default)]
        mlp_only_layers: Vec<usize>,
    }
    let json = json.or(json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "head_dim": null, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1,
    }));
    let own: Mixture = json.read()?;
    // A window holds in every layer.
    let mut config =
        qwen3_from_json(json.with(json!({ "max_window_layers": 0, "layer_types": null })))?;
    let mut mixture = MixtureConfig::new(
        own.num_experts.unwrap_or(128),
        own.num_experts_per_tok,
        own.moe_intermediate_size,
    );
    mixture.router = mixture.router.renormalized(own.norm_topk_prob);
    let is_sparse = |layer: usize| {
        (layer + 1) % own.decoder_sparse_step == 0 && !own.mlp_only_layers.contains(&layer)
    };
    config.set_experts(|layer, _| (mixture.count > 0 && is_sparse(layer)).then(|| mixture.clone()));
    Ok(config)
}

pub fn qwen2_from_gguf(file: &mut GgufConfig) -> Result<Config> {
    file.plain_decoder(Pairs::Halves)
}

pub fn qwen3_from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let mut config = file.plain_decoder(Pairs::Halves)?;
    config.attention().for_each(|attention| attention.qk_norm = true);
    Ok(config)
}
