//! What the engine needs of a tokenizer. Without the feature `models` there is none.

use super::Request;

#[cfg(feature = "models")]
pub(super) use crate::text::{TextStream, Tokenizer};

#[cfg(feature = "models")]
pub fn text_stream(request: &Request, tokenizer: &Tokenizer) -> TextStream {
    let is_chat = request.is_chat.unwrap_or_else(|| tokenizer.opens_reply(&request.prompt));
    #[cfg(feature = "grammar")]
    let tokenizer = request.grammar.as_ref().map_or(tokenizer, |grammar| &grammar.tokenizer);
    TextStream::new(tokenizer, &request.prompt, is_chat, request.stops.clone())
}

#[cfg(not(feature = "models"))]
pub use absent::*;

#[cfg(not(feature = "models"))]
mod absent {
    #[derive(Clone, Debug)]
    pub enum Tokenizer {}

    pub enum TextStream {}

    impl Tokenizer {
        pub fn spell(&self, _: u32, _: bool) -> Option<Vec<u8>> {
            match *self {}
        }
    }

    impl TextStream {
        pub fn push(&mut self, _: Option<u32>, _: bool) -> (String, Option<String>) {
            match *self {}
        }
    }

    pub fn text_stream(_: &super::Request, tokenizer: &Tokenizer) -> TextStream {
        match *tokenizer {}
    }
}
