//! Turns an answer's tokens into text as they come, and watches it for stop strings.

use super::{Thinking, Tokenizer};
use std::ops::Range;

pub struct TextStream {
    tokenizer: Tokenizer,
    decoder: encoding_rs::Decoder,
    stops: Vec<String>,
    /// In a chat, stop strings apply to the answer alone, and this finds where that begins.
    thinking: Option<Thinking>,
    /// Text that may begin a stop string.
    held: String,
    /// The special tokens that are spelled out in `held`, as a stop string names them. They are no part
    /// of the text.
    markers: Vec<Range<usize>>,
    /// Whether any text comes before the next token. SentencePiece drops the space in front of the first.
    has_begun: bool,
}

impl TextStream {
    /// The reply to a chat is a text of its own. Anything else continues the prompt's.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], is_chat: bool, stops: Vec<String>) -> Self {
        let has_text = |&token| tokenizer.spell(token, false).is_some();
        Self {
            tokenizer: tokenizer.clone(),
            decoder: encoding_rs::UTF_8.new_decoder_without_bom_handling(),
            thinking: (is_chat && !stops.is_empty()).then(|| Thinking::after(prompt, tokenizer)),
            stops,
            held: String::new(),
            markers: Vec::new(),
            has_begun: !is_chat && prompt.iter().any(has_text),
        }
    }

    /// Returns the text that is now certain, and the stop string that follows it, if one does.
    pub fn push(&mut self, token: Option<u32>, last: bool) -> (String, Option<String>) {
        let marker = token.filter(|_| !self.stops.is_empty());
        let marker = marker.and_then(|token| self.tokenizer.marker_text(token));
        // A stop string that is just one such token ends the thinking too.
        if marker.as_ref().is_some_and(|marker| self.stops.contains(marker)) {
            return (self.push(None, true).0, marker);
        }
        let bytes = token.and_then(|token| self.tokenizer.spell(token, !self.has_begun));
        self.has_begun |= bytes.is_some();
        let silent = marker.filter(|_| bytes.is_none());
        let piece = self.decode(&bytes.unwrap_or_default(), last);
        self.held += &piece;

        let mut answer_start = 0;
        if let Some(thinking) = &mut self.thinking {
            let answer = thinking.push(&piece, last).answer;
            if !thinking.is_answering() {
                let decided = self.held.len() - thinking.undecided_bytes();
                return (self.release(decided), None);
            }
            answer_start = self.held.len() - answer.len();
            self.thinking.take_if(|_| !answer.is_empty());
        }
        if let Some(marker) = silent.filter(|m| self.stops.iter().any(|stop| stop.contains(m))) {
            self.markers.push(self.held.len()..self.held.len() + marker.len());
            self.held += &marker;
            self.thinking = None;
        }

        let answer = &self.held[answer_start..];
        if let Some((at, stop)) =
            self.stops.iter().filter_map(|stop| Some((answer.find(stop)?, stop.clone()))).min()
        {
            return (self.release(answer_start + at), Some(stop));
        }
        let begins_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&answer[at..]));
        let begun = answer.char_indices().map(|(at, _)| at).find(begins_stop).filter(|_| !last);
        (self.release(answer_start + begun.unwrap_or(answer.len())), None)
    }

    fn decode(&mut self, bytes: &[u8], last: bool) -> String {
        let room = self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0);
        let mut text = String::with_capacity(room);
        let _ = self.decoder.decode_to_string(bytes, &mut text, last);
        text
    }

    /// Takes the first `len` bytes of what is held, without the special tokens among them.
    fn release(&mut self, len: usize) -> String {
        let mut text = String::from_iter(self.held.drain(..len));
        for marker in self.markers.iter_mut().rev() {
            text.drain(marker.start.min(len)..marker.end.min(len));
            *marker = marker.start.saturating_sub(len)..marker.end.saturating_sub(len);
        }
        self.markers.retain(|marker| !marker.is_empty());
        text
    }
}
