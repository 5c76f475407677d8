//! Checked calls as candle-nn's own ops. They serve Metal, where those have fused kernels and we have none.
//!
//! `None` means that candle-nn has no such op, and the reference takes the call.

use super::call::activation::ActivationCall;
use super::call::attention::AttentionCall;
use super::call::norm::{Norm, NormCall};
use super::call::rope::RopeForm;
use super::reference;
use candle_core::{D, DType, Result, Tensor};
use candle_nn::{ops, rotary_emb};

/// candle-nn's fused ops would drop gradients, so tensors that track them are not for these.
pub fn serves(tensors: &[&Tensor]) -> bool {
    tensors.iter().all(|tensor| {
        let has_kernels = matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16);
        tensor.device().is_metal() && has_kernels && !tensor.track_op() && tensor.elem_count() > 0
    })
}

/// Unlike the reference, it makes no copies in f32.
pub fn activation(call: &ActivationCall) -> Result<Tensor> {
    reference::activation::formula(call, call.gate.clone(), call.up.as_ref())
}

pub fn normalize(NormCall { x, residual, norm, .. }: &NormCall) -> Result<Option<Tensor>> {
    let Norm { weight: Some(weight), offset: 0., bias, eps, removes_mean } = *norm else {
        return Ok(None);
    };
    if residual.is_some() || bias.is_some() != removes_mean {
        return Ok(None);
    }
    let (x, weight) = (x.contiguous()?, weight.contiguous()?);
    match bias {
        Some(bias) => ops::layer_norm(&x, &weight, &bias.contiguous()?, eps as f32).map(Some),
        None => ops::rms_norm(&x, &weight, eps as f32).map(Some),
    }
}

pub fn softmax(x: &Tensor) -> Result<Tensor> {
    ops::softmax_last_dim(&x.contiguous()?)
}

pub fn rope(form: RopeForm, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (rope, seq_axis): (fn(&_, &_, &_) -> _, _) = match form {
        RopeForm::HalfSplit => (rotary_emb::rope, 2),
        RopeForm::Interleaved => (rotary_emb::rope_i, 2),
        RopeForm::TokenMajor => (rotary_emb::rope_thd, 1),
    };
    let used = |table: &Tensor| table.narrow(D::Minus2, 0, x.dim(seq_axis)?)?.contiguous();
    rope(&x.contiguous()?, &used(cos)?, &used(sin)?)
}

/// candle-nn refuses most head sizes and many masks, and then the reference takes the call.
pub fn attention(call: &AttentionCall) -> Option<Tensor> {
    let ([q, k, v], mask) = attention_operands(call).ok()??;
    let (options, causal) = (&call.options, call.options.keys_ahead() == 0);
    let cap = options.soft_cap.unwrap_or(1.);
    let y = ops::sdpa(&q, &k, &v, mask.as_ref(), causal, options.scale, cap).ok()?;
    if call.is_token_major { y.transpose(1, 2).and_then(|y| y.contiguous()).ok() } else { Some(y) }
}

type Operands = ([Tensor; 3], Option<Tensor>);

/// Only what candle-nn's kernels read as we mean it. They ignore a mask's offset, a mask for one query, and
/// most strides.
fn attention_operands(call: &AttentionCall) -> Result<Option<Operands>> {
    let (options, sizes) = (&call.options, call.sizes);
    let is_plain = call.is_dense()
        && options.window.is_none()
        && [0, usize::MAX].contains(&options.keys_ahead())
        && options.soft_cap != Some(1.)
        && call.sinks().or(call.alibi_slopes()).is_none()
        && sizes.key_dim == sizes.value_dim
        && sizes.tokens <= sizes.capacity;
    let is_read = |mask: &Tensor| sizes.tokens > 1 && mask.layout().start_offset() == 0;
    if !is_plain || !call.mask.iter().all(|mask| is_read(mask) && mask.stride()[3] == 1) {
        return Ok(None);
    }
    // A slice of a `KvCache` is read in place.
    let by_head = |cache: &Tensor| {
        let (cache, dim) = (cache.transpose(1, 2)?, sizes.key_dim);
        let between_heads = cache.stride()[1];
        let is_regular = cache.stride() == [sizes.kv_heads * between_heads, between_heads, dim, 1];
        if is_regular { Ok(cache) } else { cache.force_contiguous() }
    };
    let query = call.query.transpose(1, 2)?.contiguous()?;
    let mask = call.mask.as_ref().map(|mask| mask.transpose(1, 2)).transpose()?;
    Ok(Some(([query, by_head(&call.keys)?, by_head(&call.values)?], mask)))
}

