//! A request, and the checks that keep a bad one out of everyone's step.

use super::{EngineConfig, EngineError, ModelInfo};
use crate::kernel::call::without_backtrace;
use crate::{CacheConfig, PagedKvCache, Sampling, Steering};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A prompt, and how to continue it. By default that is greedy, until an end token comes or the
/// context or the cache is full.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    max_tokens: Option<usize>,
    pub(super) sampling: Sampling,
    pub(super) steering: Steering,
    pub(super) stops: Vec<String>,
    #[cfg_attr(not(feature = "models"), allow(dead_code))]
    pub(super) is_chat: Option<bool>,
    pub(super) ignores_end: bool,
    pub(super) prompt_logprobs: bool,
    pub(super) salt: Vec<u8>,
    #[cfg(feature = "grammar")]
    pub(super) grammar: Option<crate::text::Grammar>,
}

impl Request {
    /// Continues these tokens.
    pub fn new(prompt: Vec<u32>) -> Self {
        let (max_tokens, steering, stops, prompt_logprobs, salt) = Default::default();
        Self {
            prompt,
            max_tokens,
            sampling: Sampling::greedy(),
            steering,
            stops,
            is_chat: None,
            ignores_end: false,
            prompt_logprobs,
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

    /// Whether to report [the prompt's own log-probabilities](super::Event::prompt_logprobs). The
    /// whole prompt is then computed, with no reused prefix.
    #[must_use]
    pub fn prompt_logprobs(self, wanted: bool) -> Self {
        Self { prompt_logprobs: wanted, ..self }
    }

    /// Shares prefixes only with requests of the same salt. Give each tenant its own.
    #[must_use]
    pub fn salt(self, salt: impl Into<Vec<u8>>) -> Self {
        Self { salt: salt.into(), ..self }
    }
}

#[derive(Debug)]
pub(super) struct Limits {
    vocab: usize,
    context: usize,
    blocks: usize,
    layout: CacheConfig,
    step_tokens: usize,
    has_text: bool,
}

impl Limits {
    pub fn new(info: &ModelInfo, config: &EngineConfig, cache: &PagedKvCache) -> Self {
        Self {
            vocab: info.vocab,
            context: info.context,
            blocks: cache.usage().total_blocks,
            layout: cache.config.clone(),
            step_tokens: config.batch_tokens(&info.device),
            has_text: config.tokenizer.is_some(),
        }
    }

    /// Returns the most tokens that the answer can have.
    pub fn check(&self, request: &Request) -> Result<usize, EngineError> {
        let (&Self { context, blocks: total, .. }, tokens) = (self, request.prompt.len());
        if tokens > context {
            return Err(EngineError::TooLong { tokens, context });
        }
        self.check_settings(request).map_err(EngineError::Invalid)?;
        // The last token is never stored.
        let needed =
            |answer: usize| self.layout.blocks_for(tokens + (answer - 1), self.step_tokens);
        let mut most = request.max_tokens.unwrap_or(usize::MAX).min(context - tokens + 1);
        let mut least = 1;
        while least < most {
            let middle = most - (most - least) / 2;
            (least, most) =
                if needed(middle) <= total { (middle, most) } else { (least, middle - 1) };
        }
        match needed(most) {
            needed if needed > total => Err(EngineError::OutOfBlocks { needed, total }),
            _ => Ok(most),
        }
    }

    fn check_settings(&self, request: &Request) -> Result<(), String> {
        let (Request { prompt, stops, .. }, vocab) = (request, self.vocab);
        let that =
            |holds: bool, problem: &str| if holds { Ok(()) } else { Err(problem.to_owned()) };
        that(!prompt.is_empty(), "the prompt is empty")?;
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocab) {
            return Err(format!("token {token} is past the model's vocabulary of {vocab}"));
        }
        that(request.max_tokens != Some(0), "max_tokens is 0, expected at least 1")?;
        that(stops.is_empty() || self.has_text, "stop strings need a tokenizer")?;
        that(!stops.iter().any(String::is_empty), "a stop string is empty")?;
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(format!(
                "there may be {MAX_STOPS} stop strings, of up to {MAX_STOP_BYTES} bytes"
            ));
        }
        request.sampling.validate().and(request.steering.validate(vocab)).map_err(without_backtrace)
    }
}
