//! Gathering the prompts, and turning them into tokens.

use crate::args::{Args, Settings};
use crate::input;
use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_fused::text::{Message, Tokenizer};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::io::{IsTerminal, stdin};
use std::{collections::BTreeMap, fs::File, path::Path};

const DEFAULT_PROMPT: &str = "Explain in a few sentences why the sky is blue.";
/// A key that has one of these words is some program's setting, whatever its value.
#[rustfmt::skip]
const SETTING_WORDS: [&str; 24] = [
    "bad", "bias", "chat", "dry", "format", "functions", "grammar", "guided", "image", "images", "logit", "lora",
    "max", "options", "parameters", "params", "penalty", "reasoning", "samplers", "schema", "stop", "suffix", "tool", "tools",
];

pub struct Prompt {
    /// Where it came from, for messages.
    pub origin: String,
    pub id: Option<Value>,
    /// A line that is at fault is refused alone.
    pub asked: Result<Asked>,
}

pub struct Asked {
    content: Content,
    system: Option<String>,
    pub settings: Settings,
}

enum Content {
    Text(String),
    Messages(Vec<Turn>),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Turn {
    role: String,
    content: String,
}

/// Those of `--prompt`, then those of `--prompts`. Failing both, what is piped, or the built-in one.
pub fn gather(args: &Args) -> Result<Vec<Prompt>> {
    let typed =
        (1..).zip(&args.prompt).map(|(n, text)| Prompt::text(args, format!("prompt {n}"), text));
    let mut prompts: Vec<_> = typed.collect();
    if let Some(path) = &args.prompts {
        prompts.extend(read_batch(args, path)?);
    } else if prompts.is_empty() && !args.chat {
        let piped =
            if stdin().is_terminal() { String::new() } else { input::read(stdin(), "stdin")? };
        prompts = match piped.trim_end_matches('\n') {
            _ if piped.is_empty() => vec![Prompt::text(args, "prompt 1".into(), DEFAULT_PROMPT)],
            text if input::has_json_prompts(text) => from_json(args, text, "stdin")?,
            text => vec![Prompt::text(args, "stdin".into(), text)],
        };
    }
    Ok(prompts)
}

fn read_batch(args: &Args, path: &Path) -> Result<Vec<Prompt>> {
    let name = if path == "-" { "stdin".into() } else { path.display().to_string() };
    let text = match path == "-" {
        true => input::read(stdin(), &name)?,
        false => {
            input::read(File::open(path).with_context(|| format!("cannot read {name}"))?, &name)?
        }
    };
    let is_json = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("json" | "jsonl" | "ndjson") => true,
        Some("") => input::has_json_prompts(&text) || input::is_json(&text),
        _ => input::has_json_prompts(&text),
    };
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let prompts = match is_json {
        true => from_json(args, &text, &name)?,
        false => {
            lines.map(|(n, line)| Prompt::text(args, format!("{name}, line {n}"), line)).collect()
        }
    };
    ensure!(!prompts.is_empty(), "{name} holds no prompt");
    Ok(prompts)
}

fn from_json(args: &Args, text: &str, name: &str) -> Result<Vec<Prompt>> {
    let prompt = |(origin, line)| match line {
        Value::Object(mut keys) => {
            Prompt { origin, id: keys.remove("id"), asked: Line(keys).asked(args) }
        }
        _ => Prompt { origin, id: None, asked: Err(anyhow!("expected a JSON object")) },
    };
    Ok(input::json_values(text, name)?.into_iter().map(prompt).collect())
}

/// Tells a setting that we lack from a line's own data, such as a label, an index or earlier output.
fn is_setting(key: &str, value: &Value) -> bool {
    let key = key.to_lowercase();
    match value {
        Value::Null => false,
        _ if matches!(key.rsplit('_').next(), Some("id" | "idx" | "index")) => false,
        Value::Number(_) | Value::Bool(_) => true,
        _ => key.split(['_', '-']).any(|word| SETTING_WORDS.contains(&word)),
    }
}

/// The keys of a line that are still to be read.
struct Line(Map<String, Value>);

impl Line {
    fn take<T: DeserializeOwned>(&mut self, key: &str, expected: &str) -> Result<Option<T>> {
        let value = self.0.remove(key).unwrap_or_default();
        serde_json::from_value(value).with_context(|| format!("\"{key}\" must be {expected}"))
    }

