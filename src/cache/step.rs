//! A forward pass as a transaction on the cache, with what the model reads from it and reports to it.

use super::metadata::Metadata;
use super::origin::Embeddings;
use super::parts::Parts;
use super::sequences::{Borrowed, Growth, Sequence};
use super::{PagedKvCache, SeqId};
use crate::kernel::call::Check;
use crate::ops::unpack::{converted, select_rows};
use candle_core::{Result, Tensor};
use std::cell::{Cell, RefCell};
use std::ops::Range;

/// One forward pass over new tokens of several sequences.
///
/// Attend in every layer, then [`commit`](Self::commit). A step that is dropped instead rolls back,
/// and leaves every sequence as it was. If a committed step has left a layer or a recurrent state out,
/// using that is an error for its sequences, until they are truncated to before the step.
#[derive(Debug)]
#[must_use = "a step rolls back unless it is committed"]
pub struct Step<'a> {
    pub(super) cache: &'a mut PagedKvCache,
    pub(super) growth: Growth,
    pub(super) metadata: Metadata,
    pub(super) written: RefCell<Parts>,
    /// What earlier steps of its sequences have left out.
    unreadable: Parts,
    has_given_embeddings: Cell<bool>,
    hidden_states: RefCell<Option<Tensor>>,
    /// Whether a graph ran it. The graph's next launch overwrites the results.
    pub(crate) is_replayed: bool,
}

/// A step that has run, and is neither committed nor rolled back. Until it is, its sequences may be freed,
/// and may take another step only while this one [counts as committed](Self::suppose).
#[derive(Debug)]
pub(crate) struct Pending {
    growth: Growth,
    skipped: Parts,
}

pub(super) const CHECK: Check = Check("Step");

impl<'a> Step<'a> {
    pub(super) fn new(cache: &'a mut PagedKvCache, growth: Growth, metadata: Metadata) -> Self {
        let mut unreadable = Parts::default();
        let skipped =
            growth.sequences(&cache.sequences).flat_map(|(sequence, _)| &sequence.skipped);
        skipped.for_each(|skipped| unreadable.extend(&skipped.parts));
        // No step writes a cross-attention layer, and none leaves anything out of it.
        let (mut written, layers) = (RefCell::new(Parts::default()), cache.storage.layers.iter());
        layers
            .zip(0..)
            .filter(|(layer, _)| layer.is_cross)
            .for_each(|(_, at)| written.get_mut().insert(at));
        let (has_given_embeddings, hidden_states, is_replayed) = Default::default();
        Self {
            cache,
            growth,
            metadata,
            written,
            unreadable,
            has_given_embeddings,
            hidden_states,
            is_replayed,
        }
    }

    /// The `[tokens]` ids, if the step was begun with them.
    pub fn token_ids(&self) -> Result<&Tensor> {
        match self.growth.input.token_ids {
            Some(_) => Ok(&self.metadata.token_ids),
            None => Err(CHECK.error("only a step from begin_token_step has token ids")),
        }
    }

    /// Each token's position for RoPE, as `[tokens]`. That is its index in its sequence, unless its
    /// request has [positions of its own](crate::engine::Request::positions).
    pub fn positions(&self) -> &Tensor {
        &self.metadata.positions
    }

    /// Each sequence, and which of the step's tokens are its own. A graph doesn't replay this.
    pub fn sequences(&self) -> impl Iterator<Item = (SeqId, Range<usize>)> {
        self.growth.input.members().scan(0, |end, (seq, count)| {
            *end += count;
            Some((seq, *end - count..*end))
        })
    }

    /// The [id](crate::engine::Generation::id) and the salt of the engine's request that a sequence
    /// serves. After a preemption, a request has another sequence. Whatever the model does differently
    /// for some requests must show in their salts, or they would share prefixes with the others.
    pub fn request(&self, seq: SeqId) -> Option<(u64, &[u8])> {
        let origin = &self.cache.sequences.get(seq).ok()?.origin;
        Some((origin.request?, &origin.salt))
    }

