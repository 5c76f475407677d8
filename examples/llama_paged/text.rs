//! Between text and tokens: the tokenizer and the chat template.

use crate::files::{read_optional_json, read_text};
use anyhow::{Context, Error, Result, anyhow};
use minijinja::{Environment, ErrorKind, context, syntax::SyntaxConfig};
use serde_json::Value;
use std::path::Path;
use tokenizers::Tokenizer;

/// A noncharacter, which marks a place in the rendered template where a user typed a special token.
const MARK: &str = "\u{fdd0}";

pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    pub fn user(content: &str) -> Self {
        Self { role: "user", content: content.into() }
    }

    pub fn assistant(content: String) -> Self {
        Self { role: "assistant", content }
    }
}

pub struct Text {
    pub tokenizer: Tokenizer,
    pub template: Option<String>,
    pub bos_token: String,
    pub eos_token: String,
}

impl Text {
    /// From a `tokenizer.json`, and the files beside it.
    pub fn from_file(path: &Path) -> Result<Self> {
        let tokenizer = Tokenizer::from_bytes(read_text(path)?).map_err(Error::msg);
        let mut tokenizer =
            tokenizer.with_context(|| format!("cannot parse {}", path.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;

        let settings: Value = read_optional_json(&path.with_file_name("tokenizer_config.json"))?;
        let token = |key: &str| {
            settings[key].as_str().or(settings[key]["content"].as_str()).unwrap_or("").to_owned()
        };
        let (file, listed) =
            (path.with_file_name("chat_template.jinja"), &settings["chat_template"]);
        let named_default = || {
            listed.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
        };
        let template = match file.exists() {
            true => Some(read_text(&file)?),
            false => listed.as_str().or_else(named_default).map(str::to_owned),
        };
        Ok(Self {
            tokenizer,
            template,
            bos_token: token("bos_token"),
            eos_token: token("eos_token"),
        })
    }

    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        encode(&self.tokenizer, text, true)
    }

    /// The conversation, up to where the assistant speaks next. A special token that a message
    /// spells out stays text, so that no message can end its own turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
        let specials = added.filter(|token| token.special).map(|token| token.content.as_str());
        let typed = |text: &&str| messages.iter().any(|message| message.content.contains(text));
        let literals: Vec<&str> = [MARK].into_iter().chain(specials).filter(typed).collect();
        let mark = |text: String, (index, literal): (usize, &&str)| {
            text.replace(literal, &format!("{MARK}{index}{MARK}"))
        };
        let marked = |Message { role, content }: &Message| {
            context! { role => *role, content => literals.iter().enumerate().fold(content.clone(), mark) }
        };
        let rendered = self.render(messages.iter().map(marked).collect())?;
        if literals.is_empty() {
            return encode(&self.tokenizer, &rendered, false);
        }

        let mut plain = self.tokenizer.clone();
        plain.set_encode_special_tokens(true);
        let mut tokens = Vec::new();
        for (place, part) in rendered.split(MARK).enumerate() {
            tokens.extend(match part.parse().ok().and_then(|index: usize| literals.get(index)) {
                Some(literal) if place % 2 == 1 => encode(&plain, literal, false)?,
                _ => encode(&self.tokenizer, part, false)?,
            });
        }
        Ok(tokens)
    }

    /// In the environment that `transformers` gives a template.
    fn render(&self, messages: Vec<minijinja::Value>) -> Result<String> {
        let template =
            self.template.as_ref().context("the model has no chat template. Pass --raw")?;
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        jinja
            .add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| failure(error.to_string()))
        });
        let (bos_token, eos_token) = (self.bos_token.clone(), self.eos_token.clone());
        let variables =
            context! { messages, bos_token, eos_token, add_generation_prompt => true, tools => () };
        jinja
            .render_str(template, variables)
            .map_err(|error| anyhow!("the chat template failed: {error}"))
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(Error::msg)
    }
}

fn encode(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
    Ok(tokenizer.encode_fast(text, add_special_tokens).map_err(Error::msg)?.get_ids().to_vec())
}
