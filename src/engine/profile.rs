//! The profiling run: it finds how much of a GPU's memory is left for the cache, by running the largest
//! steps on a small one.

use super::config::Settings;
use super::shortage::RESERVE_BYTES;
use super::{Model, ModelInfo};
use crate::cache::{CacheConfig, MIN_STATES, PagedKvCache, StepInput};
use crate::kernel::call::invariance;
use crate::kernel::cuda::memory::{free_bytes, peak_bytes};
use crate::scheduler::MAX_SCORED_TOKENS;
use candle_core::{Result, bail};

/// For the sampler, for attention's scratch, and for what the driver takes for the engine's thread.
const MARGIN_BYTES: usize = 128 << 20;

pub struct Profile<'a> {
    pub model: &'a dyn Model,
    pub info: &'a ModelInfo,
    pub settings: &'a Settings,
    pub config: &'a CacheConfig,
}

impl Profile<'_> {
    /// As many as these blocks and states take, or as are left beside the steps.
    pub fn affordable_bytes(&self, blocks: usize, states: usize) -> Result<usize> {
        let (block_bytes, state_bytes) =
            (self.config.block_bytes(self.info.dtype)?, self.config.state_bytes()?);
        let bytes_of = |blocks: usize, states: usize| {
            blocks.saturating_mul(block_bytes).saturating_add(states.saturating_mul(state_bytes))
        };
        let (wanted, free) = (
            bytes_of(blocks, states),
            self.least(
                free_bytes(self.info.device.as_cuda_device()?)?
                    .saturating_sub(self.info.tower_bytes()),
            )?,
        );
        // A cache this small is sure to fit, so the profiling run is skipped and the first token
        // comes sooner.
        if wanted <= free / 4 {
            return Ok(wanted);
        }
        let fitting_states = (free / 4).checked_div(state_bytes).unwrap_or(usize::MAX);
        match invariance::with(self.settings.batch_invariant, || self.room(blocks, fitting_states))
        {
            Ok(bytes) if bytes >= bytes_of(1, MIN_STATES) => Ok(wanted.min(bytes)),
            outcome => bail!(
                "a step of up to {} tokens cannot run in the {} MiB that the weights leave free. Use \
                 fewer tokens in a step, or a smaller model ({})",
                self.settings.step_tokens(&self.info.device),
                free >> 20,
                outcome
                    .map_or_else(crate::kernel::call::without_backtrace, |_| "no room for a cache"
                        .into())
            ),
        }
    }

    /// The bytes that are left for a cache of up to `wanted` blocks. The profiling run's own cache has at most
    /// `states`.
    fn room(&self, wanted: usize, states: usize) -> Result<usize> {
        let Self { model, info, settings, config } = *self;
        let (device, held) =
            (info.device.as_cuda_device()?, wanted.saturating_mul(config.block_size));
        let tokens = settings.step_tokens(&info.device).clamp(1, held);
        // Equal prompts, short enough to be rotated as usual.
        let longest = info.rescales_past().min(info.context);
        let most = settings.max_sequences.min(states).max(1);
        let prompt = vec![0; tokens.div_ceil(most).min(longest)];
        let seqs = tokens.div_ceil(prompt.len()).min(most);
        let blocks = seqs * config.blocks_for(prompt.len(), tokens);
        let config = config.clone().num_blocks(blocks).num_states(seqs.max(MIN_STATES));
        let mut cache = PagedKvCache::new(config, info.dtype, &info.device)?;

        let batch: Vec<_> = (0..seqs).map(|_| (cache.add_sequence(), &prompt[..])).collect();
        let logits = (seqs + MAX_SCORED_TOKENS).min(seqs * prompt.len());
        let input = StepInput { rows: Some(vec![0; logits]), ..StepInput::of_tokens(&batch) };
        let step_bytes = peak_bytes(device, || model.forward(&cache.begin(input)?).map(drop))?;
        // Only capturing shows what the graphs and their kernels take. A graph points into its cache, so
        // these are of no use to the engine afterwards.
        let mut graphs = info.graphs(settings.graph_limits());
        graphs.capture(&mut cache, crate::graph::Sizes::All, &mut |step| model.forward(step))?;
        let own = cache.usage();
        let free =
            free_bytes(device)? + blocks * own.block_bytes + own.total_states * own.state_bytes;
        // A small tensor that outlives a large one splits the pool's free space, so that the same step
        // may later need room for one more large one. Those gaps grow with the step.
        let gap_bytes = step_bytes / 2;
        // An image is encoded while a step runs.
        let beside_cache = step_bytes + gap_bytes + MARGIN_BYTES + RESERVE_BYTES;
        self.least(free.saturating_sub(beside_cache).saturating_sub(info.tower_bytes()))
    }

    /// The ranks of a split model profile together, and their caches must be equal.
    fn least(&self, bytes: usize) -> Result<usize> {
        self.info.group.as_ref().map_or(Ok(bytes), |group| group.least(bytes))
    }
}
