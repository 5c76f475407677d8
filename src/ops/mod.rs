//! All of `candle_nn::ops`, with ours in place of those that we speed up, and fused ops.
//!
//! Each of ours takes f32, f16 or bf16 in views of any strides, accumulates in f32, and returns a
//! contiguous tensor. On CUDA it neither waits for the device nor uploads anything. An input that
//! tracks gradients or is in f64 goes through [`reference`](mod@crate::reference). On Metal, candle-nn's
//! op runs if there is one, and otherwise the reference.

pub(crate) mod activation;
pub(crate) mod any_activation;
pub(crate) mod attention;
pub(crate) mod flash;
pub(crate) mod group_norm;
pub(crate) mod layer_norm;
pub(crate) mod norm;
pub(crate) mod qkv;
pub(crate) mod recurrent;
mod router;
pub(crate) mod sample;
pub(crate) mod unpack;

pub use activation::{
    gelu, gelu_erf, gelu_erf_mul, gelu_mul, quick_gelu, sigmoid, sigmoid_mul, silu, silu_mul,
    soft_cap, swiglu,
};
pub use attention::{sdpa, sdpa_packed, sdpa_with};
pub use candle_nn::ops::*;
pub use layer_norm::{ada_layer_norm, add_layer_norm, layer_norm};
pub use norm::{
    add_rms_norm, rms_norm, rms_norm_add, rms_norm_no_weight, softmax, softmax_last_dim,
};
pub use qkv::{qk_norm, qk_norm_rope, qk_rope};

use candle_core::{Result, Tensor};
use std::borrow::Cow;

/// Kernels follow the strides of up to five dimensions. A strided view with more is copied.
fn addressable(x: &Tensor) -> Result<Cow<'_, Tensor>> {
    Ok(if x.rank() > 5 { Cow::Owned(x.contiguous()?) } else { Cow::Borrowed(x) })
}

/// Implements [`Kernel`](crate::kernel::dispatch::Kernel) for a checked call, by the function of the same
/// path in `cpu` and in `cuda`.
macro_rules! kernel {
    ($call:ty, $module:ident::$function:ident, |$this:ident| $tensors:expr) => {
        impl $crate::kernel::dispatch::Kernel for $call {
            fn name(&self) -> &'static str {
                self.check.0
            }

            fn tensors(&self) -> $crate::kernel::inputs::Few<&candle_core::Tensor> {
                let $this = self;
                $tensors.into_iter().collect()
            }

            fn cpu_fwd(
                &self,
                inputs: &$crate::kernel::inputs::Inputs<candle_core::CpuStorage>,
            ) -> candle_core::Result<candle_core::CpuStorage> {
                $crate::kernel::cpu::$module::$function(self, inputs)
            }

            #[cfg(feature = "cuda")]
            fn cuda_fwd(
                &self,
                inputs: &$crate::kernel::inputs::Inputs<candle_core::CudaStorage>,
            ) -> candle_core::Result<$crate::kernel::cuda::Output> {
                $crate::kernel::cuda::$module::$function(self, inputs)
            }
        }
    };
}
pub(crate) use kernel;
