//! Many tokens times an FP8 weight whose checkpoint asks for FP8 activations, on cuBLAS.

use super::dense::Ending;
use super::{a_thread_each, aligned, stride};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, TILE_ROWS};
use crate::kernel::abi::linear::{FP8_BLOCK, Fp8Params};
use crate::kernel::abi::{MAP_THREADS, kernels};
use crate::kernel::call::linear::{Matrix, Rounding};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::cuda::cublas_lt::{self, Fp8Scales, Operand, Product};
use crate::kernel::cuda::launch::{Grid, Output, Queue};
use crate::kernel::cuda::views::dtype_code;
use crate::kernel::dispatch;
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, Result, Tensor};

/// cuBLAS reads scales this many at a time, so the tokens are padded.
const SCALE_RUN: usize = 4;

/// Whether cuBLAS can add this to the product.
pub fn takes_addend(addend: &Tensor) -> bool {
    addend.dims()[0].is_multiple_of(SCALE_RUN)
        && addend.is_contiguous()
        && aligned(addend.dtype(), [addend])
}

/// The `matrices` are alike, have one shape, and count as one below the other. `x` and the norm's weight are
/// aligned.
pub fn multiply(
    matrices: &[&Matrix],
    (x, norm): (&Tensor, Option<&RmsNorm>),
    ending: Ending,
) -> Result<Tensor> {
    let tokens = x.dims()[0];
    let shape = (tokens.next_multiple_of(SCALE_RUN), matrices.len() * matrices[0].rows);
    let product = |inputs: &Inputs<_>| launch(matrices, (x, norm), shape, ending, inputs);
    let others = [Some(x), norm.map(RmsNorm::weight), ending.bias, ending.addend];
    let tensors = matrices.iter().map(|matrix| &matrix.data).chain(others.into_iter().flatten());
    dispatch::run_on_cuda(&Vec::from_iter(tensors), shape, product)?.narrow(0, 0, tokens)
}

fn launch(
    matrices: &[&Matrix],
    (x, norm): (&Tensor, Option<&RmsNorm>),
    (tokens, rows): (usize, usize),
    ending: Ending,
    inputs: &Inputs<CudaStorage>,
) -> Result<Output> {
    let (queue, matrix @ &Matrix { columns, .. }) = (Queue::new(inputs, x)?, matrices[0]);
    let in_blocks = matrix.rounding == Rounding::Fp8 { in_blocks: true };
    let groups = if in_blocks { columns / FP8_BLOCK as usize } else { 1 };
    let weight_scales = if in_blocks {
        rows / FP8_BLOCK as usize * groups.next_multiple_of(SCALE_RUN)
    } else {
        rows
    };
    let parts = [rows * columns, 4 * weight_scales, tokens * columns, 4 * groups * tokens]
        .map(|bytes| bytes.next_multiple_of(256));
    let mut scratch = queue.scratch(parts.iter().sum::<usize>() / 4)?;
    let mut result = queue.allocate(x.dtype(), tokens * rows)?;

    let mut launcher = queue.launcher(inputs);
    let start = launcher.write(&mut scratch)?;
    let part = |n: usize| start + parts[..n].iter().sum::<usize>() as u64;
    let addend = ending.addend.map(|addend| launcher.read(addend)).transpose()?;
    let product = Product {
        weight: Operand { data: part(0), rows, stride: columns },
        x: Operand { data: part(2), rows: tokens, stride: columns },
        out: Operand { data: launcher.output(&mut result)?, rows: tokens, stride: rows },
        addend: addend.map(|data| Operand { data, rows: tokens, stride: rows }),
        bias: ending.bias.map(|bias| launcher.read(bias)).transpose()?,
        has_relu: ending.has_relu,
        shape: [rows, columns],
        is_transposed: false,
        scales: Some(Fp8Scales { addresses: [part(1), part(3)], in_blocks }),
        dtype: x.dtype(),
    };
    let x_rows = launcher.rows(x)?;
    let of_x = Fp8Params {
        from: x_rows.data,
        from_stride: x_rows.outer_stride,
        codes: part(2),
        scales: part(3),
        scale_stride: tokens as u64,
        rows: x.dims()[0] as i32,
        columns: columns as i32,
        in_blocks: in_blocks.into(),
        dtype: dtype_code(x.dtype()),
        norm: launcher.norm_weight(norm)?,
        layout: matrix.packed.map(Encoding::layout).unwrap_or_default(),
    };
    launcher.run(kernels::FP8_TOKENS, "", Grid::new(tokens, MAP_THREADS), &of_x)?;
    for (i, matrix) in matrices.iter().enumerate() {
        let of_weight = Fp8Params {
            from: launcher.read(&matrix.data)?,
            from_stride: stride(matrix),
            codes: part(0) + (i * matrix.rows * columns) as u64,
            scales: part(1) + (4 * i * weight_scales / matrices.len()) as u64,
            scale_stride: groups.next_multiple_of(SCALE_RUN) as u64,
            rows: matrix.rows as i32,
            ..of_x
        };
        let warps = matrix.rows / TILE_ROWS * columns.div_ceil(BLOCK_COLUMNS);
        launcher.run(kernels::FP8_WEIGHT, "", a_thread_each(32 * warps), &of_weight)?;
    }
    // SAFETY: the parts above are as large as cuBLAS reads.
    unsafe { cublas_lt::multiply(&queue, &product) }?;
    drop(launcher);
    Ok(result)
}
