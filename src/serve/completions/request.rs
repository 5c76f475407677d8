//! From a request's body to a job.

use super::{Endpoint, Style};
use crate::openai::Fields;
use crate::openai::values::{OneOrMany, Whole};
use crate::serve::failure::{Failure, Result};
use crate::serve::job::{self, Echo, Input, MAX_CHOICES, Order};
use crate::text::Conversation;
use serde_json::{Value, json};

/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: usize = 16;
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

type TopLogprobs = Whole<0, 20>;

pub(super) fn read(endpoint: Endpoint, mut fields: Fields) -> Result<(Order, Style)> {
    let (input, top_logprobs) = match endpoint {
        Endpoint::Chat => chat(&mut fields)?,
        Endpoint::Completions => completions(&mut fields)?,
    };
    let n = fields.take::<Whole<1, { MAX_CHOICES as i128 }>>("n")?.map_or(1, |n| n.0 as usize);
    let mut settings = job::settings(&mut fields)?;
    settings.top_logprobs = top_logprobs.unwrap_or(0);
    settings.max_tokens = match input {
        Input::Completions { echo: Echo::Only, .. } => Some(1),
        Input::Completions { .. } => settings.max_tokens.or(Some(COMPLETION_TOKENS)),
        Input::Chat { .. } => settings.max_tokens,
    };
    let salt = job::salt(&mut fields, &super::USER_FIELDS)?;
    let stream_usage = fields.object("stream_options")?.map_or(Ok(false), wants_usage)?;
    let (has_logprobs, stream) = (top_logprobs.is_some(), fields.take("stream")? == Some(true));
    fields.finish(&super::IGNORED, &idle_values(n))?;
    Ok((
        Order { input, n, settings, has_logprobs, salt },
        Style { endpoint, logprobs: has_logprobs, stream, stream_usage },
    ))
}

/// Fields that we lack, or that only the other endpoint has, each with a value that asks for nothing.
fn idle_values(n: usize) -> [(&'static str, Value); 14] {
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
        ("add_generation_prompt", json!(true)),
        ("echo", json!(false)),
        ("suffix", json!("")),
        ("best_of", json!(1)),
        ("best_of", json!(n)),
    ]
}

/// A role that OpenAI's API lacks is most likely a slip, which some templates would write as it is.
pub fn conversation(fields: &mut Fields) -> Result<Conversation> {
    let conversation = fields.conversation()?;
    match conversation.messages().iter().position(|message| !ROLES.contains(&message.role())) {
        Some(index) => Err(Failure::of_field(
            &format!("messages[{index}].role"),
            format_args!("expected developer, {}", ROLES.join(", ")),
        )),
        None => Ok(conversation),
    }
}

/// Also gives the number of alternatives, if log-probabilities are wanted.
fn chat(fields: &mut Fields) -> Result<(Input, Option<usize>)> {
    let input = Input::Chat {
        conversation: conversation(fields)?,
        fields: ["messages", "response_format"],
    };
    let count = fields.take::<TopLogprobs>("top_logprobs")?.map_or(0, |top| top.0 as usize);
    match (fields.take("logprobs")? == Some(true), count) {
        (false, 1..) => Err(Failure::of_field("top_logprobs", "it needs \"logprobs\": true")),
        (wanted, count) => Ok((input, wanted.then_some(count))),
    }
}

fn completions(fields: &mut Fields) -> Result<(Input, Option<usize>)> {
    let count = match fields.get("logprobs") {
        Value::Bool(false) => fields.take::<bool>("logprobs").map(|_| None)?,
        _ => fields.take::<TopLogprobs>("logprobs")?,
    };
    let echo = match fields.take("echo")? {
        Some(true) if fields.get("max_tokens") == 0 => {
            fields.take::<u8>("max_tokens").map(|_| Echo::Only)?
        }
        Some(true) => Echo::Yes,
        _ => Echo::No,
    };
    let (prompts, schema) =
        (fields.need::<OneOrMany<_>>("prompt")?.all(), fields.response_schema()?);
    Ok((Input::Completions { prompts, schema, echo }, count.map(|top| top.0 as usize)))
}

fn wants_usage(mut options: Fields) -> Result<bool> {
    let wanted = options.take("include_usage")? == Some(true);
    options.finish(&["include_obfuscation"], &[("continuous_usage_stats", json!(false))])?;
    Ok(wanted)
}
