//! The activations that a model's config can name.

use super::activation::{alone, swiglu};
use crate::kernel::call::activation::Activation as Function;
use candle_core::{Module, Result, Tensor};
use serde::{Deserialize, Serialize};

/// A function that is applied to each element, alone or [by a layer](crate::Linear::with_activation). It
/// has the variants of candle-nn's, under the same names in a config.
///
/// The GELUs, SiLU, ReLU and the sigmoid have kernels, and the others are candle-nn's tensor math.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// The exact GELU of `Tensor::gelu_erf`.
    #[default]
    Gelu,
    /// GELU by the tanh approximation, as `Tensor::gelu` has it.
    #[serde(alias = "gelu_new")]
    NewGelu,
    /// `max(x, 0)`.
    Relu,
    /// The square of that.
    Relu2,
    /// ReLU, up to 6.
    Relu6,
    /// `x * sigmoid(x)`.
    Silu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `(x + 3) / 6`, from 0 to 1.
    HardSigmoid,
    /// [`ops::swiglu`](crate::ops::swiglu), which halves the last dimension. No layer takes it.
    Swiglu,
    /// The same as `Silu`.
    Swish,
    /// `x * tanh(ln(1 + exp(x)))`.
    Mish,
    /// `x` times its hard sigmoid.
    HardSwish,
    /// Below zero, `exp(x) - 1` times this.
    Elu(f64),
    /// Below zero, `x` times this.
    LeakyRelu(f64),
    /// The same as `NewGelu`.
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluPytorchTanh,
}

macro_rules! same_variants {
    ($($plain:ident),*; $($with_number:ident),*) => {
        same_variants!(Activation => candle_nn::Activation: $($plain),*; $($with_number),*);
        same_variants!(candle_nn::Activation => Activation: $($plain),*; $($with_number),*);
    };
    ($from:ty => $to:ty: $($plain:ident),*; $($with_number:ident),*) => {
        impl From<$from> for $to {
            fn from(activation: $from) -> Self {
                type Source = $from;
                match activation {
                    $(Source::$plain => Self::$plain,)*
                    $(Source::$with_number(number) => Self::$with_number(number),)*
                }
            }
        }
    };
}

same_variants!(
    Gelu, NewGelu, Relu, Relu2, Relu6, Silu, Sigmoid, HardSigmoid, Swiglu, Swish, Mish, HardSwish,
    GeluPytorchTanh; Elu, LeakyRelu
);

impl Activation {
    pub(crate) fn function(self) -> Function {
        match self {
            Self::Gelu => Function::GeluErf,
            Self::NewGelu | Self::GeluPytorchTanh => Function::GeluTanh,
            Self::Relu => Function::Relu,
            Self::Silu | Self::Swish => Function::Silu,
            Self::Sigmoid => Function::Sigmoid,
            other => Function::Stock(other.into()),
        }
    }
}

impl Module for Activation {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match self.function() {
            _ if *self == Self::Swiglu => swiglu(xs),
            // There candle's is as fast as a copy, and ours would clear its result first.
            Function::Relu if xs.device().is_cpu() => xs.relu(),
            function if function.has_kernel() && xs.dtype().is_float() => alone(function, xs),
            _ => candle_nn::Activation::from(*self).forward(xs),
        }
    }
}
