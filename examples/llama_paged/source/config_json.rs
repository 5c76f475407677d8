//! A `transformers` folder's `config.json`, in its old and new spellings.

use super::{Source, checked_layers};
use crate::files::{read_json, read_optional_json};
use crate::{model::Config, text::Text};
use anyhow::{Context, Result, bail, ensure};
use candle_fused::{RopeConfig, Yarn};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::path::Path;

/// A JSON object in which `null` is the same as absent.
struct Settings<'a>(&'a Value);

impl Settings<'_> {
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0[key].clone()).with_context(|| format!("\"{key}\" is wrong"))
    }

    fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("\"{key}\" is missing"))
    }

    fn end_tokens(&self) -> Result<Vec<u32>> {
        match self.0["eos_token_id"].is_array() {
            true => self.need("eos_token_id"),
            false => Ok(Vec::from_iter(self.get::<u32>("eos_token_id")?)),
        }
    }
}

pub fn read(folder: &Path) -> Result<Source> {
    let path = folder.join("config.json");
    let (json, generation) =
        (read_json(&path)?, read_optional_json(&folder.join("generation_config.json"))?);
    let settings = Settings(&json);
    let parse = || anyhow::Ok((parse(&settings)?, settings.end_tokens()?));
    let ((config, context), mut end_tokens) =
        parse().with_context(|| path.display().to_string())?;
    end_tokens.extend(Settings(&generation).end_tokens().context("generation_config.json")?);
    Ok(Source {
        config,
        context,
        end_tokens,
        text: Text::from_file(&folder.join("tokenizer.json")),
    })
}

fn parse(settings: &Settings) -> Result<(Config, usize)> {
    let family: String = settings.need("model_type")?;
    let supported = ["llama", "mistral", "qwen2", "qwen3"];
    ensure!(
        supported.contains(&&*family),
        "the architecture {family} is not supported, only {supported:?}"
    );
    let activation = settings.get("hidden_act")?.unwrap_or(String::from("silu"));
    ensure!(activation == "silu", "the activation {activation} is not supported, only silu");
    ensure!(settings.get("mlp_bias")? != Some(true), "mlp_bias is not supported");

    let (hidden, heads): (usize, usize) =
        (settings.need("hidden_size")?, settings.need("num_attention_heads")?);
    let head_dim = settings.get("head_dim")?.unwrap_or(hidden / heads.max(1));
    let (rope, context) = rope(settings, head_dim)?;
    let config = Config {
        vocab: settings.need("vocab_size")?,
        hidden,
        ffn: settings.need("intermediate_size")?,
        heads,
        kv_heads: settings.get("num_key_value_heads")?.unwrap_or(heads),
        head_dim,
        windows: windows(settings, &family)?,
        norm_eps: settings.get("rms_norm_eps")?.unwrap_or(1e-6),
        rope,
        qk_norm: family == "qwen3",
        tied_head: settings.get("tie_word_embeddings")?.unwrap_or(false),
    };
    Ok((config, context))
}

fn windows(settings: &Settings, family: &str) -> Result<Vec<Option<usize>>> {
    let layers = checked_layers(settings.need("num_hidden_layers")?)?;
    let window = settings.get("sliding_window")?;
    if family == "mistral" {
        return Ok(vec![window; layers]);
    }
    let window = window.filter(|_| family != "llama" && settings.0["use_sliding_window"] == true);
    let (types, first) =
        (&settings.0["layer_types"], settings.get("max_window_layers")?.unwrap_or(28));
    let slides = |layer: usize| {
        types[layer].as_str().map_or(layer >= first, |kind| kind == "sliding_attention")
    };
    Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect())
}

/// Also returns the context's length, which a scaling may stretch.
fn rope(settings: &Settings, head_dim: usize) -> Result<(RopeConfig, usize)> {
    let key =
        if settings.0["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" };
    let (rope, newer) = (Settings(&settings.0[key]), Settings(&settings.0["rope_parameters"]));
    let anywhere =
        |key| anyhow::Ok(rope.get::<f64>(key)?.or(newer.get(key)?).or(settings.get(key)?));
    let dim = (head_dim as f64 * anywhere("partial_rotary_factor")?.unwrap_or(1.)) as usize;
    let plain = RopeConfig::new(dim, anywhere("rope_theta")?.unwrap_or(10_000.));
    let context = settings.get("max_position_embeddings")?.unwrap_or(2048);
    let original = rope.get("original_max_position_embeddings")?.unwrap_or(context);
    let stretched = |factor: f64| context.max((original as f64 * factor) as usize);

    Ok(match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => (plain, context),
        Some("linear") => (plain.linear(rope.need("factor")?), stretched(rope.need("factor")?)),
        Some("llama3") => {
            let (low, high) = (rope.need("low_freq_factor")?, rope.need("high_freq_factor")?);
            (plain.llama3(rope.need("factor")?, low, high, original), context)
        }
        Some("yarn") => {
            let factor = rope.get("factor")?.unwrap_or(context as f64 / original as f64);
            let magnitude = |mscale: f64| 1. + 0.1 * mscale * factor.max(1.).ln();
            let implied = match (rope.get("mscale")?, rope.get("mscale_all_dim")?) {
                (Some(own), Some(all)) if own != 0. && all != 0. => magnitude(own) / magnitude(all),
                _ => magnitude(1.),
            };
            let yarn = Yarn::new(factor, original)
                .betas(rope.get("beta_fast")?.unwrap_or(32.), rope.get("beta_slow")?.unwrap_or(1.))
                .truncate(rope.get("truncate")?.unwrap_or(true))
                .attention_factor(rope.get("attention_factor")?.unwrap_or(implied));
            (plain.yarn(yarn), stretched(factor))
        }
        Some(other) => {
            bail!("the RoPE type {other} is not supported, only default, linear, llama3 and yarn")
        }
    })
}
