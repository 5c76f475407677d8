//! When a drafter that came with the model is asked, and for how many tokens.
//!
//! It is on by default, where a seed must give the same answer in every run. So the choice reads no clock, and keeps nothing
//! from requests that have ended. It weighs each request's acceptance so far against an estimate of what the round would
//! cost. Times are multiples of a step without proposals.
//!
//! Until the drafter has been right for a request, it only *guesses*: its token is compared with the one that a plain step
//! chooses. That tells as much as a proposal would, for a fifth of the time.

use super::MAX_PROPOSALS;
use crate::cache::DraftPass;
use crate::graph::{MAX_FEW_TOKENS, padded_with_proposals};

/// The share of an answer's time that proposals which were wrong may take.
const ALLOWANCE: f64 = 0.005;
/// The most that earlier gains may offset of later losses.
const MAX_SAVINGS: f64 = 3.;
/// How far the losses may run ahead of the allowance, for a drafter that has been right lately and for one that has not.
const MAX_DEBTS: [f64; 2] = [2., 0.1];
/// A request starts as if three in four of so many proposals had been accepted.
const PRIOR_TRIALS: f64 = 4.;
const PRIOR_ACCEPTANCE: f64 = 0.75;
/// Each step multiplies a request's counts by this, so that its acceptance follows the latest text.
const FADING: f64 = 0.95;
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
    /// Whether a step with proposals is padded to the size of a graph.
    pub is_padded: bool,
}

/// How a request's proposals have fared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record {
    hits: f64,
    trials: f64,
    /// The time that they have saved, and the allowance.
    balance: f64,
    /// What the drafter guessed that the running step's token will be. `count` compares the two.
    pub guess: Option<u32>,
}

impl Record {
    fn acceptance(&self) -> f64 {
        (self.hits + PRIOR_ACCEPTANCE * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS)
    }

    fn has_been_right(&self) -> bool {
        self.hits >= 0.5
    }

    fn most(&self) -> usize {
        let max_debt = MAX_DEBTS[usize::from(!self.has_been_right())];
        if self.balance < -max_debt { 0 } else { 1 + self.hits.round() as usize }
    }

    /// A step that is launched ahead is planned after this, and before the proposals are counted.
    pub fn begin_step(&mut self, cost: f64) {
        (self.hits, self.trials) = (self.hits * FADING, self.trials * FADING);
        self.balance = (self.balance + ALLOWANCE).min(MAX_SAVINGS) - cost;
    }

    /// For a step that ended with the token `latest`. A proposal after a wrong one says nothing.
    pub fn count(&mut self, proposed: usize, accepted: usize, latest: u32) {
        if let Some(guess) = self.guess.take() {
            (self.hits, self.trials) = (self.hits + f64::from(guess == latest), self.trials + 1.);
        }
        self.hits += accepted as f64;
        self.trials += proposed.min(accepted + 1) as f64;
        self.balance += accepted as f64;
    }
}

impl BuiltIn {
    /// A larger batch gets no proposals. It fills a head's layer of the cache even so, as a head that lacks some of a
    /// sequence's keys is seldom right.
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

    fn step_time(&self, tokens: usize) -> f64 {
        let [second, further] = self.token_times;
        if tokens < 2 { 1. } else { 1. + second + further * (tokens - 2) as f64 }
    }

    /// The time of a round with so many proposals for each sequence, over that of their plain step.
    fn round_time(&self, depths: &[usize]) -> f64 {
        let (deepest, proposals) =
            (depths.iter().max().unwrap_or(&0), depths.iter().sum::<usize>());
        if proposals == 0 {
            return 1.;
        }
        let (sequences, tokens) = (depths.len(), depths.len() + proposals);
        let tokens = if self.is_padded { padded_with_proposals(tokens, sequences) } else { tokens };
        let drafting = self.checking_time + self.draft_time * *deepest as f64;
        (self.step_time(tokens) + drafting) / self.step_time(sequences)
    }

    /// Whether a round's drafts are guesses, by the records of the requests that get any.
    pub(crate) fn only_guesses(mut records: impl Iterator<Item = Record>) -> bool {
        !records.any(|record| record.has_been_right())
    }

