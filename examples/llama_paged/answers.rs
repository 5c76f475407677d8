//! Answers one prompt as a stream, or a batch of them in order.

use crate::args::Args;
use crate::common::messages::{note, with_remedy};
use crate::line::{Asked, Keys};
use crate::record::{Record, with_own_keys};
use crate::terminal::{self, show};
use crate::{prompts::Prompt, spool::Spool};
use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_fused::engine::{Engine, Generation, Request};
use candle_fused::text::{ReplyReader, Tokenizer};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use std::collections::{BTreeSet, BinaryHeap};
use std::{cmp::Reverse, time::Instant};

/// A batch goes to the engine in waves, each of which ends before the next begins. That bounds the memory,
/// and unlike topping the queue up, it keeps the steps from depending on timing.
const WAVE_PROMPTS: usize = 4096;
/// The most tokens that a wave's sequences may come to hold, with each alternative of `top_logprobs`.
const WAVE_TOKENS: usize = 8 << 20;
/// A grammar takes about as much memory as this many.
const GRAMMAR_TOKENS: usize = 16 << 10;
/// And the embedding of one of an image's tokens as this many.
const IMAGE_TOKEN_TOKENS: usize = 64;
/// The most of the user's own keys that are named on stderr.
const NAMED_KEYS: usize = 20;

#[derive(serde::Serialize, serde::Deserialize)]
struct Job {
    prompt: Prompt,
    /// Or why the prompt is refused.
    tokens: Result<Vec<u32>, String>,
}

/// A job in a wave.
struct Started {
    origin: String,
    own_keys: Keys,
    tokens: Vec<u32>,
    max_tokens: usize,
    request: Result<Request>,
    reader: Option<ReplyReader>,
}

pub struct Batch<'a> {
    args: &'a Args,
    jobs: Spool<Job>,
    tokenizer: Option<Tokenizer>,
    context: usize,
    /// The most tokens that each of the longest sequences can come to hold.
    longest: BinaryHeap<Reverse<usize>>,
}

impl<'a> Batch<'a> {
    /// Tokenizes every prompt, as their lengths decide the size of the cache.
    pub fn new(
        args: &'a Args,
        prompts: Spool<Prompt>,
        tokenizer: Result<Tokenizer>,
        context: usize,
    ) -> Result<Self> {
        let (mut jobs, mut longest, mut own_keys) =
            (Spool::new(), BinaryHeap::new(), BTreeSet::new());
        let is_alone = prompts.len() == 1;
        for prompt in prompts.into_items()? {
            let prompt = prompt?;
            let (keys, asked) = Asked::read(args, prompt.line.clone());
            let room = NAMED_KEYS - own_keys.len();
            own_keys
                .extend(keys.into_iter().map(|(key, _)| key).filter(|key| key != "id").take(room));
            if let Err(error) = &tokenizer {
                ensure!(!asked.as_ref().is_ok_and(Asked::needs_tokenizer), "{error:#}");
            }
            let tokens = asked.and_then(|asked| {
                ensure!(prompt.line["prompt"] != "", "the prompt is empty");
                let tokens = asked.tokens(tokenizer.as_ref().ok(), context)?;
                longest.push(Reverse(longest_sequence(&asked, &tokens, context)));
                Ok(tokens)
            });
            if longest.len() > crate::common::launch::MAX_SEQUENCES {
                longest.pop();
            }
            // There is no need to load the weights to say so.
            if let (true, Err(error)) = (is_alone, &tokens) {
                bail!("{}: {}", prompt.origin, with_remedy(error));
            }
            jobs.push(&Job { prompt, tokens: tokens.map_err(|error| with_remedy(&error)) })?;
        }
        if !own_keys.is_empty() {
            note(format_args!(
                "These keys are no settings, so they count as your own data: {own_keys:?}"
            ));
        }
        Ok(Self { args, jobs, tokenizer: tokenizer.ok(), context, longest })
    }

    pub fn lengths(&self) -> Vec<usize> {
        self.longest.iter().map(|&Reverse(len)| len).collect()
    }

