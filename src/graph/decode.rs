//! Choosing between a graph and an eager pass for each of a model's steps.

#[cfg(feature = "cuda")]
use super::buckets::Buckets;
use crate::cache::{CacheError, PagedKvCache, SeqId, Step};
use crate::parallel::Group;
#[cfg(feature = "cuda")]
use candle_core::Device;
use candle_core::{Result, Tensor};

/// A model's forward pass, replayed from a CUDA graph whenever every sequence has one new token.
///
/// Batches are padded to a few sizes, each captured on padding alone when it first comes up. Tokens, positions, slots,
/// tables and lengths are refreshed in place, so a context grows without a new capture. Any other
/// step, and any step on another device, runs the same code eagerly.
///
/// The forward pass takes all that changes from its [`Step`], follows the rules of [`Graph`](crate::Graph), and
/// returns one row for each sequence. If a size cannot be captured, it runs eagerly: see
/// [`warning`](Self::warning). One `DecodeGraphs` serves one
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
pub struct DecodeGraphs<'a> {
    #[cfg(feature = "cuda")]
    buckets: Option<Buckets>,
    forward: Forward<'a>,
    max_batch: usize,
    max_context: usize,
    warning: Option<String>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    group: Option<Group>,
}

type Forward<'a> = Box<dyn FnMut(&Step) -> Result<Tensor> + 'a>;

impl std::fmt::Debug for DecodeGraphs<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("DecodeGraphs")
            .field("max_batch", &self.max_batch)
            .field("max_context", &self.max_context)
            .field("captures", &self.captures())
            .finish_non_exhaustive()
    }
}

impl<'a> DecodeGraphs<'a> {
    /// Wraps a forward pass. Nothing is captured yet.
    pub fn new(forward: impl FnMut(&Step) -> Result<Tensor> + 'a) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            buckets: None,
            forward: Box::new(forward),
            max_batch: 256,
            max_context: 1 << 17,
            warning: None,
            group: None,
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
        Self {
            #[cfg(feature = "cuda")]
            buckets: None,
            max_context: tokens,
            ..self
        }
    }

    /// For a forward pass that sums over these ranks, each of which takes the same steps.
    pub(crate) fn in_group(self, group: Option<Group>) -> Self {
        Self { group, ..self }
    }

    /// How many graphs have been captured.
    pub fn captures(&self) -> usize {
        #[cfg(feature = "cuda")]
        if let Some(buckets) = &self.buckets {
            return buckets.captures();
        }
        0
    }

    /// Why some steps run eagerly, if a graph could not be captured. It is also logged, once.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// Begins a step with these tokens, runs the forward pass and commits. If anything fails, the
    /// step is rolled back.
    pub fn step(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
    ) -> std::result::Result<Tensor, CacheError> {
        self.step_with(cache, batch, Tensor::force_contiguous)
    }

    /// `detach` gets a graph's own result, which the next step overwrites.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(crate) fn step_with(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
        detach: fn(&Tensor) -> Result<Tensor>,
    ) -> std::result::Result<Tensor, CacheError> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = cache.device().clone() {
            let decodes = |&(seq, tokens): &(SeqId, &[u32])| {
                tokens.len() == 1 && cache.sequence_len(seq).is_ok_and(|len| len < self.max_context)
            };
            if (1..=self.max_batch).contains(&batch.len()) && batch.iter().all(decodes) {
                let new = || Buckets::new(cache, &device, self.max_batch, self.max_context);
                let buckets = self.buckets.get_or_insert_with(new);
                buckets.check_cache(cache)?;
                self.group.iter().try_for_each(|group| buckets.agree(group, batch.len()))?;
                if let Err(failure) = buckets.prepare(cache, batch.len(), &mut self.forward) {
                    if self.group.is_some() {
                        return Err(in_a_group(&failure).into());
                    }
                    // If this fails too, the fault is not the graph's.
                    let output = run_eagerly(cache, batch, &mut self.forward)?;
                    buckets.give_up(batch.len());
                    self.warning.get_or_insert_with(|| warn(&failure));
                    return Ok(output);
                }
                if let Some(output) = buckets.replay(cache, batch, detach)? {
                    return Ok(output);
                }
            }
        }
        run_eagerly(cache, batch, &mut self.forward)
    }

    /// Captures every size that will be used, as far as that works.
    #[cfg(feature = "cuda")]
    pub(crate) fn capture_all(&mut self, cache: &mut PagedKvCache) -> Result<()> {
        let device = cache.device().as_cuda_device()?;
        let buckets = Buckets::new(cache, device, self.max_batch, self.max_context);
        let buckets = self.buckets.insert(buckets);
        for batch in 1..=self.max_batch {
            self.group.iter().try_for_each(|group| buckets.agree(group, batch))?;
            if let Err(failure) = buckets.prepare(cache, batch, &mut self.forward) {
                return self.group.as_ref().map_or(Ok(()), |_| Err(in_a_group(&failure)));
            }
        }
        Ok(())
    }
}

/// The other ranks may be in the middle of their capture, so this one cannot do without.
#[cfg(feature = "cuda")]
fn in_a_group(failure: &CacheError) -> candle_core::Error {
    candle_core::Error::Msg(format!(
        "a split model needs all of its CUDA graphs, unless they are turned off: {failure}"
    ))
}

fn run_eagerly(
    cache: &mut PagedKvCache,
    batch: &[(SeqId, &[u32])],
    forward: &mut Forward,
) -> std::result::Result<Tensor, CacheError> {
    let step = cache.begin_token_step(batch)?;
    let output = forward(&step)?;
    step.commit();
    Ok(output)
}

#[cfg(feature = "cuda")]
fn warn(failure: &CacheError) -> String {
    // A backtrace may follow.
    let failure = failure.to_string();
    let cause = failure.lines().next().unwrap_or_default();
    let warning =
        format!("some decode steps run without a CUDA graph, and so more slowly ({cause})");
    tracing::warn!("{warning}");
    warning
}
