//! A few tokens' experts as two products, with nothing to sort, gather or add up: see `ChosenParams`.

use super::{describe_gating, gating_biases, route};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, TILE_ROWS};
use crate::kernel::abi::experts::ChosenParams;
use crate::kernel::abi::linear::{LinearParams, RowMap};
use crate::kernel::abi::{Divisor, kernels};
use crate::kernel::call::activation::Activation;
use crate::kernel::call::experts::{Bank, Choices, ExpertMatrices, ExpertsCall};
use crate::kernel::call::linear::Part;
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::router::Routing;
use crate::kernel::cuda::launch::{Launcher, Queue};
use crate::kernel::cuda::linear::{aligned, codes_name, describe, launch_as_planned};
use crate::kernel::cuda::views::{self, activation_code};
use crate::kernel::dispatch::run_on_cuda;
use crate::kernel::plan::linear::{Kernel, Plan, Product, choose_chosen};
use crate::kernel::plan::{Card, FEW_TOKENS};
use candle_core::{Context, DType, Device, Result, Tensor};

/// Larger experts would overflow the kernel's counters.
const MAX_SIZE: usize = 1 << 22;
/// The sorted path's kernels take several tokens through dense weights faster. On an H200 that repays its further
/// launches once the chosen experts have this many weights.
const MAX_DENSE_WEIGHTS: f64 = 2.7e8;
/// An H200's memory bandwidth.
const BYTES_PER_NS: usize = 4000;

/// The plans of the gate with up, and of down.
fn plans(
    bank: &Bank,
    [tokens, choices]: [usize; 2],
    normed: bool,
    card: &Card,
) -> Option<[Plan; 2]> {
    let [gate, _, down] = &bank.matrices;
    let slots = slots(bank, [tokens, choices]);
    let plan = |of: &ExpertMatrices, [rows, columns]: [usize; 2], matrices, normed| {
        let encoding = of.all.packed;
        let product = Product { tokens, rows, columns, matrices, encoding, half: true, normed };
        choose_chosen(&product, card)
    };
    let (hidden, width) = (down.all.rows, gate.all.rows);
    Some([
        plan(gate, [slots * width.next_multiple_of(TILE_ROWS), hidden], 2, normed)?,
        plan(down, [hidden, slots * width.next_multiple_of(BLOCK_COLUMNS)], 1, false)?,
    ])
}

/// The most matrices that a product has for a token. The GEMV has that token's own, and the dense kernel those of all.
fn slots(bank: &Bank, [tokens, choices]: [usize; 2]) -> usize {
    let gate = &bank.matrices[0];
    if gate.all.packed.is_some() {
        choices
    } else {
        (tokens * choices).min(gate.count.max(choices))
    }
}

/// Whether these kernels are faster than the sorted path's.
fn are_faster(bank: &Bank, pairs @ [tokens, choices]: [usize; 2], card: &Card) -> bool {
    let gate = &bank.matrices[0];
    let weights_each = 3. * gate.all.rows as f64 * gate.all.columns as f64;
    if gate.all.packed.is_none() {
        return slots(bank, pairs) as f64 * weights_each <= MAX_DENSE_WEIGHTS;
    }
    // The GEMV decodes an expert for each of its tokens, and the sorted path once. That path's time for a weight, and for its
    // further launches, is counted in the GEMV's weights. Where memory is slower than an H200's, it bounds both alike.
    let (slower, launches) = if card.has_wgmma() { (1.38, 9e7) } else { (1., 3e7) };
    let passed_over = (1. - choices as f64 / gate.count as f64).max(0.).powi(tokens as i32);
    let distinct = gate.count as f64 * (1. - passed_over);
    (tokens * choices) as f64 <= slower * distinct + launches / weights_each
}

/// Whether these kernels take `x`, and `norm` with it. They are not batch-invariant.
pub fn applies(bank: &Bank, x: &Tensor, choices: usize, norm: Option<&RmsNorm>) -> Result<bool> {
    let Device::Cuda(device) = x.device() else { return Ok(false) };
    let suits = |ExpertMatrices { all, orders, .. }: &ExpertMatrices| {
        let is_readable = match all.packed {
            Some(_) => all.rows.is_multiple_of(TILE_ROWS),
            None => all.data.dtype() == x.dtype() && aligned(x.dtype(), [&all.data]),
        };
        let is_of_a_kind = all.packed.is_some() == bank.matrices[0].all.packed.is_some();
        let has_its_size = all.rows.is_multiple_of(8) && all.rows <= MAX_SIZE;
        is_readable && is_of_a_kind && has_its_size && orders.is_none()
    };
    let (tokens, card) = (x.dim(0)?, Queue::on(device)?.gpu.card);
    Ok((1..=FEW_TOKENS).contains(&tokens)
        && (tokens == 1 || are_faster(bank, [tokens, choices], &card))
        && matches!(x.dtype(), DType::F16 | DType::BF16)
        && bank.alike
        && bank.matrices.iter().all(suits)
        && aligned(x.dtype(), norm.map(RmsNorm::weight).into_iter().chain([x]))
        && card.has_mma())
}

