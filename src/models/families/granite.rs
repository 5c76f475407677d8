//! Granite: Llama or Mixtral, with scales on its embeddings, attention, residuals and logits.

use super::{llama, mistral};
use crate::checkpoint::keys::real;
use crate::gguf::Value;
use crate::models::config::gguf::GgufConfig;
use crate::models::config::json::ConfigJson;
use crate::models::config::{Config, Scales};
use candle_core::{Result, bail};
use serde_json::json;

#[derive(serde::Deserialize)]
struct Granite {
    embedding_multiplier: f64,
    attention_multiplier: f64,
    residual_multiplier: f64,
    logits_scaling: f64,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
    }));
    let own: Granite = json.read()?;
    let mut config = llama::from_json(json)?;
    config.attention().for_each(|attention| attention.scale = Some(own.attention_multiplier));
    let (embedding, residual) = (own.embedding_multiplier, own.residual_multiplier);
    Ok(Config { scales: Scales { embedding, residual, logits: 1. / own.logits_scaling }, ..config })
}

pub fn mixture_from_json(json: ConfigJson) -> Result<Config> {
    mistral::with_experts(from_json(json.clone())?, &json)
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let mut config = llama::from_gguf(file)?;
    let keys = file.keys();
    if keys.get("rope.scaling.finetuned", Value::to_bool)? == Some(false) {
        bail!(
            "rope.scaling.finetuned is false, which in Granite turns RoPE off, and that is not supported"
        );
    }
    // Zero stands for none.
    let scale = |key| Result::Ok(keys.get(key, real)?.filter(|&scale| scale != 0.));
    let of_scores = scale("attention.scale")?;
    config.attention().for_each(|attention| attention.scale = of_scores);
    let scales = Scales {
        embedding: scale("embedding_scale")?.unwrap_or(1.),
        residual: scale("residual_scale")?.unwrap_or(1.),
        logits: 1. / keys.need("logit_scale", real)?,
    };
    Ok(Config { scales, ..config })
}
