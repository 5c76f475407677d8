//! From a job's updates to a response, whole or as a stream.

use super::{Endpoint, Style, logprobs};
use crate::engine::Finish;
use crate::serve::failure::Result;
use crate::serve::json_text::{self, JsonText};
use crate::serve::routes::unix_time;
use crate::serve::updates::{Update, Updates};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{body::Body, http::header};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use std::convert::Infallible;
use tokio::sync::OwnedSemaphorePermit;

/// The pieces of JSON in one write of a long reply. Other clients are served between two writes.
const PIECES_IN_A_FRAME: usize = 64;

struct Reply {
    updates: Updates,
    style: Style,
    id: String,
    created: u64,
    /// The choices that have had their first message, which alone names the role.
    begun: Vec<usize>,
}

pub(super) async fn send(updates: Updates, style: Style) -> Result<Response> {
    let kind = if style.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
    let id = format!("{kind}-{:032x}", rand::random::<u128>());
    let mut reply = Reply { updates, style, id, created: unix_time(), begun: Vec::new() };
    if style.stream {
        let chunks = stream::unfold(Some(reply), async |reply| Some(reply?.next_chunk().await));
        let data = chunks.flat_map(stream::iter).chain(stream::iter(["[DONE]".to_owned()]));
        let events = data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        return Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response());
    }
    let choices = reply.updates.collect().await?.into_iter().enumerate();
    let choices = choices.map(|(index, whole)| reply.choice(index, whole)).collect();
    let text = reply.envelope(choices, true);
    let body = if style.logprobs {
        in_frames(text, reply.updates.places)
    } else {
        String::from_iter(text).into()
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

impl Reply {
    /// A chunk, if there is anything to say, and the reply unless it has ended.
    async fn next_chunk(mut self) -> (Option<String>, Option<Self>) {
        match self.updates.next().await {
            Ok(Some((index, update))) => {
                let choice = self.choice(index, update);
                (Some(self.envelope(vec![choice], false).collect()), Some(self))
            }
            Ok(None) => {
                (self.style.stream_usage.then(|| self.envelope(Vec::new(), true).collect()), None)
            }
            Err(failure) => (Some(failure.body().to_string()), None),
        }
    }

    /// It is written only as it is read.
    fn choice(
        &mut self,
        index: usize,
        Update { thinking, text, tokens, finish }: Update,
    ) -> JsonText {
        let is_first = !self.begun.contains(&index);
        self.begun.extend(is_first.then_some(index));
        let finish = finish.map(|why| if why == Finish::Length { "length" } else { "stop" });
        let (style, tokenizer) = (self.style, self.updates.server.tokenizer.clone());
        let write = move || {
            let mut choice = json!({ "index": index, "finish_reason": finish });
            if style.endpoint == Endpoint::Completions {
                choice["text"] = text.into();
            } else {
                let mut message = if is_first {
                    json!({ "role": "assistant", "refusal": null })
                } else {
                    json!({})
                };
                message["content"] = text.into();
                if !thinking.is_empty() {
                    message["reasoning_content"] = thinking.into();
                }
                choice[if style.stream { "delta" } else { "message" }] = message;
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
        let (prompt, completion) = (self.updates.prompt_tokens, self.updates.generated_tokens);
        if with_usage {
            envelope["usage"] = json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion });
        } else if self.style.stream_usage {
            envelope["usage"] = Value::Null;
        }
        json_text::with_field(&envelope, "choices", json_text::list(choices.into_iter()))
    }
}

/// The reply keeps its `places` in the queue until all of it is written.
fn in_frames(text: JsonText, places: OwnedSemaphorePermit) -> Body {
    Body::from_stream(stream::unfold((text, places), async |(mut text, places)| {
        tokio::task::yield_now().await;
        let frame = String::from_iter(text.by_ref().take(PIECES_IN_A_FRAME));
        (!frame.is_empty()).then_some((Ok::<_, Infallible>(frame), (text, places)))
    }))
}
