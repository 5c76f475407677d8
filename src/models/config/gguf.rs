//! What the families' GGUF keys have in common.

use super::Config;
use crate::checkpoint::keys::{Keys, count, flag, list, real};
use crate::checkpoint::{Checkpoint, GgufParts};
use crate::models::blocks::FeedForwardConfig;
use crate::models::blocks::attention::AttentionConfig;
use crate::models::blocks::mixture::MixtureConfig;
use crate::models::blocks::rope::{Beyond, RopeSettings};
use crate::models::tensors::Bias;
use crate::{Activation, RopeConfig, Yarn, gguf::Value};
use candle_core::{DType, Device, Result, bail};
use std::ops::Range;

/// Which columns RoPE pairs. Converting a Llama reorders the rows of Q and K.
#[derive(Clone, Copy, PartialEq)]
pub enum Pairs {
    Halves,
    Neighbours,
}

/// Reads a count that may be given for each layer.
fn at(layer: usize) -> impl Fn(&Value) -> Result<usize> {
    move |value| match value {
        Value::Array(all) => count(all.get(layer).unwrap_or(value)),
        _ => count(value),
    }
}

pub struct GgufConfig<'a> {
    file: &'a mut GgufParts,
    pub architecture: String,
    /// What a family does otherwise, if the file asks for YaRN.
    pub adjust_yarn: Box<dyn Fn(Yarn) -> Yarn>,
}

impl<'a> GgufConfig<'a> {
    pub fn new(file: &'a mut GgufParts) -> Result<Self> {
        let architecture =
            Keys::new(file.metadata(), "general").need("architecture", Value::to_string)?.clone();
        Ok(Self { file, architecture, adjust_yarn: Box::new(|yarn| yarn) })
    }

