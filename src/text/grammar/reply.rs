//! The grammar of a whole reply: free thinking, and then a text, a schema's JSON, or calls.
//!
//! It allows just what a [`ReplyReader`] reads, which is what lets a follower ask that where the reply is free.

use super::lark::{ANY, Lark, either, exactly};
use super::{arguments, json_schema};
use crate::text::calls::{CallReader, as_regex};
use crate::text::thinking::{CHANNEL, FINAL, MESSAGE, MESSAGE_END, REPLY};
use crate::text::{Conversation, ReplyReader, ToolChoice};
use candle_core::{Error, Result};
use serde_json::Value;

/// What may stand between thinking and an answer that isn't free.
const GAP: &str = r"[ \n]{1,2}";

/// `template` is the chat template's source.
pub fn source(
    conversation: &Conversation,
    schema: Option<Value>,
    reader: &ReplyReader,
    template: &str,
) -> Result<String> {
    let (mut lark, thinking) = (Lark::default(), &reader.thinking);
    let may_answer = matches!(conversation.choice, ToolChoice::Auto | ToolChoice::None);
    let is_free = may_answer && schema.is_none();
    let text = match schema {
        _ if !may_answer => None,
        Some(schema) => Some(lark.json(&schema)?),
        None => Some(format!("{}?", lark.token("(?s:.+)"))),
    };
    let calls =
        reader.calls.as_ref().map(|calls| calls_of(conversation, calls, &mut lark)).transpose()?;

    if thinking.in_messages {
        let mut header = |channel: &str| {
            lark.shortest(&format!("{}{channel}{}", exactly(CHANNEL), exactly(MESSAGE)))
        };
        let (thought, answer) =
            (header("(analysis|commentary)"), text.map(|text| format!("{} {text}", header(FINAL))));
        let (body, next) =
            (lark.shortest(&format!("{ANY}{}", exactly(MESSAGE_END))), lark.token(&exactly(REPLY)));
        return Ok(lark.finish(&format!(
            "({thought} {body} {next})* {}",
            either(answer.into_iter().chain(calls))
        )));
    }
    let answer = lark.rule(&either(text.clone().into_iter().chain(calls)));
    let gap = if is_free { String::new() } else { format!("{}?", lark.token(GAP)) };
    let after_thinking = |close: &str, lark: &mut Lark| {
        let closed =
            format!("{} {gap} {answer}", lark.shortest(&format!("{ANY}{}", exactly(close))));
        // A free reply may end anywhere.
        either([closed].into_iter().chain(text.clone().filter(|_| is_free)))
    };
    if let Some(close) = thinking.closing() {
        let start = after_thinking(close, &mut lark);
        return Ok(lark.finish(&start));
    }
    let is_likely = |&[open, close]: &[&str; 2]| {
        !thinking.is_off && (template.contains(open) || template.contains(close))
    };
    let mut starts = vec![answer.clone()];
    for [open, close] in thinking.tags().filter(|tags| is_free || is_likely(tags)) {
        let open =
            lark.shortest(&format!("{}{}", if is_free { r"\s*" } else { r"\n?" }, exactly(open)));
        starts.push(format!("{open} {}", after_thinking(close, &mut lark)));
    }
    Ok(lark.finish(&either(starts)))
}

/// With any text in front of them that is allowed.
fn calls_of(conversation: &Conversation, reader: &CallReader, lark: &mut Lark) -> Result<String> {
    let format = &reader.format;
    let any_of = |patterns: &[String]| either(patterns.iter().map(|pattern| as_regex(pattern)));
    let mut bodies = Vec::new();
    for tool in &*reader.tools {
        let named = |error| Error::Msg(format!("cannot use the tool {}: {error}", tool.name));
        let schema = json_schema::of_arguments(tool, reader.tools.len()).map_err(named)?;
        let body = arguments::rule(&schema, tool.is_strict, format, lark).map_err(named)?;
        let head =
            [any_of(&format.before_name), exactly(&tool.name), any_of(&format.after_name)].concat();
        bodies.push((head, body));
    }
    // Each call's first token reaches to its arguments.
    let call = |lead: &str, lark: &mut Lark| {
        let each = Vec::from_iter(
            bodies
                .iter()
                .map(|(head, body)| format!("{} {body}", lark.token(&format!("{lead}{head}")))),
        );
        lark.rule(&either(each))
    };
    let (before_all, mut firsts) = (as_regex(&format.before_all), Vec::new());
    if !format.openings.is_empty() {
        let lead = if reader.has_free_text { ANY } else { "" };
        let opening = lark.shortest(&format!(
            "{lead}{}",
            either(format.openings.iter().map(|text| exactly(text)))
        ));
        firsts.push(format!("{opening} {}", call(&before_all, lark)));
    }
    for (head, body) in bodies.iter().filter(|_| reader.may_start_bare) {
        // It must win over a free text that begins alike. The shortest token leaves the white space at its end.
        let lead = if reader.has_free_text && !format.openings.is_empty() { r"\s*" } else { " ?" };
        firsts.push(format!(
            "{} {}? {body}",
            lark.shortest(&format!("{lead}{head}")),
            lark.token(GAP)
        ));
    }
    let is_several =
        conversation.has_parallel_calls && !matches!(conversation.choice, ToolChoice::Named(_));
    let more = format
        .between
        .as_ref()
        .filter(|_| is_several)
        .map(|between| call(&as_regex(between), lark) + "*");
    Ok(format!(
        "{} {} {}",
        either(firsts),
        more.unwrap_or_default(),
        lark.token(&as_regex(&format.after_all))
    ))
}
