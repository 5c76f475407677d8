//! Products on cuBLASLt, each call with its own stream and workspace.
//!
//! candle's threads share one cuBLAS handle and its workspace, so their results can change each
//! other's. It also has no way to FP8 products with scales.

use super::launch::Queue;
use crate::kernel::abi::Ptr;
use crate::kernel::inputs::Inputs;
use candle_core::{DType, Error, Result, cuda::gemm_reduced_precision_f32};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtEpilogue_t::*, cublasLtMatmulDescAttributes_t::*,
    cublasLtMatmulPreferenceAttributes_t::*, cudaDataType, cudaDataType::*,
};
use cudarc::driver::CudaStream;
use std::collections::HashMap;
use std::ptr::from_ref;
use std::sync::{Mutex, OnceLock, PoisonError};

/// What cuBLAS asks for on Hopper.
const MAX_WORKSPACE_BYTES: u64 = 32 << 20;

type LtResult<T> = std::result::Result<T, CublasError>;

/// Every number of tokens has its own choice, so they are forgotten when there are this many.
const MAX_CHOICES: usize = 8192;

#[derive(Default)]
pub struct Handle {
    /// Made at its first use.
    address: OnceLock<LtResult<usize>>,
    /// Choosing an algorithm takes the host longer than a small product takes the GPU.
    choices: Mutex<HashMap<Problem, sys::cublasLtMatmulHeuristicResult_t>>,
}

/// All that the choice of an algorithm depends on.
#[derive(PartialEq, Eq, Hash)]
struct Problem {
    /// The rows, stride and alignment of each operand.
    operands: [(usize, usize, u32); 4],
    bias_alignment: Option<u32>,
    shape: [usize; 2],
    dtype: DType,
    options: [bool; 4],
    #[cfg(fp8_products)]
    has_block_scales: Option<bool>,
}

/// In bytes, up to the most that cuBLAS cares about.
fn alignment(data: Ptr) -> u32 {
    1 << data.trailing_zeros().min(8)
}

/// A matrix whose rows are contiguous.
#[derive(Clone, Copy)]
pub struct Operand {
    pub data: Ptr,
    pub rows: usize,
    /// In elements.
    pub stride: usize,
}

/// The weight's scales and x's, as `fp8_operands.cu` leaves them.
#[cfg(fp8_products)]
pub struct Fp8Scales {
    pub addresses: [Ptr; 2],
    pub in_blocks: bool,
}

/// `out = x weightᵀ + addend + bias`, summed in f32, and then ReLU of that if it is asked for.
pub struct Product {
    pub weight: Operand,
    pub x: Operand,
    pub out: Operand,
    pub addend: Option<Operand>,
    pub bias: Option<Ptr>,
    pub has_relu: bool,
    /// The weight's.
    pub shape: [usize; 2],
    /// Whether `weight` describes the weight's transpose.
    pub is_transposed: bool,
    /// The dtype of every operand. With scales, the weight and x are E4M3 instead.
    pub dtype: DType,
    #[cfg(fp8_products)]
    pub scales: Option<Fp8Scales>,
}

struct Owned<T>(*mut T, unsafe fn(*mut T) -> LtResult<()>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the function is the one that frees this, and nothing else holds it.
        unsafe { self.1(self.0) }.ok();
    }
}

/// A product, and the algorithm that cuBLAS has chosen for it.
struct Plan<'a> {
    handle: sys::cublasLtHandle_t,
    product: &'a Product,
    description: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of the weight, x, the addend and the result.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 4],
    choice: sys::cublasLtMatmulHeuristicResult_t,
}

fn explain(CublasError(status): CublasError) -> Error {
    Error::Msg(match status {
        sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => super::launch::OUT_OF_MEMORY.into(),
        _ => format!("cuBLAS failed at a product: {status:?}"),
    })
}

impl Product {
    fn operands(&self) -> [Operand; 4] {
        [self.weight, self.x, self.addend.unwrap_or(self.out), self.out]
    }

    fn takes_tf32(&self) -> bool {
        self.dtype == DType::F32 && gemm_reduced_precision_f32()
    }

    fn problem(&self) -> Problem {
        Problem {
            operands: self.operands().map(|of| (of.rows, of.stride, alignment(of.data))),
            bias_alignment: self.bias.map(alignment),
            shape: self.shape,
            dtype: self.dtype,
            options: [self.addend.is_some(), self.has_relu, self.is_transposed, self.takes_tf32()],
            #[cfg(fp8_products)]
            has_block_scales: self.scales.as_ref().map(|scales| scales.in_blocks),
        }
    }

