//! What is done to a cache between its steps, so that other ranks can do the same to theirs.
//!
//! A cache chooses its blocks from nothing but the calls that it has had. So do those that copy it.

use super::{Origin, PagedKvCache, Result};
use serde::{Deserialize, Serialize};

/// All that a scheduler does.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    /// With the prompt, if the sequence takes part in prefix reuse.
    Add(Origin, Option<Vec<u32>>),
    /// By its [number](super::SeqId::number).
    Free(usize),
}

impl PagedKvCache {
    pub(super) fn note(&mut self, change: impl FnOnce() -> Change) {
        if let Some(journal) = &mut self.journal {
            journal.push(change());
        }
    }

    /// The changes since the last call. None are kept before the first.
    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        self.journal.replace(Vec::new()).unwrap_or_default()
    }

    pub(crate) fn apply(&mut self, change: Change) -> Result<()> {
        match change {
            Change::Add(origin, prompt) => drop(self.add(origin, prompt.as_deref())),
            Change::Free(number) => self.free(self.sequences.numbered(number))?,
        }
        Ok(())
    }
}
