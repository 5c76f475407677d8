//! A paged KV cache that owns its storage and its tables.

mod attend;
mod config;
mod error;
pub(crate) mod feed;
mod history;
#[cfg(feature = "models")]
pub(crate) mod images;
mod input;
pub(crate) mod journal;
mod layout;
pub(crate) mod metadata;
pub(crate) mod origin;
pub(crate) mod parts;
mod pool;
pub(crate) mod sequences;
mod source;
mod states;
mod step;
mod storage;
mod table;
mod upload;

pub use config::CacheConfig;
pub(crate) use config::MIN_STATES;
pub use error::CacheError;
pub use layout::CacheLayer;
pub use sequences::SeqId;
pub use step::Step;
pub(crate) use {
    feed::Feed, input::DraftPass, input::StepInput, origin::Origin, step::Pending,
    upload::GraphInputs,
};

use crate::kernel::call::workspace::Workspace;
use candle_core::{DType, Device};
use journal::Change;
use sequences::{Growth, Sequences};
use storage::Storage;

/// Keys and values for many sequences, in blocks drawn from one pool.
///
/// Each forward pass is a [`Step`], in which prefill and decode mix freely.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{AttentionOptions, CacheConfig, PagedKvCache};
///
/// let config = CacheConfig::gqa(1, 2, 64).num_blocks(8);
/// let mut cache = PagedKvCache::new(config, DType::F32, &Device::Cpu)?;
/// let seq = cache.add_sequence();
///
/// let step = cache.begin_step(&[(seq, 20)])?;
/// let random = |heads| Tensor::randn(0f32, 1., (20, heads, 64), &Device::Cpu);
/// let y = step.attend(0, &random(8)?, &random(2)?, &random(2)?, &AttentionOptions::new(0.125))?;
/// step.commit();
/// assert_eq!((y.dims3()?, cache.usage().used_blocks), ((20, 8, 64), 2));
///
/// let branch = cache.fork(seq)?; // shares both blocks until one of them writes
/// cache.truncate(branch, 10)?;
/// cache.free(seq)?;
/// assert_eq!(cache.usage().used_blocks, 1);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct PagedKvCache {
    pub(crate) sequences: Sequences,
    pub(crate) config: CacheConfig,
    journal: Option<Vec<Change>>,
    /// Before `storage`, as dropping it waits for other threads' work on that.
    workspace: Workspace,
    storage: Storage,
}

/// How much of a [`PagedKvCache`] is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUsage {
    /// Blocks in the pool.
    pub total_blocks: usize,
    /// Blocks that some sequence holds.
    pub used_blocks: usize,
    /// Blocks that a step may take.
    pub free_blocks: usize,
    /// Free blocks that still hold a reusable prefix.
    pub cached_blocks: usize,
    /// The most blocks that have been in use at once.
    pub peak_blocks: usize,
    /// The size of one block, over all of its layers.
    pub block_bytes: usize,
    /// Sequences that have been added and not freed.
    pub sequences: usize,
    /// Slots for [recurrent states](CacheConfig::states).
    pub total_states: usize,
    /// Those that some sequence holds.
    pub used_states: usize,
    /// The size of one.
    pub state_bytes: usize,
}

type Result<T> = std::result::Result<T, CacheError>;

impl PagedKvCache {
    /// Allocates the whole pool. `dtype` is f32, f16, bf16 or `F8E4M3`, and need not be the activations'.
    pub fn new(config: CacheConfig, dtype: DType, device: &Device) -> Result<Self> {
        let storage = Storage::new(&config, dtype, device)?;
        let sequences = Sequences::new(&config, storage.capacity);
        let workspace = Workspace::new();
        workspace.enter(device)?;
        workspace.leave();
        Ok(Self { sequences, config, journal: None, workspace, storage })
    }

    /// Starts an empty sequence, which takes no block yet.
    pub fn add_sequence(&mut self) -> SeqId {
        self.add(Origin::default(), None).0
    }

    /// Starts a sequence that takes part in prefix reuse, and returns how many of `prompt`'s tokens
    /// it holds already. That is always fewer than all, so the next step yields logits.
    ///
    /// The full blocks that [`begin_token_step`](Self::begin_token_step) fills for it are offered to
    /// later sequences with the same `salt`, even once it is freed, until the pool needs them back.
    /// Give each tenant its own salt, or pass an empty one.
    pub fn add_sequence_with_prefix(&mut self, prompt: &[u32], salt: &[u8]) -> (SeqId, usize) {
        self.add(Origin::salted(salt), Some(prompt))
    }

