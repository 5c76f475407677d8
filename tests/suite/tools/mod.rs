//! Conversations with tools, thinking and schemas, through an engine whose model follows a script.

mod budgets;
mod formats;
mod mixes;
mod prompts;
mod replies;
mod schemas;

use crate::support::*;
use candle_fused::engine::{Engine, EngineConfig, Finish, Model, ModelInfo};
use candle_fused::text::{
    Conversation, Delta, Message, Part, Tokenizer, Tool, ToolCall, ToolChoice,
};
use candle_fused::{CacheConfig, Sampling, Step, Weight};
use serde_json::{Value, json};

const END: &str = "<end>";
/// `CALL` writes a call `f`, and `OPENING` follows the start of the reply.
const TEMPLATE: &str = "{% if tools %}<turn>{{ tools | tojson }}<end>{% endif %}{% for m in messages %}<turn>{{ m.role }}:\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
    {% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<end>{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:OPENING{% endif %}";
const JSON_CALL: &str = "<tool_call>\n{{ f | tojson }}\n</tool_call>";
const TAGGED_CALL: &str = "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n\
    {{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>";
const BARE_CALL: &str = r#"{% macro bare(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}{% for key, value in x | dictsort %}{{ key }}:{{ bare(value) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}{% elif x is sequence %}[{% for value in x %}{{ bare(value) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>"#;
/// A call of the tool in [`weather`], as [`JSON_CALL`] writes it.
const CALL: &str =
    "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";
const MARKERS: [&str; 8] = [
    "<turn>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
];

fn template(call: &str, opening: &str) -> String {
    TEMPLATE.replace("CALL", call).replace("OPENING", opening)
}

/// Of single bytes, the end token, and these markers as special tokens.
fn tokenizer_with(settings: Value, markers: &[&str]) -> Result<Tokenizer> {
    tokenizer_of(
        ('!'..='~').chain('\u{a1}'..='\u{ac}').chain('\u{ae}'..='\u{143}'),
        settings,
        markers,
    )
}

fn tokenizer_of(
    bytes: impl Iterator<Item = char>,
    settings: Value,
    markers: &[&str],
) -> Result<Tokenizer> {
    // A token that goes on past the end of a marker is the hard case for a grammar.
    let all = bytes.map(String::from).chain([">x", ">\u{10a}"].map(String::from));
    let vocab: serde_json::Map<_, _> = all.zip(0..).map(|(text, id)| (text, json!(id))).collect();
    let special = |(text, id): (&&str, usize)| json!({ "id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let added = Vec::from_iter([END].iter().chain(markers).zip(vocab.len()..).map(special));
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let (folder, model) =
        (tempfile::tempdir()?, json!({ "type": "BPE", "vocab": vocab, "merges": [] }));
    let mut settings = settings;
    (settings["eos_token"], settings["bos_token"]) = (END.into(), "".into());
    let pipeline =
        json!({ "added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model });
    std::fs::write(folder.path().join("tokenizer.json"), pipeline.to_string())?;
    std::fs::write(folder.path().join("tokenizer_config.json"), settings.to_string())?;
    Ok(Tokenizer::open(folder.path())?)
}

fn tokenizer(call: &str, opening: &str) -> Result<Tokenizer> {
    tokenizer_with(json!({ "chat_template": template(call, opening) }), &MARKERS)
}

/// At each position it prefers one token, and past its script none.
struct Script {
    tokens: Vec<u32>,
    tokenizer: Tokenizer,
}

impl Model for Script {
    fn info(&self) -> ModelInfo {
        ModelInfo::new(
            CacheConfig::gqa(1, 1, 8),
            self.tokenizer.vocab_size(),
            1 << 15,
            DType::F32,
            CPU,
        )
        .end_tokens(self.tokenizer.end_tokens().to_vec())
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        let vocab = self.tokenizer.vocab_size();
        let wanted =
            |position: u32| self.tokens.get(position as usize).copied().unwrap_or(u32::MAX);
        let ids = Tensor::from_iter(
            step.last_tokens(step.positions())?.to_vec1()?.into_iter().map(wanted),
            CPU,
        )?;
        Weight::dense((Tensor::eye(vocab, DType::F32, CPU)? * 50.)?)?.embed(&ids, DType::F32)
    }
}

/// The reply of a model that would write `tokens`, and then end.
fn scripted(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    tokens: Vec<u32>,
    most: usize,
) -> Result<(Message, Finish)> {
    let lead = vec![0; tokenizer.encode_conversation(conversation)?.len() - 1];
    let tokens = [&lead, &tokens, tokenizer.end_tokens()].concat();
    let config = EngineConfig::new().tokenizer(tokenizer).room_for(vec![tokens.len() + most]);
    let engine = Engine::new(Script { tokens, tokenizer: tokenizer.clone() }, config)?;
    Ok(engine.chat(conversation, |request| request.max_tokens(most))?.wait()?)
}

fn reply(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    text: &str,
) -> Result<(Message, Finish)> {
    scripted(tokenizer, conversation, tokenizer.encode(text)?, 2000)
}

/// The replies of a model that knows nothing.
fn random_replies(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    count: u64,
) -> Result<Vec<Message>> {
    let config = EngineConfig::new().tokenizer(tokenizer).room_for(vec![8000; count as usize]);
    let engine = Engine::new(Script { tokens: Vec::new(), tokenizer: tokenizer.clone() }, config)?;
    let each = (0..count).map(|seed| {
        engine.chat(conversation, |request| {
            request.sampling(Sampling::random(1., seed)).max_tokens(4000)
        })
    });
    let whole = |reply: candle_fused::engine::Reply| match reply.wait()? {
        (message, Finish::Length) => anyhow::bail!("{message:?} is cut short"),
        (message, _) => Ok(message),
    };
    each.collect::<candle_core::Result<Vec<_>>>()?.into_iter().map(whole).collect()
}

fn tool(name: &str, properties: Value, required: &[&str]) -> Tool {
    let schema = json!({ "type": "object", "properties": properties, "required": required });
    Tool::new(name, "Does it.", &schema.to_string()).unwrap()
}

fn weather() -> Conversation {
    Conversation::new([Message::user("Rain?")]).tool(tool(
        "weather",
        json!({ "city": { "type": "string" } }),
        &["city"],
    ))
}

fn call(id: &str, name: &str, arguments: &Value) -> Part {
    Part::Call(ToolCall::new(id, name, &arguments.to_string()).unwrap())
}

fn calls_of(message: &Message) -> Vec<(&str, Value)> {
    message
        .calls()
        .iter()
        .map(|call| (call.name(), serde_json::from_str(call.arguments()).unwrap()))
        .collect()
}
