use super::kernel;
use crate::spec::attention::AttentionCall;
use crate::{dispatch, reference};
use candle_core::{Result, Tensor};
use tracing::trace_span;

kernel!(AttentionCall<'_>, attention::attention, |call| AttentionCall::tensors(call));

pub(crate) fn run(call: &AttentionCall) -> Result<Tensor> {
    dispatch::run(call, &call.query, call.result_shape(), || reference::attention::evaluate(call))
}

/// `softmax(q kᵀ * scale + mask) v`, without ever holding the scores.
///
/// - `q` is `[batch, heads, seq, dim]`, `k` is `[batch, kv_heads, kv_seq, dim]` and `v` is
///   `[batch, kv_heads, kv_seq, value_dim]`, where `kv_heads` divides `heads`. Any view will do.
/// - `mask` is added to the scores, and broadcasts to `[batch, heads, seq, kv_seq]`.
/// - With `do_causal`, the queries are the last `seq` of the `kv_seq` tokens.
/// - Unless `softcapping` is 1.0, a scaled score `s` becomes `softcapping * tanh(s / softcapping)`
///   before the mask is added.
///
/// The result is `[batch, heads, seq, value_dim]`. A query that can see no key gives zeros.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let q = Tensor::zeros((1, 1, 2, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::arange(0f32, 5., &Device::Cpu)?.reshape((1, 1, 5, 1))?;
/// let y = candle_fused::ops::sdpa(&q, &v, &v, None, true, 1., 1.)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1.5, 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let _span = trace_span!("sdpa").entered();
    run(&AttentionCall::dense([q, k, v], mask, do_causal, scale, softcapping)?)
}
