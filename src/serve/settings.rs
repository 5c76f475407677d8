//! How a job's answers are sampled, and where they end.

use crate::{Sampling, Steering, engine::Request, models::SamplingDefaults};
use std::collections::BTreeMap;

/// What is `None` is as the model's files recommend, or else has no effect.
pub struct Settings {
    pub max_tokens: usize,
    pub ignores_end: bool,
    pub temperature: Option<f32>,
    /// 0 is no cut-off.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub logit_bias: BTreeMap<u32, f32>,
    pub seed: Option<u64>,
    /// `None` if no log-probabilities are wanted.
    pub top_logprobs: Option<usize>,
    pub stops: Vec<String>,
    /// Whose it is. Only jobs with the same share cached prefixes.
    pub salt: String,
}

impl Settings {
    /// For the `choice`th answer to this prompt.
    pub fn request(&self, prompt: &[u32], choice: usize, defaults: &SamplingDefaults) -> Request {
        let seed = self.seed.map_or_else(rand::random, |seed| seed.wrapping_add(choice as u64));
        let sampling =
            Sampling::random(self.temperature.or(defaults.temperature).unwrap_or(1.), seed)
                .top_k(self.top_k.or(defaults.top_k).filter(|&k| k > 0).unwrap_or(usize::MAX))
                // 0 keeps the likeliest token alone.
                .top_p(self.top_p.or(defaults.top_p).unwrap_or(1.).max(f32::MIN_POSITIVE));
        let steering = Steering::new()
            .min_p(self.min_p.or(defaults.min_p).unwrap_or(0.))
            .repetition_penalty(
                self.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.),
            )
            .frequency_penalty(self.frequency_penalty)
            .presence_penalty(self.presence_penalty)
            .logit_bias(self.logit_bias.clone())
            .top_logprobs(self.top_logprobs.unwrap_or(0));
        let request = Request::new(prompt.to_vec())
            .max_tokens(self.max_tokens)
            .ignore_end_tokens(self.ignores_end)
            .sampling(sampling)
            .steering(steering)
            .salt(self.salt.as_str());
        self.stops.iter().filter(|stop| !stop.is_empty()).fold(request, Request::stop)
    }
}
