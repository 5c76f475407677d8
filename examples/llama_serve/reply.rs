//! Turns the engine's events into a response, whole or as a stream.

use crate::failure::{Failure, Result};
use crate::order::{Endpoint, Order, Style};
use crate::routes::{Server, unix_time};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Json, Response};
use candle_fused::engine::{EngineError, Event, Finish, Generation};
use candle_fused::text::Thinking;
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde_json::{Map, Value, json};
use std::{convert::Infallible, sync::Arc, time::Instant};
use tokio::sync::OwnedSemaphorePermit;

/// Dropping it, as the server does when a client goes, cancels its generations.
pub struct Reply {
    server: Arc<Server>,
    style: Style,
    id: String,
    created: u64,
    events: SelectAll<BoxStream<'static, (usize, std::result::Result<Event, EngineError>)>>,
    choices: Vec<Choice>,
    prompt_tokens: usize,
    completion_tokens: usize,
    arrived: Instant,
    _places: OwnedSemaphorePermit,
}

#[derive(Clone, Default)]
struct Choice {
    splitter: Option<Thinking>,
    has_spoken: bool,
    /// The characters of its text so far.
    offset: usize,
    unsent: Piece,
}

/// Some of a choice, or all of it.
#[derive(Clone, Default)]
struct Piece {
    thinking: String,
    text: String,
    /// Where log-probabilities are wanted, with each one's offset.
    events: Vec<(Event, usize)>,
    finish: Option<&'static str>,
}

impl Reply {
    pub fn start(
        server: Arc<Server>,
        order: &Order,
        place: OwnedSemaphorePermit,
        arrived: Instant,
    ) -> Result<Self> {
        let _places = server.seat(place, order.choices())?;
        let mut events = SelectAll::new();
        for index in 0..order.choices() {
            let next = move |mut generation: Generation| async move {
                Some(((index, generation.recv().await?), generation))
            };
            events.push(stream::unfold(server.engine.submit(order.request(index))?, next).boxed());
            server.metrics.count_answer();
        }
        let choice = Choice { splitter: order.thinking(&server.tokenizer), ..Choice::default() };
        let kind = if order.style.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Ok(Self {
            server,
            style: order.style,
            id: format!("{kind}-{:032x}", rand::random::<u128>()),
            created: unix_time(),
            events,
            choices: vec![choice; order.choices()],
            prompt_tokens: order.prompt_tokens(),
            completion_tokens: 0,
            arrived,
            _places,
        })
    }

    pub async fn send(mut self) -> Result<Response> {
        if self.style.stream {
            let chunks = stream::unfold(Some(self), async |reply| Some(reply?.next_chunk().await));
            let data = chunks.flat_map(stream::iter).map(|chunk| chunk.to_string());
            let data = data.chain(stream::iter(["[DONE]".to_owned()]));
            let events = data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
            return Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response());
        }
        while self.receive().await?.is_some() {}
        let choices = (0..self.choices.len()).map(|index| self.take_choice(index)).collect();
        Ok(Json(self.envelope(choices, true)).into_response())
    }

    /// A chunk, if there is anything to say, and the reply unless it has ended.
    async fn next_chunk(mut self) -> (Option<Value>, Option<Self>) {
        match self.receive().await {
            Ok(Some(index)) => {
                let choice = self.take_choice(index);
                (Some(self.envelope(vec![choice], false)), Some(self))
            }
            Ok(None) => (self.style.stream_usage.then(|| self.envelope(Vec::new(), true)), None),
            Err(failure) => (Some(failure.body()), None),
        }
    }

    /// Adds the next event to its choice, and returns which that is.
    async fn receive(&mut self) -> Result<Option<usize>> {
        let Some((index, event)) = self.events.next().await else { return Ok(None) };
        let (event, choice) = (event.map_err(Failure::from)?, &mut self.choices[index]);
        if self.completion_tokens == 0 {
            self.server.metrics.count_first_token(self.arrived.elapsed());
        }
        self.completion_tokens += 1;

        let piece = &mut choice.unsent;
        match choice
            .splitter
            .as_mut()
            .map(|splitter| splitter.push(&event.text, event.finish.is_some()))
        {
            Some(parts) => {
                piece.thinking += &parts.thinking;
                piece.text += &parts.answer;
            }
            None => piece.text += &event.text,
        }
        piece.finish =
            event.finish.map(|why| if why == Finish::Length { "length" } else { "stop" });
        let offset = choice.offset;
        choice.offset += event.text.chars().count();
        if self.style.logprobs && event.finish != Some(Finish::EndToken) {
            piece.events.push((event, offset));
        }
        Ok(Some(index))
    }

    fn take_choice(&mut self, index: usize) -> Value {
        let Piece { thinking, text, events, finish } =
            std::mem::take(&mut self.choices[index].unsent);
        let logprobs = self.style.logprobs.then(|| self.logprobs(&events));
        let mut choice = json!({ "index": index, "finish_reason": finish, "logprobs": logprobs });
        if self.style.endpoint == Endpoint::Completions {
            choice["text"] = text.into();
            return choice;
        }
        let message = &mut choice[if self.style.stream { "delta" } else { "message" }];
        if !std::mem::replace(&mut self.choices[index].has_spoken, true) {
            message["role"] = "assistant".into();
        }
        message["content"] = text.into();
        if !thinking.is_empty() {
            message["reasoning_content"] = thinking.into();
        }
        choice
    }

    fn logprobs(&self, events: &[(Event, usize)]) -> Value {
        let bytes = |token| self.server.tokenizer.token_bytes(token);
        let text = |token| String::from_utf8_lossy(&bytes(token)).into_owned();
        let each = |value: &dyn Fn(&Event) -> Value| {
            Value::from_iter(events.iter().map(|(event, _)| value(event)))
        };
        if self.style.endpoint == Endpoint::Completions {
            // Where two tokens have the same text, the likelier one stays.
            let top = |event: &Event| {
                Map::from_iter(
                    event.top.iter().rev().map(|top| (text(top.token), top.logprob.into())),
                )
                .into()
            };
            return json!({
                "tokens": each(&|event| text(event.token).into()),
                "token_logprobs": each(&|event| event.logprob.into()),
                "top_logprobs": each(&top),
                "text_offset": Value::from_iter(events.iter().map(|&(_, offset)| offset)),
            });
        }
        let entry = |token, logprob: f32| json!({ "token": text(token), "logprob": logprob, "bytes": bytes(token) });
        let content = each(&|event| {
            let mut own = entry(event.token, event.logprob);
            own["top_logprobs"] =
                event.top.iter().map(|top| entry(top.token, top.logprob)).collect();
            own
        });
        json!({ "content": content })
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let object = match (self.style.endpoint, self.style.stream) {
            (Endpoint::Completions, _) => "text_completion",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Chat, true) => "chat.completion.chunk",
        };
        let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
        let usage = with_usage.then(|| json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion }));
        json!({
            "id": self.id, "object": object, "created": self.created, "model": self.server.model,
            "choices": choices, "usage": usage,
        })
    }
}
