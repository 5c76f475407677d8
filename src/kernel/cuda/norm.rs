//! The row reductions: the norms and softmax.

use super::launch::{Grid, Launcher, Output, Queue};
use super::views::{Packing, width};
use crate::kernel::abi::kernels::{self, Kernels};
use crate::kernel::abi::{
    self, AdaLayerNormParams, Divisor, GroupNormParams, NormParams, NormWeight, ROW_MAX_THREADS,
    RowTiling, SoftmaxParams,
};
use crate::kernel::call::group_norm::GroupNormCall;
use crate::kernel::call::norm::{Added, NormCall, SoftmaxCall};
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, Result, Tensor};

/// Four packs are two sectors of a cache line. Narrower groups of threads would waste accesses.
const MIN_ROW_THREADS: usize = 4;

/// What a kernel asks of its [`Plan`].
#[derive(Clone, Copy)]
struct Blocks {
    thread_packs: u32,
    fewest_threads: usize,
    most_threads: usize,
    /// With this many, if a row is too wide for one block or cluster.
    slice_threads: usize,
}

impl Blocks {
    fn new(thread_packs: u32, most_threads: u32) -> Self {
        let most_threads = most_threads as usize;
        Self { thread_packs, fewest_threads: 256, most_threads, slice_threads: most_threads / 2 }
    }

    /// Many small blocks on a multiprocessor overlap their loads and their stores better than a few large ones.
    fn small(self) -> Self {
        Self { fewest_threads: 128, ..self }
    }
}

/// How a tensor's rows are assigned to threads and blocks. See `reduce.cuh`.
struct Plan {
    tiling: RowTiling,
    grid: Grid,
    packing: Packing,
}

impl Plan {
    /// Also returns the scratch that a reduction in two launches needs.
    fn new(
        queue: &Queue,
        x: &Tensor,
        packing: Packing,
        blocks: Blocks,
    ) -> Result<(Self, Option<CudaStorage>)> {
        let (rows, packs) = (x.elem_count() / width(x), width(x) / packing.size());
        let fewest = packs.div_ceil(blocks.thread_packs as usize);
        let (most, max_cluster) = (blocks.most_threads, abi::MAX_CLUSTER as usize);
        let clustered = queue.gpu.has_clusters() && fewest <= most * max_cluster;
        let threads = match fewest {
            _ if fewest <= most => fewest.max(packs.min(MIN_ROW_THREADS)),
            // A block of a cluster has one row.
            _ if clustered => fewest.div_ceil(max_cluster).max(blocks.fewest_threads),
            _ => blocks.slice_threads,
        }
        .next_power_of_two();
        let (slices, block) = (fewest.div_ceil(threads), threads.max(blocks.fewest_threads));

        let tiling = RowTiling {
            rows: rows as u64,
            packs: packs as u64,
            statistics: 0,
            threads_per_row_log2: threads.ilog2(),
            slices: slices as u32,
            phase: abi::PHASE_WHOLE,
        };
        let cluster = if clustered { slices as u32 } else { 1 };
        let grid =
            Grid::new(rows.div_ceil(block / threads) * slices, block as u32).in_clusters(cluster);
        let scratch = (slices > 1 && !clustered).then(|| queue.scratch(4 * rows * slices));
        Ok((Self { tiling, grid, packing }, scratch.transpose()?))
    }

    fn run<'a, P: Copy>(
        mut self,
        mut launcher: Launcher<'a>,
        scratch: Option<&'a mut CudaStorage>,
        kernels: Kernels<P>,
        params: impl Fn(RowTiling) -> P,
    ) -> Result<()> {
        let mut phases: &[u32] = &[abi::PHASE_WHOLE];
        if let Some(scratch) = scratch {
            self.tiling.statistics = launcher.write(scratch)?;
            phases = &[abi::PHASE_MEASURE, abi::PHASE_APPLY];
        }
        let suffix = self.packing.suffix();
        phases.iter().try_for_each(|&phase| {
            launcher.run(kernels, &suffix, self.grid, &params(RowTiling { phase, ..self.tiling }))
        })
    }
}

