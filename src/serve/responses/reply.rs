//! A transcript as a response, and as its events.

use super::tools::Namespaces;
use crate::serve::blocks::{Block, Change, Dialect, Kind, Transcript};
use crate::serve::routes::unix_time;
use crate::serve::updates::{Ending, Usage};
use serde_json::{Map, Value, json};

pub struct Writer {
    /// It is a part of every id.
    number: u128,
    /// The response's fields that never change, as JSON, which takes far less memory than its values.
    fixed: String,
    namespaces: Namespaces,
    events: usize,
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

fn part(Block { kind, text, .. }: &Block) -> Value {
    match kind {
        Kind::Thinking => json!({ "type": "reasoning_text", "text": text }),
        _ => json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }),
    }
}

impl Writer {
    pub fn new(model: &str, repeated: Map<String, Value>, namespaces: Namespaces) -> Self {
        let number = rand::random();
        let own = json!({
            "id": format!("resp_{number:032x}"), "object": "response", "created_at": unix_time(), "model": model,
            "store": false, "previous_response_id": null,
        });
        Self { number, fixed: merged(own, repeated.into()).to_string(), namespaces, events: 0 }
    }

    fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Thinking => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{:032x}{index:x}", self.number)
    }

    fn item(&self, index: usize, transcript: &Transcript, is_closed: bool) -> Value {
        let block = &transcript.blocks[index];
        let is_last =
            index + 1 == transcript.blocks.len() && !matches!(block.kind, Kind::Call { .. });
        let status = match is_closed {
            false => "in_progress",
            true if block.is_cut || is_last && transcript.ending == Some(Ending::Length) => {
                "incomplete"
            }
            true => "completed",
        };
        let content = Vec::from_iter(is_closed.then(|| part(block)));
        let own = match &block.kind {
            Kind::Thinking => json!({ "type": "reasoning", "summary": [], "content": content }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": content }),
            Kind::Call { id, name } => {
                let call =
                    json!({ "type": "function_call", "call_id": id, "arguments": block.text });
                merged(call, self.namespaces.naming(name))
            }
        };
        merged(json!({ "id": self.item_id(index, block), "status": status }), own)
    }

    /// The events of the last block, each as its name and its own fields.
    fn of_block(&self, change: Change, transcript: &Transcript) -> Vec<(String, Value)> {
        let (index, Some(block)) =
            (transcript.blocks.len().saturating_sub(1), transcript.blocks.last())
        else {
            return Vec::new();
        };
        let item = |name: &str, is_closed| {
            (
                format!("output_item.{name}"),
                json!({ "output_index": index, "item": self.item(index, transcript, is_closed) }),
            )
        };
        let place = json!({ "item_id": self.item_id(index, block), "output_index": index });
        let (name, key, more) = match block.kind {
            Kind::Thinking => ("reasoning_text", "text", json!({ "content_index": 0 })),
            Kind::Text => ("output_text", "text", json!({ "content_index": 0, "logprobs": [] })),
            Kind::Call { ref name, .. } => {
                ("function_call_arguments", "arguments", self.namespaces.naming(name))
            }
        };
        let own = |step: &str, fields| {
            (format!("{name}.{step}"), merged(merged(place.clone(), more.clone()), fields))
        };
        let of_part = |step: &str| {
            let fields = json!({ "content_index": 0, "part": part(block) });
            (key == "text").then(|| (format!("content_part.{step}"), merged(place.clone(), fields)))
        };
        let events = match change {
            Change::Opened => vec![Some(item("added", false)), of_part("added")],
            Change::Extended(text) => vec![Some(own("delta", json!({ "delta": text })))],
            // Clients run a call as soon as its item is done.
            _ if block.is_cut => Vec::new(),
            _ => vec![
                Some(own("done", json!({ key: block.text }))),
                of_part("done"),
                Some(item("done", true)),
            ],
        };
        events.into_iter().flatten().collect()
    }
}

impl Dialect for Writer {
    fn shows_thinking(&self) -> bool {
        true
    }

    fn events(&mut self, change: Change, transcript: &Transcript) -> Vec<Value> {
        let of_all = |name: &str, more| {
            (name.to_owned(), json!({ "response": merged(self.whole(transcript), more) }))
        };
        let events = match change {
            Change::Begun => vec![of_all("created", json!({})), of_all("in_progress", json!({}))],
            Change::Ended if transcript.ending == Some(Ending::Length) => {
                vec![of_all("incomplete", json!({}))]
            }
            Change::Ended => vec![of_all("completed", json!({}))],
            Change::Failed(failure) => {
                let failed = of_all(
                    "failed",
                    json!({ "status": "failed", "error": { "code": "server_error", "message": failure.message } }),
                );
                // A client expects a response to have been created.
                Vec::from_iter(
                    (self.events == 0)
                        .then(|| of_all("created", json!({})))
                        .into_iter()
                        .chain([failed]),
                )
            }
            _ => self.of_block(change, transcript),
        };
        let numbered = events.into_iter().map(|(name, fields)| {
            self.events += 1;
            merged(
                json!({ "type": format!("response.{name}"), "sequence_number": self.events - 1 }),
                fields,
            )
        });
        numbered.collect()
    }

    fn whole(&self, transcript: &Transcript) -> Value {
        let Transcript { blocks, usage: Usage { prompt, cached, generated, thinking }, ending } =
            transcript;
        let whole = (0..blocks.len()).filter(|&index| !blocks[index].is_cut);
        let (status, why) = match ending {
            None => ("in_progress", Value::Null),
            Some(Ending::Length) => ("incomplete", json!({ "reason": "max_output_tokens" })),
            Some(_) => ("completed", Value::Null),
        };
        let usage = json!({
            "input_tokens": prompt, "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": generated, "output_tokens_details": { "reasoning_tokens": thinking }, "total_tokens": prompt + generated,
        });
        let own = json!({
            "status": status, "incomplete_details": why, "error": null, "usage": ending.as_ref().and(Some(usage)),
            "output": Vec::from_iter(whole.map(|index| self.item(index, transcript, true))),
        });
        merged(serde_json::from_str(&self.fixed).unwrap_or_default(), own)
    }
}
