use super::kernel;
use crate::kernel::call::Check;
use crate::kernel::call::attention::{AttentionCall, AttentionOptions};
use crate::kernel::call::packed::PackedSequences;
use crate::kernel::call::qkv::{QkvCall, Store};
use crate::kernel::inputs::Few;
use crate::kernel::{dispatch, reference, stock};
use candle_core::{Result, Tensor};
use tracing::trace_span;

kernel!(AttentionCall<'_>, attention::attention, |call| AttentionCall::tensors(call));

fn needs_reference(call: &AttentionCall) -> bool {
    let others: Few<_> = call.tensors_but_caches().collect();
    dispatch::needs_reference_with_caches(&others, [&call.keys, &call.values])
}

pub(crate) fn run(call: &AttentionCall) -> Result<Tensor> {
    match needs_reference(call) {
        true => (stock::serves(&call.tensors()).then(|| stock::attention(call)).flatten())
            .map_or_else(|| reference::attention::evaluate(call), Ok),
        false => dispatch::run_kernel(call, &call.query, call.result_shape()),
    }
}

/// A step of a `PagedKvCache`: runs `qkv`, and then attends from its queries if it has any, or else
/// from `call`'s. On CUDA a decode step is one launch.
pub(crate) fn store_and_run(
    qkv: &QkvCall,
    store: Store,
    mut call: AttentionCall,
) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if !needs_reference(&call)
        && let Some(joined) = crate::kernel::cuda::attention::QkvDecode::new(qkv, &call)?
    {
        let result = dispatch::run_on_caches(&joined, store.caches, call.result_shape())?;
        return candle_core::Context::context(result, "internal error: no result");
    }
    if let Some(query) = super::qkv::run_storing(qkv, store)? {
        call.query = query.reshape(call.query.shape())?;
    }
    run(&call)
}

/// `softmax(q kᵀ * scale + mask) v`, without ever holding the scores.
///
/// - `q` is `[batch, heads, seq, dim]`, `k` is `[batch, kv_heads, kv_seq, dim]` and `v` is
///   `[batch, kv_heads, kv_seq, value_dim]`, where `kv_heads` divides `heads`. Any view will do.
/// - `mask` broadcasts to `[batch, heads, seq, kv_seq]`. It is added to the scores, or in u8 it is zero
///   where a key is hidden. One for padding, `[batch, 1, 1, kv_seq]`, costs the least.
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

/// [`sdpa`] with any of the [options](AttentionOptions), for which candle-nn's signature has no room.
pub fn sdpa_with(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let _span = trace_span!("sdpa").entered();
    let options = options.clone().causal(do_causal);
    run(&AttentionCall::dense_with(Check("sdpa"), [q, k, v], mask, options)?)
}

/// An encoder's attention: each token sees its whole sequence, or a window on both sides, unless the
/// options make it [causal](AttentionOptions::causal).
///
/// `q` is `[tokens, heads, dim]`, and `k` and `v` are `[tokens, kv_heads, ..]`, with the sequences
/// one after another.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// use candle_fused::{AttentionOptions, PackedSequences, ops::sdpa_packed};
/// let sequences = PackedSequences::new(&[2, 3], &Device::Cpu)?;
/// let v = Tensor::arange(0f32, 5., &Device::Cpu)?.reshape((5, 1, 1))?;
/// let y = sdpa_packed(&v.zeros_like()?, &v, &v, &sequences, &AttentionOptions::new(1.).sliding_window(2))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [0.5, 0.5, 2.5, 3., 3.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sdpa_packed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    sequences: &PackedSequences,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let _span = trace_span!("sdpa_packed").entered();
    run(&AttentionCall::packed([q, k, v], sequences, options)?)
}
