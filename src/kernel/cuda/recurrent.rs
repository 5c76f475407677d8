//! The convolution and the gated delta rule.

use super::graph;
use super::launch::{Grid, Launcher, Output, Queue};
use super::modules::Gpu;
use super::qkv::cache_views;
use super::views::Packing;
use crate::kernel::abi::recurrent::*;
use crate::kernel::abi::{Divisor, Heads, kernels};
use crate::kernel::call::recurrent::{ConvCall, DeltaCall, RecurrentBatch};
use crate::kernel::dispatch::needs_reference_with_caches;
use crate::kernel::inputs::{CachesMut, Inputs};
use crate::kernel::plan::FEW_TOKENS;
use crate::kernel::plan::recurrent::{self as planner, SHORT_LEN};
use candle_core::{CudaStorage, DType, Result};

fn members(launcher: &mut Launcher, batch: &RecurrentBatch, tokens: usize) -> Result<Members> {
    Ok(Members {
        starts: launcher.indices(batch.starts)?,
        read_slots: launcher.indices(Some(batch.read_slots))?,
        write_slots: launcher.indices(Some(batch.write_slots))?,
        token_slots: launcher.indices(batch.token_slots)?,
        seqs: batch.seqs() as i32,
        tokens: tokens as i32,
    })
}

fn convolution(launcher: &mut Launcher, call: &ConvCall, view: Heads) -> Result<Convolution> {
    let states = States {
        data: view.data,
        slot_stride: view.token_stride,
        head_stride: 0,
        row_stride: view.head_stride,
        column_stride: view.dim_stride,
        slots: call.slots as u32,
    };
    Ok(Convolution { weight: launcher.numbers(call.weight)?, states, taps: call.taps as i32 })
}

/// Enough runs of `len` tokens for any sequences that `starts` may describe.
fn most_runs(batch: &RecurrentBatch, tokens: usize, len: u32) -> usize {
    batch.seqs() + batch.starts.map_or(0, |_| tokens / len as usize)
}

pub fn convolve(
    call: &ConvCall,
    inputs: &Inputs<CudaStorage>,
    states: CachesMut<CudaStorage>,
) -> Result<Output> {
    let (queue, [tokens, channels]) = (Queue::new(inputs, &call.x)?, call.shape());
    let mut packing = Packing::new(call.x.dtype());
    packing.tensors([&call.x]);
    packing.wide &= call.taps <= FEW_CONV_TAPS as usize;
    let tiles = (channels / packing.size()).div_ceil(CONV_THREADS as usize);
    let mut result = queue.allocate(call.x.dtype(), tokens * channels)?;

    let mut launcher = queue.launcher(inputs);
    launcher.in_place = true;
    let [states, _] = cache_views(&mut launcher, states, DType::F32)?;
    let params = ConvParams {
        members: members(&mut launcher, &call.batch, tokens)?,
        conv: convolution(&mut launcher, call, states)?,
        x: launcher.numbers(&call.x)?,
        out: launcher.output(&mut result)?,
        tiles: Divisor::new(tiles),
        channels: channels as i32,
        has_silu: call.has_silu.into(),
    };
    let grid = Grid::new(most_runs(&call.batch, tokens, CONV_RUN) * tiles, CONV_THREADS);
    launcher.run(kernels::CONV, &packing.suffix(), grid, &params)?;
    drop(launcher);
    Ok(result)
}

fn state_packing(call: &DeltaCall) -> Packing {
    let mut packing = Packing::new(DType::F32);
    packing.tensors([call.states]);
    packing
}

/// Blocks of the recurrent kernel that share a state, if a lane has so many columns.
fn recurrent_slices(call: &DeltaCall, lane_columns: usize) -> usize {
    (call.heads.value_dim / lane_columns).div_ceil(RECURRENT_PACKS as usize)
}

/// The recurrent kernel's form, and a lane's columns in it.
fn recurrent_form(call: &DeltaCall, gpu: &Gpu) -> (&'static str, usize) {
    let (packing, states) = (state_packing(call), call.batch.seqs() * call.heads.heads);
    match call.surroundings {
        Some(_) if call.batch.token_slots.is_some() => ("rewinding", packing.size()),
        Some(_) => ("layer", packing.size()),
        None if !packing.wide => ("scalar", 1),
        // With few states the kernel is bound by latency, so each state is spread over more
        // multiprocessors.
        None if states * recurrent_slices(call, 2) <= gpu.multiprocessors && !call.invariant => {
            ("pairs", 2)
        }
        None => ("wide", packing.size()),
    }
}

/// Whether the recurrent kernel can also do a call's surroundings. Heads that share a key head all
/// read its convolution's state, so that must not be written in place.
pub fn takes_whole_layer(call: &DeltaCall) -> bool {
    let Some(conv) = call.surroundings.as_ref().map(|around| around.conv) else { return false };
    call.states.device().is_cuda()
        && !call.invariant
        && call.batch.step_lens.is_some_and(|lens| lens.iter().all(|&len| len <= FEW_TOKENS))
        && conv.taps <= FEW_CONV_TAPS as usize
        && state_packing(call).wide
        && recurrent_slices(call, state_packing(call).size()) == 1
        && !needs_reference_with_caches(&call.tensors(), [call.states, conv.states])
}

