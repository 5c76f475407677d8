//! A conversation as the variables of a template, in the form that its [`Habits`] call for.

use super::calls::{id_of, is_plain_id};
use super::habits::{Habits, ThinkingPlace};
use super::{Conversation, Effort, Message, Part, ToolCall, tojson::dumps};
use serde_json::{Map, Value, json};
use std::collections::HashMap;

/// All but `add_generation_prompt`.
pub fn variables(conversation: &Conversation, habits: &Habits) -> Map<String, Value> {
    let tools = Vec::from_iter(conversation.shown_tools().iter().map(|tool| tool.declaration()));
    let has_one_call = habits.format.as_ref().is_some_and(|format| format.between.is_none());
    let mut messages = in_order_of_calls(&conversation.messages, has_one_call);
    if habits.hides_tools && !tools.is_empty() {
        declare_in_instructions(&tools, habits, &mut messages);
    }
    let mut names = HashMap::new();
    let turns = messages.iter().map(|message| {
        names.extend(message.calls.iter().map(|call| (&*call.id, &*call.name)));
        turn(message, habits, &names)
    });
    let mut all = Map::from_iter([
        ("messages".into(), turns.collect()),
        ("tools".into(), if tools.is_empty() { Value::Null } else { tools.into() }),
        ("documents".into(), Value::Null),
    ]);
    if let Some(effort) = conversation.effort {
        let level = match effort {
            Effort::None | Effort::Low => "low",
            Effort::Medium => "medium",
            Effort::High => "high",
        };
        all.extend(
            ["enable_thinking", "thinking"]
                .map(|name| (name.into(), (effort != Effort::None).into())),
        );
        all.insert("reasoning_effort".into(), level.into());
    }
    all.extend(conversation.variables.clone());
    all
}

/// Most templates write no ids, so only their order tells which result is whose. With `has_one_call`, each call
/// gets a message of its own, in front of its result.
fn in_order_of_calls(messages: &[Message], has_one_call: bool) -> Vec<Message> {
    let mut ordered = Vec::new();
    for group in messages.chunk_by(|_, next| next.role == "tool") {
        let (first, results) = (&group[0], &group[1..]);
        let places: HashMap<_, _> = first.calls.iter().map(|call| &call.id).zip(0..).collect();
        let place = |index: usize, result: &Message| {
            // Some clients give all calls one id.
            let own = result.answers.as_ref().filter(|_| places.len() == first.calls.len());
            own.and_then(|id| places.get(id).copied()).unwrap_or(index)
        };
        let mut all = Vec::from_iter(
            results.iter().enumerate().map(|(i, result)| ((place(i, result), 1), result.clone())),
        );
        let mut first = first.clone();
        let later = first.calls.split_off(if has_one_call {
            first.calls.len().min(1)
        } else {
            first.calls.len()
        });
        all.push(((0, 0), first));
        all.extend(
            (1..)
                .zip(later)
                .map(|(i, call)| ((i, 0), Message::assistant("").with(Part::Call(call)))),
        );
        all.sort_by_key(|&(place, _)| place);
        ordered.extend(all.into_iter().map(|(_, message)| message));
    }
    ordered
}

/// DeepSeek's templates write calls, and leave it to the instructions to say what may be called.
fn declare_in_instructions(tools: &[Value], habits: &Habits, messages: &mut Vec<Message>) {
    let example = ToolCall {
        id: String::new(),
        name: "NAME".into(),
        arguments: r#"{"KEY": "VALUE"}"#.into(),
    };
    let Some(example) = habits.format.as_ref().and_then(|format| format.write(&[example])) else {
        return;
    };
    let listed = Vec::from_iter(tools.iter().map(|tool| dumps(&tool["function"]))).join("\n");
    let text = format!(
        "## Tools\n\nYou can call these tools:\n\n{listed}\n\nWrite a call in just this form:\n\n{example}"
    );
    match messages.first_mut().filter(|first| first.role == "system") {
        Some(first) => first.content += &format!("\n\n{text}"),
        None => messages.insert(0, Message::system(text)),
    }
}

/// `names` has the tool of each call so far.
fn turn(message: &Message, habits: &Habits, names: &HashMap<&str, &str>) -> Value {
    let Message { role, content, images, thinking, calls, answers, .. } = message;
    let id =
        |id: &str| if habits.wants_plain_ids && !is_plain_id(id) { id_of(id) } else { id.into() };
    let mut turn = json!({ "role": role, "content": content });
    if !images.is_empty() || habits.takes_only_parts && !content.is_empty() {
        turn["content"] = message.parts();
    }
    match habits.thinking {
        _ if thinking.is_empty() => {}
        ThinkingPlace::ReasoningContent => turn["reasoning_content"] = json!(thinking),
        // In front of a call, gpt-oss takes either as its thinking, and refuses both.
        ThinkingPlace::Thinking if !calls.is_empty() && !content.is_empty() => {
            (turn["thinking"], turn["content"]) =
                (json!(format!("{thinking}\n\n{content}")), json!(""));
        }
        ThinkingPlace::Thinking => turn["thinking"] = json!(thinking),
        ThinkingPlace::Part => {
            turn["content"] = json!([{ "type": "thinking", "thinking": thinking }, { "type": "text", "text": content }]);
        }
    }
    if !calls.is_empty() {
        let each = |call: &ToolCall| {
            let arguments = call.parsed_arguments();
            let arguments =
                if habits.wants_text_arguments { dumps(&arguments).into() } else { arguments };
            json!({ "id": id(&call.id), "type": "function", "function": { "name": call.name, "arguments": arguments } })
        };
        match habits
            .format
            .as_ref()
            .filter(|_| habits.drops_calls)
            .and_then(|format| format.write(calls))
        {
            Some(written) => turn["content"] = json!(format!("{content}{written}")),
            None => turn["tool_calls"] = calls.iter().map(each).collect(),
        }
    }
    if let Some(call) = answers {
        turn["tool_call_id"] = id(call).into();
        names.get(&**call).into_iter().for_each(|name| turn["name"] = json!(name));
    }
    turn
}
