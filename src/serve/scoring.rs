//! Each token with its log-probabilities and its place in the text.

use crate::{Sample, text::Tokenizer};

/// A token as it is kept until it is sent. As JSON it would take a hundred times the memory.
pub struct Scored {
    pub token: u32,
    /// `None` for a prompt's first.
    pub logprob: Option<f32>,
    pub top: Box<[Sample]>,
    /// Where it begins in the prompt's and the answer's text together, in characters.
    pub offset: usize,
}

/// Follows one choice's tokens. An event's own text won't do, as it lags behind for stop strings.
pub struct Scorer {
    decoder: encoding_rs::Decoder,
    chars: usize,
    /// Whether no text has come yet, in front of which SentencePiece drops a space.
    is_first: bool,
}

impl Scorer {
    pub fn after(text: &str) -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        Self { decoder, chars: text.chars().count(), is_first: text.is_empty() }
    }

    pub fn score(
        &mut self,
        token: u32,
        logprob: Option<f32>,
        top: Vec<Sample>,
        tokenizer: &Tokenizer,
    ) -> Scored {
        let bytes = tokenizer.spell(token, self.is_first);
        self.is_first &= bytes.is_none();
        let bytes = bytes.unwrap_or_default();
        let mut text =
            String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(&bytes, &mut text, false);
        let before = self.chars;
        self.chars += text.chars().count();
        // A part of a character points to that character.
        let offset = str::from_utf8(&bytes).map_or(before, |own| self.chars - own.chars().count());
        Scored { token, logprob, top: top.into(), offset }
    }
}
