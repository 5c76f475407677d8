//! Drop-in replacements for `candle_nn::rotary_emb`.
//!
//! `cos` and `sin` have the dtype of `xs`, and are `[seq, dim / 2]`, or `[batch, seq, dim / 2]` to
//! give each sequence its own. They may have more rows than `seq`; the first are used. For angles
//! in f32 and positions on the device, see [`ops::qk_rope`](crate::ops::qk_rope).

use crate::kernel::call::rope::{RopeCall, RopeForm};
use crate::kernel::{dispatch, reference, stock};
use crate::ops::kernel;
use candle_core::{Result, Tensor};
use tracing::trace_span;

pub use candle_nn::rotary_emb::*;

kernel!(RopeCall<'_>, rope::rope, |call| [call.x, &call.cos, &call.sin]);

fn run(form: RopeForm, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let call = RopeCall::new(form, xs, cos, sin)?;
    dispatch::run(&call, xs, xs.shape(), || match stock::serves(&[xs, cos, sin]) {
        true => stock::rope(form, xs, cos, sin),
        false => reference::rope::evaluate(&call),
    })
}

/// Rotates `[batch, heads, seq, dim]`, pairing column `i` with `i + dim / 2`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[[[1f32, 2., 3., 4.]]]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // a quarter turn
/// let ys = candle_fused::rotary_emb::rope(&xs, &sin.zeros_like()?, &sin)?;
/// assert_eq!(ys.flatten_all()?.to_vec1::<f32>()?, [-3., -4., 1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("rope").entered();
    run(RopeForm::HalfSplit, xs, cos, sin)
}

/// Rotates `[batch, heads, seq, dim]`, pairing column `2i` with `2i + 1`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[[[1f32, 2., 3., 4.]]]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // a quarter turn
/// let ys = candle_fused::rotary_emb::rope_i(&xs, &sin.zeros_like()?, &sin)?;
/// assert_eq!(ys.flatten_all()?.to_vec1::<f32>()?, [-2., 1., -4., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("rope_i").entered();
    run(RopeForm::Interleaved, xs, cos, sin)
}

/// Like [`rope`], for `[batch, seq, heads, dim]`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[[[1f32, 2., 3., 4.]]]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?; // a quarter turn
/// let ys = candle_fused::rotary_emb::rope_thd(&xs, &sin.zeros_like()?, &sin)?;
/// assert_eq!(ys.flatten_all()?.to_vec1::<f32>()?, [-3., -4., 1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let _span = trace_span!("rope_thd").entered();
    run(RopeForm::TokenMajor, xs, cos, sin)
}
