//! OpenAI's chat and text completions.

mod logprobs;
mod reply;
mod request;

pub use request::conversation;

use super::{Shared, failure::Result, routes};
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use std::sync::Arc;

/// These ask nothing of the model: they are for OpenAI's billing and storage, or are hints for speed. There
/// is one model, whatever it is called.
#[rustfmt::skip]
pub const IGNORED: [&str; 10] = [
    "model", "metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "cache_prompt", "prediction", "parallel_tool_calls",
];
/// The second has replaced the first in OpenAI's API.
pub const USER_FIELDS: [&str; 2] = ["user", "safety_identifier"];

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
        routes::start(server, request, move |fields| request::read(endpoint, fields)).await?;
    reply::send(updates, style).await
}

pub fn model(State(server): State<Arc<Shared>>) -> Value {
    let context = server.model.context();
    // Clients look for the context under vLLM's name, or under OpenRouter's.
    json!({
        "id": server.config.model, "object": "model", "created": server.started, "owned_by": "candle-fused",
        "max_model_len": context, "context_length": context,
    })
}
