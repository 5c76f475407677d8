//! A graph for each padded batch size, with the buffer that its steps' metadata is written into.

use crate::cache::metadata::{Metadata, MetadataShape};
use crate::cache::{CacheError, PagedKvCache, SeqId, Step, Upload, sequences::Input};
use crate::cuda::graph::Captured;
use candle_core::{CudaDevice, DType, Result, Tensor};
use std::collections::{HashMap, hash_map::Entry};

/// Powers of two up to 8, and then four sizes to each doubling, at least 8 apart.
fn padded(batch: usize) -> usize {
    let power = batch.next_power_of_two();
    if power <= 8 { power } else { batch.next_multiple_of((power / 8).max(8)) }
}

struct Bucket {
    captured: Option<Captured>,
    buffer: Tensor,
    metadata: Metadata,
    pages: usize,
}

pub struct Buckets {
    device: CudaDevice,
    /// The graphs point into this cache, so they run only when it is at hand.
    cache_id: u64,
    by_rows: HashMap<usize, Bucket>,
}

impl Buckets {
    pub fn new(cache: &PagedKvCache, device: CudaDevice) -> Self {
        Self { device, cache_id: cache.sequences.id, by_rows: HashMap::new() }
    }

    pub fn captures(&self) -> usize {
        self.by_rows.values().filter(|bucket| bucket.captured.is_some()).count()
    }

    pub fn step(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
        max_context: usize,
        forward: &mut dyn FnMut(&Step) -> Result<Tensor>,
    ) -> std::result::Result<Tensor, CacheError> {
        if cache.sequences.id != self.cache_id {
            return Err(CacheError::Invalid(
                "these DecodeGraphs were captured with another cache".into(),
            ));
        }
        let rows = padded(batch.len());
        let pages = max_context.div_ceil(cache.block_size()).min(cache.usage().total_blocks);
        let bucket = match self.by_rows.entry(rows) {
            Entry::Occupied(entry) if entry.get().pages == pages => entry.into_mut(),
            entry => {
                let shape = MetadataShape {
                    tokens: rows,
                    seqs: rows,
                    pages,
                    groups: cache.sequences.windows.len(),
                };
                let buffer = Tensor::zeros(shape.words(), DType::U32, cache.device())?;
                entry
                    .insert_entry(Bucket {
                        captured: None,
                        metadata: shape.views(&buffer)?,
                        buffer,
                        pages,
                    })
                    .into_mut()
            }
        };
        let write = |words: &[u32]| {
            crate::cuda::graph::upload(words, &bucket.buffer).map(|()| bucket.metadata.clone())
        };
        let step = cache.begin(Input::of_tokens(batch), Some(Upload { rows, write: &write }))?;
        let output = match &mut bucket.captured {
            Some(captured) => captured.launch()?,
            empty => empty.insert(Captured::new(&self.device, &mut || forward(&step))?).output(),
        };
        if output.dims().first() != Some(&rows) {
            let shape = output.dims();
            return Err(CacheError::Invalid(format!(
                "the forward pass returned {shape:?}, expected a row for each of {rows} sequences"
            )));
        }
        let output = output.narrow(0, 0, batch.len())?.force_contiguous()?;
        step.commit();
        Ok(output)
    }
}
