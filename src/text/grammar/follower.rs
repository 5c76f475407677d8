//! Where one answer stands in its grammar.

use super::{Grammar, brief};
use crate::text::{ReplyReader, reply::Awaited};
use candle_core::{Result, bail};
use llguidance::{Matcher, toktrie::SimpleVob};
use std::collections::VecDeque;

/// After a mask that was too costly, so many are of single bytes before a whole one is tried again.
const BYTEWISE_MASKS: usize = 16;

/// A pattern's automaton is built as far as a mask needs it. Some patterns have so many states that a
/// mask of the whole vocabulary passes the limits. There the answer goes on in tokens of one byte, which
/// need only the next states. So a grammar that compiles is always followed, in bounded memory.
pub struct Follower {
    grammar: Grammar,
    matcher: Matcher,
    tokens: Vec<u32>,
    /// How many of the next masks allow single bytes alone.
    bytewise_masks: usize,
    /// It knows where the reply is free. A mask would cost most just there, as every token must be tried.
    reader: Option<ReplyReader>,
    /// If the latest mask was for any text, whether it let the answer end.
    free_mask: Option<bool>,
    /// The bytes of a character that is not whole yet.
    unread: Vec<u8>,
    /// The tokens that are forced next, to close thinking that has spent its budget.
    way_out: VecDeque<u32>,
    /// Whether thinking has been closed that way before. Only gpt-oss can begin to think again.
    has_overrun: bool,
    vocab: usize,
    end_tokens: Vec<u32>,
}

impl Follower {
    /// For one answer of a model with this vocabulary.
    pub fn new(grammar: &Grammar, vocab: usize, end_tokens: &[u32]) -> Self {
        Self {
            grammar: grammar.clone(),
            // The copy shares no tables, which grow with use, and no failure.
            matcher: grammar.matcher.deep_clone(),
            tokens: Vec::new(),
            bytewise_masks: 0,
            reader: grammar.reader.clone(),
            free_mask: None,
            unread: Vec::new(),
            way_out: VecDeque::new(),
            has_overrun: false,
            vocab,
            end_tokens: end_tokens.iter().copied().filter(|&end| (end as usize) < vocab).collect(),
        }
    }

    /// Takes the answer's next token, and returns whether nothing can follow it.
    pub fn advance(&mut self, token: u32) -> Result<bool> {
        self.tokens.push(token);
        self.way_out.pop_front();
        if self.matcher.consume_token(token).is_err() {
            self.start_over()?;
        }
        if let Some(reader) = &mut self.reader {
            self.unread.extend(self.grammar.factory.trie().token(token));
            if let Ok(text) = str::from_utf8(&self.unread) {
                reader.push(text, false);
                self.unread.clear();
            }
        }
        Ok(self.matcher.is_stopped())
    }

    /// A bit for each token that may come next.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let end = self.grammar.tokenizer.vocab_size() as u32;
        let mut mask = match self.closing_token()? {
            Some(token) => self.grammar.factory.trie().singleton_token_set(token),
            None => self.whole_mask(end)?.map_or_else(|| self.bytewise_mask(end), Ok)?,
        };
        if mask.is_zero() {
            bail!("it allows no next token");
        }
        let may_end = mask.is_allowed(end);
        mask.disallow_token(end);
        mask.resize(mask.len().max(self.vocab));
        (self.vocab..mask.len()).for_each(|token| mask.set(token, false));
        self.end_tokens.iter().for_each(|&token| mask.set(token as usize, may_end));
        Ok(mask.as_slice()[..self.vocab.div_ceil(32)].to_vec())
    }

    /// Whether the latest mask was for any text, and the next would be the same.
    pub fn keeps_free_mask(&mut self) -> bool {
        self.free_mask.is_some()
            && self.is_free()
            && !self.is_over_budget()
            && self.matcher.is_accepting().ok() == self.free_mask
    }

    /// Whether the reply is still thinking when its budget is spent. A character is never cut in two.
    fn is_over_budget(&self) -> bool {
        self.grammar.thinking_budget.is_some_and(|budget| self.tokens.len() >= budget)
            && self.unread.is_empty()
            && self.reader.as_ref().is_some_and(|reader| reader.thinking.closing().is_some())
    }

    /// The one token that may come next, while thinking that is over its budget is being closed.
    fn closing_token(&mut self) -> Result<Option<u32>> {
        if self.way_out.is_empty() && self.is_over_budget() {
            let has_overrun = std::mem::replace(&mut self.has_overrun, true);
            for text in self.reader.iter().flat_map(|reader| reader.thinking.ways_out(has_overrun))
            {
                let tokens = self.grammar.factory.trie().greedy_tokenize(text.as_bytes());
                if self.matcher.validate_tokens(&tokens).map_err(brief)? == tokens.len() {
                    (self.way_out, self.free_mask) = (tokens.into(), None);
                    break;
                }
            }
        }
        Ok(self.way_out.front().copied())
    }

    /// Whether any text may come, and no token can finish a marker and go on past it.
    fn is_free(&self) -> bool {
        let reader = self.reader.as_ref().filter(|_| self.unread.is_empty());
        let awaited = reader.and_then(|reader| reader.awaited(self.grammar.has_schema));
        let is_near = |marker: &[u8], held: &[u8]| {
            let begun = (0..marker.len()).filter(|&len| held.ends_with(&marker[..len]));
            begun.into_iter().any(|len| self.grammar.factory.trie().has_extensions(&marker[len..]))
        };
        awaited.is_some_and(|Awaited { markers, held }| {
            !markers
                .iter()
                .any(|marker| held.contains(marker) || is_near(marker.as_bytes(), held.as_bytes()))
        })
    }

    /// `None` if that costs too much.
    fn whole_mask(&mut self, end: u32) -> Result<Option<SimpleVob>> {
        self.free_mask =
            self.is_free().then(|| self.matcher.is_accepting()).transpose().map_err(brief)?;
        if let Some(may_end) = self.free_mask {
            let mut mask = self.grammar.factory.any_text.clone();
            mask.set(end as usize, may_end);
            return Ok(Some(mask));
        }
        if self.bytewise_masks > 0 {
            self.bytewise_masks -= 1;
            return Ok(None);
        }
        // The first try may fail only for the states that earlier masks have left.
        for _ in 0..2 {
            match self.matcher.compute_mask() {
                Ok(mask) => return Ok(Some(mask)),
                Err(_) => self.start_over()?,
            }
        }
        self.bytewise_masks = BYTEWISE_MASKS;
        Ok(None)
    }

    fn bytewise_mask(&mut self, end: u32) -> Result<SimpleVob> {
        let trie = self.grammar.factory.trie();
        let mut mask = trie.alloc_token_set();
        for token in (0..=u8::MAX).filter_map(|byte| trie.token_id(&[byte])) {
            mask.set(token as usize, self.matcher.validate_tokens(&[token]).map_err(brief)? == 1);
        }
        mask.set(end as usize, self.matcher.is_accepting().map_err(brief)?);
        Ok(mask)
    }

    /// Replaces a matcher that has passed a limit, and so refuses everything, with one that holds only the
    /// states on the answer's own way.
    fn start_over(&mut self) -> Result<()> {
        self.matcher = self.grammar.matcher.deep_clone();
        self.matcher.consume_tokens(&self.tokens).map_err(brief)
    }
}
