//! Giving each request its tokens, and its reader their events.

use super::generation::{Event, Outcome};
use super::rows::{Requests, Rows};
use super::{EngineError, ModelInfo};
use crate::Choice;
use crate::ops::sample::is_accepted;
use crate::scheduler::{Entry, Plan, RequestId};

/// What a step did for one request.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub generated: usize,
    /// Of its proposals.
    pub accepted: usize,
    pub has_ended: bool,
}

impl Progress {
    /// How many of the entry's last tokens were wrong proposals, or came after one. The cache keeps the others.
    pub fn dropped(&self, entry: &Entry) -> usize {
        entry.proposed - self.generated.saturating_sub(1)
    }
}

#[derive(Default)]
pub struct Answers {
    pub active: Requests,
    /// The latest step's events. Waking their readers takes long enough to leave a GPU idle, so they
    /// wait until the next graph has been launched.
    outgoing: Vec<(async_channel::Sender<Outcome>, Outcome)>,
}

impl Answers {
    pub fn send(&mut self) {
        for (events, outcome) in self.outgoing.drain(..) {
            // If its reader has gone, a cancellation is on its way.
            events.try_send(outcome).ok();
        }
    }

    /// Gives a request an error as its last event.
    pub fn fail(&mut self, id: RequestId, error: EngineError) {
        self.outgoing
            .extend(self.active.get(&id).map(|active| (active.events.clone(), Err(error))));
    }

    /// Takes those of each entry's choices that the sampler has accepted.
    pub fn accept(
        &mut self,
        (plan, rows): (&Plan, &Rows),
        choices: &[Choice],
        info: &ModelInfo,
    ) -> Vec<Progress> {
        let mut all = vec![Progress::default(); plan.entries().len()];
        for (index, (entry, progress)) in plan.entries().iter().zip(&mut all).enumerate() {
            let Some(active) = self.active.get_mut(&entry.request) else { continue };
            active.cached_tokens.get_or_init(|| entry.start);
            if active.max_tokens == 0 {
                progress.has_ended = entry.wants_token;
                self.outgoing
                    .extend(entry.wants_token.then(|| (active.events.clone(), active.readings())));
                continue;
            }
            let mut run = rows
                .sampled(index)
                .map(|row| choices[row].clone())
                .take_while(is_accepted)
                .peekable();
            while let Some(choice) = run.next() {
                let outcome = active.accept(choice, info);
                progress.generated += 1;
                progress.has_ended = !matches!(outcome, Ok(Event { finish: None, .. }));
                self.outgoing.push((active.events.clone(), outcome));
                progress.accepted += usize::from(run.peek().is_some());
                let goes_on = !progress.has_ended && !active.must_restart(info);
                if !(goes_on && run.peek().is_some() && active.keeps_mask()) {
                    break;
                }
            }
        }
        all
    }
}