    pub fn keys(&self) -> Keys<'_> {
        Keys::new(self.file.metadata(), &self.architecture)
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.shape(tensor).is_some()
    }

    pub fn shape(&self, tensor: &str) -> Option<&[usize]> {
        self.file.shape(tensor)
    }

    pub fn vocab_size(&self) -> Result<usize> {
        match self.shape("token_embd.weight") {
            Some(&[vocab, _]) => Ok(vocab),
            _ => bail!("the tensor token_embd.weight is missing, or is no matrix"),
        }
    }

    pub fn word(&self, key: &str) -> Result<Option<&str>> {
        Ok(self.keys().get(key, Value::to_string)?.map(String::as_str))
    }

    pub fn is_assistant(&self) -> bool {
        self.architecture == "gemma4-assistant"
    }

    /// The last layers, which only draft further tokens. An assistant's are all its own model.
    pub fn drafting_layers(&self) -> Result<Range<usize>> {
        let (all, drafting) = (
            self.keys().need("block_count", count)?,
            self.keys().get("nextn_predict_layers", count)?,
        );
        Ok(all.saturating_sub(drafting.filter(|_| !self.is_assistant()).unwrap_or(0))..all)
    }

    /// Whether it has those layers and none of the model's.
    pub fn is_only_head(&self) -> Result<bool> {
        let has_drafting =
            self.keys().get("nextn_predict_layers", count)?.is_some_and(|layers| layers > 0);
        Ok(has_drafting && !self.file.tensor_names().iter().any(|name| name.starts_with("blk.0.")))
    }

    pub fn of_layer(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        self.keys().get(key, at(layer))
    }

    /// A decoder with no scale or window, and with whatever biases are stored. llama.cpp gives Llama
    /// and its relatives no window, whatever their keys say.
    pub fn plain_decoder(&mut self, pairs: Pairs) -> Result<Config> {
        let (mut config, mixture) = (self.dense_decoder(pairs)?, self.mixture()?);
        config.set_experts(|_, _| mixture.clone());
        Ok(config)
    }

    /// The same without the file's [experts](Self::mixture).
    pub fn dense_decoder(&mut self, pairs: Pairs) -> Result<Config> {
        let config = self.decoder_like_first_layer(pairs)?;
        for key in ["feed_forward_length", "attention.head_count", "attention.head_count_kv"] {
            for layer in 1..config.layers.len() {
                if self.of_layer(key, layer)? != self.of_layer(key, 0)? {
                    bail!("{key} differs between the layers, which this family doesn't support");
                }
            }
        }
        Ok(config)
    }

    pub fn decoder_like_first_layer(&mut self, pairs: Pairs) -> Result<Config> {
        let keys = self.keys();
        let mixture = self.mixture()?;
        if keys.get("attention.causal", Value::to_bool)? == Some(false) {
            bail!("attention.causal is false, and only causal models are supported");
        }
        let vocab = self.vocab_size()?;
        let (hidden, heads) =
            (keys.need("embedding_length", count)?, keys.need("attention.head_count", at(0))?);
        let head_dim = keys.get("attention.key_length", count)?.unwrap_or(hidden / heads.max(1));
        let kv_heads = self.of_layer("attention.head_count_kv", 0)?.unwrap_or(heads);
        let context = keys.need("context_length", count)?;
        let eps = keys.need("attention.layer_norm_rms_epsilon", real)?;
        let width = match (keys.get("feed_forward_length", at(0))?, &mixture) {
            (None | Some(0), Some(mixture)) => mixture.width,
            _ => keys.need("feed_forward_length", at(0))?,
        };
        let attention = AttentionConfig::new(heads, kv_heads, head_dim, Bias::IfStored);
        let feed_forward = FeedForwardConfig {
            width,
            activation: Activation::Silu,
            joined: false,
            bias: Bias::IfStored,
        };
        let (sizes, rope) = (
            [vocab, hidden, context, self.drafting_layers()?.start],
            self.rope(pairs, head_dim, context)?,
        );
        let plain = Config::plain(sizes, eps, rope, attention, feed_forward)?;
        Ok(Config { tied_head: true, head_bias: Bias::IfStored, ..plain })
    }

    pub fn mixture(&self) -> Result<Option<MixtureConfig>> {
        let keys = self.keys();
        let Some(experts @ 1..) = keys.get("expert_count", count)? else { return Ok(None) };
        let own_width = keys.get("expert_feed_forward_length", at(0))?.filter(|&width| width > 0);
        let width = own_width.map_or_else(|| keys.need("feed_forward_length", at(0)), Ok)?;
        let mut mixture =
            MixtureConfig::new(experts, keys.need("expert_used_count", count)?, width);
        // Zero stands for none.
        let scale = keys.get("expert_weights_scale", real)?.filter(|&scale| scale != 0.);
        mixture.router = mixture.router.scale(scale.unwrap_or(1.) as f32);
        mixture.shared_width = keys.get("expert_shared_feed_forward_length", count)?.unwrap_or(0);
        Ok(Some(mixture))
    }

    /// Each layer's sliding window. Unless the file says otherwise, the last of `every` layers has none.
    pub fn windows(&self, layers: usize, every: usize) -> Result<Vec<Option<usize>>> {
        let window = self.keys().get("attention.sliding_window", count)?.filter(|&keys| keys > 0);
        let pattern = |key: &Value| match key {
            Value::Array(_) => list(flag)(key),
            _ => count(key)
                .map(|every| Vec::from_iter((1..=layers).map(|n| !n.is_multiple_of(every)))),
        };
        let locals = self.keys().get("attention.sliding_window_pattern", pattern)?;
        let locals = locals.map_or_else(|| pattern(&Value::U64(every as u64)), Ok)?;
        if locals.len() != layers {
            bail!(
                "attention.sliding_window_pattern has {} entries for {layers} layers",
                locals.len()
            );
        }
        Ok(locals.iter().map(|&local| window.filter(|_| local)).collect())
    }

    fn divisors(&mut self, name: &str) -> Result<Option<Vec<f64>>> {
        let shape = self.file.shape(name).map(<[usize]>::to_vec);
        let read = |shape: Vec<usize>| {
            self.file.dense(name, &shape, DType::F64, &Device::Cpu)?.flatten_all()?.to_vec1()
        };
        shape.map(read).transpose()
    }

    fn rope(&mut self, pairs: Pairs, head_dim: usize, context: usize) -> Result<RopeSettings> {
        let short =
            self.divisors("rope_freqs.weight")?.or(self.divisors("rope_factors_short.weight")?);
        let (long, keys) = (self.divisors("rope_factors_long.weight")?, self.keys());
        let dim = keys.get("rope.dimension_count", count)?.unwrap_or(head_dim);
        let plain = RopeConfig::new(dim, keys.get("rope.freq_base", real)?.unwrap_or(10_000.))
            .times(keys.get("rope.scaling.attn_factor", real)?.unwrap_or(1.));
        let plain = if pairs == Pairs::Neighbours { plain.interleaved() } else { plain };
        let kind = self.word("rope.scaling.type")?.unwrap_or("linear");
        let factor =
            keys.get("rope.scaling.factor", real)?.or(keys.get("rope.scale_linear", real)?);
        let factor = factor.filter(|&factor| factor != 0. && kind != "none").unwrap_or(1.);
        let original = keys.get("rope.scaling.original_context_length", count)?;
        let original = original.filter(|&len| len > 0).unwrap_or(context);

        let scaled = |divisors: Option<Vec<f64>>| match (kind, divisors) {
            ("none" | "linear" | "longrope", None) => Ok(plain.clone().linear(factor)),
            ("none" | "linear" | "longrope", Some(divisors)) => Ok(plain
                .clone()
                .divisors(divisors.iter().map(|divisor| divisor * factor).collect())),
            ("yarn", None) => {
                Ok(plain.clone().yarn((self.adjust_yarn)(Yarn::new(factor, original))))
            }
            ("yarn", Some(_)) => {
                bail!("YaRN together with a tensor of RoPE factors is not supported")
            }
            (other, _) => bail!(
                "the RoPE type {other} is not supported, only none, linear, yarn and longrope"
            ),
        };
        let long = long.map(|long| scaled(Some(long))).transpose()?;
        Ok(RopeSettings {
            base: scaled(short)?,
            beyond: long.map(|long| (original, Beyond::Long(long))),
        })
    }
}
