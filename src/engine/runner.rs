//! Runs a model's steps on its cache. The engine has one runner, as does each other rank and a draft model.

use super::ranks::Leader;
use super::{Model, ModelInfo};
use crate::cache::{DraftPass, PagedKvCache, Pending, SeqId, StepInput};
use crate::graph::{GraphLimits, Sizes, StepGraphs};
use crate::kernel::call::invariance;
use crate::ops::sample::{Drawn, draw_greedy};
use candle_core::{Result, Tensor, bail};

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
    /// The latest step, while it is tentative.
    pending: Option<Pending>,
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
        Self { graphs, cache, model, is_invariant, leader: None, pending: None }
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

    /// Launches a step and commits it. A tentative one waits for [`commit`](Self::commit) instead.
    ///
    /// `sampled` is the sampler's result on the device, if the input's tokens are placeholders for it.
    pub fn run(&mut self, input: StepInput, sampled: Option<&Tensor>) -> Result<StepOutput> {
        if let Some(leader) = &mut self.leader {
            leader.announce(&mut self.cache, &input)?;
        }
        let (is_tentative, forward) =
            (input.is_tentative, &mut |step: &crate::Step| self.model.forward(step));
        let (logits, step) = invariance::with(self.is_invariant, || {
            self.graphs.run(&mut self.cache, input, sampled, forward)
        })?;
        if step.has_unused_embeddings() {
            bail!(
                "the model says that it takes embeddings, and did not call Step::with_embeddings"
            );
        }
        let output = StepOutput { logits, hidden_states: step.take_hidden_states() };
        match is_tentative {
            true => self.pending = Some(step.into_pending()),
            false => step.commit(),
        }
        Ok(output)
    }

    /// The built-in drafter's proposals for each sequence, given with its latest token and how many it should get. Those
    /// with the most come first. The tokens stay on the device until all have been launched, and the cache is left as it was.
    pub fn draft(
        &mut self,
        pass: DraftPass,
        batch: &[(SeqId, u32, usize)],
    ) -> Result<Vec<Vec<u32>>> {
        let (mut borrowed, mut drawn) = (Vec::new(), Vec::<Drawn>::new());
        let launched = (0..batch.first().map_or(0, |first| first.2)).try_for_each(|depth| {
            let mut input = StepInput { draft: Some(pass), ..StepInput::default() };
            let going = batch.iter().take_while(|(.., wanted)| *wanted > depth);
            going.for_each(|&(seq, token, _)| input.push(seq, [token].into_iter()));
            let (count, forward) =
                (input.sequences.len(), &mut |step: &crate::Step| self.model.forward(step));
            let sampled = drawn.last().map(|last| last.0.narrow(0, 0, count)).transpose()?;
            let (logits, step) =
                self.graphs.run(&mut self.cache, input, sampled.as_ref(), forward)?;
            borrowed.push(step.into_borrowed());
            draw_greedy(&logits).map(|tokens| drawn.push(tokens))
        });
        borrowed.into_iter().rev().for_each(|step| self.cache.sequences.take_back(step));
        launched?;
        let mut proposals = vec![Vec::new(); batch.len()];
        for tokens in drawn {
            proposals
                .iter_mut()
                .zip(tokens.read()?)
                .for_each(|(own, next)| own.push(next.sample.token));
        }
        Ok(proposals)
    }

    /// Commits a tentative step without each sequence's last `dropped` tokens. `token_ids` take the
    /// place of its placeholders.
    pub fn commit(&mut self, dropped: &[usize], token_ids: Option<Vec<u32>>) -> Result<()> {
        let Some(mut pending) = self.pending.take() else { return Ok(()) };
        token_ids.into_iter().for_each(|ids| pending.resolve(ids));
        pending.commit(&mut self.cache, dropped);
        self.leader.iter().try_for_each(|leader| leader.announce_commit(dropped))
    }

    /// Undoes a tentative step, if there is one.
    pub fn roll_back(&mut self) {
        self.pending.take().into_iter().for_each(|pending| pending.roll_back(&mut self.cache));
    }

    /// Tells the model, on every rank, that a request has ended.
    pub fn forget(&mut self, request: u64) {
        self.model.forget(request);
        self.leader.iter_mut().for_each(|leader| leader.ended.push(request));
    }
}
