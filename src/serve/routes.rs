//! The endpoints, and the queue in front of them.

use super::completions::{self, Endpoint};
use super::failure::{Failure, Result};
use super::job::{Job, Order};
use super::updates::Updates;
use super::{Shared, anthropic, embeddings, metrics, responses, tokens};
use crate::openai::Fields;
use axum::extract::{MatchedPath, Request, State};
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

pub fn take_places(server: &Shared, count: usize) -> Result<OwnedSemaphorePermit> {
    let most = server.config.max_queue;
    let full = |_| Failure::busy(format_args!("the queue of {most} answers is full"));
    server.places.clone().try_acquire_many_owned(count as u32).map_err(full)
}

/// Takes a place in the queue, and has `work` read the body's fields in its turn.
pub async fn read<T: Send + 'static>(
    server: Arc<Shared>,
    request: Request,
    work: impl FnOnce(Fields, &Shared) -> Result<T> + Send + 'static,
) -> Result<(OwnedSemaphorePermit, T)> {
    // A connection that is closed with its body unread is reset, and the client may never see the 429.
    let body = server.intake.receive(request.into_body()).await?;
    let (place, own) = (take_places(&server, 1)?, server.clone());
    let not_json = |error| Failure::of_field("body", format_args!("it is not JSON: {error}"));
    let parse = move |body: &[u8]| {
        work(Fields::new(serde_json::from_slice(body).map_err(not_json)?)?, &own)
    };
    Ok((place, server.intake.parse(body, parse).await?))
}

/// Takes a request through the queue to the engine. `map` is an API's mapping from a body to an order and to
/// whatever its reply needs.
pub async fn start<T: Send + 'static>(
    server: Arc<Shared>,
    request: Request,
    map: impl FnOnce(Fields) -> Result<(Order, T)> + Send + 'static,
) -> Result<(Updates, T)> {
    let (arrived, starter) = (Instant::now(), server.clone());
    let tokenize = |fields, server: &Shared| {
        server.model.engine()?;
        map(fields).and_then(|(order, style)| Ok((Job::new(order, server)?, style)))
    };
    let (mut places, (job, style)) = read(server.clone(), request, tokenize).await?;

    let (choices, most) = (job.choices(), server.config.max_queue);
    if choices > most {
        return Err(Failure::of_field(
            "n",
            format_args!("{choices} choices are more than the queue's {most} places"),
        ));
    }
    places.merge(take_places(&server, (choices + job.image_places).min(most) - 1)?);
    let burden = job.burden();
    let submit = move || Updates::start(starter, job, places, arrived);
    Ok((server.intake.start(burden, submit).await?, style))
}

pub fn router(server: Arc<Shared>) -> Router {
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            Failure::new(status, format!("there is no {method} {}", uri.path()))
        }
    };
    let router = Router::new()
        .route(
            "/v1/chat/completions",
            post(|server, request| completions::complete(Endpoint::Chat, server, request)),
        )
        .route(
            "/v1/completions",
            post(|server, request| completions::complete(Endpoint::Completions, server, request)),
        )
        .route(
            "/v1/models",
            get(async |server| {
                Json(json!({ "object": "list", "data": [completions::model(server)] }))
            }),
        )
        .route("/v1/models/{*name}", get(async |server| Json(completions::model(server))))
        .route("/v1/responses", post(responses::create))
        .route(anthropic::PATH, post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/rerank", post(embeddings::rerank))
        .route("/v2/rerank", post(embeddings::rerank))
        .route("/rerank", post(embeddings::rerank))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/metrics", get(metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(server.clone(), guard))
        .route("/health", get(health));
    server.config.access.cors().into_iter().fold(router, Router::layer).with_state(server)
}

async fn guard(State(server): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with(anthropic::PATH);
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut response = match server.config.access.check(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        let route = route.as_ref().map_or("an unknown path", MatchedPath::as_str);
        (server.config.log)(&format!("refused a request to {route}: {}", failure.summary()));
        if is_anthropic {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = failure.anthropic_body().to_string().into();
        }
    }
    server.metrics.count_response(response.status());
    response
}

async fn health(State(server): State<Arc<Shared>>) -> Result<Json<Value>> {
    server
        .model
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
