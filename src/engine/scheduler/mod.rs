//! Continuous batching: which requests run in the next step, and with how many tokens.
//!
//! The scheduler knows no model and no tensor. It sees a [`PagedKvCache`] only as sequences and
//! blocks, and must be given the same one each time.
//!
//! Requests are served in the order in which they came, so nothing starves. Each step has a budget of
//! tokens, and a prompt that exceeds what is left of it is prefilled in chunks. When blocks run out,
//! the youngest request is preempted, and computed again once there is room. With recurrent states,
//! at most half as many requests run as there are slots, and chunks end where a state is worth saving.
//!
//! ```
//! # use candle_core::{DType, Device};
//! # use candle_fused::{CacheConfig, PagedKvCache};
//! use candle_fused::scheduler::{Request, Scheduler};
//! # let mut cache = PagedKvCache::new(CacheConfig::gqa(1, 1, 8).num_blocks(4), DType::F32, &Device::Cpu)?;
//! let mut scheduler = Scheduler::new(2048);
//! scheduler.submit(&cache, Request::new(vec![1, 2, 3], 10))?;
//! while !scheduler.is_idle() {
//!     let plan = scheduler.plan(&mut cache)?;
//!     cache.begin_token_step(&plan.batch())?.commit(); // run the model here
//!     for entry in plan.entries().iter().filter(|entry| entry.wants_token) {
//!         scheduler.append(&mut cache, entry.request, 7)?; // its sampled token
//!     }
//! }
//! # Ok::<(), candle_core::Error>(())
//! ```

mod ahead;
mod proposals;
mod setbacks;

use crate::cache::{CacheError, MIN_STATES, Origin, PagedKvCache, SeqId, StepInput};
use smallvec::SmallVec;
use std::collections::BTreeMap;

type Result<T> = std::result::Result<T, CacheError>;

/// The most tokens of scored prompts in a step. Each takes a row of logits.
pub(crate) const MAX_SCORED_TOKENS: usize = 256;

/// A prompt, and how far it may be continued.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    max_len: usize,
    pub(crate) origin: Origin,
    /// Whether every token of the prompt must be computed, so that no prefix may be reused.
    pub(crate) needs_whole_prompt: bool,
    /// Whether the logits of all the prompt's tokens are wanted. Both hold until the first token is generated.
    pub(crate) scored: bool,
    /// It keeps its place and its blocks, and has no part in any step.
    paused: bool,
}

impl Request {
    /// Continues `prompt` by at most `max_tokens`.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        let max_len = prompt.len().saturating_add(max_tokens);
        let (origin, needs_whole_prompt, scored, paused) = Default::default();
        Self { max_len, tokens: prompt, origin, needs_whole_prompt, scored, paused }
    }

    /// Shares prefixes only with requests of the same salt.
    #[must_use]
    pub fn salt(self, salt: impl Into<Vec<u8>>) -> Self {
        Self { origin: Origin::salted(&salt.into()), ..self }
    }
}

/// Names a request. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// One request's part in a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Whose it is.
    pub request: RequestId,
    /// How many tokens it has in the step.
    pub tokens: usize,
    /// Whether the step reaches its last token, so that its row of logits should be sampled.
    pub wants_token: bool,
    /// The position of the first of them.
    pub(crate) start: usize,
    pub(crate) scored: bool,
    /// How many of its last tokens are only proposals.
    pub(crate) proposed: usize,
    /// Whether it was planned before its first token was known.
    pub(crate) has_placeholder: bool,
    /// Where its tokens end among the plan's.
    pub(crate) end: usize,
    pub(crate) seq: SeqId,
}

/// The next step.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    entries: Vec<Entry>,
    pub(crate) input: StepInput,
}

impl Plan {
    /// The requests, in the order of the step's sequences.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// What to pass to [`DecodeGraphs::step`](crate::DecodeGraphs::step) or
    /// [`PagedKvCache::begin_token_step`].
    pub fn batch(&self) -> Vec<(SeqId, &[u32])> {
        let mut rest = self.input.ids();
        self.entries
            .iter()
            .map(|entry| (entry.seq, rest.split_off(..entry.tokens).unwrap_or_default()))
            .collect()
    }

