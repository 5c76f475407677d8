//! A model that is read for its hidden states: an encoder, or a decoder without its head.

use super::config::{gguf::GgufConfig, json::ConfigJson};
use super::encoders::{Encoder, EncoderConfig};
use super::shard::Shard;
use super::tensors::{Naming, Tensors};
use super::top::{Pooling, Stage};
use super::{Decoder, Pretrained};
use crate::checkpoint::{GgufParts, Source};
use crate::files::cannot;
use crate::{Linear, Quantization, safetensors::Safetensors, text::Tokenizer};
use candle_core::{DType, Device, Result, bail};
use serde_json::Value;
use std::path::Path;

/// The decoder families that can embed or rerank. They neither scale nor cap their logits, so two rows of the head
/// give a score.
const DECODERS: [&str; 4] = ["qwen3", "qwen2", "llama", "mistral"];

/// What the model's own weights have on top of its hidden states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    None,
    /// Layers that give one score.
    Classifier,
    /// The first token's logit, less that of any second one.
    Logits(u32, Option<u32>),
}

pub enum Backbone {
    Encoder(Box<Encoder>),
    Decoder(Box<Decoder>),
}

/// A [`Head`] as it is loaded.
pub type Top = Option<(Pooling, Vec<Stage>)>;

/// How to load, besides the dtype and the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rounding {
    pub quantization: Option<Quantization>,
    pub rounds_activations: bool,
}

pub enum Unloaded {
    Encoder(Box<(EncoderConfig, Source)>),
    Decoder(Box<Pretrained>),
}

/// Whether a family is one of encoders. Any other that cannot embed is refused.
fn is_encoder(family: &str) -> Result<bool> {
    if !EncoderConfig::has_family(family) && !DECODERS.contains(&family) {
        bail!(
            "the architecture {family} is not supported for embedding or reranking, only BERT, RoBERTa, \
             XLM-RoBERTa, ModernBERT, Qwen2, Qwen3, Llama and Mistral"
        );
    }
    Ok(EncoderConfig::has_family(family))
}

impl Unloaded {
    /// From a `config.json` alone. It is `None` for a decoder.
    pub fn encoder_config(json: &Value) -> Result<Option<EncoderConfig>> {
        let json = ConfigJson::new(json.clone())?;
        is_encoder(&json.model_type()?)?.then(|| EncoderConfig::from_json(json)).transpose()
    }

    /// `json` is its `config.json`.
    pub fn of_folder(folder: &Path, json: &Value) -> Result<(Self, Tokenizer)> {
        let failure = |error| cannot("use", &folder.join("config.json"), error);
        match Self::encoder_config(json).map_err(failure)? {
            Some(config) => {
                let weights = Source::Folder(Safetensors::open(folder)?);
                Ok((Self::Encoder((config, weights).into()), Tokenizer::of_folder(folder)?))
            }
            None => Self::of_decoder(folder),
        }
    }

    pub fn of_gguf(path: &Path, mut file: GgufParts) -> Result<(Self, Tokenizer)> {
        let mut describe = || {
            let file = GgufConfig::new(&mut file)?;
            is_encoder(&file.architecture)?.then(|| EncoderConfig::from_gguf(&file)).transpose()
        };
        match describe().map_err(|error| cannot("use", path, error))? {
            Some(config) => {
                let tokenizer = Tokenizer::of_gguf(&file)?;
                Ok((Self::Encoder((config, Source::Gguf(file)).into()), tokenizer))
            }
            None => Self::of_decoder(path),
        }
    }

    fn of_decoder(path: &Path) -> Result<(Self, Tokenizer)> {
        let decoder = Pretrained::open(path)?;
        decoder.tokenizer().map(|tokenizer| (Self::Decoder(decoder.into()), tokenizer))
    }

    /// The size of its vocabulary, the width of its hidden states, and the most tokens that it takes.
    pub fn sizes(&self) -> [usize; 3] {
        match self {
            Self::Encoder(parts) => [parts.0.vocab, parts.0.hidden, parts.0.context],
            Self::Decoder(model) => [model.vocab_size(), model.hidden_size(), model.context()],
        }
    }

    pub fn load(
        self,
        (head, context): (Head, usize),
        Rounding { quantization, rounds_activations }: Rounding,
        dtype: DType,
        device: &Device,
    ) -> Result<(Backbone, Top)> {
        let [vocab, hidden, _] = self.sizes();
        let (config, mut weights) = match self {
            Self::Encoder(parts) => *parts,
            Self::Decoder(model) => {
                let model = model.max_context(context).quantize(quantization);
                let load_head = |from: &mut Tensors| decoder_head(head, [vocab, hidden], from);
                let (decoder, stage) = (model.round_activations(rounds_activations))
                    .load_without_head(dtype, device, load_head)?;
                let top = stage.map(|stage| (Pooling::Last, vec![stage]));
                return Ok((Backbone::Decoder(decoder.into()), top));
            }
        };
        let mut from = Tensors::new(&mut weights, Shard::WHOLE, quantization, dtype, device);
        from.rounds_activations = rounds_activations;
        let encoder = config.load(context, &mut from)?;
        from.load_for_host();
        let top = match head {
            Head::None => None,
            Head::Classifier => Some(config.load_classifier(&mut from)?),
            Head::Logits(..) => bail!("an encoder has no logits to score by"),
        };
        // These are heads for other tasks than this one.
        ["model.pooler", "head", "classifier", "cls"]
            .into_iter()
            .for_each(|top| from.skip_module(top));
        from.check_all_used().map(|()| (Backbone::Encoder(encoder.into()), top))
    }
}

/// Loads the one row that gives a decoder's score, if there is a score, and marks the rest of the head as skipped.
fn decoder_head(
    head: Head,
    [vocab, hidden]: [usize; 2],
    from: &mut Tensors,
) -> Result<Option<Stage>> {
    if from.has("embed_tokens") {
        from.rename_first(&[("model.", "")]);
    }
    let logits = if from.has("lm_head") { "lm_head" } else { "model.embed_tokens" };
    let (module, rows, [first, second]) = match head {
        Head::None => ("score", 1, [None; 2]),
        // llama.cpp's converter keeps the rows for yes and for no.
        Head::Classifier if from.naming == Naming::Gguf => ("cls.output", 2, [Some(0), Some(1)]),
        Head::Classifier => ("score", 1, [Some(0), None]),
        Head::Logits(yes, no) => (logits, vocab, [Some(yes), no]),
    };
    let mut row = |row: Option<u32>| {
        row.map(|row| from.row_on_host(module, [rows, hidden], row as usize)).transpose()
    };
    let weight = match (row(first)?, row(second)?) {
        (Some(yes), Some(no)) => Some((yes - no)?),
        (only, _) => only,
    };
    ["score", "lm_head"].into_iter().for_each(|head| from.skip_module(head));
    if head == Head::Classifier {
        from.skip_module(module);
    }
    Ok(weight.map(|weight| Stage::Dense(Linear::new(weight, None).into())))
}
