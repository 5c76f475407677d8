//! The endpoints, and the queue in front of them.

use super::failure::{Failure, Result};
use super::job::Job;
use super::openai::{self, Endpoint};
use super::updates::Updates;
use super::{Shared, metrics};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Json, Response};
use axum::routing::{Router, get, post};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Instant, SystemTime};
use tokio::sync::OwnedSemaphorePermit;

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn take_places(server: &Shared, count: usize) -> Result<OwnedSemaphorePermit> {
    let most = server.config.max_queue;
    let full = |_| Failure::busy(format_args!("the queue of {most} answers is full"));
    server.places.clone().try_acquire_many_owned(count as u32).map_err(full)
}

/// Takes a request through the queue to the engine. `read` is an API's mapping from a body to a job and to
/// whatever its reply needs.
pub async fn start<T: Send + 'static>(
    server: Arc<Shared>,
    request: Request,
    read: impl FnOnce(Value, &Shared) -> Result<(Job, T)> + Send + 'static,
) -> Result<(Updates, T)> {
    let arrived = Instant::now();
    // A connection that is closed with its body unread is reset, and the client may never see the 429.
    let body = server.intake.receive(request.into_body()).await?;
    let (mut places, [reader, starter]) =
        (take_places(&server, 1)?, [server.clone(), server.clone()]);
    let not_json = |error| Failure::of_field("body", format_args!("it is not JSON: {error}"));
    let parse = move |body: &[u8]| read(serde_json::from_slice(body).map_err(not_json)?, &reader);
    let (job, style) = server.intake.parse(body, parse).await?;

    let (choices, most) = (job.choices(), server.config.max_queue);
    if choices > most {
        return Err(Failure::of_field(
            "n",
            format_args!("{choices} choices are more than the queue's {most} places"),
        ));
    }
    places.merge(take_places(&server, choices - 1)?);
    let has_schema = job.schema.is_some();
    Ok((
        server
            .intake
            .start(has_schema, move || Updates::start(starter, &job, places, arrived))
            .await?,
        style,
    ))
}

pub fn router(server: Arc<Shared>) -> Router {
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            Failure::new(status, format!("there is no {method} {}", uri.path()))
        }
    };
    Router::new()
        .route(
            "/v1/chat/completions",
            post(|server, request| openai::complete(Endpoint::Chat, server, request)),
        )
        .route(
            "/v1/completions",
            post(|server, request| openai::complete(Endpoint::Completions, server, request)),
        )
        .route(
            "/v1/models",
            get(async |server| Json(json!({ "object": "list", "data": [openai::model(server)] }))),
        )
        .route("/v1/models/{*name}", get(async |server| Json(openai::model(server))))
        .route("/metrics", get(metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(server.clone(), guard))
        .route("/health", get(health))
        .with_state(server)
}

async fn guard(State(server): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let response = match server.config.access.check(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    server.metrics.count_response(response.status());
    response
}

async fn health(State(server): State<Arc<Shared>>) -> Result<Json<Value>> {
    server
        .engine
        .failure()
        .map_or(Ok(Json(json!({ "status": "ok" }))), |failure| Err(failure.into()))
}

async fn metrics(State(server): State<Arc<Shared>>) -> Result<impl IntoResponse> {
    let page = server
        .metrics
        .render()
        .map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page))
}
