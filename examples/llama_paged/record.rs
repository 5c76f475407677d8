//! One prompt's whole answer in a batch, and how it is printed.

use crate::common::messages::with_remedy;
use crate::line::Keys;
use crate::terminal::{self, show};
use anyhow::Result;
use candle_fused::engine::{EngineError, Finish, Generation};
use candle_fused::text::{Delta, Message, ReplyReader, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

/// Every key that a line of `--json` may have.
#[rustfmt::skip]
const OUTPUT_KEYS: [&str; 11] = [
    "prompt_tokens", "tokens", "logprobs", "text", "finish_reason", "thinking", "answer", "tool_calls",
    "top_logprobs", "prompt_logprobs", "error",
];

#[derive(Default, Serialize)]
pub struct Record {
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    text: Option<String>,
    finish_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    thinking: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    answer: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_logprobs: Vec<Vec<Alternative>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_logprobs: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip)]
    deltas: Vec<Delta>,
}

#[derive(Serialize)]
struct Alternative {
    token: u32,
    logprob: f32,
}

/// A line of JSON. A key of the user's that the output has too comes back with `input_` in front.
pub fn with_own_keys(output: &impl Serialize, own_keys: Keys) -> Result<String> {
    #[derive(Serialize)]
    struct Both<T> {
        #[serde(flatten)]
        own_keys: Keys,
        #[serde(flatten)]
        output: T,
    }
    let (clashing, mut own_keys): (Keys, Keys) =
        own_keys.into_iter().partition(|(key, _)| OUTPUT_KEYS.contains(&&**key));
    for (mut key, value) in clashing {
        while OUTPUT_KEYS.contains(&&*key) || own_keys.contains_key(&key) {
            key.insert_str(0, "input_");
        }
        own_keys.insert(key, value);
    }
    Ok(serde_json::to_string(&Both { own_keys, output })? + "\n")
}

impl Record {
    /// An error is one that ends the whole batch.
    pub fn collect(
        prompt_tokens: Vec<u32>,
        generation: Result<Generation>,
        has_text: bool,
        reader: Option<ReplyReader>,
        mut on_token: impl FnMut(),
    ) -> Result<Self> {
        let mut record =
            Self { prompt_tokens, text: has_text.then(String::new), ..Self::default() };
        let generation = generation.inspect_err(|error| record.error = Some(with_remedy(error)));
        for event in generation.into_iter().flatten() {
            let event = match event {
                Err(error @ EngineError::Stopped(_)) => return Err(error.into()),
                Err(error) => {
                    record.error = Some(with_remedy(&error.into()));
                    break;
                }
                Ok(event) => event,
            };
            on_token();
            record.tokens.push(event.token);
            record.logprobs.push(event.logprob);
            record.text.iter_mut().for_each(|text| *text += &event.text);
            record.finish_reason =
                if event.finish == Some(Finish::Length) { "length" } else { "stop" };
            let top = event
                .top
                .iter()
                .map(|other| Alternative { token: other.token, logprob: other.logprob });
            record.top_logprobs.extend((top.len() > 0).then(|| top.collect()));
            record.prompt_logprobs.extend(event.prompt_logprobs);
        }
        record.split_text(reader);
        if record.error.is_some() {
            record.finish_reason = "refused";
        }
        Ok(record)
    }

    fn split_text(&mut self, mut reader: Option<ReplyReader>) {
        let Some(text) = &self.text else { return };
        let mut said = Message::assistant("");
        self.deltas = terminal::deltas(&mut reader, text, true);
        self.deltas.iter().for_each(|delta| said.push(delta));
        if said.text() != text {
            (self.thinking, self.answer) = (Some(said.thinking().into()), Some(said.text().into()));
        }
        let each = |call: &ToolCall| json!({ "id": call.id(), "type": "function", "function": { "name": call.name(), "arguments": call.arguments() } });
        self.tool_calls = said.calls().iter().map(each).collect();
        if reader.is_some_and(|reader| reader.has_cut_call()) {
            self.finish_reason = "length";
        } else if !self.tool_calls.is_empty() && !self.is_cut() {
            self.finish_reason = "tool_calls";
        }
    }

    pub fn is_cut(&self) -> bool {
        self.finish_reason == "length"
    }

    pub fn only_thinks(&self) -> bool {
        matches!(self.deltas[..], [Delta::Thinking(_)])
    }

    pub fn print(&self, origin: &str, own_keys: Keys, as_json: bool) -> Result<()> {
        if as_json {
            return Ok(show(&with_own_keys(self, own_keys)?)?);
        }
        show(&format!("[{origin}]\n"))?;
        let mut said = Message::assistant("");
        self.deltas
            .iter()
            .try_for_each(|delta| terminal::show_delta(delta, &said).map(|()| said.push(delta)))?;
        if self.text.is_none() {
            show(&format!("{:?}", self.tokens))?;
        }
        Ok(show("\n\n")?)
    }
}
