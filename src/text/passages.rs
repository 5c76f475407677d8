//! Tokenizes texts of which a model reads only the start, without the time and memory that the rest would take.

use super::vocabulary::PairFrame;
use super::{Result, Tokenizer, check_size, markers::Disguise};
use tokenizers::AddedVocabulary;

/// Cutting a text changes only the tokens of the word at the cut. WordPiece has up to 100 for a word.
const TOKENS_AT_CUT: usize = 128;
/// Few texts take more than this for a token, on average.
const BYTES_PER_TOKEN: usize = 6;

pub struct Passages {
    pub tokenizer: Tokenizer,
    /// These two keep a text from becoming a special token.
    plain: AddedVocabulary,
    hidden: Disguise,
}

impl Passages {
    pub fn new(tokenizer: Tokenizer) -> Self {
        let vocabulary = &tokenizer.vocabulary;
        let mut plain = vocabulary.pipeline.get_added_vocabulary().clone();
        plain.set_encode_special_tokens(true);
        let padding = tokenizer.settings.named_tokens.get("pad_token");
        let padding = padding.and_then(|token| vocabulary.pipeline.token_to_id(token));
        let hidden = Disguise::hiding(vocabulary.pair.parts.concat().into_iter().chain(padding));
        Self { tokenizer, plain, hidden }
    }

    /// What goes in front of one text, and behind it.
    pub fn frame(&self) -> [&[u32]; 2] {
        [&self.tokenizer.vocabulary.before, &self.tokenizer.vocabulary.after]
    }

    pub fn pair_frame(&self) -> &PairFrame {
        &self.tokenizer.vocabulary.pair
    }

    pub fn has_template(&self) -> bool {
        self.tokenizer.template.is_some()
    }

    /// All of a text, or a start that has more than `enough` tokens, with its tokens. Unless it `is_plain`, a
    /// special token that it spells out becomes that token.
    pub fn start<'a>(
        &self,
        text: &'a str,
        enough: usize,
        is_plain: bool,
    ) -> Result<(&'a str, Vec<u32>)> {
        let (vocabulary, wanted) =
            (&self.tokenizer.vocabulary, enough.saturating_add(TOKENS_AT_CUT));
        let mut bytes = wanted.saturating_mul(BYTES_PER_TOKEN);
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            check_size(start.len())?;
            let tokens = match is_plain {
                true => vocabulary.encode_finding(&self.plain, start, Some(&self.hidden))?,
                false => vocabulary.encode(start, None)?,
            };
            if start.len() == text.len() || tokens.len() > wanted {
                return Ok((start, tokens));
            }
            bytes *= 2;
        }
    }
}
