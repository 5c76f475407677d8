//! Runs a model's steps on its cache. The engine has one runner, as does each other rank and a draft model.

use super::ranks::Leader;
use super::{Model, ModelInfo};
use crate::cache::feed::Unread;
use crate::cache::{DraftPass, Feed, PagedKvCache, Pending, SeqId, StepInput};
use crate::graph::{GraphLimits, Sizes, StepGraphs};
use crate::kernel::call::invariance;
use crate::ops::sample::draw_greedy;
use candle_core::{Result, Tensor, bail};
use std::collections::VecDeque;

/// Either may be a graph's own memory, which the next step overwrites.
pub struct StepOutput {
    /// A row for each of the input's `rows`, if it wants logits.
    pub logits: Tensor,
    /// A row for each token, if the input wants them.
    pub hidden_states: Option<Tensor>,
}

pub struct Runner {
    pub graphs: StepGraphs,
    pub cache: PagedKvCache,
    model: Box<dyn Model>,
    is_invariant: bool,
    /// On rank 0 of a model that is split.
    pub leader: Option<Leader>,
    /// The steps with proposals or placeholders that are not yet committed, oldest first.
    pending: VecDeque<Pending>,
}

/// A step with proposals, if there was one, that counts as committed with all of them.
pub struct Supposed(Option<Pending>);

impl Supposed {
    /// See [`Unread::states`].
    pub fn states(&self, cache: &PagedKvCache) -> Vec<u32> {
        self.0.as_ref().map_or(Vec::new(), |pending| pending.states(cache))
    }
}

impl Runner {
    pub fn new(
        model: Box<dyn Model>,
        info: &ModelInfo,
        cache: PagedKvCache,
        limits: GraphLimits,
        is_invariant: bool,
    ) -> Self {
        let graphs = info.graphs(limits);
        Self { graphs, cache, model, is_invariant, leader: None, pending: VecDeque::new() }
    }

    /// On CUDA, captures these graphs now.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn capture(&mut self, sizes: Sizes) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.cache.device().is_cuda() {
            let forward = &mut |step: &crate::Step| self.model.forward(step);
            invariance::with(self.is_invariant, || {
                self.graphs.capture(&mut self.cache, sizes, forward)
            })?;
        }
        Ok(())
    }

    /// Launches a step and commits it. One with proposals or placeholders waits for [`commit`](Self::commit) instead.
    pub fn run(&mut self, input: StepInput, feed: Feed) -> Result<StepOutput> {
        if let Some(leader) = &mut self.leader {
            leader.announce(&mut self.cache, &input)?;
        }
        let (is_tentative, forward) =
            (input.has_proposals || !feed.is_empty(), &mut |step: &crate::Step| {
                self.model.forward(step)
            });
        let (logits, step) = invariance::with(self.is_invariant, || {
            self.graphs.run(&mut self.cache, input, feed, forward)
        })?;
        if step.has_unused_embeddings() {
            bail!(
                "the model says that it takes embeddings, and did not call Step::with_embeddings"
            );
        }
        let output = StepOutput { logits, hidden_states: step.take_hidden_states() };
        match is_tentative {
            true => self.pending.push_back(step.into_pending()),
            false => step.commit(),
        }
        Ok(output)
    }

    /// Launches the built-in drafter for each sequence, given with its latest token and how many proposals it should get. Those
    /// with the most come first. Returns the sampler's result for each pass, and leaves the cache as it was.
    pub fn draft(
        &mut self,
        pass: DraftPass,
        batch: &[(SeqId, u32, usize)],
        unread: Option<&Unread>,
    ) -> Result<Vec<Tensor>> {
        let (mut borrowed, mut drafts) = (Vec::new(), Vec::new());
        let drafted = Vec::from_iter(batch.iter().map(|member| member.0));
        let launched = (0..batch.first().map_or(0, |first| first.2)).try_for_each(|depth| {
            let mut input = StepInput { draft: Some(pass), ..StepInput::default() };
            let going = batch.iter().take_while(|(.., wanted)| *wanted > depth);
            going.for_each(|&(seq, token, _)| input.push(seq, [token].into_iter()));
            let feed = Feed { unread, drafts: &drafts, drafted: &drafted };
            let forward = &mut |step: &crate::Step| self.model.forward(step);
            let (logits, step) = self.graphs.run(&mut self.cache, input, feed, forward)?;
            borrowed.push(step.into_borrowed());
            draw_greedy(&logits).map(|drawn| drafts.push(drawn.0))
        });
        borrowed.into_iter().rev().for_each(|step| self.cache.sequences.take_back(step));
        launched.map(|()| drafts)
    }

    /// Lets the next step be planned and launched before it is known what becomes of this one's proposals.
    pub fn suppose_accepted(&mut self) -> Supposed {
        let mut pending = self.pending.pop_front();
        pending.iter_mut().for_each(|pending| pending.suppose(&mut self.cache, true));
        Supposed(pending)
    }

    pub fn stop_supposing(&mut self, Supposed(pending): Supposed) {
        if let Some(mut pending) = pending {
            pending.suppose(&mut self.cache, false);
            self.pending.push_front(pending);
        }
    }

    /// Commits the oldest step that waits for it, with its true tokens, but without each sequence's last `dropped`.
    pub fn commit(&mut self, dropped: &[usize], token_ids: &[u32]) -> Result<()> {
        let Some(mut pending) = self.pending.pop_front() else { return Ok(()) };
        pending.resolve(token_ids);
        pending.commit(&mut self.cache, dropped, !self.pending.is_empty());
        self.leader.iter().try_for_each(|leader| leader.announce_commit(dropped))
    }

    /// Undoes every step that is not committed.
    pub fn roll_back(&mut self) {
        self.pending.drain(..).rev().for_each(|pending| pending.roll_back(&mut self.cache));
    }

    /// Tells the model, on every rank, that a request has ended.
    pub fn forget(&mut self, request: u64) {
        self.model.forget(request);
        self.leader.iter_mut().for_each(|leader| leader.ended.push(request));
    }
}
