use super::{addressable, kernel};
use crate::kernel::call::activation::{Activation, ActivationCall};
use crate::kernel::{dispatch, reference, stock};
use candle_core::{DType, Result, Tensor};
use tracing::trace_span;

kernel!(ActivationCall, activation::activation, |call| [&call.gate].into_iter().chain(&call.up));

fn run(call: &ActivationCall) -> Result<Tensor> {
    let by_tensor_math = || match stock::serves(&[&call.gate]) {
        true => stock::activation(call),
        false => reference::activation::evaluate(call),
    };
    match call.activation.has_kernel() {
        true => dispatch::run(call, &call.gate, call.gate.shape(), by_tensor_math),
        false => by_tensor_math(),
    }
}

pub(crate) fn gated(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    run(&ActivationCall::gated(activation, &*addressable(gate)?, &*addressable(up)?)?)
}

pub(crate) fn alone(activation: Activation, xs: &Tensor) -> Result<Tensor> {
    run(&ActivationCall::alone(activation, &*addressable(xs)?)?)
}

/// A matrix in bf16 as f32, plus an `addend` in f32 of its shape.
pub(crate) fn widened_sum(xs: &Tensor, addend: Option<Tensor>) -> Result<Tensor> {
    let plain = ActivationCall::alone(Activation::Sum, xs)?;
    run(&ActivationCall { up: addend, dtype: DType::F32, ..plain })
}

/// A fresh, aligned copy. candle's own would upload the strides.
pub(crate) fn copy(xs: &Tensor) -> Result<Tensor> {
    alone(Activation::Sum, xs)
}

/// `xs * sigmoid(xs)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[0f32, 32.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::silu(&xs)?.to_vec1::<f32>()?, [0., 32.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("silu").entered();
    alone(Activation::Silu, xs)
}

/// GELU by the tanh approximation, as `Tensor::gelu` has it.
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("gelu").entered();
    alone(Activation::GeluTanh, xs)
}

/// The exact GELU of `Tensor::gelu_erf`.
pub fn gelu_erf(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("gelu_erf").entered();
    alone(Activation::GeluErf, xs)
}

/// `xs * sigmoid(1.702 xs)`, as CLIP has it.
pub fn quick_gelu(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("quick_gelu").entered();
    alone(Activation::QuickGelu, xs)
}

/// `1 / (1 + exp(-xs))`.
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("sigmoid").entered();
    alone(Activation::Sigmoid, xs)
}

/// `cap * tanh(xs / cap)`, as Gemma bounds its logits.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[0f32, 1e4], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::soft_cap(&xs, 30.)?.to_vec1::<f32>()?, [0., 30.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn soft_cap(xs: &Tensor, cap: f32) -> Result<Tensor> {
    let _span = trace_span!("soft_cap").entered();
    run(&ActivationCall::soft_cap(&*addressable(xs)?, cap)?)
}

/// `silu(gate) * up`, where those are the first and second halves of the last dimension.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[0f32, 32., 5., 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::swiglu(&xs)?.to_vec1::<f32>()?, [0., 64.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("swiglu").entered();
    let mut call = ActivationCall::swiglu(xs)?;
    for half in [&mut call.gate].into_iter().chain(&mut call.up) {
        *half = addressable(half)?.into_owned();
    }
    run(&call)
}

/// `silu(gate) * up`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let gate = Tensor::new(&[0f32, 32.], &Device::Cpu)?;
/// let up = Tensor::new(&[5f32, 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::silu_mul(&gate, &up)?.to_vec1::<f32>()?, [0., 64.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("silu_mul").entered();
    gated(Activation::Silu, gate, up)
}

/// `sigmoid(gate) * up`, as Qwen3.5 gates attention's output.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let gate = Tensor::new(&[0f32, 32.], &Device::Cpu)?;
/// let up = Tensor::new(&[5f32, 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::sigmoid_mul(&gate, &up)?.to_vec1::<f32>()?, [2.5, 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sigmoid_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("sigmoid_mul").entered();
    gated(Activation::Sigmoid, gate, up)
}

/// `gelu(gate) * up`, with the tanh approximation that `Tensor::gelu` and Gemma use.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let gate = Tensor::new(&[0f32, 32.], &Device::Cpu)?;
/// let up = Tensor::new(&[5f32, 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::gelu_mul(&gate, &up)?.to_vec1::<f32>()?, [0., 64.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("gelu_mul").entered();
    gated(Activation::GeluTanh, gate, up)
}

/// `gelu(gate) * up`, with the exact GELU of `Tensor::gelu_erf`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let gate = Tensor::new(&[0f32, 32.], &Device::Cpu)?;
/// let up = Tensor::new(&[5f32, 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::gelu_erf_mul(&gate, &up)?.to_vec1::<f32>()?, [0., 64.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_erf_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("gelu_erf_mul").entered();
    gated(Activation::GeluErf, gate, up)
}
