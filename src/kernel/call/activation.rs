//! Activations, alone or gating a second tensor.

use super::Check;
use candle_core::{D, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Silu,
    GeluTanh,
    GeluErf,
    /// Only the activation kernel has this one, and no linear layer's epilogue.
    Sigmoid,
    /// No activation, and `up` is added.
    Sum,
}

pub struct ActivationCall {
    pub check: Check,
    pub activation: Activation,
    pub gate: Tensor,
    pub up: Option<Tensor>,
    /// In place of any activation.
    pub soft_cap: Option<f32>,
}

impl ActivationCall {
    pub fn alone(activation: Activation, x: &Tensor) -> Result<Self> {
        let check = Check(match activation {
            Activation::Silu => "silu",
            Activation::GeluTanh => "gelu",
            Activation::GeluErf => "gelu_erf",
            Activation::Sigmoid => "sigmoid",
            Activation::Sum => "linear",
        });
        check.float("x", x)?;
        Ok(Self { check, activation, gate: x.clone(), up: None, soft_cap: None })
    }

    pub fn gated(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Self> {
        let check = Check(match activation {
            Activation::Silu => "silu_mul",
            Activation::GeluTanh => "gelu_mul",
            Activation::GeluErf => "gelu_erf_mul",
            Activation::Sigmoid => "sigmoid_mul",
            Activation::Sum => "linear",
        });
        check.float("gate", gate)?;
        check.operand("up", up, gate.dims(), gate)?;
        Ok(Self { check, activation, gate: gate.clone(), up: Some(up.clone()), soft_cap: None })
    }

    pub fn soft_cap(x: &Tensor, cap: f32) -> Result<Self> {
        let check = Check("soft_cap");
        check.float("x", x)?;
        check.that(cap.is_normal() && cap > 0., "the cap", cap, "a positive number")?;
        Ok(Self {
            check,
            activation: Activation::Sum,
            gate: x.clone(),
            up: None,
            soft_cap: Some(cap),
        })
    }

    pub fn swiglu(x: &Tensor) -> Result<Self> {
        let check = Check("swiglu");
        check.float("x", x)?;
        let width = check.width("x", x)?;
        if width % 2 == 1 {
            return Err(check.bad_shape("x", x, "an even last dimension"));
        }
        let half = |start| x.narrow(D::Minus1, start, width / 2);
        Ok(Self {
            check,
            activation: Activation::Silu,
            gate: half(0)?,
            up: Some(half(width / 2)?),
            soft_cap: None,
        })
    }
}
