//! Ministral 3: Mistral with YaRN, whose queries grow with their position.

use super::mistral;
use crate::checkpoint::keys::{count, real};
use crate::models::blocks::query_scale::QueryScale;
use crate::models::config::Config;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::ConfigJson;
use crate::models::config::rope_json::RopeJson;
use candle_core::Result;
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct RopeKeys {
    llama_4_scaling_beta: Option<f64>,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = json.with(json!({ "layer_types": null })).or(json!({
        "vocab_size": 131_072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5, "sliding_window": null,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16., "original_max_position_embeddings": 16384,
            "mscale": 1., "mscale_all_dim": 1., "llama_4_scaling_beta": 0.1,
        },
    }));
    let rope: RopeJson = json.read()?;
    let query_scale = QueryScale::new(
        rope.parameters::<RopeKeys>()?.llama_4_scaling_beta,
        rope.original_context()?,
    )?;
    Ok(Config { query_scale, ..mistral::from_json(json)? })
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let keys = file.keys();
    let given = |key| Result::Ok(keys.get(key, real)?.filter(|&value| value != 0.));
    let period = keys.get("rope.scaling.original_context_length", count)?;
    let period = period.map_or_else(|| keys.need("context_length", count), Ok)?;
    let query_scale = QueryScale::new(given("attention.temperature_scale")?, period)?;

    let log_factor = given("rope.scaling.factor")?.unwrap_or(1.).max(1.).ln();
    let mscale_all_dim = given("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.);
    let magnitude = (1. + 0.1 * log_factor) / (1. + 0.1 * mscale_all_dim * log_factor);
    let fast = given("rope.scaling.yarn_beta_fast")?.unwrap_or(32.);
    let slow = given("rope.scaling.yarn_beta_slow")?.unwrap_or(1.);
    file.adjust_yarn = Box::new(move |yarn| yarn.betas(fast, slow).attention_factor(magnitude));

    Ok(Config { query_scale, ..file.plain_decoder(Pairs::Neighbours)? })
}
