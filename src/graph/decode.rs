//! The public face of [`StepGraphs`]: a forward pass together with its graphs.

use super::StepGraphs;
use crate::cache::{CacheError, Feed, PagedKvCache, SeqId, Step, StepInput};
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
    graphs: StepGraphs,
    forward: Forward<'a>,
}

type Forward<'a> = Box<dyn FnMut(&Step) -> Result<Tensor> + 'a>;

impl std::fmt::Debug for DecodeGraphs<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("DecodeGraphs").field("captures", &self.captures()).finish_non_exhaustive()
    }
}

impl<'a> DecodeGraphs<'a> {
    /// Wraps a forward pass. Nothing is captured yet.
    pub fn new(forward: impl FnMut(&Step) -> Result<Tensor> + 'a) -> Self {
        Self { graphs: StepGraphs::new(Default::default(), None), forward: Box::new(forward) }
    }

    /// Runs batches of more sequences eagerly. The default is 256, and 0 turns graphs off.
    #[must_use]
    pub fn max_batch(mut self, sequences: usize) -> Self {
        self.graphs.limits.batch = sequences;
        self
    }

    /// Runs batches with a longer context eagerly. The default is 131,072 tokens.
    #[must_use]
    pub fn max_context(self, tokens: usize) -> Self {
        let limits = super::GraphLimits { context: tokens, ..self.graphs.limits };
        Self { graphs: StepGraphs::new(limits, None), ..self }
    }

    /// How many graphs have been captured.
    pub fn captures(&self) -> usize {
        self.graphs.captures()
    }

    /// Why some steps run eagerly, if a graph could not be captured. It is also logged, once.
    pub fn warning(&self) -> Option<&str> {
        self.graphs.warning.as_deref()
    }

    /// Begins a step with these tokens, runs the forward pass and commits. If anything fails, the
    /// step is rolled back.
    pub fn step(
        &mut self,
        cache: &mut PagedKvCache,
        batch: &[(SeqId, &[u32])],
    ) -> std::result::Result<Tensor, CacheError> {
        let (output, step) = self.graphs.run(
            cache,
            StepInput::of_tokens(batch),
            Feed::default(),
            &mut self.forward,
        )?;
        let output = if step.is_replayed { output.force_contiguous()? } else { output };
        step.commit();
        Ok(output)
    }
}
