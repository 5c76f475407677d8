//! Vectors for texts, and scores for a query's documents, as sentence-transformers gives them.
//!
//! ```no_run
//! # use candle_core::{DType, Device};
//! use candle_fused::embed::{Options, PretrainedEmbedder};
//! let embedder = PretrainedEmbedder::open("all-MiniLM-L6-v2")?.load(DType::F32, &Device::Cpu)?;
//! for vector in embedder.embed(["A cat sat.", "Markets fell today."], &Options::new())? {
//!     assert_eq!(vector?.len(), 384);
//! }
//! # Ok::<(), candle_core::Error>(())
//! ```

mod batcher;
mod error;
mod framing;
mod gguf;
mod model;
mod modules;
mod options;
mod pretrained;
mod task;

pub use batcher::Stats;
pub use error::{Cause, EmbedError};
pub use options::{Input, Options};
pub use pretrained::PretrainedEmbedder;
pub(crate) use task::Task;

use crate::{engine::EngineError, text::Tokenizer};
use std::sync::Arc;

/// A handle on a model that embeds or reranks, on a thread of its own. Clones share it, and the texts of all
/// callers share its batches.
#[derive(Clone)]
pub struct Embedder(Arc<Shared>);

struct Shared {
    framing: framing::Framing,
    batcher: batcher::Batcher,
    /// `None` for a reranker.
    dimensions: Option<usize>,
    is_normalized: bool,
}

impl std::fmt::Debug for Embedder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Embedder").field("dimensions", &self.0.dimensions).finish_non_exhaustive()
    }
}

impl Embedder {
    /// Each text's vector, in their order. A text that is at fault gets an error, and the others go on.
    ///
    /// Texts are taken only a little ahead of the results, so there may be any number. Dropping the results
    /// cancels the rest.
    pub fn embed<I: IntoIterator<Item: Into<Input>>>(
        &self,
        texts: I,
        options: &Options,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>, EmbedError>> + use<I>, EmbedError> {
        Ok(Task::new(self, None, options)?.results(texts.into_iter().map(Into::into)))
    }

    /// The same with each document's score for the query, from a cross-encoder. A higher one is a better match.
    pub fn rerank<I: IntoIterator<Item: Into<String>>>(
        &self,
        query: &str,
        documents: I,
        options: &Options,
    ) -> Result<impl Iterator<Item = Result<f32, EmbedError>> + use<I>, EmbedError> {
        let documents = documents.into_iter().map(|text| Input::Text(text.into()));
        Ok(Task::new(self, Some(query), options)?.results(documents).map(|score| Ok(score?[0])))
    }

    /// The length of its vectors, or `None` if it reranks.
    pub fn dimensions(&self) -> Option<usize> {
        self.0.dimensions
    }

    /// The most tokens in a text, or in a pair.
    pub fn context(&self) -> usize {
        self.0.framing.context
    }

    /// The model's.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.framing.passages.tokenizer
    }

    /// What has been done so far.
    pub fn stats(&self) -> Stats {
        self.0.batcher.stats()
    }

    /// Why it has stopped, if it has.
    pub fn failure(&self) -> Option<EngineError> {
        self.0.batcher.failure()
    }
}
