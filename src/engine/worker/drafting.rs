//! Putting a drafter's proposals into a decode step.

use super::Worker;
use crate::engine::active::Active;
use crate::engine::answers::Progress;
use crate::engine::draft::{BuiltIn, Computed, Record};
use crate::ops::unpack::select_rows;
use crate::scheduler::{Entry, Plan};
use candle_core::{Result, Tensor};

impl Worker {
    /// A step that `was_launched` already can take no proposals.
    pub(super) fn draft(&mut self, plan: &mut Plan, was_launched: bool) -> Result<()> {
        match self.info.drafter {
            Some(drafter) => self.ask_built_in(drafter, plan, was_launched),
            None => self.ask_given(plan, was_launched),
        }
    }

    /// A request can end after its next step has been launched.
    fn count_each(&mut self, plan: &Plan, count: fn(&mut Active) -> usize) -> Vec<usize> {
        let of = |entry: &Entry| self.answers.active.get_mut(&entry.request).map_or(0, count);
        plan.entries().iter().map(of).collect()
    }

    /// The drafter is asked even about a step that was launched. If it has any proposals, the next step is not.
    fn ask_given(&mut self, plan: &mut Plan, was_launched: bool) -> Result<()> {
        if !self.speculation.as_mut().is_some_and(|own| own.begin(plan.entries().len())) {
            return Ok(());
        }
        self.answers.send();
        let mut room = self.count_each(plan, Active::wanted_proposals);
        match was_launched {
            true => room.iter_mut().for_each(|most| *most = 1.min(*most)),
            false => self.scheduler.fit_proposals(&self.runner.cache, plan, &mut room)?,
        }
        let replays = self.runner.graphs.limits.batch > 0;
        let asked = plan.entries().iter().zip(&room).filter(|&(_, &most)| most > 0);
        let asked = asked.filter_map(|(entry, &most)| {
            Some(self.answers.active.get(&entry.request)?.draft(entry.request, most, replays))
        });
        let Some(speculation) = &mut self.speculation else { return Ok(()) };
        let mut proposals =
            speculation.propose(&Vec::from_iter(asked), self.info.vocab)?.into_iter();
        if !was_launched {
            let each = room.iter().map(|&most| (most > 0).then(|| proposals.next()).flatten());
            plan.add_proposals(&Vec::from_iter(each.map(Option::unwrap_or_default)));
        }
        Ok(())
    }

    /// How many proposals the built-in drafter should make for each of these requests in its next step.
    pub(super) fn built_in_depths(&mut self, plan: &Plan) -> Vec<usize> {
        let is_small = plan.entries().len() <= BuiltIn::MAX_SEQUENCES;
        let Some(drafter) = self.info.drafter.filter(|_| is_small || self.always_drafts) else {
            return Vec::new();
        };
        if self.always_drafts {
            return self.count_each(plan, Active::wanted_proposals);
        }
        let room = self.count_each(plan, Active::room_for_proposals);
        let record = |entry: &Entry| Some(self.answers.active.get(&entry.request)?.record);
        let records = plan.entries().iter().map(record).map(Option::unwrap_or_default);
        drafter.depths(&Vec::<(Record, usize)>::from_iter(records.zip(room)))
    }

    fn ask_built_in(
        &mut self,
        drafter: BuiltIn,
        plan: &mut Plan,
        was_launched: bool,
    ) -> Result<()> {
        let mut depths = if was_launched { Vec::new() } else { self.built_in_depths(plan) };
        if depths.iter().any(|&depth| depth > 0) {
            self.scheduler.fit_proposals(&self.runner.cache, plan, &mut depths)?;
        }
        depths.resize(plan.entries().len(), 0);
        let (mut batch, mut is_narrow, price) = (Vec::new(), true, drafter.price(&depths));
        for (index, (entry, &depth)) in plan.entries().iter().zip(&depths).enumerate() {
            let Some(active) = self.answers.active.get_mut(&entry.request) else { continue };
            active.record.begin_step(price * depth as f64);
            if let Some(&latest) = active.tokens().last().filter(|_| depth > 0) {
                batch.push((index, (entry.seq, latest, depth)));
                is_narrow &= drafter.has_common_tokens(active.tokens());
            }
        }
        if batch.is_empty() {
            return Ok(());
        }
        self.answers.send();
        batch.sort_by_key(|&(_, (.., depth))| std::cmp::Reverse(depth));
        let (indices, batch): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let mut proposals = vec![Vec::new(); depths.len()];
        for (index, own) in
            indices.into_iter().zip(self.runner.draft(drafter.pass(is_narrow), &batch)?)
        {
            proposals[index] = own;
        }
        plan.add_proposals(&proposals);
        Ok(())
    }

    /// Hands a drafter the rows of the tokens that the step has kept.
    pub(super) fn show_hidden_states(
        &mut self,
        plan: &Plan,
        progress: &[Progress],
        states: &Tensor,
    ) -> Result<()> {
        let (mut rows, mut requests) = (Vec::new(), Vec::new());
        for (entry, progress) in plan.entries().iter().zip(progress) {
            if let Some(active) =
                self.answers.active.get(&entry.request).filter(|_| !progress.has_ended)
            {
                let kept = entry.tokens - progress.dropped(entry);
                requests.push((entry, active.tokens(), rows.len(), kept));
                rows.extend((entry.end - entry.tokens..).take(kept).map(|row| row as u32));
            }
        }
        let Some(speculation) = self.speculation.as_mut().filter(|_| !rows.is_empty()) else {
            return Ok(());
        };
        // A copy, as the next step may overwrite the model's.
        let rows = select_rows(states, &Tensor::new(rows, states.device())?, states.dtype())?;
        let computed = requests.into_iter().map(|(entry, tokens, first, count)| {
            let hidden_states = rows.narrow(0, first, count)?;
            Ok(Computed { id: entry.request.0, tokens, start: entry.start, hidden_states })
        });
        speculation.drafter.observe(&computed.collect::<Result<Vec<_>>>()?)
    }
}
