//! When a drafter that came with the model is asked, and for how many tokens.
//!
//! It is on by default, where a seed must give the same answer in every run. So the choice reads no clock, and keeps nothing
//! from requests that have ended. It weighs each request's acceptance so far against an estimate of what the round would
//! cost. Times are multiples of a step without proposals.

use super::MAX_PROPOSALS;
use crate::cache::DraftPass;

/// The share of an answer's time that proposals which were wrong may take.
const ALLOWANCE: f64 = 0.007;
/// The most that earlier gains may offset of later losses.
const MAX_SAVINGS: f64 = 3.;
/// A request starts as if three in four of so many proposals had been accepted.
const PRIOR_TRIALS: f64 = 4.;
const PRIOR_ACCEPTANCE: f64 = 0.75;
/// Each step multiplies a request's counts by this, so that its acceptance follows the latest text.
const FADING: f64 = 0.95;
/// A step of more tokens, proposals included, has no CUDA graph.
const MAX_STEP_TOKENS: usize = 64;
/// A text has common tokens if at most `MAX_RARE` of its last `RECENT_TOKENS` are not. A chat template's are a few.
const RECENT_TOKENS: usize = 64;
const MAX_RARE: usize = 8;

/// What the engine knows of a model's own drafter.
#[derive(Clone, Copy, Debug)]
pub struct BuiltIn {
    /// See [`DraftPass::stores`].
    pub stores: bool,
    /// How many tokens a narrow pass scores, if the drafter has one.
    pub common_tokens: Option<usize>,
    /// The time to make one proposal, and the same in a narrow pass.
    pub draft_time: f64,
    pub narrow_draft_time: f64,
    /// What having any proposals adds to a step, beside their tokens.
    pub checking_time: f64,
    /// What the second token of a step adds to its time, and what each further one does.
    pub token_times: [f64; 2],
}

/// How a request's proposals have fared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record {
    hits: f64,
    trials: f64,
    /// The time that they have saved, and the allowance. While it is negative, there are none.
    balance: f64,
}

impl Record {
    fn acceptance(&self) -> f64 {
        (self.hits + PRIOR_ACCEPTANCE * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS)
    }

    /// The first proposal comes alone, so that a drafter that is never right loses little.
    fn most(&self) -> usize {
        if self.balance < 0. { 0 } else { 1 + self.hits.round() as usize }
    }

    /// A step that is launched ahead is planned after this, and before the proposals are counted.
    pub fn begin_step(&mut self, cost: f64) {
        (self.hits, self.trials) = (self.hits * FADING, self.trials * FADING);
        self.balance = (self.balance + ALLOWANCE).min(MAX_SAVINGS) - cost;
    }

    /// A proposal after a wrong one says nothing.
    pub fn count(&mut self, proposed: usize, accepted: usize) {
        self.hits += accepted as f64;
        self.trials += proposed.min(accepted + 1) as f64;
        self.balance += accepted as f64;
    }
}

impl BuiltIn {
    /// A larger batch gets no proposals.
    pub const MAX_SEQUENCES: usize = 16;

    pub(crate) fn pass(&self, may_be_narrow: bool) -> DraftPass {
        DraftPass { stores: self.stores, is_narrow: may_be_narrow && self.common_tokens.is_some() }
    }

    /// Whether a narrow pass would do for this text. It would not for most languages other than English.
    pub(crate) fn has_common_tokens(&self, text: &[u32]) -> bool {
        let is_rare =
            |&&token: &&u32| self.common_tokens.is_some_and(|count| token as usize >= count);
        text.iter().rev().take(RECENT_TOKENS).filter(is_rare).count() <= MAX_RARE
    }

