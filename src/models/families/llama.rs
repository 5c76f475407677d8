//! Llama 1 to 3, and the many models of its shape.

use crate::models::config::Config;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::ConfigJson;
use crate::models::config::rope_json::Partial;
use candle_core::Result;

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

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    file.plain_decoder(Pairs::Neighbours)
}
