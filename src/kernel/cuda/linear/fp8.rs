//! Many tokens times an FP8 weight whose checkpoint asks for FP8 activations, on cuBLAS.

use super::dense::Ending;
use super::{a_thread_each, stride};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, TILE_ROWS};
use crate::kernel::abi::linear::{FP8_BLOCK, Fp8Params};
use crate::kernel::abi::{MAP_THREADS, kernels};
use crate::kernel::call::linear::{Matrix, Rounding};
use crate::kernel::cuda::cublas_lt::{self, Fp8Scales, Operand, Product};
use crate::kernel::cuda::launch::{Grid, Output, Queue};
use crate::kernel::cuda::views::dtype_code;
use crate::kernel::dispatch;
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, Result, Tensor};

/// `x` has aligned rows, and the ending has no addend.
pub fn multiply(matrix: &Matrix, x: &Tensor, ending: Ending) -> Result<Tensor> {
    let tokens = x.dims()[0];
    // cuBLAS reads scales four at a time.
    let padded = tokens.next_multiple_of(4);
    let product = |inputs: &Inputs<_>| launch(matrix, x, padded, ending, inputs);
    let tensors = Vec::from_iter([x, &matrix.data].into_iter().chain(ending.bias));
    dispatch::run_on_cuda(&tensors, (padded, matrix.rows), product)?.narrow(0, 0, tokens)
}

fn launch(
    matrix: &Matrix,
    x: &Tensor,
    tokens: usize,
    ending: Ending,
    inputs: &Inputs<CudaStorage>,
) -> Result<Output> {
    let (queue, &Matrix { rows, columns, .. }) = (Queue::new(inputs, x)?, matrix);
    let in_blocks = matrix.rounding == Rounding::Fp8 { in_blocks: true };
    let groups = if in_blocks { columns / FP8_BLOCK as usize } else { 1 };
    let weight_scales =
        if in_blocks { rows / FP8_BLOCK as usize * groups.next_multiple_of(4) } else { rows };
    let parts = [rows * columns, 4 * weight_scales, tokens * columns, 4 * groups * tokens]
        .map(|bytes| bytes.next_multiple_of(256));
    let mut scratch = queue.scratch(parts.iter().sum::<usize>() / 4)?;
    let mut result = queue.allocate(x.dtype(), tokens * rows)?;

    let mut launcher = queue.launcher(inputs);
    let start = launcher.write(&mut scratch)?;
    let part = |n: usize| start + parts[..n].iter().sum::<usize>() as u64;
    let product = Product {
        weight: Operand { data: part(0), rows, stride: columns },
        x: Operand { data: part(2), rows: tokens, stride: columns },
        out: Operand { data: launcher.output(&mut result)?, rows: tokens, stride: rows },
        addend: None,
        bias: ending.bias.map(|bias| launcher.read(bias)).transpose()?,
        has_relu: ending.has_relu,
        shape: [rows, columns],
        is_transposed: false,
        scales: Some(Fp8Scales { addresses: [part(1), part(3)], in_blocks }),
        dtype: x.dtype(),
    };
    let of_weight = Fp8Params {
        from: launcher.read(&matrix.data)?,
        from_stride: stride(matrix),
        codes: part(0),
        scales: part(1),
        scale_stride: groups.next_multiple_of(4) as u64,
        rows: rows as i32,
        columns: columns as i32,
        in_blocks: in_blocks.into(),
        dtype: dtype_code(x.dtype()),
        layout: matrix.packed.map(Encoding::layout).unwrap_or_default(),
    };
    let x_rows = launcher.rows(x)?;
    let of_x = Fp8Params {
        from: x_rows.data,
        from_stride: x_rows.outer_stride,
        codes: part(2),
        scales: part(3),
        scale_stride: tokens as u64,
        rows: x.dims()[0] as i32,
        ..of_weight
    };
    let warps = rows / TILE_ROWS * columns.div_ceil(BLOCK_COLUMNS);
    launcher.run(kernels::FP8_TOKENS, "", Grid::new(tokens, MAP_THREADS), &of_x)?;
    launcher.run(kernels::FP8_WEIGHT, "", a_thread_each(32 * warps), &of_weight)?;
    // SAFETY: the parts above are as large as cuBLAS reads.
    unsafe { cublas_lt::multiply(&queue, &product) }?;
    drop(launcher);
    Ok(result)
}
