//! Penalties, a bias, a mask and min-p, and the likeliest alternatives to a chosen token.

use super::{Check, sample::Sample};
use candle_core::Result;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

const CHECK: Check = Check("sample");
const MAX_TOP_LOGPROBS: usize = 100;

/// What steers one sequence's next token, beside its [`Sampling`](crate::Sampling).
///
/// The logits get the bias, the repetition penalty, the other two penalties and the mask, in that
/// order. Min-p follows the temperature, and comes before top-k and top-p.
#[derive(Clone, Debug)]
pub struct Steering {
    pub(crate) repetition: f32,
    frequency: f32,
    presence: f32,
    pub(crate) min_p: f32,
    allowed: Option<Arc<Allowed>>,
    /// A grammar's mask, which takes the place of `allowed` for the next token alone.
    narrowed: Option<Vec<u32>>,
    pub(crate) top_logprobs: usize,
    /// The tokens that have a bias, or that have come up and so get a penalty.
    tokens: BTreeMap<u32, Seen>,
}

#[derive(Debug)]
struct Allowed {
    /// Sorted.
    tokens: Vec<u32>,
    /// Made at first use, when the tokens are known to lie within a vocabulary.
    bits: OnceLock<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Seen {
    bias: f32,
    in_prompt: bool,
    generated: u32,
}

/// A chosen token, and the likeliest ones.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// Its log-probability is that of the logits as they came, before any steering.
    pub sample: Sample,
    /// As many as [`Steering::top_logprobs`] asks for, by the same logits, the likeliest first.
    pub top: Vec<Sample>,
}

impl Default for Steering {
    fn default() -> Self {
        let (allowed, tokens) = Default::default();
        Self {
            repetition: 1.,
            frequency: 0.,
            presence: 0.,
            min_p: 0.,
            allowed,
            narrowed: None,
            top_logprobs: 0,
            tokens,
        }
    }
}

