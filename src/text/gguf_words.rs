//! The vocabularies of a GGUF file that cut words without merging: BERT's WordPiece, and XLM-RoBERTa's Unigram.

use super::gguf::{CONTROL, scores};
use crate::checkpoint::keys::{Keys, count, list};
use crate::gguf::Value;
use candle_core::{Error, Result, bail};
use tokenizers::models::{bpe::Vocab, unigram::Unigram, wordpiece::WordPiece};
use tokenizers::normalizers::{BertNormalizer, Precompiled};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::pre_tokenizers::{bert::BertPreTokenizer, sequence::Sequence};
use tokenizers::{Tokenizer, decoders};

pub fn word_piece(keys: &Keys, tokens: &[&str], types: &[usize]) -> Result<Tokenizer> {
    // The file marks the pieces that begin a word, where BERT marks those that don't.
    let as_bert = |(id, &token): (usize, &&str)| match token.strip_prefix('▁') {
        Some(start) => (start.into(), id as u32),
        None if types.get(id) == Some(&CONTROL) => (token.into(), id as u32),
        None => (format!("##{token}"), id as u32),
    };
    let unknown = keys.get("unknown_token_id", count)?.unwrap_or(100);
    let Some((unknown, _)) = tokens.get(unknown).map(|token| as_bert((unknown, token))) else {
        bail!("the token for unknown words, {unknown}, is past the vocabulary")
    };
    let vocab: Vocab = tokens.iter().enumerate().map(as_bert).collect();
    let lowercases = keys.get("normalizer.lowercase", Value::to_bool)?.unwrap_or(true);
    let strips = keys.get("normalizer.strip_accents", Value::to_bool)?;
    let build = || {
        let mut pipeline =
            Tokenizer::new(WordPiece::builder().vocab(vocab).unk_token(unknown).build()?);
        pipeline.with_normalizer(Some(BertNormalizer::new(true, true, strips, lowercases)))?;
        pipeline.with_pre_tokenizer(Some(BertPreTokenizer));
        pipeline.with_decoder(Some(decoders::wordpiece::WordPiece::default()));
        tokenizers::Result::Ok(pipeline)
    };
    build().map_err(Error::msg)
}

pub fn unigram(keys: &Keys, tokens: &[&str]) -> Result<Tokenizer> {
    let scored = tokens.iter().zip(scores(keys, tokens.len())?);
    let vocab = scored.map(|(&token, score)| (token.into(), score.into())).collect();
    let unknown = keys.get("unknown_token_id", count)?.unwrap_or(2);
    let flag = |key| keys.get(key, Value::to_bool).map(Option::unwrap_or_default);
    let words = unigram_words(flag("add_space_prefix")?, flag("remove_extra_whitespaces")?);
    let byte = |byte: &Value| byte.to_u8().or_else(|_| byte.to_i8().map(|byte| byte as u8));
    let characters = keys.get("precompiled_charsmap", list(byte))?;
    // It opens with the size of its trie, for which the parser reserves memory.
    let trie_bytes = |map: &[u8]| map.first_chunk().map(|&size| u32::from_le_bytes(size) as usize);
    if characters
        .as_ref()
        .is_some_and(|map| trie_bytes(map).is_none_or(|n| n == 0 || n > map.len()))
    {
        bail!("the key tokenizer.ggml.precompiled_charsmap is cut short");
    }
    let build = || {
        let mut pipeline = Tokenizer::new(Unigram::from(vocab, Some(unknown), false)?);
        pipeline.with_normalizer(characters.as_deref().map(Precompiled::from).transpose()?)?;
        pipeline.with_pre_tokenizer(Some(words)).with_decoder(Some(Metaspace::default()));
        tokenizers::Result::Ok(pipeline)
    };
    build().map_err(Error::msg)
}

/// How XLM-RoBERTa finds its words, each of which then begins with `▁`.
pub fn unigram_words(adds_space: bool, joins_spaces: bool) -> Sequence {
    let spaces = if adds_space { PrependScheme::Always } else { PrependScheme::Never };
    let split = joins_spaces.then(|| WhitespaceSplit.into());
    Sequence::new(split.into_iter().chain([Metaspace::new('▁', spaces, true).into()]).collect())
}
