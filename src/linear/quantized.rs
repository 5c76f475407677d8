//! candle's quantised kernels, made safe to capture in a graph.
//!
//! On CUDA they use two process-wide scratch buffers, which move when they grow, and a graph would
//! go on using the old address. The one for up to eight tokens is grown in advance; the other is
//! never used.

use crate::{dispatch, spec::Check};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Result, Tensor};

const VECTOR_TOKENS: usize = 8;
const MAX_COLUMNS: usize = 1 << 17;

pub fn prepare(weight: &QTensor) -> Result<()> {
    let device = weight.device();
    if device.is_cuda() {
        let columns = weight.shape().dims()[1];
        Check("Weight").that(
            columns <= MAX_COLUMNS,
            "the number of columns",
            columns,
            format_args!("at most {MAX_COLUMNS}"),
        )?;
        let widest = Tensor::zeros((VECTOR_TOKENS, MAX_COLUMNS), DType::F32, &device)?;
        widest.apply_op1_no_bwd(&QTensor::quantize(&widest, GgmlDType::Q8_0)?)?;
    }
    Ok(())
}

pub fn multiply(weight: &QTensor, x: &Tensor) -> Result<Tensor> {
    let (tokens, on_gpu) = (x.dim(0)?, x.device().is_cuda());
    // For a prefill, cuBLAS is worth a dense copy, and leaves the activations unrounded.
    if x.track_op() || (on_gpu && tokens > 4 * VECTOR_TOKENS && !dispatch::is_capturing(x.device()))
    {
        return x.contiguous()?.matmul(&weight.dequantize(x.device())?.to_dtype(x.dtype())?.t()?);
    }
    let (wide, step) = (widen(weight, x)?, if on_gpu { VECTOR_TOKENS } else { tokens });
    let part = |first| wide.narrow(0, first, step.min(tokens - first))?.apply_op1_no_bwd(weight);
    Tensor::cat(&(0..tokens).step_by(step).map(part).collect::<Result<Vec<_>>>()?, 0)?
        .to_dtype(x.dtype())
}

/// `x` in f32.
///
/// On CUDA, candle multiplies Q4_0's and Q5_0's codes by rounded activations and their offset by
/// unrounded ones, which doubles the error. Rounding first makes the two agree.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
fn widen(weight: &QTensor, x: &Tensor) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if x.device().is_cuda()
        && matches!(weight.dtype(), GgmlDType::Q4_0 | GgmlDType::Q5_0)
        && !dispatch::needs_reference(&[x])
    {
        return dispatch::run_on_cuda(&[x], x.shape(), |inputs| {
            crate::cuda::linear::round_runs(x, inputs)
        });
    }
    x.to_dtype(DType::F32)?.contiguous()
}

pub fn embed(weight: &QTensor, ids: &Tensor) -> Result<Tensor> {
    let (rows, columns) = weight.shape().dims2()?;
    if ids.elem_count() == 0 {
        return Tensor::zeros((0, columns), DType::F32, ids.device());
    }
    if !ids.device().is_cuda() {
        for (i, id) in crate::reference::read_indices(ids)?.into_iter().enumerate() {
            Check("embed").index("ids", [i], id, rows)?;
        }
        return weight.embedding(ids);
    }
    // candle's kernel doesn't bound its indices, and it has few ops on i32.
    Check("embed").that(
        ids.dtype() != DType::I32,
        "the ids' dtype",
        ids.dtype(),
        "u32 or i64 for a quantised weight",
    )?;
    let limits = (ids.ge(0i64)? * ids.lt(rows as i64)?)?;
    let bounded = limits.where_cond(ids, &ids.zeros_like()?)?;
    weight.embedding(&bounded)?.broadcast_mul(&limits.to_dtype(DType::F32)?.unsqueeze(1)?)
}
