//! Attention's launches: its passes, and the merge of split contexts.

mod loading;
mod qkv_decode;
mod tensor_maps;
mod widened;

pub use qkv_decode::QkvDecode;

use super::launch::{Grid, Launcher, Output, Queue, address_of};
use super::modules::{Gpu, Loaded};
use super::views::dtype_code;
use super::{graph, qkv};
use crate::kernel::abi::{self, AttentionParams, Divisor, Heads, MERGE_THREADS, Ptr, kernels};
use crate::kernel::call::{INDEX_LIMIT, attention::AttentionCall};
use crate::kernel::inputs::{CachesMut, Inputs};
use crate::kernel::plan::passes::{ARRIVAL_COUNTERS, Pass, Plan};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor, bail};
use loading::Launch;
use widened::Widened;

/// Where the parts of the scratch begin, in 32-bit words. The item counter is word 0.
struct ScratchLayout {
    partial_values: usize,
    partial_softmax: usize,
    end: usize,
}

impl ScratchLayout {
    fn new<K>(call: &AttentionCall, plan: &Plan<K>) -> Option<Self> {
        let slots = plan.short.as_ref().map_or(0, |pass| pass.split_slots);
        let draws_items = plan.long.as_ref().is_some_and(|pass| pass.draws);
        let rows = slots * plan.short_len * call.sizes.heads;
        let partial_values = 4;
        let partial_softmax = (partial_values + rows * call.sizes.value_dim).next_multiple_of(2);
        (rows > 0 || draws_items).then_some(Self {
            partial_values,
            partial_softmax,
            end: partial_softmax + 2 * rows,
        })
    }

    fn buffer(&self, queue: &Queue, call: &AttentionCall) -> Result<Tensor> {
        let allocate = |words| queue.scratch_tensor(words);
        match call.batch.and_then(|batch| batch.workspace) {
            // A workspace outlives a graph, so it must not grow during a capture, when new memory
            // belongs to the graph.
            Some(workspace) if workspace.holds(self.end) || !graph::is_capturing(queue.device) => {
                workspace.buffer(call.query.device(), self.end, allocate)
            }
            _ => allocate(self.end),
        }
    }
}

fn describe(
    launcher: &mut Launcher,
    call: &AttentionCall,
    [keys, values]: [Heads; 2],
    out: Ptr,
) -> Result<AttentionParams> {
    let (sizes, dtype) = (call.sizes, call.query.dtype());
    let bytes = |elements: usize| (elements * dtype.size_in_bytes()) as u64;
    let [outer_stride, token_stride, head_stride] = call.result_strides().map(bytes);
    let (tables, starts) = (call.batch.map(|b| b.block_tables), call.query_starts());
    let outer_stride = if starts.is_some() { 0 } else { outer_stride };
    let packed_keys = call.packed.map_or(0, |_| call.keys.dims()[1]);
    let longest = sizes.capacity.max(packed_keys);
    Ok(AttentionParams {
        query: launcher.heads(&call.query)?,
        keys,
        values,
        out: Heads { data: out, outer_stride, token_stride, head_stride, dim_stride: bytes(1) },
        mask: call.mask.as_ref().map_or(Ok(Heads::default()), |mask| launcher.heads(mask))?,
        sinks: launcher.per_head(call.sinks())?,
        alibi_slopes: launcher.per_head(call.alibi_slopes())?,
        block_tables: launcher.indices(tables)?,
        table_row_stride: tables.map_or(0, |t| (t.stride()[0] * t.dtype().size_in_bytes()) as u64),
        context_lens: launcher.indices(call.batch.map(|batch| batch.context_lens))?,
        query_starts: launcher.indices(starts)?,
        key_starts: launcher.indices(call.packed.map(|packed| packed.key_starts))?,
        packed_keys: packed_keys as u32,
        block_size: Divisor::new(sizes.block_size),
        group: Divisor::new(sizes.group()),
        kv_heads: Divisor::new(sizes.kv_heads),
        blocks: sizes.blocks as u32,
        capacity: sizes.capacity as i32,
        seqs: sizes.seqs as i32,
        tokens: sizes.tokens as i32,
        query_len: sizes.tokens as i32,
        heads: sizes.heads as i32,
        key_dim: sizes.key_dim as i32,
        value_dim: sizes.value_dim as i32,
        dtype: dtype_code(dtype),
        mask_dtype: call.mask.as_ref().map_or(0, |mask| dtype_code(mask.dtype())),
        ahead: call.options.keys_ahead().min(INDEX_LIMIT) as i32,
        invariant: call.invariant.into(),
        // Only a step knows the lengths on the host, and its upload waits for every earlier kernel.
        lengths_settled: call.batch.is_some_and(|batch| batch.known_query_lens.is_some()).into(),
        value_scale: call.value_scale,
        window: call.options.window.filter(|&window| window < longest).unwrap_or(0) as i32,
        scale: call.options.scale,
        soft_cap: call.options.soft_cap.unwrap_or(0.),
        ..AttentionParams::default()
    })
}

