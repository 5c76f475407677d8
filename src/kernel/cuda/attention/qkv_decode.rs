//! A decode step's norm, RoPE, store and attention as one launch.

use super::{counters, grid_of, loading, pass_params, with_buffers};
use crate::kernel::abi::{QkvDecodeParams, QkvPart};
use crate::kernel::call::attention::AttentionCall;
use crate::kernel::call::qkv::{Part, QkvCall};
use crate::kernel::cuda::launch::{Output, Queue};
use crate::kernel::cuda::modules::Kernel;
use crate::kernel::cuda::qkv;
use crate::kernel::dispatch::CacheKernel;
use crate::kernel::inputs::{CachesMut, Few, Inputs};
use crate::kernel::plan::passes::Plan;
use candle_core::{CudaStorage, Device, Result, Tensor};

/// A step of a `PagedKvCache`: its new keys and values, and attention from its queries as they are
/// before `qkv`.
///
/// No other caller can meet the kernel's contract. The cache uploads a step's tables, which waits
/// for every earlier kernel, and after that only the step's own slots are written.
pub struct QkvDecode<'a> {
    qkv: &'a QkvCall<'a>,
    attention: &'a AttentionCall<'a>,
    queue: Queue<'a>,
    counters: &'a Tensor,
    plan: Plan<Kernel<QkvDecodeParams>>,
}

impl<'a> QkvDecode<'a> {
    /// `None` if the kernel doesn't apply.
    pub fn new(qkv: &'a QkvCall, attention: &'a AttentionCall) -> Result<Option<Self>> {
        let query = &attention.query;
        let Device::Cuda(device) = query.device() else { return Ok(None) };
        if !qkv::packing(qkv).wide || qkv.parts[0].source.dtype() != query.dtype() {
            return Ok(None);
        }
        let queue = Queue::on(device)?;
        let Some(plan) = loading::plan_qkv_decode(&queue.gpu, attention)? else { return Ok(None) };
        let counters = counters(attention, device)?;
        Ok(counters.map(|counters| Self { qkv, attention, queue, counters, plan }))
    }
}

impl CacheKernel for QkvDecode<'_> {
    fn name(&self) -> &'static str {
        self.qkv.check.0
    }

    fn tensors(&self) -> Few<&Tensor> {
        let attention = self.attention.tensors_but_caches();
        self.qkv.tensors().into_iter().chain(attention).chain([self.counters]).collect()
    }

    fn cuda_write(
        &self,
        inputs: &Inputs<CudaStorage>,
        caches: CachesMut<CudaStorage>,
    ) -> Result<Option<Output>> {
        let Self { qkv, attention: call, queue, plan, .. } = self;
        with_buffers(queue, call, inputs, Some(caches), plan, |launcher, mut attention| {
            attention.arrivals = launcher.read(self.counters)?;
            // A store has no part for Q, which then stays as it is.
            let mut source = attention.query;
            if attention.query_starts.data == 0 {
                source.token_stride = source.outer_stride;
            }
            let mut parts =
                [QkvPart { source, dim: call.sizes.key_dim as u32, ..QkvPart::default() }; 3];
            for part @ Part { cache, .. } in &qkv.parts {
                let index = cache.map_or(0, |which| 1 + which);
                parts[index] = qkv::describe_source(launcher, qkv, part)?;
            }
            (parts[1].destination, parts[2].destination) = (attention.keys, attention.values);
            let table = qkv.rotation.map(|rotation| rotation.table);
            let params = QkvDecodeParams {
                attention,
                parts,
                table: table.map_or(Ok(0), |table| launcher.read(&table.angles))?,
                positions: qkv.rotation.map_or(Ok(0), |by| launcher.read(by.positions))?,
                table_positions: table.map_or(0, |table| table.positions() as u32),
                interleaved: table.is_some_and(|table| table.interleaved).into(),
            };
            plan.short.iter().try_for_each(|pass| {
                let attention = pass_params(pass, attention)?;
                let grid = grid_of(pass, launcher.gpu, &pass.kernel);
                launcher.launch(&pass.kernel, grid, &QkvDecodeParams { attention, ..params })
            })
        })
        .map(Some)
    }
}
