//! A reply to a conversation, as thinking, text and calls.

use super::{Engine, EngineError, Event, Finish, Generation, Request};
use crate::text::{Conversation, Delta, Message, ReplyReader};
use candle_core::Context;
use std::collections::VecDeque;

/// A reply's [`Delta`]s: an iterator that blocks, or [`recv`](Self::recv) in async code. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    generation: Generation,
    reader: ReplyReader,
    waiting: VecDeque<Delta>,
    message: Message,
    finish: Option<Finish>,
}

impl Engine {
    /// Queues the reply to a conversation. `configure` may set its request's length, sampling and so on. The
    /// engine must have a [tokenizer](super::EngineConfig::tokenizer).
    pub fn chat(
        &self,
        conversation: &Conversation,
        configure: impl FnOnce(Request) -> Request,
    ) -> candle_core::Result<Reply> {
        let tokenizer = self.tokenizer().context("a chat needs an engine that has a tokenizer")?;
        let prompt =
            tokenizer.clone().max_tokens(self.info().context).encode_conversation(conversation)?;
        let rules = tokenizer.reply_rules(conversation, &prompt)?;
        let generation = self.submit(configure(Request::new(prompt).reply(&rules)))?;
        Ok(Reply {
            generation,
            reader: rules.reader(),
            waiting: VecDeque::new(),
            message: Message::assistant(""),
            finish: None,
        })
    }
}

impl Reply {
    /// The next delta, on any async runtime. If the future is dropped, none is lost.
    pub async fn recv(&mut self) -> Option<Result<Delta, EngineError>> {
        while self.waiting.is_empty() {
            match self.generation.recv().await? {
                Ok(event) => self.read(event),
                Err(error) => return Some(Err(error)),
            }
        }
        self.waiting.pop_front().map(Ok)
    }

    /// Blocks until the reply has ended, and gives all of it, whatever has been read already. A call that was cut
    /// short is left out, and the reply then ends with [`Finish::Length`].
    pub fn wait(mut self) -> Result<(Message, Finish), EngineError> {
        self.try_for_each(|delta| delta.map(drop))?;
        let failed = || {
            EngineError::Invalid("the reply has failed, with an error that was read already".into())
        };
        Ok((self.message, self.finish.ok_or_else(failed)?))
    }

    fn read(&mut self, Event { text, finish, .. }: Event) {
        for delta in self.reader.push(&text, finish.is_some()) {
            self.message.push(&delta);
            self.waiting.push_back(delta);
        }
        self.finish =
            finish.map(|why| if self.reader.has_cut_call() { Finish::Length } else { why });
    }
}

impl Iterator for Reply {
    type Item = Result<Delta, EngineError>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.waiting.is_empty() {
            match self.generation.next()? {
                Ok(event) => self.read(event),
                Err(error) => return Some(Err(error)),
            }
        }
        self.waiting.pop_front().map(Ok)
    }
}
