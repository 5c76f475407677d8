//! Putting a drafter's proposals into a decode step.

use super::Worker;
use crate::scheduler::Plan;
use candle_core::Result;

impl Worker {
    /// A step that `was_launched` already can take no proposals. The drafter is asked all the same, and
    /// if it has any, the next step is not launched ahead.
    pub(super) fn draft(&mut self, plan: &mut Plan, was_launched: bool) -> Result<()> {
        let Some(speculation) = &mut self.speculation else { return Ok(()) };
        if !speculation.begin(plan.entries().len()) {
            return Ok(());
        }
        self.answers.send();
        // A request can end after its next step has been launched.
        let requests = || {
            plan.entries()
                .iter()
                .map(|entry| (entry.request, self.answers.active.get(&entry.request)))
        };
        let wanted =
            requests().map(|(_, active)| active.map_or(0, |active| active.wanted_proposals()));
        let mut room =
            Vec::from_iter(wanted.map(|most| if was_launched { most.min(1) } else { most }));
        if !was_launched {
            self.scheduler.fit_proposals(&self.runner.cache, plan, &mut room)?;
        }
        let replays = self.runner.graphs.limits.batch > 0;
        let asked = requests().zip(&room).filter(|&(_, &most)| most > 0);
        let asked =
            asked.filter_map(|((id, active), &most)| Some(active?.draft(id, most, replays)));
        let mut proposals =
            speculation.propose(&Vec::from_iter(asked), self.info.vocab)?.into_iter();
        if !was_launched {
            let each = room.iter().map(|&most| (most > 0).then(|| proposals.next()).flatten());
            plan.add_proposals(&Vec::from_iter(each.map(Option::unwrap_or_default)));
        }
        Ok(())
    }
}
