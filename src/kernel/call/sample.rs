//! How a next token is chosen.

use super::{Check, steering::Steering};
use candle_core::{Result, Tensor};

/// How one sequence's next token is chosen.
///
/// Logits are divided by the temperature. Top-k keeps the `k` largest, and top-p then keeps the
/// fewest of those that have `p` of their probability. Both keep every token that ties with the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub(crate) temperature: f32,
    pub(crate) top_k: usize,
    pub(crate) top_p: f32,
    seed: u64,
    draw: u64,
}

/// A chosen token.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// Its id.
    pub token: u32,
    /// Its log-probability under the logits as they came, before temperature, top-k and top-p. It is
    /// NaN if the row had a NaN or no finite maximum, and the token is then 0.
    pub logprob: f32,
}

impl Sampling {
    /// Takes the likeliest token, or the first of several.
    pub fn greedy() -> Self {
        Self::random(0., 0)
    }

    /// Draws at a temperature from 0, which is greedy, to 100.
    pub fn random(temperature: f32, seed: u64) -> Self {
        Self { temperature, top_k: usize::MAX, top_p: 1., seed, draw: 0 }
    }

    /// Draws among the `k` likeliest tokens.
    #[must_use]
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Draws among the likeliest tokens that add up to `p`.
    #[must_use]
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: p, ..self }
    }

    /// Uses the seed's `n`th random number: pass how many tokens the sequence has generated. Nothing
    /// else goes into that number, so it doesn't matter what shares the batch.
    #[must_use]
    pub fn draw(self, n: u64) -> Self {
        Self { draw: n, ..self }
    }

    /// Checks the settings, as [`sample`](crate::sample()) will.
    pub fn validate(&self) -> Result<()> {
        CHECK.that(
            (0. ..=100.).contains(&self.temperature),
            "the temperature",
            self.temperature,
            "0 to 100",
        )?;
        CHECK.that(self.top_k > 0, "top-k", 0, "at least 1")?;
        CHECK.that(
            self.top_p > 0. && self.top_p <= 1.,
            "top-p",
            self.top_p,
            "more than 0 and at most 1",
        )
    }

    /// A temperature too small to divide by is as good as zero.
    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature < 1e-20
    }

    /// SplitMix64's `draw`th output, from a mixed seed so that neighbouring seeds don't overlap.
    pub(crate) fn random_bits(&self) -> u32 {
        let mix = |z: u64| {
            let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            z ^ z >> 31
        };
        let step = self.draw.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mix(mix(self.seed).wrapping_add(step)) >> 32) as u32
    }
}

const CHECK: Check = Check("sample");

/// What to do with a row of logits.
#[derive(Clone, Copy)]
pub enum Task<'a> {
    Choose(&'a Sampling, Option<&'a Steering>),
    /// Takes this token, for its log-probability.
    Score(u32),
}

/// Says of a row that its logits are those after a proposed `token`, which row `after` had to choose.
#[derive(Clone, Copy)]
pub struct Proposal {
    pub after: usize,
    pub token: u32,
}

/// The log-probability of a row that comes after a wrong proposal.
pub const REJECTED: f32 = f32::from_bits(crate::kernel::abi::amend::REJECTED_BITS);

/// The result is `[rows, 1 + most_top, 2]` words: a row's own token and then its likeliest, each with
/// the bits of its log-probability. Places beyond a row's own count or its finite logits hold NaN.
pub struct SampleCall<'a> {
    pub check: Check,
    pub logits: Tensor,
    pub tasks: Vec<Task<'a>>,
    /// Each row's proposal, or empty if no row has one. Following `after` never leads back to a
    /// row.
    pub proposals: &'a [Option<Proposal>],
    pub most_top: usize,
    /// `tasks` as `sample.cu` reads them, where they have been uploaded.
    pub uploaded: Option<Tensor>,
}

impl<'a> Task<'a> {
    pub fn steering(&self) -> Option<&'a Steering> {
        if let Self::Choose(_, steering) = self { *steering } else { None }
    }
}

impl<'a> SampleCall<'a> {
    pub fn new(logits: &Tensor, tasks: Vec<Task<'a>>) -> Result<Self> {
        let [rows, vocab] = CHECK.dims("logits", logits, "[seqs, vocab]")?;
        CHECK.float("logits", logits)?;
        CHECK.that(vocab > 0, "the vocabulary's size", 0, "at least 1")?;
        CHECK.countable("the vocabulary's size", &[vocab])?;
        let expected = format_args!("{rows}, one a row");
        CHECK.that(tasks.len() == rows, "the number of settings", tasks.len(), expected)?;
        for (row, task) in tasks.iter().enumerate() {
            match *task {
                Task::Choose(sampling, steering) => {
                    sampling.validate()?;
                    steering.map_or(Ok(()), |steering| steering.validate(vocab))?;
                }
                Task::Score(token) => drop(CHECK.index("tokens", [row], token.into(), vocab)?),
            }
        }
        let tops = tasks.iter().filter_map(Task::steering).map(|steering| steering.top_logprobs);
        let most_top = tops.max().unwrap_or(0);
        Ok(Self {
            check: CHECK,
            logits: logits.detach(),
            tasks,
            proposals: &[],
            most_top,
            uploaded: None,
        })
    }

    #[cfg(feature = "cuda")]
    pub fn has_proposals(&self) -> bool {
        self.proposals.iter().any(Option::is_some)
    }

    pub fn row_words(&self) -> usize {
        2 * (1 + self.most_top)
    }
}
