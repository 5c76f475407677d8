//! One step: run the model, sample, and give each request its tokens.

use super::Worker;
use super::drafting::Drafts;
use crate::cache::{Feed, feed::Unread};
use crate::engine::answers::Progress;
use crate::engine::rows::{Rows, reported};
use crate::engine::runner::StepOutput;
use crate::parallel::Group;
use crate::scheduler::{Entry, Plan};
use candle_core::Result;
use std::time::Instant;

/// A step that the device has been given.
pub struct Launched {
    output: StepOutput,
    drafts: Option<Drafts>,
}

impl Worker {
    /// Whether each request only goes on with its answer.
    pub(super) fn is_decode(&self, plan: &Plan) -> bool {
        plan.entries().iter().all(|entry| {
            let active = self.answers.active.get(&entry.request);
            entry.has_placeholder
                || entry.wants_token
                    && entry.tokens == 1 + entry.proposed
                    && active.is_none_or(|active| active.generated > 0)
        })
    }

    /// The built-in drafter makes so many proposals for each entry first, and the plan gets placeholders for them unless they are guesses.
    pub(super) fn launch(
        &mut self,
        plan: &mut Plan,
        depths: &[usize],
        unread: Option<&Unread>,
    ) -> Result<Launched> {
        let drafts = self.launch_drafts(plan, depths, unread)?;
        let feed = drafts.as_ref().map_or(Feed::default(), Drafts::feed);
        let input = Rows::new(plan, &self.answers.active).input(self.is_observed());
        Ok(Launched { output: self.runner.run(input, Feed { unread, ..feed })?, drafts })
    }

    #[cfg_attr(not(feature = "grammar"), allow(unused_variables))]
    fn has_masks(&self, plan: &Plan) -> bool {
        #[cfg(feature = "grammar")]
        return plan.entries().iter().any(|entry| {
            self.answers.active.get(&entry.request).is_some_and(|active| active.guide.is_some())
        });
        #[cfg(not(feature = "grammar"))]
        false
    }

    fn is_observed(&self) -> bool {
        self.speculation.as_ref().is_some_and(|own| own.reads_hidden_states)
    }

    fn launch_in_turn(&mut self, plan: &mut Plan, may_draft: bool) -> Result<Launched> {
        // The last step's events wait only for a graph's launch, which is quick.
        let has_prompt = plan.entries().iter().any(|entry| entry.tokens > 1 + entry.proposed);
        if has_prompt || self.runner.graphs.captures() == 0 {
            self.answers.send();
        }
        let wanted = if may_draft { self.built_in_depths(plan, None) } else { Vec::new() };
        self.launch(plan, &self.fitted(plan, &wanted)?, None)
    }

    /// `launched` is there if the step was launched ahead.
    pub(super) fn step(&mut self, plan: &mut Plan, launched: Option<Launched>) -> Result<()> {
        let (is_decode, was_launched) = (self.is_decode(plan), launched.is_some());
        let may_draft = is_decode && self.shortage.limit().is_none();
        if may_draft {
            self.ask_given(plan, was_launched)?;
        }
        let Launched { output, drafts } =
            launched.map_or_else(|| self.launch_in_turn(plan, may_draft), Ok)?;
        // After masks the device is about to run dry, so the events wait until it has its next step.
        if !(was_launched && is_decode && self.has_masks(plan)) {
            self.answers.send();
        }
        if is_decode {
            self.begin_round(plan, drafts)?;
        }
        let progress = self.advance(plan, output)?;
        if let Some(warning) = &self.runner.graphs.warning {
            self.report.warning.get_or_init(|| warning.clone());
        }
        for (entry, progress) in plan.entries().iter().zip(&progress) {
            self.follow_up(entry, *progress)?;
        }
        self.resolve_launched(plan, &progress)?;
        #[cfg(feature = "grammar")]
        if self.has_masks(plan) {
            self.make_masks()?;
        }

        let generated = progress.iter().map(|progress| progress.generated).sum();
        if let Some(speculation) = self.speculation.as_mut().filter(|_| may_draft) {
            speculation.end(plan.token_count(), generated);
        }
        // The events go out after this, so whoever reads a last event finds it counted.
        let elapsed = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        self.publish(|stats| {
            let phase = if is_decode { &mut stats.decode } else { &mut stats.prefill };
            phase.tokens += if is_decode { generated } else { plan.token_count() };
            phase.time += elapsed;
            stats.generated_tokens += generated;
            stats.steps_launched_ahead += usize::from(was_launched);
            stats.proposed_tokens +=
                plan.entries().iter().map(|entry| entry.proposed).sum::<usize>();
            stats.accepted_tokens +=
                progress.iter().map(|progress| progress.accepted).sum::<usize>();
        });
        Ok(())
    }

    fn advance(
        &mut self,
        plan: &Plan,
        StepOutput { logits, hidden_states }: StepOutput,
    ) -> Result<Vec<Progress>> {
        let rows = Rows::new(plan, &self.answers.active);
        rows.read_hidden_states(hidden_states.as_ref(), &mut self.answers.active)?;
        let drawn = rows.draw(&logits, self.info.vocab, &mut self.answers.active)?;
        // The next step may want their memory.
        drop(logits);
        let hidden_states = hidden_states.filter(|_| self.is_observed());
        let choices = match drawn {
            Some(drawn) => self.read_and_launch_next((plan, &rows), &drawn)?,
            None => self.info.device.synchronize().map(|()| Vec::new())?,
        };
        // A sum that was aborted leaves noise, and no error.
        self.info.group.iter().try_for_each(Group::check)?;
        let progress = self.answers.accept((plan, &rows), &choices, &self.info);

        if plan.input.has_proposals {
            let dropped =
                plan.entries().iter().zip(&progress).map(|(entry, own)| own.dropped(entry));
            self.runner.commit(&Vec::from_iter(dropped), plan.input.ids())?;
        }
        if self.is_observed() {
            self.show_hidden_states(plan, &progress, reported(hidden_states.as_ref())?)?;
        }
        Ok(progress)
    }

    /// Tells the scheduler what a step has done for a request.
    fn follow_up(&mut self, entry: &Entry, progress: Progress) -> Result<()> {
        let id = entry.request;
        if progress.has_ended {
            return self.end(id);
        }
        let Some(active) = self.answers.active.get_mut(&id).filter(|_| progress.generated > 0)
        else {
            return Ok(());
        };
        active.count_proposals(entry.proposed, progress.accepted);
        self.scheduler.extend(id, &active.tokens()[active.tokens().len() - progress.generated..]);
        if active.must_restart(&self.info) {
            self.scheduler.restart(&mut self.runner.cache, id, active.origin(id, &self.info))?;
        }
        #[cfg(feature = "grammar")]
        self.order_mask(id)?;
        Ok(())
    }
}