    pub(crate) fn token_count(&self) -> usize {
        self.input.ids().len()
    }
}

/// Counts since the scheduler was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Tokens that were found in the cache when a request started or started again.
    pub prefix_hit_tokens: usize,
    /// Times that a running request lost its blocks.
    pub preemptions: usize,
}

#[derive(Debug)]
struct Running {
    id: RequestId,
    request: Request,
    seq: SeqId,
    /// The latest tokens, which follow the request's. They are stored inline, as touching the
    /// request's own list would miss the processor's cache.
    recent: SmallVec<[u32; 16]>,
    /// Set on removal. The next plan drops such entries all at once, so that removing one request
    /// moves no others.
    removed: bool,
}

impl Running {
    fn len(&self) -> usize {
        self.request.tokens.len() + self.recent.len()
    }

    fn token(&self, position: usize) -> u32 {
        let older = &self.request.tokens;
        older.get(position).copied().unwrap_or_else(|| self.recent[position - older.len()])
    }

    fn push(&mut self, token: u32) {
        if self.recent.len() == self.recent.inline_size() {
            self.request.tokens.extend(self.recent.drain(..));
        }
        self.recent.push(token);
        (self.request.needs_whole_prompt, self.request.scored) = (false, false);
    }
}

fn most_sequences(cache: &PagedKvCache) -> usize {
    cache.sequences.states.as_ref().map_or(usize::MAX, |slots| slots.total() / MIN_STATES)
}

/// See the [module's documentation](self).
#[derive(Debug)]
pub struct Scheduler {
    max_batch_tokens: usize,
    /// The same, or less while the device is short of memory.
    step_tokens: usize,
    max_sequences: usize,
    prefix_reuse: bool,
    /// Both are in order of age, and every running request is older than every waiting one.
    running: Vec<Running>,
    waiting: BTreeMap<RequestId, Request>,
    /// How many of `running` have been removed.
    removed: usize,
    /// The request that last found no room, and the free blocks that it needed.
    blocked: Option<(RequestId, usize)>,
    /// The place in `running` of the latest search. Callers go through a plan's entries in order.
    last_found: usize,
    submitted: u64,
    stats: Stats,
}

impl Scheduler {
    /// A scheduler whose steps have at most `max_batch_tokens` tokens, and at least one.
    pub fn new(max_batch_tokens: usize) -> Self {
        let (running, waiting, stats) = Default::default();
        let max_batch_tokens = max_batch_tokens.max(1);
        Self {
            max_batch_tokens,
            step_tokens: max_batch_tokens,
            max_sequences: 256,
            prefix_reuse: true,
            running,
            waiting,
            removed: 0,
            blocked: None,
            last_found: 0,
            submitted: 0,
            stats,
        }
    }

    /// Runs at most this many requests at once, and at least one. The default is 256.
    #[must_use]
    pub fn max_sequences(self, sequences: usize) -> Self {
        Self { max_sequences: sequences.max(1), ..self }
    }

    /// Whether requests share the blocks of a common prefix. By default they do.
    #[must_use]
    pub fn prefix_reuse(self, reuse: bool) -> Self {
        Self { prefix_reuse: reuse, ..self }
    }

    /// Queues a request. One that the whole pool couldn't hold at its longest is refused with
    /// [`CacheError::OutOfBlocks`].
    pub fn submit(&mut self, cache: &PagedKvCache, request: Request) -> Result<RequestId> {
        let id = RequestId(self.submitted + 1);
        self.submit_as(id, cache, request).map(|()| id)
    }

    /// `id` must be greater than any before it.
    pub(crate) fn submit_as(
        &mut self,
        id: RequestId,
        cache: &PagedKvCache,
        request: Request,
    ) -> Result<()> {
        if request.tokens.is_empty() || request.max_len == request.tokens.len() {
            return Err(CacheError::Invalid(
                "a request needs a prompt, and at least one token to generate".into(),
            ));
        }
        // The last token is never stored.
        let (needed, free) = (
            cache.config.blocks_for(request.max_len - 1, self.max_batch_tokens),
            cache.usage().total_blocks,
        );
        if needed > free {
            return Err(CacheError::OutOfBlocks { needed, free });
        }
        self.submitted = id.0;
        self.waiting.insert(id, request);
        Ok(())
    }

