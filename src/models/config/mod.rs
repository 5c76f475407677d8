//! A decoder's settings. A family starts from plain layers that are all alike, and changes what differs.

pub mod gguf;
pub mod json;
mod layer;
pub mod rope_json;
pub mod sampling;

pub use layer::{LayerConfig, MixerConfig, MlpConfig, Norms};

use super::blocks::FeedForwardConfig;
use super::blocks::attention::AttentionConfig;
use super::blocks::mixture::{self, MixtureConfig};
use super::blocks::query_scale::QueryScale;
use super::blocks::rope::RopeSettings;
use super::tensors::{Bias, NormConfig, Tensors};
use crate::kernel::call::INDEX_LIMIT;
use candle_core::{Result, bail};

/// More than any real model has, and few enough to make a list of.
pub const MAX_LAYERS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Config {
    pub vocab: usize,
    pub hidden: usize,
    pub context: usize,
    pub norm: NormConfig,
    pub layers: Vec<LayerConfig>,
    pub rope: RopeSettings,
    /// For the layers with a sliding window, if they have a RoPE of their own.
    pub local_rope: Option<RopeSettings>,
    /// The pairs that time, rows and columns turn, for a RoPE with those three axes. They take the pairs in turn.
    pub rope_sections: Option<[usize; 3]>,
    pub query_scale: Option<QueryScale>,
    /// The width of the embedding that each layer gets of its own, or 0.
    pub layer_input: usize,
    /// Whether the embedding and the head stand in for each other where only one is stored.
    pub tied_head: bool,
    pub head_bias: Bias,
    pub scales: Scales,
    pub logit_cap: Option<f64>,
    pub overflows_f16: bool,
    /// That of the family's head for multi-token prediction, if it has one.
    pub prediction_attention: Option<AttentionConfig>,
    pub takes_assistant: bool,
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

pub fn check_sizes<const N: usize>(sizes: [(usize, &str); N]) -> Result<()> {
    match sizes.iter().find(|(size, _)| !(1..INDEX_LIMIT).contains(size)) {
        Some((size, name)) => bail!("the model's {name} is {size}"),
        None => Ok(()),
    }
}

pub fn check_factors<const N: usize>(factors: [(f64, &str); N]) -> Result<()> {
    match factors.iter().find(|(factor, _)| !(0. ..=f32::MAX.into()).contains(factor)) {
        Some((factor, name)) => bail!("the model's {name} is {factor}"),
        None => Ok(()),
    }
}

impl Config {
    /// Llama's shape, with an untied head and no scales.
    fn plain(
        [vocab, hidden, context, layers]: [usize; 4],
        eps: f64,
        rope: RopeSettings,
        attention: AttentionConfig,
        feed_forward: FeedForwardConfig,
    ) -> Result<Self> {
        if !(1..=MAX_LAYERS).contains(&layers) {
            bail!("the model has {layers} layers, expected 1 to {MAX_LAYERS}");
        }
        let (mixer, mlp) = (MixerConfig::Attention(attention), MlpConfig::Dense(feed_forward));
        Ok(Self {
            vocab,
            hidden,
            context,
            norm: NormConfig { eps, unit_offset: false },
            layers: vec![LayerConfig { mixer, mlp, norms: Norms::Before }; layers],
            rope,
            local_rope: None,
            rope_sections: None,
            query_scale: None,
            layer_input: 0,
            tied_head: false,
            head_bias: Bias::No,
            scales: Scales { embedding: 1., residual: 1., logits: 1. },
            logit_cap: None,
            overflows_f16: false,
            prediction_attention: None,
            takes_assistant: false,
            spell: |_| {},
        })
    }

    pub fn spell_names(&self, from: &mut Tensors) {
        (self.spell)(from);
        if self.layers.iter().any(|layer| layer.mlps().1.is_some()) {
            mixture::spell(from);
        }
    }

    /// Of each layer that attends.
    pub fn attention(&mut self) -> impl Iterator<Item = &mut AttentionConfig> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            MixerConfig::Attention(attention) | MixerConfig::Latent(attention, _) => {
                Some(attention)
            }
            MixerConfig::DeltaNet(_) => None,
        })
    }

    /// Of each layer that has a dense MLP.
    pub fn feed_forward(&mut self) -> impl Iterator<Item = &mut FeedForwardConfig> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mlp {
            MlpConfig::Dense(dense) | MlpConfig::Both(dense, _) => Some(dense),
            MlpConfig::Mixture(_) => None,
        })
    }

    pub fn set_attention_bias(&mut self, bias: bool) {
        self.attention()
            .for_each(|own| (own.qkv_bias, own.output_bias) = (bias.into(), bias.into()));
    }

    pub fn set_windows(&mut self, of_layers: impl IntoIterator<Item = Option<usize>>) {
        self.attention().zip(of_layers).for_each(|(attention, window)| attention.window = window);
    }

    /// Gives each layer the experts that `make` returns for its index and its dense MLP, if any. They take
    /// that MLP's place, and its activation.
    pub fn set_experts(
        &mut self,
        make: impl Fn(usize, &FeedForwardConfig) -> Option<MixtureConfig>,
    ) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let MlpConfig::Dense(dense) = &layer.mlp
                && let Some(mixture) = make(index, dense)
            {
                layer.mlp =
                    MlpConfig::Mixture(MixtureConfig { activation: dense.activation, ..mixture });
            }
        }
    }

    pub fn rope_of(&self, attention: &AttentionConfig) -> &RopeSettings {
        self.local_rope.as_ref().filter(|_| attention.window.is_some()).unwrap_or(&self.rope)
    }

    pub fn checked(self) -> Result<Self> {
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
        ])?;
        if let Some(cap) = self.logit_cap.filter(|&cap| !(cap > 0. && cap.is_finite())) {
            bail!("the logits' soft cap is {cap}");
        }
        if self.layer_input >= 1 << 16 {
            bail!("each layer's own input has {} columns", self.layer_input);
        }
        if self.local_rope.iter().any(|local| local.rescaling().or(self.rope.rescaling()).is_some())
        {
            bail!(
                "dynamic RoPE or LongRoPE is not supported where the sliding layers have a RoPE of their own"
            );
        }
        self.layers.iter().try_for_each(|layer| layer.check(&self))?;
        Ok(self)
    }
}
