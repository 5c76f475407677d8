//! Gathering the prompts, and turning them into tokens.

use crate::source::Source;
use crate::text::Message;
use crate::{args::Args, files::read_text};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::path::Path;

const DEFAULT_PROMPT: &str = "Explain in a few sentences why the sky is blue.";

pub struct Prompt {
    /// Where it came from, for messages.
    pub origin: String,
    content: Content,
}

enum Content {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
struct Line {
    prompt: Option<String>,
    prompt_tokens: Option<serde_json::Value>,
}

fn parse_json_line(line: &str) -> Result<Content> {
    ensure!(line.trim_start().starts_with('{'), "expected a JSON object");
    let parsed = serde_json::from_str(line).map_err(|error| {
        // serde counts lines within what it was given, which is always 1.
        anyhow::anyhow!("{}", error.to_string().replace(" line 1 ", " "))
    });
    Ok(match parsed? {
        Line { prompt: Some(text), .. } => Content::Text(text),
        Line { prompt_tokens: Some(ids), .. } => Content::Tokens(
            serde_json::from_value(ids).context("\"prompt_tokens\" must be a list of token ids")?,
        ),
        _ => bail!("expected \"prompt\" or \"prompt_tokens\""),
    })
}

fn read_file(path: &Path) -> Result<Vec<Prompt>> {
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"));
    let mut prompts = Vec::new();
    for (index, line) in
        read_text(path)?.lines().enumerate().filter(|(_, line)| !line.trim().is_empty())
    {
        let origin = format!("{}, line {}", path.display(), index + 1);
        let content = if is_json {
            parse_json_line(line).context(origin.clone())?
        } else {
            Content::Text(line.into())
        };
        prompts.push(Prompt { origin, content });
    }
    ensure!(!prompts.is_empty(), "{} holds no prompt", path.display());
    Ok(prompts)
}

/// Those of `--prompt`, then those of `--prompts`, or else the built-in one.
pub fn gather(args: &Args) -> Result<Vec<Prompt>> {
    let typed = |(index, text): (usize, &str)| Prompt {
        origin: format!("prompt {}", index + 1),
        content: Content::Text(text.into()),
    };
    let mut prompts: Vec<_> =
        args.prompt.iter().map(String::as_str).enumerate().map(typed).collect();
    match &args.prompts {
        Some(path) => prompts.extend(read_file(path)?),
        None if prompts.is_empty() && !args.chat => prompts.push(typed((0, DEFAULT_PROMPT))),
        None => {}
    }
    Ok(prompts)
}

impl Prompt {
    pub fn tokens(&self, source: &Source, raw: bool) -> Result<Vec<u32>> {
        let tokens = || {
            let tokens = match &self.content {
                Content::Tokens(tokens) => tokens.clone(),
                Content::Text(text) if text.is_empty() => Vec::new(),
                Content::Text(text) if raw => source.text()?.encode_raw(text)?,
                Content::Text(text) => source.text()?.encode_chat(&[Message::user(text)])?,
            };
            check_tokens(&tokens, source).map(|()| tokens)
        };
        tokens().context(self.origin.clone())
    }
}

pub fn check_tokens(tokens: &[u32], source: &Source) -> Result<()> {
    let (len, context, vocab) = (tokens.len(), source.context, source.config.vocab);
    ensure!(len > 0, "the prompt is empty");
    ensure!(
        len <= context,
        "the prompt has {len} tokens, more than the model's context of {context}"
    );
    match tokens.iter().find(|&&token| token as usize >= vocab) {
        Some(token) => bail!("token {token} is past the model's vocabulary of {vocab}"),
        None => Ok(()),
    }
}
