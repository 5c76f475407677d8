use super::{activation, addressable, kernel};
use crate::kernel::call::norm::{Added, Norm, NormCall, RmsNorm, SoftmaxCall};
use crate::kernel::dispatch::{self, Kernel};
use crate::kernel::{reference, stock};
use candle_core::{Module, Result, Tensor, shape::Dim};
use candle_nn::VarBuilder;
use tracing::trace_span;

kernel!(NormCall<'_>, norm::normalize, |call| NormCall::tensors(call));
kernel!(SoftmaxCall<'_>, norm::softmax, |call| [call.x]);

/// With a residual before it, also returns the sum. The two are then views of one buffer.
pub(super) fn run<'a>(
    op: &'static str,
    xs: &Tensor,
    residual: Option<(Added, &Tensor)>,
    norm: impl Into<Norm<'a>>,
) -> Result<(Tensor, Tensor)> {
    run_checked(NormCall::new(op, xs, residual, norm)?)
}

pub(super) fn run_checked(mut call: NormCall) -> Result<(Tensor, Tensor)> {
    for tensor in [&mut call.x].into_iter().chain(call.residual.as_mut().map(|(_, tensor)| tensor))
    {
        *tensor = addressable(tensor)?.into_owned();
    }
    let x = call.x.clone();
    if dispatch::needs_reference(&Kernel::tensors(&call)) {
        if stock::serves(&Kernel::tensors(&call))
            && let Some(normed) = stock::normalize(&call)?
        {
            return Ok((normed, x));
        }
        return reference::norm::evaluate(&call);
    }
    if call.residual(Added::Before).is_none() {
        return Ok((dispatch::run_kernel(&call, &x, x.shape())?, x));
    }
    let both = dispatch::run_kernel(&call, &x, [&[2], x.dims()].concat())?;
    Ok((both.get(0)?, both.get(1)?))
}

/// A layer's `forward`. candle-nn's layers take any weight and bias that broadcast to the input.
pub(super) fn forward(op: &'static str, xs: &Tensor, norm: Norm) -> Result<Tensor> {
    match norm.only_broadcasts_to(xs) && xs.dtype().is_float() {
        true => reference::norm::normalize(xs, norm),
        false => Ok(run(op, xs, None, norm)?.0),
    }
}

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

/// `xs / sqrt(mean(xs²) + eps)`, as Gemma 4 has it for values.
pub fn rms_norm_no_weight(xs: &Tensor, eps: f32) -> Result<Tensor> {
    let _span = trace_span!("rms_norm_no_weight").entered();
    Ok(run("rms_norm_no_weight", xs, None, Norm::without_weight(eps))?.0)
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("rms_norm").entered();
        forward("rms_norm", xs, self.into())
    }
}

impl RmsNorm {
    /// The same as `forward`, which has gradients too. It is here because candle-nn has it.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }
}

/// Loads an [`RmsNorm`], as `candle_nn::rms_norm` does.
///
/// ```
/// # use candle_core::{DType, Device};
/// let vb = candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let norm = candle_fused::rms_norm(64, 1e-5, vb.pp("input_layernorm"))?;
/// assert_eq!(norm.weight().dims(), [64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn load_rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, vb).map(Into::into)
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
    run("add_rms_norm", xs, Some((Added::Before, residual)), norm)
}

/// `norm(xs) + residual`, as Gemma has it after each block. It rounds as two separate ops would.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{RmsNorm, ops::rms_norm_add};
/// let xs = Tensor::new(&[4f32, -4.], &Device::Cpu)?;
/// assert_eq!(rms_norm_add(&xs, &xs, &RmsNorm::new(xs.ones_like()?, 0.))?.to_vec1::<f32>()?, [5., -5.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm_add(xs: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<Tensor> {
    let _span = trace_span!("rms_norm_add").entered();
    Ok(run("rms_norm_add", xs, Some((Added::After, residual)), norm)?.0)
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
    dispatch::run(&SoftmaxCall::new(&xs)?, &xs, xs.shape(), || match stock::serves(&[&xs]) {
        true => stock::softmax(&xs),
        false => reference::softmax_last_dim(&xs),
    })
}

/// Softmax over any dimension. Another than the last takes a second pass, which puts it back in its place.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[7f32, 0.], [7., -200.]], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::softmax(&xs, 0)?.to_vec2::<f32>()?, [[0.5, 1.], [0.5, 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let (dim, last) = (dim.to_index(xs.shape(), "softmax")?, xs.rank() - 1);
    // On the CPU, starting each of so many short rows costs more than candle's passes over all of them.
    if dim != last && xs.device().is_cpu() && (1..4).contains(&xs.dims()[dim]) {
        return candle_nn::ops::softmax(xs, dim)?.contiguous();
    }
    let result = softmax_last_dim(&xs.transpose(dim, last)?)?.transpose(dim, last)?;
    if result.is_contiguous() { Ok(result) } else { activation::copy(&result)?.contiguous() }
}
