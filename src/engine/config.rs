//! An engine's settings, and the size of its cache.

use super::{Model, ModelInfo, text_stream::Tokenizer};
use crate::DecodeGraphs;
use crate::cache::{CacheConfig, MIN_STATES, PagedKvCache};
use crate::graph::Suspended;
use crate::kernel::call::invariance;
use candle_core::{DType, Device, Result, bail};

/// The most that a cache on the CPU takes by default.
const HOST_CACHE_BYTES: usize = 2 << 30;
/// Recurrent states that are kept for each sequence: one in its prompt, and one in its answer.
const SAVED_STATES: usize = 2;
/// Larger steps run eagerly.
pub(super) const MAX_GRAPH_BATCH: usize = 256;
pub(super) const MAX_GRAPH_CONTEXT: usize = 1 << 17;

/// How an [`Engine`](super::Engine) batches, and how large its cache is.
///
/// By default the cache takes what a GPU has free beside the largest step, which is measured, or on the
/// CPU half of the available memory, up to 2 GiB. It never takes more than its sequences could fill. Recurrent states get half of that,
/// and more if the blocks have no use for it.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    num_blocks: Option<usize>,
    block_size: Option<usize>,
    pub(super) cache_dtype: Option<DType>,
    lengths: Vec<usize>,
    max_batch_tokens: Option<usize>,
    pub(super) max_sequences: usize,
    pub(super) graphs: bool,
    capture_ahead: bool,
    pub(super) batch_invariant: bool,
    pub(super) has_drafter: bool,
    pub(super) always_draft: bool,
    pub(super) tokenizer: Option<Tokenizer>,
}

/// What other ranks need of it. Deriving this on the type itself would make it public.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(remote = "EngineConfig")]
pub(super) struct SentConfig {
    num_blocks: Option<usize>,
    block_size: Option<usize>,
    #[serde(skip)]
    cache_dtype: Option<DType>,
    lengths: Vec<usize>,
    max_batch_tokens: Option<usize>,
    max_sequences: usize,
    graphs: bool,
    capture_ahead: bool,
    batch_invariant: bool,
    has_drafter: bool,
    always_draft: bool,
    #[serde(skip)]
    tokenizer: Option<Tokenizer>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        let (num_blocks, block_size, lengths, max_batch_tokens, tokenizer) = Default::default();
        Self {
            num_blocks,
            block_size,
            cache_dtype: None,
            lengths,
            max_batch_tokens,
            max_sequences: 256,
            graphs: true,
            capture_ahead: false,
            batch_invariant: false,
            has_drafter: false,
            always_draft: false,
            tokenizer,
        }
    }
}

