//! Reads bodies and prepares requests, so that large or costly ones take bounded memory and hold up only
//! each other.

use crate::serve::failure::{Failure, Result};
use axum::{body::Body, http::StatusCode};
use futures_util::StreamExt;
use std::{sync::Arc, time::Duration};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_BODY_BYTES: usize = 4 << 20;
/// For a model that takes images. It holds the largest in base64.
const MAX_BODY_BYTES_WITH_IMAGES: usize = 32 << 20;
const MAX_BODY_TIME: Duration = Duration::from_secs(60);
/// A body beyond this is large. Parsing and tokenizing take many times its size in memory.
const SMALL_BODY_BYTES: usize = 32 << 10;
/// Of all large bodies that are arriving, or waiting for their turn.
const MAX_HELD_BYTES: usize = 128 << 20;
const LARGE_AT_ONCE: usize = 1;
/// Each takes a large stack.
const GRAMMARS_AT_ONCE: usize = 4;

/// The engine encodes one image at a time. A second request can find its own among those that are kept.
const IMAGES_AT_ONCE: usize = 2;

/// What makes a request slow to start.
#[derive(Clone, Copy)]
pub enum Burden {
    None,
    Grammar,
    Images,
}

pub struct Intake {
    max_body_bytes: usize,
    held_bytes: Arc<Semaphore>,
    /// Tokenizing takes much memory, so even small bodies get only a thread for each core.
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    schemas: Arc<Semaphore>,
    images: Arc<Semaphore>,
}

pub struct Received {
    pub bytes: Vec<u8>,
    /// Its share of the memory for large bodies.
    held: Option<OwnedSemaphorePermit>,
}

impl Intake {
    pub fn new(takes_images: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let [held_bytes, small, large, schemas, images] = [
            MAX_HELD_BYTES,
            cores,
            LARGE_AT_ONCE,
            GRAMMARS_AT_ONCE.min(cores.max(2)),
            IMAGES_AT_ONCE,
        ]
        .map(|count| Semaphore::new(count).into());
        let max_body_bytes = if takes_images { MAX_BODY_BYTES_WITH_IMAGES } else { MAX_BODY_BYTES };
        Self { max_body_bytes, held_bytes, small, large, schemas, images }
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
            if len > self.max_body_bytes {
                return Err(too_large("the body", self.max_body_bytes));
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
        in_turn(lane, move || {
            let Received { bytes, .. } = &{ body };
            // Each value takes far more memory than its text, and base64 has none of these.
            let values = || bytes.iter().filter(|byte| b",[{".contains(byte)).count();
            if bytes.len() > MAX_BODY_BYTES && values() > MAX_BODY_BYTES / 2 {
                return Err(too_large("what the body has beside images", MAX_BODY_BYTES));
            }
            work(bytes)
        })
        .await
    }

    pub async fn start<T: Send + 'static>(
        &self,
        burden: Burden,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lane = match burden {
            Burden::None => &self.small,
            Burden::Grammar => &self.schemas,
            Burden::Images => &self.images,
        };
        in_turn(lane, work).await
    }
}

fn too_large(what: &str, limit: usize) -> Failure {
    Failure::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("{what} is over the limit of {} MiB", limit >> 20),
    )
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
