//! A weight's rows as a dense tensor, and a tensor's columns in another order.

use super::{a_thread_each, codes_name, stride};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, TILE_ROWS};
use crate::kernel::abi::linear::{GatherParams, UnpackParams};
use crate::kernel::abi::{Divisor, kernels};
use crate::kernel::call::linear::{Selection, UnpackCall};
use crate::kernel::cuda::launch::{Output, Queue};
use crate::kernel::cuda::views::dtype_code;
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, Result, Tensor};

pub fn unpack(call: &UnpackCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (matrix, [count, columns]) = (call.matrix, call.shape());
    let queue = Queue::new(inputs, &matrix.data)?;
    let (runs, pieces_per_row, threads_per_piece) = match (matrix.packed, call.ids()) {
        (None, _) => (count, columns, 1),
        (_, Some(_)) => (count, columns.div_ceil(BLOCK_COLUMNS), 32),
        (_, None) => (count.div_ceil(TILE_ROWS), columns.div_ceil(BLOCK_COLUMNS), 32),
    };
    let mut result = queue.allocate(call.dtype, count * columns)?;

    let mut launcher = queue.launcher(inputs);
    let weight = launcher.rows(&matrix.data)?;
    let params = UnpackParams {
        weight: weight.data,
        weight_stride: stride(matrix),
        column_stride: weight.column_stride,
        ids: launcher.indices(call.ids())?,
        padding_id: call.padding_id() as u64,
        out: launcher.output(&mut result)?,
        pieces: (runs * pieces_per_row) as u64,
        pieces_per_row: Divisor::new(pieces_per_row),
        first_row: if let Selection::Range(range) = &call.rows { range.start as u32 } else { 0 },
        out_rows: count as u32,
        rows: matrix.rows as u32,
        columns: columns as u32,
        weight_dtype: dtype_code(matrix.data.dtype()),
        dtype: dtype_code(call.dtype),
        layout: matrix.packed.map(Encoding::layout).unwrap_or_default(),
    };
    let grid = a_thread_each(runs * pieces_per_row * threads_per_piece);
    launcher.run(kernels::UNPACK, &codes_name(matrix), grid, &params)?;
    drop(launcher);
    Ok(result)
}

pub fn gather_columns(x: &Tensor, order: &Tensor, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, count) = (Queue::new(inputs, x)?, x.elem_count());
    let mut result = queue.allocate(x.dtype(), count)?;
    let mut launcher = queue.launcher(inputs);
    let params = GatherParams {
        x: launcher.rows(x)?,
        order: launcher.read(order)?,
        out: launcher.output(&mut result)?,
        count: count as u64,
        width: Divisor::new(order.elem_count()),
        dtype: dtype_code(x.dtype()),
    };
    launcher.run(kernels::GATHER_COLUMNS, "", a_thread_each(count), &params)?;
    drop(launcher);
    Ok(result)
}
