//! When to speculate. Whether it pays depends on the model, the device, the batch and the text, so it
//! is measured: each step is held against plain ones of the same batch size.
//!
//! Drafting stops once it has cost one step's time more than it has saved. It is tried again when
//! that loss has become a small share of the time spent on plain steps since.

use std::collections::HashMap;

/// The share of the time that failed trials may take.
const ALLOWANCE: f64 = 0.02;
/// Both are in plain steps' time: the most that earlier gains may offset of later losses, and the
/// most time that catching up may have cost.
const MAX_SAVINGS: f64 = 4.;
const MAX_DEBT: f64 = 100.;
/// After so many speculative steps a plain one is timed again, as its time changes with the
/// contexts.
const MAX_UNTIMED_STEPS: usize = 32;

/// A decode step, with times in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lap {
    pub sequences: usize,
    pub generated: usize,
    /// Whether the step had nothing but one token of each sequence.
    pub is_plain: bool,
    pub catching_up: f64,
    pub proposing: f64,
    pub stepping: f64,
}

#[derive(Debug, Default)]
pub struct Pace {
    /// The times of the last two plain steps of each batch size. The lesser counts, as either may
    /// have been disturbed.
    plain_steps: HashMap<usize, [f64; 2]>,
    untimed_steps: usize,
    stake: f64,
    balance: f64,
}

impl Pace {
    fn plain_time(&self, sequences: usize) -> Option<f64> {
        self.plain_steps.get(&sequences).map(|&[a, b]| a.min(b)).filter(|&time| time > 0.)
    }

    pub fn should_speculate(&mut self, sequences: usize) -> bool {
        let Some(plain) = self.plain_time(sequences) else { return false };
        if self.balance >= 0. {
            self.stake = self.stake.max(plain);
        }
        self.stake > 0.
            && self.balance > -MAX_DEBT * plain
            && self.untimed_steps < MAX_UNTIMED_STEPS
    }

    /// Whether it is sure not to speculate for some steps.
    pub fn is_resting(&self) -> bool {
        self.balance < 0. && self.stake == 0.
    }

    pub fn record(&mut self, lap: Lap) {
        self.untimed_steps += 1;
        if lap.is_plain {
            let [before, latest] = self.plain_steps.entry(lap.sequences).or_default();
            (*before, *latest, self.untimed_steps) = (*latest, lap.stepping, 0);
        }
        let Some(plain) = self.plain_time(lap.sequences) else { return };
        let worth = plain * lap.generated as f64 / lap.sequences as f64;
        let gain = if lap.is_plain { 0. } else { worth - lap.stepping } - lap.proposing;
        let savings = MAX_SAVINGS * plain;
        self.stake = (self.stake + gain).clamp(0., savings);
        self.balance = (self.balance + ALLOWANCE * worth + gain - lap.catching_up).min(savings);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time for 5,000 tokens a sequence, over that of plain steps. After so many tokens, a
    /// speculative step gives `outcome`: its tokens for each sequence, and its time in plain steps.
    fn cost(sequences: usize, catching_up: f64, outcome: impl Fn(usize) -> (usize, f64)) -> f64 {
        let (mut pace, mut tokens, mut time) = (Pace::default(), 0, 0.);
        while tokens < 5000 {
            let mut lap = Lap {
                sequences,
                generated: sequences,
                is_plain: true,
                stepping: 1.,
                ..Lap::default()
            };
            if pace.should_speculate(sequences) {
                let (each, stepping) = outcome(tokens);
                lap = Lap {
                    generated: each * sequences,
                    is_plain: false,
                    catching_up,
                    stepping,
                    ..lap
                };
            }
            pace.record(lap);
            tokens += lap.generated / sequences;
            time += lap.stepping + lap.catching_up;
        }
        time / tokens as f64
    }

    #[test]
    fn misses_and_large_batches_cost_under_3_percent() {
        for (sequences, outcome) in [(1, (1, 1.05)), (1, (1, 2.)), (1, (1, 9.)), (256, (2, 8.))] {
            assert!(cost(sequences, 0., |_| outcome) < 1.03, "{outcome:?}");
            assert!(cost(sequences, 5., |_| outcome) < 1.03, "{outcome:?}");
        }
        // Each step gains, and catching up takes more than that.
        assert!(cost(1, 3., |_| (2, 1.)) < 1.05);
    }

    #[test]
    fn hits_keep_nearly_all_of_their_gain() {
        assert!(cost(1, 0., |_| (8, 2.)) < 0.26);
        assert!(cost(1, 0., |tokens| (if tokens % 3 == 0 { 1 } else { 4 }, 1.5)) < 0.55);
    }

    #[test]
    fn it_follows_the_text() {
        for is_first in [true, false] {
            let outcome = |tokens| (if (tokens < 2500) == is_first { 8 } else { 1 }, 2.);
            assert!(cost(1, 0., outcome) < (0.26 + 1.03) / 2. + 0.01);
        }
    }
}
