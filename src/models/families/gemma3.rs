//! Gemma 3: a norm on both sides of each block, and local and global layers, each with their own RoPE.

use crate::checkpoint::keys::{count, real};
use crate::models::blocks::attention::Keeps;
use crate::models::blocks::rope::RopeSettings;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::{ConfigJson, LayerType, patterned, windows_by_type};
use crate::models::config::rope_json::Partial;
use crate::models::config::{Config, Norms};
use crate::models::tensors::{Naming, Tensors};
use crate::{Activation, RopeConfig};
use candle_core::{Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// Of this many layers, the last is global.
pub const PATTERN: usize = 6;

/// A part of a name in `transformers`, and in GGUF.
const GGUF_NAMES: [(&str, &str); 11] = [
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// The keys that Gemma 4 has too.
#[derive(Deserialize)]
pub struct Shared {
    hidden_activation: String,
    max_position_embeddings: usize,
    #[serde(default)]
    attention_bias: bool,
    pub sliding_window: Option<usize>,
    pub layer_types: Option<Vec<LayerType>>,
    final_logit_softcapping: Option<f64>,
    use_bidirectional_attention: Option<Value>,
}

#[derive(Deserialize)]
struct Gemma3 {
    query_pre_attn_scalar: f64,
    sliding_window_pattern: usize,
    rope_theta: f64,
    rope_local_base_freq: f64,
    #[serde(default)]
    rope_scaling: Map<String, Value>,
    #[serde(default)]
    rope_parameters: RopeByType<Option<Map<String, Value>>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RopeByType<T> {
    pub full_attention: T,
    pub sliding_attention: T,
}

fn spell(from: &mut Tensors) {
    match from.naming {
        Naming::Gguf => from.rename_first(&GGUF_NAMES),
        Naming::Transformers => from.enter_text_model(),
    }
}

/// Gives plain layers what every Gemma's have.
fn gemma(mut config: Config, local_rope: RopeSettings, logit_cap: Option<f64>) -> Config {
    config
        .attention()
        .for_each(|attention| (attention.qk_norm, attention.keeps) = (true, Keeps::Window));
    config.layers.iter_mut().for_each(|layer| layer.norms = Norms::Around);
    config.scales.embedding = (config.hidden as f64).sqrt();
    Config { local_rope: Some(local_rope), logit_cap, overflows_f16: true, spell, ..config }
}

pub fn with_shared_defaults(json: ConfigJson) -> ConfigJson {
    json.or(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072,
        "tie_word_embeddings": true,
    }))
}

impl Shared {
    /// With no windows yet, and RoPE for the local layers' head size.
    pub fn config(&self, json: &ConfigJson, rope: RopeByType<Value>) -> Result<Config> {
        // Among images alone, it changes nothing here.
        if self.use_bidirectional_attention.as_ref().is_some_and(|how| how == true || how == "all")
        {
            bail!("\"use_bidirectional_attention\" is set, and only causal models are supported");
        }
        let with = |rope| {
            let keys = json!({ "rope_parameters": rope, "rope_scaling": null, "hidden_act": self.hidden_activation });
            json.clone().with(keys).plain_decoder(Partial::No)
        };
        let mut config = with(rope.full_attention)?;
        // The global layers' scaling is counted in it already.
        config.context = self.max_position_embeddings;
        config.set_attention_bias(self.attention_bias);
        Ok(gemma(config, with(rope.sliding_attention)?.rope, self.final_logit_softcapping))
    }
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = with_shared_defaults(json).or(json!({
        "vocab_size": 262_208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "sliding_window_pattern": PATTERN, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    let (shared, own): (Shared, Gemma3) = (json.read()?, json.read()?);
    let merged = |theta: f64, given: Option<Map<_, _>>, scaling: Map<_, _>| {
        let default = [("rope_theta".into(), json!(theta))];
        default.into_iter().chain(given.unwrap_or_default()).chain(scaling).collect()
    };
    let rope = RopeByType {
        full_attention: merged(
            own.rope_theta,
            own.rope_parameters.full_attention,
            own.rope_scaling,
        ),
        sliding_attention: merged(
            own.rope_local_base_freq,
            own.rope_parameters.sliding_attention,
            Map::new(),
        ),
    };
    let mut config = shared.config(&json, rope)?;
    let types = shared
        .layer_types
        .clone()
        .unwrap_or(patterned(config.layers.len(), own.sliding_window_pattern));
    config.set_windows(windows_by_type(&types, config.layers.len(), shared.sliding_window)?);
    config.norm.unit_offset = true;
    config
        .attention()
        .for_each(|attention| attention.scale = Some(own.query_pre_attn_scalar.powf(-0.5)));
    Ok(config)
}

/// The multimodal class puts no soft cap on its logits.
pub fn from_multimodal_json(json: ConfigJson) -> Result<Config> {
    from_json(json.text_config()?.with(json!({ "final_logit_softcapping": null })))
}

/// What Gemma 4's files share with these. Their norms have the 1 added already.
pub fn gguf_config(file: &GgufConfig, mut config: Config, local_dim: usize) -> Result<Config> {
    let keys = file.keys();
    config.set_windows(file.windows(config.layers.len(), PATTERN)?);
    config.feed_forward().for_each(|mlp| mlp.activation = Activation::GeluPytorchTanh);
    let local_dim = keys.get("rope.dimension_count_swa", count)?.unwrap_or(local_dim);
    let local = RopeConfig::new(local_dim, keys.get("rope.freq_base_swa", real)?.unwrap_or(1e4))
        .times(keys.get("rope.scaling.attn_factor", real)?.unwrap_or(1.));
    let soft_cap = keys.get("final_logit_softcapping", real)?.filter(|&cap| cap != 0.);
    Ok(gemma(config, local.into(), soft_cap))
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let mut config = file.dense_decoder(Pairs::Halves)?;
    // No key has the scale, and only the 27B model's is not the usual one.
    if config.layers.len() == 62 {
        let hidden = config.hidden;
        config
            .attention()
            .for_each(|own| own.scale = Some(((hidden / own.heads.max(1)) as f64).powf(-0.5)));
    }
    let local_dim = config.rope.dim();
    gguf_config(file, config, local_dim)
}
