//! CUDA graphs: record a run of launches once, and replay it without the host in between.

use crate::cache::{CacheError, PagedKvCache, SeqId, Step};
#[cfg(feature = "cuda")]
use crate::cuda::graph::Captured;
use candle_core::{Device, Result, Tensor};

/// Any work on fixed tensors, captured once. For a model's decode step, see [`DecodeGraphs`].
///
/// The work sees what its tensors hold at each replay, so change them in place. It must not wait for
/// the device or read from it, and whatever it computes on the host is fixed at capture. On any
/// device but CUDA it simply runs each time.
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
    captured: Option<Captured>,
    /// Kept even once it is captured: it owns or borrows what the graph points to.
    work: Box<dyn FnMut() -> Result<Tensor> + 'a>,
}

impl<'a> Graph<'a> {
    /// On CUDA, runs `work` twice. If it can't be captured, the error says why, and the device
    /// stays usable.
    pub fn capture(device: &Device, work: impl FnMut() -> Result<Tensor> + 'a) -> Result<Self> {
        match (device, Box::new(work)) {
            #[cfg(feature = "cuda")]
            (Device::Cuda(device), mut work) => {
                Ok(Self { captured: Some(Captured::new(device, &mut work)?), work })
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
        if let Some(captured) = &self.captured {
            return captured.launch().cloned();
        }
        (self.work)()
    }
}

/// A model's forward pass, replayed from a CUDA graph whenever every sequence has one new token.
///
/// Batches are padded to a few sizes, each captured when it first comes up. Tokens, positions, slots,
/// tables and lengths are refreshed in place, so a context grows without a new capture. Any other
/// step, and any step on another device, runs the same code eagerly.
///
/// The forward pass takes all that changes from its [`Step`], follows the rules of [`Graph`], and
/// returns one row for each sequence. A step may run it more than once. One `DecodeGraphs` serves one
/// cache, on the thread that made it.
///
/// ```
/// # use candle_core::{DType, Device};
/// use candle_fused::{CacheConfig, DecodeGraphs, PagedKvCache};
/// let mut cache = PagedKvCache::new(CacheConfig::gqa(1, 1, 64).num_blocks(4), DType::F32, &Device::Cpu)?;
/// let mut graphs = DecodeGraphs::new(|step| step.last_tokens(step.token_ids()?)); // or model.forward(step)
/// let seq = cache.add_sequence();
/// assert_eq!(graphs.step(&mut cache, &[(seq, &[5, 6, 7])])?.to_vec1::<u32>()?, [7]);
/// assert_eq!(graphs.step(&mut cache, &[(seq, &[8])])?.to_vec1::<u32>()?, [8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct DecodeGraphs<'a> {
    #[cfg(feature = "cuda")]
    buckets: Option<buckets::Buckets>,
    forward: Forward<'a>,
    max_batch: usize,
    max_context: usize,
}

type Forward<'a> = Box<dyn FnMut(&Step) -> Result<Tensor> + 'a>;

impl<'a> DecodeGraphs<'a> {
    /// Wraps a forward pass. Nothing is captured yet.
    pub fn new(forward: impl FnMut(&Step) -> Result<Tensor> + 'a) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            buckets: None,
            forward: Box::new(forward),
            max_batch: 256,
            max_context: 1 << 17,
        }
    }

    /// Runs batches of more sequences eagerly. The default is 256, and 0 turns graphs off.
    #[must_use]
    pub fn max_batch(self, sequences: usize) -> Self {
        Self { max_batch: sequences, ..self }
    }

    /// Runs batches with a longer context eagerly. The default is 131,072 tokens.
    #[must_use]
    pub fn max_context(self, tokens: usize) -> Self {
        Self { max_context: tokens, ..self }
    }

    /// How many graphs have been captured.
    pub fn captures(&self) -> usize {
        #[cfg(feature = "cuda")]
        if let Some(buckets) = &self.buckets {
            return buckets.captures();
        }
        0
    }

    /// Begins a step with these tokens, runs the forward pass and commits. If anything fails, the
    /// step is rolled back.
    pub fn step(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
    ) -> std::result::Result<Tensor, CacheError> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = cache.device().clone() {
            let decodes = |&(seq, tokens): &(SeqId, &[u32])| {
                tokens.len() == 1 && cache.sequence_len(seq).is_ok_and(|len| len < self.max_context)
            };
            if (1..=self.max_batch).contains(&batch.len()) && batch.iter().all(decodes) {
                let buckets =
                    self.buckets.get_or_insert_with(|| buckets::Buckets::new(cache, device));
                return buckets.step(cache, batch, self.max_context, &mut self.forward);
            }
        }
        let step = cache.begin_token_step(batch)?;
        let output = (self.forward)(&step)?;
        step.commit();
        Ok(output)
    }
}

#[cfg(feature = "cuda")]
mod buckets {
    use super::*;
    use crate::cache::metadata::{Metadata, MetadataShape};
    use crate::cache::{Upload, sequences::Input};
    use candle_core::{CudaDevice, DType};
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
            forward: &mut Forward,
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
                    let shape = MetadataShape { tokens: rows, seqs: rows, pages };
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
            let step =
                cache.begin(Input::of_tokens(batch), Some(Upload { rows, write: &write }))?;
            let output = match &mut bucket.captured {
                Some(captured) => captured.launch()?,
                empty => {
                    empty.insert(Captured::new(&self.device, &mut || forward(&step))?).output()
                }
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
}

/// Lets a CUDA device's memory pool keep what tensors free. On other devices this does nothing.
///
/// By default the pool returns memory to the driver each time that the host waits, as it does for
/// every sampled token, and then pays to get it back. This affects the whole process's use of the GPU.
pub fn keep_freed_memory(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::cuda::graph::keep_freed_memory(device),
        _ => Ok(()),
    }
}
