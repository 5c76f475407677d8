//! OpenAI's Responses API. Nothing is stored, so a client sends the whole conversation each time.

mod input;
mod reply;
mod request;
mod tools;

use super::{Shared, blocks, failure::Result, routes};
use axum::extract::{Request, State};
use axum::response::Response;
use std::sync::Arc;

pub async fn create(State(server): State<Arc<Shared>>, request: Request) -> Result<Response> {
    let (updates, request::Style { repeated, namespaces, is_stream }) =
        routes::start(server, request, request::read).await?;
    let writer = reply::Writer::new(&updates.server.config.model, repeated, namespaces);
    blocks::send(updates, writer, is_stream).await
}
