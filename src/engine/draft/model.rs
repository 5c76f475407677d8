//! Drafts with a smaller model, which has a cache of its own.

use super::{Draft, Drafter, MAX_PROPOSALS};
use crate::cache::{Feed, StepInput};
use crate::engine::config::Settings;
use crate::engine::runner::Runner;
use crate::engine::{Model, ModelInfo};
use crate::graph::GraphLimits;
use crate::{CacheConfig, PagedKvCache, Sample, Sampling, SeqId, sample};
use candle_core::{Result, bail};
use std::collections::HashMap;

/// Each sequence needs three slots: for its own recurrent state, its fork's, and the fork's next.
const STATES_EACH: usize = 3;
/// The likelihood of a whole run of proposals below which it is not worth another.
const MIN_LIKELIHOOD: f32 = 0.4;

/// A [`Drafter`] that continues each request greedily with a smaller model of the same vocabulary.
pub struct DraftModel {
    runner: Runner,
    info: ModelInfo,
    step_tokens: usize,
    /// The most tokens of one sequence.
    longest: usize,
    seats: HashMap<u64, Seat>,
    spare_seats: usize,
    spare_blocks: usize,
}

/// Blocks that are reserved for one request, so that no step can fail for lack of it.
#[derive(Clone, Copy)]
struct Seat {
    /// It holds only tokens that are certain. Proposals go on a fork, as neither a window nor a
    /// recurrent state can be wound back.
    seq: SeqId,
    blocks: usize,
}

fn blocks_with_fork(config: &CacheConfig, len: usize, step_tokens: usize) -> usize {
    let fork = config.blocks_for(MAX_PROPOSALS, step_tokens) + config.blocks_for(1, 1);
    config.blocks_for(len, step_tokens).saturating_add(fork)
}

impl std::fmt::Debug for DraftModel {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("DraftModel").field("info", &self.info).finish_non_exhaustive()
    }
}

impl DraftModel {
    /// Allocates a cache for sequences of these lengths at once. A request gets no proposals while
    /// there is no room for it at its longest, nor beyond the greatest of them.
    pub fn new(model: impl Model, lengths: &[usize]) -> Result<Self> {
        let info = ModelInfo { drafter: None, ..model.info() };
        if info.group.is_some() {
            bail!("a draft model cannot be split among ranks: load it whole, on rank 0");
        }
        let (config, step_tokens) = (&info.cache, Settings::default().step_tokens(&info.device));
        let longest = lengths.iter().max().map_or(0, |&len| len.min(info.context));
        let each =
            lengths.iter().map(|&len| blocks_with_fork(config, len.min(longest), step_tokens));
        let (spare_seats, spare_blocks) = (lengths.len(), each.fold(0, usize::saturating_add));
        let config = config.clone().num_blocks(spare_blocks).num_states(STATES_EACH * spare_seats);
        let cache = PagedKvCache::new(config, info.dtype, &info.device)?;
        let usual = GraphLimits::default();
        let limits = GraphLimits {
            batch: spare_seats.min(usual.batch),
            context: longest.min(usual.context),
            few_tokens_each: true,
            drafts: None,
        };
        // The engine's thread has another CUDA stream.
        info.device.synchronize()?;
        Ok(Self {
            runner: Runner::new(Box::new(model), &info, cache, limits, false),
            info,
            step_tokens,
            longest,
            seats: HashMap::new(),
            spare_seats,
            spare_blocks,
        })
    }

    fn seat(&mut self, request: &Draft) -> Option<Seat> {
        if !self.seats.contains_key(&request.id) {
            let len = request.longest.min(self.longest);
            let blocks = blocks_with_fork(&self.info.cache, len, self.step_tokens);
            (self.spare_seats, self.spare_blocks) =
                self.spare_seats.checked_sub(1).zip(self.spare_blocks.checked_sub(blocks))?;
            let seq = self.runner.cache.add_sequence_with_prefix(request.tokens, request.salt).0;
            self.seats.insert(request.id, Seat { seq, blocks });
        }
        self.seats.get(&request.id).copied()
    }

