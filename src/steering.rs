//! Sampling with penalties, a bias, a mask and min-p, and with the likeliest alternatives.
//!
//! These are tensor math around the kernel of [`sample()`], on an f32 copy of the steered rows that
//! stays on their device.

use crate::sample::sample;
use crate::spec::Check;
use crate::spec::sample::{Sample, SampleCall, Sampling};
use candle_core::{DType, Result, Tensor};
use std::collections::BTreeMap;

const CHECK: Check = Check("sample");
const MAX_TOP_LOGPROBS: usize = 100;

/// What steers one sequence's next token, beside its [`Sampling`].
///
/// The logits get the bias, the repetition penalty, the other two penalties and the mask, in that
/// order. Min-p follows the temperature, and comes before top-k and top-p.
#[derive(Clone, Debug)]
pub struct Steering {
    repetition: f32,
    frequency: f32,
    presence: f32,
    min_p: f32,
    allowed: Option<Vec<u32>>,
    top_logprobs: usize,
    /// Those that have a bias or, if there is a penalty, have come up.
    tokens: BTreeMap<u32, Seen>,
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
    pub fn allowed_tokens(self, tokens: Vec<u32>) -> Self {
        Self { allowed: Some(tokens), ..self }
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

    /// Checks the settings for a vocabulary of this size, as [`sample_steered`] will.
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
        let allowed = self.allowed.iter().flatten();
        if let Some(token) = self.tokens.keys().chain(allowed).find(|&&id| id as usize >= vocab) {
            return Err(CHECK.mismatch(
                "a steered token",
                token,
                format_args!("less than {vocab}"),
            ));
        }
        let open = |token: u32| self.tokens.get(&token).is_none_or(|seen| seen.bias.is_finite());
        match &self.allowed {
            Some(allowed) if allowed.iter().any(|&token| open(token)) => Ok(()),
            None if (0..vocab as u32).any(open) => Ok(()),
            _ => Err(CHECK.error("the mask and the bias leave no token")),
        }
    }

    fn is_idle(&self) -> bool {
        self.tokens.is_empty()
            && self.allowed.is_none()
            && self.min_p == 0.
            && self.top_logprobs == 0
    }

    /// Each changed token, with its bias, its divisor and what is then taken off.
    fn edits(&self) -> impl Iterator<Item = (u32, [f32; 3])> {
        self.tokens.iter().map(|(&token, &Seen { bias, in_prompt, generated })| {
            let divisor = if in_prompt || generated > 0 { self.repetition } else { 1. };
            let off = self.frequency * generated as f32 + self.presence * generated.min(1) as f32;
            (token, [bias, divisor, off])
        })
    }
}

/// [`sample()`], with a [`Steering`] for each row too. A row that isn't steered gets the same bits.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_fused::{Sampling, Steering, sample_steered};
/// let logits = Tensor::new(&[[0f32, 9., 8.]], &Device::Cpu)?;
/// let mut steering = Steering::new().presence_penalty(2.).top_logprobs(1);
/// steering.record(1);
/// let chosen = sample_steered(&logits, &[Sampling::greedy()], &[&steering])?;
/// assert_eq!((chosen[0].sample.token, chosen[0].top[0].token), (2, 1));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sample_steered(
    logits: &Tensor,
    settings: &[Sampling],
    steering: &[&Steering],
) -> Result<Vec<Choice>> {
    let (rows, vocab) = SampleCall::new(logits, settings)?.logits.dims2()?;
    let expected = format_args!("{rows}, one a row");
    CHECK.that(steering.len() == rows, "the number of steerings", steering.len(), expected)?;
    steering.iter().try_for_each(|steering| steering.validate(vocab))?;
    let steered: Vec<usize> = (0..rows).filter(|&row| !steering[row].is_idle()).collect();

    // For a steered row, this finds only what its logits' log-probabilities follow from.
    let mut plain = settings.to_vec();
    steered.iter().for_each(|&row| plain[row] = Sampling::greedy());
    let unsteered = |sample| Choice { sample, top: Vec::new() };
    let mut choices: Vec<_> = sample(logits, &plain)?.into_iter().map(unsteered).collect();
    if steered.is_empty() {
        return Ok(choices);
    }

    let indices = Tensor::from_iter(steered.iter().map(|&row| row as u32), logits.device())?;
    let raw = logits.detach().contiguous()?.index_select(&indices, 0)?.to_dtype(DType::F32)?;
    let best: Vec<_> = steered.iter().map(|&row| choices[row].sample).collect();
    let (settings, steering): (Vec<_>, Vec<_>) =
        steered.iter().map(|&row| (settings[row], steering[row])).unzip();
    let changed = with_min_p(masked(edited(&raw, &steering)?, &steering)?, &settings, &steering)?;
    let drawn = sample(&changed, &settings)?;
    let most = steering.iter().map(|steering| steering.top_logprobs).max().unwrap_or(0);
    let mut tokens = likeliest(&raw, most.min(vocab))?;
    tokens.iter_mut().zip(&drawn).for_each(|(tokens, drawn)| tokens.push(drawn.token));

    for (index, mut top) in scored(&raw, &best, &tokens)?.into_iter().enumerate() {
        let sample = top.pop().filter(|_| !drawn[index].logprob.is_nan()).unwrap_or(drawn[index]);
        top.truncate(steering[index].top_logprobs);
        // Once only impossible tokens are left, the search repeats token 0.
        let real = (0..top.len()).take_while(|&n| {
            top[n].logprob.is_finite() && top[..n].iter().all(|other| other.token != top[n].token)
        });
        top.truncate(real.count());
        choices[steered[index]] = Choice { sample, top };
    }
    Ok(choices)
}

