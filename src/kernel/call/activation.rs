//! Activations, alone or gating a second tensor.

use super::Check;
use candle_core::{D, DType, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    GeluErf,
    QuickGelu,
    Relu,
    Sigmoid,
    /// No activation, and `up` is added.
    Sum,
    /// A rare one, for which we have no kernel.
    Stock(candle_nn::Activation),
}

/// QuickGELU is `x * sigmoid(x)` with the sigmoid's argument multiplied by this.
pub const QUICK_GELU_SLOPE: f32 = 1.702;

impl Activation {
    pub fn has_kernel(self) -> bool {
        !matches!(self, Self::Stock(_))
    }

    /// That a layer can apply it to each of its outputs.
    pub fn check_for_layer(self, check: Check) -> Result<()> {
        let halves = self == Self::Stock(candle_nn::Activation::Swiglu);
        check.that(!halves, "the activation", "Swiglu", "one that keeps the width. Use GatedLinear")
    }

    /// The op's name alone, and as a gate.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Silu => ["silu", "silu_mul"],
            Self::GeluTanh => ["gelu", "gelu_mul"],
            Self::GeluErf => ["gelu_erf", "gelu_erf_mul"],
            Self::QuickGelu => ["quick_gelu"; 2],
            Self::Relu => ["relu"; 2],
            Self::Sigmoid => ["sigmoid", "sigmoid_mul"],
            Self::Sum | Self::Stock(_) => ["linear"; 2],
        }
    }
}

pub struct ActivationCall {
    pub check: Check,
    pub activation: Activation,
    pub gate: Tensor,
    pub up: Option<Tensor>,
    /// In place of any activation.
    pub soft_cap: Option<f32>,
    /// That of the result and of `up`. It is the gate's too, except that f32 goes with a gate in bf16.
    pub dtype: DType,
}

impl ActivationCall {
    fn new(op: &'static str, name: &str, activation: Activation, gate: &Tensor) -> Result<Self> {
        let (check, dtype) = (Check(op), gate.dtype());
        check.float(name, gate)?;
        Ok(Self { check, activation, gate: gate.clone(), up: None, soft_cap: None, dtype })
    }

    pub fn alone(activation: Activation, x: &Tensor) -> Result<Self> {
        Self::new(activation.names()[0], "x", activation, x)
    }

    pub fn gated(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Self> {
        let call = Self::new(activation.names()[1], "gate", activation, gate)?;
        call.check.operand("up", up, gate.dims(), gate)?;
        Ok(Self { up: Some(up.clone()), ..call })
    }

    pub fn soft_cap(x: &Tensor, cap: f32) -> Result<Self> {
        let call = Self::new("soft_cap", "x", Activation::Sum, x)?;
        call.check.that(cap.is_normal() && cap > 0., "the cap", cap, "a positive number")?;
        Ok(Self { soft_cap: Some(cap), ..call })
    }

    pub fn swiglu(x: &Tensor) -> Result<Self> {
        let call = Self::new("swiglu", "x", Activation::Silu, x)?;
        let width = call.check.width("x", x)?;
        if width % 2 == 1 {
            return Err(call.check.bad_shape("x", x, "an even last dimension"));
        }
        let half = |start| x.narrow(D::Minus1, start, width / 2);
        Ok(Self { gate: half(0)?, up: Some(half(width / 2)?), ..call })
    }
}