    /// Chooses the next step, which is sure to fit. It is empty only if the scheduler is idle.
    ///
    /// Progress is read from the cache, so a step that failed or never ran is simply planned again.
    /// This fails with [`CacheError::OutOfBlocks`] or [`CacheError::OutOfStates`] if other users of the
    /// cache leave no room at all.
    pub fn plan(&mut self, cache: &mut PagedKvCache) -> Result<Plan> {
        let plan = self.fill_plan(cache, false)?.unwrap_or_default();
        match self
            .waiting
            .first_key_value()
            .filter(|_| plan.entries.is_empty() && self.running.is_empty())
        {
            Some((_, request)) => {
                cache.sequences.check_states(MIN_STATES)?;
                let needed = cache.config.blocks_for(request.tokens.len(), self.max_batch_tokens);
                Err(CacheError::OutOfBlocks { needed, free: cache.usage().free_blocks })
            }
            None => Ok(plan),
        }
    }

    /// `None` only for a step that [`is_ahead`](Self::plan_ahead).
    fn fill_plan(&mut self, cache: &mut PagedKvCache, is_ahead: bool) -> Result<Option<Plan>> {
        let (mut plan, mut promised, preemptions) = (Plan::default(), 0, self.stats.preemptions);
        if std::mem::take(&mut self.removed) > 0 {
            self.running.retain(|running| !running.removed);
        }
        let (mut index, mut scored_left) = (0, MAX_SCORED_TOKENS);
        while plan.token_count() < self.step_tokens {
            // Nobody is admitted after a preemption, as that request would be the next to be
            // preempted.
            if index == self.running.len()
                && (self.stats.preemptions > preemptions || !self.admit(cache, promised)?)
            {
                break;
            }
            let running @ &Running { id, seq, .. } = &self.running[index];
            let sequence = cache.sequences.get(seq)?;
            let (start, has_placeholder) = (sequence.len, sequence.len >= running.len());
            let has_ended = is_ahead && has_placeholder && start + 1 >= running.request.max_len;
            if running.request.paused || has_ended {
                index += 1;
                continue;
            }
            if has_placeholder && !is_ahead {
                return Err(CacheError::Invalid(format!(
                    "{id:?} wants a token: append one, or remove it"
                )));
            }
            let pending = running.len().saturating_sub(start).max(1);
            let scored = running.request.scored && !has_placeholder;
            let tokens = pending.min(self.step_tokens - plan.token_count());
            let tokens = if scored { tokens.min(scored_left) } else { tokens };
            let tokens =
                if tokens > 0 { cache.sequences.chunk(sequence, pending, tokens) } else { 0 };
            // Tokens that see each other wait for a step with room for all, or else make one that is too large.
            let tokens = match sequence.origin.cut_by(start + tokens) {
                Some(run) if run.start > start => run.start - start,
                Some(run) if plan.entries.is_empty() => run.end - start,
                Some(_) => 0,
                None => tokens,
            };
            if tokens == 0 {
                break;
            }
            let needed = cache.sequences.blocks_needed(sequence, tokens);
            let has_slot = cache.sequences.check_states(index + 1).is_ok();
            if promised + needed > cache.usage().free_blocks || !has_slot {
                if is_ahead {
                    return Ok(None);
                }
                self.preempt_youngest(cache)?;
                continue;
            }
            let wants_token = tokens == pending;
            plan.entries.push(Entry {
                request: id,
                tokens,
                wants_token,
                start,
                scored,
                proposed: 0,
                has_placeholder,
                end: plan.token_count() + tokens,
                seq,
            });
            scored_left = scored_left.saturating_sub(if scored { tokens } else { 0 });
            let token = |at| if has_placeholder { 0 } else { running.token(at) };
            plan.input.push(seq, (start..start + tokens).map(token));
            (promised, index) = (promised + needed, index + 1);
        }
        // A prefill may add to the blocked request's prefix.
        if plan.token_count() > plan.entries.len() {
            self.blocked = None;
        }
        Ok(Some(plan))
    }

