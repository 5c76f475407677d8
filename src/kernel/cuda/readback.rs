//! Reading a result while the work that was queued after it still runs.

use super::launch::address_of_words;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result, Tensor};
use cudarc::driver::result::{memcpy_dtoh_async, stream};
use cudarc::driver::{CudaEvent, sys};

/// A stream of its own. One made by cudarc would turn on the event tracking that graphs cannot have.
pub struct Readback {
    stream: sys::CUstream,
    device: CudaDevice,
}

impl Readback {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        device.cuda_stream().context().bind_to_thread().w()?;
        let stream = stream::create(stream::StreamKind::NonBlocking).w()?;
        Ok(Self { stream, device: device.clone() })
    }

    /// Follows what has been queued so far.
    pub fn mark(&self) -> Result<CudaEvent> {
        self.device.cuda_stream().record_event(None).w()
    }

    /// `words` is a contiguous `u32` tensor, which nothing after the mark writes.
    pub fn read(&self, mark: &CudaEvent, words: &Tensor) -> Result<Vec<u32>> {
        let (mut host, flags) =
            (vec![0u32; words.elem_count()], sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT);
        let from = address_of_words(words)?;
        // SAFETY: the stream and the event are live, and both buffers outlast the wait.
        unsafe {
            stream::wait_event(self.stream, mark.cu_event(), flags).w()?;
            memcpy_dtoh_async(&mut host, from, self.stream)
                .and(stream::synchronize(self.stream))
                .w()?;
        }
        Ok(host)
    }
}

impl Drop for Readback {
    fn drop(&mut self) {
        // SAFETY: it is idle, and is not used again.
        unsafe { stream::destroy(self.stream) }.ok();
    }
}
