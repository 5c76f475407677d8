//! The pre-norm decoder that Llama and its relatives share.
//!
//! There is no batch dimension and no mask. A step's tokens, from however many sequences, are the
//! rows of one matrix, and the step knows whose they are.

use super::blocks::attention::{Attention, AttentionConfig};
use super::blocks::delta_net::{DeltaNet, DeltaNetConfig};
use super::blocks::latent::{Latent, LatentConfig};
use super::blocks::mixture::{self, Mixture};
use super::blocks::rope::Rope;
use super::blocks::{Ends, FeedForward, Residual};
use super::config::{Config, check_layer};
use super::tensors::Tensors;
use super::{Blueprint, Network};
use crate::{CacheConfig, CacheLayer, RmsNorm, Step, Weight};
use candle_core::{DType, Result, Tensor, bail};

impl Blueprint for Config {
    fn common(&self) -> &Config {
        self
    }

    fn check(&self) -> Result<()> {
        self.check_common()?;
        self.delta_net.iter().try_for_each(DeltaNetConfig::check)?;
        self.latent.iter().try_for_each(LatentConfig::check)?;
        self.attention_of_layers()
            .try_for_each(|attention| check_layer(&attention, &self.feed_forward, &self.rope))
    }

    fn attention(&self) -> Vec<AttentionConfig> {
        vec![self.attention.clone()]
    }

    fn load(&self, context: usize, from: &mut Tensors) -> Result<Box<dyn Network>> {
        (self.spell)(from);
        self.mixture.iter().for_each(|_| mixture::spell(from));
        let (rope, ends) = (Rope::new(&self.rope, context, from.device)?, Ends::load(self, from)?);
        let (mut layers, mut kept) = (Vec::new(), Kept::default());
        for (index, attention) in self.attention_of_layers().enumerate() {
            let prefix = format!("model.layers.{index}");
            let mixer = self.load_mixer((index, &prefix), attention, &mut kept, from)?;
            layers.push((mixer, self.load_block((index, &prefix), from)?));
        }
        let AttentionConfig { heads, kv_heads, query_scale, .. } = self.attention;
        let own_heads = [heads, kv_heads].map(|all| from.share.heads(all).len());
        let head_scales =
            query_scale.map_or(Ok(None), |scale| scale.table(context, own_heads, from))?;
        let cache = self.cache(kept, own_heads[1])?;
        Ok(Box::new(Llama { ends, layers, rope, head_scales, dtype: from.dtype, cache }))
    }
}

/// What the layers keep in the cache.
#[derive(Default)]
struct Kept {
    /// Of each layer that attends.
    windows: Vec<Option<usize>>,
    scales: Vec<[f32; 2]>,
    states: Vec<Vec<usize>>,
}

impl Config {
    fn around(&self, norm: &str, from: &mut Tensors) -> Result<(RmsNorm, Residual)> {
        Ok((from.norm(norm, self.hidden, self.norm)?, Residual::Scaled(self.scales.residual)))
    }

    fn load_mixer(
        &self,
        (index, prefix): (usize, &str),
        attention: AttentionConfig,
        kept: &mut Kept,
        from: &mut Tensors,
    ) -> Result<Mixer> {
        let name = |module: &str| format!("{prefix}.{module}");
        let around = self.around(&name("input_layernorm"), from)?;
        if let Some(config) = self.delta_net.as_ref().filter(|config| config.in_layer[index]) {
            let layer =
                DeltaNet::load(config, &name("linear_attn"), around, kept.states.len(), from)?;
            kept.states.extend(layer.core.state_shapes());
            return Ok(Mixer::DeltaNet(layer));
        }
        let attention = AttentionConfig { cache_layer: kept.windows.len(), ..attention };
        kept.windows.push(attention.window);
        if let Some(latent) = &self.latent {
            return Latent::load((latent, &attention), &name("self_attn"), around, from)
                .map(Mixer::Latent);
        }
        let layer = Attention::load(&attention, &name("self_attn"), around, self.norm, from)?;
        kept.scales.push(layer.cache_scales);
        Ok(Mixer::Attention(layer))
    }

    fn load_block(&self, (index, prefix): (usize, &str), from: &mut Tensors) -> Result<Block> {
        let (around, prefix) = (
            self.around(&format!("{prefix}.post_attention_layernorm"), from)?,
            format!("{prefix}.mlp"),
        );
        let Some(config) =
            self.mixture.as_ref().filter(|config| !config.dense_layers.contains(&index))
        else {
            return FeedForward::load(&self.feed_forward, &prefix, around, from).map(Block::Dense);
        };
        if config.shared_width > 0 && self.scales.residual != 1. {
            bail!("a shared expert together with a scale on the residuals is not supported");
        }
        let (logits, router) = config.load_router(&prefix, self.hidden, from)?;
        let scale = router.scale * self.scales.residual as f32;
        let experts = config.load(&prefix, self.hidden, self.feed_forward.activation, from)?;
        let experts = experts.with_router(logits, router.scale(scale)).with_norm(around.0);
        Ok(Block::Mixture(Mixture { experts, sum: from.share.sum() }.into()))
    }

    fn cache(
        &self,
        Kept { windows, mut scales, states }: Kept,
        kv_heads: usize,
    ) -> Result<CacheConfig> {
        let head_dim = self.attention.head_dim;
        // Blocks name the prefixes, so there is a layer of them even if none attends.
        let layers = windows.len().max(1);
        scales.resize(layers, [1.; 2]);
        let layout = match &self.latent {
            Some(latent) => CacheConfig::mla(layers, latent.latent, latent.rotated),
            None if self.frees_windows => {
                let each = windows
                    .into_iter()
                    .map(|keys| CacheLayer::gqa(kv_heads, head_dim).window(keys));
                CacheConfig::new(&each.collect::<Vec<_>>())?
            }
            None => CacheConfig::gqa(layers, kv_heads, head_dim),
        };
        Ok(layout.fp8_scales(scales).states(states))
    }
}

/// What carries earlier tokens into a layer.
#[derive(Debug)]
enum Mixer {
    Attention(Attention),
    Latent(Latent),
    DeltaNet(DeltaNet),
}

/// What follows that, for each token alone.
#[derive(Debug)]
enum Block {
    Dense(FeedForward),
    Mixture(Box<Mixture>),
}

#[derive(Debug)]
struct Llama {
    ends: Ends,
    layers: Vec<(Mixer, Block)>,
    rope: Rope,
    head_scales: Option<Weight>,
    dtype: DType,
    cache: CacheConfig,
}

impl Network for Llama {
    fn cache(&self) -> CacheConfig {
        self.cache.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        let (rotation, mut hidden) = (self.rope.for_step(step)?, self.ends.embed(step)?.into());
        let of_step = |table: &Weight| table.embed(step.positions(), self.dtype)?.unsqueeze(2);
        let head_scales = self.head_scales.as_ref().map(of_step).transpose()?;
        for (mixer, block) in &self.layers {
            hidden = match mixer {
                Mixer::Attention(layer) => {
                    layer.add_to(hidden, step, &rotation, head_scales.as_ref())?
                }
                Mixer::Latent(layer) => layer.add_to(hidden, step, &rotation)?,
                Mixer::DeltaNet(layer) => layer.add_to(hidden, step)?,
            };
            hidden = match block {
                Block::Dense(block) => block.add_to(hidden)?,
                Block::Mixture(block) => block.add_to(hidden)?,
            };
        }
        self.ends.logits(step, &hidden.settled()?)
    }
}
