//! The row reductions: RMSNorm and softmax.

use super::launch::{Grid, Launcher, Output, Queue};
use super::views::{Packing, width};
use crate::abi::kernels::{self, Kernels};
use crate::abi::{self, NormParams, ROW_MAX_THREADS, RowTiling, SoftmaxParams};
use crate::inputs::Inputs;
use crate::spec::norm::{NormCall, SoftmaxCall};
use candle_core::{CudaStorage, Result, Tensor};

const BLOCK_THREADS: usize = 256;
/// Four packs are two sectors of a cache line. Narrower groups of threads would waste accesses.
const MIN_ROW_THREADS: usize = 4;

/// How a tensor's rows are dealt out. See `reduce.cuh`.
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
        thread_packs: u32,
    ) -> Result<(Self, Option<CudaStorage>)> {
        let (rows, packs) = (x.elem_count() / width(x), width(x) / packing.size());
        let fewest = packs.div_ceil(thread_packs as usize);
        let (most, max_cluster) = (ROW_MAX_THREADS as usize, abi::MAX_CLUSTER as usize);
        let clustered = queue.gpu.has_clusters() && fewest <= most * max_cluster;
        let threads = match fewest {
            // With few rows, time is latency: a thread then takes as few packs as it can.
            _ if rows <= queue.gpu.multiprocessors && packs <= most => packs,
            _ if fewest <= most => fewest.max(packs.min(MIN_ROW_THREADS)),
            _ if clustered => fewest.div_ceil(max_cluster),
            _ => most / 2,
        }
        .next_power_of_two();
        let (slices, block) = (fewest.div_ceil(threads), threads.max(BLOCK_THREADS));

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
        let scratch = (slices > 1 && !clustered).then(|| queue.scratch(2 * rows * slices));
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

pub fn rms_norm(call: &NormCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, dtype, len) = (Queue::new(inputs, call.x)?, call.x.dtype(), call.x.elem_count());
    let mut packing = Packing::new(dtype);
    packing.tensors([call.x, call.norm.weight()].into_iter().chain(call.residual));
    let (plan, mut scratch) = Plan::new(&queue, call.x, packing, abi::NORM_PACKS)?;
    let mut result = queue.allocate(dtype, len * (1 + usize::from(call.residual.is_some())))?;

    let mut launcher = queue.launcher(inputs);
    let (x, residual) = (launcher.rows(call.x)?, launcher.optional_rows(call.residual)?);
    let (weight, out) = (launcher.norm_weight(Some(call.norm))?, launcher.output(&mut result)?);
    let sum_out = out + (len * dtype.size_in_bytes()) as u64;
    let params = |tiling| NormParams { tiling, x, residual, weight, out, sum_out };
    let kernels = if call.residual.is_some() { kernels::ADD_RMS_NORM } else { kernels::RMS_NORM };
    plan.run(launcher, scratch.as_mut(), kernels, params)?;
    Ok(result)
}

pub fn softmax(call: &SoftmaxCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let queue = Queue::new(inputs, call.x)?;
    let mut packing = Packing::new(call.x.dtype());
    packing.tensors([call.x]);
    let (plan, mut scratch) = Plan::new(&queue, call.x, packing, abi::SOFTMAX_PACKS)?;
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
