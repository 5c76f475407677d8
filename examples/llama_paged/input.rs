//! Reads a file or a pipe of prompts, and tells JSON from text.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use std::io::Read;

const MAX_BYTES: u64 = 1 << 30;
const PROMPT_KEYS: [&str; 3] = ["prompt", "prompt_tokens", "messages"];

/// Takes UTF-8 with or without a byte-order mark, or UTF-16 with one. Lines end in `\n` afterwards.
pub fn read(source: impl Read, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    source
        .take(MAX_BYTES)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        (bytes.len() as u64) < MAX_BYTES,
        "{name} is over the limit of {} GiB",
        MAX_BYTES >> 30
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !text.contains('\0'),
        "{name} has NUL bytes, as UTF-16 without a byte-order mark does. Save it as UTF-8"
    );
    ensure!(!malformed, "{name} is not UTF-8 text. Save it as UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Whether a text begins like JSON that holds prompts, even if it is broken further on.
pub fn has_json_prompts(text: &str) -> bool {
    let start = text.trim_start();
    let has_key = |line: &Value| PROMPT_KEYS.iter().any(|key| line.get(key).is_some());
    match serde_json::Deserializer::from_str(start).into_iter::<Value>().next() {
        Some(Ok(Value::Array(items))) => items.iter().any(has_key),
        Some(Ok(first)) => has_key(&first),
        _ => {
            let line = start.lines().take(3).collect::<String>();
            line.starts_with(['{', '['])
                && PROMPT_KEYS.iter().any(|key| line.contains(&format!("\"{key}\":")))
        }
    }
}

/// Whether a text is one JSON array of strings, or begins with an object.
pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<Vec<String>>(text).is_ok()
        || matches!(
            serde_json::Deserializer::from_str(text).into_iter().next(),
            Some(Ok(Value::Object(_)))
        )
}

/// The items of one array, or else each value in turn, with where they are.
pub fn json_values(text: &str, name: &str) -> Result<Vec<(String, Value)>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut values, mut line, mut counted) = (Vec::new(), 1, 0);
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        (line, counted) = (line + text[counted..start].matches('\n').count(), start);
        let origin = format!("{name}, line {line}");
        let Some(value) = stream.next() else { break };
        values.push((origin.clone(), value.map_err(|error| anyhow!("{origin}: {error}"))?));
    }
    let [(_, Value::Array(items))] = &mut values[..] else { return Ok(values) };
    let item = |(number, item)| {
        let item =
            if let Value::String(_) = item { serde_json::json!({ "prompt": item }) } else { item };
        (format!("{name}, item {number}"), item)
    };
    Ok((1..).zip(std::mem::take(items)).map(item).collect())
}
