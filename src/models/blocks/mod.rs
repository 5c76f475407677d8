//! The blocks that families share. This file has the residual stream and the dense MLP.

pub mod attention;
pub mod cache_plan;
pub mod delta_net;
pub mod ends;
pub mod latent;
pub mod layer_input;
pub mod mixture;
pub mod query_scale;
pub mod rope;
pub mod side_experts;

use super::shard::Output;
use super::tensors::{Bias, Tensors};
use crate::{Activation, GatedLinear, LayerNorm, Linear, RmsNorm, ops};
use candle_core::{Module, Result, Tensor};

/// How a block's output joins the hidden state.
#[derive(Debug)]
pub enum Residual {
    Scaled(f64),
    Normed(RmsNorm),
}

impl Residual {
    /// Adds `layer(x)` to `state`.
    pub fn add(&self, layer: &Output, x: &Tensor, state: Tensor) -> Result<Hidden<'_>> {
        Ok(match self {
            Self::Scaled(1.) => layer.forward_residual(x, &state)?.into(),
            Self::Scaled(scale) => ((layer.forward(x)? * *scale)? + state)?.into(),
            Self::Normed(norm) => Hidden { pending: Some((layer.forward(x)?, norm)), state },
        })
    }
}

/// The hidden state. A block's output that is still to be normalised and added is left to the next
/// product.
pub struct Hidden<'a> {
    state: Tensor,
    pending: Option<(Tensor, &'a RmsNorm)>,
}

impl From<Tensor> for Hidden<'_> {
    fn from(state: Tensor) -> Self {
        Self { state, pending: None }
    }
}

impl<'a> Hidden<'a> {
    /// For two blocks side by side. The first one's output is still pending, and this makes
    /// `norm(pending + beside(state))` the pending output.
    pub fn joined(
        self,
        norm: &'a RmsNorm,
        beside: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let both = Self { state: beside(&self.state)?, pending: self.pending }.settled()?;
        Ok(Self { state: self.state, pending: Some((both, norm)) })
    }
}

type ForwardNormAdd<L> = fn(&L, &Tensor, &Tensor, &RmsNorm) -> Result<(Tensor, Tensor)>;

impl Hidden<'_> {
    pub fn settled(self) -> Result<Tensor> {
        match self.pending {
            Some((output, norm)) => ops::rms_norm_add(&output, &self.state, norm),
            None => Ok(self.state),
        }
    }

    /// The layer's result for the settled state, and that state.
    pub fn through<L: Module>(
        self,
        layer: &L,
        fused: ForwardNormAdd<L>,
    ) -> Result<(Tensor, Tensor)> {
        match self.pending {
            Some((output, norm)) => fused(layer, &output, &self.state, norm),
            None => Ok((layer.forward(&self.state)?, self.state)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct FeedForwardConfig {
    pub width: usize,
    pub activation: Activation,
    /// Whether gate and up are stored as one matrix, the gate on top.
    pub joined: bool,
    pub bias: Bias,
}

#[derive(Debug)]
pub struct FeedForward {
    gate_up: GateUp,
    down: Output,
    residual: Residual,
}

#[derive(Debug)]
enum GateUp {
    Fused(Box<GatedLinear>),
    /// With biases, which the fused layer doesn't take.
    Apart(Box<[Linear; 2]>),
}

impl FeedForward {
    pub fn add_to(&self, hidden: Hidden) -> Result<Hidden<'_>> {
        if let (GateUp::Fused(layer), Residual::Scaled(1.), None) =
            (&self.gate_up, &self.residual, &hidden.pending)
        {
            return self.down.add_gated(layer, &hidden.state).map(Hidden::from);
        }
        let (gated, state) = match &self.gate_up {
            GateUp::Fused(layer) => hidden.through(&**layer, GatedLinear::forward_norm_add)?,
            GateUp::Apart(layers) => {
                let state = hidden.settled()?;
                ((layers[0].forward(&state)? * layers[1].forward(&state)?)?, state)
            }
        };
        self.residual.add(&self.down, &gated, state)
    }

    pub fn load(
        config: &FeedForwardConfig,
        prefix: &str,
        (norm, residual): (impl Into<LayerNorm>, Residual),
        from: &mut Tensors,
    ) -> Result<Self> {
        let &FeedForwardConfig { width, activation, joined, bias } = config;
        let norm: LayerNorm = norm.into();
        let hidden = norm.weight().elem_count();
        let [gate, up, both, down] =
            ["gate", "up", "gate_up", "down"].map(|name| format!("{prefix}.{name}_proj"));
        let own = from.shard.columns(width);
        let halves = match joined {
            true => from
                .part(&both, [&own.repeated(2), &hidden.into()])?
                .deinterleave(own.len())?
                .map(|half| (half, None)),
            false => [from.rows(&gate, &own, hidden, bias)?, from.rows(&up, &own, hidden, bias)?],
        };
        let gate_up = match halves {
            [(gate, None), (up, None)] => GateUp::Fused(
                GatedLinear::new(gate, up)?.with_activation(activation).with_norm(norm).into(),
            ),
            [(gate, gate_bias), (up, up_bias)] => {
                let layer = |weight, bias| Linear::new(weight, bias).with_norm(norm.clone());
                GateUp::Apart(
                    [layer(gate, gate_bias).with_activation(activation), layer(up, up_bias)].into(),
                )
            }
        };
        Ok(Self { gate_up, residual, down: Output::load(&down, hidden, &own, bias, from)? })
    }
}
