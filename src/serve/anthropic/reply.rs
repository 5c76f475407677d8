//! A transcript as a message, and as its events.

use crate::serve::blocks::{Block, Change, Dialect, Kind, Transcript};
use crate::serve::updates::{Ending, Usage};
use serde_json::{Value, json};

/// Some clients send thinking back only if it has one.
const SIGNATURE: &str = "unsigned";

pub struct Writer {
    id: String,
    model: String,
    shows_thinking: bool,
}

impl Writer {
    pub fn new(model: &str, shows_thinking: bool) -> Self {
        Self {
            id: format!("msg_{:032x}", rand::random::<u128>()),
            model: model.into(),
            shows_thinking,
        }
    }
}

fn content(Block { kind, text, .. }: &Block) -> Value {
    match kind {
        Kind::Thinking => {
            json!({ "type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { SIGNATURE } })
        }
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call { id, name } => {
            json!({ "type": "tool_use", "id": id, "name": name, "input": serde_json::from_str(text).unwrap_or(json!({})) })
        }
    }
}

fn stop(ending: &Option<Ending>) -> (Option<&str>, Option<&str>) {
    match ending {
        None => (None, None),
        Some(Ending::Finished) => (Some("end_turn"), None),
        Some(Ending::StopString(text)) => (Some("stop_sequence"), Some(text)),
        Some(Ending::Length) => (Some("max_tokens"), None),
        Some(Ending::Calls) => (Some("tool_use"), None),
    }
}

fn usage(Usage { prompt, cached, generated, .. }: Usage) -> Value {
    json!({ "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0, "output_tokens": generated })
}

impl Dialect for Writer {
    fn shows_thinking(&self) -> bool {
        self.shows_thinking
    }

    fn events(&mut self, change: Change, transcript: &Transcript) -> Vec<Value> {
        let (index, block) = (transcript.blocks.len().saturating_sub(1), transcript.blocks.last());
        let delta =
            |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        let closed = json!({ "type": "content_block_stop", "index": index });
        match (change, block.map(|block| &block.kind)) {
            (Change::Begun, _) => {
                vec![json!({ "type": "message_start", "message": self.whole(transcript) })]
            }
            (Change::Opened, _) => vec![
                json!({ "type": "content_block_start", "index": index, "content_block": block.map(content) }),
            ],
            (Change::Extended(text), Some(Kind::Thinking)) => {
                vec![delta(json!({ "type": "thinking_delta", "thinking": text }))]
            }
            (Change::Extended(text), Some(Kind::Text)) => {
                vec![delta(json!({ "type": "text_delta", "text": text }))]
            }
            (Change::Extended(text), _) => {
                vec![delta(json!({ "type": "input_json_delta", "partial_json": text }))]
            }
            (Change::Closed, Some(Kind::Thinking)) => {
                vec![delta(json!({ "type": "signature_delta", "signature": SIGNATURE })), closed]
            }
            // Clients run a call as soon as its block stops.
            (Change::Closed, _) => {
                Vec::from_iter(block.filter(|block| !block.is_cut).map(|_| closed))
            }
            (Change::Ended, _) => {
                let (reason, sequence) = stop(&transcript.ending);
                let delta = json!({ "stop_reason": reason, "stop_sequence": sequence });
                vec![
                    json!({ "type": "message_delta", "delta": delta, "usage": usage(transcript.usage) }),
                    json!({ "type": "message_stop" }),
                ]
            }
            (Change::Failed(failure), _) => vec![failure.anthropic_body()],
        }
    }

    fn whole(&self, transcript: &Transcript) -> Value {
        let (reason, sequence) = stop(&transcript.ending);
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": Vec::from_iter(transcript.blocks.iter().filter(|block| !block.is_cut).map(content)),
            "stop_reason": reason, "stop_sequence": sequence, "usage": usage(transcript.usage),
        })
    }
}
