//! What a client asks for: from a request's body to the engine's requests.

use crate::failure::{Failure, Result};
use crate::fields::Fields;
use candle_fused::text::{Grammar, Message, Thinking, Tokenizer};
use candle_fused::{Sampling, Steering, engine::Request};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// `n` times the prompts.
const MAX_CHOICES: usize = 128;
const MAX_TOP_LOGPROBS: usize = 20;
/// It salts the cache's blocks, and so outlives its request.
const MAX_USER_BYTES: usize = 512;
/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
}

pub struct Order {
    prompts: Vec<Vec<u32>>,
    /// Choices for each prompt.
    n: usize,
    settings: Settings,
    grammar: Option<Grammar>,
    pub style: Style,
}

/// How to reply.
#[derive(Clone, Copy)]
pub struct Style {
    pub endpoint: Endpoint,
    pub logprobs: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn all(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(all) => all,
        }
    }
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Order {
    pub fn read(endpoint: Endpoint, body: &[u8], tokenizer: &Tokenizer) -> Result<Self> {
        let body = serde_json::from_slice(body)
            .map_err(|error| Failure::of_field("body", format_args!("it is not JSON: {error}")))?;
        let mut fields = Fields::new("", body)?;
        // There is one model, whatever it is called. The reply has its name.
        fields.take::<String>("model", "a text")?;
        let (messages, prompts) = match endpoint {
            Endpoint::Chat => (Some(messages(&mut fields)?), Vec::new()),
            Endpoint::Completions => (
                None,
                fields
                    .require::<OneOrMany<Prompt>>(
                        "prompt",
                        "a text, token ids, or a list of either",
                    )?
                    .all(),
            ),
        };
        let n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        if n * prompts.len() > MAX_CHOICES {
            return Err(fields.failure(
                "prompt",
                format_args!("with n, that is over the limit of {MAX_CHOICES} choices"),
            ));
        }
        let (settings, schema) = (Settings::read(endpoint, &mut fields)?, schema(&mut fields)?);
        let style = Style::read(endpoint, settings.logprobs, &mut fields)?;
        for (key, idle) in [
            ("tools", json!([])),
            ("tool_choice", json!("none")),
            ("store", json!(false)),
            ("echo", json!(false)),
            ("best_of", json!(1)),
        ] {
            fields.allow_idle(key, idle);
        }
        fields.finish()?;

        let compile = |schema: Value| tokenizer.json_grammar(&schema.to_string());
        let grammar = schema
            .map(compile)
            .transpose()
            .map_err(|error| Failure::of_field("response_format", error))?;
        let encode = |prompt| match prompt {
            Prompt::Text(text) => {
                tokenizer.encode(&text).map_err(|error| Failure::of_field("prompt", error))
            }
            Prompt::Tokens(tokens) => Ok(tokens),
        };
        let prompts = match messages {
            Some(all) => vec![
                tokenizer
                    .encode_chat(&all)
                    .map_err(|error| Failure::of_field("messages", error))?,
            ],
            None => prompts.into_iter().map(encode).collect::<Result<_>>()?,
        };
        Ok(Self { prompts, n, settings, grammar, style })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    pub fn request(&self, choice: usize) -> Request {
        self.settings.request(
            &self.prompts[choice / self.n],
            choice % self.n,
            self.grammar.as_ref(),
        )
    }

    /// Only a chat without a grammar may think.
    pub fn thinking(&self, tokenizer: &Tokenizer) -> Option<Thinking> {
        let may_think = self.style.endpoint == Endpoint::Chat && self.grammar.is_none();
        may_think.then(|| Thinking::after(&self.prompts[0], tokenizer))
    }
}

impl Style {
    fn read(endpoint: Endpoint, logprobs: bool, fields: &mut Fields) -> Result<Self> {
        let mut style =
            Self { endpoint, logprobs, stream: fields.flag("stream")?, stream_usage: false };
        if let Some(mut options) = fields.object("stream_options")? {
            style.stream_usage = options.flag("include_usage")?;
            options.allow_idle("include_obfuscation", json!(false));
            options.finish()?;
        }
        Ok(style)
    }
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>> {
    let all: Vec<Value> = fields.require("messages", "a list of messages")?;
    if all.is_empty() {
        return Err(fields.failure("messages", "the list is empty"));
    }
    all.into_iter()
        .enumerate()
        .map(|(i, one)| message(Fields::new(&format!("messages[{i}]"), one)?))
        .collect()
}

fn message(mut fields: Fields) -> Result<Message> {
    let role = match &*fields.require::<String>("role", "a text")? {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        other => return Err(fields.failure("role", format_args!("{other:?} is not supported"))),
    };
    // Clients send our own messages back. Templates leave the thinking of earlier turns out.
    if role == "assistant" {
        fields.take::<String>("reasoning_content", "a text")?;
        ["annotations", "tool_calls"].into_iter().for_each(|key| fields.allow_idle(key, json!([])));
    }
    let (path, content) = (fields.path("content"), fields.take("content", "a text")?);
    fields.finish()?;
    let part = |(i, part)| {
        let mut part = Fields::new(&format!("{path}[{i}]"), part)?;
        match &*part.require::<String>("type", "a text")? {
            "text" => part
                .require::<String>("text", "a text")
                .and_then(|text| part.finish().map(|()| text)),
            other => {
                Err(part.failure("type", format_args!("{other:?} is not supported, only \"text\"")))
            }
        }
    };
    let text = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            parts.into_iter().enumerate().map(part).collect::<Result<Vec<_>>>()?.join("\n")
        }
        _ => return Err(Failure::of_field(&path, "expected a text, or a list of parts")),
    };
    Ok(Message::new(role, text))
}

