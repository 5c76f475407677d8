//! Beginning a step whose tokens are still on the device.
//!
//! The host plans such a step with placeholders, and as if every proposal of the step before had been accepted. With the
//! metadata it uploads *amendments*, from which the device writes the true tokens, and moves each sequence back to its last
//! accepted one.

use super::SeqId;
use super::metadata::{MetadataShape, Sections};
use super::sequences::{Growth, Sequences};
use crate::kernel::abi::amend::{Amendment, REJECTED_BITS, ROUND_TOKENS, Run};
use candle_core::{Result, Tensor};
use std::collections::HashMap;

/// The step before, whose choices the host has not read.
pub struct Unread {
    /// The sampler's result.
    pub choices: Tensor,
    pub runs: HashMap<SeqId, Run>,
    /// The slot of the recurrent state at each of its rows, if it has proposals and the cache has states.
    pub states: Vec<u32>,
}

/// Where a step's placeholders get their tokens.
#[derive(Clone, Copy, Default)]
pub struct Feed<'a> {
    pub unread: Option<&'a Unread>,
    /// The sampler's result for each of the built-in drafter's passes so far.
    pub drafts: &'a [Tensor],
    /// Whose the rows of those are.
    pub drafted: &'a [SeqId],
}

fn amendment(to: usize, run: Run, source: usize, value: impl Fn(u32) -> usize) -> Amendment {
    let mut values = [0; ROUND_TOKENS as usize];
    (0..=run.proposed).for_each(|accepted| values[accepted as usize] = value(accepted) as u32);
    Amendment { to: to as u32, run, values, source: source as u32 }
}

impl Feed<'_> {
    pub fn is_empty(&self) -> bool {
        self.unread.is_none() && self.drafts.is_empty()
    }

    pub fn sources(&self) -> impl Iterator<Item = &Tensor> {
        self.unread.map(|unread| &unread.choices).into_iter().chain(self.drafts)
    }

    /// The most that a step of this shape can have.
    #[cfg(feature = "cuda")]
    pub fn most_amendments(shape: MetadataShape) -> usize {
        shape.tokens * (2 + shape.groups) + 2 * shape.seqs
    }

    pub(super) fn amendments(
        &self,
        shape: MetadataShape,
        growth: &Growth,
        all: &Sequences,
    ) -> Vec<Amendment> {
        let (mut list, mut first, input) = (Vec::new(), 0, &growth.input);
        let Sections { token_ids, positions, slots, context_lens, states } = shape.sections();
        // A drafter's later passes go on from its own token and state.
        let goes_on = input.draft.is_some() && !self.drafts.is_empty();
        let members = input.sequences.iter().zip(growth.sequences(all));
        for (member, (seq, (sequence, count))) in members.enumerate() {
            let tokens = first..first + count;
            first = tokens.end;
            if let Some(row) = self.drafted.iter().position(|drafted| drafted == seq) {
                let passes =
                    if goes_on { self.drafts.len() - 1..self.drafts.len() } else { 0..count - 1 };
                for (pass, token) in passes.zip(tokens.clone().skip(usize::from(!goes_on))) {
                    let source = usize::from(self.unread.is_some()) + pass + 1;
                    let at = |_| row * self.drafts[pass].dims()[1];
                    list.push(amendment(token_ids + token, Run::default(), source, at));
                }
            }
            let Some((unread, &run)) = self.unread.and_then(|of| Some((of, of.runs.get(seq)?)))
            else {
                continue;
            };
            if !goes_on {
                let at = |accepted| run.row(accepted) as usize * unread.choices.dims()[1];
                list.push(amendment(token_ids + tokens.start, run, 1, at));
            }
            if run.proposed == 0 {
                continue;
            }
            let len = |accepted: u32| sequence.len - (run.proposed - accepted) as usize;
            for (offset, token) in tokens.enumerate() {
                let position = |accepted| sequence.origin.position(len(accepted) + offset) as usize;
                list.push(amendment(positions + token, run, 0, position));
                for (group, table) in sequence.tables.iter().filter(|_| input.stores()).enumerate()
                {
                    let slot = |accepted| table.slot(len(accepted) + offset, all.block_size);
                    list.push(amendment(slots + group * shape.tokens + token, run, 0, slot));
                }
            }
            let stored = if input.stores() { count } else { 0 };
            list.push(amendment(context_lens + member, run, 0, |accepted| len(accepted) + stored));
            if shape.has_states && !goes_on {
                let state = |accepted| unread.states[run.row(accepted) as usize] as usize;
                list.push(amendment(states + member, run, 0, state));
            }
        }
        list
    }

    /// What `amend.cu` does, for any other device.
    pub(super) fn amend_on_host(&self, amendments: &[Amendment], words: &mut [u32]) -> Result<()> {
        let read = |source: &Tensor| source.flatten_all()?.to_vec1::<u32>();
        let sources = self.sources().map(read).collect::<Result<Vec<_>>>()?;
        let row_words = self.unread.map_or(0, |unread| unread.choices.dims()[1]);
        for &Amendment { to, run, values, source } in amendments {
            let counts =
                |&next: &u32| sources[0][run.row(next) as usize * row_words + 1] != REJECTED_BITS;
            let value = values[(1..=run.proposed).filter(counts).count()];
            words[to as usize] = match source.checked_sub(1) {
                Some(source) => sources[source as usize][value as usize],
                None => value,
            };
        }
        Ok(())
    }
}