    /// Starts the oldest waiting request, if there is room for all the tokens that it has.
    fn admit(&mut self, cache: &mut PagedKvCache, promised: usize) -> Result<bool> {
        // Those that run take a slot each in this step, and the new one will need two.
        let has_slots = cache.sequences.check_states(self.running.len() + MIN_STATES).is_ok();
        let has_room = has_slots
            && self.running.len() < self.max_sequences
            && self.running.len() < most_sequences(cache);
        let Some(oldest) = self.waiting.first_entry().filter(|_| has_room) else {
            return Ok(false);
        };
        let (id, request, free) = (*oldest.key(), oldest.get(), cache.usage().free_blocks);
        // Looking up a long prefix costs more than planning a whole step.
        let still_blocked =
            self.blocked.is_some_and(|(of, needed)| of == id && promised + needed > free);
        if still_blocked && !self.running.is_empty() {
            return Ok(false);
        }
        let reuses = self.prefix_reuse && !request.needs_whole_prompt;
        let (seq, held) = cache.add(request.origin.clone(), reuses.then_some(&request.tokens));
        let most = cache.config.blocks_for(request.tokens.len(), self.max_batch_tokens);
        let reclaimed = free - cache.usage().free_blocks;
        let needed = reclaimed + most.saturating_sub(cache.sequences.get(seq)?.held_blocks());
        if promised + needed > free {
            self.blocked = Some((id, needed));
            return cache.free(seq).map(|()| false);
        }
        self.blocked = None;
        self.stats.prefix_hit_tokens += held;
        let (request, recent) = (oldest.remove(), SmallVec::new());
        self.running.push(Running { id, request, seq, recent, removed: false });
        Ok(true)
    }

    fn preempt_youngest(&mut self, cache: &mut PagedKvCache) -> Result<()> {
        let Some(Running { id, mut request, seq, recent, .. }) = self.running.pop() else {
            return Ok(());
        };
        request.tokens.extend(recent);
        self.waiting.insert(id, request);
        self.stats.preemptions += 1;
        cache.free(seq)
    }

    fn find_running(&mut self, id: RequestId) -> Option<usize> {
        let is_at =
            |&index: &usize| self.running.get(index).is_some_and(|running| running.id == id);
        let nearby = [self.last_found + 1, self.last_found].into_iter().find(is_at);
        self.last_found =
            nearby.or_else(|| self.running.binary_search_by_key(&id, |running| running.id).ok())?;
        Some(self.last_found).filter(|&index| !self.running[index].removed)
    }

    /// Gives a request the token that was sampled for it. Returns whether that was the last that it
    /// may have, in which case it is removed.
    pub fn append(&mut self, cache: &mut PagedKvCache, id: RequestId, token: u32) -> Result<bool> {
        let index = self.find_running(id);
        let ready = |running: &&mut Running| {
            cache.sequence_len(running.seq).is_ok_and(|len| len == running.len())
        };
        let Some(running) = index.map(|index| &mut self.running[index]).filter(ready) else {
            return Err(CacheError::Invalid(format!(
                "{id:?} doesn't want a token: it is not running, or its step was not committed"
            )));
        };
        running.push(token);
        Ok(running.len() == running.request.max_len && self.remove(cache, id)?)
    }

    /// Ends a request, because it reached an end token or was cancelled. Returns whether it was there.
    pub fn remove(&mut self, cache: &mut PagedKvCache, id: RequestId) -> Result<bool> {
        if let Some(index) = self.find_running(id) {
            let running = &mut self.running[index];
            cache.free(running.seq)?;
            (running.removed, running.request.tokens) = (true, Vec::new());
            self.removed += 1;
            return Ok(true);
        }
        Ok(self.waiting.remove(&id).is_some())
    }

    /// Whether no request is running or waiting.
    pub fn is_idle(&self) -> bool {
        self.running.len() == self.removed && self.waiting.is_empty()
    }

    /// Prefix hits and preemptions so far.
    pub fn stats(&self) -> Stats {
        self.stats
    }
}
