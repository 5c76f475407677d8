use super::SeqId;

/// Why a [`PagedKvCache`](crate::PagedKvCache) refused. It is unchanged by a call that fails.
///
/// `?` converts this to candle's error, which keeps only the text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// The pool is too full for the step. Free a sequence, or step fewer tokens.
    #[error("the KV cache is out of blocks: {needed} needed, {free} free")]
    OutOfBlocks {
        /// New blocks that the whole step takes.
        needed: usize,
        /// Blocks that there are to take.
        free: usize,
    },
    /// The sequence has been freed, or belongs to another cache.
    #[error("{0:?} has been freed, or belongs to another cache")]
    StaleSequence(SeqId),
    /// A sequence can't be cut this short, as a sliding window has given back blocks that its next
    /// token would see. Cut it to 0 and compute it again.
    #[error("cannot truncate to {len} tokens: its sliding window needs at least {shortest}, or 0")]
    #[non_exhaustive]
    OutsideWindow {
        /// What was asked for.
        len: usize,
        /// The fewest tokens, other than none, that it can keep.
        shortest: usize,
    },
    /// Too few slots for recurrent states are free. A step takes one for each of its sequences.
    #[error("the cache is out of slots for recurrent states: {needed} needed, {free} free")]
    #[non_exhaustive]
    OutOfStates {
        /// Slots that the whole step takes.
        needed: usize,
        /// Slots that there are to take.
        free: usize,
    },
    /// A recurrent state can't be wound back, and none is saved at this length. Cut the sequence to
    /// `nearest`, and compute the rest again.
    #[error("cannot truncate to {len} tokens: the nearest saved recurrent state is at {nearest}")]
    #[non_exhaustive]
    NoSavedState {
        /// What was asked for.
        len: usize,
        /// The most tokens under that which it can keep. This may be 0.
        nearest: usize,
    },
    /// An argument makes no sense; the text says which.
    #[error("{0}")]
    Invalid(String),
    /// The device failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl From<CacheError> for candle_core::Error {
    fn from(error: CacheError) -> Self {
        match error {
            CacheError::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
