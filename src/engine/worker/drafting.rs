//! Putting a drafter's proposals into a decode step.

use super::Worker;
use super::ahead::Mark;
use crate::cache::{Feed, SeqId, feed::Unread};
use crate::engine::answers::Progress;
use crate::engine::draft::{BuiltIn, Computed, Record};
use crate::ops::sample::Drawn;
use crate::ops::unpack::select_rows;
use crate::scheduler::{Entry, Plan};
use candle_core::{Result, Tensor};

/// The built-in drafter's passes for a step, which the device may still be running.
pub struct Drafts {
    /// The sampler's result for each.
    passes: Vec<Tensor>,
    /// The entry and the sequence of each of their rows.
    rows: (Vec<usize>, Vec<SeqId>),
    end: Mark,
    /// Whether the step goes without them, and they are only compared with its tokens.
    are_guesses: bool,
}

impl Drafts {
    pub fn feed(&self) -> Feed<'_> {
        match self.are_guesses {
            true => Feed::default(),
            false => Feed { unread: None, drafts: &self.passes, drafted: &self.rows.1 },
        }
    }
}

impl Worker {
    /// The most proposals that each request can take, if all of those in the `unread` step are accepted.
    fn room(&mut self, plan: &Plan, unread: Option<&Unread>) -> Vec<usize> {
        let of = |entry: &Entry| {
            // A request can end after its next step has been launched.
            let room = self
                .answers
                .active
                .get_mut(&entry.request)
                .map_or(0, |active| active.room_for_proposals());
            let run = unread.and_then(|unread| unread.runs.get(&entry.seq));
            room.saturating_sub(run.map_or(0, |run| run.proposed as usize + 1))
                .min(self.max_proposals)
        };
        plan.entries().iter().map(of).collect()
    }

    /// The same, or as many as its latest rounds suggest.
    fn wanted(&mut self, plan: &Plan, unread: Option<&Unread>) -> Vec<usize> {
        let room = self.room(plan, unread).into_iter().zip(plan.entries());
        let most = |entry: &Entry| {
            self.answers.active.get(&entry.request).map_or(0, |active| active.most_proposals)
        };
        room.map(|(room, entry)| room.min(most(entry))).collect()
    }

    /// As many of those as the step and the cache have room for.
    pub(super) fn fitted(&self, plan: &Plan, wanted: &[usize]) -> Result<Vec<usize>> {
        let mut fitted = wanted.to_vec();
        if wanted.iter().any(|&count| count > 0) {
            self.scheduler.fit_proposals(&self.runner.cache, plan, &mut fitted)?;
        }
        Ok(fitted)
    }

    /// A step that `was_launched` can take no proposals. The drafter is asked even so, and if it has any, the next step is not.
    pub(super) fn ask_given(&mut self, plan: &mut Plan, was_launched: bool) -> Result<()> {
        if !self.speculation.as_mut().is_some_and(|own| own.begin(plan.entries().len())) {
            return Ok(());
        }
        self.answers.send();
        let mut room = self.wanted(plan, None);
        match was_launched {
            true => room.iter_mut().for_each(|most| *most = 1.min(*most)),
            false => room = self.fitted(plan, &room)?,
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

    fn built_in_for(&self, plan: &Plan) -> Option<BuiltIn> {
        let requests =
            plan.entries().iter().filter_map(|entry| self.answers.active.get(&entry.request));
        Some(self.info.drafter?.for_texts(requests.map(|active| active.tokens())))
    }

    /// How many proposals the built-in drafter should make for each entry.
    pub(super) fn built_in_depths(&mut self, plan: &Plan, unread: Option<&Unread>) -> Vec<usize> {
        let is_small = plan.entries().len() <= BuiltIn::MAX_SEQUENCES;
        let Some(drafter) = self.built_in_for(plan).filter(|_| is_small || self.always_drafts)
        else {
            return Vec::new();
        };
        if self.always_drafts {
            return self.wanted(plan, unread);
        }
        let room = self.room(plan, unread);
        let records = plan.entries().iter().map(|entry| self.record_of(entry));
        drafter.depths(&Vec::from_iter(records.zip(room)))
    }

    fn record_of(&self, entry: &Entry) -> Record {
        self.answers.active.get(&entry.request).map(|active| active.record).unwrap_or_default()
    }

    pub(super) fn launch_drafts(
        &mut self,
        plan: &mut Plan,
        depths: &[usize],
        unread: Option<&Unread>,
    ) -> Result<Option<Drafts>> {
        let mut order = Vec::from_iter((0..depths.len()).filter(|&index| depths[index] > 0));
        let Some(drafter) = self.info.drafter.filter(|_| !order.is_empty()) else {
            return Ok(None);
        };
        order.sort_by_key(|&index| std::cmp::Reverse(depths[index]));
        let entries = order.iter().map(|&index| (plan.entries()[index], depths[index]));
        let has_common_tokens = |(entry, _): (Entry, _)| {
            self.answers
                .active
                .get(&entry.request)
                .is_none_or(|active| drafter.has_common_tokens(active.tokens()))
        };
        let pass = drafter.pass(entries.clone().all(has_common_tokens));
        let records = entries.clone().map(|(entry, _)| self.record_of(&entry));
        let are_guesses = !self.always_drafts && BuiltIn::only_guesses(records);
        let batch = Vec::from_iter(
            entries.map(|(entry, depth)| (entry.seq, plan.input.ids()[entry.end - 1], depth)),
        );
        let passes = self.runner.draft(pass, &batch, unread)?;
        if !are_guesses {
            plan.add_proposals(&Vec::from_iter(depths.iter().map(|&depth| vec![0; depth])));
        }
        let rows = (order, batch.iter().map(|member| member.0).collect());
        Ok(Some(Drafts { passes, rows, end: self.ahead.mark(&self.info.device)?, are_guesses }))
    }

    /// Charges each request for the built-in drafter's proposals, and reads them while their step runs. The sampler needs them.
    pub(super) fn begin_round(&mut self, plan: &mut Plan, drafts: Option<Drafts>) -> Result<()> {
        let Some(drafter) = self.built_in_for(plan) else { return Ok(()) };
        let mut depths = Vec::from_iter(plan.entries().iter().map(|entry| entry.proposed));
        let guesses = drafts.as_ref().filter(|drafts| drafts.are_guesses);
        guesses.iter().flat_map(|drafts| &drafts.rows.0).for_each(|&index| depths[index] = 1);
        for (entry, cost) in plan.entries().iter().zip(drafter.costs(&depths, guesses.is_some())) {
            if let Some(active) = self.answers.active.get_mut(&entry.request) {
                active.record.begin_step(cost);
            }
        }
        let Some(Drafts { passes, rows, end, are_guesses }) = drafts else { return Ok(()) };
        for (nth, pass) in passes.into_iter().enumerate() {
            for (&index, choice) in rows.0.iter().zip(self.ahead.read(&end, &Drawn(pass))?) {
                let (token, request) = (choice.sample.token, plan.entries()[index].request);
                if !are_guesses {
                    plan.set_proposal(index, nth, token);
                } else if let Some(active) = self.answers.active.get_mut(&request) {
                    active.record.guess = Some(token);
                }
            }
        }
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
