use super::{computed_wide, widened};
use crate::spec::layer_norm::{LayerNorm, LayerNormCall};
use crate::spec::norm::{NormCall, RmsNorm, SoftmaxCall};
use candle_core::{D, DType, Result, Tensor};

pub(crate) fn normalize(x: &Tensor, norm: &RmsNorm) -> Result<Tensor> {
    computed_wide(x, |x| {
        let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + norm.eps())?.sqrt()?;
        let weight = (widened(norm.weight())? + f64::from(norm.weight_offset()))?;
        x.broadcast_div(&rms)?.broadcast_mul(&weight)
    })
}

/// Defines [`ops::rms_norm`](crate::ops::rms_norm).
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    let norm = RmsNorm::new(alpha.clone(), eps.into());
    NormCall::new(xs, None, &norm)?;
    normalize(xs, &norm)
}

/// Defines [`ops::add_rms_norm`](crate::ops::add_rms_norm).
pub fn add_rms_norm(xs: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<(Tensor, Tensor)> {
    NormCall::new(xs, Some(residual), norm)?;
    let sum = computed_wide(xs, |xs| xs + widened(residual)?)?;
    Ok((normalize(&sum, norm)?, sum))
}

pub(crate) fn standardize(x: &Tensor, norm: &LayerNorm) -> Result<Tensor> {
    computed_wide(x, |x| {
        let x = if norm.remove_mean() { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x };
        let deviation = (x.sqr()?.mean_keepdim(D::Minus1)? + norm.eps())?.sqrt()?;
        let scaled = x.broadcast_div(&deviation)?.broadcast_mul(&widened(norm.weight())?)?;
        norm.bias()
            .into_iter()
            .try_fold(scaled, |scaled, bias| scaled.broadcast_add(&widened(bias)?))
    })
}

/// Defines [`ops::layer_norm`](crate::ops::layer_norm).
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    let norm = LayerNorm::new(alpha.clone(), beta.clone(), eps.into());
    LayerNormCall::new(xs, None, &norm)?;
    standardize(xs, &norm)
}

/// Defines [`ops::add_layer_norm`](crate::ops::add_layer_norm).
pub fn add_layer_norm(
    xs: &Tensor,
    residual: &Tensor,
    norm: &LayerNorm,
) -> Result<(Tensor, Tensor)> {
    LayerNormCall::new(xs, Some(residual), norm)?;
    let sum = computed_wide(xs, |xs| xs + widened(residual)?)?;
    Ok((standardize(&sum, norm)?, sum))
}

/// Defines [`ops::softmax_last_dim`](crate::ops::softmax_last_dim).
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    SoftmaxCall::new(xs)?;
    computed_wide(xs, |xs| {
        // A finite maximum and a non-zero sum make a row of -inf come out as zeros.
        let lowest = if xs.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() };
        let max = xs.detach().max_keepdim(D::Minus1)?.maximum(lowest)?;
        let terms = xs.broadcast_sub(&max)?.exp()?;
        let sum = terms.sum_keepdim(D::Minus1)?;
        let empty = sum.detach().eq(0.)?.to_dtype(sum.dtype())?;
        terms.broadcast_div(&(sum + empty)?)
    })
}