    /// `embedded`, which is `[tokens, width]`, with the [embeddings](crate::engine::Request::embeddings)
    /// that requests have given in place of some rows. Most steps have none, and then this costs nothing.
    pub fn with_embeddings(&self, embedded: &Tensor) -> Result<Tensor> {
        let (tokens, width) = self.check_rows("embedded", embedded)?;
        let (mut pieces, mut end) = (Vec::new(), 0);
        for (first_row, run, own) in self.given_embeddings() {
            let given = run.values.len() / run.tokens.len();
            CHECK.that(width == given, "the embeddings' width", width, given)?;
            let values = &run.values[own.start * width..own.end * width];
            let rows = Tensor::from_slice(values, (own.len(), width), embedded.device())?;
            let rows = converted(rows, embedded.dtype())?;
            pieces.extend([embedded.narrow(0, end, first_row - end)?, rows]);
            end = first_row + own.len();
        }
        pieces.push(embedded.narrow(0, end, tokens - end)?);
        pieces.retain(|piece| piece.elem_count() > 0);
        self.has_given_embeddings.set(true);
        Tensor::cat(&pieces, 0)
    }

    /// Hands the engine the `[tokens, width]` hidden states that requests may
    /// [ask for](crate::engine::Request::hidden_states). `make` is called only if one does.
    pub fn report_hidden_states(&self, make: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        if self.growth.input.wants_hidden_states {
            let states = make()?;
            self.check_rows("the hidden states", &states)?;
            self.hidden_states.replace(Some(states));
        }
        Ok(())
    }

    /// Whether the engine will read the forward pass's result. If not, the model may skip its head, and
    /// return any tensor.
    pub fn wants_logits(&self) -> bool {
        self.growth.input.wants_logits
    }

    /// Where each sequence's last token is among the step's, as `[seqs]`. When an
    /// [engine](crate::engine) scores a prompt, that prompt's other tokens follow.
    pub fn last_token_indices(&self) -> &Tensor {
        &self.metadata.last_tokens
    }

    /// The rows of a `[tokens, ..]` tensor at [`last_token_indices`](Self::last_token_indices). In a
    /// decode step that is every row, and costs nothing.
    pub fn last_tokens(&self, hidden: &Tensor) -> Result<Tensor> {
        let tokens = self.metadata.positions.elem_count();
        if hidden.dims().first() != Some(&tokens) {
            return Err(CHECK.bad_shape("hidden", hidden, format_args!("[{tokens}, ..]")));
        }
        let (rows, is_matrix) =
            (self.last_token_indices(), hidden.rank() == 2 && hidden.elem_count() > 0);
        match self.metadata.query_starts {
            // candle's gather would have the driver compile its PTX, which takes seconds.
            Some(_) if is_matrix && hidden.dtype().is_float() => {
                self.check_rows("hidden", hidden)?;
                select_rows(hidden, rows, hidden.dtype())
            }
            Some(_) => hidden.contiguous()?.index_select(rows, 0),
            None => Ok(hidden.clone()),
        }
    }

    /// Makes the step's tokens part of their sequences.
    pub fn commit(mut self) {
        self.take_pending().commit(self.cache, &[], false);
    }

    /// Gives the cache back, and leaves the commit for later.
    pub(crate) fn into_pending(mut self) -> Pending {
        self.take_pending()
    }

    fn take_pending(&mut self) -> Pending {
        let skipped = self.written.borrow().complement(self.part_count());
        Pending { growth: std::mem::take(&mut self.growth), skipped }
    }

    pub(crate) fn take_hidden_states(&self) -> Option<Tensor> {
        self.hidden_states.take()
    }

    /// Whether a request has given embeddings for this step that the model never took.
    pub(crate) fn has_unused_embeddings(&self) -> bool {
        !self.has_given_embeddings.get() && self.given_embeddings().next().is_some()
    }

    /// Each run of given embeddings in the step: its first row in the step, and which of its rows those are.
    pub(super) fn given_embeddings(
        &self,
    ) -> impl Iterator<Item = (usize, &Embeddings, Range<usize>)> {
        let sequences = self.growth.sequences(&self.cache.sequences).zip(self.sequences());
        sequences.flat_map(|((Sequence { origin, len, .. }, count), (_, rows))| {
            origin.embeddings_in(&(*len..len + count)).iter().map(move |run| {
                let (start, end) = (run.tokens.start.max(*len), run.tokens.end.min(len + count));
                (rows.start + start - len, run, start - run.tokens.start..end - run.tokens.start)
            })
        })
    }

    /// Checks for a floating-point matrix on the step's device, with a row for each token.
    fn check_rows(&self, name: &str, matrix: &Tensor) -> Result<(usize, usize)> {
        let [_, width] = CHECK.dims(name, matrix, "[tokens, width]")?;
        let tokens = self.positions().elem_count();
        CHECK.shape(name, matrix, &[tokens, width.max(1)])?;
        CHECK.countable("a row's width", &[width])?;
        CHECK.float(name, matrix)?;
        CHECK.device(name, matrix, self.positions()).map(|()| (tokens, width))
    }

