//! What the user sees: a streamed answer, a batch of them, or a conversation.

use crate::engine::{Engine, Finish, Generated, Throughput};
use crate::prompts::{Prompt, check_tokens};
use crate::text::Message;
use crate::{args::Args, source::Source};
use anyhow::{Error, Result, anyhow, bail};
use candle_fused::CacheError;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::{BufRead, Write, stderr, stdin, stdout};
use std::time::{Duration, Instant};

/// A line of `--json`.
#[derive(Default, serde::Serialize)]
struct Answer {
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    text: Option<String>,
    finish_reason: Option<&'static str>,
}

pub struct Session<'a> {
    pub args: &'a Args,
    pub source: &'a Source,
    pub engine: Engine<'a>,
    pub first_token: Option<Duration>,
}

/// A closed stderr is no reason to stop.
pub fn note(message: impl std::fmt::Display) {
    writeln!(stderr(), "{message}").ok();
}

impl Session<'_> {
    fn submit(&mut self, tag: usize, prompt: &[u32]) -> Result<()> {
        let max_tokens = self.source.room_after(prompt.len(), self.args.max_tokens);
        self.engine.submit(tag, prompt.to_vec(), max_tokens, self.args.sampling(tag)).map_err(|error| match error {
            CacheError::OutOfBlocks { needed, free } => {
                anyhow!("it needs up to {needed} blocks and the cache has {free}. Raise --num-blocks, or lower --max-tokens")
            }
            other => other.into(),
        })
    }

    fn step(&mut self, since: Instant) -> Result<Vec<Generated>> {
        let generated = self.engine.step()?;
        self.first_token = self.first_token.or((!generated.is_empty()).then(|| since.elapsed()));
        Ok(generated)
    }

    /// Prints the one submitted answer as it comes, never a part of a character.
    fn stream(&mut self) -> Result<String> {
        let (text, start) = (self.source.text()?, Instant::now());
        let (mut decoder, mut tokens, mut shown) =
            (text.tokenizer.decode_stream(true), Vec::new(), String::new());
        while !self.engine.scheduler.is_idle() {
            for Generated { sample, .. } in
                self.step(start)?.iter().filter(|new| new.finish != Some(Finish::EndToken))
            {
                tokens.push(sample.token);
                let piece = decoder.step(sample.token).map_err(Error::msg)?.unwrap_or_default();
                write!(stdout(), "{piece}")?;
                stdout().flush()?;
                shown += &piece;
            }
        }
        // The decoder holds back whatever follows a character that never ended.
        let whole = text.decode(&tokens)?;
        writeln!(
            stdout(),
            "{}",
            whole.strip_prefix(&shown).unwrap_or("").trim_end_matches(char::REPLACEMENT_CHARACTER)
        )?;
        Ok(whole)
    }

    pub fn answer(&mut self, prompts: &[Prompt], tokens: Vec<Vec<u32>>) -> Result<()> {
        if let ([prompt], false, Ok(_)) = (prompts, self.args.json, self.source.text()) {
            self.submit(0, &tokens[0]).map_err(|error| error.context(prompt.origin.clone()))?;
            return self.stream().map(drop);
        }
        let mut answers: Vec<_> = tokens
            .into_iter()
            .map(|prompt_tokens| Answer { prompt_tokens, ..Answer::default() })
            .collect();
        let mut refused = 0;
        for (tag, answer) in answers.iter_mut().enumerate() {
            if let Err(error) = self.submit(tag, &answer.prompt_tokens) {
                note(format_args!("{} is refused: {error}", prompts[tag].origin));
                (answer.finish_reason, refused) = (Some("refused"), refused + 1);
            }
        }

        let style = ProgressStyle::with_template(
            "{wide_bar} {pos}/{len} prompts, {msg} tokens, {eta} left",
        )?;
        let bar = ProgressBar::new((answers.len() - refused) as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let (start, mut printed, mut total) = (Instant::now(), 0, 0);
        while printed < answers.len() {
            if answers[printed].finish_reason.is_some() {
                bar.suspend(|| {
                    self.print(&prompts[printed], std::mem::take(&mut answers[printed]))
                })?;
                printed += 1;
                continue;
            }
            for Generated { tag, sample, finish } in self.step(start)? {
                answers[tag].tokens.push(sample.token);
                answers[tag].logprobs.push(sample.logprob);
                answers[tag].finish_reason =
                    finish.map(|finish| if finish == Finish::EndToken { "stop" } else { "length" });
                bar.inc(finish.is_some().into());
                total += 1;
            }
            bar.set_message(total.to_string());
        }
        if refused > 0 {
            bail!("{refused} of {} prompts didn't fit the cache", answers.len());
        }
        Ok(())
    }

    fn print(&self, prompt: &Prompt, mut answer: Answer) -> Result<()> {
        let spoken = &answer.tokens
            [..answer.tokens.len() - usize::from(answer.finish_reason == Some("stop"))];
        answer.text = self.source.text().ok().map(|text| text.decode(spoken)).transpose()?;
        let line = match &answer.text {
            _ if self.args.json => serde_json::to_string(&answer)?,
            Some(text) => format!("[{}]\n{text}\n", prompt.origin),
            None => format!("[{}]\n{:?}\n", prompt.origin, answer.tokens),
        };
        Ok(writeln!(stdout(), "{line}")?)
    }

    /// Every turn submits the whole conversation, and the cache recognises what it has seen.
    pub fn chat(&mut self) -> Result<()> {
        let (text, mut messages) = (self.source.text()?, Vec::new());
        text.encode_chat(&[Message::user("Hello")])?;
        note("Type a message. /clear starts over, and Ctrl-D ends.");
        loop {
            write!(stderr(), "> ").ok();
            let Some(line) = stdin().lock().split(b'\n').next().transpose()? else { return Ok(()) };
            // Some terminals leave part of a character behind when it is erased.
            let Ok(line) = String::from_utf8(line) else {
                note("That line is not UTF-8 text. Type it again.");
                continue;
            };
            match line.trim() {
                "" => continue,
                "/clear" => {
                    messages.clear();
                    continue;
                }
                line => messages.push(Message::user(line)),
            }
            let tokens = text.encode_chat(&messages)?;
            match check_tokens(&tokens, self.source)
                .and_then(|()| self.submit(messages.len() / 2, &tokens))
            {
                Ok(()) => messages.push(Message::assistant(self.stream()?)),
                Err(error) => {
                    note(format_args!("The conversation is too long, so /clear it: {error}"));
                    messages.pop();
                }
            }
        }
    }

    pub fn report(&self) {
        let Some(first_token) = self.first_token else { return };
        let rate = |Throughput { tokens, time }| {
            format!(
                "{tokens} tokens at {:.1} tokens/s",
                tokens as f64 / time.as_secs_f64().max(1e-9)
            )
        };
        let (usage, stats) = (self.engine.cache.usage(), self.engine.scheduler.stats());
        let mib = (usage.total_blocks * usage.block_bytes) as f64 / f64::from(1 << 20);
        note(format_args!("\nfirst token: {:.1} ms", first_token.as_secs_f64() * 1e3));
        note(format_args!(
            "prefill:     {}\ndecode:      {}",
            rate(self.engine.prefill),
            rate(self.engine.decode)
        ));
        note(format_args!(
            "cache:       peak {} of {} blocks ({mib:.1} MiB), {} tokens of prefix hits, {} preemptions",
            usage.peak_blocks, usage.total_blocks, stats.prefix_hit_tokens, stats.preemptions
        ));
    }
}
