//! Products with a weight, on the kernels that their plan names.

pub mod dense;
#[cfg(fp8_products)]
pub mod fp8;
pub mod int8;
pub mod mapped;
mod rows;

pub use rows::{gather_columns, unpack};

use super::launch::{Grid, Launcher, Output, Queue};
use super::views::{Packing, activation_code, dtype_code};
use super::{graph, tensor_map};
use crate::kernel::abi::encoding::{Encoding, RECORD_COLUMNS};
use crate::kernel::abi::kernels::{self, Kernels};
use crate::kernel::abi::linear::{
    BatchParams, HopperBatchParams, LinearParams, NormAdd, VECTOR_STEP, VECTOR_THREADS,
    WIDEST_BATCH,
};
use crate::kernel::abi::{MAP_THREADS, Ptr, Rows, TensorMap};
use crate::kernel::call::linear::{Matrix, Part, ProductCall, Rounding};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::inputs::{Few, Inputs};
use crate::kernel::plan::Card;
use crate::kernel::plan::linear::{Kernel, Plan, Product};
use crate::kernel::plan::product::{LayerPlan, Operands, Route};
use candle_core::{Context, CudaDevice, CudaStorage, DType, Result, Tensor, bail};
use std::sync::atomic::Ordering;

fn a_thread_each(count: usize) -> Grid {
    Grid::new(count.div_ceil(MAP_THREADS as usize), MAP_THREADS)
}

pub fn codes_name(matrix: &Matrix) -> String {
    matrix.packed.map_or("Dense".into(), |encoding| format!("{:?}", encoding.codes))
}

/// Bytes from row to row, or from tile to tile.
fn stride(matrix: &Matrix) -> u64 {
    (matrix.data.stride()[0] * matrix.data.dtype().size_in_bytes()) as u64
}

/// Whether every row of these allows 16-byte accesses.
pub fn aligned<'a>(dtype: DType, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let mut packing = Packing::new(dtype);
    packing.tensors(tensors);
    packing.wide
}

pub fn plan(
    parts: &[Part],
    norm: Option<&RmsNorm>,
    is_invariant: bool,
    device: &CudaDevice,
) -> Result<LayerPlan> {
    let dtype = parts[0].x.dtype();
    let operands = |part: &Part| {
        let &Matrix { rows, columns, packed: encoding, rounding, .. } = part.matrix;
        let (tokens, matrices) = (part.tokens(), part.matrices().count());
        let (half, normed) = (dtype != DType::F32, norm.is_some());
        let weights = || part.matrices().map(|matrix| &matrix.data);
        let is_plain =
            weights().all(|weight| weight.dtype() == dtype && dense::is_readable(weight));
        Operands {
            product: Product { tokens, rows, columns, matrices, encoding, half, normed },
            rounding,
            is_plain,
            is_aligned: weights().all(|weight| weight.dtype() == dtype)
                && aligned(dtype, weights()),
            has_order: part.matrix.order.is_some(),
            is_invariant,
        }
    };
    // The order in which the norm's own kernel sums depends on x's alignment too.
    let x = (is_invariant && norm.is_some()).then_some(&parts[0].x);
    let is_norm_aligned = aligned(dtype, norm.map(RmsNorm::weight).into_iter().chain(x));
    Ok(LayerPlan::on_gpu(
        &Few::from_iter(parts.iter().map(operands)),
        is_norm_aligned,
        &Queue::on(device)?.gpu,
    ))
}

/// Whether the call's kernels can also do its `norm_add`.
pub fn takes_norm_add(call: &ProductCall) -> bool {
    let (Some(step), part) = (call.norm_add, &call.parts[0]) else { return false };
    let (operands, widest) =
        ([&part.x, step.residual, step.norm.weight()], VECTOR_STEP * VECTOR_THREADS / 32);
    let in_order = |part: &Part| part.matrix.packed.is_some() && part.matrix.order.is_none();
    call.plan.takes_raw_input
        && !call.invariant
        && call.dtype == DType::BF16
        && call.parts.iter().all(in_order)
        && part.matrix.columns <= widest as usize
        && call.shape()[1].is_multiple_of(8)
        && aligned(call.dtype, operands)
}

