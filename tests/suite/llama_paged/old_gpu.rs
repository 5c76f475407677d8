//! What the example does on a GPU without bf16, which the machine under test need not be.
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
