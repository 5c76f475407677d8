//! A chat's messages, as clients send them.

use crate::serve::failure::{Failure, Result};
use crate::serve::wire::{Others, field, parse, required};
use crate::text::Message;
use serde::Deserialize;
use serde_json::{Value, json};

/// Clients send a reply's message back as it came, with what their own library has added. Templates leave
/// the thinking of earlier turns out.
#[rustfmt::skip]
const IGNORED: [&str; 8] = [
    "name", "cache_control",
    "reasoning_content", "reasoning", "reasoning_details", "annotations", "parsed", "provider_specific_fields",
];

#[derive(Deserialize)]
#[serde(expecting = "a message")]
pub struct Turn {
    role: Role,
    /// A text, or a list of parts.
    content: Option<Value>,
    refusal: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(expecting = "a part of a message")]
struct Part {
    r#type: PartType,
    text: Option<String>,
    refusal: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum PartType {
    Text,
    Refusal,
}

pub fn read(turns: Vec<Turn>) -> Result<Vec<Message>> {
    if turns.is_empty() {
        return Err(Failure::of_field("messages", "the list is empty"));
    }
    turns
        .into_iter()
        .enumerate()
        .map(|(index, turn)| turn.read(&format!("messages[{index}]")))
        .collect()
}

impl Turn {
    fn read(self, path: &str) -> Result<Message> {
        self.others.refuse(path, &IGNORED, &[("tool_calls", json!([]))])?;
        let path = &field(path, "content");
        let text = match (self.content, &self.role) {
            (Some(Value::String(text)), _) => text,
            (Some(Value::Array(parts)), _) => {
                let texts = parts
                    .into_iter()
                    .enumerate()
                    .map(|(index, part)| text_of(&format!("{path}[{index}]"), part));
                texts.collect::<Result<Vec<_>>>()?.join("\n")
            }
            (None, Role::Assistant) => self.refusal.unwrap_or_default(),
            _ => return Err(Failure::of_field(path, "expected a text, or a list of parts")),
        };
        Ok(match self.role {
            Role::System => Message::system(text),
            Role::User => Message::user(text),
            Role::Assistant => Message::assistant(text),
        })
    }
}

fn text_of(path: &str, part: Value) -> Result<String> {
    let part: Part = parse(path, part)?;
    part.others.refuse(path, &["cache_control", "annotations"], &[])?;
    match part.r#type {
        PartType::Text => required(part.text, path, "text"),
        PartType::Refusal => required(part.refusal, path, "refusal"),
    }
}
