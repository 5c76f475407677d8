//! What a template does with tools, calls and thinking. Its source could say that in endless ways, so it is found
//! out by rendering.

use super::calls::{Arguments, CallReader, Format};
use super::{Conversation, Delta, Message, Part, Tool, ToolCall, thinking};
use std::sync::Arc;

/// No template writes these by itself.
const QUESTION: &str = "~~question~~";
const DESCRIPTION: &str = "~~description~~";
const THOUGHT: &str = "~~thought~~";

#[derive(Clone, Default)]
pub struct Habits {
    /// Whether it skips a content that is not a list of parts, as some templates for images do.
    pub takes_only_parts: bool,
    pub format: Option<Arc<Format>>,
    pub hides_tools: bool,
    pub drops_calls: bool,
    /// Whether it takes a call's arguments as JSON text, and not as an object.
    pub wants_text_arguments: bool,
    pub wants_plain_ids: bool,
    pub thinking: ThinkingPlace,
}

/// Where it looks for a message's thinking.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ThinkingPlace {
    #[default]
    ReasoningContent,
    Thinking,
    /// The content is then a list of parts.
    Part,
}

/// Renders a conversation as a template with such habits wants it, with or without the opening of a reply.
pub type Render<'a> = &'a dyn Fn(&Conversation, &Habits, bool) -> Option<String>;

fn asking() -> Option<Conversation> {
    let schema = r#"{"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}"#;
    Some(
        Conversation::new([Message::user(QUESTION)])
            .tool(Tool::new("probe", DESCRIPTION, schema).ok()?),
    )
}

fn calling(id: &str, thinking: &str) -> Option<Conversation> {
    let call = Part::Call(ToolCall::new(id, "probe", r#"{"a": "~~value~~"}"#).ok()?);
    let mut conversation = asking()?;
    conversation.push(Message::assistant("").with(Part::Thinking(thinking.into())).with(call));
    conversation.push(Message::tool_result(id, "c"));
    Some(conversation)
}

impl Habits {
    /// `own_format` is the checkpoint's, for a template whose calls are in none that we know.
    pub fn of(render: Render, source: &str, own_format: Option<&Format>) -> Self {
        let mut habits = Self::default();
        let written = |habits: &Self, id, thinking| render(&calling(id, thinking)?, habits, false);
        let with_call = |habits: &Self| written(habits, "abcdefghi", "");
        habits.wants_text_arguments = with_call(&habits).is_none();
        habits.wants_plain_ids =
            with_call(&habits).is_some() && written(&habits, "call_1", "").is_none();
        let keeps_thinking = |&thinking: &ThinkingPlace| {
            let text = written(&Self { thinking, ..habits.clone() }, "abcdefghi", THOUGHT);
            // Some print a list of parts just as Python would.
            text.is_some_and(|text| {
                text.contains(THOUGHT)
                    && !text.contains(&format!("'{THOUGHT}'"))
                    && !text.contains(&format!("\"{THOUGHT}\""))
            })
        };
        let places =
            [ThinkingPlace::ReasoningContent, ThinkingPlace::Thinking, ThinkingPlace::Part];
        habits.thinking = places.into_iter().find(keeps_thinking).unwrap_or_default();

        let asked = asking()
            .and_then(|conversation| render(&conversation, &habits, true))
            .unwrap_or_default();
        let called = with_call(&habits).unwrap_or_default();
        (habits.hides_tools, habits.drops_calls) =
            (!asked.contains(DESCRIPTION), !called.contains("~~value~~"));
        let [opening, reply] = [&asked, &called]
            .map(|text| thinking::without_tags(text.rsplit(QUESTION).next().unwrap_or_default()));
        let granite = Format::granite();
        let format = match own_format {
            Some(own) => Some(own.clone()),
            None if habits.drops_calls => source.contains(&granite.openings[0]).then_some(granite),
            None => Format::known().into_iter().find(|format| reads_back(format, &opening, &reply)),
        };
        // What the template leaves out is written for it, and only JSON can be.
        let is_usable = |format: &Format| {
            !habits.hides_tools && !habits.drops_calls || format.arguments == Arguments::Json
        };
        habits.format = format.filter(is_usable).map(Arc::new);
        habits
    }
}

/// Whether `reply` is the `opening` of a reply, and then the probe's call in this format.
fn reads_back(format: &Format, opening: &str, reply: &str) -> bool {
    let (Some(conversation), Some(rest)) =
        (calling("abcdefghi", ""), reply.strip_prefix(opening.trim_end()))
    else {
        return false;
    };
    let mut deltas = Vec::new();
    CallReader::new(Arc::new(format.clone()), &conversation, &[]).push(rest, true, &mut deltas);
    let wanted = conversation.messages[1].calls[0].parsed_arguments();
    matches!(&deltas[..], [Delta::CallStart { .. }, _, Delta::Call(call), ..] if call.parsed_arguments() == wanted)
}