fn pass_params<K>(pass: &Pass<K>, common: AttentionParams) -> Result<AttentionParams> {
    let Ok(items) = i32::try_from(pass.items) else {
        bail!("attention over {} tiles is more than one launch takes; split the batch", pass.items)
    };
    Ok(AttentionParams {
        schedule: pass.schedule,
        row_tiles: Divisor::new(pass.row_tiles),
        value_slices: Divisor::new(pass.value_slices),
        split_slots: pass.split_slots as i32,
        slots_cover_all: pass.slots_cover_all.into(),
        min_split_keys: Divisor::new(pass.min_split_keys),
        section_heads: Divisor::new(pass.section_heads),
        items: items as u32,
        next_item: if pass.draws { common.next_item } else { 0 },
        ..common
    })
}

fn grid_of<K>(pass: &Pass<K>, gpu: &Gpu, kernel: &Loaded) -> Grid {
    let grid = Grid::new(pass.blocks, pass.tiling.threads).shared(pass.tiling.shared_bytes);
    if pass.is_paired { grid.paired(gpu, kernel) } else { grid }
}

/// The counters of the call's workspace, if it has one. A workspace outlives a graph, so it must not
/// allocate during a capture, when new memory belongs to the graph.
fn counters<'a>(call: &AttentionCall<'a>, device: &CudaDevice) -> Result<Option<&'a Tensor>> {
    let Some(workspace) = call.batch.and_then(|batch| batch.workspace) else { return Ok(None) };
    let zeros = || Tensor::zeros(ARRIVAL_COUNTERS, DType::U32, call.query.device());
    workspace.counters(|| (!graph::is_capturing(device)).then(zeros).transpose())
}

fn run_pass(launcher: &Launcher, pass: &Pass<Launch>, common: AttentionParams) -> Result<()> {
    let params = pass_params(pass, common)?;
    if params.next_item != 0 {
        launcher.zero_words(params.next_item, 1)?;
    }
    match &pass.kernel {
        Launch::Plain(kernel) => {
            launcher.launch(kernel, grid_of(pass, launcher.gpu, kernel), &params)
        }
        Launch::Hopper { kernel, warp_keys } => launcher.launch(
            kernel,
            grid_of(pass, launcher.gpu, kernel),
            &tensor_maps::with_maps(params, *warp_keys),
        ),
    }?;
    if pass.split_slots == 0 || params.arrivals != 0 {
        return Ok(());
    }
    merge(launcher, params)
}

