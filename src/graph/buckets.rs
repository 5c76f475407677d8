//! A graph for each padded batch size. Only one runs at a time, so they share their memory.

use super::padding::{MAX_FEW_TOKENS, padded, padded_with_proposals};
use super::steps::{Forward, GraphLimits, Sizes};
use crate::cache::metadata::Padding;
use crate::cache::parts::Parts;
use crate::cache::{CacheError, DraftPass, Feed, GraphInputs, PagedKvCache, Step, StepInput};
use crate::kernel::cuda::graph::{self, Arena, Captured, WaitOnDrop};
use crate::kernel::plan::{FEW_TOKENS, passes::SHORT_CONTEXT};
use crate::parallel::Group;
use candle_core::{CudaDevice, Result, Tensor};
use std::{collections::HashMap, time::Instant};

/// The arena is made for batches of up to this many sequences at first, if graphs may have as many.
const USUAL_MAX_BATCH: usize = 256;

/// The graph for one sequence with proposals has room for just that sequence and one that holds the padding.
/// That keeps its kernels' grids small.
const LONE_SEQS: usize = 2;

/// All that changes the shape of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    padding: Padding,
    has_hidden_states: bool,
    draft: Option<DraftPass>,
    /// Whether it is only for contexts up to `SHORT_CONTEXT`. A few tokens get other grids then.
    is_short: bool,
}

impl Size {
    /// `None` for a step that runs eagerly.
    pub fn of(cache: &PagedKvCache, input: &StepInput, limits: GraphLimits) -> Option<Self> {
        let most = if limits.few_tokens_each { FEW_TOKENS } else { 1 };
        let fits = |(seq, count), context| {
            cache.sequences.get(seq).is_ok_and(|sequence| {
                let (origin, tokens) = (&sequence.origin, sequence.len..sequence.len + count);
                // A prompt's length counts too, as it may have changed RoPE for all of its tokens.
                (1..=most).contains(&count)
                    && tokens.end.max(origin.prompt_len.unwrap_or(0)) <= context
                    && sequence.source_len() <= context
                    && origin.embeddings_in(&tokens).is_empty()
            })
        };
        let all_fit = |context| input.members().all(|member| fits(member, context));
        let (sequences, tokens) = (input.sequences.len(), input.ids().len());
        let applies = cache.device().is_cuda()
            && input.wants_logits
            && (1..=limits.batch).contains(&sequences);
        (applies && all_fit(limits.context)).then_some(())?;
        let size = if tokens == sequences {
            Self::one_each(tokens)
        } else {
            Self::few_each(tokens, sequences)?
        };
        let is_short = size.has_short_twin(limits) && all_fit(SHORT_CONTEXT);
        let (has_hidden_states, draft) = (input.wants_hidden_states, input.draft);
        Some(Self { has_hidden_states, draft, is_short, ..size })
    }

    fn has_short_twin(self, limits: GraphLimits) -> bool {
        self.padding.tokens <= FEW_TOKENS && limits.context > SHORT_CONTEXT
    }

    fn padded_to(padding: Padding) -> Self {
        Self { padding, has_hidden_states: false, draft: None, is_short: false }
    }

    /// The sizes to capture ahead, without hidden states, in an order that the ranks share.
    pub fn list(wanted: Sizes, limits: GraphLimits) -> Vec<Self> {
        let is_wanted = |size: &Self| {
            let is_lone = match size.draft {
                Some(_) => size.padding.seqs == 1,
                None => size.padding.longest > 1 && size.padding.seqs == LONE_SEQS,
            };
            wanted == Sizes::All || is_lone && size.is_short == size.has_short_twin(limits)
        };
        Self::all(limits).into_iter().filter(is_wanted).collect()
    }

    fn all(limits: GraphLimits) -> Vec<Self> {
        let few_each = |sequences: usize| {
            let most = sequences.min(limits.batch).saturating_mul(FEW_TOKENS);
            (2..=most).map_while(move |tokens| Self::few_each(tokens, sequences))
        };
        let mut sizes = Vec::from_iter((1..=limits.batch).map(Self::one_each));
        if limits.few_tokens_each {
            sizes.extend(few_each(1).chain(few_each(limits.batch).filter(|_| limits.batch > 1)));
        }
        if let Some((pass, most)) = limits.drafts {
            let drafts = (1..=most.min(limits.batch)).map(Self::one_each);
            sizes.extend(drafts.map(|size| Self { draft: Some(pass), ..size }));
        }
        sizes.dedup();
        let twins = sizes.iter().filter(|size| size.has_short_twin(limits));
        let twins = Vec::from_iter(twins.map(|&size| Self { is_short: true, ..size }));
        [twins, sizes].concat()
    }

    fn one_each(sequences: usize) -> Self {
        let tokens = padded(sequences);
        Self::padded_to(Padding { tokens, seqs: tokens, longest: 1 })
    }

    fn few_each(tokens: usize, sequences: usize) -> Option<Self> {
        let tokens = padded_with_proposals(tokens, sequences);
        let seqs = if sequences == 1 { LONE_SEQS } else { tokens + 1 };
        let padding = Padding { tokens, seqs, longest: tokens.min(FEW_TOKENS) };
        (tokens <= MAX_FEW_TOKENS).then_some(Self::padded_to(padding))
    }
}

