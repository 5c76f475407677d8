//! Thinking that has spent its budget is closed, and the answer follows.

use super::*;

const ANALYSIS: &str = "<|channel|>analysis<|message|>";

fn asking() -> Conversation {
    Conversation::new([Message::user("Go")])
}

/// A script has a token for each position. This fills the positions at which the engine forces `tokens` instead.
fn overruled(tokenizer: &Tokenizer, tokens: &str) -> Result<String> {
    Ok("?".repeat(tokenizer.encode(tokens)?.len()))
}

#[test]
fn thinking_is_closed_at_its_budget_and_between_characters() -> Result<()> {
    // In the second case the tags are no special tokens, and in the last two the model opens the thinking itself.
    for (markers, opening, script, budget, thought) in [
        (&MARKERS[..], "<think>", "abc", 3, "abc\n"),
        (&MARKERS[..1], "<think>", "a</thi", 6, "a</thi\n"),
        (&MARKERS[..], "<think>", "a😀", 2, "a😀\n"),
        (&MARKERS[..], "<think>", "", 0, ""),
        (&MARKERS[..], "", "<think>ab", 3, "ab\n"),
        (&MARKERS[..], "", "<think>", 0, ""),
    ] {
        let model =
            tokenizer_with(json!({ "chat_template": template(JSON_CALL, opening) }), markers)?;
        // Where the tag is spelled out, its `>` and the next line feed are one token, so one fewer is forced.
        let closing = if markers.len() == 1 { "\n</think>\n" } else { "\n</think>\n\n" };
        let lead = format!("{script}{}", overruled(&model, closing)?);
        let schema = r#"{"type": "array", "maxItems": 0}"#;
        for (conversation, answer, text, calls) in [
            (asking(), "It is so.", "It is so.", 0),
            (asking().json_schema(schema), "[]", "[]", 0),
            (weather(), CALL, "", 1),
            (weather().tool_choice(ToolChoice::Required), CALL, "", 1),
        ] {
            let (message, finish) =
                reply(&model, &conversation.thinking_budget(budget), &[&lead, answer].concat())?;
            let got = (message.thinking().trim_start(), message.text(), message.calls().len());
            assert_eq!(got, (thought, text, calls), "{script}");
            assert_ne!(finish, Finish::Length);
        }
    }
    Ok(())
}

#[test]
fn a_reply_within_its_budget_is_unchanged() -> Result<()> {
    let model = tokenizer(JSON_CALL, "")?;
    for script in
        ["<think>ab</think>A long answer", "No thinking, and then <think>a tag", "<think>a"]
    {
        let free = reply(&model, &asking(), script)?;
        assert_eq!(reply(&model, &asking().thinking_budget(4), script)?, free);
    }
    Ok(())
}

#[test]
fn gpt_oss_may_still_call_and_cannot_think_on() -> Result<()> {
    let template = "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}{% for call in m.tool_calls %} \
        to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>{{ call.function.arguments | tojson }}<end>\
        {% else %}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}";
    let markers = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"];
    let model = tokenizer_with(json!({ "chat_template": template }), &markers)?;
    let thought = format!("{ANALYSIS}Hm");
    let budget = model.encode(&thought)?.len();
    let next = overruled(&model, "<|end|><|start|>assistant")?;
    let to_answer = overruled(&model, "<|channel|>final<|message|>")?;
    let (to_call, call) =
        (" to=functions.", r#"weather<|channel|>commentary json<|message|>{"city": "Oslo"}"#);
    for (conversation, rest, text, calls) in [
        (asking(), format!("{to_answer}Yes"), "Yes", 0),
        (weather(), format!("{to_call}{call}"), "", 1),
        (weather(), format!("{ANALYSIS}{next}{to_answer}Yes"), "Yes", 0),
        (
            weather().tool_choice(ToolChoice::Required),
            format!("{ANALYSIS}{next}{}{call}", overruled(&model, to_call)?),
            "",
            1,
        ),
    ] {
        let (message, _) = reply(
            &model,
            &conversation.thinking_budget(budget),
            &format!("{thought}{next}{rest}"),
        )?;
        assert_eq!(
            (message.thinking(), message.text(), message.calls().len()),
            ("Hm", text, calls),
            "{rest}"
        );
    }
    Ok(())
}
