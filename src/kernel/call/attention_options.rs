//! What a caller tells attention, beside its tensors.

use super::{Check, workspace::Workspace};
use candle_core::{Result, Tensor};
use std::ops::Range;

/// The families of CUDA attention kernels, slowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum KernelTier {
    /// f32 arithmetic, for any dtype, head size and strides.
    General,
    /// Tensor cores through `mma.sync`, from sm_80 on.
    Mma,
    /// Tensor cores through `wgmma`, on sm_90.
    Hopper,
}

/// How attention turns products into weights. A sequence's queries are at the end of its context.
///
/// A score is scaled, then capped, and then gets ALiBi and any mask.
#[derive(Clone, Debug)]
pub struct AttentionOptions {
    pub(crate) scale: f32,
    /// If it is absent, attention is causal, except where an op says otherwise.
    pub(crate) causal: Option<bool>,
    pub(crate) window: Option<usize>,
    /// How many keys past its own a query sees, if that doesn't follow from the two above.
    pub(crate) ahead: Option<usize>,
    pub(crate) soft_cap: Option<f32>,
    pub(crate) sinks: Option<Tensor>,
    pub(crate) alibi_slopes: Option<Tensor>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) max_tier: Option<KernelTier>,
}

impl AttentionOptions {
    /// Multiplies each product of a query and a key by `scale`, usually `1 / sqrt(head_dim)`.
    pub fn new(scale: f32) -> Self {
        let (causal, window, ahead, soft_cap, sinks, alibi_slopes, max_tier) = Default::default();
        Self { scale, causal, window, ahead, soft_cap, sinks, alibi_slopes, max_tier }
    }

    /// Whether a query sees no key past its own. By default paged attention is causal, and
    /// [`sdpa_packed`](crate::ops::sdpa_packed) is not. [`sdpa_with`](crate::ops::sdpa_with) goes by its
    /// own argument.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal: Some(causal), ..self }
    }

    /// Lets a query see only the last `keys` keys, its own included. Where attention is not
    /// causal, it sees as far ahead as it does behind.
    #[must_use]
    pub fn sliding_window(self, keys: impl Into<Option<usize>>) -> Self {
        Self { window: keys.into(), ..self }
    }

    /// Replaces each scaled score `s` by `cap * tanh(s / cap)`.
    #[must_use]
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Gives each head one more score, which takes part in the softmax and has no value, as gpt-oss
    /// does. `scores` is `[heads]`, in any floating-point dtype, and is neither scaled nor capped.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// use candle_fused::{AttentionOptions, ops::sdpa_with};
    /// let q = Tensor::zeros((1, 1, 1, 1), DType::F32, &Device::Cpu)?;
    /// let options = AttentionOptions::new(1.).sinks(Tensor::new(&[0f32], &Device::Cpu)?);
    /// let y = sdpa_with(&q, &q, &q.ones_like()?, None, true, &options)?;
    /// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [0.5]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn sinks(self, scores: impl Into<Option<Tensor>>) -> Self {
        Self { sinks: scores.into(), ..self }
    }

    /// Lowers each score by its head's slope times the distance from the query to the key. `slopes` is
    /// `[heads]`, in any floating-point dtype.
    #[must_use]
    pub fn alibi(self, slopes: impl Into<Option<Tensor>>) -> Self {
        Self { alibi_slopes: slopes.into(), ..self }
    }

    /// Rules out the kernels above `tier`, to compare them or to rule one out as a fault's cause.
    #[must_use]
    pub fn max_tier(self, tier: KernelTier) -> Self {
        Self { max_tier: Some(tier), ..self }
    }

    /// The keys that query `token` of `query_len` may see.
    pub(crate) fn visible(
        &self,
        context_len: usize,
        query_len: usize,
        token: usize,
    ) -> Range<usize> {
        let edge = |past_own: usize| {
            (context_len + token + 1).saturating_add(past_own).saturating_sub(query_len)
        };
        let behind = self.window.unwrap_or(usize::MAX);
        edge(0).saturating_sub(behind)..edge(self.keys_ahead()).min(context_len)
    }

    /// How many keys past its own a query sees.
    pub(crate) fn keys_ahead(&self) -> usize {
        self.ahead.unwrap_or(match self.causal {
            Some(false) => self.window.map_or(usize::MAX, |keys| keys.saturating_sub(1)),
            _ => 0,
        })
    }

    pub(super) fn check(&self, check: Check, heads: usize, query: &Tensor) -> Result<()> {
        for (name, tensor) in [("sinks", &self.sinks), ("the ALiBi slopes", &self.alibi_slopes)] {
            let Some(tensor) = tensor else { continue };
            check.shape(name, tensor, &[heads])?;
            check.float(name, tensor)?;
            check.device(name, tensor, query)?;
        }
        check.that(self.scale.is_finite(), "scale", self.scale, "a finite number")?;
        check.that(self.window != Some(0), "the sliding window", 0, "at least 1")?;
        let cap = self.soft_cap.unwrap_or(1.);
        check.that(cap > 0. && cap.is_finite(), "the soft cap", cap, "a positive number")
    }
}

/// The tables that say which queries and cached keys belong to each sequence of a batch.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct PagedBatch<'a> {
    pub(crate) block_tables: &'a Tensor,
    pub(crate) context_lens: &'a Tensor,
    pub(crate) query_starts: Option<&'a Tensor>,
    /// What `query_starts` says, where the host knows it. It saves launches that would be idle.
    pub(crate) known_query_lens: Option<&'a [usize]>,
    /// The pages of the sequences that have several queries, if the host knows and the cache is FP8, or else zero.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) known_prefill_blocks: usize,
    pub(crate) workspace: Option<&'a Workspace>,
    pub(crate) cache_scales: [f32; 2],
}

impl<'a> PagedBatch<'a> {
    /// A batch with one query for each sequence.
    ///
    /// `block_tables` is `[seqs, max_blocks]`, and entries that no query can see are never read.
    /// `context_lens` is `[seqs]`, and counts the queries' own tokens.
    pub fn new(block_tables: &'a Tensor, context_lens: &'a Tensor) -> Self {
        Self {
            block_tables,
            context_lens,
            query_starts: None,
            known_query_lens: None,
            known_prefill_blocks: 0,
            workspace: None,
            cache_scales: [1.; 2],
        }
    }

    /// Gives sequence `s` the queries `starts[s]..starts[s + 1]`. `starts` is `[seqs + 1]`, and
    /// rises from 0 to the number of queries.
    #[must_use]
    pub fn query_starts(self, starts: &'a Tensor) -> Self {
        Self { query_starts: Some(starts), ..self }
    }

    /// What the keys and the values of an FP8 cache were
    /// [divided by](crate::paged::reshape_and_cache_scaled).
    #[must_use]
    pub fn cache_scales(self, scales: [f32; 2]) -> Self {
        Self { cache_scales: scales, ..self }
    }

    /// Takes scratch memory from `workspace`.
    #[must_use]
    pub fn workspace(self, workspace: &'a Workspace) -> Self {
        Self { workspace: Some(workspace), ..self }
    }
}
