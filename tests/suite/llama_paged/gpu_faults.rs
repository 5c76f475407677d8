//! What the example says about a GPU that is too old or too full, as the one under test is not.
#![allow(dead_code, reason = "the example uses the rest")]

#[path = "../../../examples/common/flags.rs"]
mod flags;
#[path = "../../../examples/common/hardware.rs"]
mod hardware;

use crate::support::*;

#[test]
fn bf16_gives_way_to_f16() -> Result<()> {
    assert_error(hardware::gpu_dtype(Some(DType::BF16), false, false), &["no bf16", "--dtype f16"]);
    assert_eq!(hardware::gpu_dtype(None, false, false)?, DType::F16);
    assert_eq!(hardware::gpu_dtype(None, false, true)?, DType::F32);
    assert_eq!(hardware::gpu_dtype(None, true, true)?, DType::BF16);
    Ok(())
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_both_sizes() -> Result<()> {
    use candle_fused::{Quantization, models::Pretrained};
    assert_error(
        hardware::check_fit(30 << 30, Some(47 << 29)),
        &["30.0 GiB", "23.5 GiB", "--quantize"],
    );
    hardware::check_fit(15 << 30, Some(47 << 29))?;
    for path in [
        "tiny-llama3/model.safetensors",
        "quantized/awq/model.safetensors",
        "quantized/k-quants.gguf",
    ] {
        let path = format!("tests/data/{path}");
        let share = Pretrained::open(&path)?.weight_bytes(DType::BF16) as f64
            / std::fs::metadata(&path)?.len() as f64;
        assert!((0.95..=1.).contains(&share), "{path}: {share}");
    }
    let bytes = |quantization, dtype| {
        anyhow::Ok(Pretrained::open(super::TINY)?.quantize(quantization).weight_bytes(dtype))
    };
    assert_eq!(bytes(None, DType::F32)?, 4 * bytes(Some(Quantization::Fp8), DType::F32)?);
    Ok(())
}

#[test]
fn the_drivers_codes_come_with_advice() {
    for (code, remedy) in [
        ("CUDA_ERROR_OUT_OF_MEMORY", "--num-blocks"),
        ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "Update the driver"),
        ("CUDA_ERROR_INVALID_PTX", "CUDA_COMPUTE_CAP"),
    ] {
        let advice = hardware::advice(&format!("DriverError({code}, \"its description\")"));
        assert!(advice.is_some_and(|advice| advice.contains(remedy)), "{code}: {advice:?}");
    }
    assert_eq!(hardware::advice("the prompt is empty"), None);
}
