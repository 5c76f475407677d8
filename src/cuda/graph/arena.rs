//! The memory for captured results, which graphs that never run together can share.
//!
//! An allocation inside a capture becomes a node between two kernels, and that stops the second from
//! starting early. So our small results get ordinary memory instead: the n-th result of each capture
//! goes in the n-th slot. Large ones stay with the driver, which shares their memory by itself.

use crate::cuda::launch::Queue;
use candle_core::{CudaDevice, DType, Result, Storage, Tensor, op::BackpropOp};
use std::collections::HashMap;

/// The most that one graph's small results take.
const MAX_RESULT_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Slot {
    Input,
    Result(usize),
    Output,
}

#[derive(Clone)]
pub struct Arena {
    /// Each is a storage of its own, as candle's in-place ops refuse two views of one.
    slots: HashMap<(Slot, DType), Tensor>,
    /// The bytes of the largest result that gets a slot.
    small: usize,
    /// A new slot has room for this many times its first use, so that later graphs fit it too.
    pub headroom: usize,
    results: usize,
    result_bytes: usize,
}

impl Arena {
    /// For one graph. Larger results take so long to make that an early start would gain nothing.
    pub fn for_one_graph() -> Self {
        Self { slots: HashMap::new(), small: 4 << 20, headroom: 1, results: 0, result_bytes: 0 }
    }

    /// For a model's steps. They have hundreds of results, whose memory the cache then lacks.
    pub fn for_steps() -> Self {
        Self { small: 1 << 20, ..Self::for_one_graph() }
    }

    pub(super) fn rewound(self) -> Self {
        Self { results: 0, result_bytes: 0, ..self }
    }

    pub(super) fn next_result(
        &mut self,
        device: &CudaDevice,
        dtype: DType,
        len: usize,
    ) -> Result<Option<Tensor>> {
        let (slot, bytes) = (Slot::Result(self.results), len.saturating_mul(dtype.size_in_bytes()));
        self.results += 1;
        if bytes > self.small || self.result_bytes + bytes > MAX_RESULT_BYTES {
            return Ok(None);
        }
        self.result_bytes += bytes;
        let room = len.saturating_mul(self.headroom).min(self.small / dtype.size_in_bytes());
        self.slot(device, (slot, dtype), len, room).map(Some)
    }

    /// Words that are uploaded before each launch.
    pub fn input(&mut self, device: &CudaDevice, words: usize) -> Result<Tensor> {
        self.slot(device, (Slot::Input, DType::U32), words, words * self.headroom)
    }

    /// Moves a large result of the whole graph into the arena. The driver would keep one for each.
    pub fn output(device: &CudaDevice, output: Tensor) -> Result<Tensor> {
        let (dtype, len) = (output.dtype(), output.elem_count());
        let take = |recording: &mut super::Recording| {
            let arena = &mut recording.arena;
            let large = len * dtype.size_in_bytes() > arena.small;
            let movable = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
            let slot = || arena.slot(device, (Slot::Output, dtype), len, len * arena.headroom);
            (large && movable).then(slot)
        };
        let Some(slot) = super::with_recording(device, take).flatten() else { return Ok(output) };
        let slot = slot?.reshape(output.shape())?;
        slot.slice_set(&output.contiguous()?, 0, 0)?;
        Ok(slot)
    }

    /// A slot that is too small is replaced, and stays with the graphs that use it.
    fn slot(
        &mut self,
        device: &CudaDevice,
        key: (Slot, DType),
        len: usize,
        room: usize,
    ) -> Result<Tensor> {
        if self.slots.get(&key).is_none_or(|slot| slot.elem_count() < len) {
            let storage = Storage::Cuda(Queue::on(device)?.storage(key.1, room, true)?);
            self.slots.insert(key, Tensor::from_storage(storage, room, BackpropOp::none(), false));
        }
        self.slots[&key].narrow(0, 0, len)
    }
}