/// The dtype in which the kernel needs a fresh copy of the part's `x`, if it can't read that itself.
pub fn input_to_make(part: &Part, plan: &Plan) -> Option<DType> {
    let x = &part.x;
    let dtype = if plan.kernel == Kernel::General { DType::F32 } else { x.dtype() };
    // TMA takes no rows that overlap.
    let apart = part.tokens() == 1 || x.stride()[0] >= part.matrix.columns;
    (dtype != x.dtype() || !aligned(dtype, [x]) || !apart).then_some(dtype)
}

pub fn product(call: &ProductCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, [tokens, rows]) = (Queue::new(inputs, &call.parts[0].x)?, call.shape());
    let card = queue.gpu.card;
    let plans = call
        .plan
        .routes
        .iter()
        .map(|route| if let Route::Cuda(plan) = route { Some(plan) } else { None });
    let Some(plans) = plans.collect::<Option<Few<_>>>() else {
        bail!("internal error: no linear kernel takes this product")
    };
    let joined = plans.iter().filter(|plan| needs_join(plan, &card));
    let words = joined.map(|plan| plan.blocks * plan.sums_len()).max();
    let mut partial_sums = words.map(|words| queue.scratch(words)).transpose()?;
    let sum_len = call.norm_add.map_or(0, |step| step.residual.elem_count());
    let mut result = queue.allocate(call.dtype, tokens * rows + sum_len)?;

    let mut launcher = queue.launcher(inputs);
    let size = call.dtype.size_in_bytes() as u64;
    let mut common = LinearParams {
        out: launcher.output(&mut result)?,
        out_stride: rows as u64 * size,
        tokens: tokens as i32,
        activation: activation_code(call.activation),
        dtype: dtype_code(call.dtype),
        norm: launcher.norm_weight(call.norm)?,
        partial_sums: partial_sums.as_mut().map_or(Ok(0), |sums| launcher.write(sums))?,
        bias: launcher.optional_rows(call.bias.as_ref())?,
        residual: launcher.optional_rows(call.residual.as_ref())?,
        ..LinearParams::default()
    };
    if let Some(step) = call.norm_add {
        let (norm, residual) =
            (launcher.norm_weight(Some(step.norm))?, launcher.read(step.residual)?);
        common.norm_add = NormAdd { norm, residual, out: common.out + common.out_stride };
    }
    // Only GEMMs may skip their wait within a stack. Paired launches that overlap end together, and
    // the next one's blocks then land unevenly.
    let all_batch = plans.iter().all(|plan| plan.kernel == Kernel::Batch);
    for (index, (part, plan)) in call.parts.iter().zip(&plans).enumerate() {
        common.follows_in_stack = (index > 0 && all_batch).into();
        let order = part.matrix.order.as_ref().filter(|_| call.plan.takes_raw_input);
        common.column_order = order.map_or(Ok(0), |order| launcher.read(&order.sort))?;
        launch(&mut launcher, part, plan, common)?;
        let rows = part.matrix.rows as u64;
        common.out += rows * size;
        common.norm_add.out = 0;
        for Rows { data, column_stride, .. } in [&mut common.bias, &mut common.residual] {
            *data += rows * *column_stride;
        }
    }
    drop(launcher);
    Ok(result)
}

fn needs_join(plan: &Plan, card: &Card) -> bool {
    matches!(plan.kernel, Kernel::Batch | Kernel::Int8) && plan.splits > 1 && !card.has_clusters()
}

