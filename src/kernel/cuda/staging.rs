//! Uploads that don't wait for the work ahead of them in the stream.

use super::launch::{Queue, address_of_words};
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, DType, Result, Storage, Tensor, bail, op::BackpropOp};
use cudarc::driver::CudaEvent;
use cudarc::driver::result::{free_host, malloc_host, memcpy_htod_async};
use std::cell::RefCell;

/// The driver puts this much of pageable memory into the stream itself. For more, it may wait for the stream.
const INLINE_BYTES: usize = 64 << 10;
/// Pinned memory is scarce, and a larger upload is too rare to keep any for.
const MAX_PINNED_BYTES: usize = 16 << 20;
/// A step and the one that is launched ahead each upload their metadata and the sampler's settings.
const MAX_BUFFERS: usize = 4;

struct Pinned {
    words: *mut u32,
    len: usize,
    /// Follows the latest copy from it.
    copied: CudaEvent,
}

thread_local! {
    /// The one that was used longest ago comes first.
    static BUFFERS: RefCell<Vec<Pinned>> = const { RefCell::new(Vec::new()) };
}

impl Pinned {
    /// One that no copy reads, with room for `len` words.
    fn take(device: &CudaDevice, len: usize) -> Result<Self> {
        let stream = device.cuda_stream();
        let oldest = BUFFERS.with_borrow_mut(|all| {
            let is_due =
                all.len() >= MAX_BUFFERS || all.first().is_some_and(|own| own.copied.is_complete());
            is_due.then(|| all.remove(0))
        });
        if let Some(own) =
            oldest.filter(|own| own.len >= len && own.copied.context() == stream.context())
        {
            return own.copied.synchronize().w().map(|()| own);
        }
        let (len, copied) = (len.next_power_of_two(), stream.context().new_event(None).w()?);
        // SAFETY: it is written before it is read.
        Ok(Self { words: unsafe { malloc_host(4 * len, 0) }.w()?.cast(), len, copied })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.copied.synchronize().ok();
        // SAFETY: no copy reads it any more.
        unsafe { free_host(self.words.cast()) }.ok();
    }
}

/// Overwrites a contiguous `u32` tensor that only this stream uses, in the stream's order.
pub fn upload(words: &[u32], to: &Tensor) -> Result<()> {
    let (device, address) = (to.device().as_cuda_device()?, address_of_words(to)?);
    if words.len() != to.elem_count() {
        bail!("internal error: an upload of {} words to {to:?}", words.len());
    }
    let stream = device.cuda_stream();
    stream.context().bind_to_thread().w()?;
    if !(INLINE_BYTES + 1..=MAX_PINNED_BYTES).contains(&size_of_val(words)) {
        // SAFETY: the length is checked, and the driver has copied pageable memory by the time that it returns.
        return unsafe { memcpy_htod_async(address, words, stream.cu_stream()) }.w();
    }
    let pinned = Pinned::take(device, words.len())?;
    // SAFETY: it has room for the words, and is left alone until the event that follows the copy.
    unsafe {
        pinned.words.copy_from_nonoverlapping(words.as_ptr(), words.len());
        let staged = std::slice::from_raw_parts(pinned.words, words.len());
        memcpy_htod_async(address, staged, stream.cu_stream()).w()?;
    }
    pinned.copied.record(&stream).w()?;
    BUFFERS.with_borrow_mut(|all| all.push(pinned));
    Ok(())
}

/// Uninitialised room for an [`upload`].
pub fn words(device: &CudaDevice, len: usize) -> Result<Tensor> {
    let storage = Storage::Cuda(Queue::on(device)?.storage(DType::U32, len, false)?);
    Ok(Tensor::from_storage(storage, len, BackpropOp::none(), false))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::cuda::readback::Readback;

    #[test]
    fn cuda_copies_begin_where_a_view_does_and_keep_their_words() -> Result<()> {
        let device = candle_core::Device::new_cuda(0)?;
        let cuda = device.as_cuda_device()?;
        let (mut uploads, readback) = (Vec::new(), Readback::new(cuda)?);
        for (first, len) in (0..).zip([3, 20_000, 70_000, 20_000, 1 << 20, 5 << 20].repeat(3)) {
            let (host, view) = (
                Vec::from_iter(first..first + len),
                words(cuda, len as usize + 1)?.narrow(0, 1, len as usize)?,
            );
            upload(&host, &view)?;
            uploads.push((host, view));
        }
        let mark = readback.mark()?;
        for (host, view) in &uploads {
            assert!(readback.read(&mark, view)? == *host);
        }
        assert!(readback.read(&mark, &uploads[1].1.reshape((2, ()))?.t()?).is_err());
        Ok(())
    }
}
