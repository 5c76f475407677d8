//! What a caller asks of the engine.

use crate::{Sampling, Steering};
use candle_core::Tensor;
use std::sync::Arc;

/// Which [hidden states](Request::hidden_states) a request wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HiddenStates {
    /// Those of the prompt's last token, and then of each token that another is generated from.
    Last,
    /// Those of the prompt's other tokens too. The whole prompt is then computed, with no reused prefix.
    All,
}

/// A prompt, and how to continue it. By default that is greedy, until an end token comes or the
/// context or the cache is full.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    pub(super) embeddings: Vec<(usize, Tensor)>,
    #[cfg(feature = "models")]
    pub(super) images: Vec<crate::text::Image>,
    pub(super) positions: Option<Vec<u32>>,
    pub(super) hidden_states: Option<HiddenStates>,
    pub(super) max_tokens: Option<usize>,
    pub(super) sampling: Sampling,
    pub(super) steering: Steering,
    pub(super) stops: Vec<String>,
    #[cfg_attr(not(feature = "models"), allow(dead_code))]
    pub(super) is_chat: Option<bool>,
    pub(super) ignores_end: bool,
    pub(super) prompt_logprobs: bool,
    pub(super) prompt_top: usize,
    pub(super) salt: Arc<[u8]>,
    #[cfg(feature = "grammar")]
    pub(super) grammar: Option<crate::text::Grammar>,
}

impl Request {
    /// Continues these tokens.
    pub fn new(prompt: Vec<u32>) -> Self {
        let (max_tokens, steering, stops, prompt_logprobs, salt) = Default::default();
        let (embeddings, positions, hidden_states) = Default::default();
        Self {
            prompt,
            embeddings,
            #[cfg(feature = "models")]
            images: Vec::new(),
            positions,
            hidden_states,
            max_tokens,
            sampling: Sampling::greedy(),
            steering,
            stops,
            is_chat: None,
            ignores_end: false,
            prompt_logprobs,
            prompt_top: 0,
            salt,
            #[cfg(feature = "grammar")]
            grammar: None,
        }
    }

    /// Generates at most this many tokens, and at least one. The answer is cut sooner if the context or
    /// the whole cache is full.
    #[must_use]
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Sets the temperature, the seed, top-k and top-p. The engine counts the draws.
    #[must_use]
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Sets penalties, min-p and the rest. The engine records the prompt and the answer.
    #[must_use]
    pub fn steering(self, steering: Steering) -> Self {
        Self { steering, ..self }
    }

    /// Goes on past the model's end tokens, as a benchmark wants. A grammar's answer ends all the same.
    #[must_use]
    pub fn ignore_end_tokens(self, ignore: bool) -> Self {
        Self { ignores_end: ignore, ..self }
    }

    /// Whether the prompt is a conversation. A reply is a text of its own, and its thinking is not
    /// searched for stop strings. Any other answer continues the prompt's text, with the space that may
    /// lie between them. By default a prompt is a conversation if it ends as the chat template's do.
    #[must_use]
    pub fn chat(self, is_chat: bool) -> Self {
        Self { is_chat: Some(is_chat), ..self }
    }

    /// Also ends the answer just before this text, which may spell special tokens. There may be 64 such,
    /// of up to 1024 bytes.
    #[must_use]
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Allows only tokens that keep to a grammar of the model's tokenizer, from the first on. The
    /// answer ends once it is [complete](super::Finish::Complete), and gets no drafts.
    ///
    /// If the prompt opens the model's thinking or a message's header, the engine closes that first. So
    /// the events hold the answer alone.
    #[cfg(feature = "grammar")]
    #[must_use]
    pub fn grammar(self, grammar: crate::text::Grammar) -> Self {
        Self { grammar: Some(grammar), ..self }
    }

    /// Makes the answer the reply to a conversation and its images, with free thinking and then its calls or its JSON. Within
    /// a call or the JSON it gets no drafts.
    #[cfg(feature = "models")]
    #[must_use]
    pub fn reply(self, rules: &crate::text::ReplyRules) -> Self {
        Self {
            is_chat: Some(!rules.continues),
            images: rules.images.clone(),
            #[cfg(feature = "grammar")]
            grammar: rules.grammar.clone(),
            ..self
        }
    }

    /// Whether to report [the prompt's own log-probabilities](super::Event::prompt_logprobs). The
    /// whole prompt is then computed, with no reused prefix.
    #[must_use]
    pub fn prompt_logprobs(self, wanted: bool) -> Self {
        Self { prompt_logprobs: wanted, ..self }
    }

    /// With [`prompt_logprobs`](Self::prompt_logprobs), also reports so many of
    /// [the likeliest tokens](super::Event::prompt_top) in each place.
    #[must_use]
    pub fn prompt_top_logprobs(self, count: usize) -> Self {
        Self { prompt_top: count, ..self }
    }

    /// Shares prefixes only with requests of the same salt. Give each tenant its own.
    #[must_use]
    pub fn salt(self, salt: impl Into<Vec<u8>>) -> Self {
        Self { salt: salt.into().into(), ..self }
    }

    /// Gives the model `rows`, which are `[tokens, width]`, in place of the embeddings of the prompt's
    /// tokens from `start` on. There may be several such runs, which must not overlap.
    ///
    /// The model must [take embeddings](super::ModelInfo::takes_embeddings). A prefix is shared past
    /// `start` only with requests that have the same rows there.
    #[must_use]
    pub fn embeddings(mut self, start: usize, rows: Tensor) -> Self {
        self.embeddings.push((start, rows));
        self
    }

    /// The images whose placeholders the prompt has, in order. [`reply`](Self::reply) gives a conversation's.
    #[cfg(feature = "models")]
    #[must_use]
    pub fn images(self, images: Vec<crate::text::Image>) -> Self {
        Self { images, ..self }
    }

    /// Gives each of the prompt's tokens its position for RoPE, which by default is its index. The answer
    /// goes on from the largest. Which tokens see each other is still decided by their order.
    #[must_use]
    pub fn positions(self, of_prompt: Vec<u32>) -> Self {
        Self { positions: Some(of_prompt), ..self }
    }

    /// Has [events](super::Event::hidden_states), or a [prefill](super::Engine::prefill), carry the
    /// model's hidden states. The model must [report them](super::ModelInfo::reports_hidden_states).
    /// Such a request gets no drafts.
    #[must_use]
    pub fn hidden_states(self, which: HiddenStates) -> Self {
        Self { hidden_states: Some(which), ..self }
    }

    pub(super) fn has_grammar(&self) -> bool {
        #[cfg(feature = "grammar")]
        if self.grammar.is_some() {
            return true;
        }
        false
    }
}
