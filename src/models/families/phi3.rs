//! Phi-3 and Phi-4: joined projections, RoPE on a part of each head, and LongRoPE.

use crate::models::config::Config;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::ConfigJson;
use crate::models::config::rope_json::Partial;
use candle_core::Result;
use serde_json::json;

#[derive(serde::Deserialize)]
struct Phi3 {
    sliding_window: Option<usize>,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    }));
    let own: Phi3 = json.read()?;
    let mut config = json.plain_decoder(Partial::Phi3)?;
    config.attention().for_each(|attention| attention.window = own.sliding_window);
    config.feed_forward().for_each(|mlp| mlp.joined = true);
    Ok(config)
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let mut config = file.plain_decoder(Pairs::Halves)?;
    config.feed_forward().for_each(|mlp| mlp.joined = true);
    Ok(config)
}