fn schema(fields: &mut Fields) -> Result<Option<Value>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema = match &*format.require::<String>("type", "a text")? {
        "text" => None,
        "json_object" => Some(json!({ "type": "object" })),
        "json_schema" => {
            let mut named = Fields::new(
                &format.path("json_schema"),
                format.require("json_schema", "an object")?,
            )?;
            // Labels, and a promise that is always kept.
            named.take::<String>("name", "a text")?;
            named.take::<String>("description", "a text")?;
            named.flag("strict")?;
            let schema = named.require("schema", "a JSON schema")?;
            named.finish().map(|()| Some(schema))?
        }
        other => return Err(format.failure("type", format_args!("{other:?} is not supported"))),
    };
    format.finish().map(|()| schema)
}

struct Settings {
    max_tokens: Option<usize>,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: u64,
    steering: Steering,
    logprobs: bool,
    stops: Vec<String>,
    user: String,
}

impl Settings {
    fn read(endpoint: Endpoint, fields: &mut Fields) -> Result<Self> {
        let mut most = |key| fields.within(key, 1..=u32::MAX as usize);
        let max_tokens =
            [most("max_tokens")?, most("max_completion_tokens")?].into_iter().flatten().min();
        let top_logprobs = match endpoint {
            Endpoint::Completions => fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?,
            Endpoint::Chat => match (
                fields.flag("logprobs")?,
                fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?,
            ) {
                (false, Some(1..)) => {
                    return Err(fields.failure("top_logprobs", "it needs \"logprobs\": true"));
                }
                (wanted, count) => wanted.then_some(count.unwrap_or(0)),
            },
        };
        let bias: Option<BTreeMap<u32, f32>> =
            fields.take("logit_bias", "an object from token ids to numbers")?;
        let steering = Steering::new()
            .min_p(fields.within("min_p", 0. ..=1.)?.unwrap_or(0.))
            .repetition_penalty(fields.within("repetition_penalty", 0.01..=100.)?.unwrap_or(1.))
            .frequency_penalty(fields.within("frequency_penalty", -2. ..=2.)?.unwrap_or(0.))
            .presence_penalty(fields.within("presence_penalty", -2. ..=2.)?.unwrap_or(0.))
            .logit_bias(bias.unwrap_or_default())
            .top_logprobs(top_logprobs.unwrap_or(0));
        let top_k = fields.within("top_k", -1..=i32::MAX)?.filter(|&k| k > 0);
        let seed = fields.take::<i64>("seed", "a whole number of 64 bits")?;
        let user: String = fields.take("user", "a text")?.unwrap_or_default();
        if user.len() > MAX_USER_BYTES {
            return Err(fields
                .failure("user", format_args!("it is over the limit of {MAX_USER_BYTES} bytes")));
        }
        Ok(Self {
            max_tokens: max_tokens
                .or((endpoint == Endpoint::Completions).then_some(COMPLETION_TOKENS)),
            temperature: fields.within("temperature", 0. ..=2.)?.unwrap_or(1.),
            top_k: top_k.map_or(usize::MAX, |k| k as usize),
            // 0 keeps the likeliest token alone.
            top_p: fields.within("top_p", 0. ..=1f32)?.unwrap_or(1.).max(f32::MIN_POSITIVE),
            seed: seed.map_or_else(rand::random, i64::cast_unsigned),
            steering,
            logprobs: top_logprobs.is_some(),
            stops: fields
                .take("stop", "a text, or a list of them")?
                .map(OneOrMany::all)
                .unwrap_or_default(),
            user,
        })
    }

    fn request(&self, prompt: &[u32], choice: usize, grammar: Option<&Grammar>) -> Request {
        let sampling = Sampling::random(self.temperature, self.seed.wrapping_add(choice as u64));
        let request = Request::new(prompt.to_vec())
            .sampling(sampling.top_k(self.top_k).top_p(self.top_p))
            .steering(self.steering.clone())
            .salt(self.user.as_str());
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        self.stops
            .iter()
            .fold(grammar.into_iter().cloned().fold(request, Request::grammar), Request::stop)
    }
}