/// candle-nn's ops run on the CPU too, all but its attention.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::call::activation::Activation;
    use crate::{LayerNorm, RmsNorm};
    use candle_core::Device;

    /// A view that is not contiguous.
    fn view(dims: &[usize]) -> Result<Tensor> {
        let count = dims.iter().product::<usize>() as f32;
        let values = Tensor::arange(0., 2. * count, &Device::Cpu)?.sin()?;
        values.reshape([dims, &[2]].concat())?.get_on_dim(dims.len(), 1)
    }

    fn assert_same(got: Tensor, want: Tensor) -> Result<()> {
        assert!((got - want)?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-4);
        Ok(())
    }

    #[test]
    fn row_ops_equal_the_reference_on_views() -> Result<()> {
        let (x, row) = (view(&[2, 3, 4, 8])?, view(&[8])?);
        let plain = RmsNorm::new(row.clone(), 1e-5);
        for (norm, is_stock) in [
            (LayerNorm::new(row.clone(), row.clone(), 1e-5), true),
            (plain.clone().into(), true),
            (plain.with_unit_offset().into(), false),
            (LayerNorm::new_no_bias(row, 1e-5), false),
        ] {
            let call = NormCall::new("norm", &x, None, &norm)?;
            let (got, want) = (normalize(&call)?, reference::norm::evaluate(&call)?.0);
            assert_eq!(got.is_some(), is_stock);
            got.map_or(Ok(()), |got| assert_same(got, want))?;
        }
        assert_same(softmax(&x)?, reference::softmax_last_dim(&x)?)?;
        let gated = ActivationCall::gated(Activation::Sigmoid, &x, &x)?;
        assert_same(activation(&gated)?, reference::sigmoid_mul(&x, &x)?)?;
        for table in [view(&[6, 4])?, view(&[2, 6, 4])?] {
            let turned = |form| rope(form, &x, &table, &table);
            assert_same(turned(RopeForm::HalfSplit)?, reference::rope(&x, &table, &table)?)?;
            assert_same(turned(RopeForm::Interleaved)?, reference::rope_i(&x, &table, &table)?)?;
            assert_same(turned(RopeForm::TokenMajor)?, reference::rope_thd(&x, &table, &table)?)?;
        }
        Ok(())
    }

    #[test]
    fn attention_keeps_a_mask_that_would_be_ignored() -> Result<()> {
        let (q, k) = (view(&[1, 4, 3, 32])?, view(&[1, 2, 5, 32])?);
        let masks = view(&[2, 5])?.contiguous()?;
        let operands = |q: &Tensor, mask: usize| {
            attention_operands(&AttentionCall::dense(
                [q, &k, &k],
                Some(&masks.get(mask)?),
                true,
                1.,
                1.,
            )?)
        };
        let Some((qkv, Some(mask))) = operands(&q, 0)? else { panic!("a plain call was kept") };
        assert!(qkv.iter().all(Tensor::is_contiguous) && mask.dims() == [1, 4, 3, 5]);
        assert!(operands(&q, 1)?.is_none() && operands(&q.narrow(2, 0, 1)?, 0)?.is_none());
        Ok(())
    }
}
