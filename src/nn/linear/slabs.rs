//! A product as dense matrix products, with a packed weight unpacked a slab at a time.

use super::epilogue::Epilogue;
use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::linear::{Matrix, Selection};
use crate::ops::activation;
use crate::ops::unpack::unpack;
use candle_core::{DType, Device, Result, Tensor};
use std::ops::Range;

/// The most weights that are unpacked at once. On the CPU they should stay in its cache.
const GPU_SLAB: usize = 128 << 20;
const CPU_SLAB: usize = 1 << 20;

/// A slab is unpacked just before its product. On an H200, unpacking the next one on another stream gains nothing.
pub fn multiply_in_slabs(matrix: &Matrix, x: &Tensor, epilogue: &Epilogue) -> Result<Tensor> {
    // candle's CPU product has no bf16, and accumulates f16 in f16 on some processors.
    let (dtype, slab) = match (x.device(), x.dtype()) {
        (Device::Cpu, DType::F64) => (DType::F64, CPU_SLAB),
        (Device::Cpu, _) => (DType::F32, CPU_SLAB),
        (_, dtype) => (dtype, GPU_SLAB),
    };
    let whole = matrix.packed.is_none() && matrix.data.dtype() == dtype;
    let step = if whole {
        matrix.rows
    } else {
        (slab / matrix.columns).next_multiple_of(TILE_ROWS).max(TILE_ROWS)
    };
    // cuBLAS is many times slower for a result whose rows aren't 16-byte aligned.
    let aligned =
        if x.device().is_cuda() && matrix.rows > 1024 { matrix.rows / 8 * 8 } else { matrix.rows };
    let slabs = (0..aligned).step_by(step).map(|first| first..aligned.min(first + step));
    let slabs: Vec<_> =
        slabs.chain((aligned < matrix.rows).then_some(aligned..matrix.rows)).collect();
    let wide = contiguous(x.to_dtype(dtype)?)?;
    let part = |rows: &Range<usize>| {
        let own = if x.device().is_cuda() { &epilogue.of_rows(rows)? } else { Epilogue::NONE };
        dense_product(&wide, &slab_of(matrix, rows, dtype)?, own)
    };
    let parts = slabs.iter().map(part).collect::<Result<Vec<_>>>()?;
    if x.device().is_cuda() { Tensor::cat(&parts, 1) } else { epilogue.apply_to_slabs(&parts, x) }
}

/// A transposed weight is converted in its order in memory, and stays transposed.
fn slab_of(matrix: &Matrix, rows: &Range<usize>, dtype: DType) -> Result<Tensor> {
    if !matrix.is_transposed() || matrix.data.dtype() == dtype {
        return unpack(matrix, Selection::Range(rows.clone()), dtype);
    }
    let columns = matrix.data.narrow(0, rows.start, rows.len())?.t()?;
    let columns = Matrix::new(columns, None, [matrix.columns, rows.len()]);
    unpack(&columns, Selection::Range(0..matrix.columns), dtype)?.t()
}

fn contiguous(x: Tensor) -> Result<Tensor> {
    if x.is_contiguous() { Ok(x) } else { activation::copy(&x)?.contiguous() }
}

/// `x rowsᵀ` and the epilogue, for a contiguous `x`.
fn dense_product(x: &Tensor, rows: &Tensor, epilogue: &Epilogue) -> Result<Tensor> {
    let transposed = rows.t()?;
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() && !crate::kernel::dispatch::needs_reference(&[x, rows]) {
        use crate::kernel::cuda::linear::dense::{is_readable, multiply};
        let in_place = is_readable(rows) || is_readable(&transposed);
        let rows = if in_place { rows.clone() } else { contiguous(rows.clone())? };
        return epilogue.through_cublas(true, |ending| multiply(x, &rows, ending));
    }
    let transposed =
        if transposed.is_contiguous() { transposed } else { contiguous(rows.clone())?.t()? };
    epilogue.apply(x.matmul(&transposed)?)
}
