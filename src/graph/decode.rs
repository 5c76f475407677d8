//! Choosing between a graph and an eager pass for each of a model's steps.

#[cfg(feature = "cuda")]
use super::buckets::{Buckets, Replay, padded};
#[cfg(feature = "cuda")]
use crate::cache::metadata::Padding;
use crate::cache::{CacheError, PagedKvCache, SeqId, Step};
use crate::parallel::Group;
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

/// The graphs of a [`DecodeGraphs`] without its forward pass, so that one owner can hold the model too.
#[derive(Default)]
pub struct Suspended(#[cfg(feature = "cuda")] Option<Buckets>);

/// Steps with proposals get graphs up to these tokens, in all and of one sequence. Larger ones take so
/// long that the host keeps up.
#[cfg(feature = "cuda")]
const MAX_VERIFIED: Padding = Padding { tokens: 64, longest: 8 };

pub type Batch<'a> = [(SeqId, &'a [u32])];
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

    /// On CUDA, captures every size of decode step, and of those with proposals if it `verifies`, as far
    /// as that works.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(crate) fn capture_all(&mut self, cache: &mut PagedKvCache, verifies: bool) -> Result<()> {
        #[cfg(feature = "cuda")]
        for padding in self.sizes(verifies) {
            if self.prepare(cache, padding)?.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Trades its graphs for `other`, which are of the same forward pass and limits.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(crate) fn swap(&mut self, other: &mut Suspended) {
        #[cfg(feature = "cuda")]
        std::mem::swap(&mut self.buckets, &mut other.0);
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

    /// The same, with no copy of a graph's result. The next step may overwrite it.
    pub(crate) fn step_in_place(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &Batch,
    ) -> std::result::Result<Tensor, CacheError> {
        self.step_with(cache, batch, |output| Ok(output.clone()))
    }

    /// `detach` gets a graph's own result, which the next step overwrites.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    fn step_with(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
        detach: fn(&Tensor) -> Result<Tensor>,
    ) -> std::result::Result<Tensor, CacheError> {
        #[cfg(feature = "cuda")]
        if let Some(padding) = self.padding_for(cache, batch).filter(|padding| padding.longest == 1)
        {
            match self.prepare(cache, padding)? {
                Ok(Some(buckets)) => {
                    let (output, step) = buckets
                        .replay(cache, Replay { padding, batch, rows: None, tokens: None })?;
                    let output = detach(&output)?;
                    step.commit();
                    return Ok(output);
                }
                Ok(None) => {}
                Err(failure) => {
                    // If this fails too, the fault is not the graph's.
                    let output = run_eagerly(cache, batch, &mut self.forward)?;
                    self.give_up(padding, &failure);
                    return Ok(output);
                }
            }
        }
        run_eagerly(cache, batch, &mut self.forward)
    }

    /// [`step_in_place`](Self::step_in_place), where a few tokens of a sequence are worth a graph too.
    pub(crate) fn short_step(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &Batch,
    ) -> std::result::Result<Tensor, CacheError> {
        if batch.iter().all(|(_, tokens)| tokens.len() == 1) {
            return self.step_in_place(cache, batch);
        }
        let last_tokens = batch.iter().scan(0, |end, (_, tokens)| {
            *end += tokens.len() as u32;
            Some(*end - 1)
        });
        let (output, step) = self.verify(cache, batch, &Vec::from_iter(last_tokens))?;
        step.commit();
        Ok(output)
    }

    /// Runs a step in which some sequences have proposals, and leaves it open. The result has a row for
    /// each token of `rows`, and the next step may overwrite it.
    pub(crate) fn verify<'c>(
        &mut self,
        cache: &'c mut PagedKvCache,
        batch: &Batch,
        rows: &[u32],
    ) -> std::result::Result<(Tensor, Step<'c>), CacheError> {
        #[cfg(feature = "cuda")]
        if let Some(padding) = self.padding_for(cache, batch) {
            match self.prepare(cache, padding)? {
                Ok(Some(buckets)) => {
                    return buckets
                        .replay(cache, Replay { padding, batch, rows: Some(rows), tokens: None });
                }
                Ok(None) => {}
                Err(failure) => self.give_up(padding, &failure),
            }
        }
        let step = cache.begin_token_step(batch)?.for_engine(rows, Vec::new())?;
        Ok(((self.forward)(&step)?, step))
    }
}

