//! The endpoints, and what stands in front of them: the key, the body's limit and the queue.

use crate::failure::{Failure, Result};
use crate::metrics::Metrics;
use crate::order::{Endpoint, Order};
use crate::reply::Reply;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Json, Response};
use axum::routing::{Router, get, post};
use candle_fused::{engine::Engine, text::Tokenizer};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_BODY_TIME: Duration = Duration::from_secs(60);

pub struct Server {
    pub engine: Engine,
    pub tokenizer: Tokenizer,
    pub model: String,
    pub metrics: Metrics,
    api_key: Option<String>,
    started: u64,
    /// One for each answer that runs or waits, and for each request that is being read.
    places: Arc<Semaphore>,
    max_queue: usize,
}

type Shared = State<Arc<Server>>;

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Server {
    pub fn new(
        engine: Engine,
        tokenizer: Tokenizer,
        model: &str,
        api_key: Option<String>,
        max_queue: u32,
    ) -> Self {
        // Clients needn't know where a local model lies.
        let path = std::path::Path::new(model);
        let model = path
            .file_name()
            .filter(|_| path.exists())
            .map_or(model.into(), |name| name.to_string_lossy().into());
        let (max_queue, metrics, started) = (max_queue as usize, Metrics::default(), unix_time());
        Self {
            engine,
            tokenizer,
            model,
            metrics,
            api_key,
            started,
            places: Semaphore::new(max_queue).into(),
            max_queue,
        }
    }

    /// Makes up a request's first place to one for each of its choices.
    pub fn seat(
        &self,
        mut first: OwnedSemaphorePermit,
        choices: usize,
    ) -> Result<OwnedSemaphorePermit> {
        if choices > self.max_queue {
            return Err(Failure::of_field(
                "n",
                format_args!(
                    "{choices} choices are more than the queue's {} places",
                    self.max_queue
                ),
            ));
        }
        first.merge(self.take_places(choices - 1)?);
        Ok(first)
    }

    fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message =
                format!("the queue of {} answers is full. Try again shortly", self.max_queue);
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
        })
    }

    fn admits(&self, request: &Request) -> bool {
        let Some(key) = &self.api_key else { return true };
        let given = request.headers().get(header::AUTHORIZATION).map(|value| value.as_bytes());
        given.and_then(|given| given.split_at_checked("Bearer ".len())).is_some_and(
            |(scheme, token)| {
                scheme.eq_ignore_ascii_case(b"Bearer ")
                    && bool::from(token.ct_eq(key.trim().as_bytes()))
            },
        )
    }
}

pub fn router(server: Arc<Server>) -> Router {
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            Failure::new(status, format!("there is no {method} {}", uri.path()))
        }
    };
    Router::new()
        .route(
            "/v1/chat/completions",
            post(|server, request| complete(Endpoint::Chat, server, request)),
        )
        .route(
            "/v1/completions",
            post(|server, request| complete(Endpoint::Completions, server, request)),
        )
        .route(
            "/v1/models",
            get(async |server| Json(json!({ "object": "list", "data": [model(server)] }))),
        )
        .route("/v1/models/{*name}", get(async |server| Json(model(server))))
        .route("/metrics", get(metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(server.clone(), guard))
        .route("/health", get(health))
        .with_state(server)
}

async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let response = match server.admits(&request) {
        true => next.run(request).await,
        false => Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong")
            .code("invalid_api_key")
            .into_response(),
    };
    server.metrics.count_response(response.status());
    response
}

async fn complete(endpoint: Endpoint, State(server): Shared, request: Request) -> Result<Response> {
    let (arrived, place) = (Instant::now(), server.take_places(1)?);
    let body = read_body(request).await?;
    // Tokenizing and compiling a schema take long enough to stall the streams on this thread.
    let start = move || {
        let order = Order::read(endpoint, &body, &server.tokenizer)?;
        Reply::start(server, &order, place, arrived)
    };
    let started = tokio::task::spawn_blocking(start).await;
    started.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))??.send().await
}

async fn read_body(request: Request) -> Result<Bytes> {
    match tokio::time::timeout(MAX_BODY_TIME, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(Failure::new(
            refusal.status(),
            format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
        )),
        Ok(Err(refusal)) => Err(Failure::new(refusal.status(), refusal.body_text())),
        Err(_) => Err(Failure::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body took over {MAX_BODY_TIME:?} to arrive"),
        )),
    }
}

fn model(State(server): Shared) -> Value {
    json!({ "id": server.model, "object": "model", "created": server.started, "owned_by": "candle-fused" })
}

async fn health(State(server): Shared) -> Result<Json<Value>> {
    server
        .engine
        .failure()
        .map_or(Ok(Json(json!({ "status": "ok" }))), |failure| Err(failure.into()))
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    let queued = server.max_queue - server.places.available_permits();
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4")],
        server.metrics.render(&server.engine, queued),
    )
}
