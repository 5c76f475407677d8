//! Which slots hold recurrent states, and which states are saved for prefix reuse.
//!
//! A state never changes. A step reads each sequence's slot and writes a fresh one, and the commit
//! gives the old one back. So rolling back, forking and saving a state all copy nothing.

use super::parts::Parts;
use super::pool::{Content, Pool, PrefixId};

/// A state is worth its memory, and a step of its own, if it spares this many tokens.
const WORTH_SAVING: usize = 256;
/// A chat's next turn may spell this many of a prompt's last tokens otherwise, as when the template
/// leaves out the opening of an answer's thinking.
const UNSETTLED_TOKENS: usize = 16;

fn name(prefix: PrefixId) -> Content {
    Content::of_group(0, prefix)
}

pub fn find_saved(slots: &Pool, prefix: PrefixId) -> Option<u32> {
    slots.find(&name(prefix)).map(|(slot, _)| slot)
}

/// What one sequence has saved.
#[derive(Clone, Debug, Default)]
pub struct Saves {
    /// Its length at the latest state that it will not replace.
    lasting_len: usize,
    /// The state that its next save replaces. A long answer would otherwise evict every other
    /// sequence's saved states.
    passing: Option<PrefixId>,
    /// The length of the prefix that it shares with others. A state is saved there, if only their
    /// blocks were cached so far.
    shared_len: usize,
}

impl Saves {
    pub fn new(reused_len: usize, shared_len: usize) -> Self {
        Self { lasting_len: reused_len, passing: None, shared_len }
    }

    /// Offers the state that a step of `count` tokens has left at `len`, the end of `prefix`.
    pub fn save(
        &mut self,
        slot: u32,
        prefix: PrefixId,
        [len, count]: [usize; 2],
        skipped: Option<&Parts>,
        slots: &mut Pool,
    ) {
        if let Some(replaced) = self.passing.take().and_then(|prefix| find_saved(slots, prefix)) {
            slots.hold(replaced);
            slots.withdraw(replaced);
            slots.release(replaced);
        }
        if count > 1 && len >= self.lasting_len + WORTH_SAVING {
            self.lasting_len = len;
        } else if find_saved(slots, prefix).is_none() {
            self.passing = Some(prefix);
        }
        slots.publish(slot, name(prefix), skipped);
    }

    pub fn truncate(&mut self, len: usize) {
        *self = Self::new(self.lasting_len.min(len), self.shared_len.min(len));
    }

    /// Where a step from `len` to at most `limit` should end, on the way to `goal`. States are saved
    /// only where a step ends with a block.
    pub fn step_end(&self, [len, limit, goal]: [usize; 3], block_size: usize) -> usize {
        let whole_blocks = |len: usize| len / block_size * block_size;
        let stops = [self.shared_len, whole_blocks(goal.saturating_sub(UNSETTLED_TOKENS))];
        let worthwhile = stops.into_iter().filter(|&stop| stop >= self.lasting_len + WORTH_SAVING);
        let ends = worthwhile.chain((limit < goal).then(|| whole_blocks(limit)));
        ends.filter(|&end| end > len).fold(limit, usize::min)
    }
}
