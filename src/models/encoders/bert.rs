//! BERT, and RoBERTa and XLM-RoBERTa, which count their positions from the padding token's number on.

use super::{Encoder, EncoderConfig, Family, Layer, Mlp, Places, activation};
use crate::models::config::{gguf::GgufConfig, json::ConfigJson};
use crate::models::tensors::{Bias, Naming, Tensors};
use crate::models::top::Stage;
use crate::{Embedding, Weight};
use candle_core::{DType, Device, Result, Tensor, bail};
use serde_json::json;

pub const NAMES: [&str; 4] = ["bert", "roberta", "xlm-roberta", "camembert"];

const GGUF_NAMES: [(&str, &str); 16] = [
    ("model.embeddings.word_embeddings", "token_embd"),
    ("model.embeddings.position_embeddings", "position_embd"),
    ("model.embeddings.token_type_embeddings", "token_types"),
    ("model.embeddings.LayerNorm", "token_embd_norm"),
    ("attention.self.query", "attn_q"),
    ("attention.self.key", "attn_k"),
    ("attention.self.value", "attn_v"),
    ("attention.self.all", "attn_qkv"),
    ("attention.output.dense", "attn_output"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("intermediate.dense", "ffn_up"),
    ("output.dense", "ffn_down"),
    ("output.LayerNorm", "layer_output_norm"),
    ("model.pooler.dense", "cls"),
    ("classifier.dense", "cls"),
    ("classifier.out_proj", "cls.output"),
];

#[derive(Clone, Debug)]
pub struct Bert {
    types: usize,
    /// RoBERTa's padding token, from whose number its positions are counted. BERT counts from zero.
    padding: Option<u32>,
}

pub fn from_json(json: ConfigJson) -> Result<EncoderConfig> {
    #[derive(serde::Deserialize)]
    struct Keys {
        vocab_size: usize,
        type_vocab_size: usize,
        hidden_size: usize,
        intermediate_size: usize,
        num_hidden_layers: usize,
        num_attention_heads: usize,
        max_position_embeddings: usize,
        hidden_act: String,
        layer_norm_eps: f64,
        pad_token_id: Option<u16>,
        position_embedding_type: Option<String>,
        #[serde(default)]
        is_decoder: bool,
    }
    let family = json.model_type()?;
    let json = json.or(json!({
        "vocab_size": if family == "roberta" { 50265 } else { 30522 }, "type_vocab_size": 2, "hidden_size": 768,
        "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "max_position_embeddings": 512, "hidden_act": "gelu", "layer_norm_eps": 1e-12,
    }));
    let keys: Keys = json.read()?;
    if let Some(kind) = keys.position_embedding_type.filter(|kind| kind != "absolute") {
        bail!("the \"position_embedding_type\" {kind} is not supported, only absolute");
    }
    if keys.is_decoder {
        bail!("\"is_decoder\" is true, which is not supported");
    }
    let padding = (family != "bert").then_some(keys.pad_token_id.unwrap_or(1).into());
    let own = Bert { types: keys.type_vocab_size, padding };
    Ok(EncoderConfig {
        vocab: keys.vocab_size,
        hidden: keys.hidden_size,
        context: keys.max_position_embeddings.saturating_sub(own.unused_positions()),
        heads: keys.num_attention_heads,
        layers: keys.num_hidden_layers,
        width: keys.intermediate_size,
        eps: keys.layer_norm_eps,
        activation: activation(&keys.hidden_act)?,
        family: Family::Bert(own),
    })
}

/// llama.cpp's converter drops RoBERTa's first positions, so that all count from zero.
pub fn from_gguf(file: &GgufConfig) -> Bert {
    let types = file.shape("token_types.weight").map(|shape| shape.iter().rev().skip(1).product());
    Bert { types: types.unwrap_or(0), padding: None }
}

fn spell(from: &mut Tensors) {
    if from.naming == Naming::Gguf {
        return from.rename_first(&GGUF_NAMES);
    }
    let prefixes = ["bert.", "roberta."].into_iter();
    let mut stored = prefixes.filter(|at| from.has(&format!("{at}embeddings.word_embeddings")));
    let prefix = stored.next().unwrap_or_default();
    from.rename_first(&[("model.layers", "model.encoder.layer"), ("model.", prefix)]);
    if from.mentions("LayerNorm.gamma") {
        from.rename_first(&[("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")]);
    }
    // These are RoBERTa's head for pretraining, and a range of numbers that old versions saved.
    from.skip(|name| name.starts_with("lm_head.") || name.ends_with(".position_ids"));
}

impl Bert {
    fn unused_positions(&self) -> usize {
        self.padding.map_or(0, |padding| padding as usize + 1)
    }

    pub fn load(&self, config: &EncoderConfig, from: &mut Tensors) -> Result<Encoder> {
        spell(from);
        let words =
            from.matrix("model.embeddings.word_embeddings", [config.vocab, config.hidden])?;
        Ok(Encoder {
            words: Embedding::from_weight(words, from.dtype),
            places: Some(self.places(config, from)?),
            first_norm: config.norm("model.embeddings.LayerNorm", from)?,
            layers: (0..config.layers).map(|i| layer(config, i, from)).collect::<Result<_>>()?,
            last_norm: None,
        })
    }

    fn places(&self, config: &EncoderConfig, from: &mut Tensors) -> Result<Places> {
        let per_type = config.context + self.unused_positions();
        let mut table = |kind: &str, rows: usize| {
            let name = format!("model.embeddings.{kind}_embeddings.weight");
            from.dense(&name, &[rows, config.hidden], DType::F32, &Device::Cpu)
        };
        let mut sums = table("position", per_type)?;
        if self.types > 0 {
            let types = table("token_type", self.types)?;
            let of_type = |index| sums.broadcast_add(&types.get(index)?);
            sums =
                Tensor::cat(&(0..self.types.min(2)).map(of_type).collect::<Result<Vec<_>>>()?, 0)?;
        }
        let table = Weight::dense(sums.to_dtype(from.dtype)?.to_device(from.device)?)?;
        Ok(Places { table, per_type, padding: self.padding })
    }
}

fn layer(config: &EncoderConfig, index: usize, from: &mut Tensors) -> Result<Layer> {
    let (&EncoderConfig { hidden, width, .. }, at) =
        (config, |module: &str| format!("model.layers.{index}.{module}"));
    let qkv = match from.has(&at("attention.self.all")) {
        true => vec![(at("attention.self.all"), (3 * hidden).into())],
        false => ["query", "key", "value"]
            .map(|part| (at(&format!("attention.self.{part}")), hidden.into()))
            .into(),
    };
    let qkv = from.linear(&qkv, hidden, Bias::Yes)?;
    let mut linear = |module, [rows, columns]: [usize; 2]| {
        from.linear(&[(at(module), rows.into())], columns, Bias::Yes)
    };
    let attention = config.attention(qkv, linear("attention.output.dense", [hidden, hidden])?);
    let up = linear("intermediate.dense", [width, hidden])?.with_activation(config.activation);
    let down = linear("output.dense", [hidden, width])?;
    let [before, after] =
        ["attention.output.LayerNorm", "output.LayerNorm"].map(|norm| config.norm(&at(norm), from));
    Ok(Layer { attention, mlp: Mlp::NormsAfter(([up, down], [before?, after?]).into()) })
}

/// BERT calls the first of its two layers the pooler, and RoBERTa has both in its classifier.
pub fn load_classifier(config: &EncoderConfig, from: &mut Tensors) -> Result<Vec<Stage>> {
    let [first, last] = match from.has("classifier.out_proj") {
        true => ["classifier.dense", "classifier.out_proj"],
        false => ["model.pooler.dense", "classifier"],
    };
    if from.naming == Naming::Gguf && !from.has(first) {
        bail!(
            "the file lacks the tensor cls.weight, without which the scores are wrong. llama.cpp's converter \
             drops BERT's pooler, so use the model's folder"
        );
    }
    let hidden = config.hidden;
    Ok(vec![
        Stage::dense(first, [hidden, hidden], Bias::Yes, from)?,
        Stage::Tanh,
        Stage::dense(last, [1, hidden], Bias::Yes, from)?,
    ])
}
