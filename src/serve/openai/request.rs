//! From a request's body to a job.

use super::{Endpoint, Style, messages};
use crate::serve::Shared;
use crate::serve::failure::{Failure, Result};
use crate::serve::job::{Given, Input, Job, MAX_CHOICES};
use crate::serve::settings::Settings;
use crate::serve::wire::{OneOrMany, Others, Real, Whole, parse, required};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// These ask nothing of the model: they are for OpenAI's billing and storage, or are hints for speed. There
/// is one model, whatever it is called.
#[rustfmt::skip]
const IGNORED: [&str; 9] = [
    "model", "metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention", "cache_prompt",
    "prediction", "parallel_tool_calls",
];
/// It salts the cache's blocks, and so outlives its request.
const MAX_USER_BYTES: usize = 512;
/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: usize = 16;

type MaxTokens = Whole<1, { i64::MAX as i128 }, true>;
type TopLogprobs = Whole<0, 20>;

/// The fields that both endpoints have.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Common {
    n: Option<Whole<1, { MAX_CHOICES as i128 }>>,
    max_tokens: Option<MaxTokens>,
    max_completion_tokens: Option<MaxTokens>,
    stop: Option<OneOrMany<String>>,
    ignore_eos: Option<bool>,
    temperature: Option<Real<0, 200>>,
    top_k: Option<Whole<-1, { i32::MAX as i128 }>>,
    top_p: Option<Real<0, 100>>,
    min_p: Option<Real<0, 100>>,
    repetition_penalty: Option<Real<1, 10_000>>,
    repeat_penalty: Option<Real<1, 10_000>>,
    frequency_penalty: Option<Real<-200, 200>>,
    presence_penalty: Option<Real<-200, 200>>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<Whole<{ i64::MIN as i128 }, { u64::MAX as i128 }>>,
    user: Option<String>,
    /// It has replaced `user` in OpenAI's API.
    safety_identifier: Option<String>,
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Chat {
    messages: Option<Vec<messages::Turn>>,
    logprobs: Option<bool>,
    top_logprobs: Option<TopLogprobs>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Completions {
    prompt: Option<OneOrMany<Given>>,
    /// A number, or `false`.
    logprobs: Option<Value>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ResponseFormat {
    r#type: FormatType,
    /// llama.cpp's clients give one with `json_object`.
    schema: Option<Value>,
    json_schema: Option<NamedSchema>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct NamedSchema {
    schema: Value,
    #[serde(flatten)]
    others: Others,
}

pub(super) fn read(endpoint: Endpoint, body: Value, server: &Shared) -> Result<(Job, Style)> {
    let own: Common = parse("", body)?;
    let (input, top_logprobs, others) = match endpoint {
        Endpoint::Chat => own.others.parse::<Chat>("")?.input()?,
        Endpoint::Completions => own.others.parse::<Completions>("")?.input()?,
    };
    let n = own.n.map_or(1, |n| n.0 as usize);
    others.refuse("", &IGNORED, &idle_values(n))?;
    for (key, user) in [("user", &own.user), ("safety_identifier", &own.safety_identifier)] {
        if user.as_ref().is_some_and(|name| name.len() > MAX_USER_BYTES) {
            return Err(Failure::of_field(
                key,
                format_args!("it is over the limit of {MAX_USER_BYTES} bytes"),
            ));
        }
    }
    let usual = if endpoint == Endpoint::Completions { COMPLETION_TOKENS } else { usize::MAX };
    let limits = [own.max_tokens, own.max_completion_tokens].into_iter().flatten();
    let settings = Settings {
        max_tokens: limits.map(|most| most.0 as usize).min().unwrap_or(usual),
        ignores_end: own.ignore_eos == Some(true),
        temperature: own.temperature.map(|real| real.0),
        top_k: own.top_k.map(|k| k.0.max(0) as usize),
        top_p: own.top_p.map(|real| real.0),
        min_p: own.min_p.map(|real| real.0),
        repetition_penalty: own.repetition_penalty.or(own.repeat_penalty).map(|real| real.0),
        frequency_penalty: own.frequency_penalty.map_or(0., |real| real.0),
        presence_penalty: own.presence_penalty.map_or(0., |real| real.0),
        logit_bias: own.logit_bias.unwrap_or_default(),
        seed: own.seed.map(|seed| seed.0 as u64),
        top_logprobs,
        stops: own.stop.map(OneOrMany::all).unwrap_or_default(),
        salt: json!([own.user, own.safety_identifier]).to_string(),
    };
    let stream_usage = own.stream_options.map_or(Ok(false), StreamOptions::wants_usage)?;
    let style = Style {
        endpoint,
        logprobs: top_logprobs.is_some(),
        stream: own.stream == Some(true),
        stream_usage,
    };
    let schema = own.response_format.map_or(Ok(None), ResponseFormat::schema)?;
    Ok((Job::new(input, n, settings, schema.as_ref().map(Value::to_string), server)?, style))
}

/// Fields that we lack, each with a value that asks for nothing. A list of tools that is not empty is
/// refused, so there is none to choose.
fn idle_values(n: usize) -> [(&'static str, Value); 13] {
    [
        ("tools", json!([])),
        ("functions", json!([])),
        ("tool_choice", json!("none")),
        ("tool_choice", json!("auto")),
        ("function_call", json!("none")),
        ("function_call", json!("auto")),
        ("modalities", json!(["text"])),
        ("verbosity", json!("medium")),
        ("chat_template_kwargs", json!({})),
        ("echo", json!(false)),
        ("suffix", json!("")),
        ("best_of", json!(1)),
        ("best_of", json!(n)),
    ]
}

/// The prompts, the number of alternatives if log-probabilities are wanted, and the fields that are left.
type Asked = (Input, Option<usize>, Others);

impl Chat {
    fn input(self) -> Result<Asked> {
        let messages = messages::read(required(self.messages, "", "messages")?)?;
        match (self.logprobs == Some(true), self.top_logprobs.map_or(0, |top| top.0 as usize)) {
            (false, 1..) => Err(Failure::of_field("top_logprobs", "it needs \"logprobs\": true")),
            (wanted, count) => Ok((Input::Chat(messages), wanted.then_some(count), self.others)),
        }
    }
}

impl Completions {
    fn input(self) -> Result<Asked> {
        let count = self
            .logprobs
            .filter(|value| *value != false)
            .map(|value| parse::<TopLogprobs>("logprobs", value));
        let prompts = required(self.prompt, "", "prompt")?.all();
        Ok((Input::Completions(prompts), count.transpose()?.map(|top| top.0 as usize), self.others))
    }
}

impl StreamOptions {
    fn wants_usage(self) -> Result<bool> {
        self.others.refuse(
            "stream_options",
            &["include_obfuscation"],
            &[("continuous_usage_stats", json!(false))],
        )?;
        Ok(self.include_usage == Some(true))
    }
}

impl ResponseFormat {
    fn schema(self) -> Result<Option<Value>> {
        self.others.refuse("response_format", &[], &[])?;
        match (self.r#type, self.schema, self.json_schema) {
            (FormatType::Text, None, None) => Ok(None),
            (FormatType::JsonObject, schema, None) => {
                Ok(schema.or(Some(json!({ "type": "object" }))))
            }
            (FormatType::JsonSchema, None, named) => {
                let named = required(named, "response_format", "json_schema")?;
                // These are labels, and a promise that is always kept.
                named.others.refuse(
                    "response_format.json_schema",
                    &["name", "description", "strict"],
                    &[],
                )?;
                Ok(Some(named.schema))
            }
            _ => Err(Failure::of_field("response_format", "its schema doesn't go with its type")),
        }
    }
}
