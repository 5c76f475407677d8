//! GLM-4.7-Flash: DeepSeek-V3's layers, with a list of those that have experts. In GGUF it is a DeepSeek.

use super::deepseek;
use crate::models::config::Config;
use crate::models::config::json::ConfigJson;
use candle_core::{Result, bail};
use serde::Deserialize;
use serde_json::json;

pub const VOCAB_SIZE: usize = 154_880;

#[derive(Deserialize)]
struct Glm {
    mlp_layer_types: Option<Vec<MlpType>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum MlpType {
    Dense,
    Sparse,
}

pub fn from_json(json: ConfigJson) -> Result<Config> {
    // `transformers` goes by the list alone, and without one only the first layer is dense.
    let json = json.with(json!({ "first_k_dense_replace": 1 })).or(json!({
        "vocab_size": VOCAB_SIZE, "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536,
        "num_hidden_layers": 47, "num_attention_heads": 20, "n_routed_experts": 64, "routed_scaling_factor": 1.8,
        "q_lora_rank": 768, "v_head_dim": 256, "qk_nope_head_dim": 192, "n_group": 1, "topk_group": 1,
        "num_experts_per_tok": 4, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5,
    }));
    let types = json.read::<Glm>()?.mlp_layer_types;
    let listed =
        types.map(|types| Vec::from_iter(types.iter().map(|kind| *kind == MlpType::Sparse)));
    let config = deepseek::with_sparse_layers(json, listed.as_deref())?;
    if let Some(listed) = listed.filter(|listed| listed.len() != config.layers.len()) {
        bail!(
            "\"mlp_layer_types\" has {} entries for {} layers",
            listed.len(),
            config.layers.len()
        );
    }
    Ok(config)
}
