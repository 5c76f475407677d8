//! Mistral and Ministral: Llama with a sliding window, on all layers or on some.

use super::config_json::{ConfigJson, LayerType, windows_by_type};
use super::{decoder::Config, rope_json::Partial};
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
    let config = json.plain_decoder(Partial::No)?;
    let layers = config.windows.len();
    let windows = match own.layer_types {
        Some(types) => windows_by_type(&types, layers, own.sliding_window)?,
        None => vec![own.sliding_window; layers],
    };
    Ok(Config { windows, ..config })
}
