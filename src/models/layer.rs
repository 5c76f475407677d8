//! One layer of the decoder: a mixer and an MLP, each with its norms and its residual.

use super::blocks::attention::Attention;
use super::blocks::cache_plan::CachePlan;
use super::blocks::delta_net::DeltaNet;
use super::blocks::latent::Latent;
use super::blocks::layer_input::InputGate;
use super::blocks::mixture::Mixture;
use super::blocks::rope::Rotation;
use super::blocks::side_experts::SideExperts;
use super::blocks::{FeedForward, Hidden, Residual};
use super::config::{Config, LayerConfig, MixerConfig, MlpConfig, Norms};
use super::tensors::Tensors;
use crate::{Step, cache::images::Span};
use candle_core::{Result, Tensor, bail};

#[derive(Debug)]
pub struct Layer {
    mixer: Mixer,
    mlp: Mlp,
    input_gate: Option<InputGate>,
    /// What the whole hidden state is multiplied by at the end.
    scale: f64,
    /// Whether it attends with a sliding window, and so takes the local RoPE if the model has one.
    pub is_local: bool,
}

#[derive(Debug)]
enum Mixer {
    Attention(Attention),
    Latent(Latent),
    DeltaNet(DeltaNet),
}

#[derive(Debug)]
enum Mlp {
    Dense(FeedForward),
    Mixture(Box<Mixture>),
    Both(FeedForward, Box<SideExperts>),
}

/// What a layer takes beside the hidden state.
pub struct Inputs<'a> {
    pub step: &'a Step<'a>,
    pub rotation: &'a Rotation<'a>,
    pub spans: &'a [Span],
    /// The step's rows of the queries' scale, as `[tokens, heads, 1]`.
    pub head_scales: Option<&'a Tensor>,
    pub own_embedding: Option<Tensor>,
}

impl<'a> Inputs<'a> {
    pub fn plain(step: &'a Step<'a>, rotation: &'a Rotation<'a>) -> Self {
        Self { step, rotation, spans: &[], head_scales: None, own_embedding: None }
    }
}

impl Layer {
    pub fn add_to<'a>(&'a self, hidden: Hidden, inputs: Inputs) -> Result<Hidden<'a>> {
        let Inputs { step, rotation, ref own_embedding, .. } = inputs;
        let hidden = match &self.mixer {
            Mixer::Attention(mixer) => mixer.add_to(hidden, &inputs)?,
            Mixer::Latent(mixer) => mixer.add_to(hidden, step, rotation)?,
            Mixer::DeltaNet(mixer) => mixer.add_to(hidden, step)?,
        };
        let mut hidden = match &self.mlp {
            Mlp::Dense(dense) => dense.add_to(hidden)?,
            Mlp::Mixture(mixture) => mixture.add_to(hidden)?,
            Mlp::Both(dense, experts) => experts.add_to(dense.add_to(hidden)?)?,
        };
        if let Some((gate, embedding)) = self.input_gate.as_ref().zip(own_embedding.as_ref()) {
            hidden = gate.add_to(hidden, embedding)?;
        }
        Ok(if self.scale == 1. { hidden } else { (hidden.settled()? * self.scale)?.into() })
    }

    pub fn attention(&self) -> Result<&Attention> {
        let Mixer::Attention(attention) = &self.mixer else {
            bail!("internal error: the layer has no heads")
        };
        Ok(attention)
    }

    pub fn load(
        model: &Config,
        config @ LayerConfig { mixer, mlp, norms }: &LayerConfig,
        prefix: &str,
        cache: &mut CachePlan,
        from: &mut Tensors,
    ) -> Result<Self> {
        let name = |module: &str| format!("{prefix}.{module}");
        let mut norm = |module| from.norm(&name(module), model.hidden, model.norm);
        let scaled = || Residual::Scaled(model.scales.residual);
        let (input_norm, second_norm) =
            (norm("input_layernorm")?, norm("post_attention_layernorm")?);
        let (around_mixer, around_mlp) = match norms {
            Norms::Before => ((input_norm, scaled()), (second_norm, scaled())),
            Norms::Around => {
                let last = match mlp {
                    MlpConfig::Both(..) => norm("post_feedforward_layernorm_1")?,
                    _ => norm("post_feedforward_layernorm")?,
                };
                (
                    (input_norm, Residual::Normed(second_norm)),
                    (norm("pre_feedforward_layernorm")?, Residual::Normed(last)),
                )
            }
        };

        let mixer = match mixer {
            MixerConfig::Attention(own) => Mixer::Attention(Attention::load(
                own,
                &name("self_attn"),
                around_mixer,
                model.norm,
                cache,
                from,
            )?),
            MixerConfig::Latent(attention, own) => Mixer::Latent(Latent::load(
                (own, attention),
                &name("self_attn"),
                around_mixer,
                cache,
                from,
            )?),
            MixerConfig::DeltaNet(own) => Mixer::DeltaNet(DeltaNet::load(
                own,
                &name("linear_attn"),
                around_mixer,
                cache,
                from,
            )?),
        };
        let mlp = match mlp {
            MlpConfig::Dense(dense) => {
                Mlp::Dense(FeedForward::load(dense, &name("mlp"), around_mlp, from)?)
            }
            MlpConfig::Mixture(own) => Mlp::Mixture(
                Mixture::load(own, &name("mlp"), around_mlp.0, model.scales.residual, from)?.into(),
            ),
            MlpConfig::Both(dense, experts) => Mlp::Both(
                FeedForward::load(dense, &name("mlp"), around_mlp, from)?,
                SideExperts::load(experts, model, prefix, from)?.into(),
            ),
        };
        let gated = config.mlps().0.filter(|_| model.layer_input > 0);
        let input_gate = gated
            .map(|dense| InputGate::load(model, prefix, dense.activation, from))
            .transpose()?;
        let scale =
            if *norms == Norms::Around { from.scalar(&name("layer_scalar"))? } else { None };
        let is_local = config.attention().is_some_and(|attention| attention.window.is_some());
        Ok(Self { mixer, mlp, input_gate, scale: scale.unwrap_or(1.), is_local })
    }
}
