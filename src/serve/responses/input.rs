//! From a list of items to messages.

use super::tools::qualify;
use crate::openai::{Fields, Result};
use crate::text::{Message, Part};

/// An item of a reply comes back with these.
const LABELS: [&str; 3] = ["id", "status", "phase"];
const ITEMS: [&str; 4] = ["message", "function_call", "function_call_output", "reasoning"];

pub fn read(fields: &mut Fields) -> Result<Vec<Message>> {
    fields.limit_images("input")?;
    let mut messages = Vec::from_iter(
        fields.take::<String>("instructions")?.filter(|text| !text.is_empty()).map(Message::system),
    );
    if !fields.get("input").is_array() {
        messages.push(Message::user(fields.need::<String>("input")?));
    }
    for item in fields.list("input")? {
        let mut item = item?;
        if item.get("type") == "item_reference" {
            return Err(item.lacks("type", "this server stores nothing, so an item_reference won't do. Set \"store\": false in the client"));
        }
        match item.word("type", &ITEMS)?.unwrap_or("message") {
            "function_call" => {
                if let Some(namespace) = item.take::<String>("namespace")? {
                    qualify(&mut item, &namespace)?;
                }
                let id = item.need("call_id")?;
                add_to_answer(&mut messages, item.call(id, "arguments")?);
            }
            "function_call_output" => {
                let result = Message::tool_result(item.need::<String>("call_id")?, "");
                messages.push(with_parts(result, &mut item, "output")?);
            }
            "reasoning" => {
                let [full, summary] =
                    ["content", "summary"].map(|key| item.text_or_parts(key, text_part));
                let thinking =
                    [full?, summary?].into_iter().flatten().find(|text| !text.is_empty());
                thinking
                    .into_iter()
                    .for_each(|text| add_to_answer(&mut messages, Part::Thinking(text)));
            }
            _ => match item.need_word("role", &["system", "developer", "user", "assistant"])? {
                "assistant" => {
                    add_to_answer(&mut messages, Part::Text(text(&mut item, "content")?))
                }
                "user" => messages.push(with_parts(Message::user(""), &mut item, "content")?),
                _ => messages.push(Message::system(text(&mut item, "content")?)),
            },
        }
        item.finish(
            &[&LABELS[..], &["name", "namespace", "encrypted_content", "parsed_arguments"]]
                .concat(),
            &[],
        )?;
    }
    if messages.is_empty() { Err(fields.error("input", "the list is empty")) } else { Ok(messages) }
}

/// The assistant's items in a row are one message.
fn add_to_answer(messages: &mut Vec<Message>, part: Part) {
    let answer =
        messages.pop_if(|last| last.role() == "assistant").unwrap_or(Message::assistant(""));
    messages.push(answer.with(part));
}

/// Adds texts and images.
fn with_parts(message: Message, item: &mut Fields, key: &str) -> Result<Message> {
    let read =
        |mut part: Fields| match (part.get("type") == "input_image", part.get("file_id").is_null())
        {
            (false, _) => text_part(part).map(Part::Text),
            (true, false) => Err(part.refuses_url("file_id")),
            (true, true) => part
                .image_url("image_url")
                .and_then(|image| part.finish(&["type", "detail"], &[]).map(|()| image)),
        };
    let parts = item.parts(key, Part::Text, read)?.ok_or_else(|| item.missing(key))?;
    Ok(parts.into_iter().fold(message, Message::with))
}

fn text(item: &mut Fields, key: &str) -> Result<String> {
    item.text_or_parts(key, text_part)?.ok_or_else(|| item.missing(key))
}

fn text_part(mut part: Fields) -> Result<String> {
    let kind = part.need_word(
        "type",
        &["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"],
    )?;
    let text = part.need(if kind == "refusal" { kind } else { "text" })?;
    part.finish(&["annotations", "logprobs", "parsed", "cache_control"], &[]).map(|()| text)
}