/// Completes `common` with the part's operands and the plan.
pub fn describe(
    launcher: &mut Launcher,
    part: &Part,
    plan: &Plan,
    common: LinearParams,
) -> Result<LinearParams> {
    let (matrix, x) = (part.matrix, launcher.rows(part.rounded_x.as_ref().unwrap_or(&part.x))?);
    // A weight may be prefetched only if an earlier product has read it, as whatever wrote it has
    // then ended.
    let unsettled =
        part.matrices().filter(|matrix| !matrix.used.swap(true, Ordering::Relaxed)).count();
    // A dense weight is the caller's tensor too, and the previous kernel might be changing it.
    let unchanging = graph::follows_own_kernel(launcher.device).unwrap_or(matrix.packed.is_some());
    Ok(LinearParams {
        weights: [
            launcher.read(&matrix.data)?,
            part.up.map_or(Ok(0), |up| launcher.read(&up.data))?,
        ],
        weight_strides: [stride(matrix), part.up.map_or(0, stride)],
        x: x.data,
        x_stride: x.outer_stride,
        rows: matrix.rows as i32,
        columns: matrix.columns as i32,
        splits: plan.splits as u32,
        weights_settled: (unsettled == 0 && unchanging).into(),
        block_rows: plan.block_rows as i32,
        block_tokens: plan.block_tokens as i32,
        weight_stages: plan.weight_stages as i32,
        token_stages: plan.token_stages as i32,
        tall_blocks: plan.tall_blocks as i32,
        teams: plan.teams as u32,
        sums_at: plan.sums_at as u32,
        layout: matrix.packed.map(Encoding::layout).unwrap_or_default(),
        ..common
    })
}

fn launch(launcher: &mut Launcher, part: &Part, plan: &Plan, common: LinearParams) -> Result<()> {
    let (matrix, params) = (part.matrix, describe(launcher, part, plan, common)?);
    let is_wide = plan.block_tokens == WIDEST_BATCH as usize;
    let (dtype, codes) = (part.x.dtype().as_str(), codes_name(matrix));
    let mapped = if params.map.tiles == 0 { "" } else { "_mapped" };
    let typed = || format!("{dtype}_{codes}");
    let (kernels, suffix) = match (plan.kernel, matrix.packed) {
        (Kernel::Gemv, None) => (kernels::VECTOR, typed()),
        (Kernel::Gemv, _) if params.norm_add.residual != 0 => {
            (kernels::PACKED_VECTOR, typed() + "_norm_add")
        }
        (Kernel::Gemv, _) => (kernels::PACKED_VECTOR, typed()),
        (Kernel::Few, _) => (kernels::FEW_WHOLE, typed()),
        (Kernel::Chained, _) => (kernels::CHAINED, typed()),
        (Kernel::Int8, _) => (kernels::INT8_BATCH, codes + mapped),
        (Kernel::Fp8, _) => {
            let in_blocks = matrix.rounding == Rounding::Fp8 { in_blocks: true };
            let suffix =
                format!("{dtype}_{}{}", plan.block_tokens, if in_blocks { "_blocks" } else { "" });
            // TMA takes two codes for a half.
            let shape = [part.tokens(), matrix.columns / 2];
            let x_map = in_boxes(params.x, shape, params.x_stride, plan.block_tokens)?;
            return launch_as_planned(
                launcher,
                kernels::HOPPER_FP8,
                &suffix,
                plan,
                &BatchParams { x_map, linear: params },
            );
        }
        (Kernel::General, None) => (kernels::DENSE_GENERAL, matrix.data.dtype().as_str().into()),
        (Kernel::General, _) => (kernels::PACKED_GENERAL, codes + mapped),
        (Kernel::Batch, None) if plan.has_tokens_by_tma(false, launcher.gpu) => {
            return launch_hopper_batch(
                launcher,
                part,
                (plan, &format!("{dtype}{mapped}")),
                params,
            );
        }
        (Kernel::Batch, None) if is_wide => (kernels::BATCH, typed() + "_wide" + mapped),
        (Kernel::Batch, None) => (kernels::BATCH, typed() + mapped),
        (Kernel::Batch, _) => {
            let suffix = format!("{codes}_{}{mapped}", plan.block_tokens);
            launch_packed_batch(launcher, part, (plan, &suffix), params)?;
            return join(launcher, plan, &params);
        }
    };
    launch_as_planned(launcher, kernels, &suffix, plan, &params)?;
    join(launcher, plan, &params)
}

