//! All-reduces by NCCL, on the stream of the tensor's device, where a graph can capture them.

use super::launch::Queue;
use crate::kernel::dispatch;
use candle_core::backend::BackendDevice;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, DType, Error, Result, Tensor, bail};
use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct Nccl {
    /// `None` once it has been aborted.
    communicator: Mutex<Option<Communicator>>,
    device: CudaDevice,
}

struct Communicator(ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, as long as only one does at a time.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: this is its last use. Unlike destroying it, this waits for no other rank.
        unsafe { result::comm_abort(self.0) }.ok();
    }
}

fn failure(NcclError(code): NcclError) -> Error {
    Error::Msg(format!("NCCL failed with {code:?}. Set NCCL_DEBUG=WARN to see why"))
}

impl Nccl {
    /// The name of a new communicator, which one rank makes and gives to the others.
    pub fn unique_id(device: &CudaDevice) -> Result<Vec<u8>> {
        device.cuda_stream().context().bind_to_thread().w()?;
        let id = result::get_uniqueid().map_err(failure)?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]).into())
    }

    /// Waits until every rank has called this with the same id.
    pub fn new(unique_id: &[u8], rank: usize, ranks: usize, device: &CudaDevice) -> Result<Self> {
        device.cuda_stream().context().bind_to_thread().w()?;
        let mut id = ncclUniqueId { internal: [0; _] };
        id.internal.iter_mut().zip(unique_id).for_each(|(own, &byte)| *own = byte as _);
        let (mut raw, [rank, ranks]) = (std::ptr::null_mut(), [rank, ranks].map(|n| n as i32));
        // SAFETY: it writes only `raw`.
        unsafe { result::comm_init_rank(&mut raw, ranks, id, rank) }.map_err(failure)?;
        Ok(Self { communicator: Some(Communicator(raw)).into(), device: device.clone() })
    }

    fn communicator(&self) -> MutexGuard<'_, Option<Communicator>> {
        self.communicator.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn all_reduce(&self, part: &Tensor) -> Result<Tensor> {
        if !part.device().as_cuda_device().is_ok_and(|device| device.same_device(&self.device)) {
            bail!(
                "the tensor to sum is on {:?}, and the group on {:?}",
                part.device(),
                self.device
            );
        }
        let (dtype, len) = (part.dtype(), part.elem_count());
        let code = match dtype {
            _ if len == 0 => return Ok(part.clone()),
            DType::F32 => ncclDataType_t::ncclFloat32,
            DType::F16 => ncclDataType_t::ncclFloat16,
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            _ => bail!("internal error: {dtype:?} cannot be summed"),
        };
        if !part.is_contiguous() {
            bail!("internal error: only a contiguous tensor can be summed");
        }
        dispatch::run_on_cuda(&[part], part.shape(), |inputs| {
            let queue = Queue::new(inputs, part)?;
            let mut total = queue.allocate(dtype, len)?;
            let mut launcher = queue.launcher(inputs);
            let (from, to) = (launcher.read(part)?, launcher.output(&mut total)?);
            let (stream, communicator) = (queue.device.cuda_stream(), self.communicator());
            let Some(Communicator(raw)) = *communicator else { bail!("another rank has failed") };
            stream.context().bind_to_thread().w()?;
            // SAFETY: both buffers have `len` elements, and the lock keeps the communicator.
            unsafe {
                result::all_reduce(
                    from as _,
                    to as _,
                    len,
                    code,
                    ncclRedOp_t::ncclSum,
                    raw,
                    stream.cu_stream().cast(),
                )
            }
            .map_err(failure)?;
            drop(launcher);
            Ok(total)
        })
    }

    pub fn abort(&self) {
        // Aborting waits for the graphs that hold its kernels, so the lock must be free by then.
        let communicator = self.communicator().take();
        drop(communicator);
    }
}
