//! Gemma 4: Gemma 3 with more. Its global layers have wider heads, its last layers may read earlier
//! ones' keys and values, and each layer may get an embedding of its own, and experts beside its feed-forward block.

use super::gemma3::{PATTERN, RopeByType, Shared, gguf_config, with_shared_defaults};
use crate::checkpoint::keys::count;
use crate::models::blocks::attention::{AttentionConfig, Keeps, Values};
use crate::models::blocks::mixture::MixtureConfig;
use crate::models::config::gguf::{GgufConfig, Pairs};
use crate::models::config::json::{ConfigJson, LayerType, patterned, windows_by_type};
use crate::models::config::{Config, MlpConfig};
use crate::models::drafters::AssistantConfig;
use candle_core::{Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Deserialize)]
struct Gemma4 {
    rope_parameters: RopeByType<Value>,
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    /// Where it is given, the two keys above count for nothing.
    per_layer_config: Option<BTreeMap<String, Heads>>,
    vocab_size_per_layer_input: usize,
    #[serde(default)]
    hidden_size_per_layer_input: usize,
    #[serde(default)]
    attention_k_eq_v: bool,
    #[serde(default)]
    num_kv_shared_layers: usize,
    #[serde(default)]
    use_double_wide_mlp: bool,
    #[serde(default)]
    enable_moe_block: bool,
}

#[derive(Deserialize)]
struct Mixture {
    num_experts: usize,
    top_k_experts: usize,
    moe_intermediate_size: usize,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    let json = with_shared_defaults(json).or(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": { "rope_theta": 1e4 },
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        },
    }));
    let (shared, own): (Shared, Gemma4) = (json.read()?, json.read()?);
    let global_rope =
        json!({ "rope_parameters": own.rope_parameters.full_attention, "rope_scaling": null });
    let mut config = shared.config(&json, own.rope_parameters)?;
    let mut types = shared.layer_types.clone().unwrap_or(patterned(config.layers.len(), PATTERN));
    types.last_mut().into_iter().for_each(|last| *last = LayerType::FullAttention);
    config.set_windows(windows_by_type(&types, config.layers.len(), shared.sliding_window)?);

    let global = Heads {
        head_dim: Some(own.global_head_dim),
        num_key_value_heads: own.num_global_key_value_heads.filter(|_| own.attention_k_eq_v),
    };
    let listed = own.per_layer_config.map(|all| by_layer(all, config.layers.len())).transpose()?;
    let mut global_dim = 0;
    for (index, attention) in config.attention().enumerate() {
        let is_global = attention.window.is_none();
        let heads = match &listed {
            Some(listed) => listed.get(&index).copied(),
            None => is_global.then_some(global),
        };
        let heads = heads.unwrap_or_default();
        attention.head_dim = heads.head_dim.unwrap_or(attention.head_dim);
        attention.kv_heads = heads.num_key_value_heads.unwrap_or(attention.kv_heads);
        attention.values =
            if is_global && own.attention_k_eq_v { Values::NormedKeys } else { Values::Normed };
        // The last layer is always a global one.
        global_dim = attention.head_dim;
    }
    config.rope = json.clone().with(global_rope).rope(global_dim)?;

    config.layer_input = own.hidden_size_per_layer_input;
    if config.layer_input > 0 && own.vocab_size_per_layer_input != config.vocab {
        bail!("a \"vocab_size_per_layer_input\" other than \"vocab_size\" is not supported");
    }
    let first_sharing = config.layers.len().saturating_sub(own.num_kv_shared_layers);
    for mlp in config.feed_forward().skip(first_sharing).filter(|_| own.use_double_wide_mlp) {
        mlp.width = mlp.width.saturating_mul(2);
    }
    let mixture = own.enable_moe_block.then(|| json.read::<Mixture>()).transpose()?;
    let mixture = mixture.map(|own| {
        MixtureConfig::new(own.num_experts, own.top_k_experts, own.moe_intermediate_size)
    });
    finish(config, own.num_kv_shared_layers, mixture)
}

/// `transformers` pads the layers' numbers with zeros, as in "05".
fn by_layer(listed: BTreeMap<String, Heads>, layers: usize) -> Result<BTreeMap<usize, Heads>> {
    let numbered = |(key, heads): (String, Heads)| match key.parse() {
        Ok(layer) if layer < layers => Ok((layer, heads)),
        _ => {
            bail!("\"per_layer_config\" has the key {key:?}, which is none of the {layers} layers")
        }
    };
    listed.into_iter().map(numbered).collect()
}

