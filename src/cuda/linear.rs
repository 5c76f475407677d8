use super::launch::{Grid, Queue};
use super::views::{Packing, dtype_code};
use crate::abi::{
    self, Divisor, LINEAR_THREADS, LinearParams, MAP_THREADS, ProductTiling, UnpackParams,
};
use crate::inputs::Inputs;
use crate::spec::linear::{Matrix, ProductCall, Selection, UnpackCall};
use crate::spec::tiles::{Packed, TILE_ROWS};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor, bail};
use std::sync::atomic::Ordering;

/// Past these, cuBLAS is faster, even with a packed weight to unpack first.
const MAX_DENSE_TOKENS: usize = 8;
const MAX_PACKED_TOKENS: usize = 96;
const RINGS_BYTES: usize = (LINEAR_THREADS / 32 * abi::VECTOR_RING_BYTES) as usize;
/// The shared memory in which one token, and its norm's weight, may be staged.
const MAX_STAGED_BYTES: usize = 56 << 10;
/// Half of what fits, which leaves room for the next layer's blocks to start filling their rings.
const VECTOR_BLOCKS_PER_MULTIPROCESSOR: usize = 2;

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

fn staged_bytes(call: &ProductCall) -> Option<usize> {
    let bytes = 2
        * call.matrix.columns.next_multiple_of(abi::VECTOR_STEP as usize)
        * (1 + usize::from(call.norm.is_some()));
    (call.tokens() == 1 && bytes <= MAX_STAGED_BYTES).then_some(bytes)
}

/// Whether every row of these allows 16-byte accesses.
pub fn aligned<'a>(dtype: DType, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let mut packing = Packing::new(dtype);
    packing.tensors(tensors);
    packing.wide
}

/// Whether the kernel takes this product, once `x` is [`aligned`] and the norm is out of the way.
pub fn takes_product(call: &ProductCall, device: &CudaDevice) -> Result<bool> {
    let fits = match call.matrix.packed {
        Some(_) => call.tokens() <= MAX_PACKED_TOKENS,
        None => {
            call.tokens() <= MAX_DENSE_TOKENS
                && aligned(call.x.dtype(), call.matrices().map(|m| &m.data))
        }
    };
    Ok(fits && call.x.dtype() != DType::F32 && Queue::on(device)?.gpu.has_mma())
}

/// Whether it takes the norm too.
pub fn takes_norm(call: &ProductCall) -> bool {
    staged_bytes(call).is_some() && aligned(call.x.dtype(), call.norm.map(|norm| norm.weight()))
}

/// The narrowest tiling for the tokens, and of those the tallest that still fills the GPU.
fn choose_tiling(call: &ProductCall, multiprocessors: usize) -> Result<ProductTiling> {
    let of_format =
        || abi::PRODUCT.iter().filter(|tiling| tiling.format == format_name(call.matrix));
    let wanted = call.tokens();
    let widths = || of_format().map(|tiling| tiling.tokens);
    let tokens = widths().find(|&tokens| tokens >= wanted).or(widths().max());
    let tiles = call.matrices().count() * call.matrix.rows.div_ceil(TILE_ROWS);
    let mut candidates = of_format().filter(|tiling| Some(tiling.tokens) == tokens);
    let shortest = candidates.next();
    let fills = |tiling: &&ProductTiling| {
        3 * (tiles / tiling.tiles) * wanted.div_ceil(tiling.tokens)
            >= std::env::var("TUNE_FILL").map_or(2, |v| v.parse().unwrap()) * multiprocessors
    };
    match candidates.rfind(fills).or(shortest) {
        Some(tiling) => Ok(*tiling),
        None => bail!("internal error: no linear kernel was built for this format"),
    }
}

pub fn product(call: &ProductCall, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage> {
    let (queue, dtype, Matrix { rows, columns, .. }) =
        (Queue::new(inputs, &call.x)?, call.x.dtype(), call.matrix);
    let (stem, matrices) =
        (format!("{}_{}", dtype.as_str(), format_name(call.matrix)), call.matrices().count());
    let (kernel, block_outputs, token_blocks, shared_bytes);
    if let Some(staged) = staged_bytes(call) {
        let most = (RINGS_BYTES + MAX_STAGED_BYTES) as u32;
        kernel = queue.gpu.kernel("vector", &format!("vector_{stem}"), LINEAR_THREADS, most)?;
        let unit = if call.matrix.packed.is_some() { TILE_ROWS } else { 2 / matrices };
        let even_share = rows.div_ceil(
            std::env::var("TUNE_BLOCKS")
                .map_or(VECTOR_BLOCKS_PER_MULTIPROCESSOR, |v| v.parse().unwrap())
                * queue.gpu.multiprocessors,
        );
        block_outputs = even_share.next_multiple_of(unit).min(abi::VECTOR_ROWS as usize / matrices);
        (token_blocks, shared_bytes) = (1, (RINGS_BYTES + staged) as u32);
    } else {
        let ProductTiling { tiles, tokens, .. } = choose_tiling(call, queue.gpu.multiprocessors)?;
        kernel = queue.gpu.kernel(
            "product",
            &format!("product_{stem}_{tiles}_{tokens}"),
            LINEAR_THREADS,
            0,
        )?;
        (block_outputs, token_blocks, shared_bytes) =
            (tiles * TILE_ROWS / matrices, call.tokens().div_ceil(tokens), 0);
    }
    let grid = Grid {
        shared_bytes,
        ..Grid::new(rows.div_ceil(block_outputs) * token_blocks, LINEAR_THREADS)
    };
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
        token_blocks: token_blocks as u32,
        block_outputs: block_outputs as i32,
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
