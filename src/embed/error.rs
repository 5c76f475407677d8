//! Why a text has no vector or score.

use crate::{engine::EngineError, kernel::call::without_backtrace};

/// A failure to embed or to rerank.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}", index.map(|index| format!("at index {index}: ")).unwrap_or_default())]
#[non_exhaustive]
pub struct EmbedError {
    /// That of the text, counted from zero, if the failure is one text's.
    pub index: Option<usize>,
    /// What went wrong.
    pub cause: Cause,
}

/// What went wrong in an [`EmbedError`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The text has no characters, or no tokens.
    #[error("the text is empty")]
    Empty,
    /// It doesn't fit with its prompt and any query, and [truncation](super::Options::truncate) is off.
    #[error("the text takes more tokens than the model's context of {context}")]
    #[non_exhaustive]
    TooLong {
        /// That limit.
        context: usize,
    },
    /// An option, a query or a token makes no sense, or the model is of the other kind; the text says which.
    #[error("{0}")]
    Invalid(String),
    /// Its result held NaN or infinity, as when f16 overflows.
    #[error("the model's result is not finite")]
    NotFinite,
    /// The device had no memory for it, or the model has stopped.
    #[error(transparent)]
    Engine(EngineError),
}

impl Cause {
    pub(super) fn at(self, index: usize) -> EmbedError {
        EmbedError { index: Some(index), cause: self }
    }
}

impl From<Cause> for EmbedError {
    fn from(cause: Cause) -> Self {
        Self { index: None, cause }
    }
}

impl From<candle_core::Error> for Cause {
    fn from(error: candle_core::Error) -> Self {
        Self::Invalid(without_backtrace(error))
    }
}

impl From<EmbedError> for candle_core::Error {
    fn from(error: EmbedError) -> Self {
        Self::wrap(error)
    }
}
