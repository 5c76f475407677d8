//! Answers one prompt as a stream, or a batch of them in order.

use crate::args::Args;
use crate::common::messages::{note, with_remedy};
use crate::prompts::{Asked, Prompt};
use crate::terminal::{self, show};
use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_fused::engine::{Engine, EngineError, Finish, Generation, Request};
use candle_fused::text::{Thinking, Tokenizer};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use std::time::Instant;

/// A line of `--json`.
#[derive(Default, serde::Serialize)]
struct Answer {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    text: Option<String>,
    finish_reason: &'static str,
    /// The keys that only some lines have.
    #[serde(flatten)]
    more: serde_json::Map<String, Value>,
}

struct Job {
    origin: String,
    id: Option<Value>,
    tokens: Vec<u32>,
    /// With the most tokens that its sequence can come to hold.
    request: Result<(Request, usize)>,
}

impl Answer {
    fn refused(mut self, error: impl ToString) -> Self {
        self.more.insert("error".into(), error.to_string().into());
        Self { finish_reason: "refused", ..self }
    }
}

pub struct Batch<'a> {
    args: &'a Args,
    jobs: Vec<Job>,
    tokenizer: Option<Tokenizer>,
}

impl<'a> Batch<'a> {
    pub fn new(
        args: &'a Args,
        prompts: Vec<Prompt>,
        tokenizer: Result<Tokenizer>,
        context: usize,
    ) -> Result<Self> {
        let needed =
            prompts.iter().any(|prompt| prompt.asked.as_ref().is_ok_and(Asked::needs_tokenizer));
        let tokenizer = if needed { Some(tokenizer?) } else { tokenizer.ok() };
        let job = |(index, Prompt { origin, id, asked })| {
            let mut tokens = Vec::new();
            let request = asked.and_then(|asked: Asked| {
                ensure!(!asked.is_empty_text(), "the prompt is empty");
                tokens = asked.tokens(args, tokenizer.as_ref())?;
                let len = tokens.len();
                ensure!(
                    len <= context,
                    "the prompt has {len} tokens, more than the model's context of {context}"
                );
                let longest =
                    len.saturating_add(asked.settings.max_tokens.max(1) - 1).clamp(1, context);
                Ok((asked.settings.request(tokens.clone(), index), longest))
            });
            Job { origin, id, tokens, request }
        };
        let jobs: Vec<_> = prompts.into_iter().enumerate().map(job).collect();
        // There is no need to load the weights to say so.
        if let [Job { origin, request: Err(error), .. }] = &jobs[..] {
            bail!("{origin}: {error:#}");
        }
        Ok(Self { args, jobs, tokenizer })
    }

    pub fn lengths(&self) -> Vec<usize> {
        self.jobs.iter().flat_map(|job| &job.request).map(|&(_, len)| len).collect()
    }

