//! What an engine tells of its work so far.

use crate::cache::CacheUsage;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

/// Tokens, and the time that their steps took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Throughput {
    /// All that the steps computed, or in decode, generated.
    pub tokens: usize,
    /// With scheduling and sampling.
    pub time: Duration,
}

/// Counts since the engine was made, as of its latest step.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Steps that had some prompt in them.
    pub prefill: Throughput,
    /// The other steps.
    pub decode: Throughput,
    /// Tokens that were sampled.
    pub generated_tokens: usize,
    /// Tokens that a [`Drafter`](super::Drafter) proposed.
    pub proposed_tokens: usize,
    /// Those of them that were then sampled.
    pub accepted_tokens: usize,
    /// Images that went through the model's tower. One that it has seen lately does not.
    pub encoded_images: usize,
    /// Requests that have been accepted. This one is always up to date.
    pub submitted_requests: usize,
    /// Requests that have ended, in any way.
    pub ended_requests: usize,
    /// Decode steps that a GPU was given before the tokens of the step ahead had been read.
    pub steps_launched_ahead: usize,
    /// Steps that ran out of the device's memory, and were rolled back.
    pub steps_out_of_memory: usize,
    /// Prefix hits and preemptions.
    pub scheduler: crate::scheduler::Stats,
    /// The cache.
    pub cache: CacheUsage,
}

/// What the engine's thread tells its handles.
#[derive(Debug, Default)]
pub(super) struct Report {
    stats: Mutex<Stats>,
    pub failure: OnceLock<String>,
    pub warning: OnceLock<String>,
}

impl Report {
    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
