use super::{norm::softmax_last_dim, read_indices, widened};
use crate::kernel::call::Check;
use crate::kernel::call::attention::{AttentionCall, AttentionOptions, PagedBatch, Sequence};
use crate::kernel::call::packed::PackedSequences;
use candle_core::{DType, Result, Tensor};

/// One sequence's `[tokens, heads, value_dim]` result.
fn attend(call: &AttentionCall, sequence: &Sequence) -> Result<Tensor> {
    let sizes = &call.sizes;
    let tokens = sequence.tokens.len();
    let visible = |token| call.options.visible(sequence.context_len, tokens, token);
    let keys = visible(0).start..sequence.context_len;
    let query =
        widened(&call.query.get(sequence.outer)?.narrow(0, sequence.tokens.start, tokens)?)?;
    if keys.is_empty() {
        return Tensor::zeros(
            (tokens, sizes.heads, sizes.value_dim),
            query.dtype(),
            query.device(),
        );
    }

    // Each KV head multiplies the rows of its whole group at once.
    let gather = |cache: &Tensor| {
        let pages =
            sequence.blocks.iter().map(|&block| cache.get(block)).collect::<Result<Vec<_>>>()?;
        let skipped = sequence.first_slot + keys.start - sequence.first_page * sizes.block_size;
        let rows = Tensor::cat(&pages, 0)?.narrow(0, skipped, keys.len())?;
        widened(&rows)?.to_dtype(query.dtype())?.transpose(0, 1)?.contiguous()
    };
    let rows = query.transpose(0, 1)?.contiguous()?.reshape((sizes.kv_heads, (), sizes.key_dim))?;
    let products =
        rows.matmul(&gather(&call.keys)?.t()?)?.reshape((sizes.heads, tokens, keys.len()))?;

    let mut scores = (products * f64::from(call.options.scale))?;
    if let Some(cap) = call.options.soft_cap.map(f64::from) {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(mask) = &call.mask {
        let stored = mask.get(sequence.outer)?.transpose(0, 1)?;
        // The logarithm makes 0 of a visible key's 1, and -inf of a hidden one's 0.
        let is_boolean = stored.dtype() == DType::U8;
        let mask = if is_boolean { widened(&stored.ne(0u8)?)?.log()? } else { widened(&stored)? };
        let mask = mask.narrow(2, keys.start, keys.len())?;
        scores = (&scores + mask.to_dtype(scores.dtype())?)?;
    }
    let of_heads =
        |numbers: &Tensor| widened(numbers)?.to_dtype(query.dtype())?.reshape(((), 1, 1));
    if let Some(slopes) = call.alibi_slopes() {
        let distances = (0..tokens).flat_map(|token| {
            keys.clone()
                .map(move |key| (key + tokens).abs_diff(sequence.context_len + token) as f32)
        });
        let distances = Tensor::from_iter(distances, scores.device())?.to_dtype(scores.dtype())?;
        scores = (scores - of_heads(slopes)?.broadcast_mul(&distances.reshape((tokens, ()))?)?)?;
    }
    let hidden = (0..tokens).flat_map(|token| {
        let visible = visible(token);
        keys.clone().map(move |key| if visible.contains(&key) { 0. } else { f32::NEG_INFINITY })
    });
    let hidden = Tensor::from_iter(hidden, scores.device())?.reshape((tokens, keys.len()))?;
    scores = scores.broadcast_add(&hidden.to_dtype(scores.dtype())?)?;
    if let Some(sinks) = call.sinks() {
        let sinks = of_heads(sinks)?.broadcast_as((sizes.heads, tokens, 1))?;
        scores = Tensor::cat(&[scores, sinks], 2)?;
    }
    let weights = softmax_last_dim(&scores)?.narrow(2, 0, keys.len())?.contiguous()?;

    // Tensor cores take the weights in the activations' dtype, as any product in that dtype would.
    let weights = widened(&weights.to_dtype(call.query.dtype())?)?;
    let mixed =
        weights.reshape((sizes.kv_heads, (), keys.len()))?.matmul(&gather(&call.values)?)?;
    (mixed * f64::from(call.value_scale))?
        .reshape((sizes.heads, tokens, sizes.value_dim))?
        .transpose(0, 1)
}

pub(crate) fn evaluate(call: &AttentionCall) -> Result<Tensor> {
    let (shape, dtype) = (call.result_shape(), call.query.dtype());
    if shape.contains(&0) {
        return Tensor::zeros(shape, dtype, call.query.device());
    }
    let sequences = call.sequences(read_indices)?;
    let results =
        sequences.iter().map(|sequence| attend(call, sequence)).collect::<Result<Vec<_>>>()?;
    let joined = match call.is_dense() {
        false => Tensor::cat(&results, 0)?,
        true if call.is_token_major => Tensor::stack(&results, 0)?,
        true => Tensor::stack(&results, 0)?.transpose(1, 2)?,
    };
    joined.contiguous()?.to_dtype(dtype)
}

/// Defines [`ops::sdpa`](crate::ops::sdpa).
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    evaluate(&AttentionCall::dense([q, k, v], mask, do_causal, scale, softcapping)?)
}

/// Defines [`ops::sdpa_with`](crate::ops::sdpa_with).
pub fn sdpa_with(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let options = options.clone().causal(do_causal);
    evaluate(&AttentionCall::dense_with(Check("sdpa"), [q, k, v], mask, options)?)
}

/// Defines [`ops::sdpa_packed`](crate::ops::sdpa_packed).
pub fn sdpa_packed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    sequences: &PackedSequences,
    options: &AttentionOptions,
) -> Result<Tensor> {
    evaluate(&AttentionCall::packed([q, k, v], sequences, options)?)
}

/// Defines [`paged::paged_attention`](crate::paged::paged_attention).
pub fn paged_attention(
    query: &Tensor,
    key_cache: &Tensor,
    value_cache: &Tensor,
    block_tables: &Tensor,
    context_lens: &Tensor,
    scale: f32,
) -> Result<Tensor> {
    let batch = PagedBatch::new(block_tables, context_lens);
    paged_attention_with(query, key_cache, value_cache, &batch, &AttentionOptions::new(scale))
}

/// Defines [`paged::paged_attention_with`](crate::paged::paged_attention_with).
pub fn paged_attention_with(
    query: &Tensor,
    key_cache: &Tensor,
    value_cache: &Tensor,
    batch: &PagedBatch,
    options: &AttentionOptions,
) -> Result<Tensor> {
    evaluate(&AttentionCall::paged(query, [key_cache, value_cache], batch, options)?)
}
