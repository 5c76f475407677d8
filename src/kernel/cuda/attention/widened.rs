//! A prefill reads each key many times, and would widen an FP8 cache's codes at each. So it attends to a
//! copy in 16 bits.

use super::loading::{self, Launch};
use super::run_pass;
use crate::kernel::abi::{AttentionParams, Heads, Indices, MAP_THREADS, WidenParams, kernels};
use crate::kernel::call::attention::AttentionCall;
use crate::kernel::cuda::launch::{Grid, Queue};
use crate::kernel::inputs::Inputs;
use crate::kernel::plan::passes::Pass;
use candle_core::{CudaStorage, DType, Result};

/// Fewer queries read a key too seldom to repay its copy.
const MIN_QUERIES: usize = 256;
/// About what a full step's MLP takes, so the copy seldom adds to the most that a step needs.
const MAX_BYTES: usize = 256 << 20;

pub struct Widened {
    pass: Pass<Launch>,
    blocks: usize,
    /// The keys, the values and the tables.
    scratch: CudaStorage,
    /// In bytes.
    parts: [usize; 3],
}

impl Widened {
    /// `None` if the long sequences should read the cache itself, as they also do if memory is short.
    pub fn new(queue: &Queue, call: &AttentionCall, is_latent: bool) -> Result<Option<Self>> {
        let (Some(batch), sizes) = (call.batch, call.sizes) else { return Ok(None) };
        let blocks = batch.known_prefill_blocks;
        let bytes_of = |dim: usize| 2 * blocks * sizes.block_size * sizes.kv_heads * dim;
        let tables = 4 * batch.block_tables.elem_count();
        let parts = [bytes_of(sizes.key_dim), bytes_of(sizes.value_dim), tables];
        let bytes: usize = parts.iter().sum();
        let applies = blocks > 0
            && call.keys.dtype() == DType::F8E4M3
            && batch.known_query_lens.into_iter().flatten().any(|&len| len >= MIN_QUERIES)
            && call.options.window.is_none()
            && bytes <= MAX_BYTES
            && loading::is_tuned(call)
            && queue.gpu.has_mma()
            && !(call.invariant || is_latent);
        let Some(scratch) = applies.then(|| queue.scratch(bytes / 4).ok()).flatten() else {
            return Ok(None);
        };
        let plan = loading::plan(queue, call, call.query.dtype(), false, false)?;
        Ok(plan.long.map(|pass| Self { pass, blocks, scratch, parts }))
    }

    /// Does the long pass.
    pub fn run(
        mut self,
        (queue, inputs): (&Queue, &Inputs<CudaStorage>),
        call: &AttentionCall,
        attention: AttentionParams,
    ) -> Result<()> {
        let (mut launcher, sizes) = (queue.launcher(inputs), call.sizes);
        let keys = launcher.write(&mut self.scratch)?;
        let values = keys + self.parts[0] as u64;
        let tables = values + self.parts[1] as u64;
        let table_row_stride = (self.parts[2] / sizes.seqs) as u64;
        let params = WidenParams { attention, keys, values, tables, table_row_stride };
        let grid = Grid::new(self.blocks, MAP_THREADS);
        launcher.run(kernels::WIDEN, call.query.dtype().as_str(), grid, &params)?;

        let heads = |data, dim: usize| {
            let head_stride = 2 * dim as u64;
            let token_stride = head_stride * sizes.kv_heads as u64;
            let outer_stride = token_stride * sizes.block_size as u64;
            Heads { data, outer_stride, token_stride, head_stride, dim_stride: 2 }
        };
        let widened = AttentionParams {
            keys: heads(keys, sizes.key_dim),
            values: heads(values, sizes.value_dim),
            block_tables: Indices { data: tables, stride: 4, wide: 0 },
            table_row_stride,
            blocks: self.blocks as u32,
            lengths_settled: 0,
            ..attention
        };
        run_pass(&launcher, &self.pass, widened)
    }
}