    pub fn run(self, engine: &Engine) -> Result<()> {
        let (Self { args, jobs, tokenizer, context, .. }, start) = (self, Instant::now());
        let count = jobs.len();
        let mut jobs = jobs.into_items()?.enumerate();
        if count == 1 && tokenizer.is_some() && !args.json {
            let job = next_wave(args, &mut jobs, tokenizer.as_ref(), context)?.remove(0);
            let generation =
                job.request.and_then(|request| Ok(engine.submit(request)?)).context(job.origin)?;
            let (_, first_token) =
                terminal::stream(generation, job.reader, job.max_tokens, || false)?;
            terminal::report(engine, first_token);
            return Ok(());
        }

        let style = ProgressStyle::with_template(
            "{wide_bar} {pos}/{len} prompts, {msg} tokens, {eta} left",
        )?;
        let bar =
            ProgressBar::new(count as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let (mut refused, mut cut, mut cut_thinking, mut first_token) = (0, 0, 0, None);
        while let wave = next_wave(args, &mut jobs, tokenizer.as_ref(), context)?
            && !wave.is_empty()
        {
            for (job, generation) in submit(engine, wave) {
                let record = Record::collect(
                    job.tokens,
                    generation,
                    tokenizer.is_some(),
                    job.reader,
                    || {
                        first_token.get_or_insert_with(|| start.elapsed());
                        if !bar.is_hidden() {
                            let stats = engine.stats();
                            bar.set_position(stats.ended_requests as u64);
                            bar.set_message(stats.generated_tokens.to_string());
                        }
                    },
                );
                let record = record.context(job.origin.clone())?;
                if let Some(error) = &record.error {
                    bar.suspend(|| note(format_args!("{} is refused: {error}", job.origin)));
                    refused += 1;
                }
                cut += usize::from(record.is_cut());
                cut_thinking += usize::from(record.is_cut() && record.only_thinks());
                bar.suspend(|| record.print(&job.origin, job.own_keys, args.json))?;
            }
        }
        drop(bar);
        if cut > 0 {
            let thinking = format!(", {cut_thinking} of them while the model was still thinking");
            let thinking = if cut_thinking > 0 { &*thinking } else { "" };
            note(format_args!(
                "warning: {cut} of {count} answers were cut at --max-tokens or the context's end{thinking}"
            ));
        }
        ensure!(refused == 0, "{refused} of {count} prompts were refused");
        terminal::report(engine, first_token);
        Ok(())
    }
}

/// The most tokens that it can come to hold. Its last is never stored.
fn longest_sequence(asked: &Asked, prompt: &[u32], context: usize) -> usize {
    prompt.len().saturating_add(asked.settings.max_tokens.unwrap_or(1) - 1).clamp(1, context)
}

fn next_wave(
    args: &Args,
    jobs: &mut impl Iterator<Item = (usize, Result<Job>)>,
    tokenizer: Option<&Tokenizer>,
    context: usize,
) -> Result<Vec<Started>> {
    let (mut wave, mut held) = (Vec::new(), 0);
    while wave.len() < WAVE_PROMPTS
        && held < WAVE_TOKENS
        && let Some((index, job)) = jobs.next()
    {
        let Job { prompt: Prompt { origin, line }, tokens } = job?;
        let (own_keys, asked) = Asked::read(args, line);
        let max_tokens = asked.as_ref().map_or(0, |asked| asked.settings.max_tokens.unwrap_or(0));
        let request = tokens.clone().map_err(|error| anyhow!(error)).and_then(|tokens| {
            let asked = asked?;
            let alternatives = asked.settings.top_logprobs.min(100);
            held += longest_sequence(&asked, &tokens, context) * (1 + alternatives);
            held += if asked.has_grammar() { GRAMMAR_TOKENS } else { 0 };
            held += if asked.has_images() { tokens.len() * IMAGE_TOKEN_TOKENS } else { 0 };
            asked.request(args, &tokens, index, tokenizer)
        });
        let reader = request.as_ref().ok().and_then(|(_, reader)| reader.clone());
        wave.push(Started {
            origin,
            own_keys,
            tokens: tokens.unwrap_or_default(),
            max_tokens,
            request: request.map(|(request, _)| request),
            reader,
        });
    }
    Ok(wave)
}

fn submit(engine: &Engine, wave: Vec<Started>) -> Vec<(Started, Result<Generation>)> {
    let requests = wave.iter().flat_map(|job| &job.request).cloned();
    let mut submitted = engine.submit_all(requests).into_iter();
    let mut generation = |job: &Started| match &job.request {
        Ok(_) => Ok(submitted.next().context("a request was lost")??),
        Err(error) => Err(anyhow!("{error:#}")),
    };
    wave.into_iter()
        .map(|job| (generation(&job), job))
        .map(|(generation, job)| (job, generation))
        .collect()
}

/// For `--tokenize`.
pub fn print_tokens(args: &Args, prompts: Spool<Prompt>, tokenizer: &Tokenizer) -> Result<()> {
    let (count, mut refused) = (prompts.len(), 0);
    for prompt in prompts.into_items()? {
        let Prompt { origin, line } = prompt?;
        let (own_keys, asked) = Asked::read(args, line);
        let line = match asked.and_then(|asked| asked.tokens(Some(tokenizer), usize::MAX)) {
            Ok(tokens) => json!({ "prompt_tokens": tokens }),
            Err(error) => {
                let error = with_remedy(&error);
                note(format_args!("{origin} is refused: {error}"));
                refused += 1;
                json!({ "prompt_tokens": [], "error": error })
            }
        };
        show(&with_own_keys(&line, own_keys)?)?;
    }
    ensure!(refused == 0, "{refused} of {count} prompts were refused");
    Ok(())
}
