//! A step as plain data. The scheduler makes one, and the runner, the cache and the other ranks take it.

use super::SeqId;
use serde::{Deserialize, Serialize};

/// `S` names a sequence: by its handle here, and by its [number](SeqId::number) between ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepInput<S = SeqId> {
    pub sequences: Vec<S>,
    /// The number of new tokens in each sequence.
    pub counts: Vec<usize>,
    pub token_ids: Option<Vec<u32>>,
    /// The tokens that get a row of logits, if not only each sequence's last. Those come first.
    pub rows: Option<Vec<u32>>,
    pub wants_logits: bool,
    pub wants_hidden_states: bool,
    /// Whether each sequence's tokens after its first are proposals, so that the commit must wait for the sampler.
    pub has_proposals: bool,
    /// Set if the step is for the model's built-in drafter, and not for the model.
    pub draft: Option<DraftPass>,
}

/// How a built-in drafter makes one proposal for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DraftPass {
    /// Whether it has a layer in the cache, and so moves on a position with each proposal. If not, it only reads the
    /// model's layers.
    pub stores: bool,
    /// Whether it scores only the start of the vocabulary, where the common tokens are.
    pub is_narrow: bool,
}

impl Default for StepInput {
    fn default() -> Self {
        Self { token_ids: Some(Vec::new()), ..Self::of_counts(&[]) }
    }
}

impl StepInput {
    pub fn of_counts(batch: &[(SeqId, usize)]) -> Self {
        let (sequences, counts) = batch.iter().copied().unzip();
        Self {
            sequences,
            counts,
            token_ids: None,
            rows: None,
            wants_logits: true,
            wants_hidden_states: false,
            has_proposals: false,
            draft: None,
        }
    }

    pub fn of_tokens(batch: &[(SeqId, &[u32])]) -> Self {
        let mut input = Self::default();
        batch.iter().for_each(|&(seq, tokens)| input.push(seq, tokens.iter().copied()));
        input
    }

    pub fn push(&mut self, seq: SeqId, tokens: impl ExactSizeIterator<Item = u32>) {
        self.sequences.push(seq);
        self.counts.push(tokens.len());
        self.token_ids.get_or_insert_default().extend(tokens);
    }

    pub fn ids(&self) -> &[u32] {
        self.token_ids.as_deref().unwrap_or_default()
    }

    /// Whether its tokens go into the cache.
    pub fn stores(&self) -> bool {
        self.draft.is_none_or(|pass| pass.stores)
    }

    /// How many of its tokens a proposal follows. A sequence may be cut back to any of those.
    pub fn inner_tokens(&self) -> usize {
        if self.has_proposals { self.ids().len() - self.sequences.len() } else { 0 }
    }

    /// Each sequence, with its number of new tokens.
    pub fn members(&self) -> impl Iterator<Item = (SeqId, usize)> {
        self.sequences.iter().copied().zip(self.counts.iter().copied())
    }
}

impl<S> StepInput<S> {
    pub fn renamed<T>(self, rename: impl FnMut(S) -> T) -> StepInput<T> {
        StepInput {
            sequences: self.sequences.into_iter().map(rename).collect(),
            counts: self.counts,
            token_ids: self.token_ids,
            rows: self.rows,
            wants_logits: self.wants_logits,
            wants_hidden_states: self.wants_hidden_states,
            has_proposals: self.has_proposals,
            draft: self.draft,
        }
    }
}
