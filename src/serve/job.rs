//! What a client asks for, in no API's terms, and the limits that hold for all of them.

use super::Shared;
use super::failure::{Failure, Result};
use super::intake::Burden;
use crate::openai::{Fields, Settings, values::Real};
use crate::text::{Conversation, PromptError};

/// `n` times the prompts.
pub const MAX_CHOICES: usize = 128;
/// Of all of a job's choices together. They are kept until the client has read them.
const MAX_LOGPROBS: usize = 1 << 22;
/// The same for the entries of `logit_bias` and `allowed_tokens`, of which each choice has a copy.
const MAX_BIASES: usize = 1 << 18;
/// The same for the prompts that are echoed.
const MAX_ECHOED_BYTES: usize = 16 << 20;
/// It salts the cache's blocks, and so outlives its request.
const MAX_USER_BYTES: usize = 512;

/// Images and their embeddings stay in memory while their request waits. So many tokens of them, or so many bytes, take one
/// more place in the queue.
const IMAGE_TOKENS_A_PLACE: usize = 128;
const IMAGE_BYTES_A_PLACE: usize = 1 << 20;

/// What a request says, before it is tokenized.
pub struct Order {
    pub input: Input,
    /// Choices for each prompt.
    pub n: usize,
    pub settings: Settings,
    pub has_logprobs: bool,
    /// Whose it is. Only jobs with the same share cached prefixes.
    pub salt: String,
}

pub enum Input {
    Chat {
        conversation: Conversation,
        /// The fields that have the messages and the schema, for errors.
        fields: [&'static str; 2],
    },
    Completions {
        prompts: Vec<Given>,
        schema: Option<String>,
        echo: Echo,
    },
}

/// Whether a choice begins with its prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Echo {
    No,
    Yes,
    /// And has nothing else.
    Only,
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
pub enum Given {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Job {
    pub order: Order,
    pub prompts: Vec<Prompt>,
    pub image_places: usize,
}

#[derive(Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// A completion's.
    pub text: String,
}

/// Reads the settings, within the ranges of OpenAI's API, which are narrower than the engine's.
pub fn settings(fields: &mut Fields) -> Result<Settings> {
    fields.peek::<Real<0, 200>>("temperature")?;
    for penalty in ["frequency_penalty", "presence_penalty"] {
        fields.peek::<Real<-200, 200>>(penalty)?;
    }
    Ok(fields.settings()?)
}

/// Reads the fields that name the user.
pub fn salt(fields: &mut Fields, keys: &[&str]) -> Result<String> {
    let mut names = Vec::new();
    for key in keys {
        let name = fields.take::<String>(key)?;
        if name.as_ref().is_some_and(|name| name.len() > MAX_USER_BYTES) {
            return Err(fields
                .error(key, format_args!("it is over the limit of {MAX_USER_BYTES} bytes"))
                .into());
        }
        names.extend(name);
    }
    Ok(serde_json::Value::from(names).to_string())
}

impl Order {
    pub fn of_chat(
        conversation: Conversation,
        fields: [&'static str; 2],
        settings: Settings,
        salt: String,
    ) -> Self {
        Self {
            input: Input::Chat { conversation, fields },
            n: 1,
            settings,
            has_logprobs: false,
            salt,
        }
    }

    pub fn echo(&self) -> Echo {
        if let Input::Completions { echo, .. } = self.input { echo } else { Echo::No }
    }

    fn has_grammar(&self) -> bool {
        match &self.input {
            Input::Chat { conversation, .. } => conversation.is_constrained(),
            Input::Completions { schema, .. } => schema.is_some(),
        }
    }
}

fn check_limit(param: &str, what: &str, count: usize, limit: usize) -> Result<()> {
    let over = || {
        Failure::of_field(param, format_args!("that is {count} {what}, over the limit of {limit}"))
    };
    (count <= limit).then_some(()).ok_or_else(over)
}

impl Job {
    /// Checks the limits, and tokenizes.
    pub fn new(mut order: Order, server: &Shared) -> Result<Self> {
        let (Order { n, settings, .. }, context) = (&order, server.model.context());
        let choices = n * if let Input::Completions { prompts, .. } = &order.input {
            prompts.len()
        } else {
            1
        };
        let biases =
            settings.logit_bias.len() + settings.allowed_tokens.as_ref().map_or(0, Vec::len);
        check_limit("prompt", "choices, with n", choices, MAX_CHOICES)?;
        check_limit("logit_bias", "entries for all choices", biases * choices, MAX_BIASES)?;
        let mut scored = choices * settings.max_tokens.unwrap_or(usize::MAX).min(context);
        let mut image_places = 0;
        let prompts = match &mut order.input {
            Input::Chat { conversation, fields: [field, _] } => {
                let tokens = server
                    .tokenizer
                    .encode_conversation(conversation)
                    .map_err(|error| Failure::of_prompt(field, error))?;
                let bytes: usize = conversation.images().map(|image| image.bytes.len()).sum();
                let image_tokens = server.tokenizer.image_tokens(conversation).unwrap_or(0);
                image_places =
                    image_tokens.div_ceil(IMAGE_TOKENS_A_PLACE).max(bytes / IMAGE_BYTES_A_PLACE);
                vec![Prompt { tokens, ..Prompt::default() }]
            }
            Input::Completions { prompts, .. } => {
                let each = prompts.drain(..).map(|given| Prompt::new(given, server));
                each.collect::<std::result::Result<_, _>>()
                    .map_err(|error| Failure::of_prompt("prompt", error))?
            }
        };
        if order.echo() != Echo::No {
            let total =
                |size: fn(&Prompt) -> usize| order.n * prompts.iter().map(size).sum::<usize>();
            check_limit(
                "echo",
                "bytes for all choices",
                total(|prompt| prompt.text.len()),
                MAX_ECHOED_BYTES,
            )?;
            scored += total(|prompt| prompt.tokens.len());
        }
        let logprobs =
            if order.has_logprobs { scored * (1 + order.settings.top_logprobs) } else { 0 };
        check_limit("logprobs", "of them, with max_tokens and n", logprobs, MAX_LOGPROBS)?;
        Ok(Self { order, prompts, image_places })
    }

    pub fn burden(&self) -> Burden {
        match (self.image_places, self.order.has_grammar()) {
            (0, false) => Burden::None,
            (0, true) => Burden::Grammar,
            _ => Burden::Images,
        }
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.order.n
    }
}

impl Prompt {
    /// One that is too long is refused here, before the next is tokenized.
    fn new(
        given: Given,
        Shared { tokenizer, model, .. }: &Shared,
    ) -> std::result::Result<Self, PromptError> {
        let (tokens, text) = match given {
            Given::Text(text) => (tokenizer.encode(&text)?, Some(text)),
            Given::Tokens(tokens) => (tokens, None),
        };
        if tokens.len() > model.context() {
            return Err(PromptError::TooLong { context: model.context() });
        }
        Ok(Self { text: text.unwrap_or_else(|| tokenizer.decode(&tokens)), tokens })
    }
}
