//! Llama 1 to 3, and the many models of its shape.

use crate::models::config::Config;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::ConfigJson;
use crate::models::config::rope_json::Partial;
use candle_core::{Result, bail};

#[derive(serde::Deserialize, Default)]
#[serde(default)]
struct Llama {
    attention_bias: bool,
    mlp_bias: bool,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let own: Llama = json.read()?;
    let mut config = json.plain_decoder(Partial::No)?;
    config.set_attention_bias(own.attention_bias);
    config.feed_forward().for_each(|mlp| mlp.bias = own.mlp_bias.into());
    Ok(config)
}

/// SmolVLM's text model.
pub fn from_multimodal_json(json: ConfigJson) -> Result<Config> {
    let json = json.text_config_with_outer_tie()?.or(serde_json::json!({ "model_type": "llama" }));
    if json.model_type()? != "llama" {
        bail!("the text model is {}, and only llama is supported there", json.model_type()?);
    }
    Ok(Config { spell: |from| from.enter_text_model(), ..from_json(json)? })
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    file.plain_decoder(Pairs::Neighbours)
}
