//! What the Responses API and Anthropic's share: a reply is a list of blocks, each of thinking, of text or of one
//! call, and its stream is of named events that open, extend and close them.

use super::failure::{Failure, Result};
use super::updates::{Ending, Updates, Usage};
use crate::text::Delta;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Json, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::Value;
use std::convert::Infallible;

#[derive(Clone, PartialEq)]
pub enum Kind {
    Thinking,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub kind: Kind,
    /// A call's is its arguments.
    pub text: String,
    /// Whether it is a call that has not come to its end.
    pub is_cut: bool,
}

/// The reply so far.
#[derive(Default)]
pub struct Transcript {
    pub blocks: Vec<Block>,
    pub usage: Usage,
    pub ending: Option<Ending>,
}

/// What has just happened to a transcript. The block in question is its last.
pub enum Change<'a> {
    Begun,
    Opened,
    Extended(&'a str),
    Closed,
    Ended,
    Failed(&'a Failure),
}

/// An API's own words for a transcript.
pub trait Dialect: Send + 'static {
    fn shows_thinking(&self) -> bool;
    /// Each has its name as its `type`.
    fn events(&mut self, change: Change, transcript: &Transcript) -> Vec<Value>;
    fn whole(&self, transcript: &Transcript) -> Value;
}

struct Writer<D> {
    updates: Updates,
    dialect: D,
    transcript: Transcript,
    is_stream: bool,
    is_open: bool,
    events: Vec<Value>,
}

pub async fn send(updates: Updates, dialect: impl Dialect, is_stream: bool) -> Result<Response> {
    let mut writer = Writer {
        updates,
        dialect,
        transcript: Transcript::default(),
        is_stream,
        is_open: false,
        events: Vec::new(),
    };
    if !is_stream {
        while writer.advance().await? {}
        return Ok(Json(writer.dialect.whole(&writer.transcript)).into_response());
    }
    let batches = stream::unfold(Some(writer), async |writer| {
        let mut writer = writer?;
        let goes_on =
            writer.advance().await.inspect_err(|failure| writer.tell(Change::Failed(failure)));
        Some((std::mem::take(&mut writer.events), goes_on.unwrap_or(false).then_some(writer)))
    });
    let named = |event: Value| {
        sse::Event::default()
            .event(event["type"].as_str().unwrap_or_default())
            .data(event.to_string())
    };
    let events = batches.flat_map(stream::iter).map(move |event| Ok::<_, Infallible>(named(event)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

impl<D: Dialect> Writer<D> {
    /// Takes one token, and returns whether more will come.
    async fn advance(&mut self) -> Result<bool> {
        let Some((_, update)) = self.updates.next().await? else { return Ok(false) };
        // Only with the first token is it known how much of the prompt was cached.
        if std::mem::replace(&mut self.transcript.usage, self.updates.usage).generated == 0 {
            self.tell(Change::Begun);
        }
        for delta in update.deltas {
            match delta {
                Delta::Thinking(text) if self.dialect.shows_thinking() => {
                    self.extend(Some(Kind::Thinking), &text)
                }
                Delta::Thinking(_) => {}
                Delta::Text(text) => self.extend(Some(Kind::Text), &text),
                Delta::CallStart { id, name } => self.open(Kind::Call { id, name }),
                Delta::Arguments(text) => self.extend(None, &text),
                Delta::Call(_) => {
                    self.transcript
                        .blocks
                        .last_mut()
                        .into_iter()
                        .for_each(|block| block.is_cut = false);
                    self.close();
                }
            }
        }
        let Some(ending) = update.ending else { return Ok(true) };
        self.transcript.ending = Some(ending);
        self.close();
        self.tell(Change::Ended);
        Ok(false)
    }

    fn open(&mut self, kind: Kind) {
        self.close();
        self.transcript.blocks.push(Block {
            is_cut: matches!(kind, Kind::Call { .. }),
            kind,
            text: String::new(),
        });
        self.is_open = true;
        self.tell(Change::Opened);
    }

    /// With a `kind`, it opens such a block unless one is open.
    fn extend(&mut self, kind: Option<Kind>, text: &str) {
        let last = self.transcript.blocks.last().filter(|_| self.is_open).map(|block| &block.kind);
        if let Some(kind) = kind.filter(|kind| Some(kind) != last) {
            self.open(kind);
        }
        self.transcript.blocks.last_mut().into_iter().for_each(|block| block.text += text);
        self.tell(Change::Extended(text));
    }

    fn close(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.tell(Change::Closed);
        }
    }

    fn tell(&mut self, change: Change) {
        if self.is_stream {
            self.events.extend(self.dialect.events(change, &self.transcript));
        }
    }
}