#[cfg(feature = "cuda")]
impl DecodeGraphs<'_> {
    /// The size of the graph for a batch, if it should have one.
    fn padding_for(&self, cache: &PagedKvCache, batch: &Batch) -> Option<Padding> {
        let fits = |&(seq, tokens): &(SeqId, &[u32])| {
            (1..=MAX_VERIFIED.longest).contains(&tokens.len())
                && cache.sequence_len(seq).is_ok_and(|len| len + tokens.len() <= self.max_context)
        };
        let applies = cache.device().is_cuda() && (1..=self.max_batch).contains(&batch.len());
        (applies && batch.iter().all(fits)).then_some(())?;
        let tokens: usize = batch.iter().map(|(_, tokens)| tokens.len()).sum();
        if tokens == batch.len() { Some(plain_size(tokens)) } else { verified_size(tokens) }
    }

    /// All that [`padding_for`](Self::padding_for) can give, in an order that the ranks share.
    fn sizes(&self, verifies: bool) -> Vec<Padding> {
        let most = if verifies { self.max_batch.saturating_mul(MAX_VERIFIED.longest) } else { 0 };
        let verified = (1..=most).map_while(verified_size);
        let mut sizes = Vec::from_iter((1..=self.max_batch).map(plain_size).chain(verified));
        sizes.dedup();
        sizes
    }

    /// The graphs, if they have one of this size. The inner error is a capture's, which an eager step
    /// can make up for.
    fn prepare(
        &mut self,
        cache: &mut PagedKvCache,
        padding: Padding,
    ) -> std::result::Result<std::result::Result<Option<&Buckets>, CacheError>, CacheError> {
        let device = cache.device().as_cuda_device()?;
        let new = || Buckets::new(cache, device, self.max_batch, self.max_context);
        let buckets = self.buckets.get_or_insert_with(new);
        buckets.check_cache(cache)?;
        self.group.iter().try_for_each(|group| buckets.agree(group, padding))?;
        match buckets.prepare(cache, padding, &mut self.forward) {
            Err(failure) if self.group.is_some() => Err(in_a_group(&failure).into()),
            outcome => Ok(outcome.map(|has_graph| has_graph.then_some(&*buckets))),
        }
    }

    fn give_up(&mut self, padding: Padding, failure: &CacheError) {
        self.buckets.iter_mut().for_each(|buckets| buckets.give_up(padding));
        self.warning.get_or_insert_with(|| warn(failure));
    }

    /// Whether [`launch`](Self::launch) takes this decode step.
    pub(crate) fn is_ready(&self, cache: &PagedKvCache, batch: &Batch) -> bool {
        let size = self.buckets.as_ref().zip(self.padding_for(cache, batch));
        size.is_some_and(|(buckets, padding)| buckets.is_ready(padding))
    }

    /// Launches a decode step on tokens that are still on the device, as the first column of `tokens`.
    /// It leaves the step open.
    pub(crate) fn launch<'c>(
        &self,
        cache: &'c mut PagedKvCache,
        batch: &Batch,
        tokens: &Tensor,
    ) -> std::result::Result<(Tensor, Step<'c>), CacheError> {
        let size = self.buckets.as_ref().zip(self.padding_for(cache, batch));
        let (buckets, padding) =
            candle_core::Context::context(size, "internal error: a step has no graph")?;
        buckets.replay(cache, Replay { padding, batch, rows: None, tokens: Some(tokens) })
    }
}

#[cfg(feature = "cuda")]
fn plain_size(sequences: usize) -> Padding {
    Padding { tokens: padded(sequences), longest: 1 }
}

#[cfg(feature = "cuda")]
fn verified_size(tokens: usize) -> Option<Padding> {
    // Fewer tokens would be no faster, and take more captures.
    let tokens = padded(tokens).max(MAX_VERIFIED.longest);
    (tokens <= MAX_VERIFIED.tokens).then_some(Padding { tokens, ..MAX_VERIFIED })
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
