//! The command line.

use crate::common::flags::{ModelFlags, positive};
use crate::text::Text;
use anyhow::{Context, Result, ensure};
use candle_fused::{
    Sampling, Steering,
    engine::Request,
    openai::Settings,
    text::{Image, Message},
};
use clap::Parser;
use serde_json::{Map, Value, json};
use std::path::PathBuf;

/// Runs Llama, Mistral, Qwen, Phi-3, Granite, Gemma, gpt-oss and DeepSeek models through candle-fused's paged KV cache.
#[derive(Parser)]
#[command(name = "llama_paged", version)]
pub struct Args {
    /// One user turn. Repeat it for a batch. What is piped in goes in front of it, or is the prompt
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// A batch: JSON with "prompt", "messages" or "prompt_tokens", or else one prompt a line. - is stdin
    #[arg(long, value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    /// A PNG, JPEG, WebP or GIF file, shown in front of each prompt. Repeat it for several
    #[arg(long, value_name = "FILE", value_parser = image_file, conflicts_with = "raw")]
    pub image: Vec<Image>,
    /// A system message, in front of each prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    pub system: Option<String>,
    /// Skip the chat template
    #[arg(long)]
    pub raw: bool,
    /// Hold a conversation in the terminal
    #[arg(long, conflicts_with_all = ["prompt", "prompts", "raw", "json"])]
    pub chat: bool,
    /// Print only one JSON object for each prompt, in order
    #[arg(long)]
    pub json: bool,
    /// Print only each prompt's tokens, as JSON lines. No weights are read
    #[arg(long, conflicts_with = "chat")]
    pub tokenize: bool,

    /// A JSON file with a list of tools, as OpenAI's API has them. An answer's calls are printed, and not run
    #[arg(long, value_name = "FILE", value_parser = json_file, conflicts_with_all = ["raw", "chat"])]
    pub tools: Option<Value>,
    /// A file with a JSON schema, which each answer must follow
    #[arg(long, value_name = "FILE", value_parser = json_file)]
    pub schema: Option<Value>,
    /// How much the model thinks [default: as its template has it]
    #[arg(long, value_name = "EFFORT", value_parser = ["none", "low", "medium", "high"], conflicts_with = "raw")]
    pub reasoning_effort: Option<String>,

    /// The most tokens in an answer
    #[arg(short = 'n', long, value_name = "N", default_value_t = 256, value_parser = positive)]
    pub max_tokens: usize,
    /// End an answer just before this text. Repeat it for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// 0 is greedy [default: 0, or 1 with --top-k, --top-p or --min-p]
    #[arg(long, alias = "temp", value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Draw among the K likeliest tokens. 0 is no limit
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Draw among the likeliest tokens that add up to P
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// Draw among the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    pub min_p: Option<f32>,
    /// Divide the logits of tokens in the prompt or the answer by this
    #[arg(long, value_name = "X", default_value_t = 1.)]
    pub repeat_penalty: f32,
    /// The first prompt's seed. Each later prompt takes the next number
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    #[command(flatten)]
    pub model: ModelFlags,
}

fn json_file(path: &str) -> Result<Value, String> {
    let read = || {
        let text = Text::new(std::fs::File::open(path)?, path).whole()?;
        serde_json::from_str(&text).context("it is not JSON")
    };
    read().map_err(|error| format!("{error:#}"))
}

fn image_file(path: &str) -> Result<Image, String> {
    // A backtrace may follow the first line.
    Image::open(path).map_err(|error| error.to_string().lines().take(1).collect())
}

impl Args {
    /// Puts the flags' images in front of the user's first message.
    pub fn add_images(&self, messages: &mut [Message]) -> Result<()> {
        for image in self.image.iter().rev() {
            let first = messages.iter_mut().find(|turn| turn.role() == "user");
            first.context("--image needs a message from the user")?.put_in_front(image.clone());
        }
        Ok(())
    }

    /// As far as that needs no model.
    pub fn validate(&self) -> Result<()> {
        ensure!(!self.stop.iter().any(String::is_empty), "a stop string is empty");
        Sampling::random(self.temperature.unwrap_or(0.), 0)
            .top_p(self.top_p.unwrap_or(1.))
            .validate()?;
        Ok(Steering::new()
            .min_p(self.min_p.unwrap_or(0.))
            .repetition_penalty(self.repeat_penalty)
            .validate(1)?)
    }

    /// Gives a line the flags' tools, schema and thinking, where it has none of its own.
    pub fn add_chat_defaults(&self, line: &mut Map<String, Value>) {
        let format = self
            .schema
            .as_ref()
            .map(|schema| json!({ "type": "json_schema", "json_schema": { "schema": schema } }));
        let effort = self.reasoning_effort.clone().map(Value::from);
        for (key, value) in [
            ("tools", self.tools.clone()),
            ("response_format", format),
            ("reasoning_effort", effort),
        ] {
            if let Some(value) = value.filter(|_| line.get(key).is_none_or(Value::is_null)) {
                line.insert(key.into(), value);
            }
        }
    }

    /// Takes from the flags what a line's own settings leave open.
    pub fn complete(&self, mut own: Settings) -> Settings {
        own.max_tokens.get_or_insert(self.max_tokens);
        own.stop.get_or_insert_with(|| self.stop.clone());
        own.repetition_penalty.get_or_insert(self.repeat_penalty);
        (own.top_k, own.top_p, own.min_p) =
            (own.top_k.or(self.top_k), own.top_p.or(self.top_p), own.min_p.or(self.min_p));
        let draws = own.top_k.is_some_and(|k| k > 0)
            || own.top_p.is_some()
            || own.min_p.is_some_and(|p| p > 0.);
        own.temperature.get_or_insert(self.temperature.unwrap_or(if draws { 1. } else { 0. }));
        own
    }

    /// For the `index`th prompt or turn.
    pub fn request(&self, settings: &Settings, prompt: Vec<u32>, index: usize) -> Request {
        let seed = settings.seed.unwrap_or(self.seed.wrapping_add(index as u64));
        settings.request(prompt, seed, &Default::default())
    }
}
