use super::addressable;
use super::norm::{forward, run, run_checked};
use crate::kernel::call::layer_norm::LayerNorm;
use crate::kernel::call::norm::{Added, NormCall, adaptive_factors};
use candle_core::{Module, Result, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};
use tracing::trace_span;

/// `(xs - mean) / sqrt(variance + eps) * alpha + beta`, along the last dimension.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let row = |values: [f32; 2]| Tensor::new(&values, &Device::Cpu);
/// let y = candle_fused::ops::layer_norm(&row([3., 7.])?, &row([1., 2.])?, &row([5., 5.])?, 0.)?;
/// assert_eq!(y.to_vec1::<f32>()?, [4., 7.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    LayerNorm::new(alpha.clone(), beta.clone(), eps.into()).forward(xs)
}

impl Module for LayerNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("layer_norm").entered();
        forward("layer_norm", xs, self.into())
    }
}

/// Returns `(norm(xs + residual), xs + residual)`, as [`add_rms_norm`](super::add_rms_norm) does.
pub fn add_layer_norm(
    xs: &Tensor,
    residual: &Tensor,
    norm: &LayerNorm,
) -> Result<(Tensor, Tensor)> {
    let _span = trace_span!("add_layer_norm").entered();
    run("add_layer_norm", xs, Some((Added::Before, residual)), norm)
}

/// adaLN: `(xs - mean) / sqrt(variance + eps) * (1 + scale) + shift`, along the last dimension.
///
/// `scale` and `shift` broadcast to `xs`. In a diffusion transformer they are `[batch, 1, width]`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[3f32, 7.], [7., 3.]], &Device::Cpu)?;
/// let scale = Tensor::new(&[[0f32, 0.], [1., 2.]], &Device::Cpu)?;
/// let y = candle_fused::ops::ada_layer_norm(&xs, &scale, &xs.ones_like()?, 0.)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[0., 2.], [3., -2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn ada_layer_norm(xs: &Tensor, scale: &Tensor, shift: &Tensor, eps: f32) -> Result<Tensor> {
    let _span = trace_span!("ada_layer_norm").entered();
    let mut factors = adaptive_factors(xs, [scale, shift])?;
    for factor in &mut factors {
        *factor = addressable(factor)?.into_owned();
    }
    Ok(run_checked(NormCall::adaptive(xs, &factors, eps)?)?.0)
}

/// Loads a [`LayerNorm`], as `candle_nn::layer_norm` does.
pub fn load_layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(Into::into)
}

/// Loads a [`LayerNorm`] with no shift, as `candle_nn::layer_norm_no_bias` does.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(Into::into)
}