    /// With its prompt, the sequence takes part in prefix reuse.
    pub(crate) fn add(&mut self, origin: Origin, prompt: Option<&[u32]>) -> (SeqId, usize) {
        self.note(|| Change::Add(origin.clone(), prompt.map(Vec::from)));
        match prompt {
            Some(prompt) => self.sequences.add_with_prefix(prompt, origin),
            None => (self.sequences.add(origin), 0),
        }
    }

    /// Makes room for a number of new tokens in each sequence, and uploads the step's tables.
    ///
    /// The step's tokens are those of the first sequence, then of the second, and so on. If this
    /// fails, as with [`CacheError::OutOfBlocks`], nothing has changed.
    pub fn begin_step(&mut self, batch: &[(SeqId, usize)]) -> Result<Step<'_>> {
        self.begin(StepInput::of_counts(batch))
    }

    /// [`begin_step`](Self::begin_step) with the tokens themselves, which prefix reuse needs. They
    /// travel in the same upload, and come back as [`Step::token_ids`].
    pub fn begin_token_step(&mut self, batch: &[(SeqId, &[u32])]) -> Result<Step<'_>> {
        self.begin(StepInput::of_tokens(batch))
    }

    pub(crate) fn begin(&mut self, input: StepInput) -> Result<Step<'_>> {
        self.begin_fed(input, Feed::default(), None)
    }

    /// With a graph's `inputs`, the metadata goes there, padded.
    pub(crate) fn begin_fed(
        &mut self,
        input: StepInput,
        feed: Feed,
        inputs: Option<&GraphInputs>,
    ) -> Result<Step<'_>> {
        let growth = self.sequences.grow(input)?;
        self.prepare(growth, feed, inputs)
    }

    /// A step of the size of `inputs` that is all padding, for capturing a graph. It touches no block.
    #[cfg(feature = "cuda")]
    pub(crate) fn begin_padding(
        &mut self,
        inputs: &GraphInputs,
        wants_hidden_states: bool,
        draft: Option<DraftPass>,
    ) -> Result<Step<'_>> {
        // Kernels are chosen by the sequences' token counts, so it lists every count that a replay may have.
        let counts = (1..=inputs.padding.longest).collect();
        let input = StepInput { counts, wants_hidden_states, draft, ..StepInput::default() };
        self.prepare(Growth { input, ..Growth::default() }, Feed::default(), Some(inputs))
    }

    fn prepare(
        &mut self,
        growth: Growth,
        feed: Feed,
        inputs: Option<&GraphInputs>,
    ) -> Result<Step<'_>> {
        let prepare = || {
            self.workspace.enter(self.device())?;
            growth
                .copies
                .iter()
                .try_for_each(|block| self.storage.copy_block(block.original, block.copy))?;
            upload::metadata(self, &growth, feed, inputs)
        };
        match prepare() {
            Ok(metadata) => Ok(Step::new(self, growth, metadata)),
            Err(error) => {
                self.sequences.roll_back(growth);
                Err(error.into())
            }
        }
    }

    /// Starts a sequence with the same tokens as `seq`. They share their blocks, and a partly filled
    /// one is copied when either writes to it.
    pub fn fork(&mut self, seq: SeqId) -> Result<SeqId> {
        self.sequences.fork(seq)
    }

    /// Keeps only the first `len` tokens, which must be no more than there are. With a sliding
    /// window, this may fail with [`CacheError::OutsideWindow`], and with recurrent states, with
    /// [`CacheError::NoSavedState`].
    pub fn truncate(&mut self, seq: SeqId, len: usize) -> Result<()> {
        self.sequences.truncate(seq, len)
    }

    /// Ends a sequence and gives back its blocks.
    pub fn free(&mut self, seq: SeqId) -> Result<()> {
        self.sequences.free(seq).inspect(|()| self.note(|| Change::Free(seq.number())))
    }

    /// The tokens that a sequence holds.
    pub fn sequence_len(&self, seq: SeqId) -> Result<usize> {
        Ok(self.sequences.get(seq)?.len)
    }

    /// Tokens in a block.
    pub fn block_size(&self) -> usize {
        self.sequences.block_size
    }

    /// Where the cache is.
    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// How much of the pool is in use. This takes constant time.
    pub fn usage(&self) -> CacheUsage {
        let pool = &self.sequences.pool;
        CacheUsage {
            total_blocks: pool.total(),
            used_blocks: pool.total() - pool.free(),
            free_blocks: pool.free(),
            cached_blocks: pool.cached(),
            peak_blocks: pool.peak(),
            block_bytes: self.storage.capacity.block_bytes,
            sequences: self.sequences.count(),
            total_states: self.storage.capacity.states,
            used_states: self
                .sequences
                .states
                .as_ref()
                .map_or(0, |slots| slots.total() - slots.free()),
            state_bytes: self.storage.capacity.state_bytes,
        }
    }
}
