//! A request that has been accepted, with its answer so far.

use super::draft::{self, Draft};
use super::generation::{Event, Finish, Outcome};
#[cfg(feature = "grammar")]
use super::guide::Guide;
use super::model::Rescaling;
use super::text_stream::TextStream;
use super::{EngineError, HiddenStates, ModelInfo, Request};
use crate::cache::{Origin, origin::Overrides};
use crate::scheduler::{self, RequestId};
use crate::{Choice, Sample, Sampling, Steering};
use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

pub struct Active {
    /// Each token of the answer is appended to its prompt, and recorded in its steering.
    pub request: Request,
    pub events: async_channel::Sender<Outcome>,
    pub generated: usize,
    /// The most that the context and the cache allow too. It is 0 for a prefill alone.
    pub max_tokens: usize,
    pub overrides: Option<Arc<Overrides>>,
    /// The prompt's length as it was submitted, before anything was added for a grammar.
    pub asked_len: usize,
    /// Where its first step began.
    pub cached_tokens: Arc<OnceLock<usize>>,
    /// These three go out with the next event.
    pub prompt_logprobs: Vec<f32>,
    pub prompt_top: Vec<Vec<Sample>>,
    pub hidden_states: Vec<Vec<f32>>,
    pub text: Option<TextStream>,
    #[cfg(feature = "grammar")]
    pub guide: Option<Guide>,
    pub most_proposals: usize,
    /// How a built-in drafter has done for it.
    pub record: draft::Record,
}

impl Active {
    /// The prompt, and then the answer.
    pub fn tokens(&self) -> &[u32] {
        &self.request.prompt
    }

    /// For a sequence whose prompt is all tokens so far.
    pub fn origin(&self, id: RequestId, model: &ModelInfo) -> Origin {
        let len = self.tokens().len();
        let rescaled_for = match model.rescaling {
            Some(Rescaling { past, once }) if len > past => {
                if once {
                    past
                } else {
                    len
                }
            }
            _ => 0,
        };
        let (salt, overrides) = (self.request.salt.clone(), self.overrides.clone());
        Origin { request: Some(id.0), salt, prompt_len: Some(len), rescaled_for, overrides }
    }

    pub fn for_scheduler(&self, id: RequestId, model: &ModelInfo) -> scheduler::Request {
        // A prefill alone is scheduled as if it had one token to generate.
        let mut request = scheduler::Request::new(self.tokens().into(), self.max_tokens.max(1));
        request.origin = self.origin(id, model);
        request.scored = self.request.prompt_logprobs;
        request.needs_whole_prompt =
            request.scored || self.request.hidden_states == Some(HiddenStates::All);
        request
    }

    /// Whether all its tokens must be computed again, as its latest one has changed RoPE.
    pub fn must_restart(&self, model: &ModelInfo) -> bool {
        model
            .rescaling
            .is_some_and(|Rescaling { past, once }| once && self.tokens().len() == past + 1)
    }

    /// How to choose the token that would follow these proposals.
    pub fn settings_after(&self, proposals: &[u32]) -> (Sampling, Cow<'_, Steering>) {
        let mut steering = Cow::Borrowed(&self.request.steering);
        proposals.iter().for_each(|&token| steering.to_mut().record(token));
        (self.request.sampling.draw((self.generated + proposals.len()) as u64), steering)
    }

    /// Whether its next step may be launched before it is known what comes of a step with so many proposals. A slow mask would
    /// not be ready for it. The device knows neither where a grammar nor where the answer's length cuts proposals short.
    pub fn may_run_ahead(&self, proposed: usize) -> bool {
        #[cfg(feature = "grammar")]
        if self.guide.as_ref().is_some_and(|guide| guide.is_slow() || proposed > 0) {
            return false;
        }
        proposed == 0 || self.generated + proposed + 1 < self.max_tokens
    }

    /// All the rows of a step are sampled with one mask. So a grammar's answer gets proposals only where it is free,
    /// and they count only while it stays so.
    pub fn keeps_mask(&mut self) -> bool {
        #[cfg(feature = "grammar")]
        if let Some(guide) = &mut self.guide {
            return guide.keeps_mask();
        }
        true
    }

    /// A step yields a token beyond its proposals, and the answer's last token is never stored.
    pub fn room_for_proposals(&mut self) -> usize {
        match !self.keeps_mask() || self.request.hidden_states.is_some() {
            true => 0,
            false => (self.max_tokens - self.generated).saturating_sub(1),
        }
    }

    pub fn draft(&self, id: RequestId, most: usize, replays: bool) -> Draft<'_> {
        let longest = self.tokens().len() + (self.max_tokens - self.generated - 1);
        Draft { id: id.0, tokens: self.tokens(), most, longest, salt: &self.request.salt, replays }
    }

    pub fn count_proposals(&mut self, proposed: usize, accepted: usize) {
        self.most_proposals = draft::next_proposals(self.most_proposals, proposed, accepted);
        let latest = self.tokens().last().copied().unwrap_or_default();
        self.record.count(proposed, accepted, latest);
    }

    /// A last event that has only what was read from the model since the one before.
    pub fn readings(&mut self) -> Outcome {
        let mut prompt_logprobs = std::mem::take(&mut self.prompt_logprobs);
        prompt_logprobs.truncate(self.asked_len.saturating_sub(1));
        let mut prompt_top = std::mem::take(&mut self.prompt_top);
        prompt_top.truncate(prompt_logprobs.len());
        let hidden_states = std::mem::take(&mut self.hidden_states);
        if prompt_logprobs.iter().any(|logprob| logprob.is_nan())
            || hidden_states.iter().flatten().any(|value| !value.is_finite())
        {
            return Err(EngineError::NotFinite);
        }
        let (token, logprob, text, top, stop) = Default::default();
        Ok(Event {
            token,
            logprob,
            text,
            top,
            prompt_logprobs,
            prompt_top,
            hidden_states,
            stop,
            finish: Some(Finish::Length),
        })
    }

    pub fn accept(&mut self, choice: Choice, model: &ModelInfo) -> Outcome {
        let (Choice { sample: Sample { token, logprob }, top }, readings) =
            (choice, self.readings()?);
        if logprob.is_nan() {
            return Err(EngineError::NotFinite);
        }
        self.request.prompt.push(token);
        self.request.steering.record(token);
        self.generated += 1;

        let is_end = model.end_tokens.contains(&token)
            && (self.request.has_grammar() || !self.request.ignores_end);
        let finish = if is_end { Some(Finish::EndToken) } else { self.finish_after(token)? };
        let spoken =
            |text: &mut TextStream| text.push((!is_end).then_some(token), finish.is_some());
        let (text, stop) = self.text.as_mut().map(spoken).unwrap_or_default();
        let finish = if stop.is_some() { Some(Finish::StopString) } else { finish };
        Ok(Event { token, logprob, text, top, finish, stop, ..readings })
    }

    #[cfg_attr(not(feature = "grammar"), allow(unused_variables))]
    fn finish_after(&mut self, token: u32) -> Result<Option<Finish>, EngineError> {
        #[cfg(feature = "grammar")]
        if let Some(guide) = &mut self.guide
            && guide.advance(token)?
        {
            return Ok(Some(Finish::Complete));
        }
        Ok((self.generated == self.max_tokens).then_some(Finish::Length))
    }
}
