//! gpt-oss: clamped experts with biases, attention sinks, and a window in every other layer.

use crate::checkpoint::keys::real;
use crate::models::blocks::attention::Keeps;
use crate::models::blocks::mixture::MixtureConfig;
use crate::models::config::Config;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::{ConfigJson, LayerType, patterned, windows_by_type};
use crate::models::config::rope_json::Partial;
use crate::models::tensors::{Naming, Tensors};
use candle_core::{Result, bail};
use serde_json::json;

/// Of this many layers, the last is global.
const PATTERN: usize = 2;

#[derive(serde::Deserialize)]
struct GptOss {
    num_local_experts: usize,
    num_experts_per_tok: usize,
    attention_bias: bool,
    sliding_window: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

fn spell(from: &mut Tensors) {
    if from.naming == Naming::Gguf {
        from.rename_first(&[("post_attention_layernorm", "post_attention_norm")]);
    }
}

/// `experts` gets the width of the dense MLP.
fn finish(
    mut config: Config,
    windows: Vec<Option<usize>>,
    experts: impl Fn(usize) -> Option<MixtureConfig>,
) -> Config {
    config.set_windows(windows);
    config
        .attention()
        .for_each(|attention| (attention.sinks, attention.keeps) = (true, Keeps::Window));
    config.set_experts(|_, dense| Some(MixtureConfig { clamped: true, ..experts(dense.width)? }));
    Config { spell, ..config }
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072, "sliding_window": 128, "attention_bias": true,
        "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
        "rope_parameters": { "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 },
    }));
    let own: GptOss = json.read()?;
    let mut config = json.plain_decoder(Partial::No)?;
    config.set_attention_bias(own.attention_bias);
    let experts =
        |width| Some(MixtureConfig::new(own.num_local_experts, own.num_experts_per_tok, width));
    let layers = config.layers.len();
    let types = own.layer_types.unwrap_or(patterned(layers, PATTERN));
    Ok(finish(config, windows_by_type(&types, layers, own.sliding_window)?, experts))
}

/// The model was trained with YaRN's range unrounded. llama.cpp rounds it, and we don't.
pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    file.adjust_yarn = Box::new(|yarn| yarn.truncate(false));
    let (config, keys) = (file.dense_decoder(Pairs::Halves)?, file.keys());
    let (local, global) =
        (keys.get("rope.freq_base_swa", real)?, keys.get("rope.freq_base", real)?);
    if local.is_some() && local != global {
        bail!("rope.freq_base_swa differs from rope.freq_base, which this family doesn't support");
    }
    let windows = file.windows(config.layers.len(), PATTERN)?;
    let mixture = file.mixture()?;
    Ok(finish(config, windows, |_| mixture.clone()))
}
