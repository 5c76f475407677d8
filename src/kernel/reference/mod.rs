//! Every op as plain tensor math: its readable definition.
//!
//! These take the same arguments as their fused twins, and run in their place in f64, when an input
//! tracks gradients, and on Metal where candle-nn has no such op. Half precision is computed in f32. Index tensors
//! are read on the host, which waits for the device.

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod norm;
pub(crate) mod qkv;
pub(crate) mod recurrent;
pub(crate) mod rope;
pub(crate) mod router;

pub use activation::{
    gelu, gelu_erf, gelu_erf_mul, gelu_mul, quick_gelu, sigmoid, sigmoid_mul, silu, silu_mul,
    soft_cap, swiglu,
};
pub use attention::{paged_attention, paged_attention_with, sdpa, sdpa_packed, sdpa_with};
pub use norm::{
    ada_layer_norm, add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm, rms_norm_add,
    rms_norm_no_weight, softmax_last_dim,
};
pub use qkv::{
    qk_norm, qk_norm_rope, qk_rope, reshape_and_cache, reshape_and_cache_scaled, rope_and_cache,
};
pub use recurrent::{causal_conv_silu, gated_delta_rule};
pub use rope::{rope, rope_i, rope_thd};
pub use router::route;

use candle_core::{DType, Device, Result, Tensor};

/// `x` in the dtype that arithmetic is done in.
pub(crate) fn widened(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}

/// Applies `math` to a widened `x`, and rounds the result to `x`'s dtype.
fn computed_wide(x: &Tensor, math: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    math(widened(x)?)?.to_dtype(x.dtype())
}

pub(crate) fn read_indices(indices: &Tensor) -> Result<Vec<i64>> {
    if indices.elem_count() == 0 {
        return Ok(Vec::new());
    }
    indices.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.flatten_all()?.to_vec1()
}
