//! A mixture of experts as a linear layer for each one that is chosen, with the choices read on the
//! host. This is its definition, and serves the CPU, gradients, f64 and Metal.

use crate::kernel::call::experts::{ExpertsCall, Gating};
use crate::kernel::reference::{read_indices, widened};
use crate::nn::linear::product::Layer;
use crate::ops::activation;
use candle_core::{Result, Tensor};
use candle_nn::ops::sigmoid;
use std::slice::from_ref;

fn clamped_swiglu(gate: &Tensor, up: &Tensor, alpha: f32, limit: f32) -> Result<Tensor> {
    let clamped = widened(gate)?.minimum(limit)?;
    let gated = (sigmoid(&(&clamped * f64::from(alpha))?)? * clamped)?;
    (gated * (widened(up)?.clamp(-limit, limit)? + 1.)?)?.to_dtype(gate.dtype())
}

fn run_expert(
    &ExpertsCall { check, bank, .. }: &ExpertsCall,
    expert: usize,
    x: &Tensor,
) -> Result<Tensor> {
    let product = |which: usize, x| {
        let bias = bank.biases.as_ref().map(|all| all[which].get(expert)).transpose()?;
        Layer { bias: bias.as_ref(), ..Layer::plain(check, &[bank.matrices[which].of(expert)?]) }
            .forward(x)
    };
    let hidden = match (bank.fused_activation(), bank.gating) {
        (Some(activation), _) => {
            let (gate, up) = (bank.matrices[0].of(expert)?, bank.matrices[1].of(expert)?);
            Layer { up: Some(from_ref(&up)), activation, ..Layer::plain(check, from_ref(&gate)) }
                .forward(x)?
        }
        (_, Gating::Plain(function)) => {
            activation::gated(function, &product(0, x)?, &product(1, x)?)?
        }
        (_, Gating::Clamped { alpha, limit }) => {
            clamped_swiglu(&product(0, x)?, &product(1, x)?, alpha, limit)?
        }
    };
    product(2, &hidden)
}

pub fn forward(call: &ExpertsCall) -> Result<Tensor> {
    let ([tokens, choices], x) = (call.pairs(), call.x.contiguous()?);
    let mut pairs_of = vec![Vec::new(); call.bank.matrices[0].count];
    for (pair, expert) in read_indices(&call.routing()?.experts)?.into_iter().enumerate() {
        let at = [pair / choices, pair % choices];
        let expert = call.check.index("the chosen experts", at, expert, pairs_of.len())?;
        pairs_of[expert].push(pair);
    }
    let chosen: Vec<_> =
        pairs_of.iter().enumerate().filter(|(_, pairs)| !pairs.is_empty()).collect();
    let run = |&(expert, pairs): &(usize, &Vec<usize>)| {
        let own = Tensor::from_iter(pairs.iter().map(|pair| (pair / choices) as u32), x.device())?;
        run_expert(call, expert, &x.index_select(&own, 0)?)
    };
    let results = Tensor::cat(&chosen.iter().map(run).collect::<Result<Vec<_>>>()?, 0)?;

    let mut rows = vec![0; tokens * choices];
    pairs_of.iter().flatten().zip(0u32..).for_each(|(&pair, row)| rows[pair] = row);
    let (wide, weights) = (widened(&x.narrow(0, 0, 1)?)?.dtype(), &call.routing()?.weights);
    let term = |choice: usize| {
        let own = Tensor::from_iter(rows[choice..].iter().copied().step_by(choices), x.device())?;
        widened(&results.index_select(&own, 0)?)?
            .broadcast_mul(&weights.narrow(1, choice, 1)?.to_dtype(wide)?)
    };
    let mut sum = (1..choices).try_fold(term(0)?, |sum, choice| sum + term(choice)?)?;
    match (&call.shared, &call.shared_gate) {
        (Some(shared), Some(gate)) => {
            sum = (sum + widened(shared)?.broadcast_mul(&sigmoid(&widened(gate)?)?)?)?
        }
        (Some(shared), None) => sum = (sum + widened(shared)?)?,
        (None, _) => {}
    }
    call.residual
        .iter()
        .try_fold(sum, |sum, residual| sum + widened(residual)?)?
        .to_dtype(x.dtype())
}
