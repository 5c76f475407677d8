//! Room in a step for tokens that may turn out to be wrong.

use super::{Entry, MAX_SCORED_TOKENS, Plan, RequestId, Scheduler};
use crate::cache::{CacheError, PagedKvCache};

impl Scheduler {
    /// Lowers the number of proposals `wanted` for each entry to what fits. Nobody is preempted for them.
    pub(crate) fn fit_proposals(
        &self,
        cache: &PagedKvCache,
        plan: &Plan,
        wanted: &mut [usize],
    ) -> Result<(), CacheError> {
        let (all, mut blocks_left) = (&cache.sequences, cache.usage().free_blocks);
        for entry in &plan.entries {
            blocks_left -= all.blocks_needed(all.get(entry.seq)?, entry.tokens);
        }
        let mut tokens_left =
            self.step_tokens.saturating_sub(plan.token_count()).min(MAX_SCORED_TOKENS);
        // Each proposal takes a slot for the state before it.
        if let Some(slots) = &all.states {
            tokens_left = tokens_left.min(slots.free().saturating_sub(plan.entries.len()));
        }
        for (entry, wanted) in plan.entries.iter().zip(wanted) {
            let (sequence, most) = (all.get(entry.seq)?, tokens_left.min(*wanted));
            let needed = |proposed| all.blocks_needed(sequence, entry.tokens + proposed);
            *wanted = (0..=most).rfind(|&n| needed(n) - needed(0) <= blocks_left).unwrap_or(0);
            blocks_left -= needed(*wanted) - needed(0);
            tokens_left -= *wanted;
        }
        Ok(())
    }

    /// Gives a running request tokens that don't end it, of which the cache may hold all but the last.
    pub(crate) fn extend(&mut self, id: RequestId, tokens: &[u32]) {
        if let Some(index) = self.find_running(id) {
            let running = &mut self.running[index];
            tokens.iter().for_each(|&token| running.push(token));
        }
    }
}

impl Plan {
    /// Puts each entry's proposals behind its tokens. They must [fit](Scheduler::fit_proposals).
    pub(crate) fn add_proposals(&mut self, proposals: &[Vec<u32>]) {
        let earlier = std::mem::take(&mut self.input);
        for (entry, more) in self.entries.iter_mut().zip(proposals) {
            let own = &earlier.ids()[entry.end - entry.tokens..entry.end];
            self.input.push(entry.seq, [own, more].concat().into_iter());
            (entry.tokens, entry.proposed, entry.end) =
                (own.len() + more.len(), more.len(), self.input.ids().len());
            self.input.has_proposals |= !more.is_empty();
        }
    }

    /// Gives a placeholder among an entry's proposals its token.
    pub(crate) fn set_proposal(&mut self, index: usize, nth: usize, token: u32) {
        let Entry { end, proposed, .. } = self.entries[index];
        self.input.token_ids.get_or_insert_default()[end - proposed + nth] = token;
    }

    pub(crate) fn proposals(&self, entry: &Entry) -> &[u32] {
        &self.input.ids()[entry.end - entry.proposed..entry.end]
    }
}