    /// With the times that hold for a batch of these texts.
    pub(crate) fn for_texts<'a>(self, mut texts: impl Iterator<Item = &'a [u32]>) -> Self {
        let is_narrow = texts.all(|text| self.has_common_tokens(text));
        if is_narrow { Self { draft_time: self.narrow_draft_time, ..self } } else { self }
    }

    /// The time of a round with so many proposals for each sequence, over that of their plain step.
    fn round_time(&self, depths: &[usize]) -> f64 {
        let [second, further] = self.token_times;
        let step = |tokens: usize| match tokens {
            ..2 => 1.,
            _ => 1. + second + further * (tokens - 2) as f64,
        };
        let (deepest, proposals) =
            (depths.iter().max().unwrap_or(&0), depths.iter().sum::<usize>());
        let checking = if proposals > 0 { self.checking_time } else { 0. };
        (step(depths.len() + proposals) + checking + self.draft_time * *deepest as f64)
            / step(depths.len())
    }

    /// The tokens that the whole batch forgoes for each of the round's proposals.
    pub(crate) fn price(&self, depths: &[usize]) -> f64 {
        let proposals = depths.iter().sum::<usize>().max(1);
        (self.round_time(depths) - 1.) * depths.len() as f64 / proposals as f64
    }

    /// For each request, given with the most proposals that it can take, the number that gives the most tokens in a time.
    pub(crate) fn depths(&self, requests: &[(Record, usize)]) -> Vec<usize> {
        let up_to = |depth: usize| {
            Vec::from_iter(
                requests.iter().map(|(record, most)| depth.min(record.most()).min(*most)),
            )
        };
        let rate = |depths: &Vec<usize>| {
            let tokens = requests.iter().zip(depths).flat_map(|((record, _), &depth)| {
                (0..=depth as i32).map(|run| record.acceptance().powi(run))
            });
            tokens.sum::<f64>() / self.round_time(depths)
        };
        let fits =
            |depths: &Vec<usize>| depths.len() + depths.iter().sum::<usize>() <= MAX_STEP_TOKENS;
        let better = |best, other| if rate(&other) > rate(&best) { other } else { best };
        (1..=MAX_PROPOSALS).map(up_to).filter(fits).fold(up_to(0), better)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    const DENSE: BuiltIn = BuiltIn {
        stores: true,
        common_tokens: Some(100),
        draft_time: 0.07,
        narrow_draft_time: 0.03,
        checking_time: 0.,
        token_times: [0.17, 0.04],
    };
    const SLOW: BuiltIn = BuiltIn { token_times: [0.9, 0.9], ..DENSE };

    /// The time for answers of `len` tokens, over that of plain steps, if the estimates of the costs are right.
    fn time(
        drafter: BuiltIn,
        sequences: usize,
        len: usize,
        acceptance: impl Fn(usize) -> f64,
    ) -> f64 {
        let mut requests = vec![(Record::default(), MAX_PROPOSALS); sequences];
        let (mut random, mut tokens, mut time) = (StdRng::seed_from_u64(1), 0, 0.);
        while tokens < len * sequences {
            let (depths, chance) = (drafter.depths(&requests), acceptance(tokens / sequences));
            time += drafter.round_time(&depths);
            for ((record, _), &depth) in requests.iter_mut().zip(&depths) {
                record.begin_step(drafter.price(&depths) * depth as f64);
                let accepted = (0..depth).take_while(|_| random.random_bool(chance)).count();
                record.count(depth, accepted);
                tokens += 1 + accepted;
            }
        }
        time * sequences as f64 / tokens as f64
    }

    #[test]
    fn a_drafter_that_is_never_right_costs_little_even_in_a_short_answer() {
        for sequences in [1, 2, 8, 16] {
            assert!(time(DENSE, sequences, 24, |_| 0.) < 1.02, "{sequences}");
            assert!(time(DENSE, sequences, 2000, |_| 0.) < 1.011, "{sequences}");
        }
    }

    #[test]
    fn no_acceptance_loses_more_than_the_allowance() {
        for (drafter, sequences) in
            [DENSE, SLOW].into_iter().flat_map(|of| [1, 4, 16].map(|n| (of, n)))
        {
            for tenths in 0..=10 {
                let time = time(drafter, sequences, 2000, |_| f64::from(tenths) / 10.);
                assert!(time < 1.012, "{drafter:?} {sequences} {tenths}: {time}");
            }
        }
    }

    #[test]
    fn the_depth_follows_the_acceptance_and_the_batch() {
        let depth = |hits, sequences| {
            DENSE.depths(&vec![(Record { hits, trials: 20., balance: 1. }, 7); sequences])[0]
        };
        assert_eq!([depth(20., 1), depth(15., 1), depth(8., 1), depth(1., 1)], [7, 5, 2, 0]);
        assert_eq!([depth(15., 4), depth(15., 16), depth(20., 16)], [3, 2, 3]);
    }

    #[test]
    fn it_keeps_most_of_the_gain_and_follows_the_text() {
        assert!(time(DENSE, 1, 2000, |_| 0.75) < 0.58);
        assert!(time(DENSE, 1, 2000, |token| if token < 1000 { 0. } else { 0.75 }) < 0.81);
    }

    #[test]
    fn a_text_of_rare_tokens_gets_the_whole_vocabulary() {
        let text = |rare: usize, common: usize| [vec![100; rare], vec![99; common]].concat();
        assert!(DENSE.has_common_tokens(&text(8, 0)) && DENSE.has_common_tokens(&text(99, 56)));
        assert!(!DENSE.has_common_tokens(&text(9, 0)) && !DENSE.has_common_tokens(&text(99, 55)));
        let time = |rare| DENSE.for_texts([&text(0, 9)[..], &text(rare, 0)].into_iter()).draft_time;
        assert_eq!([time(8), time(9)], [0.03, 0.07]);
    }
}