    /// The request's sequence and its tokens that are still to be read, if it can be drafted for.
    fn unread<'a>(&mut self, request: &Draft<'a>) -> Option<(SeqId, &'a [u32])> {
        if request.tokens.len() + request.most - 1 > self.longest {
            self.forget(request.id);
            return None;
        }
        let seq = self.seat(request)?.seq;
        let unread = &request.tokens[self.runner.cache.sequence_len(seq).ok()?..];
        let is_known = unread.iter().all(|&token| (token as usize) < self.info.vocab);
        (is_known && !unread.is_empty()).then_some((seq, unread))
    }

    /// Each request's greedy continuation. The forks that this takes are added to `branches`.
    fn continue_on_forks(
        &mut self,
        requests: &[Draft],
        branches: &mut Vec<SeqId>,
    ) -> Result<Vec<Vec<u32>>> {
        // For each request that is still being drafted for: its index, its sequence, and its
        // proposals' log-probability so far.
        let (mut going, mut batch) = (Vec::new(), Vec::new());
        for (index, request) in requests.iter().enumerate() {
            if let Some((seq, unread)) =
                self.unread(request).filter(|of| of.1.len() <= MAX_PROPOSALS + 1)
            {
                going.push((index, seq, 0.));
                batch.push((seq, unread));
            }
        }
        let mut proposals = vec![Vec::new(); requests.len()];
        let mut next = self.step(&batch)?;
        while !next.is_empty() {
            for ((index, mut seq, logprob), chosen) in
                std::mem::take(&mut going).into_iter().zip(next)
            {
                let (own, logprob): (&mut Vec<u32>, f32) =
                    (&mut proposals[index], logprob + chosen.logprob);
                own.push(chosen.token);
                if own.len() < requests[index].most && logprob.exp() >= MIN_LIKELIHOOD {
                    if own.len() == 1 {
                        seq = self.runner.cache.fork(seq)?;
                        branches.push(seq);
                    }
                    going.push((index, seq, logprob));
                }
            }
            let latest = |&(index, seq, _): &(usize, _, _)| {
                (seq, &proposals[index][proposals[index].len() - 1..])
            };
            next = self.step(&Vec::from_iter(going.iter().map(latest)))?;
        }
        Ok(proposals)
    }

    /// Returns each sequence's next token.
    fn step(&mut self, batch: &[(SeqId, &[u32])]) -> Result<Vec<Sample>> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let output = self.runner.run(StepInput::of_tokens(batch), Feed::default())?;
        sample(&output.logits, &vec![Sampling::greedy(); batch.len()])
    }
}

impl Drafter for DraftModel {
    fn check(&self, model: &ModelInfo) -> Result<()> {
        let (own, other) = (self.info.vocab, model.vocab);
        // Sizes may differ by their padding, but only the tokens themselves can show that.
        let Some((ours, theirs)) = self.info.tokenizer.as_ref().zip(model.tokenizer.as_ref())
        else {
            if own != other {
                bail!("the draft model's vocabulary has {own} tokens, and the model's has {other}");
            }
            return Ok(());
        };
        for token in 0..own.min(other) as u32 {
            if let Some(texts) =
                ours.spell(token, false).zip(theirs.spell(token, false)).filter(|(a, b)| a != b)
            {
                let [own, other] = [&texts.0, &texts.1].map(|bytes| String::from_utf8_lossy(bytes));
                bail!(
                    "the draft model has another vocabulary: its token {token} is {own:?}, and the model's is {other:?}"
                );
            }
        }
        Ok(())
    }

    fn catch_up(&mut self, requests: &[Draft]) -> Result<()> {
        if requests.iter().any(|request| !request.replays) {
            self.runner.graphs.limits.batch = 0;
        }
        for request in requests {
            let behind =
                self.unread(request).filter(|(_, unread)| unread.len() > MAX_PROPOSALS + 1);
            if let Some((seq, [known @ .., _])) = behind {
                for chunk in known.chunks(self.step_tokens) {
                    self.step(&[(seq, chunk)])?;
                }
            }
        }
        Ok(())
    }

    fn propose(&mut self, requests: &[Draft]) -> Result<Vec<Vec<u32>>> {
        let mut branches = Vec::new();
        let proposals = self.continue_on_forks(requests, &mut branches);
        // The engine goes on after a step that ran out of memory, so a failure must leave no fork.
        branches.into_iter().try_for_each(|branch| self.runner.cache.free(branch))?;
        proposals
    }

    fn forget(&mut self, id: u64) {
        if let Some(Seat { seq, blocks }) = self.seats.remove(&id) {
            self.runner.cache.free(seq).ok();
            self.spare_seats += 1;
            self.spare_blocks += blocks;
        }
    }
}
