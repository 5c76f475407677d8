//! One token's experts as two GEMVs, with nothing to sort, gather or add up: see `ChosenParams`.

use super::{describe_gating, gating_biases};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, TILE_ROWS};
use crate::kernel::abi::linear::{ChosenParams, LinearParams, RowMap};
use crate::kernel::abi::{Divisor, kernels};
use crate::kernel::call::activation::Activation;
use crate::kernel::call::experts::{Bank, ExpertMatrices, ExpertsCall};
use crate::kernel::call::linear::Part;
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::cuda::launch::{Launcher, Queue};
use crate::kernel::cuda::linear::{aligned, codes_name, describe, launch_as_planned};
use crate::kernel::cuda::views::activation_code;
use crate::kernel::dispatch::run_on_cuda;
use crate::kernel::plan::Card;
use crate::kernel::plan::linear::{Product, choose};
use candle_core::{Context, DType, Device, Result, Tensor};

/// Larger experts would overflow the kernel's counters.
const MAX_SIZE: usize = 1 << 24;
/// An H200's memory bandwidth.
const BYTES_PER_NS: usize = 4000;

/// Whether these kernels take `x`, and `norm` with it. They are not batch-invariant.
pub fn applies(bank: &Bank, x: &Tensor, norm: Option<&RmsNorm>) -> Result<bool> {
    let Device::Cuda(device) = x.device() else { return Ok(false) };
    let suits = |of: &ExpertMatrices| {
        let regular = of.all.rows.is_multiple_of(TILE_ROWS) && of.all.rows <= MAX_SIZE;
        regular && of.all.packed.is_some() && of.orders.is_none()
    };
    Ok(x.dim(0)? == 1
        && matches!(x.dtype(), DType::F16 | DType::BF16)
        && bank.alike
        && bank.matrices.iter().all(suits)
        && aligned(x.dtype(), norm.map(RmsNorm::weight).into_iter().chain([x]))
        && Queue::on(device)?.gpu.has_mma())
}

/// How long the down projection delays its prefetch. That would take bandwidth from the gate and
/// up, which are needed first, so it waits about as long as they need for the weights that they
/// could not prefetch.
fn yield_ns(call: &ExpertsCall, card: &Card) -> u32 {
    let gate = &call.bank.matrices[0];
    let bytes = 2 * call.pairs()[1] * 4 * gate.all.data.elem_count() / gate.count;
    let later = bytes.saturating_sub(card.multiprocessors * card.shared_bytes_each(2));
    (later / BYTES_PER_NS).clamp(400, 8000) as u32
}

/// Multiplies by `part`'s chosen matrices, which together have `rows` and `columns`.
fn multiply(
    call: &ExpertsCall,
    (part, of): (&Part, &ExpertMatrices),
    [rows, columns]: [usize; 2],
    others: &[&Tensor],
    complete: impl FnOnce(&mut Launcher, ChosenParams) -> Result<ChosenParams>,
) -> Result<Tensor> {
    let own = part.matrices().map(|matrix| &matrix.data).chain([&part.x, &call.routing.experts]);
    let (tensors, dtype) = (Vec::from_iter(own.chain(others.iter().copied())), part.x.dtype());
    run_on_cuda(&tensors, (1, rows), |inputs| {
        let queue = Queue::new(inputs, &part.x)?;
        let product = Product {
            tokens: 1,
            rows,
            columns,
            matrices: part.matrices().count(),
            encoding: part.matrix.packed,
            half: true,
            normed: false,
        };
        let plan = choose(&product, &queue.gpu).context("internal error: no GEMV fits")?;
        let mut result = queue.allocate(dtype, rows)?;
        let mut launcher = queue.launcher(inputs);
        let common = LinearParams {
            out: launcher.output(&mut result)?,
            tokens: 1,
            activation: activation_code(Activation::Sum),
            map: RowMap { pitch: of.pitch() as u32, ..RowMap::default() },
            ..LinearParams::default()
        };
        let params = ChosenParams {
            linear: LinearParams {
                rows: rows as i32,
                ..describe(&mut launcher, part, &plan, common)?
            },
            chosen: launcher.indices(Some(&call.routing.experts))?,
            choices: call.pairs()[1] as i32,
            experts: of.count as u32,
            ..ChosenParams::default()
        };
        let params = complete(&mut launcher, params)?;
        let suffix = format!("{}_{}", dtype.as_str(), codes_name(part.matrix));
        launch_as_planned(&launcher, kernels::CHOSEN_VECTOR, &suffix, &plan, &params)?;
        drop(launcher);
        Ok(result)
    })
}

pub fn forward(call: &ExpertsCall) -> Result<Tensor> {
    let ([gate, up, down], [_, choices]) = (&call.bank.matrices, call.pairs());
    let (hidden, width) = (down.all.rows, gate.all.rows);

    let part = Part { matrix: &gate.all, up: Some(&up.all), x: call.x.clone() };
    let others = Vec::from_iter(gating_biases(call.bank).chain(call.norm.map(RmsNorm::weight)));
    let gated = multiply(
        call,
        (&part, gate),
        [choices * width, hidden],
        &others,
        |launcher, mut params| {
            (params.linear.map.gating, params.linear.activation) =
                describe_gating(launcher, call.bank)?;
            params.linear.norm = launcher.norm_weight(call.norm)?;
            // The previous kernel may be making the choices. Once this kernel has waited for them,
            // the down projection can read them early.
            params.linear.weights_settled = 0;
            Ok(ChosenParams { each: Divisor::new(width / TILE_ROWS), ..params })
        },
    )?;

    let part = Part { matrix: &down.all, up: None, x: gated.reshape((choices, width))? };
    let (bias, steps) =
        (call.bank.biases.as_ref().map(|all| &all[2]), width.div_ceil(BLOCK_COLUMNS));
    let addends = [&call.shared, &call.shared_gate, &call.residual].into_iter().flatten();
    let others = Vec::from_iter(addends.chain(bias).chain([&call.routing.weights]));
    let shape = [hidden, choices * steps * BLOCK_COLUMNS];
    multiply(call, (&part, down), shape, &others, |launcher, params| {
        Ok(ChosenParams {
            each: Divisor::new(steps),
            sums: 1,
            yield_ns: yield_ns(call, launcher.gpu),
            weights: launcher.numbers(&call.routing.weights)?,
            bias: launcher.numbers(bias)?,
            shared: launcher.numbers(&call.shared)?,
            shared_gate: launcher.numbers(&call.shared_gate)?,
            residual: launcher.numbers(&call.residual)?,
            ..params
        })
    })
}
