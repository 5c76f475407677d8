//! What the example says about a GPU that is too old or too full, as the one under test is not.
#![allow(dead_code, reason = "the example uses the rest")]

#[path = "../../../examples/llama_paged/args.rs"]
mod args;
#[path = "../../../examples/llama_paged/hardware.rs"]
mod hardware;

use crate::support::*;

#[test]
fn bf16_gives_way_to_f16() -> Result<()> {
    assert_error(hardware::gpu_dtype(Some(DType::BF16), false), &["no bf16", "--dtype f16"]);
    assert_eq!(hardware::gpu_dtype(None, false)?, DType::F16);
    assert_eq!(hardware::gpu_dtype(None, true)?, DType::BF16);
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