    fn asked(mut self, args: &Args) -> Result<Asked> {
        let messages =
            self.take("messages", "a list of objects with a role and a text as content")?;
        let content = match (self.take("prompt", "a text")?, messages) {
            (Some(_), Some(_)) => bail!("there is both a \"prompt\" and \"messages\""),
            (Some(text), _) => Content::Text(text),
            (_, Some(turns)) => Content::Messages(turns),
            _ => Content::Tokens(
                self.take("prompt_tokens", "a list of token ids")?
                    .context("expected \"prompt\", \"messages\" or \"prompt_tokens\"")?,
            ),
        };
        let system = self.take("system", "a text")?;
        let settings = self.settings(args.settings())?;
        if let Some((key, _)) = self.0.iter().find(|(key, value)| is_setting(key, value)) {
            bail!("the setting \"{key}\" is not supported");
        }
        Ok(Asked { content, system, settings })
    }

    fn settings(&mut self, flags: Settings) -> Result<Settings> {
        let (whole, real) = ("a whole number", "a number");
        if let Some(one @ Value::String(_)) = self.0.get_mut("stop") {
            *one = Value::Array(vec![one.take()]);
        }
        // Lists under these names are earlier output.
        let is_output = |key: &str, value: &Value| {
            ["top_logprobs", "prompt_logprobs"].contains(&key) && value.is_array()
        };
        self.0.retain(|key, value| !is_output(key, value));
        // They always come.
        self.0.retain(|key, value| key != "logprobs" || value != true);
        let repeat = self.take("repeat_penalty", real)?.or(self.take("repetition_penalty", real)?);
        let bias: Option<BTreeMap<u32, f32>> =
            self.take("logit_bias", "an object from token ids to numbers")?;
        Ok(Settings {
            max_tokens: self.take("max_tokens", whole)?.unwrap_or(flags.max_tokens),
            temperature: self.take("temperature", real)?.or(flags.temperature),
            top_k: self.take("top_k", whole)?.or(flags.top_k),
            top_p: self.take("top_p", real)?.or(flags.top_p),
            min_p: self.take("min_p", real)?.or(flags.min_p),
            own_seed: self.take("seed", whole)?,
            repeat_penalty: repeat.unwrap_or(flags.repeat_penalty),
            frequency_penalty: self
                .take("frequency_penalty", real)?
                .unwrap_or(flags.frequency_penalty),
            presence_penalty: self
                .take("presence_penalty", real)?
                .unwrap_or(flags.presence_penalty),
            stop: self.take("stop", "a text, or a list of them")?.unwrap_or(flags.stop),
            logit_bias: bias.unwrap_or_default(),
            allowed_tokens: self.take("allowed_tokens", "a list of token ids")?,
            top_logprobs: self.take("top_logprobs", whole)?.unwrap_or(0),
            prompt_logprobs: self.take("prompt_logprobs", "true or false")?.unwrap_or(false),
            first_seed: flags.first_seed,
        })
    }
}

impl Prompt {
    fn text(args: &Args, origin: String, text: &str) -> Self {
        let asked =
            Asked { content: Content::Text(text.into()), system: None, settings: args.settings() };
        Self { origin, id: None, asked: Ok(asked) }
    }
}

impl Asked {
    pub fn needs_tokenizer(&self) -> bool {
        !matches!(self.content, Content::Tokens(_)) || !self.settings.stop.is_empty()
    }

    pub fn is_empty_text(&self) -> bool {
        matches!(&self.content, Content::Text(text) if text.is_empty())
    }

    pub fn tokens(&self, args: &Args, tokenizer: Option<&Tokenizer>) -> Result<Vec<u32>> {
        let (tokenizer, system) = (
            tokenizer.context("there is no tokenizer"),
            self.system.as_ref().or(args.system.as_ref()),
        );
        let (turns, has_system) = match &self.content {
            Content::Messages(turns) => (
                turns.iter().map(|turn| Message::new(&turn.role, &turn.content)).collect(),
                turns.first().context("\"messages\" is empty")?.role == "system",
            ),
            Content::Text(text) if !args.raw => (vec![Message::user(text)], false),
            _ if system.is_some() => {
                bail!("a system message needs the chat template, which this prompt skips")
            }
            Content::Text(text) => return Ok(tokenizer?.encode(text)?),
            Content::Tokens(tokens) => return Ok(tokens.clone()),
        };
        ensure!(
            !(has_system && self.system.is_some()),
            "there is both a \"system\" and a system message"
        );
        let opening = system.filter(|_| !has_system).map(Message::system);
        Ok(tokenizer?.encode_chat(&Vec::from_iter(opening.into_iter().chain(turns)))?)
    }
}
