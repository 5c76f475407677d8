//! ModernBERT: a norm in front of each block, a gated MLP, and local and global layers, each with their own RoPE.

use super::{Encoder, EncoderConfig, Family, Layer, Mlp, activation};
use crate::checkpoint::keys::{count, flag, list, real};
use crate::models::blocks::{FeedForward, FeedForwardConfig, Residual};
use crate::models::config::json::{ConfigJson, LayerType, windows_by_type};
use crate::models::config::{MAX_LAYERS, gguf::GgufConfig};
use crate::models::tensors::{Bias, Naming, Tensors};
use crate::models::top::{Pooling, Stage};
use crate::{Activation, Embedding, RopeConfig, RopeTable, gguf::Value};
use candle_core::{Result, bail};
use serde_json::json;

/// In a folder, and in GGUF.
pub const NAMES: [&str; 2] = ["modernbert", "modern-bert"];

const GGUF_NAMES: [(&str, &str); 9] = [
    ("model.embeddings.tok_embeddings", "token_embd"),
    ("model.embeddings.norm", "token_embd_norm"),
    ("model.final_norm", "output_norm"),
    ("attn.Wqkv", "attn_qkv"),
    ("attn.Wo", "attn_output"),
    ("mlp_norm", "ffn_norm"),
    ("head.dense", "cls"),
    ("head.norm", "cls.norm"),
    ("classifier", "cls.output"),
];

#[derive(Clone, Debug)]
pub struct ModernBert {
    /// Of each layer, how many keys a query sees in either direction, its own included.
    windows: Vec<Option<usize>>,
    /// Of the global layers, and of the local ones.
    thetas: [f64; 2],
    pub norm_bias: Bias,
    attention_bias: Bias,
    classifier: (Pooling, Activation, Bias),
}

/// Of every so many layers, the first is global.
fn locals(layers: usize, every: usize) -> impl Iterator<Item = bool> {
    (0..layers.min(MAX_LAYERS)).map(move |layer| !layer.is_multiple_of(every))
}

fn layer_type(is_local: bool) -> LayerType {
    if is_local { LayerType::SlidingAttention } else { LayerType::FullAttention }
}

pub fn from_json(json: ConfigJson) -> Result<EncoderConfig> {
    #[derive(serde::Deserialize)]
    struct Keys {
        vocab_size: usize,
        hidden_size: usize,
        intermediate_size: usize,
        num_hidden_layers: usize,
        num_attention_heads: usize,
        max_position_embeddings: usize,
        hidden_activation: String,
        norm_eps: f64,
        norm_bias: bool,
        attention_bias: bool,
        mlp_bias: bool,
        local_attention: usize,
        global_attn_every_n_layers: usize,
        layer_types: Option<Vec<LayerType>>,
        global_rope_theta: f64,
        local_rope_theta: Option<f64>,
        #[serde(default)]
        rope_parameters: serde_json::Value,
        rope_scaling: Option<serde_json::Value>,
        classifier_pooling: String,
        classifier_activation: String,
        classifier_bias: bool,
    }
    let json = json.or(json!({
        "vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
        "num_attention_heads": 12, "max_position_embeddings": 8192, "hidden_activation": "gelu", "norm_eps": 1e-5,
        "norm_bias": false, "attention_bias": false, "mlp_bias": false, "local_attention": 128,
        "global_attn_every_n_layers": 3, "global_rope_theta": 160_000, "local_rope_theta": 10_000,
        "classifier_pooling": "cls", "classifier_activation": "gelu", "classifier_bias": false,
    }));
    let keys: Keys = json.read()?;
    let ropes = ["full_attention", "sliding_attention"].map(|kind| &keys.rope_parameters[kind]);
    let is_scaled =
        |rope: &&serde_json::Value| rope.get("rope_type").is_some_and(|t| t != "default");
    if keys.rope_scaling.is_some() || ropes.iter().any(is_scaled) {
        bail!("ModernBERT is supported only with the RoPE type default");
    }
    if keys.mlp_bias {
        bail!("\"mlp_bias\" is true, which is not supported");
    }
    let pooling = match &*keys.classifier_pooling {
        "cls" => Pooling::First,
        "mean" => Pooling::Mean,
        other => bail!("the \"classifier_pooling\" {other} is not supported, only cls and mean"),
    };
    let layers = keys.num_hidden_layers;
    let patterned = || locals(layers, keys.global_attn_every_n_layers).map(layer_type).collect();
    let types = keys.layer_types.unwrap_or_else(patterned);
    let own = ModernBert {
        windows: windows_by_type(&types, layers, Some(keys.local_attention / 2 + 1))?,
        thetas: [
            ropes[0]["rope_theta"].as_f64().unwrap_or(keys.global_rope_theta),
            (ropes[1]["rope_theta"].as_f64().or(keys.local_rope_theta))
                .unwrap_or(keys.global_rope_theta),
        ],
        norm_bias: keys.norm_bias.into(),
        attention_bias: keys.attention_bias.into(),
        classifier: (
            pooling,
            activation(&keys.classifier_activation)?,
            keys.classifier_bias.into(),
        ),
    };
    Ok(EncoderConfig {
        vocab: keys.vocab_size,
        hidden: keys.hidden_size,
        context: keys.max_position_embeddings,
        heads: keys.num_attention_heads,
        layers,
        width: keys.intermediate_size,
        eps: keys.norm_eps,
        activation: activation(&keys.hidden_activation)?,
        family: Family::ModernBert(own.into()),
    })
}

