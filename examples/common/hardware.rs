//! What the hardware allows: the device, the dtype and the size of the model.

use super::flags::{ModelFlags, Precision};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};

pub fn device(flags: &ModelFlags) -> Result<Device> {
    ensure!(
        cfg!(feature = "cuda") || flags.gpu.is_none(),
        "--gpu needs a build with --features cuda"
    );
    ensure!(
        cfg!(feature = "nccl") || flags.split.gpus.len() <= usize::from(cfg!(feature = "cuda")),
        "--gpus needs a build with --features nccl"
    );
    if flags.cpu || !cfg!(feature = "cuda") {
        return Ok(Device::Cpu);
    }
    let place = flags.split.started_as;
    let ordinal = flags
        .split
        .gpus
        .get(place)
        .copied()
        .unwrap_or(flags.gpu.unwrap_or(0).saturating_add(place));
    let device = Device::new_cuda(ordinal).with_context(|| {
        format!(
            "cannot use GPU {ordinal}. Check that nvidia-smi lists it, and shows a CUDA version no \
             older than the toolkit's; if not, update the driver. Or pass --cpu"
        )
    })?;
    candle_fused::keep_freed_memory(&device)?;
    Ok(device)
}

pub fn dtype(wanted: Option<Precision>, device: &Device, overflows_f16: bool) -> Result<DType> {
    let wanted = wanted.map(DType::from);
    match device {
        Device::Cpu => Ok(wanted.unwrap_or(DType::F32)),
        _ => gpu_dtype(wanted, has_bf16(device)?, overflows_f16),
    }
}

pub fn gpu_dtype(wanted: Option<DType>, has_bf16: bool, overflows_f16: bool) -> Result<DType> {
    ensure!(
        has_bf16 || wanted != Some(DType::BF16),
        "this GPU has no bf16, which came with sm_80. Pass --dtype f16"
    );
    let without_bf16 = if overflows_f16 { DType::F32 } else { DType::F16 };
    Ok(wanted.unwrap_or(if has_bf16 { DType::BF16 } else { without_bf16 }))
}

/// candle's `supports_bf16` says yes to every GPU.
fn has_bf16(device: &Device) -> Result<bool> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Ok(gpu.cuda_stream().context().compute_capability()?.0 >= 8),
        _ => Ok(true),
    }
}

pub fn check_fit(weight_bytes: usize, free: Option<usize>) -> Result<()> {
    let Some(free) = free.filter(|&free| free < weight_bytes) else { return Ok(()) };
    let [needed, free] = [weight_bytes, free].map(|bytes| bytes as f64 / f64::from(1 << 30));
    anyhow::bail!(
        "the weights need {needed:.1} GiB and the GPU has {free:.1} GiB free. Pass --quantize q4_k \
         for a dense model, choose a smaller file, or pass --cpu"
    )
}

/// What to do about a GPU's error. It goes by the names of the driver's and cuBLAS's codes, which are all that
/// is left of such an error once it has passed through candle and the engine's thread.
pub fn advice(message: &str) -> Option<&'static str> {
    let has = |codes: &[&str]| codes.iter().any(|code| message.contains(code));
    if has(&["DriverError(CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]) {
        Some(
            "The GPU is out of memory. Lower --max-batch-tokens or --num-blocks, or use a smaller model.",
        )
    } else if has(&["DriverError(CUDA_ERROR_UNSUPPORTED_PTX_VERSION"]) {
        Some(
            "The driver is older than the CUDA toolkit. Update the driver, or build with a toolkit \
             no newer than the version that nvidia-smi shows.",
        )
    } else if has(&[
        "DriverError(CUDA_ERROR_INVALID_PTX",
        "DriverError(CUDA_ERROR_NO_BINARY_FOR_GPU",
    ]) {
        Some("This build is for another GPU. Set CUDA_COMPUTE_CAP to this one's, and build again.")
    } else {
        None
    }
}
