//! From a job's updates to a response, whole or as a stream.

use super::{Endpoint, Style, logprobs};
use crate::serve::failure::Result;
use crate::serve::json_text::{self, JsonText};
use crate::serve::routes::unix_time;
use crate::serve::scoring::Scored;
use crate::serve::updates::{Ending, Update, Updates, Usage};
use crate::text::{Delta, Message};
use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use std::convert::Infallible;

struct Reply {
    updates: Updates,
    style: Style,
    id: String,
    created: u64,
    /// The calls that each choice has begun. `None` before its first chunk, which alone names the role.
    calls: Vec<Option<usize>>,
}

/// All of a choice.
struct Whole {
    message: Message,
    tokens: Vec<Scored>,
    ending: Option<Ending>,
}

pub(super) async fn send(updates: Updates, style: Style) -> Result<Response> {
    let kind = if style.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
    let id = format!("{kind}-{:032x}", rand::random::<u128>());
    let mut reply =
        Reply { calls: vec![None; updates.choices()], updates, style, id, created: unix_time() };
    if style.stream {
        let chunks = stream::unfold(Some(reply), async |reply| Some(reply?.next_chunk().await));
        let data = chunks.flat_map(stream::iter).chain(stream::iter(["[DONE]".to_owned()]));
        let events = data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        return Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response());
    }
    let choices = reply.collect().await?.into_iter().enumerate();
    let each = |(index, Whole { message, tokens, ending })| {
        reply.choice(index, whole_message(&message), tokens, ending)
    };
    let choices = choices.map(each).collect();
    let text = reply.envelope(choices, true);
    let body = if style.logprobs {
        json_text::in_frames(text, reply.updates.places)
    } else {
        String::from_iter(text).into()
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

impl Reply {
    /// A chunk, if there is anything to say, and the reply unless it has ended.
    async fn next_chunk(mut self) -> (Option<String>, Option<Self>) {
        match self.updates.next().await {
            Ok(Some((index, Update { deltas, tokens, ending }))) => {
                let message = chunk_message(&deltas, &mut self.calls[index]);
                let choice = self.choice(index, message, tokens, ending);
                (Some(self.envelope(vec![choice], false).collect()), Some(self))
            }
            Ok(None) => {
                (self.style.stream_usage.then(|| self.envelope(Vec::new(), true).collect()), None)
            }
            Err(failure) => (Some(failure.body().to_string()), None),
        }
    }

    async fn collect(&mut self) -> Result<Vec<Whole>> {
        let empty = |_| Whole { message: Message::assistant(""), tokens: Vec::new(), ending: None };
        let mut choices = Vec::from_iter(self.calls.iter().map(empty));
        while let Some((index, update)) = self.updates.next().await? {
            let whole = &mut choices[index];
            update.deltas.iter().for_each(|delta| whole.message.push(delta));
            whole.tokens.extend(update.tokens);
            whole.ending = update.ending;
        }
        Ok(choices)
    }

    /// It is written only as it is read.
    fn choice(
        &self,
        index: usize,
        mut message: Value,
        tokens: Vec<Scored>,
        ending: Option<Ending>,
    ) -> JsonText {
        let finish = ending.map(|why| match why {
            Ending::Finished | Ending::StopString(_) => "stop",
            Ending::Length => "length",
            Ending::Calls => "tool_calls",
        });
        let (style, tokenizer) = (self.style, self.updates.server.tokenizer.clone());
        let write = move || {
            let mut choice = json!({ "index": index, "finish_reason": finish });
            match style.endpoint {
                Endpoint::Completions => choice["text"] = message["content"].take(),
                Endpoint::Chat => choice[if style.stream { "delta" } else { "message" }] = message,
            }
            let logprobs = match style.endpoint {
                _ if !style.logprobs => json_text::of(&Value::Null),
                Endpoint::Chat => logprobs::of_chat(tokens, tokenizer),
                Endpoint::Completions => logprobs::of_completion(tokens, tokenizer),
            };
            json_text::with_field(&choice, "logprobs", logprobs)
        };
        Box::new(std::iter::once_with(write).flatten())
    }

    fn envelope(&self, choices: Vec<JsonText>, with_usage: bool) -> JsonText {
        let object = match (self.style.endpoint, self.style.stream) {
            (Endpoint::Completions, _) => "text_completion",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Chat, true) => "chat.completion.chunk",
        };
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.updates.server.config.model });
        let Usage { prompt, cached, generated, thinking } = self.updates.usage;
        if with_usage {
            envelope["usage"] = json!({
                "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
                "prompt_tokens_details": { "cached_tokens": cached }, "completion_tokens_details": { "reasoning_tokens": thinking },
            });
        } else if self.style.stream_usage {
            envelope["usage"] = Value::Null;
        }
        json_text::with_field(&envelope, "choices", json_text::list(choices.into_iter()))
    }
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn whole_message(message: &Message) -> Value {
    let content =
        Some(message.text()).filter(|text| !text.is_empty() || message.calls().is_empty());
    let mut whole = json!({ "role": "assistant", "refusal": null, "content": content });
    if !message.thinking().is_empty() {
        whole["reasoning_content"] = message.thinking().into();
    }
    if !message.calls().is_empty() {
        whole["tool_calls"] =
            message.calls().iter().map(|own| call(own.id(), own.name(), own.arguments())).collect();
    }
    whole
}

/// `begun` counts the choice's calls.
fn chunk_message(deltas: &[Delta], begun: &mut Option<usize>) -> Value {
    let mut chunk =
        if begun.is_none() { json!({ "role": "assistant", "refusal": null }) } else { json!({}) };
    let (begun, mut said, mut calls) =
        (begun.get_or_insert(0), Message::assistant(""), Vec::<Value>::new());
    for delta in deltas {
        match delta {
            Delta::CallStart { id, name } => {
                calls.push(call(id, name, ""));
                calls.last_mut().into_iter().for_each(|call| call["index"] = (*begun).into());
                *begun += 1;
            }
            // A call has one of these in a chunk, right after its start if that is there too.
            Delta::Arguments(text) => {
                let mut call = calls
                    .pop_if(|last| last["index"] == *begun - 1)
                    .unwrap_or(json!({ "index": *begun - 1 }));
                call["function"]["arguments"] = text.as_str().into();
                calls.push(call);
            }
            _ => said.push(delta),
        }
    }
    chunk["content"] = said.text().into();
    if !said.thinking().is_empty() {
        chunk["reasoning_content"] = said.thinking().into();
    }
    if !calls.is_empty() {
        chunk["tool_calls"] = calls.into();
    }
    chunk
}