    /// Also returns the type of the weight and of x, if that isn't the result's.
    fn describe(&self) -> LtResult<(Owned<sys::cublasLtMatmulDescOpaque_t>, Option<cudaDataType>)> {
        let sums =
            if self.takes_tf32() { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        let description = Owned(lt::create_matmul_desc(sums, CUDA_R_32F)?, lt::destroy_matmul_desc);
        // SAFETY: each value has its attribute's size.
        let set = |name, value: &[u8]| unsafe {
            lt::set_matmul_desc_attribute(description.0, name, value.as_ptr().cast(), value.len())
        };
        // cuBLAS takes each matrix column by column, so a weight as we store it is a transpose there.
        let operation = if self.is_transposed { CUBLAS_OP_N } else { CUBLAS_OP_T };
        set(CUBLASLT_MATMUL_DESC_TRANSA, &(operation as i32).to_ne_bytes())?;
        let epilogue = match (self.bias, self.has_relu) {
            (None, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => CUBLASLT_EPILOGUE_RELU,
            (Some(_), false) => CUBLASLT_EPILOGUE_BIAS,
            (Some(_), true) => CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        set(CUBLASLT_MATMUL_DESC_EPILOGUE, &(epilogue as u32).to_ne_bytes())?;
        if let Some(bias) = self.bias {
            set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias.to_ne_bytes())?;
        }
        #[cfg(fp8_products)]
        if let Some(Fp8Scales { addresses, in_blocks }) = self.scales {
            use sys::cublasLtMatmulMatrixScale_t::*;
            let modes = match in_blocks {
                true => [
                    CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F,
                    CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
                ],
                false => [CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; 2],
            };
            set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &(modes[0] as i32).to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &(modes[1] as i32).to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &addresses[0].to_ne_bytes())?;
            set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &addresses[1].to_ne_bytes())?;
            return Ok((description, Some(CUDA_R_8F_E4M3)));
        }
        Ok((description, None))
    }

    fn preferences(&self) -> LtResult<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
        let preferences = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        // SAFETY: each value has its attribute's size.
        let set = |name, value: &[u8]| unsafe {
            lt::set_matmul_pref_attribute(preferences.0, name, value.as_ptr().cast(), value.len())
        };
        set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &MAX_WORKSPACE_BYTES.to_ne_bytes())?;
        // Split sums are joined in f32 and in a fixed order.
        let joined = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &joined.to_ne_bytes())?;
        let alignments = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (name, operand) in alignments.into_iter().zip(self.operands()) {
            set(name, &alignment(operand.data).to_ne_bytes())?;
        }
        Ok(preferences)
    }
}

impl Handle {
    fn plan<'a>(&self, stream: &CudaStream, product: &'a Product) -> Result<Plan<'a>> {
        candle_core::cuda::WrapErr::w(stream.context().bind_to_thread())?;
        let plan = || {
            let handle =
                (*self.address.get_or_init(|| lt::create_handle().map(|at| at as usize)))? as _;
            let (description, factors) = product.describe()?;
            let result = match product.dtype {
                DType::F16 => CUDA_R_16F,
                DType::BF16 => CUDA_R_16BF,
                _ => CUDA_R_32F,
            };
            let layout = |dtype, width: usize, Operand { rows, stride, .. }| {
                lt::create_matrix_layout(dtype, width as u64, rows as u64, stride as i64)
                    .map(|layout| Owned(layout, lt::destroy_matrix_layout))
            };
            let ([weight, x, addend, out], factors) =
                (product.operands(), factors.unwrap_or(result));
            let [rows, columns] = product.shape;
            let layouts = [
                layout(factors, if product.is_transposed { rows } else { columns }, weight)?,
                layout(factors, columns, x)?,
                layout(result, rows, addend)?,
                layout(result, rows, out)?,
            ];
            let choices = || self.choices.lock().unwrap_or_else(PoisonError::into_inner);
            let known = choices().get(&product.problem()).copied();
            if let Some(choice) = known {
                return Ok(Plan { handle, product, description, layouts, choice });
            }
            let ([a, b, c, d], wishes) = (layouts.each_ref().map(|l| l.0), product.preferences()?);
            // SAFETY: all of these are live.
            let choice = unsafe {
                lt::get_matmul_algo_heuristic(handle, description.0, a, b, c, d, wishes.0)
            }?;
            let mut choices = choices();
            if choices.len() == MAX_CHOICES {
                choices.clear();
            }
            choices.insert(product.problem(), choice);
            Ok(Plan { handle, product, description, layouts, choice })
        };
        plan().map_err(explain)
    }
}

impl Plan<'_> {
    /// # Safety
    /// As for [`multiply`], with a workspace of the size that was chosen.
    unsafe fn run(&self, stream: &CudaStream, workspace: Ptr) -> Result<()> {
        let (alpha, beta) = (1f32, f32::from(self.product.addend.is_some()));
        let ([a, b, c, d], layouts) = (self.product.operands().map(|o| o.data), &self.layouts);
        // SAFETY: the caller's.
        unsafe {
            lt::matmul(
                self.handle,
                self.description.0,
                from_ref(&alpha).cast(),
                from_ref(&beta).cast(),
                a as _,
                layouts[0].0,
                b as _,
                layouts[1].0,
                c as _,
                layouts[2].0,
                d as _,
                layouts[3].0,
                &self.choice.algo,
                workspace as _,
                self.choice.workspaceSize,
                stream.cu_stream().cast(),
            )
        }
        .map_err(explain)
    }
}

/// # Safety
/// The product's addresses come from a launcher of this queue that still lives, and have its sizes.
pub unsafe fn multiply(queue: &Queue, product: &Product) -> Result<()> {
    let stream = queue.device.cuda_stream();
    let plan = queue.gpu.cublas_lt.plan(&stream, product)?;
    let words = plan.choice.workspaceSize.div_ceil(4);
    let mut workspace = (words > 0).then(|| queue.scratch(words)).transpose()?;
    let mut launcher = queue.launcher(&Inputs(&[]));
    let workspace = workspace.as_mut().map_or(Ok(0), |workspace| launcher.write(workspace))?;
    // SAFETY: the caller's.
    unsafe { plan.run(&stream, workspace) }
}
