//! An engine's settings.

use super::runner::Runner;
use super::{Model, ModelInfo, ranks, text_stream::Tokenizer};
use crate::graph::{GraphLimits, Sizes};
use candle_core::{DType, Device, Result};

/// How an [`Engine`](super::Engine) batches, and how large its cache is.
///
/// By default the cache takes what a GPU has free beside the largest step, which is measured, or on the
/// CPU half of the available memory, up to 2 GiB. It never takes more than its sequences could fill. Recurrent states get half of that,
/// and more if the blocks have no use for it.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    pub(super) settings: Settings,
    pub(super) cache_dtype: Option<DType>,
    pub(super) tokenizer: Option<Tokenizer>,
}

/// The part that is sent to the other ranks.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Settings {
    pub num_blocks: Option<usize>,
    pub block_size: Option<usize>,
    pub lengths: Vec<usize>,
    pub max_batch_tokens: Option<usize>,
    pub max_sequences: usize,
    graphs: bool,
    capture_ahead: bool,
    pub launch_ahead: Option<bool>,
    pub batch_invariant: bool,
    pub has_drafter: bool,
    pub always_draft: bool,
    pub max_proposals: Option<usize>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        let settings = Settings { max_sequences: 256, graphs: true, ..Settings::default() };
        Self { settings, cache_dtype: None, tokenizer: None }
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
    pub fn num_blocks(mut self, blocks: impl Into<Option<usize>>) -> Self {
        self.settings.num_blocks = blocks.into();
        self
    }

    /// Sets the tokens in a block. The default is that of the model's `CacheConfig`.
    #[must_use]
    pub fn block_size(mut self, tokens: usize) -> Self {
        self.settings.block_size = Some(tokens);
        self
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
    pub fn room_for(mut self, lengths: Vec<usize>) -> Self {
        self.settings.lengths = lengths;
        self
    }

    /// The most tokens in one step; longer prompts go in chunks. The default is 512 on the CPU, and
    /// else 4096.
    #[must_use]
    pub fn max_batch_tokens(mut self, tokens: impl Into<Option<usize>>) -> Self {
        self.settings.max_batch_tokens = tokens.into();
        self
    }

    /// Runs at most this many requests at once, and at least one. The default is 256.
    #[must_use]
    pub fn max_sequences(mut self, sequences: usize) -> Self {
        self.settings.max_sequences = sequences.max(1);
        self
    }

    /// Whether decode steps on CUDA are replayed from graphs. By default they are.
    #[must_use]
    pub fn graphs(mut self, replay: bool) -> Self {
        self.settings.graphs = replay;
        self
    }

    /// Captures the model's graph of every size while the engine is made, as suits a server. By default
    /// each is captured when it first comes up, which holds up that step.
    #[must_use]
    pub fn capture_ahead(mut self, wanted: bool) -> Self {
        self.settings.capture_ahead = wanted;
        self
    }

    /// Whether a step is launched before the last one's tokens have been read. That keeps a GPU
    /// busy, and is the default on CUDA. It gains nothing on the CPU.
    #[must_use]
    pub fn launch_ahead(mut self, wanted: bool) -> Self {
        self.settings.launch_ahead = Some(wanted);
        self
    }

    /// Runs the model [batch-invariantly](crate::batch_invariant), so that a request's tokens and
    /// log-probabilities are the same bits however it is served.
    #[must_use]
    pub fn batch_invariant(mut self, wanted: bool) -> Self {
        self.settings.batch_invariant = wanted;
        self
    }

    /// Asks the model's own drafter, or the one that was [given](super::Engine::with_drafter), at every decode step, even where that loses
    /// time. Steps then don't depend on the clock.
    #[must_use]
    pub fn always_draft(mut self, always: bool) -> Self {
        self.settings.always_draft = always;
        self
    }

    /// Gives a request at most so many proposals in a step. It never gets more than 7.
    #[must_use]
    pub fn max_proposals(mut self, proposals: usize) -> Self {
        self.settings.max_proposals = Some(proposals);
        self
    }
}

impl Settings {
    pub fn step_tokens(&self, device: &Device) -> usize {
        self.max_batch_tokens.unwrap_or(if device.is_cpu() { 512 } else { 4096 })
    }

    pub fn graph_limits(&self) -> GraphLimits {
        let usual = GraphLimits::default();
        let batch = if self.graphs { self.max_sequences.min(usual.batch) } else { 0 };
        GraphLimits { batch, few_tokens_each: self.has_drafter, ..usual }
    }

    /// Allocates the cache. All ranks of a split model call this together.
    pub fn runner(&self, model: Box<dyn Model>, info: &ModelInfo) -> Result<Runner> {
        let cache = super::sizing::allocate_cache(&*model, info, self)?;
        info.group.iter().try_for_each(|group| ranks::check_equal_caches(group, &cache))?;
        let mut runner = Runner::new(model, info, cache, self.graph_limits(), self.batch_invariant);
        if self.capture_ahead {
            runner.capture(Sizes::All)?;
        } else if self.has_drafter {
            // A short answer would gain less from its proposals than their graphs take to capture.
            runner.capture(Sizes::LoneProposals)?;
        }
        Ok(runner)
    }
}
