//! What the families' `config.json` files have in common.

use super::Config;
use super::rope_json::{Partial, RopeJson};
use crate::Activation;
use crate::models::blocks::FeedForwardConfig;
use crate::models::blocks::attention::AttentionConfig;
use crate::models::blocks::rope::RopeSettings;
use crate::models::tensors::Bias;
use candle_core::{Error, Result, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

/// Reads a serde type. An error names its key.
pub fn parse<T: DeserializeOwned>(json: &Value) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let problem = error.inner().to_string();
        Error::Msg(match problem.strip_prefix("missing field ") {
            Some(key) => format!("{} is missing", key.replace('`', "\"")),
            None => format!("\"{}\" is wrong: {problem}", error.path()),
        })
    })
}

pub fn end_tokens(json: &Value) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    struct Ends {
        eos_token_id: Vec<u32>,
    }
    let own = &json["eos_token_id"];
    let listed = match if own.is_null() { &json["text_config"]["eos_token_id"] } else { own } {
        Value::Null => json!([]),
        list @ Value::Array(_) => list.clone(),
        one => json!([one]),
    };
    Ok(parse::<Ends>(&json!({ "eos_token_id": listed }))?.eos_token_id)
}

/// Of a `generation_config.json`.
pub fn suppressed_tokens(json: &Value) -> Result<Vec<usize>> {
    #[derive(Deserialize)]
    struct Suppressed {
        suppress_tokens: Option<Vec<usize>>,
    }
    Ok(parse::<Option<Suppressed>>(json)?.and_then(|keys| keys.suppress_tokens).unwrap_or_default())
}

/// A key that is absent has its family's default. One that is `null` has no value.
#[derive(Clone)]
pub struct ConfigJson(Map<String, Value>);

#[derive(Deserialize)]
struct Common {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: String,
    rms_norm_eps: f64,
    #[serde(default)]
    tie_word_embeddings: bool,
    is_causal: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl ConfigJson {
    pub fn new(json: Value) -> Result<Self> {
        let Value::Object(keys) = json else { bail!("expected a JSON object") };
        Ok(Self(keys))
    }

    pub fn model_type(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Named {
            model_type: String,
        }
        Ok(self.read::<Named>()?.model_type)
    }

    /// Defaults that were given earlier stand.
    pub fn or(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// Replaces some keys.
    pub fn with(mut self, keys: Value) -> Self {
        self.0.extend(keys.as_object().cloned().unwrap_or_default());
        self
    }

    /// The text model of a multimodal one.
    pub fn text_config(mut self) -> Result<Self> {
        Self::new(self.0.remove("text_config").filter(|text| !text.is_null()).unwrap_or(json!({})))
    }

    /// The same, where the outer config says whether the head is tied.
    pub fn text_config_with_outer_tie(self) -> Result<Self> {
        #[derive(Deserialize)]
        struct Outer {
            tie_word_embeddings: Option<bool>,
        }
        let tied = self.read::<Outer>()?.tie_word_embeddings == Some(true);
        let text = self.text_config()?;
        Ok(if tied { text.with(json!({ "tie_word_embeddings": true })) } else { text })
    }

    pub fn rope(&self, head_dim: usize) -> Result<RopeSettings> {
        Ok(self.read::<RopeJson>()?.settings(head_dim, Partial::No)?.0)
    }

    /// For a file in which `null` asks for the default.
    #[cfg(feature = "vision")]
    pub fn without_nulls(mut self) -> Self {
        self.0.retain(|_, value| !value.is_null());
        self
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        parse(&self.0.clone().into_iter().filter(|(_, value)| !value.is_null()).collect())
    }

    /// A decoder with no bias, window or scale. What its family gave no default for has Llama's.
    pub fn plain_decoder(self, partial: Partial) -> Result<Config> {
        let json = self.or(json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048,
        }));
        let common: Common = json.read()?;
        if common.is_causal == Some(false) {
            bail!("\"is_causal\" is false, and only causal models are supported");
        }
        let activation = match &*common.hidden_act {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "gelu_pytorch_tanh" | "gelu_new" => Activation::GeluPytorchTanh,
            other => bail!("the activation {other} is not supported, only silu and gelu"),
        };
        let (hidden, heads) = (common.hidden_size, common.num_attention_heads);
        let head_dim = common.head_dim.unwrap_or(hidden / heads.max(1));
        let (rope, context) = json.read::<RopeJson>()?.settings(head_dim, partial)?;
        let attention = AttentionConfig::new(
            heads,
            common.num_key_value_heads.unwrap_or(heads),
            head_dim,
            Bias::No,
        );
        let feed_forward = FeedForwardConfig {
            width: common.intermediate_size,
            activation,
            joined: false,
            bias: Bias::No,
        };
        let sizes = [common.vocab_size, hidden, context, common.num_hidden_layers];
        let plain = Config::plain(sizes, common.rms_norm_eps, rope, attention, feed_forward)?;
        Ok(Config { tied_head: common.tie_word_embeddings, ..plain })
    }
}

/// Gives `window` to the layers that `layer_types` marks as sliding.
pub fn windows_by_type(
    types: &[LayerType],
    layers: usize,
    window: Option<usize>,
) -> Result<Vec<Option<usize>>> {
    if types.len() != layers {
        bail!("\"layer_types\" has {} entries for {layers} layers", types.len());
    }
    let of_layer = |kind: &LayerType| match (kind, window) {
        (LayerType::FullAttention, _) => Ok(None),
        (_, None) => {
            bail!("\"layer_types\" has sliding layers, and no \"sliding_window\" is in use")
        }
        _ => Ok(window),
    };
    types.iter().map(of_layer).collect()
}

/// Of every `pattern` layers, the last is global.
pub fn patterned(layers: usize, pattern: usize) -> Vec<LayerType> {
    let is_global = |layer: usize| layer.is_multiple_of(pattern);
    (1..=layers)
        .map(|n| if is_global(n) { LayerType::FullAttention } else { LayerType::SlidingAttention })
        .collect()
}
