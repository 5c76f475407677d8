//! Ops whose memory of a sequence is a state of a fixed size: a short causal convolution, and the
//! gated delta rule. [`GatedDeltaNet`] joins them into Qwen3.5's layer.
//!
//! States are f32, one in each *slot* of a tensor, and are changed in place. They may be your own, or
//! [a cache's](crate::CacheConfig::states). The sequences of a [`RecurrentBatch`] lie one after
//! another, so prefill and decode mix. Indices are `u32`, `i32` or `i64`.
//!
//! An index out of range is an error on the CPU, which then writes nothing. On CUDA, a sequence that
//! reads such a slot gets NaN, and none is written. Gradients reach the inputs, and stop at a stored
//! state.
//!
//! ```
//! # use candle_core::{DType, Device, Tensor};
//! use candle_fused::recurrent::{RecurrentBatch, gated_delta_rule};
//! let cpu = Device::Cpu;
//! let states = Tensor::zeros((4, 1, 1, 2), DType::F32, &cpu)?; // slots, heads, key_dim, value_dim
//! let slots = Tensor::new(&[3u32], &cpu)?;
//! let batch = RecurrentBatch::new(&slots, &slots); // one token, of the sequence in slot 3
//!
//! let (key, value) = (Tensor::new(&[[[8f32]]], &cpu)?, Tensor::new(&[[[4f32, 8.]]], &cpu)?);
//! let (log_decay, beta) = (Tensor::new(&[[0f32]], &cpu)?, Tensor::new(&[[0.5f32]], &cpu)?);
//! for expected in [[2., 4.], [3., 6.]] {
//!     let y = gated_delta_rule([&key, &key, &value], &log_decay, &beta, &states, &batch)?;
//!     assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, expected); // half the way to the value
//! }
//! # Ok::<(), candle_core::Error>(())
//! ```

use crate::kernel::call::Check;
use crate::kernel::call::recurrent::{ConvCall, DeltaCall};
use crate::ops::recurrent::{convolve, delta_rule};
use candle_core::{Result, Tensor};
use tracing::trace_span;

pub use crate::kernel::call::recurrent::RecurrentBatch;
pub use crate::nn::delta_net::GatedDeltaNet;

/// SiLU of a causal, depthwise convolution over each sequence's tokens.
///
/// `x` and the result are `[tokens, channels]`. `weight` is `[channels, taps]`, in `x`'s dtype or f32,
/// with 2 to 16 taps and the newest token's last. `states` is `[slots, taps - 1, channels]`, and
/// holds the tokens before.
pub fn causal_conv_silu(
    x: &Tensor,
    weight: &Tensor,
    states: &Tensor,
    batch: &RecurrentBatch,
) -> Result<Tensor> {
    let _span = trace_span!("causal_conv_silu").entered();
    convolve(&ConvCall::new(Check("causal_conv_silu"), x, weight, states, batch)?)
}

/// The gated delta rule. With `q` and `k` scaled to length 1, each token does this in each head:
///
/// ```text
/// S = exp(log_decay) S
/// S = S + k (beta (v - Sᵀ k))ᵀ
/// y = Sᵀ q / sqrt(key_dim)
/// ```
///
/// `q` and `k` are `[tokens, key_heads, key_dim]`, with a `key_dim` of up to 256. `v` and the result
/// are `[tokens, heads, value_dim]`, and neighbouring heads share a key head. The gates are
/// `[tokens, heads]`, in `q`'s dtype or f32. `states` is `[slots, heads, key_dim, value_dim]`.
pub fn gated_delta_rule(
    qkv: [&Tensor; 3],
    log_decay: &Tensor,
    beta: &Tensor,
    states: &Tensor,
    batch: &RecurrentBatch,
) -> Result<Tensor> {
    let _span = trace_span!("gated_delta_rule").entered();
    delta_rule(&DeltaCall::new(Check("gated_delta_rule"), qkv, [log_decay, beta], states, batch)?)
}
