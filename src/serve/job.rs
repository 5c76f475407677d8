//! What a client asks for, in no API's terms, and the limits that hold for all of them.

use super::failure::{Failure, Result};
use super::{Shared, settings::Settings};
use crate::text::{Message, PromptError};

/// `n` times the prompts.
pub const MAX_CHOICES: usize = 128;
/// Of all of a job's choices together. They are kept until the client has read them.
const MAX_LOGPROBS: usize = 1 << 22;
/// The same for the entries of `logit_bias`, of which each choice has a copy.
const MAX_BIASES: usize = 1 << 18;

pub struct Job {
    pub prompts: Vec<Prompt>,
    pub is_chat: bool,
    /// Choices for each prompt.
    pub n: usize,
    pub settings: Settings,
    /// A JSON schema, as text.
    pub schema: Option<String>,
}

pub enum Input {
    Chat(Vec<Message>),
    Completions(Vec<Given>),
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
pub enum Given {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// The length of a completion's text. Its answer's offsets count on from there.
    pub chars: usize,
}

impl Job {
    /// Checks the limits, and then tokenizes.
    pub fn new(
        input: Input,
        n: usize,
        settings: Settings,
        schema: Option<String>,
        server: &Shared,
    ) -> Result<Self> {
        let choices = n * if let Input::Completions(all) = &input { all.len() } else { 1 };
        let longest = settings.max_tokens.min(server.engine.info().context);
        let logprobs = settings
            .top_logprobs
            .map_or(0, |top| choices.saturating_mul(longest).saturating_mul(1 + top));
        for (param, what, count, limit) in [
            ("prompt", "choices, with n", choices, MAX_CHOICES),
            ("logprobs", "of them, with max_tokens and n", logprobs, MAX_LOGPROBS),
            (
                "logit_bias",
                "entries for all choices",
                settings.logit_bias.len() * choices,
                MAX_BIASES,
            ),
        ] {
            if count > limit {
                return Err(Failure::of_field(
                    param,
                    format_args!("that is {count} {what}, over the limit of {limit}"),
                ));
            }
        }
        let is_chat = matches!(input, Input::Chat(_));
        let prompts = match input {
            Input::Chat(messages) => {
                let tokens = server.tokenizer.encode_chat(&messages);
                vec![Prompt {
                    tokens: tokens.map_err(|error| Failure::of_prompt("messages", error))?,
                    chars: 0,
                }]
            }
            Input::Completions(all) => {
                let each = all.into_iter().map(|given| Prompt::new(given, server));
                each.collect::<std::result::Result<_, _>>()
                    .map_err(|error| Failure::of_prompt("prompt", error))?
            }
        };
        Ok(Self { prompts, is_chat, n, settings, schema })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }
}

impl Prompt {
    /// One that is too long is refused here, before the next is tokenized.
    fn new(
        given: Given,
        Shared { tokenizer, engine, .. }: &Shared,
    ) -> std::result::Result<Self, PromptError> {
        let (tokens, text) = match given {
            Given::Text(text) => (tokenizer.encode(&text)?, Some(text)),
            Given::Tokens(tokens) => (tokens, None),
        };
        if tokens.len() > engine.info().context {
            return Err(PromptError::TooLong { context: engine.info().context });
        }
        Ok(Self {
            chars: text.unwrap_or_else(|| tokenizer.decode(&tokens)).chars().count(),
            tokens,
        })
    }
}
