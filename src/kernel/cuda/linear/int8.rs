//! Rounding tokens to int8, for the integer tensor cores.

use super::mapped::MapOfRows;
use crate::kernel::abi::encoding::BLOCK_COLUMNS;
use crate::kernel::abi::linear::{INT8_STAGE_BYTES, Int8TokensParams, WIDEST_BATCH};
use crate::kernel::abi::{Divisor, MAP_THREADS, kernels};
use crate::kernel::cuda::launch::{Grid, Queue};
use crate::kernel::dispatch::run_on_cuda;
use candle_core::{DType, Result, Tensor};

/// A row of stages (see `stage.cuh`) for each tile of tokens: those of a row map's `tiles`, or else
/// neighbours. `x` has aligned rows, of which the first `columns` count.
pub fn rounded(x: &Tensor, columns: usize, map: Option<MapOfRows>) -> Result<Tensor> {
    let (tiles, sources) = (map.map(|map| map.tiles), map.and_then(|map| map.sources));
    let (tokens, blocks) = (x.dim(0)?, columns.div_ceil(BLOCK_COLUMNS));
    let count = tiles.map_or(tokens.div_ceil(WIDEST_BATCH as usize), |map| map.elem_count() / 4);
    let words = 2 * blocks * INT8_STAGE_BYTES as usize / 4;
    let tensors = Vec::from_iter(tiles.into_iter().chain(sources).chain([x]));
    run_on_cuda(&tensors, (count, words), |inputs| {
        let queue = Queue::new(inputs, x)?;
        let mut result = queue.allocate(DType::U32, count * words)?;
        let mut launcher = queue.launcher(inputs);
        let rows = launcher.rows(x)?;
        let params = Int8TokensParams {
            x: rows.data,
            x_stride: rows.outer_stride,
            tiles: tiles.map_or(Ok(0), |tiles| launcher.read(tiles))?,
            sources: sources.map_or(Ok(0), |sources| launcher.read(sources))?,
            out: launcher.output(&mut result)?,
            blocks: Divisor::new(blocks),
            tokens: tokens as i32,
            columns: columns as i32,
        };
        // A warp has eight tokens.
        let grid =
            Grid::new(count * blocks * (4 * WIDEST_BATCH / MAP_THREADS) as usize, MAP_THREADS);
        launcher.run(kernels::INT8_TOKENS, x.dtype().as_str(), grid, &params)?;
        drop(launcher);
        Ok(result)
    })
}
