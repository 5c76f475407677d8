use super::{read_indices, widened};
use crate::kernel::call::Check;
use crate::kernel::call::recurrent::{
    ConvCall, DeltaCall, GateWeights, L2_EPS, Member, RecurrentBatch,
};
use candle_core::{D, Result, Tensor};
use candle_nn::ops::sigmoid;

/// Runs `advance(member, state) -> (its rows of the result, new state)` for each sequence.
fn for_each_member(
    (check, batch): (Check, &RecurrentBatch),
    like: &Tensor,
    states: &Tensor,
    advance: impl Fn(&Member, Tensor) -> Result<(Tensor, Tensor)>,
) -> Result<Tensor> {
    if like.elem_count() == 0 {
        return Ok(like.clone());
    }
    if !states.is_contiguous() {
        return Err(check.error("as plain tensor math, this needs contiguous states"));
    }
    let mut rows = Vec::new();
    for member in batch.members(check, [like.dim(0)?, states.dim(0)?], read_indices)? {
        let state = match member.read {
            // A copy, as the slot may be written before a gradient reads it.
            Some(slot) => states.get(slot)?.force_contiguous()?,
            None => Tensor::zeros(&states.dims()[1..], states.dtype(), states.device())?,
        };
        let (result, state) = advance(&member, state)?;
        if let Some(slot) = member.write {
            states.slice_set(&state.detach().unsqueeze(0)?.contiguous()?, 0, slot)?;
        }
        rows.push(result);
    }
    Tensor::cat(&rows, 0)?.to_dtype(like.dtype())
}

pub(crate) fn convolve(call: &ConvCall) -> Result<Tensor> {
    for_each_member((call.check, &call.batch), &call.x, call.states, |member, earlier| {
        let (count, weight) = (member.tokens.len(), call.weight.to_dtype(earlier.dtype())?);
        let x =
            Tensor::cat(&[earlier, widened(&call.x.narrow(0, member.tokens.start, count)?)?], 0)?;
        let term = |tap| x.narrow(0, tap, count)?.broadcast_mul(&weight.get_on_dim(1, tap)?);
        let sum = (1..call.taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?;
        Ok((if call.has_silu { sum.silu()? } else { sum }, x.narrow(0, count, call.taps - 1)?))
    })
}

fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.)?.log()?
}

pub(crate) fn delta_rule(call: &DeltaCall) -> Result<Tensor> {
    let ([q, k, v], heads, dtype) = (call.qkv, call.heads, call.states.dtype());
    let key_heads = (0..heads.heads).map(|head| heads.key_head(head) as u32);
    let key_heads = Tensor::from_iter(key_heads, q.device())?;
    for_each_member((call.check, &call.batch), v, call.states, |member, mut state| {
        let own =
            |x: &Tensor| x.narrow(0, member.tokens.start, member.tokens.len())?.to_dtype(dtype);
        let unit = |x: &Tensor| {
            let x = own(x)?.contiguous()?.index_select(&key_heads, 1)?;
            x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + L2_EPS)?.sqrt()?)
        };
        let (q, k, v) = ((unit(q)? / (heads.key_dim as f64).sqrt())?, unit(k)?, own(v)?);
        let (mut log_decay, mut beta) = (own(call.log_decay)?, own(call.beta)?);
        if let Some(GateWeights { a_log, dt_bias }) = call.gate_weights {
            let step = softplus(&log_decay.broadcast_add(&dt_bias.to_dtype(dtype)?)?)?;
            log_decay = step.broadcast_mul(&a_log.to_dtype(dtype)?.exp()?.neg()?)?;
            beta = sigmoid(&beta)?;
        }
        let (decay, mut rows) = (log_decay.exp()?, Vec::new());
        for token in 0..member.tokens.len() {
            let (q, k) = (q.get(token)?.unsqueeze(2)?, k.get(token)?.unsqueeze(2)?);
            state = state.broadcast_mul(&decay.get(token)?.reshape(((), 1, 1))?)?;
            let error = (v.get(token)? - state.broadcast_mul(&k)?.sum(1)?)?;
            let delta = error.broadcast_mul(&beta.get(token)?.unsqueeze(1)?)?;
            state = (state + k.broadcast_mul(&delta.unsqueeze(1)?)?)?;
            rows.push(state.broadcast_mul(&q)?.sum(1)?);
        }
        Ok((Tensor::stack(&rows, 0)?, state))
    })
}

/// Defines [`recurrent::causal_conv_silu`](crate::recurrent::causal_conv_silu), for contiguous states.
pub fn causal_conv_silu(
    x: &Tensor,
    weight: &Tensor,
    states: &Tensor,
    batch: &RecurrentBatch,
) -> Result<Tensor> {
    convolve(&ConvCall::new(Check("causal_conv_silu"), x, weight, states, batch)?)
}

/// Defines [`recurrent::gated_delta_rule`](crate::recurrent::gated_delta_rule), for contiguous states.
pub fn gated_delta_rule(
    qkv: [&Tensor; 3],
    log_decay: &Tensor,
    beta: &Tensor,
    states: &Tensor,
    batch: &RecurrentBatch,
) -> Result<Tensor> {
    delta_rule(&DeltaCall::new(Check("gated_delta_rule"), qkv, [log_decay, beta], states, batch)?)
}
