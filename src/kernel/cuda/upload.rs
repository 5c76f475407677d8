//! Fills a new tensor from many threads, each through a small buffer of its own.

use super::launch::Queue;
use crate::kernel::inputs::Inputs;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result, Storage, Tensor, WithDType, op::BackpropOp};
use cudarc::driver::result::memcpy_htod_async;
use rayon::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering};

/// `fill(part, out, buffer)` writes each part: `part_len` elements, or what is left.
pub fn in_parts<T: WithDType>(
    device: &CudaDevice,
    shape: [usize; 2],
    part_len: usize,
    fill: impl Fn(usize, &mut [T], &mut Vec<u8>) -> Result<()> + Sync,
) -> Result<Tensor> {
    let (queue, stream, len) = (Queue::on(device)?, device.cuda_stream(), shape[0] * shape[1]);
    // Many weights are freed once they have been copied into a stack. In the memory pool they would
    // leave gaps that are too small for the KV cache to use. But a mixture of experts has many
    // thousands of small ones, which reuse each other's gaps, and the driver allocates slowly.
    let is_small = len <= part_len;
    let mut storage = queue.storage(T::DTYPE, len, !is_small)?;
    let mut launcher = queue.launcher(&Inputs(&[]));
    let (address, parts, next) =
        (launcher.write(&mut storage)?, len.div_ceil(part_len), AtomicUsize::new(0));

    (0..parts.min(rayon::current_num_threads())).into_par_iter().try_for_each(|_| {
        // The pool's memory is ready only in the order of its stream.
        let own = if is_small { stream.clone() } else { stream.context().per_thread_stream() };
        own.context().bind_to_thread().w()?;
        let (mut out, mut buffer) = (vec![T::zero(); part_len.min(len)], Vec::new());
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let outcome = turns.take_while(|&part| part < parts).try_for_each(|part| {
            let first = part * part_len;
            let out = &mut out[..part_len.min(len - first)];
            fill(part, out, &mut buffer)?;
            let to = address + (first * size_of::<T>()) as u64;
            // SAFETY: the part lies within the storage, which outlives the wait below, and the
            // driver has copied pageable memory by the time that it returns.
            unsafe { memcpy_htod_async(to, out, own.cu_stream()) }.w()
        });
        own.synchronize().w().and(outcome)
    })?;
    drop(launcher);
    Ok(Tensor::from_storage(Storage::Cuda(storage), &shape, BackpropOp::none(), false))
}