    /// The tokens that the whole batch forgoes for each request's drafts.
    pub(crate) fn costs(&self, depths: &[usize], are_guesses: bool) -> Vec<f64> {
        let added_time = match are_guesses {
            true => self.draft_time / self.step_time(depths.len()),
            false => self.round_time(depths) - 1.,
        };
        let each = added_time * depths.len() as f64 / depths.iter().sum::<usize>().max(1) as f64;
        depths.iter().map(|&depth| each * depth as f64).collect()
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
            |depths: &Vec<usize>| depths.len() + depths.iter().sum::<usize>() <= MAX_FEW_TOKENS;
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
        is_padded: false,
    };
    const SLOW: BuiltIn = BuiltIn { token_times: [0.9, 0.9], ..DENSE };
    const PADDED: BuiltIn = BuiltIn { is_padded: true, ..DENSE };

    const ANSWERS: usize = 10;

    /// The mean time for answers of `len` tokens, over that of plain steps, if the estimates of the costs are right.
    fn time(
        drafter: BuiltIn,
        sequences: usize,
        len: usize,
        acceptance: impl Fn(usize) -> f64,
    ) -> f64 {
        let mut random = StdRng::seed_from_u64(1);
        (0..ANSWERS)
            .map(|_| one_time(drafter, [sequences, len], &acceptance, &mut random))
            .sum::<f64>()
            / ANSWERS as f64
    }

    fn one_time(
        drafter: BuiltIn,
        [sequences, len]: [usize; 2],
        acceptance: impl Fn(usize) -> f64,
        random: &mut StdRng,
    ) -> f64 {
        let mut requests = vec![(Record::default(), MAX_PROPOSALS); sequences];
        let (mut tokens, mut time) = (0, 0.);
        while tokens < len * sequences {
            let (depths, chance) = (drafter.depths(&requests), acceptance(tokens / sequences));
            let asked = requests.iter().zip(&depths).filter(|&(_, &depth)| depth > 0);
            let guesses = BuiltIn::only_guesses(asked.map(|(&(record, _), _)| record));
            let costs = drafter.costs(&depths, guesses);
            time += 1. + costs.iter().sum::<f64>() / sequences as f64;
            for (((record, _), &depth), cost) in requests.iter_mut().zip(&depths).zip(costs) {
                record.begin_step(cost);
                let right = (0..depth).take_while(|_| random.random_bool(chance)).count();
                record.guess = (guesses && depth > 0).then_some(right as u32);
                let [proposed, accepted] = if guesses { [0, 0] } else { [depth, right] };
                record.count(proposed, accepted, 1);
                tokens += 1 + accepted;
            }
        }
        time * sequences as f64 / tokens as f64
    }

    #[test]
    fn a_drafter_that_is_never_right_costs_little_even_in_a_short_answer() {
        for sequences in [1, 2, 8, 16] {
            assert!(time(DENSE, sequences, 24, |_| 0.) < 1.012, "{sequences}");
            assert!(time(DENSE, sequences, 2000, |_| 0.) < 1.006, "{sequences}");
        }
    }

    #[test]
    fn no_acceptance_loses_more_than_the_allowance() {
        for (drafter, sequences) in
            [DENSE, SLOW, PADDED].into_iter().flat_map(|of| [1, 4, 16].map(|n| (of, n)))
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
            DENSE.depths(&vec![
                (Record { hits, trials: 20., balance: 1., guess: None }, 7);
                sequences
            ])[0]
        };
        assert_eq!([depth(20., 1), depth(15., 1), depth(8., 1), depth(1., 1)], [7, 5, 2, 0]);
        let cost = |drafter: BuiltIn, sequences| drafter.costs(&vec![1; sequences], false)[0];
        assert_eq!([1, 2].map(|n| cost(PADDED, n) > cost(DENSE, n)), [true; 2]);
        assert_eq!([depth(15., 4), depth(15., 16), depth(20., 16)], [3, 2, 3]);
    }

    #[test]
    fn it_keeps_most_of_the_gain_and_follows_the_text() {
        assert!(time(DENSE, 1, 2000, |_| 0.75) < 0.58);
        assert!(time(DENSE, 1, 2000, |token| if token < 1000 { 0. } else { 0.75 }) < 0.81);
    }

    #[test]
    fn an_early_miss_does_not_cost_a_short_answer_its_gain() {
        assert!(time(PADDED, 1, 64, |token| if token == 0 { 0. } else { 0.75 }) < 0.75);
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
