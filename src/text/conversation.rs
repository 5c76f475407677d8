//! All that a reply is asked for with: messages, tools, a schema, and the template's variables.

use super::{Image, Message, calls::is_in_name};
use candle_core::{Result, bail};
use serde_json::{Map, Value, json};
use std::collections::HashSet;

const MAX_NAME_BYTES: usize = 128;
const MAX_TOOLS: usize = 256;
/// Of all tools' declarations together.
const MAX_TOOL_BYTES: usize = 512 << 10;
/// The conversation itself sets these.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub(super) name: String,
    description: String,
    pub(super) parameters: Value,
    pub(super) is_strict: bool,
}

impl Tool {
    /// `parameters` is the text of a JSON schema for an object. A name has up to 128 ASCII letters, digits and
    /// any of `_-./:`.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: &str,
    ) -> Result<Self> {
        match serde_json::from_str(parameters) {
            Ok(parameters) => Self::of_schema(name.into(), description.into(), parameters),
            Err(error) => bail!("the tool's schema is not JSON: {error}"),
        }
    }

    pub(crate) fn of_schema(name: String, description: String, parameters: Value) -> Result<Self> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_in_name) {
            bail!(
                "a tool's name must have 1 to {MAX_NAME_BYTES} ASCII letters, digits and any of _-./:"
            );
        }
        if !parameters.is_object()
            || parameters["type"].as_str().is_some_and(|kind| kind != "object")
        {
            bail!("the schema of {name} is not one of an object");
        }
        Ok(Self { name, description, parameters, is_strict: false })
    }

    /// Whether it is an error if the schema has a keyword that no grammar can enforce. By default such a keyword
    /// is left to the model, and all others are enforced.
    #[must_use]
    pub fn strict(self, is_strict: bool) -> Self {
        Self { is_strict, ..self }
    }

    /// As templates expect it.
    pub(super) fn declaration(&self) -> Value {
        let Self { name, description, parameters, .. } = self;
        json!({ "type": "function", "function": { "name": name, "description": description, "parameters": parameters } })
    }
}

/// Whether a reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none, and isn't shown any.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// How much a model should think. Most templates know only on and off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Not at all. For gpt-oss, which always thinks, this is `Low`.
    None,
    /// Briefly.
    Low,
    /// As usual.
    Medium,
    /// At length.
    High,
}

/// Messages, and what the reply to them may be. A last message from the assistant is continued.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conversation {
    pub(super) messages: Vec<Message>,
    pub(super) tools: Vec<Tool>,
    pub(super) choice: ToolChoice,
    pub(super) has_parallel_calls: bool,
    pub(super) schema: Option<String>,
    pub(super) effort: Option<Effort>,
    pub(super) thinking_budget: Option<usize>,
    pub(super) variables: Map<String, Value>,
    continues: bool,
    /// A template's `add_generation_prompt`, where nothing is continued.
    pub(super) opens_reply: bool,
}

