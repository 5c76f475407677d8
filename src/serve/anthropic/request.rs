//! From a request's body to a job.

use super::messages;
use crate::openai::{self, Fields, with_tools};
use crate::serve::failure::Result;
use crate::serve::job::{self, Order};
use crate::text::{Conversation, Effort, ToolChoice};
use serde_json::json;

/// Refuses any field that is left and asks something of the model.
pub fn finish(fields: &Fields) -> openai::Result<()> {
    let no_edit = json!({ "edits": [{ "type": "clear_thinking_20251015", "keep": "all" }] });
    fields.finish(
        &["model", "service_tier", "cache_control", "inference_geo"],
        &[("context_management", no_edit)],
    )
}

/// Also gives whether the reply shows its thinking, and whether it is a stream.
pub fn read(mut fields: Fields) -> Result<(Order, (bool, bool))> {
    let (conversation, shows_thinking) = conversation(&mut fields)?;
    let mut settings = job::settings(&mut fields)?;
    settings.stop = fields.take("stop_sequences")?.or(settings.stop);
    let salt = match fields.object("metadata")? {
        Some(mut metadata) => job::salt(&mut metadata, &["user_id"])?,
        None => job::salt(&mut fields, &[])?,
    };
    let is_stream = fields.take("stream")? == Some(true);
    finish(&fields)?;
    Ok((
        Order::of_chat(conversation, ["messages", "output_config.format"], settings, salt),
        (shows_thinking, is_stream),
    ))
}

/// Also gives whether thinking is asked for, without which this API has none.
pub fn conversation(fields: &mut Fields) -> openai::Result<(Conversation, bool)> {
    let (mut conversation, mut effort, mut format) =
        (Conversation::new(messages::read(fields)?), None, fields.object("output_format")?);
    if let Some(mut output) = fields.object("output_config")? {
        (effort, format) = (output.effort("effort")?, output.object("format")?.or(format));
        output.finish(&[], &[])?;
    }
    if let Some(mut format) = format {
        format.need_word("type", &["json_schema"])?;
        conversation = conversation.json_schema(format.named_schema()?);
    }
    let mut thinks = false;
    if let Some(mut thinking) = fields.object("thinking")? {
        thinks = thinking.need_word("type", &["enabled", "adaptive", "disabled"])? != "disabled";
        conversation = thinking.thinking_budget("budget_tokens", conversation)?;
        thinking.finish(&["display"], &[])?;
    }
    conversation =
        conversation.effort(if thinks { effort.unwrap_or(Effort::Medium) } else { Effort::None });

    let mut choice = ToolChoice::Auto;
    if let Some(mut given) = fields.object("tool_choice")? {
        choice = match given.need_word("type", &["auto", "none", "any", "tool"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            _ => ToolChoice::Named(given.need("name")?),
        };
        conversation =
            conversation.parallel_calls(given.take("disable_parallel_tool_use")? != Some(true));
        given.finish(&[], &[])?;
    }
    let tool =
        |mut tool: Fields| tool.word("type", &["custom"]).and_then(|_| tool.tool("input_schema"));
    let tools = fields.list("tools")?.map(|each| tool(each?)).collect::<openai::Result<_>>()?;
    Ok((with_tools(fields.template_variables(conversation)?, tools, choice)?, thinks))
}
