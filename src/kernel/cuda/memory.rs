//! A GPU's memory pool, and how much is free.

use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result};
use cudarc::driver::sys::{self, CUmemPool_attribute, CUmemPool_attribute::*};

/// Where the GPU shares the host's memory, as on a DGX Spark, the driver counts the page cache as used,
/// so the system is asked instead. This much is left to it and to its other programs.
const HOST_HEADROOM_BYTES: usize = 2 << 30;

/// The pool that candle's tensors come from.
pub struct Pool(sys::CUmemoryPool);

impl Pool {
    /// `None` if the GPU has no pools.
    pub fn of(device: &CudaDevice) -> Result<Option<Self>> {
        let (stream, mut pool) = (device.cuda_stream(), std::ptr::null_mut());
        if !stream.context().has_async_alloc() {
            return Ok(None);
        }
        // SAFETY: the device is live, and its pool lasts as long.
        unsafe { sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()) }.result().w()?;
        Ok(Some(Self(pool)))
    }

    pub fn keep_freed_memory(&self) -> Result<()> {
        self.set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)
    }

    fn set(&self, attribute: CUmemPool_attribute, mut value: u64) -> Result<()> {
        // SAFETY: every attribute that we use is 64 bits.
        unsafe { sys::cuMemPoolSetAttribute(self.0, attribute, (&raw mut value).cast()) }
            .result()
            .w()
    }

    fn get(&self, attribute: CUmemPool_attribute) -> Result<usize> {
        let mut value = 0u64;
        // SAFETY: as above.
        unsafe { sys::cuMemPoolGetAttribute(self.0, attribute, (&raw mut value).cast()) }
            .result()
            .w()?;
        Ok(value as usize)
    }
}

/// Waits for the device, and gives what its pool has kept back to the driver.
pub fn trim_pool(device: &CudaDevice) -> Result<()> {
    device.cuda_stream().synchronize().w()?;
    match Pool::of(device)? {
        // SAFETY: the pool is live.
        Some(Pool(pool)) => unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result().w(),
        None => Ok(()),
    }
}

/// The same, and also what the driver keeps for graphs that are not running.
pub fn release_idle_memory(device: &CudaDevice) -> Result<()> {
    trim_pool(device)?;
    // SAFETY: the device is live.
    unsafe { sys::cuDeviceGraphMemTrim(device.cuda_stream().context().cu_device()) }.result().w()
}

/// Waits for the device, and counts what its pool has kept as free too.
pub fn free_bytes(device: &CudaDevice) -> Result<usize> {
    trim_pool(device)?;
    let context = device.cuda_stream().context().clone();
    let is_integrated =
        context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED).w()? != 0;
    let of_host = is_integrated.then(crate::kernel::host_memory::available_bytes).flatten();
    Ok(of_host
        .map_or(context.mem_get_info().w()?.0, |bytes| bytes.saturating_sub(HOST_HEADROOM_BYTES)))
}

/// Runs `work`, and returns the most that the pool took for it beyond what it keeps afterwards.
pub fn peak_bytes(device: &CudaDevice, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let free = free_bytes(device)?;
    // Without a pool the peak can't be measured, so a quarter of the free memory is assumed.
    let Some(pool) = Pool::of(device)? else { return work().map(|()| free / 4) };
    pool.set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)?;
    work()?;
    free_bytes(device)?;
    let peak = pool.get(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?;
    Ok(peak.saturating_sub(pool.get(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?))
}
