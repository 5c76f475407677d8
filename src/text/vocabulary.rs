//! Text to token ids, and a token id to its bytes.

use super::thinking::{self, CHANNEL_MARKERS};
use super::{markers::Disguise, sentencepiece};
use candle_core::{Error, Result};
use std::collections::HashSet;
use tokenizers::{
    AddedVocabulary, Decoder, DecoderWrapper, Model, OffsetReferential, OffsetType, PreTokenizer,
    Token,
};

/// The tokens that a cross-encoder has around its two texts.
#[derive(Clone, Debug, Default)]
pub struct PairFrame {
    /// In front of the first text, between the two, and behind the second.
    pub parts: [Vec<u32>; 3],
    /// Whether the second text, with what is behind it, has a token type of its own.
    pub has_types: bool,
}

pub struct Vocabulary {
    pub pipeline: tokenizers::Tokenizer,
    /// Each token's score, where those rank the merges and the pipeline's model only names tokens.
    pub scores: Option<Vec<f32>>,
    /// What goes around a prompt that has no template.
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    pub pair: PairFrame,
    /// Whether a chat gets `before` too if its template leaves that out, as it does in llama.cpp.
    pub starts_chats: bool,
    pub end_tokens: Vec<u32>,
    /// Tokens that have no text.
    pub silent: HashSet<u32>,
    /// Whether it has the markers of gpt-oss's messages.
    pub has_channels: bool,
    pub size: usize,
}

impl Vocabulary {
    pub fn new(pipeline: tokenizers::Tokenizer) -> Self {
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let has_channels =
            CHANNEL_MARKERS.iter().all(|marker| pipeline.token_to_id(marker).is_some());
        let is_spoken =
            |text: &str| thinking::is_tag(text) || has_channels && CHANNEL_MARKERS.contains(&text);
        let silent = added
            .iter()
            .filter(|(_, token)| token.special && !is_spoken(&token.content))
            .map(|(&id, _)| id)
            .collect();
        let last_added = added.keys().max().map_or(0, |&id| id as usize + 1);
        let size = pipeline.get_vocab_size(false).max(last_added);
        let (before, after, pair, end_tokens) = Default::default();
        Self {
            pipeline,
            scores: None,
            starts_chats: false,
            before,
            after,
            pair,
            end_tokens,
            silent,
            has_channels,
            size,
        }
    }

    /// The pipeline's stages, with the disguise taken off once the added tokens have been found.
    pub fn encode(&self, text: &str, disguise: Option<&Disguise>) -> Result<Vec<u32>> {
        self.encode_finding(self.pipeline.get_added_vocabulary(), text, disguise)
    }

    /// The same, with other added tokens than its own.
    pub fn encode_finding(
        &self,
        added: &AddedVocabulary,
        text: &str,
        disguise: Option<&Disguise>,
    ) -> Result<Vec<u32>> {
        let Self { pipeline, .. } = self;
        let mut pieces = added.extract_and_normalize(pipeline.get_normalizer(), text);
        let disguise = disguise.filter(|disguise| !disguise.is_empty());
        let mut tokenize = || {
            if let Some(disguise) = disguise {
                pieces.normalize(|piece| {
                    piece.map(|c| disguise.original(c));
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = pipeline.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|word| match disguise {
                Some(disguise) => self.plain_word(word.get(), disguise),
                None => self.word(word.get()),
            })
        };
        tokenize().map_err(Error::msg)?;
        let words = pieces.get_splits(OffsetReferential::Original, OffsetType::None);
        Ok(words
            .into_iter()
            .flat_map(|(_, _, tokens)| tokens.iter().flatten().map(|t| t.id))
            .collect())
    }

    fn word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.pipeline.get_model();
        match &self.scores {
            Some(scores) => sentencepiece::tokenize(word, scores, |piece| model.token_to_id(piece)),
            None => model.tokenize(word),
        }
    }

    /// Merges can reach a marker too, as it is in the vocabulary. It is then spelled out.
    fn plain_word(&self, word: &str, disguise: &Disguise) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in self.word(word)? {
            if !disguise.hides(token.id) {
                tokens.push(token);
                continue;
            }
            for c in token.value.chars() {
                tokens.extend(self.word(c.encode_utf8(&mut [0; 4]))?);
            }
        }
        Ok(tokens)
    }

    /// A token's bytes are what the tokenizer's own decoder makes of it. But a decoder returns text, and
    /// so loses a part of a character: the two kinds of decoder that deal in bytes are read here instead.
    pub fn spell(&self, id: u32, first: bool) -> Option<Vec<u8>> {
        let token = self.pipeline.id_to_token(id).filter(|_| !self.silent.contains(&id))?;
        let Some(decoder) = self.pipeline.get_decoder() else {
            return Some(if first { token.into() } else { format!(" {token}").into() });
        };
        // Decoders treat a text's first token apart, so a later one is decoded behind a letter.
        let lead = if first { "" } else { "a" };
        let pieces = [lead, &token].into_iter().filter(|piece| !piece.is_empty()).map(String::from);
        let decoded = || {
            let text = decoder.decode(pieces.collect()).unwrap_or_default();
            text.strip_prefix(lead).unwrap_or(&text).into()
        };
        Some(raw_bytes(decoder, &token).filter(|bytes| !bytes.is_ascii()).unwrap_or_else(decoded))
    }
}

/// `None` if the decoder takes this token as text.
fn raw_bytes(decoder: &DecoderWrapper, token: &str) -> Option<Vec<u8>> {
    match decoder {
        DecoderWrapper::ByteLevel(_) => token.chars().map(byte_level).collect(),
        DecoderWrapper::ByteFallback(_) => sentencepiece::byte_of(token).map(|byte| vec![byte]),
        DecoderWrapper::Sequence(all) => {
            all.get_decoders().iter().find_map(|one| raw_bytes(one, token))
        }
        _ => None,
    }
}

/// Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
fn byte_level(c: char) -> Option<u8> {
    let mut unprintable = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(c).ok().or_else(|| unprintable.nth(c as usize - 0x100))
}
