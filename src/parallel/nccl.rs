//! NCCL as a group's collective.

use super::{Collective, Group};
use crate::kernel::cuda::nccl::Nccl;
use crate::ops::activation::copy;
use candle_core::{CudaDevice, Result, Tensor};

pub fn connect(group: &Group, device: &CudaDevice) -> Result<Nccl> {
    let own_id = if group.rank() == 0 { Nccl::unique_id(device)? } else { Vec::new() };
    let id = group.share(own_id)?;
    // NCCL would wait for ever for a rank that failed before this.
    group.least(0)?;
    Nccl::new(&id, group.rank(), group.ranks(), device)
}

impl Collective for Nccl {
    fn sum(&self, part: &Tensor) -> Result<Tensor> {
        self.all_reduce(&if part.is_contiguous() { part.clone() } else { copy(part)? })
    }

    fn abort(&self) {
        Nccl::abort(self);
    }
}