/// How long the down projection delays its prefetch. That would take bandwidth from the gate and
/// up, which are needed first, so it waits about as long as they need for the weights that they
/// could not prefetch. After several waves of their blocks, it only starts as the last one ends.
fn yield_ns(call: &ExpertsCall, first: &Plan, card: &Card) -> u32 {
    if first.blocks > card.multiprocessors {
        return 0;
    }
    let (gate, [tokens, choices]) = (&call.bank.matrices[0], call.pairs());
    let bytes =
        2 * (tokens * choices).min(gate.count) * 4 * gate.all.data.elem_count() / gate.count;
    let later = bytes.saturating_sub(card.multiprocessors * card.shared_bytes_each(2));
    (later / BYTES_PER_NS).clamp(400, 8000) as u32
}

/// Multiplies by `part`'s chosen matrices. The result has `out_rows` of an expert's outputs.
fn multiply(
    call: &ExpertsCall,
    (part, of, plan): (&Part, &ExpertMatrices, &Plan),
    out_rows: usize,
    others: &[&Tensor],
    complete: impl FnOnce(&mut Launcher, ChosenParams) -> Result<ChosenParams>,
) -> Result<Tensor> {
    let ([tokens, choices], rows) = (call.pairs(), of.all.rows);
    let own =
        part.matrices().map(|matrix| &matrix.data).chain([&part.x]).chain(call.choices.tensors());
    let (tensors, dtype) = (Vec::from_iter(own.chain(others.iter().copied())), part.x.dtype());
    run_on_cuda(&tensors, (out_rows, rows), |inputs| {
        let queue = Queue::new(inputs, &part.x)?;
        let mut result = queue.allocate(dtype, out_rows * rows)?;
        let mut launcher = queue.launcher(inputs);
        let common = LinearParams {
            out: launcher.output(&mut result)?,
            out_stride: (rows * dtype.size_in_bytes()) as u64,
            tokens: tokens as i32,
            activation: activation_code(Activation::Sum),
            map: RowMap { pitch: of.pitch() as u32, ..RowMap::default() },
            ..LinearParams::default()
        };
        let mut params = ChosenParams {
            linear: describe(&mut launcher, part, plan, common)?,
            choices: choices as i32,
            experts: of.count as u32,
            ..ChosenParams::default()
        };
        match call.choices {
            Choices::Made(Routing { experts, weights }) => {
                params.chosen = launcher.indices(Some(experts))?;
                params.chosen_row_stride =
                    views::heads(0, experts.layout(), experts.dtype()).head_stride;
                params.weights = launcher.numbers(weights)?;
            }
            Choices::Open(router, logits) => {
                params.router = route::describe(&mut launcher, router, logits)?
            }
        }
        let mut kernels = kernels::FEW_CHOSEN;
        if plan.kernel == Kernel::Gemv {
            (kernels, params.linear.rows) =
                (kernels::CHOSEN_VECTOR, (out_rows / tokens * rows) as i32);
        }
        let suffix = format!("{}_{}", dtype.as_str(), codes_name(part.matrix));
        let params = complete(&mut launcher, params)?;
        launch_as_planned(&launcher, kernels, &suffix, plan, &params)?;
        drop(launcher);
        Ok(result)
    })
}

pub fn forward(call: &ExpertsCall) -> Result<Tensor> {
    let ([gate, up, down], pairs @ [tokens, _]) = (&call.bank.matrices, call.pairs());
    let (card, width) = (Queue::on(call.x.device().as_cuda_device()?)?.gpu.card, gate.all.rows);
    let [first, second] = plans(call.bank, pairs, call.norm.is_some(), &card)
        .context("internal error: no kernel fits these experts")?;

    let part = Part { matrix: &gate.all, up: Some(&up.all), x: call.x.clone(), rounded_x: None };
    let others = Vec::from_iter(gating_biases(call.bank).chain(call.norm.map(RmsNorm::weight)));
    let gated = multiply(
        call,
        (&part, gate, &first),
        slots(call.bank, pairs) * tokens,
        &others,
        |launcher, mut params| {
            (params.linear.map.gating, params.linear.activation) =
                describe_gating(launcher, call.bank)?;
            params.linear.norm = launcher.norm_weight(call.norm)?;
            // The previous kernel may be making the choices. Once this kernel has waited for them,
            // the down projection can read them early.
            params.linear.weights_settled = 0;
            Ok(ChosenParams { each: Divisor::new(width.div_ceil(TILE_ROWS)), ..params })
        },
    )?;

    let part = Part { matrix: &down.all, up: None, x: gated, rounded_x: None };
    let (bias, steps) =
        (call.bank.biases.as_ref().map(|all| &all[2]), width.div_ceil(BLOCK_COLUMNS));
    let addends = [&call.shared, &call.shared_gate, &call.residual].into_iter().flatten();
    let others = Vec::from_iter(addends.chain(bias));
    multiply(call, (&part, down, &second), tokens, &others, |launcher, params| {
        Ok(ChosenParams {
            each: Divisor::new(steps),
            sums: 1,
            yield_ns: yield_ns(call, &first, &card),
            bias: launcher.numbers(bias)?,
            shared: launcher.numbers(&call.shared)?,
            shared_gate: launcher.numbers(&call.shared_gate)?,
            residual: launcher.numbers(&call.residual)?,
            ..params
        })
    })
}
