//! Turns an answer's tokens into text as they come, and watches it for stop strings.

use std::sync::Arc;

/// A token's bytes, if it has any, given whether it begins the text.
#[derive(Clone)]
pub struct Spelling(Arc<Spell>);

type Spell = dyn Fn(u32, bool) -> Option<Vec<u8>> + Send + Sync;

impl Spelling {
    #[cfg(feature = "models")]
    pub fn new(tokenizer: &crate::text::Tokenizer) -> Self {
        let tokenizer = tokenizer.clone();
        Self(Arc::new(move |token, first| tokenizer.spell(token, first)))
    }

    /// In the middle of a text.
    pub fn of(&self, token: u32) -> Option<Vec<u8>> {
        self.0(token, false)
    }
}

impl std::fmt::Debug for Spelling {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Spelling")
    }
}

pub struct TextStream {
    decoder: encoding_rs::Decoder,
    stops: Vec<String>,
    /// Text that may begin a stop string.
    held: String,
    started: bool,
}

impl TextStream {
    pub fn new(stops: Vec<String>) -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        Self { decoder, stops, held: String::new(), started: false }
    }

    /// Returns the text that is now certain, and whether a stop string follows it.
    pub fn push(&mut self, spelling: &Spelling, token: Option<u32>, last: bool) -> (String, bool) {
        let bytes = token.and_then(|token| spelling.0(token, !self.started));
        self.started |= bytes.is_some();
        let bytes = bytes.unwrap_or_default();
        let mut text = std::mem::take(&mut self.held);
        text.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(&bytes, &mut text, last);

        if let Some(stop) = self.stops.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(stop);
            return (text, true);
        }
        let begins_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(at) = text.char_indices().map(|(at, _)| at).find(begins_stop).filter(|_| !last)
        {
            self.held = text.split_off(at);
        }
        (text, false)
    }
}
