//! candle-flash-attn's functions, with its signatures, on our kernels and on the CPU.
#![allow(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

use super::attention::run;
use crate::kernel::call::Check;
use crate::kernel::call::attention::{AttentionCall, AttentionOptions, Packed};
use candle_core::{Result, Tensor};
use tracing::trace_span;

/// A causal query sees no key to its right.
fn right_of(causal: bool) -> Option<usize> {
    causal.then_some(0)
}

fn options(
    alibi_slopes: Option<&Tensor>,
    scale: f32,
    [left, right]: [Option<usize>; 2],
    softcap: f32,
) -> AttentionOptions {
    let options = AttentionOptions::new(scale)
        .alibi(alibi_slopes.cloned())
        .sliding_window(left.map(|keys| keys.saturating_add(1)))
        .soft_cap((softcap != 0.).then_some(softcap));
    AttentionOptions { ahead: Some(right.unwrap_or(usize::MAX)), ..options }
}

/// `softmax(q kᵀ * softmax_scale) v`, as [`ops::sdpa`](crate::ops::sdpa) computes it, with tokens before
/// heads.
///
/// `q` and the result are `[batch, seq, heads, dim]`, and `k` and `v` are `[batch, kv_seq, kv_heads, dim]`.
/// The queries are the last of the `kv_seq` tokens. Unlike candle-flash-attn's, this takes f32, any head size
/// and any view, runs on the CPU, and has gradients.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let q = Tensor::zeros((1, 2, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::arange(0f32, 5., &Device::Cpu)?.reshape((1, 5, 1, 1))?;
/// let y = candle_fused::flash_attn(&q, &v, &v, 1., true)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1.5, 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, right_of(causal))
}

/// [`flash_attn`], where a query sees its own key and this many on each side. `None` is no limit.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, left, right, 0.)
}

/// [`flash_attn`] with [ALiBi](AttentionOptions::alibi).
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, right_of(causal))
}

/// [`flash_attn_windowed`] with [ALiBi](AttentionOptions::alibi).
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, Some(alibi_slopes), softmax_scale, left, right, 0.)
}

/// [`flash_attn_alibi_windowed`] with a [soft cap](AttentionOptions::soft_cap), unless that is zero.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let (_span, check) = (trace_span!("flash_attn").entered(), Check("flash_attn"));
    let [batch, _, _, dim] = check.dims("q", q, "[batch, seq, heads, dim]")?;
    let [_, kv_seq, kv_heads, _] = check.dims("k", k, "[batch, kv_seq, kv_heads, dim]")?;
    check.shape("k", k, &[batch, kv_seq, kv_heads, dim])?;
    check.shape("v", v, &[batch, kv_seq, kv_heads, check.width("v", v)?])?;
    let (q, k, v) = (q.transpose(1, 2)?, k.transpose(1, 2)?, v.transpose(1, 2)?);
    let options =
        options(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap);
    let call = AttentionCall::dense_with(check, [&q, &k, &v], None, options)?;
    run(&AttentionCall { is_token_major: true, ..call })
}

/// [`flash_attn`] for sequences that lie one after another, as `[tokens, heads, dim]`.
///
/// `seqlens_q` and `seqlens_k` are `[batch + 1]`: where each sequence's queries or keys begin, and then where
/// the last one's end. The two longest lengths only choose the kernel. Starts that don't rise are an error on
/// the CPU, and on CUDA give NaN.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let q = Tensor::zeros((2, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::arange(0f32, 5., &Device::Cpu)?.reshape((5, 1, 1))?;
/// let [queries, keys] = [[0u32, 1, 2], [0, 2, 5]].map(|starts| Tensor::new(&starts, &Device::Cpu));
/// let y = candle_fused::flash_attn_varlen(&q, &v, &v, &queries?, &keys?, 1, 3, 1., true)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [0.5, 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_windowed(
        q,
        k,
        v,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        right_of(causal),
    )
}

/// [`flash_attn_varlen`] with the window of [`flash_attn_windowed`].
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.,
    )
}

/// [`flash_attn_varlen`] with [ALiBi](AttentionOptions::alibi).
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        right_of(causal),
    )
}

/// [`flash_attn_varlen_windowed`] with [ALiBi](AttentionOptions::alibi).
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.,
    )
}

/// [`flash_attn_varlen_alibi_windowed`] with a [soft cap](AttentionOptions::soft_cap), unless that is zero.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let (_span, check) = (trace_span!("flash_attn_varlen").entered(), Check("flash_attn_varlen"));
    let longest = [max_seqlen_q, max_seqlen_k];
    let packed = Packed { query_starts: seqlens_q, key_starts: seqlens_k, longest };
    let options =
        options(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap);
    run(&AttentionCall::ragged(check, [q, k, v], packed, options)?)
}