/// A captured forward pass.
struct Bucket {
    captured: Captured,
    inputs: GraphInputs,
    /// The layers and states that it writes.
    written: Parts,
    hidden_states: Option<Tensor>,
}

pub struct Buckets {
    device: CudaDevice,
    /// The graphs point into this cache, so they run only when it is at hand.
    cache_id: u64,
    limits: GraphLimits,
    arena: Arena,
    /// `None` for a size that could not be captured.
    by_size: HashMap<Size, Option<Bucket>>,
    _wait: WaitOnDrop,
}

impl Buckets {
    pub fn new(cache: &PagedKvCache, device: &CudaDevice, limits: GraphLimits) -> Self {
        let (device, cache_id, arena) = (device.clone(), cache.sequences.id, Arena::default());
        let _wait = WaitOnDrop(device.clone());
        Self { device, cache_id, limits, arena, by_size: HashMap::new(), _wait }
    }

    pub fn captures(&self) -> usize {
        self.by_size.values().flatten().count()
    }

    pub fn check_cache(&self, cache: &PagedKvCache) -> std::result::Result<(), CacheError> {
        let other = || "these DecodeGraphs were captured with another cache".into();
        (cache.sequences.id == self.cache_id)
            .then_some(())
            .ok_or_else(|| CacheError::Invalid(other()))
    }

    pub fn is_ready(&self, size: Size) -> bool {
        matches!(self.by_size.get(&size), Some(Some(bucket)) if bucket.captured.is_intact())
    }

    /// Has the next [`prepare`](Self::prepare) capture on all ranks or on none, as capturing runs their sums.
    pub fn agree(&mut self, group: &Group, size: Size) -> Result<()> {
        if group.least(self.is_ready(size).into())? == 0 {
            self.by_size.remove(&size);
        }
        Ok(())
    }

    /// Makes sure of a graph of this size, unless that has been given up. Returns whether there is one.
    pub fn prepare(
        &mut self,
        cache: &mut PagedKvCache,
        size: Size,
        forward: Forward,
    ) -> std::result::Result<bool, CacheError> {
        match self.by_size.get(&size) {
            Some(None) => return Ok(false),
            Some(Some(bucket)) if bucket.captured.is_intact() => return Ok(true),
            _ => self.by_size.remove(&size),
        };
        let (since, padding) = (Instant::now(), size.padding);
        let (all, device, rows) = (&cache.sequences, &self.device, padding.tokens);
        // A sequence can be longer than the pool only if it gives blocks back.
        let longest =
            if all.windows.contains(&None) { cache.usage().total_blocks } else { usize::MAX };
        let context = if size.is_short { SHORT_CONTEXT } else { self.limits.context };
        let pages = context.div_ceil(cache.block_size()).min(longest);

        // For a batch beyond the usual limit, the arena is sized for the next power of two.
        let largest = self.limits.batch.min(USUAL_MAX_BATCH).max(rows).next_power_of_two();
        self.arena.begin_step(rows, largest);
        let inputs = GraphInputs::new(cache, padding, pages, &mut self.arena)?;
        let (step, mut hidden_states) =
            (cache.begin_padding(&inputs, size.has_hidden_states, size.draft)?, None);
        let body = &mut || {
            let output = forward(&step)?;
            // Those of the run before the capture must be freed before the capture begins.
            hidden_states = step.take_hidden_states().filter(|_| graph::is_recording());
            Arena::output(device, output)
        };
        let (captured, written) = (Captured::new(device, &mut self.arena, body)?, step.written());
        self.by_size.insert(size, Some(Bucket { captured, inputs, written, hidden_states }));
        super::CAPTURE_TIME.set(super::CAPTURE_TIME.get() + since.elapsed());
        Ok(true)
    }

    /// From now on, such batches run eagerly.
    pub fn give_up(&mut self, size: Size) {
        self.by_size.insert(size, None);
    }

    /// Launches a [prepared](Self::prepare) step, and leaves it open. The next overwrites the result.
    pub fn replay<'a>(
        &self,
        cache: &'a mut PagedKvCache,
        size @ Size { padding, .. }: Size,
        input: StepInput,
        feed: Feed,
    ) -> std::result::Result<(Tensor, Step<'a>), CacheError> {
        let Some(Some(Bucket { captured, inputs, written, hidden_states })) =
            self.by_size.get(&size)
        else {
            return Err(CacheError::Invalid("internal error: a step has no graph".into()));
        };
        let shape = captured.output().dims();
        if shape.first() != Some(&padding.tokens) {
            return Err(CacheError::Invalid(format!(
                "the forward pass returned {shape:?}, expected a row for each of {} sequences",
                padding.tokens
            )));
        }
        let rows = input.rows.as_ref().map_or(input.sequences.len(), Vec::len);
        let mut step = cache.begin_fed(input, feed, Some(inputs))?;
        step.replays(written, hidden_states.clone())?;
        Ok((captured.launch()?.narrow(0, 0, rows)?, step))
    }
}
