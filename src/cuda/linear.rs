use super::launch::{Grid, Queue};
use super::modules::{Gpu, Kernel};
use super::views::{Packing, dtype_code};
use crate::abi::{
    self, BatchTiling, Divisor, LINEAR_THREADS, LinearParams, MAP_THREADS, ProductTiling,
    UnpackParams, VECTOR_THREADS,
};
use crate::inputs::Inputs;
use crate::spec::linear::{Matrix, ProductCall, Selection, UnpackCall};
use crate::spec::tiles::{Packed, TILE_ROWS};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor, bail};
use std::sync::{Arc, atomic::Ordering};

/// Up to this many tokens, `product.cu` is the fastest, except on layers of this many weights that
/// are dense or wide: it doesn't share out columns among blocks.
const FEW_TOKENS: usize = 8;
const LARGE_WEIGHTS: usize = 1 << 21;
/// Past this, cuBLAS is faster, even with the weight to unpack first.
const MAX_PACKED_TOKENS: usize = 96;
/// The dense one-token kernel's shared memory: its rings, and what it declares itself.
const RINGS_BYTES: usize = (VECTOR_THREADS / 32 * abi::VECTOR_RING_BYTES) as usize;
const DECLARED_BYTES: usize = (4 * abi::VECTOR_TEAM_WARPS * abi::VECTOR_ROWS) as usize + 128;

/// A kernel with its grid.
struct Variant {
    kernel: Arc<Kernel>,
    grid: Grid,
    /// See `LinearParams`.
    splits: usize,
}

fn format_name(matrix: &Matrix) -> &'static str {
    match matrix.packed {
        None => "Dense",
        Some(Packed::Binary) => "Binary",
        Some(Packed::Ternary) => "Ternary",
    }
}

/// Bytes from row to row, or from tile to tile.
fn stride(matrix: &Matrix) -> usize {
    matrix.data.stride()[0] * matrix.data.dtype().size_in_bytes()
}

/// A one-token kernel's dynamic shared memory, if one can take this call.
fn vector_bytes(call: &ProductCall, gpu: &Gpu) -> Option<u32> {
    if call.matrix.packed.is_some() {
        return (call.tokens() == 1).then_some(abi::PACKED_VECTOR_BYTES);
    }
    let padded = call.matrix.columns.next_multiple_of(abi::VECTOR_STEP as usize);
    let staged = 2 * padded * (1 + usize::from(call.norm.is_some()));
    let fits = call.tokens() == 1 && DECLARED_BYTES + RINGS_BYTES + staged <= gpu.max_shared_bytes;
    fits.then_some((RINGS_BYTES + staged) as u32)
}

/// The tiling of `batch.cu`, with its index, if that kernel takes this call.
fn batch_tiling(call: &ProductCall, gpu: &Gpu) -> Option<(usize, BatchTiling)> {
    let Matrix { rows, columns, packed, .. } = *call.matrix;
    let rows = call.matrices().count() * rows;
    let pays_early = rows * columns >= LARGE_WEIGHTS && (packed.is_none() || columns > 2 * rows);
    let applies =
        gpu.has_clusters() && (call.tokens() > FEW_TOKENS || (call.tokens() > 1 && pays_early));
    let fits = |(_, tiling): &(usize, BatchTiling)| {
        applies
            && tiling.format == format_name(call.matrix)
            && call.tokens() <= tiling.tokens
            && tiling.shared_bytes <= gpu.max_shared_bytes
    };
    abi::BATCH.iter().copied().enumerate().find(fits)
}

/// Whether every row of these allows 16-byte accesses.
pub fn aligned<'a>(dtype: DType, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let mut packing = Packing::new(dtype);
    packing.tensors(tensors);
    packing.wide
}