pub fn from_gguf(file: &GgufConfig, layers: usize) -> Result<ModernBert> {
    let keys = file.keys();
    let window = keys.get("attention.sliding_window", count)?.filter(|&keys| keys > 0);
    let pattern = |key: &Value| match key {
        Value::Array(_) => list(flag)(key),
        _ => count(key).map(|every| locals(layers, every).collect()),
    };
    let pattern = keys.get("attention.sliding_window_pattern", pattern)?;
    let pattern = pattern.unwrap_or_else(|| locals(layers, 3).collect());
    let types = Vec::from_iter(pattern.iter().map(|&local| layer_type(local && window.is_some())));
    let theta = |key| keys.get(key, real).map(|theta| theta.unwrap_or(10_000.));
    let pooling = keys.get("classifier.pooling_type", count)?.and_then(Pooling::of_gguf);
    Ok(ModernBert {
        windows: windows_by_type(&types, layers, window.map(|keys| keys / 2 + 1))?,
        thetas: [theta("rope.freq_base")?, theta("rope.freq_base_swa")?],
        norm_bias: Bias::IfStored,
        attention_bias: Bias::IfStored,
        classifier: (
            pooling.unwrap_or(Pooling::Mean),
            activation(file.word("classifier.activation")?.unwrap_or("gelu"))?,
            Bias::IfStored,
        ),
    })
}

fn spell(from: &mut Tensors) {
    if from.naming == Naming::Gguf {
        return from.rename_first(&GGUF_NAMES);
    }
    let prefix = if from.has("model.final_norm") { "model." } else { "" };
    from.rename_first(&[("gate_up_proj", "Wi"), ("down_proj", "Wo"), ("model.", prefix)]);
    // This is the head for pretraining.
    from.skip_module("decoder");
}

impl ModernBert {
    pub fn load(
        &self,
        config: &EncoderConfig,
        context: usize,
        from: &mut Tensors,
    ) -> Result<Encoder> {
        spell(from);
        let &EncoderConfig { vocab, hidden, heads, width, activation, .. } = config;
        let words = from.matrix("model.embeddings.tok_embeddings", [vocab, hidden])?;
        let rope =
            |theta| RopeTable::new(&RopeConfig::new(hidden / heads, theta), context, from.device);
        let ropes = [rope(self.thetas[0])?, rope(self.thetas[1])?];
        let gated = FeedForwardConfig { width, activation, joined: true, bias: Bias::No };
        let mut layers = Vec::new();
        for (index, &window) in self.windows.iter().enumerate() {
            let at = |module: &str| format!("model.layers.{index}.{module}");
            let mut linear = |module, rows: usize| {
                from.linear(&[(at(module), rows.into())], hidden, self.attention_bias)
            };
            let (mut qkv, output) = (linear("attn.Wqkv", 3 * hidden)?, linear("attn.Wo", hidden)?);
            // The embeddings' norm serves the first layer.
            if index > 0 {
                qkv = qkv.with_norm(config.norm(&at("attn_norm"), from)?);
            }
            let mut attention = config.attention(qkv, output);
            attention.options = attention.options.sliding_window(window);
            attention.rope = Some(ropes[usize::from(window.is_some())].clone());
            let around = (config.norm(&at("mlp_norm"), from)?, Residual::Scaled(1.));
            let mlp = Mlp::Gated(FeedForward::load(&gated, &at("mlp"), around, from)?.into());
            layers.push(Layer { attention, mlp });
        }
        Ok(Encoder {
            words: Embedding::from_weight(words, from.dtype),
            places: None,
            first_norm: config.norm("model.embeddings.norm", from)?,
            layers,
            last_norm: Some(config.norm("model.final_norm", from)?),
        })
    }

    pub fn load_classifier(
        &self,
        config: &EncoderConfig,
        from: &mut Tensors,
    ) -> Result<(Pooling, Vec<Stage>)> {
        let ((pooling, activation, bias), hidden) = (self.classifier, config.hidden);
        let stages = vec![
            Stage::dense("head.dense", [hidden, hidden], bias, from)?,
            Stage::Activation(activation),
            Stage::Norm(config.norm("head.norm", from)?),
            Stage::dense("classifier", [1, hidden], Bias::Yes, from)?,
        ];
        Ok((pooling, stages))
    }
}
