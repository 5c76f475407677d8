//! Answers that follow a JSON schema, by llguidance.

use super::{Thinking, Tokenizer, vocabulary::Vocabulary};
use candle_core::{Error, Result, bail};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};
use serde_json::{Value, json};
use std::sync::Arc;

const MAX_SCHEMA_BYTES: usize = 64 << 10;
/// The time for a mask grows with the square of an object's optional properties.
const MAX_PROPERTIES: usize = 1000;
/// The compiler recurses along references, of which a schema of that size can chain thousands.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// Enough for the parser to follow an object whose properties are all optional.
const MAX_ITEMS_IN_ROW: usize = 100 * MAX_PROPERTIES;
const MAX_ITEMS_IN_MASK: usize = 1000 * MAX_PROPERTIES;
/// The states of its patterns that one answer may hold, at up to 2 kB each.
const MAX_LEXER_STATES: usize = 10_000;
/// After a mask that was too costly, so many are of single bytes before a whole one is tried again.
const BYTEWISE_MASKS: usize = 16;

/// The texts that an answer may be, for [`Request::grammar`](crate::engine::Request::grammar).
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    tokenizer: Tokenizer,
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

/// Some of llguidance's messages quote much of the schema between their first and last lines.
fn brief(error: impl ToString) -> Error {
    let text = error.to_string();
    let mut lines = text.lines().map(|line| line.chars().take(200).collect::<String>());
    Error::Msg(Vec::from_iter(lines.next().into_iter().chain(lines.next_back())).join(" "))
}

fn count_properties(schema: &Value) -> usize {
    let own = schema["properties"].as_object().map_or(0, |all| all.len());
    let inner = schema.as_object().into_iter().flat_map(|keys| keys.values());
    own + inner.chain(schema.as_array().into_iter().flatten()).map(count_properties).sum::<usize>()
}

fn factory(vocabulary: &Vocabulary) -> Result<ParserFactory> {
    // The grammar's end token is the id just past the vocabulary, and stands for all of a model's
    // end tokens.
    let end = vocabulary.size as u32;
    let text =
        |token| vocabulary.spell(token, false).filter(|_| !vocabulary.end_tokens.contains(&token));
    let mut words: Vec<_> = (0..end).map(|token| text(token).unwrap_or_default()).collect();
    words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    (limits.max_items_in_row, limits.step_max_items) = (MAX_ITEMS_IN_ROW, MAX_ITEMS_IN_MASK);
    limits.max_lexer_states = MAX_LEXER_STATES;
    Ok(factory)
}

impl Tokenizer {
    /// Compiles the text of a JSON schema, of up to 64 KiB and 1,000 properties.
    /// A keyword that can't be enforced is an error.
    ///
    /// An answer is then one line of JSON, with an object's properties in the schema's order.
    pub fn json_grammar(&self, schema: &str) -> Result<Grammar> {
        if schema.len() > MAX_SCHEMA_BYTES {
            bail!(
                "the schema has {} bytes, over the limit of {} KiB",
                schema.len(),
                MAX_SCHEMA_BYTES >> 10
            );
        }
        let mut schema = match serde_json::from_str(schema) {
            Ok(schema @ Value::Object(_)) => schema,
            Ok(_) => bail!("the schema is not a JSON object"),
            Err(error) => bail!("the schema is not JSON: {error}"),
        };
        if count_properties(&schema) > MAX_PROPERTIES {
            bail!("the schema has more than {MAX_PROPERTIES} properties");
        }
        // White space is not allowed, as a small model may otherwise write nothing else.
        schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });

        let make = || factory(&self.vocabulary).map_err(|error| error.to_string());
        let factory = self.vocabulary.grammars.get_or_init(make).as_ref().map_err(brief)?;
        let compile =
            || Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema)));
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            thread
                .spawn_scoped(scope, compile)?
                .join()
                .map_err(|_| brief("the schema's compiler failed"))
        })?;
        match matcher.get_error() {
            Some(error) => bail!("cannot use the schema: {}", brief(error)),
            None => Ok(Grammar { matcher, tokenizer: self.clone() }),
        }
    }
}

impl Grammar {
    /// For one answer of a model with this vocabulary.
    pub(crate) fn follower(&self, vocab: usize, end_tokens: &[u32]) -> Follower {
        let end_tokens = end_tokens.iter().copied().filter(|&end| (end as usize) < vocab).collect();
        // The copy shares no tables, which grow with use, and no failure.
        let matcher = self.matcher.deep_clone();
        Follower {
            grammar: self.clone(),
            matcher,
            tokens: Vec::new(),
            bytewise_masks: 0,
            vocab,
            end_tokens,
        }
    }

    /// The tokens that close the thinking or complete the header which a prompt ends in, so that what
    /// follows them is the answer.
    pub(crate) fn way_to_answer(&self, prompt: &[u32]) -> Result<Vec<u32>> {
        let text = Thinking::after(prompt, &self.tokenizer).way_to_answer();
        self.tokenizer.vocabulary.encode(&text, None)
    }
}

/// Where one answer stands in its grammar.
///
/// A pattern's automaton is built as far as a mask needs it. Some patterns have so many states that a
/// mask of the whole vocabulary passes the limits. There the answer goes on in tokens of one byte, which
/// need only the next states. So a grammar that compiles is always followed, in bounded memory.
pub struct Follower {
    grammar: Grammar,
    matcher: Matcher,
    tokens: Vec<u32>,
    /// How many of the next masks allow single bytes alone.
    bytewise_masks: usize,
    vocab: usize,
    end_tokens: Vec<u32>,
}

impl Follower {
    /// Takes the answer's next token, and returns whether nothing can follow it.
    pub fn advance(&mut self, token: u32) -> Result<bool> {
        self.tokens.push(token);
        if self.matcher.consume_token(token).is_err() {
            self.start_over()?;
        }
        Ok(self.matcher.is_stopped())
    }

    /// A bit for each token that may come next.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let end = self.grammar.tokenizer.vocab_size() as u32;
        let mut mask = match self.whole_mask()? {
            Some(mask) => mask,
            None => self.bytewise_mask(end)?,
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

    /// `None` if that costs too much.
    fn whole_mask(&mut self) -> Result<Option<SimpleVob>> {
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
        let tokens = self.matcher.tok_env().map_err(brief)?;
        let mut mask = tokens.tok_trie().alloc_token_set();
        for token in (0..=u8::MAX).filter_map(|byte| tokens.tok_trie().token_id(&[byte])) {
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