impl Steering {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the positive logits of tokens in the prompt or the answer by `penalty`, and
    /// multiplies their negative ones by it. It is from 0.01 to 100.
    #[must_use]
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition: penalty, ..self }
    }

    /// Lowers a token's logit by `penalty` for each time that it has been generated.
    #[must_use]
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency: penalty, ..self }
    }

    /// Lowers a token's logit by `penalty` once it has been generated.
    #[must_use]
    pub fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence: penalty, ..self }
    }

    /// Drops the tokens that are less than `p` times as likely as the likeliest.
    #[must_use]
    pub fn min_p(self, p: f32) -> Self {
        Self { min_p: p, ..self }
    }

    /// Adds to these tokens' logits. Negative infinity rules a token out.
    #[must_use]
    pub fn logit_bias(mut self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        biases
            .into_iter()
            .for_each(|(token, bias)| self.tokens.entry(token).or_default().bias = bias);
        self
    }

    /// Rules out all other tokens.
    #[must_use]
    pub fn allowed_tokens(self, mut tokens: Vec<u32>) -> Self {
        tokens.sort_unstable();
        Self { allowed: Some(Allowed { tokens, bits: OnceLock::new() }.into()), ..self }
    }

    /// Also reports the `n` likeliest tokens, up to 100.
    #[must_use]
    pub fn top_logprobs(self, n: usize) -> Self {
        Self { top_logprobs: n, ..self }
    }

    /// Tells the repetition penalty, once it is set, what the prompt holds.
    pub fn record_prompt(&mut self, prompt: &[u32]) {
        if self.repetition != 1. {
            prompt.iter().for_each(|&token| self.tokens.entry(token).or_default().in_prompt = true);
        }
    }

    /// Tells the penalties, once they are set, of a generated token.
    pub fn record(&mut self, token: u32) {
        if (self.repetition, self.frequency, self.presence) != (1., 0., 0.) {
            self.tokens.entry(token).or_default().generated += 1;
        }
    }

    /// Checks the settings for a vocabulary of this size, as [`sample_steered`](crate::sample_steered) will.
    pub fn validate(&self, vocab: usize) -> Result<()> {
        for (name, value, least, most) in [
            ("the repetition penalty", self.repetition, 0.01, 100.),
            ("the frequency penalty", self.frequency, -100., 100.),
            ("the presence penalty", self.presence, -100., 100.),
            ("min-p", self.min_p, 0., 1.),
        ] {
            CHECK.that(
                (least..=most).contains(&value),
                name,
                value,
                format_args!("{least} to {most}"),
            )?;
        }
        let top = self.top_logprobs;
        let limit = format_args!("at most {MAX_TOP_LOGPROBS}");
        CHECK.that(top <= MAX_TOP_LOGPROBS, "the number of top log-probabilities", top, limit)?;
        for Seen { bias, .. } in self.tokens.values() {
            CHECK.that(*bias < f32::INFINITY, "a logit bias", bias, "a finite number, or -inf")?;
        }
        let allowed = self.allowed.as_ref().map(|allowed| &allowed.tokens);
        let last = self.tokens.keys().next_back().max(allowed.and_then(|tokens| tokens.last()));
        if let Some(token) = last.filter(|&&id| id as usize >= vocab) {
            return Err(CHECK.mismatch(
                "a steered token",
                token,
                format_args!("less than {vocab}"),
            ));
        }
        let open = |token: u32| self.tokens.get(&token).is_none_or(|seen| seen.bias.is_finite());
        match allowed {
            Some(allowed) if allowed.iter().any(|&token| open(token)) => Ok(()),
            None if (0..vocab as u32).any(open) => Ok(()),
            _ => Err(CHECK.error("the mask and the bias leave no token")),
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn is_idle(&self) -> bool {
        !self.changes_logits() && self.min_p == 0. && self.top_logprobs == 0
    }

    pub(crate) fn changes_logits(&self) -> bool {
        !self.tokens.is_empty() || self.allowed.is_some() || self.narrowed.is_some()
    }

    /// A bit for each token, up to the last that is allowed. The steering must have been validated.
    pub(crate) fn mask(&self) -> Option<&[u32]> {
        self.narrowed.as_deref().or_else(|| self.allowed_bits())
    }

    /// Also rules out the tokens that have no bit in `mask`, until the next call. Returns whether any is left.
    #[cfg(feature = "grammar")]
    pub(crate) fn narrow(&mut self, mut mask: Vec<u32>) -> bool {
        if let Some(allowed) = self.allowed_bits() {
            mask.truncate(allowed.len());
            mask.iter_mut().zip(allowed).for_each(|(word, allowed)| *word &= allowed);
        }
        for (token, _) in self.tokens.iter().filter(|(_, seen)| !seen.bias.is_finite()) {
            mask.get_mut(*token as usize / 32)
                .into_iter()
                .for_each(|word| *word &= !(1 << (token % 32)));
        }
        self.narrowed.insert(mask).iter().any(|&word| word != 0)
    }

    fn allowed_bits(&self) -> Option<&[u32]> {
        let Allowed { tokens, bits } = self.allowed.as_deref()?;
        Some(bits.get_or_init(|| {
            let mut words = vec![0; tokens.last().map_or(0, |&last| last as usize / 32 + 1)];
            tokens.iter().for_each(|&token| words[token as usize / 32] |= 1 << (token % 32));
            words
        }))
    }

    /// In the order of their tokens.
    pub(crate) fn edits(&self) -> impl ExactSizeIterator<Item = Edit> {
        self.tokens.iter().map(|(&token, &Seen { bias, in_prompt, generated })| Edit {
            token,
            bias,
            repeated: in_prompt || generated > 0,
            off: self.frequency * generated as f32 + self.presence * generated.min(1) as f32,
        })
    }
}

/// A logit gets its `bias`, the repetition penalty if it is `repeated`, and then `off` taken off.
pub(crate) struct Edit {
    pub token: u32,
    pub bias: f32,
    pub repeated: bool,
    pub off: f32,
}
