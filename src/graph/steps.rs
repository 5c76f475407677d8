//! Runs a step from a CUDA graph where one applies, and otherwise eagerly.

#[cfg(feature = "cuda")]
use super::buckets::{Buckets, Size};
use crate::cache::{CacheError, DraftPass, Feed, PagedKvCache, Step, StepInput};
use crate::parallel::Group;
use candle_core::Tensor;

pub type Forward<'a> = &'a mut dyn FnMut(&Step) -> candle_core::Result<Tensor>;
type Result<T> = std::result::Result<T, CacheError>;

/// Steps beyond these run eagerly.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct GraphLimits {
    pub batch: usize,
    pub context: usize,
    /// Whether a sequence may have a few tokens in a graph, as it does with proposals.
    pub few_tokens_each: bool,
    /// The built-in drafter's usual pass, and the most sequences in it. They say which of its graphs to capture ahead.
    pub drafts: Option<(DraftPass, usize)>,
}

impl Default for GraphLimits {
    fn default() -> Self {
        Self { batch: 256, context: 1 << 17, few_tokens_each: false, drafts: None }
    }
}

/// Graphs that may be captured before any step needs them.
#[derive(Clone, Copy, PartialEq)]
pub enum Sizes {
    All,
    /// Those for one short sequence with proposals.
    LoneProposals,
}

/// The graphs of one forward pass on one cache.
pub struct StepGraphs {
    #[cfg(feature = "cuda")]
    buckets: Option<Buckets>,
    pub limits: GraphLimits,
    /// The ranks that the forward pass sums over, each of which takes the same steps.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    group: Option<Group>,
    pub warning: Option<String>,
}

impl StepGraphs {
    pub fn new(limits: GraphLimits, group: Option<Group>) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            buckets: None,
            limits,
            group,
            warning: None,
        }
    }

    pub fn captures(&self) -> usize {
        #[cfg(feature = "cuda")]
        if let Some(buckets) = &self.buckets {
            return buckets.captures();
        }
        0
    }

    /// Begins a step and runs it, and leaves the commit to the caller.
    pub fn run<'c>(
        &mut self,
        cache: &'c mut PagedKvCache,
        input: StepInput,
        feed: Feed,
        forward: Forward,
    ) -> Result<(Tensor, Step<'c>)> {
        #[cfg(feature = "cuda")]
        let mut failed_capture = None;
        #[cfg(feature = "cuda")]
        if let Some(size) = Size::of(cache, &input, self.limits) {
            match self.prepare(cache, size, forward)? {
                Ok(Some(buckets)) => return buckets.replay(cache, size, input, feed),
                Ok(None) => {}
                Err(failure) => failed_capture = Some((size, failure)),
            }
        }
        let step = cache.begin_fed(input, feed, None)?;
        let output = forward(&step)?;
        // Only now is it clear that the capture was at fault, and not the forward pass.
        #[cfg(feature = "cuda")]
        if let Some((size, failure)) = failed_capture {
            self.give_up(size, &failure);
        }
        Ok((output, step))
    }
}

#[cfg(feature = "cuda")]
impl StepGraphs {
    /// Captures these sizes, until one fails.
    pub fn capture(
        &mut self,
        cache: &mut PagedKvCache,
        sizes: Sizes,
        forward: Forward,
    ) -> Result<()> {
        for size in Size::list(sizes, self.limits) {
            if self.prepare(cache, size, forward)?.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Whether this step's graph has been captured, or `None` if it runs eagerly.
    pub fn is_ready(&self, cache: &PagedKvCache, input: &StepInput) -> Option<bool> {
        let size = Size::of(cache, input, self.limits)?;
        Some(self.buckets.as_ref().is_some_and(|buckets| buckets.is_ready(size)))
    }

    /// The graphs, if they have one of this size. The inner error is a capture's, which an eager step
    /// can make up for.
    fn prepare(
        &mut self,
        cache: &mut PagedKvCache,
        size: Size,
        forward: Forward,
    ) -> Result<Result<Option<&Buckets>>> {
        let device = cache.device().as_cuda_device()?;
        let buckets = self.buckets.get_or_insert_with(|| Buckets::new(cache, device, self.limits));
        buckets.check_cache(cache)?;
        self.group.iter().try_for_each(|group| buckets.agree(group, size))?;
        match buckets.prepare(cache, size, forward) {
            // The other ranks may be in the middle of their capture, so this one cannot do without.
            Err(failure) if self.group.is_some() => Err(CacheError::Invalid(format!(
                "a split model needs all of its CUDA graphs, unless they are turned off: {failure}"
            ))),
            outcome => Ok(outcome.map(|has_graph| has_graph.then_some(&*buckets))),
        }
    }

    fn give_up(&mut self, size: Size, failure: &CacheError) {
        self.buckets.iter_mut().for_each(|buckets| buckets.give_up(size));
        self.warning.get_or_insert_with(|| {
            // A backtrace may follow the first line.
            let failure = failure.to_string();
            let cause = failure.lines().next().unwrap_or_default();
            let warning =
                format!("some decode steps run without a CUDA graph, and so more slowly ({cause})");
            tracing::warn!("{warning}");
            warning
        });
    }
}