/// The text model of Gemma 4 12B has no experts and no embeddings for its layers.
pub fn unified_from_json(json: ConfigJson) -> Result<Config> {
    let json = json.or(json!({ "sliding_window": 1024, "max_position_embeddings": 262_144 }));
    from_json(json.with(json!({ "hidden_size_per_layer_input": 0, "enable_moe_block": false })))
}

pub fn from_multimodal_json(json: ConfigJson) -> Result<Config> {
    from_json(json.text_config()?)
}

/// Its layers share the keys and values of another model, which is not known yet.
pub fn assistant_from_json(json: ConfigJson) -> Result<AssistantConfig> {
    #[derive(Deserialize)]
    struct Clusters {
        use_ordered_embeddings: bool,
        num_centroids: usize,
        centroid_intermediate_top_k: usize,
    }
    let defaults = json!({ "use_ordered_embeddings": false, "num_centroids": 2048, "centroid_intermediate_top_k": 32 });
    let own: Clusters = json.clone().or(defaults).read()?;
    let text = json.text_config()?.with(json!({ "num_kv_shared_layers": 0 }));
    let is_unified = text.model_type().is_ok_and(|name| name == "gemma4_unified_text");
    let text = text.with(json!({ "hidden_size_per_layer_input": 0 }));
    let decoder = if is_unified { unified_from_json(text) } else { from_json(text) }?.checked()?;
    let (all, chosen) = (own.num_centroids, own.centroid_intermediate_top_k);
    if own.use_ordered_embeddings
        && !((1..=all).contains(&chosen) && decoder.vocab.is_multiple_of(all))
    {
        bail!(
            "the head scores {chosen} of {all} clusters, which must divide its {} tokens",
            decoder.vocab
        );
    }
    Ok(AssistantConfig { decoder, clusters: own.use_ordered_embeddings.then_some([all, chosen]) })
}

pub fn assistant_from_gguf(file: &mut GgufConfig) -> Result<AssistantConfig> {
    Ok(AssistantConfig { decoder: from_gguf(file)?.checked()?, clusters: None })
}

pub fn from_gguf(file: &mut GgufConfig) -> Result<Config> {
    let plain = file.decoder_like_first_layer(Pairs::Halves)?;
    let keys = file.keys();
    let local_dim = keys.need("attention.key_length_swa", count)?;
    let mut config = gguf_config(file, plain, local_dim)?;
    for (index, mlp) in config.feed_forward().enumerate() {
        mlp.width = file.of_layer("feed_forward_length", index)?.unwrap_or(mlp.width);
    }
    for (index, attention) in config.attention().enumerate() {
        attention.heads = file.of_layer("attention.head_count", index)?.unwrap_or(attention.heads);
        attention.kv_heads =
            file.of_layer("attention.head_count_kv", index)?.unwrap_or(attention.kv_heads);
        attention.head_dim = attention.window.map_or(attention.head_dim, |_| local_dim);
        let has_values =
            ["v", "qkv"].iter().any(|part| file.has(&format!("blk.{index}.attn_{part}.weight")));
        attention.values = if has_values { Values::Normed } else { Values::NormedKeys };
    }
    config.layer_input = keys.need("embedding_length_per_layer_input", count)?;
    let sharing = keys.get("attention.shared_kv_layers", count)?.filter(|_| !file.is_assistant());
    finish(config, sharing.unwrap_or(0), file.mixture()?)
}

/// Scores are not scaled, and each of the last `sharing` layers reads the last other one of its kind.
fn finish(mut config: Config, sharing: usize, mixture: Option<MixtureConfig>) -> Result<Config> {
    let kind =
        |attention: &AttentionConfig| (attention.window, attention.head_dim, attention.kv_heads);
    let first = config.layers.len().saturating_sub(sharing);
    let storing = Vec::from_iter(config.attention().take(first).map(|attention| kind(attention)));
    for (index, attention) in config.attention().enumerate() {
        attention.scale = Some(1.);
        match storing.iter().rposition(|&other| other == kind(attention)) {
            _ if index < first => {}
            Some(source) => attention.keeps = Keeps::SharedWith(source),
            None => bail!(
                "layer {index} shares keys and values, and no earlier layer of its kind has any"
            ),
        }
    }
    for layer in &mut config.layers {
        if let (MlpConfig::Dense(dense), Some(mixture)) = (&layer.mlp, mixture.clone()) {
            layer.mlp = MlpConfig::Both(
                dense.clone(),
                MixtureConfig { activation: dense.activation, ..mixture },
            );
        }
    }
    Ok(Config { takes_assistant: true, ..config })
}
