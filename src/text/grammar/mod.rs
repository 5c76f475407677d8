//! Answers that follow a JSON schema or call declared tools, by llguidance.

mod arguments;
mod follower;
mod json_schema;
mod lark;
mod reply;

pub use follower::Follower;

use super::{Conversation, ReplyReader, Thinking, Tokenizer};
use candle_core::{Error, Result, bail};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// The compiler recurses along references, of which a schema can chain thousands.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Enough for the parser to follow an object whose properties are all optional.
const MAX_ITEMS_IN_ROW: usize = 100 * json_schema::MAX_PROPERTIES;
const MAX_ITEMS_IN_MASK: usize = 1000 * json_schema::MAX_PROPERTIES;
/// The states of its patterns that one answer may hold, at up to 2 kB each.
const MAX_LEXER_STATES: usize = 10_000;
/// Compiling takes milliseconds, and a client sends the same tools or schema with every request.
const KEPT_GRAMMARS: usize = 4;

/// The texts that an answer may be, for [`Request::grammar`](crate::engine::Request::grammar).
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    factory: Arc<Factory>,
    /// It spells each token as the grammar reads it.
    pub(crate) tokenizer: Tokenizer,
    /// If the grammar is of a whole reply, with its thinking.
    reader: Option<ReplyReader>,
    has_schema: bool,
    thinking_budget: Option<usize>,
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

/// Some of llguidance's messages quote much of the schema between their first and last lines. Those of a Lark
/// grammar also have a place in it and its numbered lines, which no user has seen.
fn brief(error: impl ToString) -> Error {
    let text = error.to_string();
    let text = text
        .strip_prefix("at ")
        .and_then(|rest| rest.split_once("): "))
        .map_or(&*text, |(_, rest)| rest);
    let is_source = |line: &&str| {
        line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
    };
    let mut lines = text
        .lines()
        .take_while(|line| !is_source(line))
        .map(|line| line.chars().take(200).collect::<String>());
    Error::Msg(Vec::from_iter(lines.next().into_iter().chain(lines.last())).join(" "))
}

/// What all grammars of a vocabulary share.
struct Factory {
    parsers: ParserFactory,
    /// The tokens that may follow a whole character.
    any_text: SimpleVob,
    spoken: Arc<[u32]>,
    /// The latest grammars, each with its source. Nothing has advanced them.
    kept: Mutex<VecDeque<(String, Matcher)>>,
}

/// Each is made at its first use. In the second, the markers of calls have text.
#[derive(Default)]
pub struct Factories([OnceLock<std::result::Result<Arc<Factory>, String>>; 2]);

impl Factory {
    fn new(tokenizer: &Tokenizer) -> Result<Self> {
        // The grammar's end token is the id just past the vocabulary, and stands for all of a model's
        // end tokens.
        let end = tokenizer.vocab_size() as u32;
        let text = |token| {
            tokenizer.spell(token, false).filter(|_| !tokenizer.end_tokens().contains(&token))
        };
        let mut words: Vec<_> = (0..end).map(|token| text(token).unwrap_or_default()).collect();
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
        let mut any_text = trie.alloc_token_set();
        for (token, word) in words.iter().enumerate().filter(|(_, word)| !word.is_empty()) {
            any_text
                .set(token, !str::from_utf8(word).is_err_and(|error| error.error_len().is_some()));
        }
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut parsers = ParserFactory::new_simple(&tokens).map_err(brief)?;
        let limits = parsers.quiet().limits_mut();
        limits.verbose_errors = false;
        (limits.max_items_in_row, limits.step_max_items) = (MAX_ITEMS_IN_ROW, MAX_ITEMS_IN_MASK);
        limits.max_lexer_states = MAX_LEXER_STATES;
        Ok(Self { parsers, any_text, spoken: tokenizer.spoken.clone(), kept: Mutex::default() })
    }

