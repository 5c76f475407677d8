//! Tells a file of JSON prompts from one of text, and reads its values one at a time.

use crate::text::{HEAD_BYTES, Text};
use anyhow::{Result, anyhow};
use serde::de::{Deserialize, Deserializer as _, Error as _, SeqAccess, Visitor};
use serde_json::{Deserializer, Value};
use std::io::BufRead;

const PROMPT_KEYS: [&str; 3] = ["prompt", "prompt_tokens", "messages"];

impl Text {
    /// Hands over the items of an array that comes first, and each further value, with where they are.
    pub fn each_value(mut self, mut take: impl FnMut(String, Value) -> Result<()>) -> Result<()> {
        let mut is_first = true;
        while let Some(&byte) = self.fill_buf()?.first() {
            if byte.is_ascii_whitespace() {
                self.consume(1);
                continue;
            }
            let (name, first_line) = (self.name.clone(), self.line);
            let mut json = Deserializer::from_reader(&mut self);
            let value = match std::mem::take(&mut is_first) && byte == b'[' {
                true => json.deserialize_seq(Items { name: &name, take: &mut take }).map(|()| None),
                false => Value::deserialize(&mut json).map(Some),
            };
            // serde counts lines from the value's own start.
            let fault = |error: serde_json::Error| {
                let (text, later) = (error.to_string(), error.line().saturating_sub(1));
                let line = if error.is_eof() { first_line } else { first_line + later };
                anyhow!("{name}, line {line}: {}", text.split(" at line ").next().unwrap_or(&text))
            };
            value
                .map_err(fault)?
                .map_or(Ok(()), |value| take(format!("{name}, line {first_line}"), value))?;
        }
        Ok(())
    }
}

/// Hands an array's items over one at a time. A string stands for a prompt.
struct Items<'a> {
    name: &'a str,
    take: &'a mut dyn FnMut(String, Value) -> Result<()>,
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for number in 1.. {
            let item = match items.next_element()? {
                Some(Value::String(text)) => serde_json::json!({ "prompt": text }),
                Some(item) => item,
                None => break,
            };
            (self.take)(format!("{}, item {number}", self.name), item).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

/// Whether a text begins like JSON that holds prompts, even if it is broken further on.
pub fn has_json_prompts(head: &str) -> bool {
    let start = head.trim_start();
    let has_key = |line: &Value| PROMPT_KEYS.iter().any(|key| line.get(key).is_some());
    match Deserializer::from_str(start).into_iter::<Value>().next() {
        Some(Ok(Value::Array(items))) => items.iter().any(has_key),
        Some(Ok(first)) => has_key(&first),
        // An array that goes on beyond the head is cut short there.
        unreadable => {
            let is_long = matches!(unreadable, Some(Err(error)) if error.is_eof())
                && head.len() >= HEAD_BYTES;
            let lines =
                start.lines().take(if is_long { usize::MAX } else { 3 }).collect::<String>();
            lines.starts_with(['{', '['])
                && PROMPT_KEYS.iter().any(|key| lines.contains(&format!("\"{key}\":")))
        }
    }
}

/// Whether a text is one JSON array of strings, or begins with an object.
pub fn is_json(head: &str) -> bool {
    let is_long = head.len() >= HEAD_BYTES;
    serde_json::from_str::<Vec<String>>(head)
        .map_or_else(|error| is_long && error.is_eof(), |_| true)
        || matches!(Deserializer::from_str(head).into_iter().next(), Some(Ok(Value::Object(_))))
}
