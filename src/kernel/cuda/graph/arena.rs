//! The memory for captured results, which graphs that never run together can share.
//!
//! An allocation inside a capture becomes a node between two kernels, and that stops the second from
//! starting early. So our small results get slots of ordinary memory instead. Large ones stay with
//! the driver, which shares their memory by itself, except for a graph's own result.

use super::operands::Allocation;
use crate::kernel::cuda::launch::{Queue, storage_address};
use candle_core::{CudaDevice, DType, Result, Storage, Tensor, op::BackpropOp};
use std::collections::HashMap;

/// Larger results take so long to make that an early start would gain nothing.
const MAX_RESULT_BYTES: usize = 4 << 20;
const MAX_TOTAL_BYTES: usize = 256 << 20;
/// Steps of more sequences gain nothing from an early start either, and their slots would take
/// memory from the KV cache.
const MAX_SLOT_ROWS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Slot {
    Input,
    /// The n-th of a capture's results that need this much room.
    Result {
        room: usize,
        n: usize,
    },
    Output,
}

#[derive(Clone, Default)]
pub struct Arena {
    /// Each is a storage of its own, as candle's in-place ops refuse two views of one.
    slots: HashMap<(Slot, DType), Tensor>,
    capture: Capture,
}

/// The last field of whatever owns an arena. The driver frees a slot only once the thread that dropped it
/// has waited for its stream, so a thread that just ended would take the slots with it.
pub struct WaitOnDrop(pub CudaDevice);

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        if !super::is_capturing(&self.0) {
            self.0.cuda_stream().synchronize().ok();
        }
    }
}

#[derive(Clone, Default)]
struct Capture {
    /// The rows of the step being captured, and the most that any step in this arena will have.
    rows: Option<[usize; 2]>,
    taken: HashMap<(usize, DType), usize>,
    total_bytes: usize,
    /// The size of the step's own result, until that has its slot.
    output: Option<(usize, DType)>,
}

impl Arena {
    /// The next capture is a step of `rows` sequences. Slots get room for as many as `most`.
    pub fn begin_step(&mut self, rows: usize, most: usize) {
        self.capture = Capture { rows: Some([rows, most.max(rows)]), ..Capture::default() };
    }

    /// Notes the size of the warm-up run's result, so that the captured result can be made in the
    /// output slot.
    pub(super) fn expect(&mut self, output: &Tensor) {
        self.capture.output = self.capture.rows.map(|_| (output.elem_count(), output.dtype()));
    }

    pub(super) fn end_capture(self) -> Self {
        Self { capture: Capture::default(), ..self }
    }

    /// Scales `len` elements of this step up to the largest step, but to no more than `limit` rows.
    fn room(&self, len: usize, limit: usize) -> usize {
        let [rows, most] = self.capture.rows.unwrap_or([1, 1]);
        len.div_ceil(rows).saturating_mul(most.min(limit))
    }

    pub(super) fn next_result(
        &mut self,
        device: &CudaDevice,
        dtype: DType,
        len: usize,
    ) -> Result<Option<Tensor>> {
        if self.capture.output.take_if(|size| *size == (len, dtype)).is_some() {
            return self.output_slot(device, dtype, len).map(Some);
        }
        let bytes = |len: usize| len.saturating_mul(dtype.size_in_bytes());
        let room = self.room(len, MAX_SLOT_ROWS).min(MAX_RESULT_BYTES / bytes(1));
        if len > room || self.capture.total_bytes + bytes(len) > MAX_TOTAL_BYTES {
            return Ok(None);
        }
        self.capture.total_bytes += bytes(len);
        let n = *self.capture.taken.entry((room, dtype)).and_modify(|n| *n += 1).or_default();
        self.slot(device, (Slot::Result { room, n }, dtype), len, room).map(Some)
    }

    /// Words that are uploaded before each launch.
    pub fn input(&mut self, device: &CudaDevice, words: usize) -> Result<Tensor> {
        self.slot(device, (Slot::Input, DType::U32), words, self.room(words, usize::MAX))
    }

    /// Moves a step's result into the arena, if the graph has allocated it and there is a slot for it.
    /// Otherwise the driver keeps one for each graph, and memcheck reports later graphs that get its memory.
    pub fn output(device: &CudaDevice, output: Tensor) -> Result<Tensor> {
        if !super::is_recording() {
            // This is the warm-up run. The copy below may upload the result's strides, and a capture can
            // only reuse an upload that was made before it.
            return output.contiguous();
        }
        let (dtype, len) = (output.dtype(), output.elem_count());
        let is_float = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        if !is_float || Allocation::at(storage_address(&output)?)?.is_some() {
            return Ok(output);
        }
        let slot = if len * dtype.size_in_bytes() > MAX_RESULT_BYTES {
            super::with_recording(device, |own| own.arena.output_slot(device, dtype, len))
                .transpose()?
        } else {
            super::arena_slot(device, dtype, len)?
        };
        let Some(slot) = slot else { return Ok(output) };
        slot.slice_set(&output.contiguous()?.flatten_all()?, 0, 0)?;
        slot.reshape(output.shape())
    }

    fn output_slot(&mut self, device: &CudaDevice, dtype: DType, len: usize) -> Result<Tensor> {
        self.slot(device, (Slot::Output, dtype), len, self.room(len, usize::MAX))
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
