//! JSON that is written a piece at a time, as the client reads it. serde can only write all at once, and
//! a reply with log-probabilities may have hundreds of megabytes.

use axum::body::Body;
use futures_util::stream;
use serde::Serialize;
use std::{convert::Infallible, iter::once};
use tokio::sync::OwnedSemaphorePermit;

/// The pieces of JSON in one write of a long reply. Other clients are served between two writes.
const PIECES_IN_A_FRAME: usize = 64;

pub type JsonText = Box<dyn Iterator<Item = String> + Send>;

/// Our types have only text as keys, so they always serialize.
pub fn whole(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

pub fn of(value: &impl Serialize) -> JsonText {
    Box::new(once(whole(value)))
}

pub fn list(items: impl Iterator<Item = JsonText> + Send + 'static) -> JsonText {
    let items = items
        .enumerate()
        .flat_map(|(index, item)| (index > 0).then(|| ",".into()).into_iter().chain(item));
    Box::new(once("[".into()).chain(items).chain(once("]".into())))
}

/// An object that has some fields already, with one more.
pub fn with_field(object: &impl Serialize, key: &str, value: JsonText) -> JsonText {
    let mut opened = whole(object);
    opened.pop();
    Box::new(once(format!("{opened},\"{key}\":")).chain(value).chain(once("}".into())))
}

/// The reply keeps its `places` in the queue until all of it is written.
pub fn in_frames(text: JsonText, places: OwnedSemaphorePermit) -> Body {
    Body::from_stream(stream::unfold((text, places), async |(mut text, places)| {
        tokio::task::yield_now().await;
        let frame = String::from_iter(text.by_ref().take(PIECES_IN_A_FRAME));
        (!frame.is_empty()).then_some((Ok::<_, Infallible>(frame), (text, places)))
    }))
}
