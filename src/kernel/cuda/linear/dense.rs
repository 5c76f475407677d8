//! Many tokens times a dense matrix, on cuBLAS.

use crate::kernel::cuda::cublas_lt::{self, Operand, Product};
use crate::kernel::cuda::launch::{Launcher, Queue};
use crate::kernel::dispatch;
use candle_core::{Result, Tensor};

/// Whether cuBLAS can read a matrix as it lies.
pub fn is_readable(matrix: &Tensor) -> bool {
    let &[rows, columns] = matrix.dims() else { return false };
    let stride = matrix.stride();
    (columns == 1 || stride[1] == 1) && (rows == 1 || stride[0] >= columns)
}

fn operand(launcher: &mut Launcher, matrix: &Tensor) -> Result<Operand> {
    let (rows, columns) = matrix.dims2()?;
    let stride = if rows == 1 { columns } else { matrix.stride()[0] };
    Ok(Operand { data: launcher.read(matrix)?, rows, stride })
}

/// What cuBLAS does after a product: `relu(product + addend + bias)`. All are in the result's dtype.
#[derive(Clone, Copy)]
pub struct Ending<'a> {
    /// Contiguous and aligned.
    pub bias: Option<&'a Tensor>,
    pub has_relu: bool,
    /// [Readable](is_readable).
    pub addend: Option<&'a Tensor>,
}

/// `x` is [readable](is_readable), and so is the weight or its transpose. None is empty, and all have one dtype.
pub fn multiply(x: &Tensor, weight: &Tensor, ending: Ending) -> Result<Tensor> {
    let ((tokens, columns), rows) = (x.dims2()?, weight.dim(0)?);
    let (Ending { bias, has_relu, addend }, is_transposed) = (ending, !is_readable(weight));
    let weight = &if is_transposed { weight.t()? } else { weight.clone() };
    let tensors: Vec<_> = [x, weight].into_iter().chain(addend).chain(bias).collect();
    dispatch::run_on_cuda(&tensors, (tokens, rows), |inputs| {
        let queue = Queue::new(inputs, x)?;
        let mut result = queue.allocate(x.dtype(), tokens * rows)?;
        let mut launcher = queue.launcher(inputs);
        let product = Product {
            weight: operand(&mut launcher, weight)?,
            x: operand(&mut launcher, x)?,
            addend: addend.map(|addend| operand(&mut launcher, addend)).transpose()?,
            out: Operand { data: launcher.output(&mut result)?, rows: tokens, stride: rows },
            bias: bias.map(|bias| launcher.read(bias)).transpose()?,
            has_relu,
            shape: [rows, columns],
            is_transposed,
            dtype: x.dtype(),
            #[cfg(fp8_products)]
            scales: None,
        };
        // SAFETY: the sizes are those of the tensors, which the layer has checked against each other.
        unsafe { cublas_lt::multiply(&queue, &product) }?;
        drop(launcher);
        Ok(result)
    })
}
