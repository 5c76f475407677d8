//! Planning a decode step before the tokens of the one before it are known.

use super::{Entry, Plan, Scheduler, most_sequences};
use crate::cache::{PagedKvCache, StepInput};

impl Scheduler {
    /// The plan that would follow `plan`, once that is committed and if none of its requests ends, as
    /// long as that has the same requests with one token each. Its tokens are placeholders.
    pub(crate) fn plan_after(&self, cache: &PagedKvCache, plan: &Plan) -> Option<Plan> {
        let (count, free) = (plan.entries.len(), cache.usage().free_blocks);
        let is_blocked =
            |oldest| self.blocked.is_some_and(|(of, needed)| of == oldest && needed > free);
        let admits_none = count >= self.max_sequences.min(most_sequences(cache))
            || self.waiting.keys().next().copied().is_none_or(is_blocked);
        if !admits_none || self.removed > 0 || self.running.len() != count {
            return None;
        }
        let mut needed = 0;
        for (entry, running) in plan.entries.iter().zip(&self.running) {
            let decodes = entry.wants_token
                && entry.tokens == 1
                && !entry.scored
                && entry.request == running.id;
            (decodes && running.len() + 1 < running.request.max_len).then_some(())?;
            needed += cache.sequences.blocks_needed(cache.sequences.get(entry.seq).ok()?, 1);
        }
        let next = |entry: &Entry| Entry { start: entry.start + 1, ..*entry };
        (needed <= free && cache.sequences.check_states(count).is_ok()).then(|| Plan {
            entries: plan.entries.iter().map(next).collect(),
            input: StepInput {
                token_ids: Some(vec![0; count]),
                is_tentative: true,
                ..plan.input.clone()
            },
        })
    }
}
