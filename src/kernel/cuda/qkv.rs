use super::launch::{Grid, Launcher, Output, Queue, start_of};
use super::views::{self, Packing, dtype_code};
use crate::kernel::abi::{Divisor, Heads, QKV_HEADS, QKV_THREADS, QkvParams, QkvPart, kernels};
use crate::kernel::call::invariance;
use crate::kernel::call::qkv::{Part, QkvCall, Rotation};
use crate::kernel::inputs::{CachesMut, Inputs};
use crate::kernel::plan::FEW_TOKENS;
use candle_core::{CudaStorage, DType, Layout, Result};

pub fn packing(call: &QkvCall) -> Packing {
    let mut packing = Packing::new(call.parts[0].source.dtype());
    for part in &call.parts {
        packing.tensors([&part.source].into_iter().chain(part.norm.map(|norm| norm.weight())));
    }
    packing.tensors(call.store.iter().flat_map(|store| store.caches));
    packing.columns(call.rotation.map_or(0, |rotation| rotation.table.dim() / 2));
    packing
}

pub fn cache_views<'a>(
    launcher: &mut Launcher<'a>,
    caches: CachesMut<'a, CudaStorage>,
    dtype: DType,
) -> Result<[Heads; 2]> {
    let keys = launcher.write(caches.keys)?;
    let values = caches.values.map_or(Ok(keys), |values| launcher.write(values))?;
    let view = |base, layout| views::heads(base + start_of(layout, dtype), layout, dtype);
    Ok([view(keys, caches.layouts[0]), view(values, caches.layouts[1])])
}

/// Describes a part, apart from its destination.
pub fn describe_source(launcher: &mut Launcher, call: &QkvCall, part: &Part) -> Result<QkvPart> {
    let [_, heads, dim] = part.dims();
    let columns = call.rotation.filter(|_| part.rotated).map_or(0..0, |r| r.table.columns(dim));
    Ok(QkvPart {
        source: launcher.heads(&part.source)?,
        norm: launcher.norm_weight(part.norm)?,
        heads: heads as u32,
        dim: dim as u32,
        rotary_start: columns.start as u32,
        rotary_dim: columns.len() as u32,
        inverse_scale: part
            .cache
            .zip(call.store)
            .map_or(1., |(which, to)| to.scales[which].recip()),
        ..QkvPart::default()
    })
}

/// Returns the parts that go to no cache, if there are any.
pub fn qkv(
    call: &QkvCall,
    inputs: &Inputs<CudaStorage>,
    caches: Option<CachesMut<CudaStorage>>,
) -> Result<Option<Output>> {
    let first = &call.parts[0];
    let (queue, dtype, packing) =
        (Queue::new(inputs, &first.source)?, first.source.dtype(), packing(call));
    let cache_dtype = call.store.map_or(dtype, |store| store.caches[0].dtype());
    let mut result =
        (call.result_len() > 0).then(|| queue.allocate(dtype, call.result_len())).transpose()?;

    let mut launcher = queue.launcher(inputs);
    launcher.in_place = caches.is_some();
    let caches =
        caches.map(|caches| cache_views(&mut launcher, caches, cache_dtype)).transpose()?;
    let mut out = result.as_mut().map_or(Ok(0), |result| launcher.output(result))?;
    let mut parts = [QkvPart { first_group: u32::MAX, ..QkvPart::default() }; 3];
    // With few tokens the kernel is bound by latency, so more threads gain more than sharing reads
    // of the table would.
    let heads_per_group = if first.dims()[0] > queue.gpu.multiprocessors { QKV_HEADS } else { 1 };
    let (mut groups, mut widest) = (0, 1);
    for (part, params) in call.parts.iter().zip(&mut parts) {
        let [_, heads, dim] = part.dims();
        let cache = part.cache.zip(caches).map(|(which, caches)| caches[which]);
        *params = QkvPart {
            destination: cache.unwrap_or(views::heads(
                out,
                &Layout::contiguous(part.source.shape()),
                dtype,
            )),
            first_group: groups as u32,
            cached: cache.is_some().into(),
            destination_dtype: dtype_code(if cache.is_some() { cache_dtype } else { dtype }),
            ..describe_source(&mut launcher, call, part)?
        };
        if cache.is_none() {
            out += (part.source.elem_count() * dtype.size_in_bytes()) as u64;
        }
        groups += heads.div_ceil(heads_per_group as usize);
        widest = widest.max(dim);
    }

    let lanes = widest.div_ceil(2 * packing.size()).next_power_of_two().min(32);
    let all_groups = first.dims()[0] * groups;
    let axes = call.rotation.and_then(|rotation| rotation.axes());
    let mut suffix = packing.suffix();
    if axes.is_some() {
        suffix.insert_str(0, "axes_");
    }
    let kernel = queue.gpu.kernel(kernels::QKV, &suffix, QKV_THREADS, 0)?;
    let tokens_in_flight = (kernel.resident_blocks * QKV_THREADS as usize).div_ceil(groups * lanes);
    let prefetch_distance = tokens_in_flight * 3 / 4;
    let grid = Grid::new((all_groups * lanes).div_ceil(QKV_THREADS as usize), QKV_THREADS);
    // Under batch invariance, a few tokens' store may lie between paired launches: see `Grid::paired`.
    let is_few = first.dims()[0] <= FEW_TOKENS;
    let is_paired = is_few && caches.is_some() && invariance::is_wanted() && queue.follows_paired();
    let grid = if is_paired { grid.paired(&queue.gpu, &kernel) } else { grid };
    let params = QkvParams {
        is_paired: is_paired.into(),
        prefetch_distance: prefetch_distance as u32,
        prefetch_end: first.dims()[0].saturating_sub(prefetch_distance) as u32,
        parts,
        positions: launcher.indices(call.rotation.map(|rotation| rotation.positions))?,
        slots: launcher.indices(call.store.map(|store| store.slots))?,
        table: call.rotation.map_or(Ok(0), |rotation| launcher.read(&rotation.table.angles))?,
        pair_axes: axes.map_or(Ok(0), |axes| launcher.read(&axes.on_device))?,
        axis_stride: call.rotation.map_or(0, |Rotation { positions, .. }| {
            (positions.stride()[0] * positions.dtype().size_in_bytes()) as u64
        }),
        groups: all_groups as u64,
        groups_per_token: Divisor::new(groups),
        block_size: Divisor::new(call.store.map_or(1, |store| store.block_size())),
        table_positions: call.rotation.map_or(0, |rotation| rotation.table.positions() as u32),
        slot_count: call.store.map_or(0, |store| store.slot_count() as u32),
        heads_per_group,
        lanes_per_group_log2: lanes.ilog2(),
        interleaved: call.rotation.is_some_and(|rotation| rotation.table.interleaved).into(),
    };
    launcher.launch(&kernel, grid, &params)?;
    drop(launcher);
    Ok(result)
}
