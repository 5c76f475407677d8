//! The blocks that families share. Each takes its norm in front and its residual behind.

use super::rope::Rotation;
use super::tensors::{Bias, Tensors};
use crate::{Activation, AttentionOptions, GatedLinear, Linear, RmsNorm, Step, ops};
use candle_core::{Module, Result, Tensor};

pub fn scaled(x: Tensor, scale: f64) -> Result<Tensor> {
    if scale == 1. { Ok(x) } else { x * scale }
}

/// `residual + scale * layer(x)`.
fn added(layer: &Linear, x: &Tensor, scale: f64, residual: &Tensor) -> Result<Tensor> {
    match scale == 1. {
        true => layer.forward_residual(x, residual),
        false => (layer.forward(x)? * scale)? + residual,
    }
}

#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// By default, one over the root of the head size.
    pub scale: Option<f64>,
    pub qk_norm: bool,
    pub qkv_bias: Bias,
    pub output_bias: Bias,
}

#[derive(Debug)]
pub struct Attention {
    qkv: Linear,
    qk_norms: Option<(RmsNorm, RmsNorm)>,
    output: Linear,
    options: AttentionOptions,
    config: AttentionConfig,
    layer: usize,
}

impl Attention {
    pub fn add_to(
        &self,
        hidden: &Tensor,
        scale: f64,
        step: &Step,
        rotation: &Rotation,
    ) -> Result<Tensor> {
        let AttentionConfig { heads, kv_heads, head_dim, .. } = self.config;
        let qkv = self.qkv.forward(hidden)?.reshape((hidden.dim(0)?, (), head_dim))?;
        let norms = self.qk_norms.as_ref().map(|(q, k)| (q, k));
        let attended = match rotation {
            Rotation::ByPosition(table) => {
                step.attend_qkv(self.layer, &qkv, norms, table, &self.options)?
            }
            Rotation::ByToken(table, rows) => {
                let (q, k) = (qkv.narrow(1, 0, heads)?, qkv.narrow(1, heads, kv_heads)?);
                let (q, k) = match norms {
                    Some(norms) => ops::qk_norm_rope(&q, &k, norms, table, rows)?,
                    None => ops::qk_rope(&q, &k, table, rows)?,
                };
                step.attend(
                    self.layer,
                    &q,
                    &k,
                    &qkv.narrow(1, heads + kv_heads, kv_heads)?,
                    &self.options,
                )?
            }
        };
        added(&self.output, &attended.flatten_from(1)?, scale, hidden)
    }

    pub fn load(
        config: &AttentionConfig,
        prefix: &str,
        norm: RmsNorm,
        (layer, window): (usize, Option<usize>),
        from: &mut Tensors,
    ) -> Result<Self> {
        let (hidden, head_dim, eps) = (norm.weight().elem_count(), config.head_dim, norm.eps());
        let (q_width, kv_width) = (config.heads * head_dim, config.kv_heads * head_dim);
        let name = |module: &str| format!("{prefix}.{module}");
        let projections = match from.has(&name("qkv_proj")) {
            true => vec![(name("qkv_proj"), q_width + 2 * kv_width)],
            false => vec![
                (name("q_proj"), q_width),
                (name("k_proj"), kv_width),
                (name("v_proj"), kv_width),
            ],
        };
        let qkv = from.linear(&projections, hidden, config.qkv_bias)?.with_norm(norm);
        let output = from.linear(&[(name("o_proj"), hidden)], q_width, config.output_bias)?;
        let mut head_norm = |module| from.norm(&name(module), head_dim, eps);
        let qk_norms = match config.qk_norm {
            true => Some((head_norm("q_norm")?, head_norm("k_norm")?)),
            false => None,
        };
        let scale = config.scale.map_or((head_dim as f32).powf(-0.5), |scale| scale as f32);
        let options = AttentionOptions::new(scale).sliding_window(window);
        Ok(Self { qkv, qk_norms, output, options, config: config.clone(), layer })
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
    down: Linear,
}

#[derive(Debug)]
enum GateUp {
    Fused(Box<GatedLinear>),
    /// With biases, which the fused layer doesn't take.
    Apart(Box<[Linear; 2]>),
}

impl FeedForward {
    pub fn add_to(&self, hidden: &Tensor, scale: f64) -> Result<Tensor> {
        let gated = match &self.gate_up {
            GateUp::Fused(layer) => layer.forward(hidden)?,
            GateUp::Apart(layers) => (layers[0].forward(hidden)? * layers[1].forward(hidden)?)?,
        };
        added(&self.down, &gated, scale, hidden)
    }

    pub fn load(
        config: &FeedForwardConfig,
        prefix: &str,
        norm: RmsNorm,
        from: &mut Tensors,
    ) -> Result<Self> {
        let &FeedForwardConfig { width, activation, joined, bias } = config;
        let hidden = norm.weight().elem_count();
        let [gate, up, both, down] =
            ["gate", "up", "gate_up", "down"].map(|name| format!("{prefix}.{name}_proj"));
        let (weights, biases) = match joined {
            true => (from.matrix(&both, [2 * width, hidden])?.halves()?, [None, None]),
            false => (
                [from.matrix(&gate, [width, hidden])?, from.matrix(&up, [width, hidden])?],
                [from.bias(&gate, width, bias)?, from.bias(&up, width, bias)?],
            ),
        };
        let gate_up = match (weights, biases) {
            ([gate, up], [None, None]) => GateUp::Fused(
                GatedLinear::new(gate, up)?.with_activation(activation).with_norm(norm).into(),
            ),
            ([gate, up], [gate_bias, up_bias]) => {
                let layer =
                    |weight, bias| Linear::new(weight).with_bias(bias).with_norm(norm.clone());
                GateUp::Apart(
                    [layer(gate, gate_bias).with_activation(activation), layer(up, up_bias)].into(),
                )
            }
        };
        Ok(Self { gate_up, down: from.linear(&[(down, hidden)], width, bias)? })
    }
}
