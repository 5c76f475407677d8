//! A chat's messages, as clients send them.

use super::{Fields, Result};
use crate::kernel::call::without_backtrace;
use crate::text::{Message, Part, ToolCall};
use serde_json::Value;

/// Clients send a reply's message back as it came, with what their own library has added.
const IGNORED: [&str; 6] = [
    "name",
    "cache_control",
    "reasoning_details",
    "annotations",
    "parsed",
    "provider_specific_fields",
];

impl Fields {
    /// Reads `messages`.
    pub fn messages(&mut self) -> Result<Vec<Message>> {
        if self.get("messages").is_null() {
            return Err(self.missing("messages"));
        }
        self.limit_images("messages")?;
        let messages =
            self.list("messages")?.map(|turn| turn?.message()).collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            Err(self.error("messages", "the list is empty"))
        } else {
            Ok(messages)
        }
    }

    fn message(mut self) -> Result<Message> {
        let role = self.need::<String>("role")?;
        let missing = |turn: &Self| turn.error("content", "expected a text, or a list of parts");
        let message = match &*role {
            "assistant" => {
                self.text_or_parts("content", Self::text_part).and_then(|text| self.answer(text))?
            }
            "system" | "developer" => Message::system(
                self.text_or_parts("content", Self::text_part)?.ok_or_else(|| missing(&self))?,
            ),
            _ => {
                let id = if role == "tool" { self.take::<String>("tool_call_id")? } else { None };
                let empty =
                    id.map_or_else(|| Message::new(&role, ""), |id| Message::tool_result(id, ""));
                let parts =
                    self.parts("content", Part::Text, Self::part)?.ok_or_else(|| missing(&self))?;
                parts.into_iter().fold(empty, Message::with)
            }
        };
        self.finish(&IGNORED, &[]).map(|()| message)
    }

    fn answer(&mut self, text: Option<String>) -> Result<Message> {
        let mut message = Message::assistant(text.or(self.take("refusal")?).unwrap_or_default());
        if let Some(thinking) = self.take("reasoning_content")?.or(self.take("reasoning")?) {
            message = message.with(Part::Thinking(thinking));
        }
        for call in self.list("tool_calls")? {
            let mut call = call?;
            call.word("type", &["function"])?;
            let (id, mut function) =
                (call.take("id")?.unwrap_or_default(), call.need_object("function")?);
            message = message.with(function.call(id, "arguments")?);
            function
                .finish(&["parsed_arguments"], &[])
                .and(call.finish(&["index", "cache_control"], &[]))?;
        }
        Ok(message)
    }

    /// Reads a call's `name`, and its arguments as JSON's text or as an object.
    pub(crate) fn call(&mut self, id: String, key: &str) -> Result<Part> {
        let arguments = match self.take(key)? {
            Some(Value::String(text)) => text,
            other => other.map(|value| value.to_string()).unwrap_or_default(),
        };
        let call = ToolCall::new(id, self.need::<String>("name")?, &arguments);
        call.map(Part::Call).map_err(|error| self.error(key, without_backtrace(error)))
    }

    fn part(mut self) -> Result<Part> {
        if self.get("type") != "image_url" {
            return self.text_part().map(Part::Text);
        }
        // A model has its own size for an image, so `detail` asks nothing of it.
        let image = match self.get("image_url").is_string() {
            true => self.image_url("image_url")?,
            false => {
                let mut inner = self.need_object("image_url")?;
                inner
                    .image_url("url")
                    .and_then(|image| inner.finish(&["detail"], &[]).map(|()| image))?
            }
        };
        self.finish(&["type", "cache_control"], &[]).map(|()| image)
    }

    fn text_part(mut self) -> Result<String> {
        let kind = self.need_word("type", &["text", "refusal"])?;
        let text = self.need(kind)?;
        self.finish(&["cache_control", "annotations"], &[]).map(|()| text)
    }
}