fn join(launcher: &Launcher, plan: &Plan, params: &LinearParams) -> Result<()> {
    if !needs_join(plan, launcher.gpu) {
        return Ok(());
    }
    launcher.run(kernels::JOIN, "", Grid::new(plan.blocks, plan.threads as u32), params)
}

pub fn launch_as_planned<P: Copy>(
    launcher: &Launcher,
    kernels: Kernels<P>,
    suffix: &str,
    plan: &Plan,
    params: &P,
) -> Result<()> {
    let gpu = launcher.gpu;
    let mut grid = Grid::new(plan.blocks, plan.threads as u32).shared(plan.shared_bytes as u32);
    let kernel = gpu.kernel(kernels, suffix, grid.threads, grid.shared_bytes)?;
    if let Some(blocks) = plan.resident {
        grid = grid.at_most(blocks, gpu, &kernel);
    }
    match plan.kernel {
        kind if kind.takes_norm() => grid = grid.paired(gpu, &kernel),
        Kernel::Batch | Kernel::Int8 | Kernel::Fp8 if gpu.has_clusters() => {
            grid = grid.in_clusters(plan.splits as u32)
        }
        _ => {}
    }
    launcher.launch(&kernel, grid, params)
}

/// A matrix of halves for TMA, in boxes of `box_rows` by 64 columns.
fn in_boxes(
    data: Ptr,
    [rows, columns]: [usize; 2],
    stride: u64,
    box_rows: usize,
) -> Result<TensorMap> {
    let (sizes, corner) =
        ([columns as u64, rows as u64, 1, 1], [RECORD_COLUMNS as u32, box_rows as u32, 1, 1]);
    tensor_map::of_halves(data, sizes, [stride, 0, 0], corner)
        .context("linear: the driver cannot describe a matrix to TMA")
}

fn launch_hopper_batch(
    launcher: &Launcher,
    part: &Part,
    (plan, suffix): (&Plan, &str),
    linear: LinearParams,
) -> Result<()> {
    // With a row map, these are all of the experts' rows.
    let shape @ [_, columns] = part.matrix.data.dims2()?.into();
    let half = |which: usize| {
        in_boxes(linear.weights[which], shape, linear.weight_strides[which], plan.block_rows / 2)
    };
    let params = HopperBatchParams {
        x_map: in_boxes(linear.x, [part.tokens(), columns], linear.x_stride, plan.block_tokens)?,
        weight_maps: [half(0)?, half(part.up.is_some().into())?],
        linear,
    };
    launch_as_planned(launcher, kernels::HOPPER_BATCH, suffix, plan, &params)
}

fn launch_packed_batch(
    launcher: &Launcher,
    part: &Part,
    (plan, suffix): (&Plan, &str),
    params: LinearParams,
) -> Result<()> {
    let (gpu, matrix) = (launcher.gpu, part.matrix);
    let mut batch = BatchParams { linear: params, ..BatchParams::default() };
    if plan.has_tokens_by_tma(true, gpu) {
        let shape = [part.tokens(), matrix.columns];
        batch.x_map = in_boxes(params.x, shape, params.x_stride, plan.block_tokens)?;
    }
    let kernels = match part.x.dtype() {
        DType::F16 => kernels::PACKED_BATCH_F16,
        _ => kernels::PACKED_BATCH_BF16,
    };
    launch_as_planned(launcher, kernels, suffix, plan, &batch)
}
