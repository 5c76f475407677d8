//! cuBLASLt's product of two E4M3 matrices with scales. candle has no way to it.

use crate::abi::Ptr;
use candle_core::{DType, Error, Result};
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulMatrixScale_t::*, cudaDataType::*,
};
use cudarc::driver::CudaStream;
use std::ptr::{from_ref, null};
use std::sync::OnceLock;

/// What cuBLAS asks for on Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

/// Made at its first use. Each call brings its own stream and workspace, so threads may share it.
#[derive(Default)]
pub struct Handle(OnceLock<std::result::Result<usize, CublasError>>);

/// `rows` rows of codes, one after the other, and their scales as `fp8_operands.cu` leaves them.
pub struct Operand {
    pub codes: Ptr,
    pub scales: Ptr,
    pub rows: usize,
}

/// `out = x weightᵀ`.
pub struct Product {
    pub weight: Operand,
    pub x: Operand,
    pub columns: usize,
    pub in_blocks: bool,
    pub out: Ptr,
    /// f16 or bf16.
    pub dtype: DType,
    pub workspace: Ptr,
}

struct Owned<T>(*mut T, unsafe fn(*mut T) -> std::result::Result<(), CublasError>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the function is the one that frees this, and nothing else holds it.
        unsafe { self.1(self.0) }.ok();
    }
}

impl Handle {
    /// # Safety
    /// The stream's context is current, and the addresses come from a launcher on it that still lives.
    pub unsafe fn multiply(&self, stream: &CudaStream, product: &Product) -> Result<()> {
        let Product { weight, x, columns, .. } = product;
        let run = || {
            let handle = (*self.0.get_or_init(|| lt::create_handle().map(|at| at as usize)))?;
            let layout = |dtype, inner: usize, outer: usize| {
                lt::create_matrix_layout(dtype, inner as u64, outer as u64, inner as i64)
                    .map(|layout| Owned(layout, lt::destroy_matrix_layout))
            };
            let half = if product.dtype == DType::F16 { CUDA_R_16F } else { CUDA_R_16BF };
            let a = layout(CUDA_R_8F_E4M3, *columns, weight.rows)?;
            let b = layout(CUDA_R_8F_E4M3, *columns, x.rows)?;
            let out = layout(half, weight.rows, x.rows)?;
            let how =
                lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F)?;
            let how = Owned(how, lt::destroy_matmul_desc);
            // SAFETY: each value has its attribute's size.
            let set = |name, value: &[u8]| unsafe {
                lt::set_matmul_desc_attribute(how.0, name, value.as_ptr().cast(), value.len())
            };
            let modes = match product.in_blocks {
                true => [
                    CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F,
                    CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
                ],
                false => [CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; 2],
            };
            let transposed = cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_T as i32;
            set(CUBLASLT_MATMUL_DESC_TRANSA, &transposed.to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &(modes[0] as i32).to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &(modes[1] as i32).to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &weight.scales.to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &x.scales.to_ne_bytes())?;
            let (alpha, beta) = (1f32, 0f32);
            // SAFETY: the caller's. Without an algorithm, cuBLAS chooses one.
            unsafe {
                lt::matmul(
                    handle as _,
                    how.0,
                    from_ref(&alpha).cast(),
                    from_ref(&beta).cast(),
                    weight.codes as _,
                    a.0,
                    x.codes as _,
                    b.0,
                    product.out as _,
                    out.0,
                    product.out as _,
                    out.0,
                    null(),
                    product.workspace as _,
                    WORKSPACE_BYTES,
                    stream.cu_stream().cast(),
                )
            }
        };
        run().map_err(|CublasError(status)| {
            Error::Msg(format!(
                "cuBLAS failed at an FP8 product, which needs CUDA 12.9: {status:?}"
            ))
        })
    }
}
