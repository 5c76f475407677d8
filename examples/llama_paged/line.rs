//! What a line of a batch asks for, and its tokens.

use crate::args::Args;
use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_fused::engine::Request;
use candle_fused::openai::{Fields, Settings};
use candle_fused::text::{Conversation, Message, ReplyReader, Thinking, Tokenizer};
use serde_json::{Map, Value};

/// Other programs' settings that would change the answer. Any other key that we don't read is the user's.
#[rustfmt::skip]
const LACKED_SETTINGS: [&str; 9] = [
    "functions", "json_schema", "grammar", "max_new_tokens", "n_predict", "min_tokens", "stop_token_ids", "mirostat",
    "typical_p",
];
/// These are read only with the chat template.
#[rustfmt::skip]
const CHAT_SETTINGS: [&str; 7] = [
    "system", "tools", "tool_choice", "reasoning_effort", "thinking_token_budget", "thinking_budget_tokens",
    "chat_template_kwargs",
];

pub type Keys = Map<String, Value>;

pub struct Asked {
    content: Content,
    /// For a prompt that isn't a chat.
    schema: Option<String>,
    pub settings: Settings,
    prompt_logprobs: bool,
}

enum Content {
    Chat(Conversation),
    Text(String),
    Tokens(Vec<u32>),
}

fn content(args: &Args, line: &mut Fields) -> Result<Content> {
    let (text, has_messages) = (line.take::<String>("prompt")?, !line.get("messages").is_null());
    ensure!(text.is_none() || !has_messages, "there is both a \"prompt\" and \"messages\"");
    let mut messages = match text {
        Some(text) if args.raw => return without_template(args, line, Content::Text(text)),
        Some(text) => vec![Message::user(text)],
        None if has_messages => line.messages()?,
        None => {
            let tokens = line
                .take("prompt_tokens")
                .context("expected a list of token ids")?
                .context("expected \"prompt\", \"messages\" or \"prompt_tokens\"")?;
            return without_template(args, line, Content::Tokens(tokens));
        }
    };
    let (own, has_system) = (line.take::<String>("system")?, messages[0].role() == "system");
    ensure!(own.is_none() || !has_system, "there is both a \"system\" and a system message");
    messages.splice(..0, own.or(args.system.clone()).filter(|_| !has_system).map(Message::system));
    args.add_images(&mut messages)?;
    Ok(Content::Chat(line.conversation_of(messages)?))
}

fn without_template(args: &Args, line: &Fields, content: Content) -> Result<Content> {
    ensure!(args.image.is_empty(), "--image needs the chat template, which this prompt skips");
    let is_given =
        |key: &&str| !line.get(key).is_null() || *key == "system" && args.system.is_some();
    match CHAT_SETTINGS.into_iter().find(is_given) {
        Some(key) => bail!("\"{key}\" needs the chat template, which this prompt skips"),
        None => Ok(content),
    }
}

impl Asked {
    /// Also returns the keys that are the user's own. A line that is at fault is refused alone.
    pub fn read(args: &Args, line: Value) -> (Keys, Result<Self>) {
        let Value::Object(mut keys) = line else {
            return (Keys::new(), Err(anyhow!("expected a JSON object")));
        };
        // Lists under the first two names are earlier output, and log-probabilities always come.
        keys.retain(|key, value| match &**key {
            "top_logprobs" | "prompt_logprobs" => !value.is_array(),
            "logprobs" => value != true,
            _ => true,
        });
        args.add_chat_defaults(&mut keys);
        match Fields::new(keys.into()) {
            Ok(mut line) => {
                let asked = Self::of(args, &mut line);
                (line.into_rest(), asked)
            }
            Err(error) => (Keys::new(), Err(error.into())),
        }
    }

    fn of(args: &Args, line: &mut Fields) -> Result<Self> {
        let (content, schema) = (content(args, line)?, line.response_schema()?);
        let mut settings = args.complete(line.settings()?);
        settings.top_logprobs = line.take("top_logprobs")?.unwrap_or(0);
        if let Some(key) = LACKED_SETTINGS.iter().find(|key| !line.get(key).is_null()) {
            bail!("the setting \"{key}\" is not supported");
        }
        if line.get("logprobs").is_number() {
            bail!("the setting \"logprobs\" is not supported with a number. Use \"top_logprobs\"");
        }
        ensure!(
            line.get("n").as_u64().is_none_or(|n| n == 1),
            "the setting \"n\" is not supported. Repeat the line"
        );
        Ok(Self {
            content,
            schema,
            settings,
            prompt_logprobs: line.take("prompt_logprobs")?.unwrap_or(false),
        })
    }

    /// For the `index`th prompt, and what reads its answer.
    pub fn request(
        &self,
        args: &Args,
        tokens: &[u32],
        index: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<(Request, Option<ReplyReader>)> {
        let request = args
            .request(&self.settings, tokens.into(), index)
            .prompt_logprobs(self.prompt_logprobs);
        let Some(tokenizer) = tokenizer else { return Ok((request, None)) };
        let request = match &self.content {
            Content::Chat(conversation) => {
                let rules = tokenizer.reply_rules(conversation, tokens)?;
                return Ok((request.reply(&rules), Some(rules.reader())));
            }
            Content::Text(_) => request.chat(false),
            Content::Tokens(_) => request,
        };
        Ok(match &self.schema {
            Some(schema) => (request.grammar(tokenizer.json_grammar(schema)?), None),
            None => (request, Some(Thinking::after(tokens, tokenizer).into())),
        })
    }

    pub fn has_grammar(&self) -> bool {
        self.schema.is_some()
            || matches!(&self.content, Content::Chat(chat) if chat.is_constrained())
    }

    pub fn has_images(&self) -> bool {
        matches!(&self.content, Content::Chat(chat) if chat.images().next().is_some())
    }

    pub fn needs_tokenizer(&self) -> bool {
        !matches!(self.content, Content::Tokens(_))
            || self.has_grammar()
            || self.settings.stop.iter().any(|all| !all.is_empty())
    }

    /// There may be as many as `context`.
    pub fn tokens(&self, tokenizer: Option<&Tokenizer>, context: usize) -> Result<Vec<u32>> {
        let limited = tokenizer
            .map(|tokenizer| tokenizer.clone().max_tokens(context))
            .context("there is no tokenizer");
        let tokens = match &self.content {
            Content::Chat(conversation) => limited?.encode_conversation(conversation)?,
            Content::Text(text) => limited?.encode(text)?,
            Content::Tokens(tokens) => tokens.clone(),
        };
        let len = tokens.len();
        ensure!(
            len <= context,
            "the prompt has {len} tokens, more than the model's context of {context}"
        );
        Ok(tokens)
    }
}
