//! From messages with blocks to ours.

use crate::openai::{Fields, Result};
use crate::text::{Message, Part};

const IGNORED: [&str; 6] =
    ["cache_control", "citations", "signature", "data", "caller", "parsed_output"];

pub fn read(fields: &mut Fields) -> Result<Vec<Message>> {
    fields.limit_images("messages")?;
    let system = fields.text_or_parts("system", text_block)?;
    let mut messages = Vec::from_iter(system.filter(|text| !text.is_empty()).map(Message::system));
    let opening = messages.len();
    for turn in fields.list("messages")? {
        let mut turn = turn?;
        let role = turn.need_word("role", &["user", "assistant", "system"])?;
        if !turn.get("content").is_array() {
            add(&mut messages, role, Part::Text(turn.need("content")?));
        }
        for block in turn.list("content")? {
            add_block(&mut messages, role, block?)?;
        }
        turn.finish(&[], &[])?;
    }
    if messages.len() == opening {
        Err(fields.error("messages", "there are none"))
    } else {
        Ok(messages)
    }
}

/// In this API, turns of one role in a row are one.
fn add(messages: &mut Vec<Message>, role: &str, part: Part) {
    let message = messages.pop_if(|last| last.role() == role).unwrap_or(Message::new(role, ""));
    messages.push(message.with(part));
}

fn add_block(messages: &mut Vec<Message>, role: &str, mut block: Fields) -> Result<()> {
    let kinds: &[_] = if role == "assistant" {
        &["text", "thinking", "redacted_thinking", "tool_use"]
    } else {
        &["text", "image", "tool_result"]
    };
    match block.need_word("type", kinds)? {
        "text" => add(messages, role, Part::Text(block.need("text")?)),
        "image" => add(messages, role, image(&mut block)?),
        "thinking" => add(messages, role, Part::Thinking(block.need("thinking")?)),
        "tool_use" => {
            let id = block.need("id")?;
            add(messages, role, block.call(id, "input")?);
        }
        "tool_result" => {
            // No template has a place for this.
            let lead = if block.take("is_error")? == Some(true) { "Error: " } else { "" };
            let mut parts = block.parts("content", Part::Text, result_block)?.unwrap_or_default();
            let first = match &mut parts[..] {
                [Part::Text(text), ..] => std::mem::take(text),
                _ => String::new(),
            };
            let rest = parts.into_iter().filter(|part| *part != Part::Text(String::new()));
            let result = Message::tool_result(
                block.need::<String>("tool_use_id")?,
                format!("{lead}{first}"),
            );
            messages.push(rest.fold(result, Message::with));
        }
        _ => {}
    }
    block.finish(&IGNORED, &[])
}

fn image(block: &mut Fields) -> Result<Part> {
    let mut source = block.need_object("source")?;
    if source.get("type") != "base64" {
        return Err(source.refuses_url("type"));
    }
    let data = source.need::<String>("data")?;
    source.finish(&["type", "media_type"], &[])?;
    source.image_of("data", &data)
}

fn result_block(mut block: Fields) -> Result<Part> {
    match block.get("type") == "image" {
        true => image(&mut block)
            .and_then(|image| block.finish(&["type", "cache_control"], &[]).map(|()| image)),
        false => text_block(block).map(Part::Text),
    }
}

fn text_block(mut block: Fields) -> Result<String> {
    block.need_word("type", &["text"])?;
    let text = block.need("text")?;
    block.finish(&IGNORED, &[]).map(|()| text)
}
