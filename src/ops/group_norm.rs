use super::{activation, kernel};
use crate::kernel::call::group_norm::{GroupNorm, GroupNormCall};
use crate::kernel::{dispatch, reference};
use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use tracing::trace_span;

kernel!(GroupNormCall<'_>, norm::group_norm, |call| [&call.x, &call.weight, &call.bias]);

impl Module for GroupNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("group_norm").entered();
        let needs_copy = !xs.is_contiguous() && xs.dtype().is_float();
        let xs = &if needs_copy { activation::copy(xs)? } else { xs.clone() };
        let call = GroupNormCall::new(xs, self)?;
        dispatch::run(&call, xs, xs.shape(), || reference::group_norm(xs, self))
    }
}

/// Loads a [`GroupNorm`], as `candle_nn::group_norm` does.
pub fn load_group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let load = |name, start| vb.get_with_hints(num_channels, name, Init::Const(start));
    GroupNorm::new(load("weight", 1.)?, load("bias", 0.)?, num_channels, num_groups, eps)
}
