use super::{addressable, kernel};
use crate::dispatch::{self, Kernel};
use crate::reference;
use crate::spec::norm::{NormCall, RmsNorm, SoftmaxCall};
use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use tracing::trace_span;

kernel!(NormCall<'_>, norm::rms_norm, |call| [call.x, call.norm.weight()]
    .into_iter()
    .chain(call.residual));
kernel!(SoftmaxCall<'_>, norm::softmax, |call| [call.x]);

/// `xs / sqrt(mean(xs²) + eps) * alpha` over the last dimension.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[3f32, -3.]], &Device::Cpu)?;
/// let alpha = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::rms_norm(&xs, &alpha, 0.)?.to_vec2::<f32>()?, [[1., -2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    RmsNorm::new(alpha.clone(), eps.into()).forward(xs)
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("rms_norm").entered();
        let xs = addressable(xs)?;
        let call = NormCall::new(&xs, None, self)?;
        dispatch::run(&call, &xs, xs.shape(), || reference::norm::normalize(&xs, self))
    }
}

impl RmsNorm {
    /// The same as `forward`, which has gradients too. It is here because candle-nn has it.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }
}

/// An [`RmsNorm`] whose weight is `vb`'s `weight`, or ones if `vb` makes new variables.
///
/// ```
/// # use candle_core::{DType, Device};
/// let vb = candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let norm = candle_fused::rms_norm(64, 1e-5, vb.pp("input_layernorm"))?;
/// assert_eq!(norm.weight().dims(), [64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn load_rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm::new(vb.get_with_hints(size, "weight", Init::Const(1.))?, eps))
}

/// Returns `(norm(xs + residual), xs + residual)`, as two views of one buffer.
///
/// The sum is rounded before it is normalised, as it would be by two separate ops.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{RmsNorm, ops::add_rms_norm};
/// let xs = Tensor::new(&[1f32, 3.], &Device::Cpu)?;
/// let residual = Tensor::new(&[3f32, 1.], &Device::Cpu)?;
/// let (normed, sum) = add_rms_norm(&xs, &residual, &RmsNorm::new(xs.ones_like()?, 0.))?;
/// assert_eq!((normed.to_vec1::<f32>()?, sum.to_vec1::<f32>()?), (vec![1., 1.], vec![4., 4.]));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn add_rms_norm(xs: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<(Tensor, Tensor)> {
    let _span = trace_span!("add_rms_norm").entered();
    let (xs, residual) = (addressable(xs)?, addressable(residual)?);
    let call = NormCall::new(&xs, Some(&residual), norm)?;
    if dispatch::needs_reference(&call.tensors()) {
        return reference::add_rms_norm(&xs, &residual, norm);
    }
    let both = dispatch::run_kernel(&call, &xs, [&[2], xs.dims()].concat())?;
    Ok((both.get(0)?, both.get(1)?))
}

/// Softmax over the last dimension. A row that is all `-inf` gives zeros.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[7f32, 7., f32::NEG_INFINITY], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::softmax_last_dim(&xs)?.to_vec1::<f32>()?, [0.5, 0.5, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("softmax_last_dim").entered();
    let xs = addressable(xs)?;
    dispatch::run(&SoftmaxCall::new(&xs)?, &xs, xs.shape(), || reference::softmax_last_dim(&xs))
}
