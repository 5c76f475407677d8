//! A running job as one stream of updates, in no API's terms.

use super::Shared;
use super::failure::{Failure, Result};
use super::job::{Echo, Input, Job, Prompt};
use super::scoring::{Scored, Scorer};
use crate::engine::{EngineError, Event, Finish, Generation, Request};
use crate::kernel::call::without_backtrace;
use crate::text::{Delta, Grammar, ReplyReader, ReplyRules, Tokenizer};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use std::{sync::Arc, time::Instant};
use tokio::sync::OwnedSemaphorePermit;

/// What one token adds to a choice.
#[derive(Default)]
pub struct Update {
    pub deltas: Vec<Delta>,
    /// If log-probabilities are wanted.
    pub tokens: Vec<Scored>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Finished,
    StopString(String),
    /// Also whenever a call is cut short.
    Length,
    Calls,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// Of the prompts' tokens.
    pub cached: usize,
    pub generated: usize,
    /// Of the generated tokens.
    pub thinking: usize,
}

/// An event, with its choice and the tokens of its prompt that were cached.
type Arrival = (usize, std::result::Result<Event, EngineError>, usize);

/// Dropping it, as the server does when a client goes, cancels its generations.
pub struct Updates {
    pub server: Arc<Shared>,
    events: SelectAll<BoxStream<'static, Arrival>>,
    choices: Vec<Choice>,
    pub usage: Usage,
    arrived: Instant,
    /// Its places in the queue.
    pub places: OwnedSemaphorePermit,
}

struct Choice {
    reader: Option<ReplyReader>,
    scorer: Option<Scorer>,
    /// Until it has been sent.
    echoed: Option<Arc<Prompt>>,
    is_only_echo: bool,
    /// Usage counts each prompt once, with its first choice's first token.
    counts_cache: bool,
    has_calls: bool,
}

enum Rules {
    Chat(Box<ReplyRules>),
    Completions(Option<Box<Grammar>>),
}

impl Rules {
    fn of(Job { order, prompts, .. }: &Job, tokenizer: &Tokenizer) -> Result<Self> {
        let (rules, field) = match &order.input {
            Input::Chat { conversation, fields: [_, field] } => {
                let rules = tokenizer
                    .reply_rules(conversation, &prompts[0].tokens)
                    .map(Box::new)
                    .map(Self::Chat);
                (rules, if conversation.has_schema() { field } else { "tools" })
            }
            Input::Completions { schema, .. } => {
                let grammar =
                    schema.as_ref().map(|schema| tokenizer.json_grammar(schema).map(Box::new));
                (grammar.transpose().map(Self::Completions), "response_format")
            }
        };
        rules.map_err(|error| Failure::of_field(field, without_backtrace(error)))
    }

    fn apply(&self, request: Request) -> (Request, Option<ReplyReader>) {
        match self {
            Self::Chat(rules) => {
                let mut reader = rules.reader();
                reader.vary_ids(rand::random());
                (request.reply(rules), Some(reader))
            }
            Self::Completions(grammar) => (
                grammar.as_deref().cloned().into_iter().fold(request.chat(false), Request::grammar),
                None,
            ),
        }
    }
}