fn merge(launcher: &Launcher, params: AttentionParams) -> Result<()> {
    let [seqs, slots, short_len, heads, value_dim] =
        [params.seqs, params.split_slots, params.short_len, params.heads, params.value_dim]
            .map(|n| n as usize);
    let (split_seqs, block_warps) = (seqs.min(slots / 2), MERGE_THREADS as usize / 32);
    let warps = if slots > 4 * split_seqs { block_warps } else { 1 };
    let wide = warps == 1
        && value_dim.is_multiple_of(4)
        && 2 * value_dim > abi::WIDE_MERGE_COLUMNS as usize;
    // A wide block reads so much that four on a multiprocessor would wait for each other.
    let (suffix, columns, resident) = match wide {
        true => ("wide", abi::WIDE_MERGE_COLUMNS as usize, 2),
        false => ("", abi::MERGE_COLUMNS as usize, 4),
    };
    let strips = short_len * heads * value_dim.div_ceil(columns);
    // Often no sequence turns out to be split, so the grid is kept to one wave of blocks, which
    // then exit at once.
    let blocks = strips
        .div_ceil(block_warps / warps)
        .min((resident * launcher.gpu.multiprocessors).div_ceil(split_seqs));
    let params =
        AttentionParams { merge_warps: warps as i32, merge_blocks: blocks as i32, ..params };
    let kernel = launcher.gpu.kernel(kernels::MERGE, suffix, MERGE_THREADS, 0)?;
    let grid = Grid::new(split_seqs * blocks, MERGE_THREADS);
    let grid = if wide { grid.at_most(resident, launcher.gpu, &kernel) } else { grid };
    launcher.launch(&kernel, grid, &params)
}

/// Makes the scratch and the result, and calls `launch` with what all of a plan's passes share.
/// `caches` are there if it writes them.
fn with_buffers<K>(
    queue: &Queue,
    call: &AttentionCall,
    inputs: &Inputs<CudaStorage>,
    caches: Option<CachesMut<CudaStorage>>,
    plan: &Plan<K>,
    launch: impl FnOnce(&mut Launcher, AttentionParams) -> Result<()>,
) -> Result<Output> {
    if let Some(workspace) = call.batch.and_then(|batch| batch.workspace) {
        workspace.enter(call.query.device())?;
    }
    let layout = ScratchLayout::new(call, plan);
    let scratch = layout.as_ref().map(|layout| layout.buffer(queue, call)).transpose()?;
    scratch.iter().try_for_each(|scratch| graph::keep_alive(&[scratch]))?;
    let scratch = scratch.as_ref().map(|tensor| tensor.storage_and_layout().0);
    let mut result = queue.allocate(call.query.dtype(), call.result_shape().iter().product())?;

    let mut launcher = queue.launcher(inputs);
    let out = launcher.output(&mut result)?;
    let caches = match caches {
        Some(caches) => qkv::cache_views(&mut launcher, caches, call.keys.dtype())?,
        None => [launcher.heads(&call.keys)?, launcher.heads(&call.values)?],
    };
    let mut params = describe(&mut launcher, call, caches, out)?;
    params.short_len = plan.short_len as i32;
    if let (Some(layout), Some(storage)) = (layout, scratch.as_deref()) {
        params.next_item = launcher.scratch(storage)?;
        params.partial_values = params.next_item + 4 * layout.partial_values as u64;
        params.partial_softmax = params.next_item + 4 * layout.partial_softmax as u64;
    }
    launch(&mut launcher, params)?;
    drop(launcher);
    Ok(result)
}

pub fn attention(call: &AttentionCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let queue = Queue::new(inputs, &call.query)?;
    let same_storage = std::ptr::eq(inputs.storage(&call.keys)?, inputs.storage(&call.values)?);
    let counters = if call.invariant { counters(call, queue.device)? } else { None };
    counters.iter().try_for_each(|counters| graph::keep_alive(&[counters]))?;
    let is_latent = loading::is_latent(call, same_storage);
    let plan = loading::plan(&queue, call, call.keys.dtype(), is_latent, counters.is_some())?;
    let widened = Widened::new(&queue, call, is_latent)?;
    with_buffers(&queue, call, inputs, None, &plan, |launcher, mut params| {
        params.arrivals = counters.map_or(Ok(0), address_of)?;
        match (widened, &plan.long) {
            (Some(widened), _) => widened.run((&queue, inputs), call, params)?,
            (None, Some(long)) => run_pass(launcher, long, params)?,
            (None, None) => {}
        }
        params.follows_long = plan.long.is_some().into();
        plan.short.iter().try_for_each(|short| run_pass(launcher, short, params))
    })
}
