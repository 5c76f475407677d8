//! DeepSeek-V3: latent attention, and experts that are chosen by groups, beside shared ones.

use crate::checkpoint::keys::{count, real};
use crate::gguf::Value as Key;
use crate::models::blocks::attention::AttentionConfig;
use crate::models::blocks::latent::{self, LatentConfig};
use crate::models::blocks::mixture::MixtureConfig;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::ConfigJson;
use crate::models::config::rope_json::{Partial, RopeJson};
use crate::models::config::{Config, MixerConfig};
use crate::models::tensors::{Bias, Naming, NormConfig, Tensors};
use crate::nn::experts::Router;
use candle_core::{Result, bail};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct DeepSeek {
    moe_intermediate_size: usize,
    n_shared_experts: usize,
    n_routed_experts: usize,
    routed_scaling_factor: f32,
    n_group: usize,
    topk_group: usize,
    num_experts_per_tok: usize,
    first_k_dense_replace: usize,
    #[serde(default)]
    norm_topk_prob: bool,
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_rope_head_dim: usize,
    qk_nope_head_dim: usize,
    v_head_dim: usize,
    #[serde(default)]
    rope_interleave: bool,
    #[serde(default)]
    attention_bias: bool,
}

#[derive(Deserialize)]
struct RopeKeys {
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f64>,
    mscale_all_dim: Option<f64>,
}

/// YaRN's correction, which here goes into the scores.
fn magnitude(factor: f64, mscale: f64) -> f64 {
    1. + 0.1 * mscale * factor.max(1.).ln()
}

fn spell(from: &mut Tensors) {
    match from.naming {
        Naming::Gguf => from.rename_first(&latent::GGUF_NAMES),
        // Only a layer that drafts further tokens has this.
        Naming::Transformers => from.skip_beside(".eh_proj."),
    }
}

fn with_latent(mut config: Config, latent: LatentConfig, magnitude: f64) -> Result<Config> {
    if config.rope.rescaling().is_some() {
        bail!("DeepSeek with dynamic RoPE or LongRoPE is not supported");
    }
    let head_dim = latent.plain.saturating_add(latent.rotated);
    let scale = Some(magnitude * magnitude / (head_dim as f64).sqrt());
    for layer in &mut config.layers {
        if let MixerConfig::Attention(plain) = layer.mixer.clone() {
            layer.mixer = MixerConfig::Latent(
                AttentionConfig { head_dim, kv_heads: 1, scale, ..plain },
                latent.clone(),
            );
        }
    }
    config.rope.base = config.rope.base.trailing();
    Ok(Config { spell, ..config })
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    with_sparse_layers(json, None)
}

