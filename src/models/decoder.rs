//! The dense, pre-norm decoder that Llama and its relatives share.
//!
//! There is no batch dimension and no mask. A step's tokens, from however many sequences, are the
//! rows of one matrix, and the step knows whose they are.

use super::blocks::{Attention, AttentionConfig, FeedForward, FeedForwardConfig, scaled};
use super::rope::{Rope, RopeSettings};
use super::tensors::{Bias, Tensors};
use crate::engine::{Model, ModelInfo};
use crate::{CacheConfig, Embedding, Linear, Step};
use candle_core::{Module, Result, Tensor, bail};

/// More than any real model has, and few enough to make a list of.
const MAX_LAYERS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Config {
    pub vocab: usize,
    pub hidden: usize,
    pub context: usize,
    pub norm_eps: f64,
    pub attention: AttentionConfig,
    pub feed_forward: FeedForwardConfig,
    /// One entry for each layer: its sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    pub rope: RopeSettings,
    /// Whether the embedding and the head stand in for each other where only one is stored.
    pub tied_head: bool,
    pub head_bias: Bias,
    pub scales: Scales,
}

/// What the embeddings, each block's output and the logits are multiplied by.
#[derive(Clone, Copy, Debug)]
pub struct Scales {
    pub embedding: f64,
    pub residual: f64,
    pub logits: f64,
}

impl Scales {
    pub const NONE: Self = Self { embedding: 1., residual: 1., logits: 1. };
}

pub fn without_windows(layers: usize) -> Result<Vec<Option<usize>>> {
    if !(1..=MAX_LAYERS).contains(&layers) {
        bail!("the model has {layers} layers, expected 1 to {MAX_LAYERS}");
    }
    Ok(vec![None; layers])
}

impl Config {
    pub fn checked(self) -> Result<Self> {
        let AttentionConfig { heads, kv_heads, head_dim, scale, .. } = self.attention;
        for (size, name) in [
            (self.vocab, "vocabulary size"),
            (self.hidden, "hidden size"),
            (self.feed_forward.width, "intermediate size"),
            (heads, "head count"),
            (kv_heads, "KV head count"),
            (head_dim, "head size"),
            (self.context.min(1), "context"),
            (self.windows.iter().flatten().min().map_or(1, |&keys| keys.min(1)), "sliding window"),
        ] {
            if !(1..1 << 30).contains(&size) {
                bail!("the model's {name} is {size}");
            }
        }
        if !heads.is_multiple_of(kv_heads) {
            bail!("the model's {heads} heads are not a multiple of its {kv_heads} KV heads");
        }
        if self.rope.dim() > head_dim {
            bail!("RoPE rotates {} columns of heads that have {head_dim}", self.rope.dim());
        }
        let Scales { embedding, residual, logits } = self.scales;
        for (number, name) in [
            (self.norm_eps, "norm's epsilon"),
            (scale.unwrap_or(1.), "attention scale"),
            (embedding, "embedding scale"),
            (residual, "residual scale"),
            (logits, "logits' scale"),
        ] {
            if !(0. ..=f32::MAX.into()).contains(&number) {
                bail!("the model's {name} is {number}");
            }
        }
        Ok(self)
    }
}

/// A [loaded](super::Pretrained::load) model, for an [`Engine`](crate::engine::Engine).
#[derive(Debug)]
pub struct Decoder {
    embedding: Embedding,
    layers: Vec<(Attention, FeedForward)>,
    /// With the final norm.
    head: Linear,
    rope: Rope,
    scales: Scales,
    info: ModelInfo,
}

impl Model for Decoder {
    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        let (rotation, scales) = (self.rope.for_step(step)?, self.scales);
        let mut hidden = scaled(self.embedding.forward(step.token_ids()?)?, scales.embedding)?;
        for (attention, feed_forward) in &self.layers {
            hidden = attention.add_to(&hidden, scales.residual, step, &rotation)?;
            hidden = feed_forward.add_to(&hidden, scales.residual)?;
        }
        scaled(self.head.forward(&step.last_tokens(&hidden)?)?, scales.logits)
    }
}

impl Decoder {
    pub(super) fn load(config: &Config, end_tokens: Vec<u32>, from: &mut Tensors) -> Result<Self> {
        let &Config { vocab, hidden, context, norm_eps, ref attention, .. } = config;
        let (dtype, device) = (from.dtype, from.device.clone());
        let rope = Rope::new(&config.rope, context, &device)?;

        let [input, output] = ["model.embed_tokens", "lm_head"];
        let only_head = config.tied_head && from.has(output) && !from.has(input);
        let embedding = from.matrix(if only_head { output } else { input }, [vocab, hidden])?;
        let head = match config.tied_head && (only_head || !from.has(output)) {
            true => embedding.clone(),
            false => from.matrix(output, [vocab, hidden])?,
        };
        let head = Linear::new(head)
            .with_bias(from.bias(output, vocab, config.head_bias)?)
            .with_norm(from.norm("model.norm", hidden, norm_eps)?);

        let layer = |(index, &window)| {
            let prefix = format!("model.layers.{index}");
            let mut norm = |name| from.norm(&format!("{prefix}.{name}"), hidden, norm_eps);
            let (first, second) = (norm("input_layernorm")?, norm("post_attention_layernorm")?);
            Ok((
                Attention::load(
                    attention,
                    &format!("{prefix}.self_attn"),
                    first,
                    (index, window),
                    from,
                )?,
                FeedForward::load(&config.feed_forward, &format!("{prefix}.mlp"), second, from)?,
            ))
        };
        let layers = config.windows.iter().enumerate().map(layer).collect::<Result<Vec<_>>>()?;

        let cache = CacheConfig::gqa(layers.len(), attention.kv_heads, attention.head_dim);
        let mut info = ModelInfo::new(cache, vocab, context, dtype, &device).end_tokens(end_tokens);
        info.rescaling = config.rope.rescaling();
        let embedding = Embedding::from_weight(embedding, dtype);
        Ok(Self { embedding, layers, head, rope, scales: config.scales, info })
    }
}
