//! Planning a step before the tokens of the one before it are known.

use super::{Plan, RequestId, Result, Scheduler};
use crate::cache::PagedKvCache;

impl Scheduler {
    /// [`plan`](Self::plan), while the cache holds a step whose tokens have not been appended. A request that waits for
    /// its token gets a placeholder, or is left out if that token is its last. `None` if it would take a preemption.
    pub(crate) fn plan_ahead(&mut self, cache: &mut PagedKvCache) -> Result<Option<Plan>> {
        Ok(self.fill_plan(cache, true)?.filter(|plan| !plan.entries.is_empty()))
    }
}

impl Plan {
    /// Gives a request's placeholder its token, which comes `dropped` places sooner than was planned.
    pub(crate) fn resolve(&mut self, id: RequestId, token: u32, dropped: usize) {
        if let Ok(index) = self.entries.binary_search_by_key(&id, |entry| entry.request) {
            let entry = &mut self.entries[index];
            entry.start -= dropped;
            self.input.token_ids.get_or_insert_default()[entry.end - entry.tokens] = token;
        }
    }
}
