//! Stream capture, and the memory that a captured graph owns.
//!
//! An allocation inside a capture becomes a node between two kernels, and that stops the second from
//! starting early. So while a thread captures, our small results get ordinary memory instead, which
//! the graph holds on to. What a capture needs for this is thread-local, and lasts no longer than it.

use candle_core::cuda::{DeviceId, WrapErr};
use candle_core::{CudaDevice, Error, Result, Storage, Tensor, bail};
use cudarc::driver::sys::{
    self, CUgraphInstantiate_flags, CUmemPool_attribute, CUstreamCaptureMode,
};
use cudarc::driver::{CudaGraph, CudaStream};
use std::cell::RefCell;
use std::sync::Arc;

/// Larger results take so long to make that an early start would gain nothing.
const MAX_OWNED_RESULT: usize = 4 << 20;
const MAX_OWNED_TOTAL: usize = 256 << 20;

struct Recording {
    device: DeviceId,
    owned: Vec<Tensor>,
    owned_bytes: usize,
    /// Whether the next tensor to be made is in owned memory.
    pending: bool,
}

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

pub fn is_capturing(device: &CudaDevice) -> bool {
    device.cuda_stream().capture_status()
        != Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// If this says yes, the tensor made of the allocation must go through [`keep`].
pub fn wants_own_memory(device: &CudaDevice, bytes: usize) -> bool {
    RECORDING.with_borrow_mut(|recording| {
        let Some(recording) = recording.as_mut().filter(|r| r.device == device.id()) else {
            return false;
        };
        recording.pending =
            bytes <= MAX_OWNED_RESULT && recording.owned_bytes + bytes <= MAX_OWNED_TOTAL;
        recording.owned_bytes += if recording.pending { bytes } else { 0 };
        recording.pending
    })
}

pub fn keep(tensor: Tensor) -> Tensor {
    RECORDING.with_borrow_mut(|recording| {
        if let Some(recording) = recording.as_mut().filter(|r| r.pending) {
            recording.pending = false;
            recording.owned.push(tensor.clone());
        }
    });
    tensor
}

pub struct Captured {
    graph: CudaGraph,
    output: Tensor,
    _owned: Vec<Tensor>,
}

/// Ends a capture however its body ends, so that the stream stays usable.
struct Capture(Arc<CudaStream>);

impl Capture {
    fn end(&self) -> (Result<Option<CudaGraph>>, Vec<Tensor>) {
        // A buffer that was dropped in a broken capture has left an error for the next call to find.
        let deferred = self.0.context().check_err();
        let graph = self
            .0
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        (deferred.and(graph).w(), RECORDING.take().map_or(Vec::new(), |recording| recording.owned))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if RECORDING.with_borrow(Option::is_some) {
            drop(self.end());
        }
    }
}

impl Captured {
    /// Runs `body` once, which loads its kernels and sizes its scratch, and then captures it.
    pub fn new(device: &CudaDevice, body: &mut dyn FnMut() -> Result<Tensor>) -> Result<Self> {
        let stream = device.cuda_stream();
        if stream.context().is_managing_stream_synchronization() {
            bail!(
                "cannot capture a CUDA graph on a device that tracks events between streams. Use \
                 Device::new_cuda, or call disable_event_tracking() before making any tensor"
            );
        }
        if RECORDING.with_borrow(Option::is_some) {
            bail!("cannot capture a CUDA graph inside another");
        }
        // candle's strided ops upload their dimensions. This lets them reuse the first run's upload.
        let _uploads = device.enable_cuda_graph_htod_cache();
        body()?;

        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        RECORDING.set(Some(Recording {
            device: device.id(),
            owned: Vec::new(),
            owned_bytes: 0,
            pending: false,
        }));
        let capture = Capture(stream.clone());
        let output = body();
        let (graph, owned) = capture.end();
        let failure = match (output, graph) {
            (Ok(output), Ok(Some(graph))) => {
                // Until it has run, what it allocates can't be freed.
                graph.launch().w()?;
                return Ok(Self { graph, output, _owned: owned });
            }
            (Err(error), _) | (_, Err(error)) => error.to_string(),
            _ => "nothing was captured".into(),
        };
        drop(owned);
        stream.context().check_err().ok();
        Err(Error::Msg(format!(
            "cannot capture a CUDA graph. The work must not wait for the device, read a tensor on the \
             host, or upload anything that changes from run to run: {failure}"
        )))
    }

    pub fn launch(&self) -> Result<&Tensor> {
        self.graph.launch().w()?;
        Ok(&self.output)
    }

    /// What the latest launch made. The next one overwrites it.
    pub fn output(&self) -> &Tensor {
        &self.output
    }
}

/// Overwrites the start of a `u32` tensor, in stream order.
pub fn upload(words: &[u32], buffer: &Tensor) -> Result<()> {
    let (storage, _) = buffer.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        bail!("internal error: a graph's inputs are not on the GPU")
    };
    let (slice, stream) = (storage.as_cuda_slice::<u32>()?, storage.device.cuda_stream());
    if words.len() > slice.len() {
        bail!("internal error: a step is larger than its graph's inputs");
    }
    stream.context().bind_to_thread().w()?;
    let (address, _guard) = cudarc::driver::DevicePtr::device_ptr(slice, &stream);
    // SAFETY: the length is checked, the buffer is the graph's own, and the driver has copied
    // pageable memory by the time that it returns.
    unsafe { cudarc::driver::result::memcpy_htod_async(address, words, stream.cu_stream()) }.w()
}

pub fn keep_freed_memory(device: &CudaDevice) -> Result<()> {
    let stream = device.cuda_stream();
    if !stream.context().has_async_alloc() {
        return Ok(());
    }
    let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: both pointers are to live values of the types that the driver documents.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result().w()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result().w()
    }
}