impl Updates {
    /// Compiles the job's grammar, and submits its choices.
    pub fn start(
        server: Arc<Shared>,
        job: Job,
        places: OwnedSemaphorePermit,
        arrived: Instant,
    ) -> Result<Self> {
        let (rules, Job { order, prompts, .. }) = (Rules::of(&job, &server.tokenizer)?, job);
        let (mut events, mut choices, mut usage, echo) =
            (SelectAll::new(), Vec::new(), Usage::default(), order.echo());
        for prompt in prompts.into_iter().map(Arc::new) {
            usage.prompt += prompt.tokens.len();
            for number in 0..order.n as u64 {
                let seed =
                    order.settings.seed.map_or_else(rand::random, |seed| seed.wrapping_add(number));
                let request =
                    (order.settings.request(prompt.tokens.clone(), seed, &server.config.defaults))
                        .salt(order.salt.as_str())
                        .prompt_logprobs(order.has_logprobs && echo != Echo::No)
                        .prompt_top_logprobs(order.settings.top_logprobs);
                let ((request, reader), index) = (rules.apply(request), choices.len());
                let next = move |mut generation: Generation| async move {
                    Some((
                        (index, generation.recv().await?, generation.cached_tokens()),
                        generation,
                    ))
                };
                events.push(stream::unfold(server.model.engine()?.submit(request)?, next).boxed());
                server.metrics.answers.inc();
                choices.push(Choice {
                    reader,
                    scorer: order.has_logprobs.then(|| Scorer::after(&prompt.text)),
                    echoed: (echo != Echo::No).then(|| prompt.clone()),
                    is_only_echo: echo == Echo::Only,
                    counts_cache: number == 0,
                    has_calls: false,
                });
            }
        }
        Ok(Self { server, events, choices, usage, arrived, places })
    }

    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    /// The next token of any choice, and which choice that is.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        let Some((index, event, cached)) = self.events.next().await else { return Ok(None) };
        let (mut event, choice, tokenizer) =
            (event?, &mut self.choices[index], &self.server.tokenizer);
        self.usage.cached += if std::mem::take(&mut choice.counts_cache) { cached } else { 0 };
        let mut update = choice.echo(&mut event, tokenizer);
        if choice.is_only_echo {
            return Ok(Some((index, Update { ending: Some(Ending::Length), ..update })));
        }
        if self.usage.generated == 0 {
            self.server.metrics.count_first_token(self.arrived.elapsed());
        }
        choice.read(event, tokenizer, &mut update);
        self.usage.generated += 1;
        self.usage.thinking += usize::from(matches!(update.deltas[..], [Delta::Thinking(_)]));
        Ok(Some((index, update)))
    }
}

impl Choice {
    /// The prompt, if it is still to be sent.
    fn echo(&mut self, first: &mut Event, tokenizer: &Tokenizer) -> Update {
        let Some(prompt) = self.echoed.take() else { return Update::default() };
        let logprobs = [None].into_iter().chain(first.prompt_logprobs.iter().copied().map(Some));
        let (mut scorer, mut tops) =
            (Scorer::after(""), [Vec::new()].into_iter().chain(first.prompt_top.drain(..)));
        let scored = prompt.tokens.iter().zip(logprobs).filter(|_| self.scorer.is_some());
        let tokens = scored.map(|(&token, logprob)| {
            scorer.score(token, logprob, tops.next().unwrap_or_default(), tokenizer)
        });
        Update {
            deltas: vec![Delta::Text(prompt.text.clone())],
            tokens: tokens.collect(),
            ending: None,
        }
    }

    fn read(
        &mut self,
        Event { token, logprob, text, top, finish, stop, .. }: Event,
        tokenizer: &Tokenizer,
        update: &mut Update,
    ) {
        match &mut self.reader {
            Some(reader) => update.deltas.extend(reader.push(&text, finish.is_some())),
            None => update.deltas.push(Delta::Text(text)),
        }
        self.has_calls |= update.deltas.iter().any(|delta| matches!(delta, Delta::Call(_)));
        let scorer = self.scorer.as_mut().filter(|_| finish != Some(Finish::EndToken));
        update
            .tokens
            .extend(scorer.map(|scorer| scorer.score(token, Some(logprob), top, tokenizer)));
        update.ending = finish.map(|why| match stop {
            _ if why == Finish::Length
                || self.reader.as_ref().is_some_and(ReplyReader::has_cut_call) =>
            {
                Ending::Length
            }
            _ if self.has_calls => Ending::Calls,
            Some(stop) => Ending::StopString(stop),
            None => Ending::Finished,
        });
    }
}
