//! An answer, as its caller reads it.

use super::{Engine, EngineError, worker::Command};
use crate::Sample;
use crate::scheduler::RequestId;
use std::sync::{Arc, OnceLock};

pub(super) type Outcome = Result<Event, EngineError>;

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// This token is one of the model's end tokens.
    EndToken,
    /// This token completed a stop string.
    StopString,
    /// The answer has its most tokens, or the context is full.
    Length,
    /// The request's grammar allows nothing more.
    Complete,
}

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// Its id.
    pub token: u32,
    /// Its log-probability under the model's own logits.
    pub logprob: f32,
    /// What it adds to the answer, if the engine has a tokenizer. A part of a character, or what
    /// may begin a stop string, waits for a later event. End tokens and stop strings are left out.
    pub text: String,
    /// The likeliest tokens, if the request's steering asks for them.
    pub top: Vec<Sample>,
    /// In the first event, if the request asks: the log-probability of each of the prompt's tokens
    /// from the second on.
    pub prompt_logprobs: Vec<f32>,
    /// The likeliest tokens in each of those places, if the request [asks](super::Request::prompt_top_logprobs).
    pub prompt_top: Vec<Vec<Sample>>,
    /// If the request [asks](super::Request::hidden_states): a row for each token that the model has read
    /// since the last event. The last row is the one that this token was generated from.
    pub hidden_states: Vec<Vec<f32>>,
    /// Set in the last event.
    pub finish: Option<Finish>,
    /// With [`Finish::StopString`]: which one it was.
    pub stop: Option<String>,
}

/// A request's events: an iterator that blocks, or [`recv`](Self::recv) in async code.
///
/// They end after one that has a [`Finish`], or after an error. The engine never waits for them to
/// be read. Dropping this cancels the request, and frees its blocks.
#[derive(Debug)]
#[must_use = "dropping a generation cancels it"]
pub struct Generation {
    engine: Engine,
    id: RequestId,
    events: async_channel::Receiver<Outcome>,
    cached_tokens: Arc<OnceLock<usize>>,
    ended: bool,
}

impl Generation {
    pub(super) fn new(
        engine: Engine,
        id: RequestId,
        events: async_channel::Receiver<Outcome>,
        cached_tokens: Arc<OnceLock<usize>>,
    ) -> Self {
        Self { engine, id, events, cached_tokens, ended: false }
    }

    /// How many of the prompt's tokens were found in the cache. It is known from the first event on.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens.get().copied().unwrap_or(0)
    }

    /// The number by which the model and the drafter know this request.
    pub fn id(&self) -> u64 {
        self.id.0
    }

    /// The next event, on any async runtime. If the future is dropped, no event is lost.
    pub async fn recv(&mut self) -> Option<Result<Event, EngineError>> {
        if self.ended {
            return None;
        }
        let received = self.events.recv().await;
        Some(self.settle(received.ok()))
    }

    fn settle(&mut self, received: Option<Outcome>) -> Outcome {
        let failure =
            || self.engine.failure().unwrap_or(EngineError::Stopped("its thread has ended".into()));
        let outcome = received.unwrap_or_else(|| Err(failure()));
        self.ended = !matches!(outcome, Ok(Event { finish: None, .. }));
        outcome
    }
}

impl Iterator for Generation {
    type Item = Result<Event, EngineError>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.ended).then(|| self.settle(self.events.recv_blocking().ok()))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.ended {
            self.engine.send(Command::Cancel(self.id));
        }
    }
}

/// A [prefill](Engine::prefill) on its way. Dropping this cancels it.
#[derive(Debug)]
#[must_use = "dropping a prefill cancels it"]
pub struct Prefill(pub(super) Generation);

/// What was read from the model in a [prefill](Engine::prefill).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prefilled {
    /// See [`Event::prompt_logprobs`].
    pub prompt_logprobs: Vec<f32>,
    /// A row for each token that the request [chose](super::Request::hidden_states).
    pub hidden_states: Vec<Vec<f32>>,
}

impl Prefill {
    /// Blocks until the prompt has been computed.
    pub fn wait(mut self) -> Result<Prefilled, EngineError> {
        let received = self.0.events.recv_blocking();
        self.0.settle(received.ok()).map(Prefilled::of)
    }

    /// The same, on any async runtime.
    pub async fn recv(mut self) -> Result<Prefilled, EngineError> {
        let received = self.0.events.recv().await;
        self.0.settle(received.ok()).map(Prefilled::of)
    }
}

impl Prefilled {
    fn of(Event { prompt_logprobs, hidden_states, .. }: Event) -> Self {
        Self { prompt_logprobs, hidden_states }
    }
}
