//! The pre-norm decoder that Llama and its relatives share.
//!
//! There is no batch dimension and no mask. A step's tokens, from however many sequences, are the
//! rows of one matrix, and the step knows whose they are.

use super::attention::{Attention, AttentionConfig};
use super::blocks::{Ends, FeedForward, FeedForwardConfig, Residual};
use super::delta_net::{DeltaNet, DeltaNetConfig};
use super::rope::{Rope, RopeSettings};
use super::tensors::{Bias, NormConfig, Tensors};
use super::{Blueprint, Network};
use crate::spec::INDEX_LIMIT;
use crate::{CacheConfig, CacheLayout, Step};
use candle_core::{Result, Tensor, bail};

/// More than any real model has, and few enough to make a list of.
const MAX_LAYERS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Config {
    pub vocab: usize,
    pub hidden: usize,
    pub context: usize,
    pub norm: NormConfig,
    pub attention: AttentionConfig,
    pub feed_forward: FeedForwardConfig,
    /// One entry for each layer: its sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    pub rope: RopeSettings,
    /// Whether the embedding and the head stand in for each other where only one is stored.
    pub tied_head: bool,
    pub head_bias: Bias,
    pub scales: Scales,
    pub delta_net: Option<DeltaNetConfig>,
    /// Tells the tensors a family's own names, and what it leaves out.
    pub spell: fn(&mut Tensors),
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

pub fn check_sizes<const N: usize>(sizes: [(usize, &str); N]) -> Result<()> {
    match sizes.iter().find(|(size, _)| !(1..INDEX_LIMIT).contains(size)) {
        Some((size, name)) => bail!("the model's {name} is {size}"),
        None => Ok(()),
    }
}

fn check_factors<const N: usize>(factors: [(f64, &str); N]) -> Result<()> {
    match factors.iter().find(|(factor, _)| !(0. ..=f32::MAX.into()).contains(factor)) {
        Some((factor, name)) => bail!("the model's {name} is {factor}"),
        None => Ok(()),
    }
}

impl Config {
    pub fn attention_of_layers(&self) -> impl Iterator<Item = AttentionConfig> {
        let of_layer = |(cache_layer, &window)| AttentionConfig {
            cache_layer,
            window,
            ..self.attention.clone()
        };
        self.windows.iter().enumerate().map(of_layer)
    }

    pub fn check_ends(&self) -> Result<()> {
        check_sizes([
            (self.vocab, "vocabulary size"),
            (self.hidden, "hidden size"),
            (self.context.min(1), "context"),
        ])?;
        check_factors([
            (self.norm.eps, "norm's epsilon"),
            (self.scales.embedding, "embedding scale"),
            (self.scales.residual, "residual scale"),
            (self.scales.logits, "logits' scale"),
        ])
    }
}

pub fn check_layer(
    attention: &AttentionConfig,
    feed_forward: &FeedForwardConfig,
    rope: &RopeSettings,
) -> Result<()> {
    let &AttentionConfig { heads, kv_heads, head_dim, scale, window, .. } = attention;
    check_sizes([
        (feed_forward.width, "intermediate size"),
        (heads, "head count"),
        (kv_heads, "KV head count"),
        (head_dim, "head size"),
        (window.unwrap_or(1).min(1), "sliding window"),
    ])?;
    if !heads.is_multiple_of(kv_heads) {
        bail!("the model's {heads} heads are not a multiple of its {kv_heads} KV heads");
    }
    if rope.dim() > head_dim {
        bail!("RoPE rotates {} columns of heads that have {head_dim}", rope.dim());
    }
    check_factors([(scale.unwrap_or(1.), "attention scale")])
}

impl Blueprint for Config {
    fn common(&self) -> &Config {
        self
    }

    fn check(&self) -> Result<()> {
        self.check_ends()?;
        self.delta_net.iter().try_for_each(DeltaNetConfig::check)?;
        self.attention_of_layers()
            .try_for_each(|attention| check_layer(&attention, &self.feed_forward, &self.rope))
    }

    fn load(&self, context: usize, from: &mut Tensors) -> Result<Box<dyn Network>> {
        (self.spell)(from);
        let (rope, ends) = (Rope::new(&self.rope, context, from.device)?, Ends::load(self, from)?);
        let (mut layers, mut scales, mut states) = (Vec::new(), Vec::new(), Vec::new());
        for (index, attention) in self.attention_of_layers().enumerate() {
            let name = |module: &str| format!("model.layers.{index}.{module}");
            let mut around = |norm| {
                Result::Ok((
                    from.norm(&name(norm), self.hidden, self.norm)?,
                    Residual::Scaled(self.scales.residual),
                ))
            };
            let (first, second) = (around("input_layernorm")?, around("post_attention_layernorm")?);
            let mixer = match self.delta_net.as_ref().filter(|config| config.in_layer[index]) {
                Some(config) => {
                    let layer =
                        DeltaNet::load(config, &name("linear_attn"), first, states.len(), from)?;
                    states.extend(layer.core.state_shapes());
                    Mixer::DeltaNet(layer)
                }
                None => {
                    let config = AttentionConfig { cache_layer: scales.len(), ..attention };
                    let layer =
                        Attention::load(&config, &name("self_attn"), first, self.norm, from)?;
                    scales.push(layer.cache_scales);
                    Mixer::Attention(layer)
                }
            };
            layers
                .push((mixer, FeedForward::load(&self.feed_forward, &name("mlp"), second, from)?));
        }
        // Blocks name the prefixes, so there is a layer of them even if none attends.
        scales.resize(scales.len().max(1), [1.; 2]);
        let cache =
            CacheConfig::gqa(scales.len(), self.attention.kv_heads, self.attention.head_dim);
        let cache = CacheLayout::from(cache).fp8_scales(scales).states(states);
        Ok(Box::new(Llama { ends, layers, rope, cache }))
    }
}

/// What carries earlier tokens into a layer.
#[derive(Debug)]
enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

#[derive(Debug)]
struct Llama {
    ends: Ends,
    layers: Vec<(Mixer, FeedForward)>,
    rope: Rope,
    cache: CacheLayout,
}

impl Network for Llama {
    fn cache(&self) -> CacheLayout {
        self.cache.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        let (rotation, mut hidden) = (self.rope.for_step(step)?, self.ends.embed(step)?.into());
        for (mixer, feed_forward) in &self.layers {
            hidden = feed_forward.add_to(match mixer {
                Mixer::Attention(layer) => layer.add_to(hidden, step, &rotation)?,
                Mixer::DeltaNet(layer) => layer.add_to(hidden, step)?,
            })?;
        }
        self.ends.logits(step, &hidden.settled()?)
    }
}