pub fn normalize(call: &NormCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let NormCall { x, residual, norm, .. } = call;
    if call.is_adaptive {
        return ada_layer_norm(call, inputs);
    }
    let (queue, dtype, len) = (Queue::new(inputs, x)?, x.dtype(), x.elem_count());
    let mut packing = Packing::new(dtype);
    packing.tensors(call.tensors());
    let is_layer_norm = norm.removes_mean || norm.bias.is_some();
    let blocks = match is_layer_norm && residual.is_none() {
        true => Blocks::new(abi::LAYER_NORM_PACKS, abi::LAYER_NORM_THREADS),
        false => Blocks::new(abi::NORM_PACKS, ROW_MAX_THREADS),
    };
    let (plan, mut scratch) = Plan::new(&queue, x, packing, blocks)?;
    let results = 1 + usize::from(call.residual(Added::Before).is_some());
    let mut result = queue.allocate(dtype, results * len)?;

    let mut launcher = queue.launcher(inputs);
    let (weight, bias) = (launcher.optional_rows(norm.weight)?, launcher.optional_rows(norm.bias)?);
    let (offset, eps, out) = (norm.offset, norm.eps as f32, launcher.output(&mut result)?);
    let params = NormParams {
        tiling: plan.tiling,
        x: launcher.rows(x)?,
        residual: launcher.optional_rows(residual.as_ref().map(|(_, residual)| residual))?,
        weight: NormWeight { data: weight.data, stride: weight.column_stride, offset, eps },
        bias,
        out,
        sum_out: out + (len * dtype.size_in_bytes()) as u64,
        removes_mean: norm.removes_mean.into(),
    };
    let kernels = match (residual, is_layer_norm) {
        (None, false) => kernels::RMS_NORM,
        (None, true) => kernels::LAYER_NORM,
        (Some((Added::Before, _)), false) => kernels::ADD_RMS_NORM,
        (Some((Added::Before, _)), true) => kernels::ADD_LAYER_NORM,
        (Some((Added::After, _)), _) => kernels::RMS_NORM_ADD,
    };
    plan.run(launcher, scratch.as_mut(), kernels, |tiling| NormParams { tiling, ..params })?;
    Ok(result)
}

fn ada_layer_norm(call: &NormCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, x) = (Queue::new(inputs, &call.x)?, &call.x);
    let mut packing = Packing::new(x.dtype());
    packing.tensors(call.tensors());
    let blocks = Blocks::new(abi::ADA_LAYER_NORM_PACKS, ROW_MAX_THREADS).small();
    let (plan, mut scratch) = Plan::new(&queue, x, packing, blocks)?;
    let mut result = queue.allocate(x.dtype(), x.elem_count())?;

    let mut launcher = queue.launcher(inputs);
    let params = AdaLayerNormParams {
        tiling: plan.tiling,
        x: launcher.rows(x)?,
        scale: launcher.optional_rows(call.norm.weight)?,
        shift: launcher.optional_rows(call.norm.bias)?,
        out: launcher.output(&mut result)?,
        eps: call.norm.eps as f32,
    };
    let with = |tiling| AdaLayerNormParams { tiling, ..params };
    plan.run(launcher, scratch.as_mut(), kernels::ADA_LAYER_NORM, with)?;
    Ok(result)
}

pub fn group_norm(call: &GroupNormCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, x) = (Queue::new(inputs, &call.x)?, &call.x);
    let mut packing = Packing::new(x.dtype());
    packing.tensors([x]);
    packing.columns(call.channel_len);
    // A group takes the smallest blocks with which it still fits a cluster. Two launches beat a cluster of
    // the largest blocks.
    let fewest = (width(x) / packing.size()).div_ceil(abi::GROUP_NORM_PACKS as usize);
    let most_threads = match queue.gpu.has_clusters() {
        true => fewest.div_ceil(abi::MAX_CLUSTER as usize).next_power_of_two().clamp(128, 512),
        false => ROW_MAX_THREADS as usize,
    };
    let blocks = Blocks { most_threads, ..Blocks::new(abi::GROUP_NORM_PACKS, 512).small() };
    let (plan, mut scratch) = Plan::new(&queue, x, packing, blocks)?;
    let mut result = queue.allocate(x.dtype(), x.elem_count())?;

    let mut launcher = queue.launcher(inputs);
    let (weight, bias) = (launcher.rows(&call.weight)?, launcher.rows(&call.bias)?);
    let params = GroupNormParams {
        tiling: plan.tiling,
        x: launcher.read(x)?,
        out: launcher.output(&mut result)?,
        weight: weight.data,
        weight_stride: weight.column_stride,
        bias: bias.data,
        bias_stride: bias.column_stride,
        channel_packs: Divisor::new(call.channel_len / packing.size()),
        groups: Divisor::new(call.norm.groups),
        group_channels: (width(x) / call.channel_len) as u32,
        eps: call.norm.eps as f32,
        silu: call.norm.has_silu.into(),
    };
    plan.run(launcher, scratch.as_mut(), kernels::GROUP_NORM, |tiling| GroupNormParams {
        tiling,
        ..params
    })?;
    Ok(result)
}

pub fn softmax(call: &SoftmaxCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let queue = Queue::new(inputs, call.x)?;
    let mut packing = Packing::new(call.x.dtype());
    packing.tensors([call.x]);
    let (plan, mut scratch) =
        Plan::new(&queue, call.x, packing, Blocks::new(abi::SOFTMAX_PACKS, ROW_MAX_THREADS))?;
    let mut result = queue.allocate(call.x.dtype(), call.x.elem_count())?;

    let mut launcher = queue.launcher(inputs);
    let (x, out) = (launcher.rows(call.x)?, launcher.output(&mut result)?);
    plan.run(launcher, scratch.as_mut(), kernels::SOFTMAX, |tiling| SoftmaxParams {
        tiling,
        x,
        out,
    })?;
    Ok(result)
}
