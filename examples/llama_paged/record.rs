//! One prompt's whole answer in a batch, and how it is printed.

use crate::common::messages::with_remedy;
use crate::line::Keys;
use crate::terminal::{self, show};
use anyhow::Result;
use candle_fused::engine::{EngineError, Finish, Generation};
use candle_fused::text::{Parts, Thinking, Tokenizer};
use serde::Serialize;

/// Every key that a line of `--json` may have.
#[rustfmt::skip]
const OUTPUT_KEYS: [&str; 10] = [
    "prompt_tokens", "tokens", "logprobs", "text", "finish_reason", "thinking", "answer", "top_logprobs",
    "prompt_logprobs", "error",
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
    top_logprobs: Vec<Vec<Alternative>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_logprobs: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip)]
    parts: Option<Parts>,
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
        tokenizer: Option<&Tokenizer>,
        mut on_token: impl FnMut(),
    ) -> Result<Self> {
        let mut record =
            Self { prompt_tokens, text: tokenizer.map(|_| String::new()), ..Self::default() };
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
        if record.error.is_some() {
            record.finish_reason = "refused";
        }
        if let Some((text, tokenizer)) = record.text.as_ref().zip(tokenizer) {
            let parts = Thinking::after(&record.prompt_tokens, tokenizer).push(text, true);
            if parts.answer != *text {
                (record.thinking, record.answer) =
                    (Some(parts.thinking.clone()), Some(parts.answer.clone()));
            }
            record.parts = Some(parts);
        }
        Ok(record)
    }

    pub fn is_cut(&self) -> bool {
        self.finish_reason == "length"
    }

    pub fn only_thinks(&self) -> bool {
        self.answer.as_ref().is_some_and(String::is_empty)
    }

    pub fn print(&self, origin: &str, own_keys: Keys, as_json: bool) -> Result<()> {
        if as_json {
            return Ok(show(&with_own_keys(self, own_keys)?)?);
        }
        show(&format!("[{origin}]\n"))?;
        match &self.parts {
            Some(parts) => terminal::show_parts(parts)?,
            None => show(&format!("{:?}", self.tokens))?,
        }
        Ok(show("\n\n")?)
    }
}