impl Conversation {
    /// With no tools, and with thinking as the template has it.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        let (tools, choice, schema, effort, thinking_budget, variables) = Default::default();
        let messages = messages.into_iter().collect();
        Self {
            messages,
            tools,
            choice,
            has_parallel_calls: true,
            schema,
            effort,
            thinking_budget,
            variables,
            continues: true,
            opens_reply: true,
        }
    }

    /// Adds a turn.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// The turns so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The same, to be changed.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        &mut self.messages
    }

    /// Those of all its turns. There may be 100.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(Message::images)
    }

    /// Offers one more tool. There may be 256, with 512 KiB of declarations in all.
    #[must_use]
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Whether the reply calls tools. By default the model decides.
    #[must_use]
    pub fn tool_choice(self, choice: ToolChoice) -> Self {
        Self { choice, ..self }
    }

    /// Whether a reply may have several calls, if the model's format allows that. By default it may.
    #[must_use]
    pub fn parallel_calls(self, has_parallel_calls: bool) -> Self {
        Self { has_parallel_calls, ..self }
    }

    /// Holds the reply's text to a [JSON schema](super::Tokenizer::json_grammar). Thinking comes first and is
    /// free. The model doesn't see the schema.
    #[must_use]
    pub fn json_schema(self, schema: impl Into<String>) -> Self {
        Self { schema: Some(schema.into()), ..self }
    }

    /// Switches thinking, by the variables `enable_thinking`, `thinking` and `reasoning_effort`.
    #[must_use]
    pub fn effort(self, effort: Effort) -> Self {
        Self { effort: Some(effort), ..self }
    }

    /// Closes the thinking once the reply has so many tokens, so that there is room left for an answer.
    #[must_use]
    pub fn thinking_budget(self, tokens: usize) -> Self {
        Self { thinking_budget: Some(tokens), ..self }
    }

    /// Sets the template's variables, from the text of a JSON object. They overrule the [effort](Self::effort).
    pub fn variables(self, json: &str) -> Result<Self> {
        match serde_json::from_str(json) {
            Ok(variables) => self.with_variables(variables),
            Err(error) => bail!("the template's variables are not a JSON object: {error}"),
        }
    }

    pub(crate) fn with_variables(self, variables: Map<String, Value>) -> Result<Self> {
        match OWN_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
            Some(name) => bail!("the conversation itself sets the variable {name}"),
            None => Ok(Self { variables, ..self }),
        }
    }

    /// Whether a last message from the assistant is continued, as it is by default, or gets a new one after it.
    #[must_use]
    pub fn continue_last(self, continues: bool) -> Self {
        Self { continues, ..self }
    }

    pub(crate) fn open_reply(self, opens_reply: bool) -> Self {
        Self { opens_reply, ..self }
    }

    /// Whether the reply is held to a grammar.
    pub fn is_constrained(&self) -> bool {
        self.schema.is_some() || !self.shown_tools().is_empty() || self.thinking_budget.is_some()
    }

    #[cfg(feature = "serve")]
    pub(crate) fn has_schema(&self) -> bool {
        self.schema.is_some()
    }

    /// The text that the reply continues.
    pub(super) fn continued(&self) -> Option<&str> {
        let is_open =
            |last: &&Message| self.continues && last.role == "assistant" && last.calls.is_empty();
        self.messages.last().filter(is_open).map(|last| &*last.content)
    }

    pub(super) fn wants_no_thinking(&self) -> bool {
        let switch = self.variables.get("enable_thinking").and_then(Value::as_bool);
        self.continued().is_none_or(str::is_empty)
            && switch.map_or(self.effort == Some(Effort::None), |is_on| !is_on)
    }

    pub(super) fn shown_tools(&self) -> &[Tool] {
        if self.choice == ToolChoice::None { &[] } else { &self.tools }
    }

    pub(crate) fn check_tools(&self) -> Result<()> {
        let bytes: usize = self.tools.iter().map(|tool| tool.declaration().to_string().len()).sum();
        if self.tools.len() > MAX_TOOLS || bytes > MAX_TOOL_BYTES {
            bail!(
                "there are {} tools of {bytes} bytes, over the limit of {MAX_TOOLS} tools and {} KiB",
                self.tools.len(),
                MAX_TOOL_BYTES >> 10
            );
        }
        let mut names = HashSet::new();
        match self.tools.iter().find(|tool| !names.insert(&tool.name)) {
            Some(tool) => bail!("two tools are named {}", tool.name),
            None => Ok(()),
        }
    }

    pub(crate) fn check_choice(&self) -> Result<()> {
        match &self.choice {
            ToolChoice::Required if self.tools.is_empty() => {
                bail!("a call is required, and there are no tools")
            }
            ToolChoice::Named(name) if !self.tools.iter().any(|tool| tool.name == *name) => {
                bail!("the chosen tool is not among the tools")
            }
            _ => Ok(()),
        }
    }

    /// Visits every text that a template is given, and may change it.
    pub(super) fn each_text(&mut self, visit: &mut dyn FnMut(&mut String, TextKind)) {
        for Message { role, content, thinking, calls, answers, .. } in &mut self.messages {
            visit(content, if role == "assistant" { TextKind::Answer } else { TextKind::Other });
            visit(role, TextKind::Name);
            visit(thinking, TextKind::Other);
            answers.iter_mut().for_each(|id| visit(id, TextKind::Name));
            for call in calls {
                let mut arguments = call.parsed_arguments();
                each_text_in(&mut arguments, visit);
                call.arguments = arguments.to_string();
                visit(&mut call.id, TextKind::Name);
                visit(&mut call.name, TextKind::Name);
            }
        }
        for tool in &mut self.tools {
            visit(&mut tool.name, TextKind::Name);
            visit(&mut tool.description, TextKind::Other);
            each_text_in(&mut tool.parameters, visit);
        }
        self.variables.values_mut().for_each(|value| each_text_in(value, visit));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum TextKind {
    /// Templates compare these with words of their own.
    Name,
    /// What the assistant said, which may have its thinking in it.
    Answer,
    Other,
}

fn each_text_in(value: &mut Value, visit: &mut dyn FnMut(&mut String, TextKind)) {
    match value {
        Value::String(text) => visit(text, TextKind::Other),
        Value::Array(items) => items.iter_mut().for_each(|item| each_text_in(item, visit)),
        Value::Object(members) => {
            for (mut key, mut value) in std::mem::take(members) {
                visit(&mut key, TextKind::Other);
                each_text_in(&mut value, visit);
                members.insert(key, value);
            }
        }
        _ => {}
    }
}
