//! What a chat asks for besides its messages: tools, a schema, and thinking.

use super::values::Whole;
use super::{FieldError, Fields, Result};
use crate::kernel::call::without_backtrace;
use crate::text::{Conversation, Effort, Message, Tool, ToolChoice};
use serde_json::{Value, json};

/// Offers these tools, and checks them and the choice among them.
pub(crate) fn with_tools(
    conversation: Conversation,
    tools: Vec<Tool>,
    choice: ToolChoice,
) -> Result<Conversation> {
    let conversation = tools.into_iter().fold(conversation.tool_choice(choice), Conversation::tool);
    conversation
        .check_tools()
        .map_err(|error| FieldError::new("tools", without_backtrace(error)))?;
    conversation
        .check_choice()
        .map_err(|error| FieldError::new("tool_choice", without_backtrace(error)))?;
    Ok(conversation)
}

impl Fields {
    /// Reads [`messages`](Self::messages), and [all that goes with them](Self::conversation_of).
    pub fn conversation(&mut self) -> Result<Conversation> {
        let messages = self.messages()?;
        self.conversation_of(messages)
    }

    /// Reads `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`, `reasoning_effort`,
    /// `thinking_token_budget`, `chat_template_kwargs` and `continue_final_message`.
    pub fn conversation_of(&mut self, messages: Vec<Message>) -> Result<Conversation> {
        let mut conversation = Conversation::new(messages)
            .parallel_calls(self.take("parallel_tool_calls")?.unwrap_or(true))
            .continue_last(self.take("continue_final_message")?.unwrap_or(true));
        conversation =
            self.effort("reasoning_effort")?.into_iter().fold(conversation, Conversation::effort);
        // The first is vLLM's name, and the second llama.cpp's.
        for key in ["thinking_token_budget", "thinking_budget_tokens"] {
            conversation = self.thinking_budget(key, conversation)?;
        }
        conversation =
            self.response_schema()?.into_iter().fold(conversation, Conversation::json_schema);
        conversation = self.template_variables(conversation)?;
        let function = |mut outer: Self| {
            outer.need_word("type", &["function"])?;
            let inner = outer.need_object("function")?;
            outer.finish(&["cache_control"], &[]).map(|()| inner)
        };
        let tools = self
            .list("tools")?
            .map(|tool| function(tool?)?.tool("parameters"))
            .collect::<Result<_>>()?;
        with_tools(conversation, tools, self.tool_choice(function)?)
    }

    /// Reads `response_format`, and gives the text of its schema.
    pub fn response_schema(&mut self) -> Result<Option<String>> {
        let Some(mut format) = self.object("response_format")? else { return Ok(None) };
        let schema = match format.need_word("type", &["text", "json_object", "json_schema"])? {
            "text" => None,
            // llama.cpp's clients give a schema with this.
            "json_object" => {
                Some(format.take("schema")?.unwrap_or(json!({ "type": "object" })).to_string())
            }
            _ => Some(format.need_object("json_schema")?.named_schema()?),
        };
        format.finish(&[], &[]).map(|()| schema)
    }

    pub(crate) fn named_schema(mut self) -> Result<String> {
        let schema = self.need::<Value>("schema")?.to_string();
        // These are labels, and a promise that is always kept.
        self.finish(&["name", "description", "strict"], &[]).map(|()| schema)
    }

    pub(crate) fn template_variables(
        &mut self,
        conversation: Conversation,
    ) -> Result<Conversation> {
        let variables = self.take("chat_template_kwargs")?.unwrap_or_default();
        conversation
            .with_variables(variables)
            .map_err(|error| self.error("chat_template_kwargs", without_backtrace(error)))
    }

    pub(crate) fn effort(&mut self, key: &str) -> Result<Option<Effort>> {
        Ok(self.word(key, &["none", "minimal", "low", "medium", "high", "xhigh", "max"])?.map(
            |word| match word {
                "none" => Effort::None,
                "minimal" | "low" => Effort::Low,
                "medium" => Effort::Medium,
                _ => Effort::High,
            },
        ))
    }

    /// A budget of -1 is none.
    pub(crate) fn thinking_budget(
        &mut self,
        key: &str,
        conversation: Conversation,
    ) -> Result<Conversation> {
        let tokens = self.take::<Whole<-1, { i64::MAX as i128 }>>(key)?;
        let budget = tokens.and_then(|tokens| tokens.0.try_into().ok());
        Ok(budget.into_iter().fold(conversation, Conversation::thinking_budget))
    }

    /// `key` is that of its schema.
    pub(crate) fn tool(mut self, key: &str) -> Result<Tool> {
        let (name, description) =
            (self.need("name")?, self.take("description")?.unwrap_or_default());
        let schema = self.take(key)?.filter(|schema| *schema != json!({}));
        let tool = Tool::of_schema(
            name,
            description,
            schema.unwrap_or(json!({ "type": "object", "properties": {} })),
        );
        let tool = tool
            .map_err(|error| self.error("", without_backtrace(error)))?
            .strict(self.take("strict")? == Some(true));
        self.finish(&["cache_control", "eager_input_streaming"], &[("defer_loading", json!(false))])
            .map(|()| tool)
    }

    /// `function` finds the object that has the name.
    pub(crate) fn tool_choice(
        &mut self,
        function: impl Fn(Self) -> Result<Self>,
    ) -> Result<ToolChoice> {
        if self.get("tool_choice").is_object() {
            let mut named = function(self.need_object("tool_choice")?)?;
            let name = named.need("name")?;
            return named.finish(&[], &[]).map(|()| ToolChoice::Named(name));
        }
        Ok(match self.word("tool_choice", &["auto", "none", "required"])? {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        })
    }
}