/// Whether a kernel takes this product once `x` is [`aligned`], and whether it takes the norm too.
pub fn support(call: &ProductCall, device: &CudaDevice) -> Result<(bool, bool)> {
    let (gpu, dtype) = (Queue::on(device)?.gpu, call.x.dtype());
    let fits = match call.matrix.packed {
        Some(_) => call.tokens() <= MAX_PACKED_TOKENS,
        None => {
            (call.tokens() <= FEW_TOKENS || batch_tiling(call, &gpu).is_some())
                && aligned(dtype, call.matrices().map(|m| &m.data))
        }
    };
    let takes_norm =
        vector_bytes(call, &gpu).is_some() && aligned(dtype, call.norm.map(|norm| norm.weight()));
    Ok((fits && dtype != DType::F32 && gpu.has_mma(), takes_norm))
}

/// The narrowest tiling for the tokens, and of those the one that should end first.
fn choose_tiling(call: &ProductCall, multiprocessors: usize) -> Result<ProductTiling> {
    let of_format =
        || abi::PRODUCT.iter().filter(|tiling| tiling.format == format_name(call.matrix));
    let wanted = call.tokens();
    let widths = || of_format().map(|tiling| tiling.tokens);
    let tokens = widths().find(|&tokens| tokens >= wanted).or(widths().max());
    let tiles = call.matrices().count() * call.matrix.rows.div_ceil(TILE_ROWS);
    let candidates = of_format().filter(|tiling| Some(tiling.tokens) == tokens);
    let waves = |tiling: &ProductTiling| {
        (tiles.div_ceil(tiling.tiles) * wanted.div_ceil(tiling.tokens)).div_ceil(multiprocessors)
    };
    // A block reads all of x whatever its height, which costs as much as a tile or two.
    let cost = |tiling: &&ProductTiling| {
        waves(tiling)
            * (tiling.tiles + if call.matrix.packed == Some(Packed::Binary) { 2 } else { 1 })
    };
    match candidates.min_by_key(cost) {
        Some(tiling) => Ok(*tiling),
        None => bail!("internal error: no linear kernel was built for this format"),
    }
}

fn variant(call: &ProductCall, gpu: &Gpu) -> Result<Variant> {
    let (dtype, format) = (call.x.dtype().as_str(), format_name(call.matrix));
    let Matrix { rows, columns, packed, .. } = *call.matrix;
    // Gated, half of a block's rows are up's.
    let blocks_of = |block_rows: usize| rows.div_ceil(block_rows / call.matrices().count());

    if let Some(shared_bytes) = vector_bytes(call, gpu) {
        let module = if packed.is_some() { "packed_vector" } else { "vector" };
        let name = format!("vector_{dtype}_{format}");
        let kernel = gpu.kernel(module, &name, VECTOR_THREADS, shared_bytes)?;
        let grid = Grid::new(blocks_of(abi::VECTOR_ROWS as usize), VECTOR_THREADS);
        let grid = grid.shared(shared_bytes).paired(gpu, &kernel);
        // A warp's share of a dense row should fit its ring, where that leaves warps for other rows.
        let ring_columns = abi::VECTOR_RING_BYTES as usize / 4;
        let splits =
            columns.div_ceil(ring_columns).next_power_of_two().min(abi::VECTOR_TEAM_WARPS as usize);
        return Ok(Variant { kernel, grid, splits });
    }
    if let Some((index, tiling)) = batch_tiling(call, gpu) {
        let (threads, shared_bytes) = (tiling.threads as u32, tiling.shared_bytes as u32);
        let kernel =
            gpu.kernel("batch", &format!("batch_{dtype}_{index}"), threads, shared_bytes)?;
        // The fastest on an H200. Unpacking wants more warps to hide behind.
        let wanted_blocks = gpu.multiprocessors * if packed.is_some() { 6 } else { 3 } / 2;
        let most = columns.div_ceil(2 * tiling.columns).min(abi::MAX_CLUSTER as usize);
        let splits = (wanted_blocks / blocks_of(tiling.rows)).clamp(1, most);
        let grid = Grid::new(blocks_of(tiling.rows) * splits, threads).shared(shared_bytes);
        let grid = grid.in_clusters(splits as u32).at_most(3, gpu, &kernel);
        return Ok(Variant { kernel, grid, splits });
    }
    let ProductTiling { tiles, tokens, .. } = choose_tiling(call, gpu.multiprocessors)?;
    let name = format!("product_{dtype}_{format}_{tiles}_{tokens}");
    let splits = call.tokens().div_ceil(tokens);
    let grid = Grid::new(blocks_of(tiles * TILE_ROWS) * splits, LINEAR_THREADS);
    Ok(Variant { kernel: gpu.kernel("product", &name, LINEAR_THREADS, 0)?, grid, splits })
}

