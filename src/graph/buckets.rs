//! A graph for each padded batch size. Only one runs at a time, so they share their memory.

use crate::cache::metadata::{Metadata, MetadataShape};
use crate::cache::{CacheError, PagedKvCache, SeqId, Step, Upload, sequences::Input};
use crate::cuda::graph::{self, Arena, Captured};
use crate::parallel::Group;
use candle_core::{CudaDevice, Result, Tensor};
use std::collections::HashMap;

/// The arena is made for batches of up to this many sequences at first, if graphs may have as many.
const USUAL_MAX_BATCH: usize = 256;

/// Powers of two up to 8, and then four sizes to each doubling, at least 8 apart.
fn padded(batch: usize) -> usize {
    let power = batch.next_power_of_two();
    if power <= 8 { power } else { batch.next_multiple_of((power / 8).max(8)) }
}

type Forward<'a> = &'a mut dyn FnMut(&Step) -> Result<Tensor>;

/// Where a step's metadata goes for a graph to read it.
struct Inputs {
    buffer: Tensor,
    metadata: Metadata,
}

impl Inputs {
    fn write(&self, words: &[u32]) -> Result<Metadata> {
        graph::upload(words, &self.buffer).map(|()| self.metadata.clone())
    }
}

pub struct Buckets {
    device: CudaDevice,
    /// The graphs point into this cache, so they run only when it is at hand.
    cache_id: u64,
    max_batch: usize,
    max_context: usize,
    arena: Arena,
    /// `None` for a size that could not be captured.
    by_rows: HashMap<usize, Option<(Captured, Inputs)>>,
}

impl Buckets {
    pub fn new(
        cache: &PagedKvCache,
        device: &CudaDevice,
        max_batch: usize,
        max_context: usize,
    ) -> Self {
        let (device, cache_id, arena) = (device.clone(), cache.sequences.id, Arena::default());
        Self { device, cache_id, max_batch, max_context, arena, by_rows: HashMap::new() }
    }

    pub fn captures(&self) -> usize {
        self.by_rows.values().flatten().count()
    }

    pub fn check_cache(&self, cache: &PagedKvCache) -> std::result::Result<(), CacheError> {
        let other = || "these DecodeGraphs were captured with another cache".into();
        (cache.sequences.id == self.cache_id)
            .then_some(())
            .ok_or_else(|| CacheError::Invalid(other()))
    }

    /// Has the next [`prepare`](Self::prepare) capture on all ranks or on none, as capturing runs their sums.
    pub fn agree(&mut self, group: &Group, batch: usize) -> Result<()> {
        let rows = padded(batch);
        let is_ready =
            matches!(self.by_rows.get(&rows), Some(Some((captured, _))) if captured.is_intact());
        if group.least(is_ready.into())? == 0 {
            self.by_rows.remove(&rows);
        }
        Ok(())
    }

    /// Makes sure of a graph for this many sequences, unless that has been given up.
    pub fn prepare(
        &mut self,
        cache: &mut PagedKvCache,
        batch: usize,
        forward: Forward,
    ) -> std::result::Result<(), CacheError> {
        let rows = padded(batch);
        match self.by_rows.get(&rows) {
            Some(None) => return Ok(()),
            Some(Some((captured, _))) if captured.is_intact() => return Ok(()),
            _ => self.by_rows.remove(&rows),
        };
        let (windows, device) = (&cache.sequences.windows, &self.device);
        // A sequence can be longer than the pool only if it gives blocks back.
        let longest = if windows.contains(&None) { cache.usage().total_blocks } else { usize::MAX };
        let pages = self.max_context.div_ceil(cache.block_size()).min(longest);
        let (groups, has_states) = (windows.len(), cache.sequences.states.is_some());
        let shape = MetadataShape { tokens: rows, seqs: rows, pages, groups, has_states };

        // Sizes beyond the usual get room for a doubling.
        let largest = self.max_batch.min(USUAL_MAX_BATCH).max(rows).next_power_of_two();
        self.arena.begin_step(rows, largest);
        let buffer = self.arena.input(device, shape.words())?;
        let inputs = Inputs { metadata: shape.views(&buffer)?, buffer };
        let step = cache.begin_padding(Upload { rows, write: &|words| inputs.write(words) })?;
        let body = &mut || Arena::output(device, forward(&step)?);
        let captured = Captured::new(device, &mut self.arena, body)?;
        self.by_rows.insert(rows, Some((captured, inputs)));
        Ok(())
    }

    /// From now on, such batches run eagerly.
    pub fn give_up(&mut self, batch: usize) {
        self.by_rows.insert(padded(batch), None);
    }

    /// Runs a [prepared](Self::prepare) step, if it has a graph.
    pub fn replay(
        &self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
        detach: fn(&Tensor) -> Result<Tensor>,
    ) -> std::result::Result<Option<Tensor>, CacheError> {
        let rows = padded(batch.len());
        let Some(Some((captured, inputs))) = self.by_rows.get(&rows) else { return Ok(None) };
        let shape = captured.output().dims();
        if shape.first() != Some(&rows) {
            return Err(CacheError::Invalid(format!(
                "the forward pass returned {shape:?}, expected a row for each of {rows} sequences"
            )));
        }
        let upload = Upload { rows, write: &|words| inputs.write(words) };
        let step = cache.begin(Input::of_tokens(batch), Some(upload))?;
        let output = detach(&captured.launch()?.narrow(0, 0, batch.len())?)?;
        step.commit();
        Ok(Some(output))
    }
}
