//! CUDA graphs: record a run of launches once, and replay it without the host in between.

#[cfg(feature = "cuda")]
mod buckets;
mod decode;
mod padding;
mod steps;

pub use decode::DecodeGraphs;
pub(crate) use padding::{MAX_FEW_TOKENS, padded_with_proposals};
pub(crate) use steps::{GraphLimits, Sizes, StepGraphs};

#[cfg(feature = "cuda")]
use crate::kernel::cuda::graph::{Arena, Captured, WaitOnDrop};
#[cfg(feature = "cuda")]
use crate::kernel::cuda::memory::Pool;
use candle_core::{Device, Result, Tensor};
use std::{cell::Cell, time::Duration};

thread_local! {
    /// What this thread has spent on capturing steps.
    pub(crate) static CAPTURE_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Any work on fixed tensors, captured once. For a model's decode step, see [`DecodeGraphs`].
///
/// The work sees what its tensors hold at each replay, so change them in place. It must not wait for
/// the device or read from it, and whatever it computes on the host is fixed at capture. On any
/// device but CUDA it simply runs each time.
///
/// The graph keeps alive the tensors that our ops use. If one that only other ops use is dropped, the
/// next replay captures the work again.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let mut graph = candle_fused::Graph::capture(x.device(), || candle_fused::ops::softmax_last_dim(&x))?;
/// x.slice_set(&Tensor::new(&[f32::NEG_INFINITY], x.device())?, 0, 0)?;
/// assert_eq!(graph.replay()?.to_vec1::<f32>()?, [0., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Graph<'a> {
    #[cfg(feature = "cuda")]
    captured: Option<(Captured, Arena, WaitOnDrop)>,
    work: Box<dyn FnMut() -> Result<Tensor> + 'a>,
}

impl std::fmt::Debug for Graph<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}

impl<'a> Graph<'a> {
    /// On CUDA, runs `work` twice. If it can't be captured, the error says why, and the device
    /// stays usable.
    pub fn capture(device: &Device, work: impl FnMut() -> Result<Tensor> + 'a) -> Result<Self> {
        match (device, Box::new(work)) {
            #[cfg(feature = "cuda")]
            (Device::Cuda(device), mut work) => {
                let mut arena = Arena::default();
                Ok(Self {
                    captured: Some((
                        Captured::new(device, &mut arena, &mut work)?,
                        arena,
                        WaitOnDrop(device.clone()),
                    )),
                    work,
                })
            }
            (_, work) => Ok(Self {
                #[cfg(feature = "cuda")]
                captured: None,
                work,
            }),
        }
    }

    /// Runs the work again. On CUDA, the next replay overwrites the result.
    pub fn replay(&mut self) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some((captured, arena, WaitOnDrop(device))) = &mut self.captured {
            if captured.is_intact() {
                return captured.launch().cloned();
            }
            *captured = Captured::again(device, arena, &mut self.work)?;
            return Ok(captured.output().clone());
        }
        (self.work)()
    }
}

/// Lets a CUDA device's memory pool keep what tensors free. On other devices this does nothing.
///
/// By default the pool returns memory to the driver each time that the host waits, as it does for
/// every sampled token, and then pays to get it back. This affects the whole process's use of the GPU.
pub fn keep_freed_memory(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => Pool::of(device)?.iter().try_for_each(Pool::keep_freed_memory),
        _ => Ok(()),
    }
}

/// The bytes that a CUDA device can still allocate, or `None` for any other device. It waits for the
/// device. On a GPU that shares the host's memory, the page cache counts as free.
pub fn free_memory(device: &Device) -> Result<Option<usize>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::kernel::cuda::memory::free_bytes(device).map(Some),
        _ => Ok(None),
    }
}
