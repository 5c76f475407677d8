//! Qwen3.5, in which most layers have linear attention, and the others a gate on their attention.

use crate::Activation;
use crate::checkpoint::keys::{count, flag, list};
use crate::kernel::call::recurrent::DeltaHeads;
use crate::models::blocks::delta_net::{self, DeltaNetConfig};
use crate::models::blocks::mixture::MixtureConfig;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::ConfigJson;
use crate::models::config::rope_json::{Partial, RopeJson};
use crate::models::config::{Config, MixerConfig};
use crate::models::tensors::{Naming, Tensors};
use candle_core::{Result, bail};
use serde::Deserialize;
use serde_json::json;

/// Of this many layers, the last has attention.
const INTERVAL: usize = 4;
const ROPE_SECTIONS: [usize; 3] = [11, 11, 10];

#[derive(Deserialize)]
struct Axes {
    mrope_section: Option<[usize; 3]>,
}

#[derive(Deserialize)]
struct Qwen3_5 {
    #[serde(default)]
    attention_bias: bool,
    linear_conv_kernel_dim: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    full_attention_interval: usize,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    #[serde(alias = "attention")]
    FullAttention,
    #[serde(alias = "mamba")]
    LinearAttention,
}

fn spell(from: &mut Tensors) {
    match from.naming {
        Naming::Gguf => {
            from.rename_first(&delta_net::GGUF_NAMES);
            from.rename_first(&[("post_attention_layernorm", "post_attention_norm")]);
        }
        Naming::Transformers => from.enter_text_model(),
    }
}

/// `listed` says which layers are linear. Without it, `interval` does.
fn hybrid(
    mut config: Config,
    (heads, taps): (DeltaHeads, usize),
    listed: Option<Vec<bool>>,
    interval: usize,
) -> Result<Config> {
    let layers = config.layers.len();
    let is_linear = match listed {
        Some(list) if list.len() == layers => list,
        Some(list) => {
            bail!("the list of the layers' kinds has {} entries for {layers} layers", list.len())
        }
        None if interval == 0 => bail!("full_attention_interval is 0"),
        None => (1..=layers).map(|layer| !layer.is_multiple_of(interval)).collect(),
    };
    config.attention().for_each(|attention| (attention.qk_norm, attention.gated) = (true, true));
    let prediction_attention = config.attention().next().cloned();
    for (layer, _) in config.layers.iter_mut().zip(is_linear).filter(|&(_, is_linear)| is_linear) {
        layer.mixer = MixerConfig::DeltaNet(DeltaNetConfig { heads, taps });
    }
    Ok(Config { spell, prediction_attention, ..config })
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({
        "vocab_size": 248_320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": INTERVAL,
    }));
    let own: Qwen3_5 = json.read()?;
    let Axes { mrope_section } = json.read::<RopeJson>()?.parameters()?;
    let mut config = json.plain_decoder(Partial::Yes)?;
    config.rope_sections = Some(mrope_section.unwrap_or(ROPE_SECTIONS));
    if config.feed_forward().any(|mlp| mlp.activation != Activation::Silu) {
        bail!("Qwen3.5's convolution takes \"hidden_act\" too, and only silu is supported there");
    }
    config.norm.unit_offset = true;
    config.set_attention_bias(own.attention_bias);
    let heads = DeltaHeads {
        key_heads: own.linear_num_key_heads,
        key_dim: own.linear_key_head_dim,
        heads: own.linear_num_value_heads,
        value_dim: own.linear_value_head_dim,
        tiled: false,
    };
    let listed = own
        .layer_types
        .map(|types| types.iter().map(|&of| of == LayerType::LinearAttention).collect());
    hybrid(config, (heads, own.linear_conv_kernel_dim), listed, own.full_attention_interval)
}

pub fn mixture_from_json(json: ConfigJson) -> Result<Config> {
    #[derive(Deserialize)]
    struct Mixture {
        num_experts: usize,
        num_experts_per_tok: usize,
        moe_intermediate_size: usize,
        shared_expert_intermediate_size: usize,
    }
    let json = json.or(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }));
    let own: Mixture = json.read()?;
    let mixture = MixtureConfig {
        shared_width: own.shared_expert_intermediate_size,
        ..MixtureConfig::new(own.num_experts, own.num_experts_per_tok, own.moe_intermediate_size)
    };
    Ok(with_experts(from_json(json)?, Some(mixture)))
}

fn with_experts(mut config: Config, mixture: Option<MixtureConfig>) -> Config {
    config.set_experts(|_, _| Some(MixtureConfig { shared_gate: true, ..mixture.clone()? }));
    config
}

/// The norms have the 1 added already.
pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let (mut config, keys) = (file.dense_decoder(Pairs::Halves)?, file.keys());
    let sections = keys.get("rope.dimension_sections", list(count))?.unwrap_or_default();
    config.rope_sections = Some(sections.first_chunk().copied().unwrap_or(ROPE_SECTIONS));
    let size = |key| keys.need(&format!("ssm.{key}"), count);
    let heads = size("time_step_rank")?;
    let heads = DeltaHeads {
        key_heads: size("group_count")?,
        key_dim: size("state_size")?,
        heads,
        value_dim: size("inner_size")? / heads.max(1),
        tiled: true,
    };
    let mut listed = keys.get("attention.recurrent_layers", list(flag))?;
    listed.iter_mut().for_each(|listed| listed.truncate(config.layers.len()));
    let interval = keys.get("full_attention_interval", count)?.unwrap_or(INTERVAL);
    Ok(with_experts(
        hybrid(config, (heads, size("conv_kernel")?), listed, interval)?,
        file.mixture()?,
    ))
}