/// `listed` says which layers have experts. Without it, all do but the first few.
pub fn with_sparse_layers(json: ConfigJson, listed: Option<&[bool]>) -> Result<Config> {
    let json = json.or(json!({
        "vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "max_position_embeddings": 4096, "moe_intermediate_size": 2048,
        "n_shared_experts": 1, "n_routed_experts": 256, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
        "num_experts_per_tok": 8, "first_k_dense_replace": 3, "norm_topk_prob": true, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": true,
    }));
    let (own, rope): (DeepSeek, RopeKeys) = (json.read()?, json.read::<RopeJson>()?.parameters()?);
    let mut config =
        json.with(json!({ "head_dim": own.qk_rope_head_dim })).plain_decoder(Partial::No)?;
    if own.rope_interleave {
        config.rope.base = config.rope.base.interleaved();
    }
    config.set_attention_bias(own.attention_bias);
    let router = Router::sigmoid(own.num_experts_per_tok).renormalized(own.norm_topk_prob);
    let mixture = MixtureConfig {
        router: router.groups(own.n_group, own.topk_group).scale(own.routed_scaling_factor),
        selection_bias: Bias::Yes,
        shared_width: own.moe_intermediate_size.saturating_mul(own.n_shared_experts),
        ..MixtureConfig::new(
            own.n_routed_experts,
            own.num_experts_per_tok,
            own.moe_intermediate_size,
        )
    };
    let is_sparse = |layer| {
        listed.map_or(layer >= own.first_k_dense_replace, |all| all.get(layer) == Some(&true))
    };
    config.set_experts(|layer, _| is_sparse(layer).then(|| mixture.clone()));

    let latent = LatentConfig {
        query_rank: own.q_lora_rank,
        latent: own.kv_lora_rank,
        plain: own.qk_nope_head_dim,
        rotated: own.qk_rope_head_dim,
        value: own.v_head_dim,
        // These two norms don't take `rms_norm_eps`.
        norm: NormConfig { eps: 1e-6, ..config.norm },
    };
    let is_scaled = rope.rope_type.or(rope.r#type).is_some_and(|kind| kind != "default");
    let mscale = rope.mscale_all_dim.filter(|_| is_scaled).unwrap_or(0.);
    with_latent(config, latent, magnitude(rope.factor.unwrap_or(1.), mscale))
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let keys = file.keys();
    if keys.get("attention.temperature_scale", real)?.is_some_and(|scale| scale != 0.) {
        bail!("attention.temperature_scale is not supported");
    }
    let is_yarn = keys.get("rope.scaling.type", Key::to_string)?.is_some_and(|kind| kind == "yarn");
    let factor = keys.get("rope.scaling.factor", real)?.filter(|_| is_yarn).unwrap_or(1.);
    let mscale = keys
        .get("rope.scaling.yarn_log_multiplier", real)?
        .filter(|&tenth| tenth != 0.)
        .map(|tenth| 10. * tenth);
    let magnitude = magnitude(factor, mscale.unwrap_or(1.))
        * keys.get("rope.scaling.attn_factor", real)?.unwrap_or(1.);
    if mscale.is_some() {
        file.adjust_yarn = Box::new(|yarn| yarn.attention_factor(1.));
    }

    let (mut config, keys) = (file.dense_decoder(Pairs::Neighbours)?, file.keys());
    if let Some(mut mixture) = file.mixture()? {
        let dense =
            keys.get("leading_dense_block_count", count)?.unwrap_or(0).min(config.layers.len());
        let router = match keys.get("expert_gating_func", count)? {
            // The first files of GLM-4.7-Flash lack the key.
            None if config.vocab == super::glm4_moe_lite::VOCAB_SIZE => Router::sigmoid,
            None if file.has(&format!("blk.{dense}.exp_probs_b.bias")) => {
                bail!("expert_gating_func is missing")
            }
            None | Some(0 | 1) => Router::softmax,
            Some(2) => Router::sigmoid,
            Some(other) => {
                bail!("expert_gating_func is {other}, and only softmax and sigmoid are supported")
            }
        };
        let groups = keys.get("expert_group_count", count)?.filter(|&groups| groups > 1);
        let best = groups.map_or(Ok(1), |_| keys.need("expert_group_used_count", count))?;
        mixture.router = router(mixture.router.choices)
            .renormalized(keys.get("expert_weights_norm", Key::to_bool)? == Some(true))
            .groups(groups.unwrap_or(1), best)
            .scale(mixture.router.scale);
        mixture.shared_width =
            mixture.width.saturating_mul(keys.need("expert_shared_count", count)?);
        mixture.selection_bias = Bias::IfStored;
        config.set_experts(|layer, _| (layer >= dense).then(|| mixture.clone()));
    }
    // Older files state a head's sizes, where newer ones state the cache's.
    let size = |key: &str| {
        keys.get(&format!("{key}_mla"), count)?.map_or_else(|| keys.need(key, count), Ok)
    };
    let latent = LatentConfig {
        query_rank: keys.get("attention.q_lora_rank", count)?.filter(|&rank| rank > 0),
        latent: keys.need("attention.kv_lora_rank", count)?,
        plain: size("attention.key_length")?.saturating_sub(config.rope.dim()),
        rotated: config.rope.dim(),
        value: size("attention.value_length")?,
        norm: config.norm,
    };
    with_latent(config, latent, magnitude)
}
