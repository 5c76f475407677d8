//! The policy under which a token's result doesn't depend on what else is in the call.

use std::cell::Cell;

thread_local! {
    static IS_WANTED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` so that the ops and layers that it calls on this thread give each token the same bits,
/// whatever else is in the call and however its sequence is cut into steps.
///
/// It holds on the CPU and on CUDA, in f32, f16 and bf16, without gradients. A graph keeps the policy
/// that it was captured under. candle's own ops, such as `matmul`, are not affected.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// use candle_fused::{Linear, Weight, batch_invariant};
/// let layer = Linear::new(Weight::dense(Tensor::randn(0f32, 1., (8, 300), &Device::Cpu)?)?, None);
/// let x = Tensor::randn(0f32, 1., (50, 300), &Device::Cpu)?;
/// let together = batch_invariant(|| layer.forward(&x))?.get(7)?;
/// let alone = batch_invariant(|| layer.forward(&x.get(7)?))?;
/// assert_eq!(together.to_vec1::<f32>()?, alone.to_vec1::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn batch_invariant<T>(body: impl FnOnce() -> T) -> T {
    with(true, body)
}

pub(crate) fn with<T>(wanted: bool, body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_WANTED.set(self.0);
        }
    }
    let _earlier = Restore(IS_WANTED.replace(wanted));
    body()
}

pub(crate) fn is_wanted() -> bool {
    IS_WANTED.get()
}