/// The log-probability of one token in each row of `[rows, vocab]` logits.
pub(crate) fn log_probabilities(logits: &Tensor, tokens: &[u32]) -> Result<Vec<f32>> {
    let best = sample(logits, &vec![Sampling::greedy(); tokens.len()])?;
    let tokens: Vec<_> = tokens.iter().map(|&token| vec![token]).collect();
    Ok(scored(&logits.contiguous()?, &best, &tokens)?.iter().map(|row| row[0].logprob).collect())
}

/// The log-probabilities of equally many tokens in each row, from that of the row's best.
fn scored(logits: &Tensor, best: &[Sample], tokens: &[Vec<u32>]) -> Result<Vec<Vec<Sample>>> {
    let wanted =
        best.iter().zip(tokens).map(|(best, tokens)| [&[best.token], &tokens[..]].concat());
    let wanted = Tensor::new(wanted.collect::<Vec<_>>(), logits.device())?;
    let found = logits.gather(&wanted, 1)?.to_dtype(DType::F32)?.to_vec2::<f32>()?;
    let rows = best.iter().zip(tokens).zip(found).map(|((best, tokens), found)| {
        let score = |(&token, logit)| Sample { token, logprob: logit - found[0] + best.logprob };
        tokens.iter().zip(&found[1..]).map(score).collect()
    });
    Ok(rows.collect())
}

fn edited(logits: &Tensor, steering: &[&Steering]) -> Result<Tensor> {
    let width = steering.iter().map(|steering| steering.tokens.len()).max().unwrap_or(0);
    if width == 0 {
        return Ok(logits.clone());
    }
    // A shorter row repeats its first edit, or one that changes nothing.
    let padded = steering.iter().flat_map(|steering| {
        let filler = steering.edits().next().unwrap_or((0, [0., 1., 0.]));
        steering.edits().chain(std::iter::repeat(filler)).take(width)
    });
    let (tokens, numbers): (Vec<u32>, Vec<[f32; 3]>) = padded.unzip();
    let (shape, device) = ((steering.len(), width), logits.device());
    let tokens = Tensor::from_vec(tokens, shape, device)?;
    let [bias, divisor, off] = [0, 1, 2]
        .map(|at| Tensor::from_iter(numbers.iter().map(|edit| edit[at]), device)?.reshape(shape));
    let (biased, divisor) = ((logits.gather(&tokens, 1)? + bias?)?, divisor?);
    let penalized = biased.gt(0f32)?.where_cond(&(&biased / &divisor)?, &(&biased * &divisor)?)?;
    logits.scatter(&tokens, &(penalized - off?)?, 1)
}

fn ruled_out(logits: &Tensor, dropped: &Tensor) -> Result<Tensor> {
    let impossible = Tensor::new(f32::NEG_INFINITY, logits.device())?;
    dropped.where_cond(&impossible.broadcast_as(logits.shape())?, logits)
}

fn masked(logits: Tensor, steering: &[&Steering]) -> Result<Tensor> {
    if steering.iter().all(|steering| steering.allowed.is_none()) {
        return Ok(logits);
    }
    let mut dropped = vec![0u8; logits.elem_count()];
    for (row, steering) in dropped.chunks_mut(logits.dim(1)?).zip(steering) {
        row.fill(steering.allowed.is_some().into());
        steering.allowed.iter().flatten().for_each(|&token| row[token as usize] = 0);
    }
    ruled_out(&logits, &Tensor::from_vec(dropped, logits.shape(), logits.device())?)
}

fn with_min_p(logits: Tensor, settings: &[Sampling], steering: &[&Steering]) -> Result<Tensor> {
    if steering.iter().all(|steering| steering.min_p == 0.) {
        return Ok(logits);
    }
    let gaps =
        settings.iter().zip(steering).map(|(settings, steering)| match settings.is_greedy() {
            true => f32::NEG_INFINITY,
            false => settings.temperature * steering.min_p.ln(),
        });
    let floors = (logits.max(1)? + Tensor::from_iter(gaps, logits.device())?)?;
    ruled_out(&logits, &logits.broadcast_lt(&floors.unsqueeze(1)?)?)
}

/// Each row's `count` likeliest tokens.
fn likeliest(logits: &Tensor, count: usize) -> Result<Vec<Vec<u32>>> {
    let (rows, device) = (logits.dim(0)?, logits.device());
    let mut tokens = vec![Vec::new(); rows];
    if count == 0 {
        return Ok(tokens);
    }
    let (left, taken) = (logits.copy()?, Tensor::new(vec![vec![f32::NEG_INFINITY]; rows], device)?);
    for _ in 0..count {
        let best = sample(&left, &vec![Sampling::greedy(); rows])?;
        let best: Vec<u32> = best.iter().map(|sample| sample.token).collect();
        tokens.iter_mut().zip(&best).for_each(|(tokens, &token)| tokens.push(token));
        left.scatter_set(&Tensor::from_vec(best, (rows, 1), device)?, &taken, 1)?;
    }
    Ok(tokens)
}
