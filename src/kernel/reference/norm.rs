use super::{computed_wide, widened};
use crate::kernel::call::group_norm::{GroupNorm, GroupNormCall};
use crate::kernel::call::layer_norm::LayerNorm;
use crate::kernel::call::norm::{Added, Norm, NormCall, RmsNorm, SoftmaxCall, adaptive_factors};
use candle_core::{D, DType, Result, Tensor};

pub(crate) fn normalize(x: &Tensor, norm: Norm) -> Result<Tensor> {
    computed_wide(x, |mut x| {
        if norm.removes_mean {
            x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        }
        x = x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + norm.eps)?.sqrt()?)?;
        if let Some(weight) = norm.weight {
            x = x.broadcast_mul(&(widened(weight)? + f64::from(norm.offset))?)?;
        }
        norm.bias.into_iter().try_fold(x, |x, bias| x.broadcast_add(&widened(bias)?))
    })
}

/// The result, and what was normalised.
pub(crate) fn evaluate(call: &NormCall) -> Result<(Tensor, Tensor)> {
    let with_residual = |x: &Tensor, added| match call.residual(added) {
        Some(residual) => computed_wide(x, |x| x + widened(residual)?),
        None => Ok(x.clone()),
    };
    let x = with_residual(&call.x, Added::Before)?;
    Ok((with_residual(&normalize(&x, call.norm)?, Added::After)?, x))
}

/// Defines [`ops::rms_norm`](crate::ops::rms_norm).
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    let norm = RmsNorm::new(alpha.clone(), eps.into());
    Ok(evaluate(&NormCall::new("rms_norm", xs, None, &norm)?)?.0)
}

/// Defines [`ops::rms_norm_no_weight`](crate::ops::rms_norm_no_weight).
pub fn rms_norm_no_weight(xs: &Tensor, eps: f32) -> Result<Tensor> {
    Ok(evaluate(&NormCall::new("rms_norm_no_weight", xs, None, Norm::without_weight(eps))?)?.0)
}

/// Defines [`ops::add_rms_norm`](crate::ops::add_rms_norm).
pub fn add_rms_norm(xs: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<(Tensor, Tensor)> {
    evaluate(&NormCall::new("add_rms_norm", xs, Some((Added::Before, residual)), norm)?)
}

/// Defines [`ops::rms_norm_add`](crate::ops::rms_norm_add).
pub fn rms_norm_add(xs: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<Tensor> {
    Ok(evaluate(&NormCall::new("rms_norm_add", xs, Some((Added::After, residual)), norm)?)?.0)
}

/// Defines [`ops::layer_norm`](crate::ops::layer_norm).
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    let norm = LayerNorm::new(alpha.clone(), beta.clone(), eps.into());
    Ok(evaluate(&NormCall::new("layer_norm", xs, None, &norm)?)?.0)
}

/// Defines [`ops::add_layer_norm`](crate::ops::add_layer_norm).
pub fn add_layer_norm(
    xs: &Tensor,
    residual: &Tensor,
    norm: &LayerNorm,
) -> Result<(Tensor, Tensor)> {
    evaluate(&NormCall::new("add_layer_norm", xs, Some((Added::Before, residual)), norm)?)
}

/// Defines [`ops::ada_layer_norm`](crate::ops::ada_layer_norm).
pub fn ada_layer_norm(xs: &Tensor, scale: &Tensor, shift: &Tensor, eps: f32) -> Result<Tensor> {
    Ok(evaluate(&NormCall::adaptive(xs, &adaptive_factors(xs, [scale, shift])?, eps)?)?.0)
}

/// Defines [`GroupNorm`]'s `forward`.
pub fn group_norm(xs: &Tensor, norm: &GroupNorm) -> Result<Tensor> {
    let GroupNormCall { x, channel_len, weight, bias, .. } = GroupNormCall::new(xs, norm)?;
    let normalized = computed_wide(&x, |x| {
        let plain = Norm { eps: norm.eps, removes_mean: true, ..Norm::without_weight(0.) };
        let by_channel = normalize(&x, plain)?.reshape(((), weight.elem_count(), channel_len))?;
        let scaled = by_channel.broadcast_mul(&widened(&weight)?.unsqueeze(1)?)?;
        let shifted = scaled.broadcast_add(&widened(&bias)?.unsqueeze(1)?)?;
        if norm.has_silu { shifted.silu() } else { Ok(shifted) }
    });
    normalized?.reshape(xs.shape())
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