pub fn product(call: &ProductCall, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage> {
    let (queue, dtype, Matrix { rows, columns, .. }) =
        (Queue::new(inputs, &call.x)?, call.x.dtype(), call.matrix);
    let Variant { kernel, grid, splits } = variant(call, &queue.gpu)?;
    // Once a kernel has waited for a weight, whatever wrote it has ended.
    let unsettled =
        call.matrices().filter(|matrix| !matrix.used.swap(true, Ordering::Relaxed)).count();

    let mut result = queue.allocate(dtype, call.tokens() * rows)?;
    let mut launcher = queue.launcher(inputs);
    let x = launcher.rows(&call.x)?;
    let params = LinearParams {
        weights: [
            launcher.read(&call.matrix.data)?,
            call.up.map_or(Ok(0), |up| launcher.read(&up.data))?,
        ],
        weight_strides: [stride(call.matrix) as u64, call.up.map_or(0, stride) as u64],
        x: x.data,
        x_stride: x.outer_stride,
        norm: launcher.norm_weight(call.norm)?,
        bias: launcher.optional_rows(call.bias.as_ref())?,
        residual: launcher.optional_rows(call.residual.as_ref())?,
        out: launcher.write(&mut result)?,
        tokens: call.tokens() as i32,
        rows: *rows as i32,
        columns: *columns as i32,
        splits: splits as u32,
        weights_settled: (unsettled == 0).into(),
    };
    launcher.launch(&kernel, grid, &params)?;
    drop(launcher);
    Ok(result)
}

pub fn unpack(call: &UnpackCall, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage> {
    let (matrix, [count, columns]) = (call.matrix, call.shape());
    let queue = Queue::new(inputs, &matrix.data)?;
    let pieces_per_row = if matrix.packed.is_some() { columns / 8 } else { columns };
    let mut result = queue.allocate(call.dtype, count * columns)?;

    let mut launcher = queue.launcher(inputs);
    let weight = launcher.rows(&matrix.data)?;
    let params = UnpackParams {
        weight: weight.data,
        weight_stride: stride(matrix) as u64,
        column_stride: weight.column_stride,
        ids: launcher.indices(call.ids())?,
        out: launcher.write(&mut result)?,
        pieces: (count * pieces_per_row) as u64,
        pieces_per_row: Divisor::new(pieces_per_row),
        first_row: if let Selection::Range(range) = &call.rows { range.start as u32 } else { 0 },
        rows: matrix.rows as u32,
        weight_dtype: dtype_code(matrix.data.dtype()),
    };
    let grid = Grid::new((count * pieces_per_row).div_ceil(MAP_THREADS as usize), MAP_THREADS);
    launcher.run(
        "unpack",
        &format!("unpack_{}_{}", call.dtype.as_str(), format_name(matrix)),
        grid,
        &params,
    )?;
    drop(launcher);
    Ok(result)
}

/// `x` in f32, with each run of 32 rounded to 8 bits.
pub fn round_runs(x: &Tensor, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage> {
    let (queue, count) = (Queue::new(inputs, x)?, x.elem_count());
    let mut result = queue.allocate(DType::F32, count)?;
    let mut launcher = queue.launcher(inputs);
    let params = abi::RoundParams {
        x: launcher.rows(x)?,
        out: launcher.write(&mut result)?,
        count: count as u64,
        width: Divisor::new(x.dim(1)?),
        dtype: dtype_code(x.dtype()),
    };
    let grid = Grid::new(count.div_ceil(MAP_THREADS as usize), MAP_THREADS);
    launcher.run("round", "round_runs", grid, &params)?;
    drop(launcher);
    Ok(result)
}