pub fn delta_rule(
    call: &DeltaCall,
    inputs: &Inputs<CudaStorage>,
    states: CachesMut<CudaStorage>,
) -> Result<Output> {
    let ([q, k, v], batch, tokens) = (call.qkv, &call.batch, call.tokens());
    let (queue, dtype) = (Queue::new(inputs, q)?, q.dtype());
    let [heads, key_dim, value_dim] = call.heads.state_shape();
    let mut packing = Packing::new(dtype);
    packing.tensors(call.qkv);
    // A chunk's rounding depends on where it begins.
    let half = packing.wide && dtype != DType::F32 && !call.invariant;
    let lens = if batch.starts.is_some() { batch.step_lens } else { Some(&[1][..]) };
    let plan = planner::choose(&planner::Rule { key_dim, half, lens }, &queue.gpu.card);
    let scratch = |words| plan.chunks.then(|| queue.scratch(tokens * heads * words)).transpose();
    let (mut triangles, mut factors) = (scratch(CHUNK_TOKENS as usize)?, scratch(4)?);
    let mut result = queue.allocate(dtype, v.elem_count())?;

    let mut launcher = queue.launcher(inputs);
    launcher.in_place = true;
    let [view, conv_view] = cache_views(&mut launcher, states, DType::F32)?;
    let mut params = DeltaParams {
        members: members(&mut launcher, batch, tokens)?,
        states: States {
            data: view.data,
            slot_stride: view.outer_stride,
            head_stride: view.token_stride,
            row_stride: view.head_stride,
            column_stride: view.dim_stride,
            slots: call.slots as u32,
        },
        query: launcher.heads(q)?,
        keys: launcher.heads(k)?,
        values: launcher.heads(v)?,
        log_decay: launcher.numbers(call.log_decay)?,
        beta: launcher.numbers(call.beta)?,
        a_log: launcher.per_head(call.gate_weights.map(|weights| &weights.a_log))?,
        dt_bias: launcher.per_head(call.gate_weights.map(|weights| &weights.dt_bias))?,
        out: launcher.output(&mut result)?,
        triangles: triangles.as_mut().map_or(Ok(0), |scratch| launcher.write(scratch))?,
        factors: factors.as_mut().map_or(Ok(0), |scratch| launcher.write(scratch))?,
        heads: Divisor::new(heads),
        key_heads: call.heads.key_heads as i32,
        key_dim: key_dim as i32,
        value_dim: value_dim as i32,
        tiled: call.heads.tiled.into(),
        short_len: if plan.chunks { SHORT_LEN as i32 } else { i32::MAX },
        settled: (graph::follows_own_kernel(queue.device) == Some(true)).into(),
        ..DeltaParams::default()
    };
    if let Some(around) = &call.surroundings {
        params.conv = convolution(&mut launcher, around.conv, conv_view)?;
        params.norm = launcher.norm_weight(Some(around.norm))?;
        params.gate = launcher.heads(around.gate)?;
    }

    let in_slices = |slices| {
        (batch.seqs() * heads * slices, DeltaParams { slices: Divisor::new(slices), ..params })
    };
    if plan.recurrent {
        let rows = if key_dim <= USUAL_KEY_DIM as usize { USUAL_KEY_DIM } else { MAX_KEY_DIM };
        let (form, lane_columns) = recurrent_form(call, &queue.gpu);
        let (suffix, (blocks, params)) = (
            format!("{}_{form}_{rows}", dtype.as_str()),
            in_slices(recurrent_slices(call, lane_columns)),
        );
        let kernel = queue.gpu.kernel(kernels::DELTA_RECURRENT, &suffix, RECURRENT_THREADS, 0)?;
        // A token can have blocks of its own, which go through the sequence's earlier tokens again instead of waiting for
        // them. That pays only while all of the blocks run at once.
        let by_token = form == "rewinding"
            && batch.starts.is_some()
            && batch.seqs() <= FEW_TOKENS + 1
            && tokens * heads <= kernel.resident_blocks;
        let blocks = if by_token { tokens * heads } else { blocks };
        let grid = Grid::new(blocks, RECURRENT_THREADS);
        // With a few tokens this kernel runs between two products that have this kind of grid.
        let is_paired = call.surroundings.is_some()
            && (tokens == 1 || tokens <= FEW_TOKENS && blocks <= queue.gpu.multiprocessors);
        let grid = if is_paired { grid.paired(&queue.gpu, &kernel) } else { grid };
        let early_blocks = if queue.gpu.has_clusters() { kernel.resident_blocks as u32 } else { 0 };
        let [is_paired, by_token] = [is_paired, by_token].map(u32::from);
        let params = DeltaParams { early_blocks, is_paired, by_token, ..params };
        launcher.launch(&kernel, grid, &params)?;
    }
    if plan.chunks {
        let grid = Grid::new(most_runs(batch, tokens, CHUNK_TOKENS) * heads, CHUNK_THREADS);
        launcher.run(
            kernels::DELTA_SOLVE,
            dtype.as_str(),
            grid.shared(SOLVE_SHARED_BYTES),
            &params,
        )?;
        let (blocks, params) = in_slices(value_dim.div_ceil(CHUNK_COLUMNS as usize));
        let (carry, threads, shared_bytes) = match queue.gpu.has_wgmma() {
            true => (kernels::HOPPER_CARRY, 2 * CHUNK_THREADS, HOPPER_CARRY_SHARED_BYTES),
            false => (kernels::DELTA_CARRY, CHUNK_THREADS, CARRY_SHARED_BYTES),
        };
        launcher.run(
            carry,
            dtype.as_str(),
            Grid::new(blocks, threads).shared(shared_bytes),
            &params,
        )?;
    }
    drop(launcher);
    Ok(result)
}
