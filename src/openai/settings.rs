//! How an answer is sampled, and where it ends.

use super::values::{OneOrMany, Real, Whole};
use super::{Fields, Result};
use crate::{Sampling, Steering, engine::Request, models::SamplingDefaults};
use std::collections::BTreeMap;

type MaxTokens = Whole<1, { i64::MAX as i128 }, true>;

/// Each field is the request's of that name, and `None` if that is absent.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// Or `max_completion_tokens`. With both, the smaller.
    pub max_tokens: Option<usize>,
    /// See [`Request::ignore_end_tokens`].
    pub ignore_eos: bool,
    /// An empty text is left out.
    pub stop: Option<Vec<String>>,
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 is no cut-off.
    pub top_k: Option<usize>,
    /// 0 keeps the likeliest token alone.
    pub top_p: Option<f32>,
    /// See [`Steering::min_p`].
    pub min_p: Option<f32>,
    /// Or `repeat_penalty`.
    pub repetition_penalty: Option<f32>,
    /// See [`Steering::frequency_penalty`].
    pub frequency_penalty: f32,
    /// See [`Steering::presence_penalty`].
    pub presence_penalty: f32,
    /// See [`Steering::logit_bias`].
    pub logit_bias: BTreeMap<u32, f32>,
    /// See [`Steering::allowed_tokens`].
    pub allowed_tokens: Option<Vec<u32>>,
    /// [`request`](Self::request) takes the seed by itself, as each of several answers needs its own.
    pub seed: Option<u64>,
    /// Each API asks for these in its own way, so they are not read.
    pub top_logprobs: usize,
}

impl Fields {
    /// Reads all of [`Settings`].
    pub fn settings(&mut self) -> Result<Settings> {
        let limits = [self.max_tokens("max_tokens")?, self.max_tokens("max_completion_tokens")?];
        let stops = self.take::<OneOrMany<String>>("stop")?.map(OneOrMany::all);
        let repetition =
            self.take::<Real<1, 10_000>>("repetition_penalty")?.or(self.take("repeat_penalty")?);
        let mut penalty =
            |key| Ok(self.take::<Real<-10_000, 10_000>>(key)?.map_or(0., |real| real.0));
        Ok(Settings {
            frequency_penalty: penalty("frequency_penalty")?,
            presence_penalty: penalty("presence_penalty")?,
            max_tokens: limits.into_iter().flatten().min(),
            ignore_eos: self.take("ignore_eos")? == Some(true),
            stop: stops.map(|all| all.into_iter().filter(|stop| !stop.is_empty()).collect()),
            temperature: self.take::<Real<0, 10_000>>("temperature")?.map(|real| real.0),
            top_k: self
                .take::<Whole<-1, { u32::MAX as i128 }>>("top_k")?
                .map(|k| k.0.max(0) as usize),
            top_p: self.take::<Real<0, 100>>("top_p")?.map(|real| real.0),
            min_p: self.take::<Real<0, 100>>("min_p")?.map(|real| real.0),
            repetition_penalty: repetition.map(|real| real.0),
            logit_bias: self.take("logit_bias")?.unwrap_or_default(),
            allowed_tokens: self.take("allowed_tokens")?,
            seed: self
                .take::<Whole<{ i64::MIN as i128 }, { u64::MAX as i128 }>>("seed")?
                .map(|seed| seed.0 as u64),
            top_logprobs: 0,
        })
    }

    pub(crate) fn max_tokens(&mut self, key: &str) -> Result<Option<usize>> {
        Ok(self.take::<MaxTokens>(key)?.map(|most| most.0 as usize))
    }
}

impl Settings {
    /// What is absent is as `defaults` has it, or else has no effect. The temperature is then 1.
    pub fn request(&self, prompt: Vec<u32>, seed: u64, defaults: &SamplingDefaults) -> Request {
        let sampling =
            Sampling::random(self.temperature.or(defaults.temperature).unwrap_or(1.), seed)
                .top_k(self.top_k.or(defaults.top_k).filter(|&k| k > 0).unwrap_or(usize::MAX))
                .top_p(self.top_p.or(defaults.top_p).unwrap_or(1.).max(f32::MIN_POSITIVE));
        let steering = Steering::new()
            .min_p(self.min_p.or(defaults.min_p).unwrap_or(0.))
            .repetition_penalty(
                self.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.),
            )
            .frequency_penalty(self.frequency_penalty)
            .presence_penalty(self.presence_penalty)
            .logit_bias(self.logit_bias.clone())
            .top_logprobs(self.top_logprobs);
        let request = Request::new(prompt)
            .max_tokens(self.max_tokens.unwrap_or(usize::MAX))
            .ignore_end_tokens(self.ignore_eos)
            .sampling(sampling)
            .steering(
                self.allowed_tokens.clone().into_iter().fold(steering, Steering::allowed_tokens),
            );
        self.stop.iter().flatten().fold(request, Request::stop)
    }
}
