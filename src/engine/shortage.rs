//! Going on with smaller steps when the device runs out of memory, as another process may take it at
//! any time.

use candle_core::{Device, Error, Tensor};

/// The engine holds this much of a GPU's memory until a step fails, so that small steps can still run
/// when nothing else is free.
#[cfg(feature = "cuda")]
pub const RESERVE_BYTES: usize = 128 << 20;
/// After so many steps in a row have run, the limit on their tokens is doubled.
const STEPS_TO_DOUBLE: usize = 32;

pub struct Shortage {
    device: Device,
    reserve: Option<Tensor>,
    usual_tokens: usize,
    /// The most tokens in a step, while memory is short.
    limit: Option<usize>,
    steps_at_limit: usize,
}

/// Whether some work failed for lack of memory. That goes by the text, as the error may come from us,
/// from the driver through candle, or wrapped by a user's model.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn is_out_of_memory(error: &Error, device: &Device) -> bool {
    let text = error.to_string();
    #[cfg(feature = "cuda")]
    if let (Device::Cuda(device), true) = (device, text.contains("CUBLAS_STATUS_")) {
        // cuBLAS reports a kernel that it had no room to load under several other codes.
        return text.contains("ALLOC_FAILED")
            || crate::kernel::cuda::memory::free_bytes(device)
                .is_ok_and(|free| free < RESERVE_BYTES);
    }
    text.contains("out of memory")
}

impl Shortage {
    pub fn new(device: &Device, usual_tokens: usize) -> Self {
        let (device, reserve) = (device.clone(), take_reserve(device));
        Self { device, reserve, usual_tokens, limit: None, steps_at_limit: 0 }
    }

    pub fn explains(&self, error: &Error) -> bool {
        is_out_of_memory(error, &self.device)
    }

    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    /// Takes note that a step of so many tokens has failed, and frees what it can. Returns whether a
    /// smaller step is left to try.
    pub fn lower(&mut self, failed_tokens: usize) -> candle_core::Result<bool> {
        (self.reserve, self.steps_at_limit) = (None, 0);
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            crate::kernel::cuda::memory::release_idle_memory(device)?;
        }
        Ok(self.limit.replace((failed_tokens / 2).max(1)) != Some(1))
    }

    pub fn count_step(&mut self) {
        let Some(limit) = self.limit else { return };
        self.steps_at_limit += 1;
        if self.steps_at_limit == STEPS_TO_DOUBLE {
            self.steps_at_limit = 0;
            self.limit = limit.checked_mul(2).filter(|&limit| limit < self.usual_tokens);
            if self.limit.is_none() {
                self.reserve = take_reserve(&self.device);
            }
        }
    }
}

/// Without room for a reserve, the engine runs all the same.
fn take_reserve(device: &Device) -> Option<Tensor> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => Tensor::zeros(RESERVE_BYTES, candle_core::DType::U8, device).ok(),
        _ => None,
    }
}
