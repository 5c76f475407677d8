//! From a request's body to a job.

use super::input;
use super::tools::{self, Namespaces};
use crate::openai::{self, Fields, with_tools};
use crate::serve::completions::{IGNORED, USER_FIELDS};
use crate::serve::failure::Result;
use crate::serve::job::{self, Order};
use crate::text::Conversation;
use serde_json::{Map, Value, json};

/// It is kept until the reply has been read.
const MAX_METADATA_BYTES: usize = 16 << 10;

/// How to reply.
pub struct Style {
    /// The request's fields that a response has too.
    pub repeated: Map<String, Value>,
    pub namespaces: Namespaces,
    pub is_stream: bool,
}

pub fn read(mut fields: Fields) -> Result<(Order, Style)> {
    if let Some(key) =
        ["previous_response_id", "conversation"].into_iter().find(|key| !fields.get(key).is_null())
    {
        return Err(fields
            .lacks(key, "this server stores nothing, so send the whole conversation as input")
            .into());
    }
    if fields.get("metadata").to_string().len() > MAX_METADATA_BYTES {
        return Err(fields
            .error(
                "metadata",
                format_args!("it is over the limit of {} KiB", MAX_METADATA_BYTES >> 10),
            )
            .into());
    }
    let repeated = repeated(&fields);
    let (conversation, namespaces) = conversation(&mut fields)?;
    let mut settings = job::settings(&mut fields)?;
    settings.max_tokens = fields.max_tokens("max_output_tokens")?.or(settings.max_tokens);
    let (salt, is_stream) =
        (job::salt(&mut fields, &USER_FIELDS)?, fields.take("stream")? == Some(true));
    // The others add to items that we never make.
    if fields
        .take::<Vec<String>>("include")?
        .unwrap_or_default()
        .iter()
        .any(|name| name.ends_with("logprobs"))
    {
        return Err(fields
            .lacks("include", "only /v1/chat/completions has log-probabilities")
            .into());
    }
    // The limit is on calls of built-in tools.
    let ignored = [&IGNORED[..], &["client_metadata", "stream_options", "max_tool_calls"]].concat();
    fields.finish(
        &ignored,
        &[
            ("background", json!(false)),
            ("truncation", json!("disabled")),
            ("top_logprobs", json!(0)),
        ],
    )?;
    Ok((
        Order::of_chat(conversation, ["input", "text.format"], settings, salt),
        Style { repeated, namespaces, is_stream },
    ))
}

fn repeated(fields: &Fields) -> Map<String, Value> {
    let defaults = json!({
        "instructions": null, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "temperature": null,
        "top_p": null, "max_output_tokens": null, "metadata": {}, "reasoning": null, "text": { "format": { "type": "text" } },
    });
    let each = |(key, usual): (&String, &Value)| {
        (key.clone(), Some(fields.get(key)).filter(|own| !own.is_null()).unwrap_or(usual).clone())
    };
    defaults.as_object().into_iter().flatten().map(each).collect()
}

fn conversation(fields: &mut Fields) -> openai::Result<(Conversation, Namespaces)> {
    let mut conversation = Conversation::new(input::read(fields)?)
        .parallel_calls(fields.take("parallel_tool_calls")?.unwrap_or(true));
    if let Some(mut reasoning) = fields.object("reasoning")? {
        conversation =
            reasoning.effort("effort")?.into_iter().fold(conversation, Conversation::effort);
        // The reply has the thinking itself.
        reasoning.finish(&["summary", "generate_summary"], &[])?;
    }
    if let Some(mut text) = fields.object("text")? {
        let schema = text.object("format")?.map_or(Ok(None), schema)?;
        conversation = schema.into_iter().fold(conversation, Conversation::json_schema);
        text.finish(&[], &[("verbosity", json!("medium"))])?;
    }
    let ((tools, namespaces), choice) =
        (tools::read(fields)?, fields.tool_choice(tools::function)?);
    Ok((with_tools(fields.template_variables(conversation)?, tools, choice)?, namespaces))
}

fn schema(mut format: Fields) -> openai::Result<Option<String>> {
    match format.need_word("type", &["text", "json_object", "json_schema"])? {
        "json_schema" => format.named_schema().map(Some),
        kind => format
            .finish(&[], &[])
            .map(|()| (kind == "json_object").then(|| json!({ "type": "object" }).to_string())),
    }
}