    /// The layers and states that it has written so far.
    #[cfg(feature = "cuda")]
    pub(crate) fn written(&self) -> Parts {
        self.written.borrow().clone()
    }

    /// Stands in for the calls of a forward pass that a graph replays, which wrote these parts.
    #[cfg(feature = "cuda")]
    pub(crate) fn replays(&mut self, written: &Parts, hidden_states: Option<Tensor>) -> Result<()> {
        if !self.unreadable.is_empty() {
            let mut parts = (0..self.part_count()).filter(|&part| written.contains(part));
            parts.try_for_each(|part| self.check_readable(part))?;
        }
        self.written.get_mut().extend(written);
        (self.hidden_states, self.is_replayed) = (hidden_states.into(), true);
        Ok(())
    }

    fn part_count(&self) -> usize {
        self.cache.storage.layers.len() + self.cache.storage.states.len()
    }

    pub(super) fn check_readable(&self, part: usize) -> Result<()> {
        if !self.unreadable.contains(part) {
            return Ok(());
        }
        let name = match part.checked_sub(self.cache.storage.layers.len()) {
            Some(state) => format!("recurrent state {state}"),
            None => format!("layer {part}"),
        };
        Err(CHECK.error(format_args!(
            "an earlier step of one of these sequences was committed without {name}, which so holds \
             nothing for its tokens. Use every layer in every step"
        )))
    }

    /// Each token's index in its sequence, and how long the sequence was when the token became known.
    /// If the engine gave no prompt length, the prompt is taken to end with this step.
    #[cfg(feature = "models")]
    pub(crate) fn positions_and_lengths(&self) -> impl Iterator<Item = (usize, usize)> {
        self.growth.sequences(&self.cache.sequences).flat_map(|(sequence, count)| {
            let end = sequence.len + count;
            let prompt_len = sequence.origin.prompt_len.unwrap_or(end);
            (sequence.len..end).map(move |position| (position, prompt_len.max(position + 1)))
        })
    }

    /// How the model's built-in drafter is to run, if the step is for that.
    #[cfg(feature = "models")]
    pub(crate) fn draft_pass(&self) -> Option<super::DraftPass> {
        self.growth.input.draft
    }

    /// Ends a drafter's step, so that its next can build on it.
    pub(crate) fn into_borrowed(mut self) -> Borrowed {
        self.cache.sequences.borrow(std::mem::take(&mut self.growth))
    }

    /// Whether all of its tokens are the first of one sequence.
    pub(crate) fn is_one_beginning(&self) -> bool {
        let mut sequences = self.growth.sequences(&self.cache.sequences);
        let whole = |(sequence, count): (&Sequence, _)| {
            sequence.len == 0 && count == self.positions().elem_count()
        };
        sequences.next().is_some_and(whole)
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        // The step's tables are freed in this thread's stream.
        self.cache.workspace.enter(self.cache.device()).ok();
        self.cache.workspace.leave();
        self.cache.sequences.roll_back(std::mem::take(&mut self.growth));
    }
}

impl Pending {
    /// Gives the tokens that were only placeholders when the step began.
    pub fn resolve(&mut self, token_ids: &[u32]) {
        token_ids.clone_into(self.growth.input.token_ids.get_or_insert_default());
    }

    /// Lets the next step build on all of this one's tokens, or stops that.
    pub fn suppose(&mut self, cache: &mut PagedKvCache, is_committed: bool) {
        cache.sequences.exchange(&mut self.growth, if is_committed { 1 } else { -1 });
    }

    /// While it counts as committed: the slot of the state after each sequence's last token, and then after each inner one.
    pub fn states(&self, cache: &PagedKvCache) -> Vec<u32> {
        let state =
            |&seq| cache.sequences.get(seq).ok().and_then(|own| own.state).unwrap_or(u32::MAX);
        self.growth
            .input
            .sequences
            .iter()
            .map(state)
            .chain(self.growth.inner_states.iter().copied())
            .collect()
    }

    /// Keeps all but the last `dropped` tokens of each sequence. Their blocks stay too if a step `is_built_on` this one.
    pub fn commit(self, cache: &mut PagedKvCache, dropped: &[usize], is_built_on: bool) {
        cache.sequences.commit(self.growth, dropped, &self.skipped, is_built_on);
    }

    pub fn roll_back(self, cache: &mut PagedKvCache) {
        cache.sequences.roll_back(self.growth);
    }
}
