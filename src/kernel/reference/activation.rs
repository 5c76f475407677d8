use super::{computed_wide, widened};
use crate::kernel::call::activation::{Activation, ActivationCall, QUICK_GELU_SLOPE};
use candle_core::{Module, Result, Tensor};

pub(crate) fn evaluate(call: &ActivationCall) -> Result<Tensor> {
    let up = call.up.as_ref().filter(|up| up.elem_count() > 0).map(widened).transpose()?;
    computed_wide(&call.gate.to_dtype(call.dtype)?, |gate| formula(call, gate, up.as_ref()))
}

/// The call's arithmetic, in the dtype of `gate` and `up`.
pub(crate) fn formula(call: &ActivationCall, gate: Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    let activated = match call.activation {
        Activation::Silu => gate.silu()?,
        Activation::GeluTanh => gate.gelu()?,
        Activation::GeluErf => gate.gelu_erf()?,
        Activation::QuickGelu => {
            (candle_nn::ops::sigmoid(&(&gate * f64::from(QUICK_GELU_SLOPE))?)? * gate)?
        }
        Activation::Relu => gate.relu()?,
        Activation::Sigmoid => candle_nn::ops::sigmoid(&gate.contiguous()?)?,
        Activation::Stock(function) => function.forward(&gate)?,
        Activation::Sum => match call.soft_cap.map(f64::from) {
            Some(cap) => ((gate / cap)?.tanh()? * cap)?,
            None => gate,
        },
    };
    match up {
        Some(up) if call.activation == Activation::Sum => activated + up,
        Some(up) => activated * up,
        None => Ok(activated),
    }
}

/// Defines [`ops::sigmoid`](crate::ops::sigmoid).
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::alone(Activation::Sigmoid, xs)?)
}

/// Defines [`ops::quick_gelu`](crate::ops::quick_gelu).
pub fn quick_gelu(xs: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::alone(Activation::QuickGelu, xs)?)
}

/// Defines [`ops::silu`](crate::ops::silu).
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::alone(Activation::Silu, xs)?)
}

/// Defines [`ops::gelu`](crate::ops::gelu).
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::alone(Activation::GeluTanh, xs)?)
}

/// Defines [`ops::gelu_erf`](crate::ops::gelu_erf).
pub fn gelu_erf(xs: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::alone(Activation::GeluErf, xs)?)
}

/// Defines [`ops::soft_cap`](crate::ops::soft_cap).
pub fn soft_cap(xs: &Tensor, cap: f32) -> Result<Tensor> {
    evaluate(&ActivationCall::soft_cap(xs, cap)?)
}

/// Defines [`ops::swiglu`](crate::ops::swiglu).
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::swiglu(xs)?)
}

/// Defines [`ops::silu_mul`](crate::ops::silu_mul).
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::gated(Activation::Silu, gate, up)?)
}

/// Defines [`ops::sigmoid_mul`](crate::ops::sigmoid_mul).
pub fn sigmoid_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::gated(Activation::Sigmoid, gate, up)?)
}

/// Defines [`ops::gelu_mul`](crate::ops::gelu_mul).
pub fn gelu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::gated(Activation::GeluTanh, gate, up)?)
}

/// Defines [`ops::gelu_erf_mul`](crate::ops::gelu_erf_mul).
pub fn gelu_erf_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    evaluate(&ActivationCall::gated(Activation::GeluErf, gate, up)?)
}
