//! Rounding tokens for an FP8 weight whose checkpoint asks for FP8 activations, and the product of many on cuBLAS.

use super::dense::Ending;
use super::{a_thread_each, aligned, stride};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, TILE_ROWS};
use crate::kernel::abi::kernels;
use crate::kernel::abi::linear::{FP8_BLOCK, FP8_PACKS, FP8_THREADS, Fp8Params};
use crate::kernel::call::activation::Activation;
use crate::kernel::call::linear::{Matrix, Rounding};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::cuda::cublas_lt::{self, Fp8Scales, Operand, Product};
use crate::kernel::cuda::launch::{Grid, Launcher, Output, Queue};
use crate::kernel::cuda::views::activation_code;
use crate::kernel::dispatch;
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, DType, Result, Tensor};

/// cuBLAS reads scales this many at a time, so the tokens are padded.
const SCALE_RUN: usize = 4;

/// Behind a token's codes for `hopper_fp8.cu` is its scale, and the next token's begin with a line of the cache.
const SCALE_BYTES: usize = 128;

/// What is rounded. All are aligned.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    pub x: &'a Tensor,
    pub norm: Option<&'a RmsNorm>,
    /// Or else `x` is a gate, and this has its activation, and an `up` with its strides.
    pub gating: Option<(Activation, &'a Tensor)>,
}

impl<'a> Tokens<'a> {
    fn tensors(self) -> impl Iterator<Item = &'a Tensor> {
        [Some(self.x), self.norm.map(RmsNorm::weight), self.gating.map(|(_, up)| up)]
            .into_iter()
            .flatten()
    }

    /// `to` says where `count` tokens go, and how.
    fn round(self, launcher: &mut Launcher, count: usize, to: Fp8Params) -> Result<()> {
        let (rows, (tokens, columns)) = (launcher.rows(self.x)?, self.x.dims2()?);
        let params = Fp8Params {
            from: rows.data,
            from_stride: rows.outer_stride,
            up: self.gating.map_or(Ok(0), |(_, up)| launcher.read(up))?,
            activation: self.gating.map_or(0, |(activation, _)| activation_code(activation)),
            rows: tokens as i32,
            columns: columns as i32,
            norm: launcher.norm_weight(self.norm)?,
            ..to
        };
        let gated = if self.gating.is_some() { "_gated" } else { "" };
        let threads = columns.div_ceil(8 * FP8_PACKS as usize).next_multiple_of(32);
        launcher.run(
            kernels::FP8_TOKENS,
            &format!("{}{gated}", self.x.dtype().as_str()),
            Grid::new(count, threads.min(FP8_THREADS as usize) as u32),
            &params,
        )
    }

    /// For `hopper_fp8.cu`, with one scale for each token.
    pub fn rounded(self) -> Result<Tensor> {
        let (tokens, columns) = self.x.dims2()?;
        let words = (columns + SCALE_BYTES) / 4;
        dispatch::run_on_cuda(&Vec::from_iter(self.tensors()), (tokens, words), |inputs| {
            let queue = Queue::new(inputs, self.x)?;
            let mut result = queue.allocate(DType::U32, tokens * words)?;
            let mut launcher = queue.launcher(inputs);
            let codes = launcher.output(&mut result)?;
            let to = Fp8Params {
                codes,
                codes_stride: 4 * words as u64,
                scales: codes + columns as u64,
                scale_stride: words as u64,
                in_weights_order: 1,
                ..Fp8Params::default()
            };
            self.round(&mut launcher, tokens, to)?;
            drop(launcher);
            Ok(result)
        })
    }
}

/// Whether cuBLAS can add this to the product.
pub fn takes_addend(addend: &Tensor) -> bool {
    addend.dims()[0].is_multiple_of(SCALE_RUN)
        && addend.is_contiguous()
        && aligned(addend.dtype(), [addend])
}

/// The `matrices` are alike, have one shape, and count as one below the other.
pub fn multiply(matrices: &[&Matrix], input: Tokens, ending: Ending) -> Result<Tensor> {
    let tokens = input.x.dims()[0];
    let shape = (tokens.next_multiple_of(SCALE_RUN), matrices.len() * matrices[0].rows);
    let product = |inputs: &Inputs<_>| launch(matrices, input, shape, ending, inputs);
    let others = input.tensors().chain(ending.bias).chain(ending.addend);
    let tensors = matrices.iter().map(|matrix| &matrix.data).chain(others);
    dispatch::run_on_cuda(&Vec::from_iter(tensors), shape, product)?.narrow(0, 0, tokens)
}

fn launch(
    matrices: &[&Matrix],
    input @ Tokens { x, .. }: Tokens,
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
    let of_x = Fp8Params {
        codes: part(2),
        codes_stride: columns as u64,
        scales: part(3),
        scale_stride: if in_blocks { tokens as u64 } else { 1 },
        columns: columns as i32,
        in_blocks: in_blocks.into(),
        layout: matrix.packed.map(Encoding::layout).unwrap_or_default(),
        ..Fp8Params::default()
    };
    input.round(&mut launcher, tokens, of_x)?;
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
