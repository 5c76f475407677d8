//! Mistral and Ministral: Llama with a sliding window, on all layers or on some. Mixtral has experts too.

use crate::models::blocks::mixture::MixtureConfig;
use crate::models::config::Config;
use crate::models::config::json::{ConfigJson, LayerType, windows_by_type};
use crate::models::config::rope_json::Partial;
use candle_core::Result;
use serde_json::json;

#[derive(serde::Deserialize)]
struct Mistral {
    sliding_window: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }));
    let own: Mistral = json.read()?;
    let mut config = json.plain_decoder(Partial::No)?;
    let layers = config.layers.len();
    let windows = match own.layer_types {
        Some(types) => windows_by_type(&types, layers, own.sliding_window)?,
        None => vec![own.sliding_window; layers],
    };
    config.set_windows(windows);
    Ok(config)
}

/// The text model of `mistral3`. The outer config decides whether the head is tied.
pub fn from_multimodal_json(json: ConfigJson) -> Result<Config> {
    #[derive(serde::Deserialize)]
    struct Outer {
        tie_word_embeddings: Option<bool>,
    }
    let tied_head = json.read::<Outer>()?.tie_word_embeddings.unwrap_or(true);
    let text = json.text_config()?.or(json!({ "model_type": "mistral" }));
    let config = match &*text.model_type()? {
        "mistral" | "ministral" => from_json(text)?,
        "ministral3" => super::ministral3::from_json(text)?,
        other => return super::unsupported(other),
    };
    Ok(Config { tied_head, spell: |from| from.enter_text_model(), ..config })
}

pub fn mixtral_from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({ "sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6 }));
    with_experts(from_json(json.clone().with(json!({ "layer_types": null })))?, &json)
}

/// Mixtral's keys for them, which Granite has too.
pub fn with_experts(mut config: Config, json: &ConfigJson) -> Result<Config> {
    #[derive(serde::Deserialize)]
    struct Mixture {
        #[serde(alias = "num_experts")]
        num_local_experts: Option<usize>,
        num_experts_per_tok: Option<usize>,
    }
    let own: Mixture = json.read()?;
    let (count, choices) =
        (own.num_local_experts.unwrap_or(8), own.num_experts_per_tok.unwrap_or(2));
    config.set_experts(|_, dense| Some(MixtureConfig::new(count, choices, dense.width)));
    Ok(config)
}
