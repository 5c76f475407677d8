//! An HTTP server for any [`Engine`] or [`Embedder`], with OpenAI's and Anthropic's APIs. `docs/llama_serve.md` has its fields and limits.
//!
//! ```no_run
//! # async fn run(engine: candle_fused::engine::Engine) -> Result<(), Box<dyn std::error::Error>> {
//! use candle_fused::serve::{Listener, Server, ServerConfig};
//! let listener = Listener::bind("127.0.0.1:8080", 1024)?;
//! let server = Server::new(engine, ServerConfig::new("my-model").behind(&listener))?;
//! server.serve(listener, async || drop(tokio::signal::ctrl_c().await)).await?;
//! # Ok(()) }
//! ```
//!
//! An API is a mapping from its request to an `Order`, and from the resulting job's `Update`s to its reply.

mod access;
mod anthropic;
mod blocks;
mod completions;
mod connections;
mod embeddings;
mod failure;
mod intake;
mod job;
mod json_text;
mod metrics;
mod responses;
mod routes;
mod scoring;
mod served;
mod tokens;
mod updates;

pub use connections::Listener;

use crate::{embed::Embedder, engine::Engine, models::SamplingDefaults, text::Tokenizer};
use access::Access;
use candle_core::{Result, bail};
use served::Served;
use std::{sync::Arc, time::Duration};
use tokio::sync::Semaphore;

/// How long clients have to read their answers, once all are finished and the server is to stop.
const LAST_READS: Duration = Duration::from_secs(5);

/// A server's settings. By default it has no key, and refuses whatever a web page could have sent.
#[derive(Clone)]
pub struct ServerConfig {
    model: String,
    defaults: SamplingDefaults,
    access: Access,
    max_queue: usize,
    log: Arc<dyn Fn(&str) + Send + Sync>,
}

impl ServerConfig {
    /// `model` is the name that replies give.
    pub fn new(model: impl Into<String>) -> Self {
        let access =
            Access { api_key: None, is_local: true, hosts: Vec::new(), origins: Vec::new() };
        let log = Arc::new(|line: &str| tracing::warn!("{line}"));
        Self {
            model: model.into(),
            defaults: SamplingDefaults::default(),
            access,
            max_queue: 1024,
            log,
        }
    }

    /// Takes the length of the queue from a listener, and whether other machines can reach it.
    #[must_use]
    pub fn behind(mut self, listener: &Listener) -> Self {
        (self.max_queue, self.access.is_local) =
            (listener.queue(), listener.address().ip().is_loopback());
        self
    }

    /// How to sample where a request doesn't say.
    #[must_use]
    pub fn sampling_defaults(self, defaults: SamplingDefaults) -> Self {
        Self { defaults, ..self }
    }

    /// What clients must send as their bearer token, or as `x-api-key`.
    #[must_use]
    pub fn api_key(mut self, key: impl Into<Option<String>>) -> Self {
        self.access.api_key = key.into();
        self
    }

    /// Without a key, a name besides `localhost` by which clients may reach it, as through a proxy.
    #[must_use]
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.access.hosts.push(name.into());
        self
    }

    /// Lets the pages of a site, such as `https://example.com`, use it and read its answers.
    #[must_use]
    pub fn allow_origin(mut self, origin: impl AsRef<str>) -> Self {
        self.access.origins.push(origin.as_ref().trim_end_matches('/').to_ascii_lowercase());
        self
    }

    /// Takes a line for each request that is refused, with its path, status and field, and nothing of its prompt.
    /// By default that is a warning to `tracing`.
    #[must_use]
    pub fn log_refusals(self, log: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { log: Arc::new(log), ..self }
    }

    /// [`Server::new`] does this too. A program can do it sooner, before it loads a model.
    pub fn validate(&self) -> Result<()> {
        if self.access.api_key.as_ref().is_some_and(|key| key.trim().is_empty()) {
            bail!("the API key is empty");
        }
        match self.access.bad_origin() {
            Some(origin) => bail!("{origin:?} is no origin, such as https://example.com:8443"),
            None => Ok(()),
        }
    }
}

/// It leaves the key out.
impl std::fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("ServerConfig").field("model", &self.model).finish_non_exhaustive()
    }
}

/// A model behind a bounded queue. Clones share it.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    model: Served,
    tokenizer: Tokenizer,
    config: ServerConfig,
    metrics: metrics::Metrics,
    intake: intake::Intake,
    started: u64,
    /// One for each answer that runs, waits or is still unread.
    places: Arc<Semaphore>,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Server").field(&self.0.config).finish()
    }
}

impl Server {
    /// The engine must have a [tokenizer](crate::engine::EngineConfig::tokenizer).
    pub fn new(engine: Engine, config: ServerConfig) -> Result<Self> {
        match engine.tokenizer().cloned() {
            Some(tokenizer) => Self::of(Served::Engine(engine), tokenizer, config),
            None => bail!("a server needs an engine that has a tokenizer"),
        }
    }

    /// A server for `/v1/embeddings`, or for `/v1/rerank`, whichever the model does.
    pub fn for_embedder(embedder: Embedder, config: ServerConfig) -> Result<Self> {
        let tokenizer = embedder.tokenizer().clone();
        Self::of(Served::Embedder(embedder), tokenizer, config)
    }

    fn of(model: Served, tokenizer: Tokenizer, config: ServerConfig) -> Result<Self> {
        config.validate()?;
        let places = Arc::new(Semaphore::new(config.max_queue));
        Ok(Self(Arc::new(Shared {
            tokenizer: tokenizer.max_tokens(model.context()),
            metrics: metrics::Metrics::new(model.clone(), places.clone(), config.max_queue),
            intake: intake::Intake::new(
                model.engine().is_ok_and(|engine| engine.info().vision.is_ok()),
            ),
            started: routes::unix_time(),
            model,
            config,
            places,
        })))
    }

    /// Why its model has stopped, if it has.
    pub fn failure(&self) -> Option<crate::engine::EngineError> {
        self.0.model.failure()
    }

    /// Its routes, for an application of your own. That must then limit connections and their idle time.
    pub fn router(&self) -> axum::Router {
        routes::router(self.0.clone())
    }

    /// Serves until `stop` first returns, and then finishes the answers that it has taken. If `stop`
    /// returns again, that ends them.
    pub async fn serve(
        &self,
        listener: Listener,
        mut stop: impl AsyncFnMut(),
    ) -> std::io::Result<()> {
        let (Shared { metrics, model, .. }, (stop_accepting, stopping)) =
            (&*self.0, tokio::sync::watch::channel(()));
        let winding_down = async {
            stop().await;
            stop_accepting.send(()).ok();
            // A client that has stopped reading or writing would otherwise keep the server for ever.
            let finished = async {
                let mut seen = None;
                let settled_answers = || model.is_settled().then(|| metrics.answers.get());
                while settled_answers().is_none_or(|now| seen.replace(now) != Some(now)) {
                    tokio::time::sleep(LAST_READS).await;
                }
            };
            tokio::select! { () = finished => (), () = stop() => () }
        };
        tokio::select! { served = listener.serve(self.router(), stopping) => served, () = winding_down => Ok(()) }
    }
}
