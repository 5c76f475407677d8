//! Stream capture. What a capture needs to know is thread-local, and lasts no longer than it.

mod arena;
mod operands;

pub use arena::{Arena, WaitOnDrop};

use candle_core::cuda::{DeviceId, WrapErr};
use candle_core::{CudaDevice, DType, Error, Result, Tensor, bail};
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream};
use operands::{Allocation, Operands};
use std::cell::RefCell;
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// With this much free, no capture is short of memory.
const AMPLE_BYTES: usize = 2 << 30;

struct Recording {
    device: DeviceId,
    arena: Arena,
    operands: Operands,
    /// The latest kernel of ours, unless it wrote a caller's tensor in place.
    own_kernel: Option<sys::CUgraphNode>,
}

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

/// `None` unless this thread is capturing on the device.
fn with_recording<T>(device: &CudaDevice, work: impl FnOnce(&mut Recording) -> T) -> Option<T> {
    RECORDING.with_borrow_mut(|all| all.as_mut().filter(|r| r.device == device.id()).map(work))
}

/// Whether this thread is in a capture of ours, on any device.
pub fn is_recording() -> bool {
    RECORDING.with_borrow(Option::is_some)
}

pub fn is_capturing(device: &CudaDevice) -> bool {
    device.cuda_stream().capture_status()
        != Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Room for a result in the arena of the capture in progress, if that has any for it.
pub fn arena_slot(device: &CudaDevice, dtype: DType, len: usize) -> Result<Option<Tensor>> {
    let take = |recording: &mut Recording| {
        let slot = recording.arena.next_result(device, dtype, len)?;
        slot.iter().try_for_each(|slot| recording.operands.keep(slot))?;
        Ok(slot)
    };
    with_recording(device, take).unwrap_or(Ok(None))
}

/// Has the graph that is being captured, if any, keep these alive. None may be locked for writing.
pub fn keep_alive(tensors: &[&Tensor]) -> Result<()> {
    RECORDING.with_borrow_mut(|recording| {
        let Some(Recording { operands, .. }) = recording else { return Ok(()) };
        tensors.iter().try_for_each(|tensor| operands.keep(tensor))
    })
}

/// The node that the next one will follow, if there is just one.
fn last_node(stream: &CudaStream) -> Option<sys::CUgraphNode> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut nodes, mut edges, mut count) = (null(), null(), 0);
    // SAFETY: the id and the graph are optional, and the list lasts until the stream's next use.
    unsafe {
        let (id, graph, stream) = (null_mut(), null_mut(), stream.cu_stream());
        sys::cuStreamGetCaptureInfo_v3(
            stream,
            &mut status,
            id,
            graph,
            &mut nodes,
            &mut edges,
            &mut count,
        )
        .result()
        .ok()?;
        (count == 1).then(|| *nodes)
    }
}

pub fn note_launch(device: &CudaDevice, in_place: bool) {
    with_recording(device, |recording| {
        recording.own_kernel = last_node(&device.cuda_stream()).filter(|_| !in_place)
    });
}

/// Whether the work just ahead is known to write no tensor in place. Outside a capture there is no
/// telling what else has been queued, and this is `None`.
pub fn follows_own_kernel(device: &CudaDevice) -> Option<bool> {
    with_recording(device, |recording| {
        recording.own_kernel.is_some() && recording.own_kernel == last_node(&device.cuda_stream())
    })
}

pub struct Captured {
    graph: CudaGraph,
    output: Tensor,
    _operands: Operands,
    /// What other libraries' kernels point to.
    foreign: Vec<Allocation>,
}

// SAFETY: CUDA lets any thread use a graph, one at a time. Whoever moves it waits for its launches
// first, as another thread has another stream.
unsafe impl Send for Captured {}

/// Ends a capture however its body ends, so that the stream stays usable.
struct Capture(Arc<CudaStream>);

impl Capture {
    fn end(&self) -> (Result<Option<CudaGraph>>, Option<Recording>) {
        // A buffer that was dropped in a broken capture has left an error for the next call to find.
        let deferred = self.0.context().check_err();
        let graph = self
            .0
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        (deferred.and(graph).w(), RECORDING.take())
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if is_recording() {
            drop(self.end());
        }
    }
}

type Body<'a> = &'a mut dyn FnMut() -> Result<Tensor>;

impl Captured {
    /// Runs `body` once, which loads its kernels and sizes its scratch, and then captures it.
    pub fn new(device: &CudaDevice, arena: &mut Arena, body: Body) -> Result<Self> {
        if device.cuda_stream().context().is_managing_stream_synchronization() {
            bail!(
                "cannot capture a CUDA graph on a device that tracks events between streams. Use \
                 Device::new_cuda, or call disable_event_tracking() before making any tensor"
            );
        }
        if is_recording() {
            bail!("cannot capture a CUDA graph inside another");
        }
        // candle's strided ops upload their dimensions. This lets them reuse the first run's upload.
        let _uploads = device.enable_cuda_graph_htod_cache();
        arena.expect(&body()?);
        // A graph's memory is not the pool's, and the pool may be keeping all that there is.
        if device.cuda_stream().context().mem_get_info().w()?.0 < AMPLE_BYTES {
            super::memory::trim_pool(device)?;
        }
        Self::again(device, arena, body)
    }

    /// Captures a `body` that has run before, and launches it once.
    pub fn again(device: &CudaDevice, arena: &mut Arena, body: Body) -> Result<Self> {
        let (stream, _uploads) = (device.cuda_stream(), device.enable_cuda_graph_htod_cache());
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        RECORDING.set(Some(Recording {
            device: device.id(),
            arena: arena.clone(),
            operands: Operands::default(),
            own_kernel: None,
        }));
        let capture = Capture(stream.clone());
        let output = body();
        let mut finish = |output, (graph, recording): (Result<_>, Option<Recording>)| {
            let (output, Some(graph), Some(recording)) = (output?, graph?, recording) else {
                bail!("nothing was captured")
            };
            let foreign = recording.operands.others_in(&graph)?;
            // The graph is launched once now, as memory that it allocates can't be freed until it
            // has run.
            CudaGraph::launch(&graph).w()?;
            *arena = recording.arena.end_capture();
            Ok(Self { graph, output, _operands: recording.operands, foreign })
        };
        finish(output as Result<Tensor>, capture.end()).map_err(|failure: Error| {
            stream.context().check_err().ok();
            Error::Msg(format!(
                "cannot capture a CUDA graph. The work must not wait for the device, read a tensor \
                 on the host, or upload anything that changes from run to run: {failure}"
            ))
        })
    }

    /// Whether all that it points to is still there. If not, it must be captured again.
    pub fn is_intact(&self) -> bool {
        self.foreign.iter().all(Allocation::is_live)
    }

    /// It must be [intact](Self::is_intact). The next launch overwrites the result.
    pub fn launch(&self) -> Result<&Tensor> {
        self.graph.launch().w()?;
        Ok(&self.output)
    }

    /// What the latest launch made.
    pub fn output(&self) -> &Tensor {
        &self.output
    }
}