    fn compile(&self, grammar: TopLevelGrammar) -> Result<Matcher> {
        let source = serde_json::to_string(&grammar).map_err(brief)?;
        let kept = || self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, matcher)) = kept().iter().find(|(earlier, _)| *earlier == source) {
            return Ok(matcher.deep_clone());
        }
        let matcher = Matcher::new(self.parsers.create_parser(grammar));
        let mut kept = kept();
        if !matcher.is_error() && kept.iter().all(|(earlier, _)| *earlier != source) {
            kept.truncate(KEPT_GRAMMARS - 1);
            kept.push_front((source, matcher.deep_clone()));
        }
        Ok(matcher)
    }

    fn trie(&self) -> &TokTrie {
        self.parsers.tok_env().tok_trie()
    }
}

impl Tokenizer {
    /// Compiles the text of a JSON schema, of up to 64 KiB and 1,000 properties.
    /// A keyword that can't be enforced is an error.
    ///
    /// An answer is then one line of JSON, with an object's properties in the schema's order.
    pub fn json_grammar(&self, schema: &str) -> Result<Grammar> {
        let schema = json_schema::parse(schema)?;
        self.compile(None, "the schema", || Ok(TopLevelGrammar::from_json_schema(schema)))
    }

    /// For the reply that `reader` is about to read, with any text that it continues.
    pub(super) fn reply_grammar(
        &self,
        conversation: &Conversation,
        reader: &ReplyReader,
    ) -> Result<Grammar> {
        let schema = conversation.schema.as_deref().map(json_schema::parse).transpose()?;
        let what = match (&schema, &reader.calls) {
            (Some(_), None) => "the schema",
            (Some(_), Some(_)) => "the schema or the tools",
            (None, _) => "the tools",
        };
        let source = || {
            Ok(TopLevelGrammar::from_lark(reply::source(
                conversation,
                schema,
                reader,
                &self.template()?.source,
            )?))
        };
        let mut grammar = self.compile(Some(reader.clone()), what, source)?;
        grammar.has_schema = conversation.schema.is_some();
        grammar.thinking_budget = conversation.thinking_budget;
        let continued = conversation.continued().unwrap_or_default();
        let begun = grammar.factory.trie().greedy_tokenize(continued.as_bytes());
        if grammar.matcher.consume_tokens(&begun).is_err() || grammar.matcher.is_stopped() {
            bail!("the last message cannot be continued within {what}");
        }
        grammar.reader.iter_mut().for_each(|reader| drop(reader.push(continued, false)));
        Ok(grammar)
    }

    fn compile(
        &self,
        reader: Option<ReplyReader>,
        what: &str,
        source: impl FnOnce() -> Result<TopLevelGrammar> + Send,
    ) -> Result<Grammar> {
        let format =
            reader.as_ref().and_then(|reader| reader.calls.as_ref()).map(|calls| &calls.format);
        let make = || {
            let is_marker = |&&token: &&u32| {
                let text = self.marker_text(token).filter(|_| !self.end_tokens().contains(&token));
                text.zip(format)
                    .is_some_and(|(text, format)| !text.is_empty() && format.has_marker(&text))
            };
            let spoken = self.vocabulary.silent.iter().filter(is_marker).copied().collect();
            Factory::new(&Self { spoken, ..self.clone() })
                .map(Arc::new)
                .map_err(|error| error.to_string())
        };
        let factory = self.grammars.0[usize::from(format.is_some())]
            .get_or_init(make)
            .clone()
            .map_err(brief)?;
        let compile = || factory.compile(source()?);
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            thread
                .spawn_scoped(scope, compile)?
                .join()
                .map_err(|_| brief("the schema's compiler failed"))?
        })?;
        match matcher.get_error() {
            Some(error) => bail!("cannot use {what}: {}", brief(error)),
            None => {
                let tokenizer = Self { spoken: factory.spoken.clone(), ..self.clone() };
                Ok(Grammar {
                    matcher,
                    factory,
                    tokenizer,
                    reader,
                    has_schema: true,
                    thinking_budget: None,
                })
            }
        }
    }
}

impl Grammar {
    /// The tokens that close the thinking or complete the header which a prompt ends in, if the grammar is
    /// of the answer alone.
    pub(crate) fn way_to_answer(&self, prompt: &[u32]) -> Result<Vec<u32>> {
        let thinking = self.reader.is_none().then(|| Thinking::after(prompt, &self.tokenizer));
        self.tokenizer
            .vocabulary
            .encode(&thinking.map(|own| own.way_to_answer()).unwrap_or_default(), None)
    }
}
