//! Anthropic's Messages API.

mod messages;
mod reply;
mod request;

use super::failure::{Failure, Result};
use super::{Shared, blocks, routes};
use axum::extract::{Request, State};
use axum::response::{Json, Response};
use serde_json::{Value, json};
use std::sync::Arc;

pub const PATH: &str = "/v1/messages";

pub async fn create(State(server): State<Arc<Shared>>, request: Request) -> Result<Response> {
    let (updates, (shows_thinking, is_stream)) =
        routes::start(server, request, request::read).await?;
    let writer = reply::Writer::new(&updates.server.config.model, shows_thinking);
    blocks::send(updates, writer, is_stream).await
}

pub async fn count_tokens(
    State(server): State<Arc<Shared>>,
    request: Request,
) -> Result<Json<Value>> {
    let (_, tokens) = routes::read(server, request, |mut fields, server| {
        server.model.engine()?;
        let (conversation, _) = request::conversation(&mut fields)?;
        request::finish(&fields)?;
        server
            .tokenizer
            .encode_conversation(&conversation)
            .map_err(|error| Failure::of_prompt("messages", error))
    })
    .await?;
    Ok(Json(json!({ "input_tokens": tokens.len() })))
}
