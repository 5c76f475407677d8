//! The engine's side of drafting: asking for proposals, and timing what comes of them.

use super::pace::{Lap, Pace};
use super::{Draft, Drafter, MAX_PROPOSALS};
use crate::graph::CAPTURE_TIME;
use candle_core::{Result, bail};
use std::time::Instant;

/// How many proposals a request may have in its first speculative step.
pub const FIRST_PROPOSALS: usize = 2;

/// The same for its next, once so many were `proposed` and `accepted`.
pub fn next_proposals(most: usize, proposed: usize, accepted: usize) -> usize {
    match accepted == proposed {
        true => most.max(2 * accepted).min(MAX_PROPOSALS),
        false => most.midpoint(accepted + 1),
    }
}

/// A clock that stands still while a graph is captured. That takes as long as many steps, but only
/// once, so it says nothing of whether drafting pays.
fn now() -> Instant {
    Instant::now() - CAPTURE_TIME.get()
}

pub struct Speculation {
    pub drafter: Box<dyn Drafter>,
    pub reads_hidden_states: bool,
    /// `None` if it never backs off.
    pace: Option<Pace>,
    /// Whether the drafter had nothing to propose when it was last asked.
    is_silent: bool,
    lap: Lap,
    since: Instant,
}

impl Speculation {
    pub fn new(drafter: Box<dyn Drafter>, backs_off: bool) -> Self {
        let (pace, reads_hidden_states) =
            (backs_off.then(Pace::default), drafter.reads_hidden_states());
        Self {
            drafter,
            reads_hidden_states,
            pace,
            is_silent: false,
            lap: Lap::default(),
            since: now(),
        }
    }

    fn split_time(&mut self) -> f64 {
        let earlier = std::mem::replace(&mut self.since, now());
        (self.since - earlier).as_secs_f64()
    }

    /// Begins a decode step, and returns whether it should have proposals.
    pub fn begin(&mut self, sequences: usize) -> bool {
        (self.lap, self.since) = (Lap { sequences, ..Lap::default() }, now());
        self.pace.as_mut().is_none_or(|pace| pace.should_speculate(sequences))
    }

    /// Whether the next step may be launched without waiting for proposals.
    pub fn is_resting(&self) -> bool {
        !self.reads_hidden_states
            && self.pace.as_ref().is_some_and(|pace| pace.is_resting() || self.is_silent)
    }

    /// A list for each request, of tokens that it has room for and that the model knows.
    pub fn propose(&mut self, requests: &[Draft], vocab: usize) -> Result<Vec<Vec<u32>>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        self.drafter.catch_up(requests)?;
        self.lap.catching_up = self.split_time();
        let mut proposals = self.drafter.propose(requests)?;
        self.lap.proposing = self.split_time();
        if proposals.len() != requests.len() {
            bail!(
                "the drafter returned {} lists of proposals for {} requests",
                proposals.len(),
                requests.len()
            );
        }
        for (own, request) in proposals.iter_mut().zip(requests) {
            let known = own.iter().take_while(|&&token| (token as usize) < vocab).count();
            own.truncate(known.min(request.most));
        }
        self.is_silent = proposals.iter().all(Vec::is_empty);
        Ok(proposals)
    }

    /// Ends the step, which `computed` and `generated` so many tokens.
    pub fn end(&mut self, computed: usize, generated: usize) {
        let (stepping, is_plain) = (self.split_time(), computed == self.lap.sequences);
        if let Some(pace) = &mut self.pace {
            pace.record(Lap { generated, is_plain, stepping, ..self.lap });
        }
    }
}