impl EngineConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives events their text, and lets requests have stop strings.
    #[cfg(feature = "models")]
    #[must_use]
    pub fn tokenizer(self, tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: Some(tokenizer.clone()), ..self }
    }

    /// Sets the cache's size in blocks.
    #[must_use]
    pub fn num_blocks(self, blocks: impl Into<Option<usize>>) -> Self {
        Self { num_blocks: blocks.into(), ..self }
    }

    /// Sets the tokens in a block. The default is that of the model's `CacheConfig`.
    #[must_use]
    pub fn block_size(self, tokens: usize) -> Self {
        Self { block_size: Some(tokens), ..self }
    }

    /// Stores keys and values in another dtype than the model's. `F8E4M3` holds twice the tokens of
    /// a 16-bit one.
    #[must_use]
    pub fn cache_dtype(self, dtype: impl Into<Option<DType>>) -> Self {
        Self { cache_dtype: dtype.into(), ..self }
    }

    /// Sizes the cache for sequences of these lengths, for work that is known in advance. They run
    /// together as far as the default size allows, and the longest fits if any memory can hold it.
    #[must_use]
    pub fn room_for(self, lengths: Vec<usize>) -> Self {
        Self { lengths, ..self }
    }

    /// The most tokens in one step; longer prompts go in chunks. The default is 512 on the CPU, and
    /// else 4096.
    #[must_use]
    pub fn max_batch_tokens(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { max_batch_tokens: tokens.into(), ..self }
    }

    /// Runs at most this many requests at once, and at least one. The default is 256.
    #[must_use]
    pub fn max_sequences(self, sequences: usize) -> Self {
        Self { max_sequences: sequences.max(1), ..self }
    }

    /// Whether decode steps on CUDA are replayed from graphs. By default they are.
    #[must_use]
    pub fn graphs(self, replay: bool) -> Self {
        Self { graphs: replay, ..self }
    }

    /// Captures the model's graph of every size while the engine is made, as suits a server. By default
    /// each is captured when it first comes up, which holds up that step.
    #[must_use]
    pub fn capture_ahead(self, wanted: bool) -> Self {
        Self { capture_ahead: wanted, ..self }
    }

    /// Runs the model [batch-invariantly](crate::batch_invariant), so that a request's tokens and
    /// log-probabilities are the same bits however it is served.
    #[must_use]
    pub fn batch_invariant(self, wanted: bool) -> Self {
        Self { batch_invariant: wanted, ..self }
    }

    /// Asks the [drafter](super::Engine::with_drafter) at every decode step, even where that loses
    /// time. Steps then don't depend on the clock.
    #[must_use]
    pub fn always_draft(self, always: bool) -> Self {
        Self { always_draft: always, ..self }
    }

    pub(super) fn batch_tokens(&self, device: &Device) -> usize {
        self.max_batch_tokens.unwrap_or(if device.is_cpu() { 512 } else { 4096 })
    }

    pub(super) fn graphs_for<'a>(
        &self,
        model: &'a dyn Model,
        info: &ModelInfo,
    ) -> DecodeGraphs<'a> {
        DecodeGraphs::new(|step| model.forward(step))
            .max_batch(if self.graphs { self.max_sequences.min(MAX_GRAPH_BATCH) } else { 0 })
            .max_context(info.context.min(MAX_GRAPH_CONTEXT))
            .in_group(info.group.clone())
    }

    /// The graphs that an engine starts with, for [`graphs_for`](Self::graphs_for).
    pub(super) fn first_graphs(
        &self,
        model: &dyn Model,
        info: &ModelInfo,
        cache: &mut PagedKvCache,
    ) -> Result<Suspended> {
        let (mut graphs, mut first) = (self.graphs_for(model, info), Suspended::default());
        if self.capture_ahead && info.device.is_cuda() {
            invariance::with(self.batch_invariant, || graphs.capture_all(cache, self.has_drafter))?;
        }
        graphs.swap(&mut first);
        Ok(first)
    }

    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(super) fn cache(&self, model: &dyn Model, info: &ModelInfo) -> Result<PagedKvCache> {
        if info.vocab == 0 || info.context == 0 {
            bail!("the model has a vocabulary of {} and a context of {}", info.vocab, info.context);
        }
        let layout = self.block_size.into_iter().fold(info.cache.clone(), CacheConfig::block_size);
        let (block_bytes, state_bytes) = (layout.block_bytes(info.dtype)?, layout.state_bytes()?);
        let blocks_for =
            |len: usize| layout.blocks_for(len.min(info.context), self.batch_tokens(&info.device));
        let mut needs: Vec<_> = self.lengths.iter().copied().map(blocks_for).collect();
        needs.sort_unstable_by(|a, b| b.cmp(a));
        needs.truncate(self.max_sequences);
        let (sequences, filled) = match needs.len() {
            0 => (self.max_sequences, blocks_for(info.context).saturating_mul(self.max_sequences)),
            known => (known, needs.iter().copied().fold(0, usize::saturating_add)),
        };
        let blocks = self.num_blocks.unwrap_or(filled);
        let states = sequences.saturating_mul(MIN_STATES + SAVED_STATES);

        let room = match &info.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) if self.num_blocks.is_none() || state_bytes > 0 => {
                let rehearsal =
                    super::rehearsal::Rehearsal { model, info, config: self, layout: &layout };
                invariance::with(self.batch_invariant, || {
                    rehearsal.affordable_bytes(blocks, states)
                })?
            }
            _ => {
                // The weights are loaded by now, and steps and requests need the other half.
                let half = crate::kernel::host_memory::available_bytes()
                    .map_or(usize::MAX, |bytes| bytes / 2);
                let own = half.min(HOST_CACHE_BYTES);
                info.group.as_ref().map_or(Ok(own), |group| group.least(own))?
            }
        };
        // States get half, and what the blocks don't want of the other half.
        let share = (room / 2).max(room.saturating_sub(blocks.saturating_mul(block_bytes)));
        let states = share.checked_div(state_bytes).map_or(0, |fit| fit.clamp(MIN_STATES, states));
        let budget = room.saturating_sub(states.saturating_mul(state_bytes)) / block_bytes;
        let allocate = |blocks| {
            let sized = layout.clone().num_blocks(blocks).num_states(states);
            PagedKvCache::new(sized, info.dtype, &info.device)
        };
        Ok(match needs.first() {
            _ if self.num_blocks.is_some() => allocate(blocks),
            // If there is no such memory, that sequence alone is refused.
            Some(&longest) if longest > budget && !info.device.is_cuda() => {
                allocate(longest).or_else(|_| allocate(budget))
            }
            _ => allocate(blocks.min(budget)),
        }?)
    }
}
