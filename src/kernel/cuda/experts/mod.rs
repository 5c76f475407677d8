//! A mixture of experts, and its router.

pub mod chosen;
pub mod route;
mod sorted;

use super::launch::Launcher;
use super::views::activation_code;
use crate::kernel::abi::Gating;
use crate::kernel::call::activation::Activation;
use crate::kernel::call::experts::{self as call, Bank, ExpertsCall};
use candle_core::{Result, Tensor};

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