    pub fn run(&self, engine: &Engine) -> Result<()> {
        let start = Instant::now();
        let requests =
            self.jobs.iter().flat_map(|job| &job.request).map(|(request, _)| request.clone());
        let mut submitted = engine.submit_all(requests).into_iter();
        let accept = |job: &Job| match &job.request {
            Ok(_) => Ok(submitted.next().context("a request was lost")??),
            Err(error) => Err(anyhow!("{error:#}")),
        };
        let mut generations: Vec<Result<Generation>> = self.jobs.iter().map(accept).collect();
        if let ([job], Some(tokenizer), false) = (&self.jobs[..], &self.tokenizer, self.args.json) {
            let generation = generations.remove(0).context(job.origin.clone())?;
            let (_, first_token) =
                terminal::stream(generation, Thinking::after(&job.tokens, tokenizer), || false)?;
            terminal::report(engine, first_token);
            return Ok(());
        }

        let (accepted, mut refused, mut first_token) =
            (generations.iter().flatten().count(), 0, None);
        let style = ProgressStyle::with_template(
            "{wide_bar} {pos}/{len} prompts, {msg} tokens, {eta} left",
        )?;
        let bar = ProgressBar::new(accepted as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        for (job, generation) in self.jobs.iter().zip(generations) {
            let answer = self.collect(job, generation, || {
                first_token.get_or_insert_with(|| start.elapsed());
                let stats = engine.stats();
                bar.set_position(stats.ended_requests as u64);
                bar.set_message(stats.generated_tokens.to_string());
            });
            let answer = answer.context(job.origin.clone())?;
            if let Some(error) = answer.more.get("error").and_then(Value::as_str) {
                bar.suspend(|| {
                    note(format_args!("{} is refused: {}", job.origin, with_remedy(error)))
                });
                refused += 1;
            }
            bar.suspend(|| self.print(job, answer))?;
        }
        drop(bar);
        ensure!(refused == 0, "{refused} of {} prompts were refused", self.jobs.len());
        terminal::report(engine, first_token);
        Ok(())
    }

    fn collect(
        &self,
        job: &Job,
        generation: Result<Generation>,
        mut on_token: impl FnMut(),
    ) -> Result<Answer> {
        let text = self.tokenizer.as_ref().map(|_| String::new());
        let mut answer = Answer {
            id: job.id.clone(),
            prompt_tokens: job.tokens.clone(),
            text,
            ..Answer::default()
        };
        let generation = match generation {
            Ok(generation) => generation,
            Err(error) => return Ok(answer.refused(error)),
        };
        let mut top = Vec::new();
        for event in generation {
            let event = match event {
                Err(error @ EngineError::NotFinite) => return Ok(answer.refused(error)),
                event => event?,
            };
            on_token();
            answer.tokens.push(event.token);
            answer.logprobs.push(event.logprob);
            answer.text.iter_mut().for_each(|text| *text += &event.text);
            answer.finish_reason =
                if event.finish == Some(Finish::Length) { "length" } else { "stop" };
            if !event.top.is_empty() {
                let others = event
                    .top
                    .iter()
                    .map(|other| json!({ "token": other.token, "logprob": other.logprob }));
                top.push(Value::from_iter(others));
            }
            if !event.prompt_logprobs.is_empty() {
                answer.more.insert("prompt_logprobs".into(), event.prompt_logprobs.into());
            }
        }
        answer.more.extend((!top.is_empty()).then(|| ("top_logprobs".into(), top.into())));
        Ok(answer)
    }

    fn print(&self, job: &Job, mut answer: Answer) -> Result<()> {
        let split = |(text, tokenizer): (&String, _)| {
            Thinking::after(&job.tokens, tokenizer).push(text, true)
        };
        let parts = answer.text.as_ref().zip(self.tokenizer.as_ref()).map(split);
        if self.args.json {
            if let Some(parts) = parts.filter(|parts| Some(&parts.answer) != answer.text.as_ref()) {
                answer.more.extend([
                    ("thinking".into(), parts.thinking.into()),
                    ("answer".into(), parts.answer.into()),
                ]);
            }
            return Ok(show(&(serde_json::to_string(&answer)? + "\n"))?);
        }
        show(&format!("[{}]\n", job.origin))?;
        match parts {
            Some(parts) => terminal::show_parts(&parts)?,
            None => show(&format!("{:?}", answer.tokens))?,
        }
        Ok(show("\n\n")?)
    }
}

/// For `--tokenize`.
pub fn print_tokens(args: &Args, prompts: &[Prompt], tokenizer: &Tokenizer) -> Result<()> {
    let mut refused = 0;
    for Prompt { origin, id, asked } in prompts {
        let tokens = asked.as_ref().map_err(|error| anyhow!("{error:#}"));
        let mut line = match tokens.and_then(|asked| asked.tokens(args, Some(tokenizer))) {
            Ok(tokens) => json!({ "prompt_tokens": tokens }),
            Err(error) => {
                note(format_args!("{origin} is refused: {}", with_remedy(&error.to_string())));
                refused += 1;
                json!({ "prompt_tokens": [], "error": error.to_string() })
            }
        };
        id.iter().for_each(|id| line["id"] = id.clone());
        show(&format!("{line}\n"))?;
    }
    ensure!(refused == 0, "{refused} of {} prompts were refused", prompts.len());
    Ok(())
}
