//! Reads bodies and prepares requests, so that large or costly ones take bounded memory and hold up only
//! each other.

use crate::serve::failure::{Failure, Result};
use axum::{body::Body, http::StatusCode};
use futures_util::StreamExt;
use std::{sync::Arc, time::Duration};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_BODY_TIME: Duration = Duration::from_secs(60);
/// A body beyond this is large. Parsing and tokenizing take many times its size in memory.
const SMALL_BODY_BYTES: usize = 32 << 10;
/// Of all large bodies that are arriving, or waiting for their turn.
const MAX_HELD_BYTES: usize = 128 << 20;
const LARGE_AT_ONCE: usize = 1;
/// Each takes a large stack.
const GRAMMARS_AT_ONCE: usize = 4;

pub struct Intake {
    held_bytes: Arc<Semaphore>,
    /// Tokenizing takes much memory, so even small bodies get only a thread for each core.
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    schemas: Arc<Semaphore>,
}

pub struct Received {
    pub bytes: Vec<u8>,
    /// Its share of the memory for large bodies.
    held: Option<OwnedSemaphorePermit>,
}

impl Intake {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let [held_bytes, small, large, schemas] =
            [MAX_HELD_BYTES, cores, LARGE_AT_ONCE, GRAMMARS_AT_ONCE.min(cores.max(2))]
                .map(|count| Semaphore::new(count).into());
        Self { held_bytes, small, large, schemas }
    }

    pub async fn receive(&self, body: Body) -> Result<Received> {
        let late = |_| {
            Failure::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("the body took over {MAX_BODY_TIME:?} to arrive"),
            )
        };
        tokio::time::timeout(MAX_BODY_TIME, self.read(body)).await.map_err(late)?
    }

    async fn read(&self, body: Body) -> Result<Received> {
        let (mut frames, mut body) =
            (body.into_data_stream(), Received { bytes: Vec::new(), held: None });
        while let Some(frame) = frames.next().await {
            let frame = frame.map_err(|error| Failure::of_field("body", error))?;
            let len = body.bytes.len() + frame.len();
            if len > MAX_BODY_BYTES {
                let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
                return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            if len > SMALL_BODY_BYTES {
                let more = self.held_bytes.clone().try_acquire_many_owned(frame.len() as u32);
                let mut more =
                    more.map_err(|_| Failure::busy("too many large requests are waiting"))?;
                body.held.take().into_iter().for_each(|earlier| more.merge(earlier));
                body.held = Some(more);
            }
            body.bytes.extend_from_slice(&frame);
        }
        Ok(body)
    }

    pub async fn parse<T: Send + 'static>(
        &self,
        body: Received,
        work: impl FnOnce(&[u8]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lane = if body.held.is_some() { &self.large } else { &self.small };
        // The closure takes all of the body, so that its share of memory is held until the work is done.
        in_turn(lane, move || work(&{ body }.bytes)).await
    }

    pub async fn start<T: Send + 'static>(
        &self,
        has_grammar: bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        in_turn(if has_grammar { &self.schemas } else { &self.small }, work).await
    }
}

/// Runs work that would stall the streams on a thread of its own. If the client leaves while the work
/// waits in its `lane`, it never runs.
async fn in_turn<T: Send + 'static>(
    lane: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let turn = lane.clone().acquire_owned().await.ok();
    let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    done.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}
