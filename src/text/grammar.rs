//! Answers that follow a JSON schema, by llguidance.

use super::{Tokenizer, vocabulary::Vocabulary};
use candle_core::{Error, Result, bail};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};
use serde_json::{Value, json};
use std::sync::Arc;

const MAX_SCHEMA_BYTES: usize = 64 << 10;
/// A step takes time with the square of an object's optional ones, and every request waits for it.
const MAX_PROPERTIES: usize = 1000;
/// The compiler recurses along references, of which a schema of that size can chain thousands.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// The texts that an answer may be, for [`Request::grammar`](crate::engine::Request::grammar).
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    /// One past the vocabulary. It stands for all of a model's end tokens.
    end: u32,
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
    let end = vocabulary.size as u32;
    let text =
        |token| vocabulary.spell(token, false).filter(|_| !vocabulary.end_tokens.contains(&token));
    let mut words: Vec<_> = (0..end).map(|token| text(token).unwrap_or_default()).collect();
    words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
    factory.quiet().limits_mut().verbose_errors = false;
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
        // Free to write white space, a small model may write nothing else.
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
            None => Ok(Grammar { matcher, end: self.vocabulary.size as u32 }),
        }
    }
}

impl Grammar {
    /// A copy that shares no tables, which grow with use, and no failure.
    pub(crate) fn for_one_answer(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), end: self.end }
    }

    /// Takes the answer's next token, and returns whether nothing can follow it.
    pub(crate) fn advance(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(brief)?;
        Ok(self.matcher.is_stopped())
    }

    /// A bit for each of `vocab` tokens that may come next.
    pub(crate) fn mask(&mut self, vocab: usize, end_tokens: &[u32]) -> Result<Vec<u32>> {
        let mut mask = self.matcher.compute_mask().map_err(|error| {
            Error::Msg(format!("it allows no next token, or is too complex ({})", brief(error)))
        })?;
        let may_end = mask.is_allowed(self.end);
        mask.disallow_token(self.end);
        mask.resize(mask.len().max(vocab));
        (vocab..mask.len()).for_each(|token| mask.set(token, false));
        end_tokens
            .iter()
            .filter(|&&token| (token as usize) < vocab)
            .for_each(|&token| mask.set(token as usize, may_end));
        Ok(mask.as_slice()[..vocab.div_ceil(32)].to_vec())
    }
}
