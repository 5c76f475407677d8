//! Rows of a matrix, dense.

use crate::kernel::call::Check;
use crate::kernel::call::linear::{Matrix, Selection, UnpackCall};
use crate::kernel::dispatch;
use crate::ops::kernel;
use candle_core::{DType, Device, Result, Tensor};

kernel!(UnpackCall<'_>, linear::unpack, |call| [&call.matrix.data].into_iter().chain(call.ids()));

/// With their columns in the weight's own order.
pub fn rows(matrix: &Matrix, rows: Selection, dtype: DType) -> Result<Tensor> {
    let sorted = unpack(matrix, rows, dtype)?;
    matrix.order.as_ref().map_or(Ok(sorted.clone()), |order| gather_columns(&sorted, &order.unsort))
}

/// The rows of a dense matrix at `ids`.
pub fn select_rows(x: &Tensor, ids: &Tensor, dtype: DType) -> Result<Tensor> {
    unpack(&Matrix::new(x.clone(), None, x.dims2()?.into()), Selection::Ids(ids.clone()), dtype)
}

/// A dense matrix in another dtype. candle's cast would have the driver compile its PTX, which takes seconds.
pub fn converted(x: Tensor, dtype: DType) -> Result<Tensor> {
    let shape @ [rows, _] = x.dims2()?.into();
    unpack(&Matrix::new(x, None, shape), Selection::Range(0..rows), dtype)
}

/// `order` is a permutation.
pub fn gather_columns(x: &Tensor, order: &Tensor) -> Result<Tensor> {
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() && !dispatch::needs_reference(&[x]) {
        return dispatch::run_on_cuda(&[x, order], x.shape(), |inputs| {
            crate::kernel::cuda::linear::gather_columns(x, order, inputs)
        });
    }
    x.contiguous()?.index_select(order, 1)
}

/// With their columns in the matrix's order.
pub fn unpack(matrix: &Matrix, rows: Selection, dtype: DType) -> Result<Tensor> {
    let (check, data) = (Check("embed"), &matrix.data);
    check.that(dtype.is_float(), "the dtype", dtype, "a floating-point one")?;
    // candle copies whole rows on the CPU, which ours would widen and round again. Ours names a bad id.
    if let Selection::Ids(ids) = &rows
        && (data.device().is_cpu() && data.dtype() == dtype && data.is_contiguous())
        && let Ok(rows) = data.index_select(ids, 0)
    {
        return Ok(rows);
    }
    let has_kernel = matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
        && !dispatch::needs_reference(&[data]);
    match (rows, matrix.packed) {
        (Selection::Range(range), None) if dtype == data.dtype() || !has_kernel => {
            data.narrow(0, range.start, range.len())?.to_dtype(dtype)
        }
        (Selection::Ids(ids), _) if ids.elem_count() == 0 => {
            Tensor::zeros((0, matrix.columns), dtype, data.device())
        }
        (rows, _) if has_kernel => {
            let call = UnpackCall { check, matrix, rows, dtype };
            dispatch::run_kernel(&call, data, &call.shape())
        }
        // Checking the ids would wait for the device, which candle-nn's lookup doesn't.
        (Selection::Ids(ids), None) if data.device().is_metal() => {
            data.contiguous()?.index_select(&ids.contiguous()?, 0)?.to_dtype(dtype)
        }
        (rows, None) => {
            let rows = UnpackCall { check, matrix, rows, dtype }
                .checked_rows(crate::kernel::reference::read_indices)?;
            let ids = Tensor::from_iter(rows.into_iter().map(|row| row as u32), data.device())?;
            data.contiguous()?.index_select(&ids, 0)?.to_dtype(dtype)
        }
        (rows, Some(_)) if !data.device().is_metal() => {
            unpack(matrix, rows, DType::F32)?.to_dtype(dtype)
        }
        (Selection::Ids(ids), _) => {
            unpack_on_host(matrix, Selection::Ids(ids.to_device(&Device::Cpu)?), dtype)
        }
        (range, _) => unpack_on_host(matrix, range, dtype),
    }
}

/// Tensor math has no bit operations, so Metal borrows the CPU's kernel.
fn unpack_on_host(matrix: &Matrix, rows: Selection, dtype: DType) -> Result<Tensor> {
    let on_host = Matrix { data: matrix.data.to_device(&Device::Cpu)?, ..matrix.clone() };
    unpack(&on_host, rows, dtype)?.to_device(matrix.data.device())
}
