//! The one model that a server has, of either kind.

use super::failure::{Failure, Result};
use crate::embed::Embedder;
use crate::engine::{Engine, EngineError};
use axum::http::StatusCode;

#[derive(Clone, Debug)]
pub enum Served {
    Engine(Engine),
    Embedder(Embedder),
}

impl Served {
    pub fn engine(&self) -> Result<&Engine> {
        match self {
            Self::Engine(engine) => Ok(engine),
            Self::Embedder(_) => Err(self.cannot("generate text")),
        }
    }

    pub fn embedder(&self, reranks: bool) -> Result<&Embedder> {
        match self {
            Self::Embedder(embedder) if embedder.dimensions().is_none() == reranks => Ok(embedder),
            _ => Err(self.cannot(if reranks { "rerank" } else { "embed" })),
        }
    }

    fn cannot(&self, task: &str) -> Failure {
        let own = match self {
            Self::Engine(_) => "generates text, as at /v1/chat/completions",
            Self::Embedder(embedder) if embedder.dimensions().is_some() => {
                "embeds, at /v1/embeddings"
            }
            Self::Embedder(_) => "reranks, at /v1/rerank",
        };
        Failure::new(StatusCode::BAD_REQUEST, format!("this model cannot {task}. It {own}"))
            .code("model_not_supported")
    }

    pub fn context(&self) -> usize {
        match self {
            Self::Engine(engine) => engine.info().context,
            Self::Embedder(embedder) => embedder.context(),
        }
    }

    pub fn failure(&self) -> Option<EngineError> {
        match self {
            Self::Engine(engine) => engine.failure(),
            Self::Embedder(embedder) => embedder.failure(),
        }
    }

    /// Whether it will do no more for any request.
    pub fn is_settled(&self) -> bool {
        let is_idle = match self {
            Self::Engine(engine) => {
                let stats = engine.stats();
                stats.submitted_requests == stats.ended_requests
            }
            Self::Embedder(embedder) => embedder.stats().waiting_texts == 0,
        };
        is_idle || self.failure().is_some()
    }
}
