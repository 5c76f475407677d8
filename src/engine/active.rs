//! A request that has been accepted, on the engine's side.

use super::generation::{Event, Finish, Outcome};
use super::model::Rescaling;
use super::text_stream::{Spelling, TextStream};
use super::{EngineError, Request};
use crate::{Choice, Sampling, Steering, scheduler};

pub struct Active {
    pub ticket: u64,
    pub events: async_channel::Sender<Outcome>,
    /// The prompt, and then the answer.
    pub tokens: Vec<u32>,
    /// How many of those the scheduler was given as a prompt.
    pub prompt_len: usize,
    pub generated: usize,
    max_tokens: usize,
    sampling: Sampling,
    pub steering: Steering,
    /// While they are wanted and not yet sent.
    pub prompt_logprobs: Option<Vec<f32>>,
    salt: Vec<u8>,
    text: TextStream,
}

impl Active {
    pub fn new(
        ticket: u64,
        request: Request,
        max_tokens: usize,
        events: async_channel::Sender<Outcome>,
    ) -> Self {
        let Request { prompt, sampling, mut steering, stops, prompt_logprobs, salt, .. } = request;
        steering.record_prompt(&prompt);
        Self {
            ticket,
            events,
            prompt_len: prompt.len(),
            tokens: prompt,
            generated: 0,
            max_tokens,
            sampling,
            steering,
            prompt_logprobs: prompt_logprobs.then(Vec::new),
            salt,
            text: TextStream::new(stops),
        }
    }

    /// What is still to do, with all tokens so far as the prompt.
    pub fn remainder(&mut self, rescaling: Option<Rescaling>) -> scheduler::Request {
        self.prompt_len = self.tokens.len();
        // Keys that were rotated for one length are no prefix for another.
        let rotated_for = match rescaling {
            Some(Rescaling { past, once }) if self.prompt_len > past => {
                if once {
                    past
                } else {
                    self.prompt_len
                }
            }
            _ => 0,
        };
        scheduler::Request::new(self.tokens.clone(), self.max_tokens - self.generated)
            .salt([&rotated_for.to_le_bytes(), &self.salt[..]].concat())
            .scored(self.prompt_logprobs.is_some())
    }

    pub fn sampling(&self) -> Sampling {
        self.sampling.draw(self.generated as u64)
    }

    pub fn accept(
        &mut self,
        choice: Choice,
        end_tokens: &[u32],
        spelling: Option<&Spelling>,
    ) -> Outcome {
        let Choice { sample: crate::Sample { token, logprob }, top } = choice;
        let prompt_logprobs = self.prompt_logprobs.take().unwrap_or_default();
        if logprob.is_nan() || prompt_logprobs.iter().any(|logprob| logprob.is_nan()) {
            return Err(EngineError::NotFinite);
        }
        self.tokens.push(token);
        self.steering.record(token);
        self.generated += 1;

        let is_end = end_tokens.contains(&token);
        let finish = match is_end {
            true => Some(Finish::EndToken),
            false => (self.generated == self.max_tokens).then_some(Finish::Length),
        };
        let spoken =
            |spelling| self.text.push(spelling, (!is_end).then_some(token), finish.is_some());
        let (text, stopped) = spelling.map(spoken).unwrap_or_default();
        let finish = if stopped { Some(Finish::StopString) } else { finish };
        Ok(Event { token, logprob, text, top, prompt_logprobs, finish })
    }
}
