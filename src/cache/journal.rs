//! What is done to a cache between its steps, so that other ranks can do the same to theirs.
//!
//! A cache chooses its blocks from nothing but the calls that it has had. So do those that copy it.

use super::{PagedKvCache, Result, SeqId};
use serde::{Deserialize, Serialize};

/// All that a scheduler does.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Add,
    AddWithPrefix {
        prompt: Vec<u32>,
        salt: Vec<u8>,
    },
    /// By its [number](SeqId::number).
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
        let _: SeqId = match change {
            Change::Add => self.add_sequence(),
            Change::AddWithPrefix { prompt, salt } => {
                self.add_sequence_with_prefix(&prompt, &salt).0
            }
            Change::Free(number) => return self.free(self.sequences.numbered(number)),
        };
        Ok(())
    }
}
