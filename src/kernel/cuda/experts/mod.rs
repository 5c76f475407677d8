//! A mixture of experts, and its router.

pub mod chosen;
pub mod route;
mod sorted;

use super::launch::Launcher;
use super::views::activation_code;
use crate::kernel::abi::Gating;
use crate::kernel::call::activation::Activation;
use crate::kernel::call::experts::{self as call, Bank, Choices, ExpertsCall};
use candle_core::{Result, Tensor};

/// Only the GEMV chooses by itself, which saves the router's own launch.
pub fn takes_choices(call: &ExpertsCall) -> bool {
    let Choices::Open(router, logits) = call.choices else { return true };
    let is_gemv = call.is_unsorted && call.bank.matrices[0].all.packed.is_some();
    is_gemv
        && router.chooses_by_logit()
        && logits.dtype() == call.x.dtype()
        && logits.is_contiguous()
}

pub fn forward(call: &ExpertsCall) -> Result<Tensor> {
    match call.is_unsorted {
        true => chosen::forward(call),
        false => sorted::forward(call),
    }
}

/// The gate's and up's.
pub fn gating_biases(bank: &Bank) -> impl Iterator<Item = &Tensor> {
    bank.biases.iter().flat_map(|all| &all[..2])
}

/// Also returns the activation's code.
pub fn describe_gating(launcher: &mut Launcher, bank: &Bank) -> Result<(Gating, u32)> {
    let (activation, alpha, limit) = match bank.gating {
        call::Gating::Plain(activation) => (activation, 0., 0.),
        call::Gating::Clamped { alpha, limit } => (Activation::Sum, alpha, limit),
    };
    let mut biases = gating_biases(bank);
    let biases = [launcher.numbers(biases.next())?, launcher.numbers(biases.next())?];
    Ok((Gating { biases, alpha, limit }, activation_code(activation)))
}
