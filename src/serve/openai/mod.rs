//! OpenAI's chat and text completions.

mod logprobs;
mod messages;
mod reply;
mod request;

use super::{Shared, failure::Result, routes};
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
}

/// How to reply.
#[derive(Clone, Copy)]
struct Style {
    endpoint: Endpoint,
    logprobs: bool,
    stream: bool,
    stream_usage: bool,
}

pub async fn complete(
    endpoint: Endpoint,
    State(server): State<Arc<Shared>>,
    request: Request,
) -> Result<Response> {
    let (updates, style) =
        routes::start(server, request, move |body, server| request::read(endpoint, body, server))
            .await?;
    reply::send(updates, style).await
}

pub fn model(State(server): State<Arc<Shared>>) -> Value {
    json!({ "id": server.config.model, "object": "model", "created": server.started, "owned_by": "candle-fused" })
}
