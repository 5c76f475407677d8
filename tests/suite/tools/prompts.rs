//! What a template is given.

use super::*;
use candle_fused::text::Effort;

#[test]
fn all_that_a_user_gives_stays_text() -> Result<()> {
    let source = template(JSON_CALL, "{{ extra.a if extra }}");
    let model = tokenizer_with(json!({ "chat_template": source }), &MARKERS)?;
    let conversation = |text: &str| {
        let schema = json!({ "properties": { text: { "enum": [text] } } });
        let answer = Message::assistant("").with(Part::Thinking(text.into())).with(call(
            text,
            "f",
            &json!({ text: [text] }),
        ));
        Conversation::new([Message::user("Go"), answer, Message::tool_result(text, text)])
            .tool(Tool::new("f", text, &schema.to_string())?)
            .variables(&json!({ "extra": { "a": text } }).to_string())
    };
    let special = |text: &str| {
        let tokens = model.encode_conversation(&conversation(text)?)?;
        let spelled = model.decode(&tokens).matches(text).count();
        anyhow::Ok((
            Vec::from_iter(tokens.into_iter().filter(|&token| token >= model.end_tokens()[0])),
            spelled,
        ))
    };
    let plain = special("plain")?;
    assert_eq!(plain.1, 8);
    for marker in [END, "<turn>", "</tool_call>", "x</think>"] {
        assert_eq!(special(marker)?, plain, "{marker}");
    }
    Ok(())
}

#[test]
fn results_follow_the_order_of_their_calls() -> Result<()> {
    let answer = Message::assistant("").with(call("1", "a", &json!({ "x": 1 }))).with(call(
        "2",
        "b",
        &json!({ "x": 2 }),
    ));
    let turns = [
        Message::user("Go"),
        answer,
        Message::tool_result("2", "two"),
        Message::tool_result("1", "one"),
    ];
    let text = tokenizer(JSON_CALL, "")?.render_chat(&turns)?;
    assert!(
        text.ends_with("</tool_call><end><turn>tool:one<end><turn>tool:two<end><turn>assistant:"),
        "{text}"
    );

    // As Llama's, this takes one call to a message.
    let single = "{{ raise_exception('One') if not loop.first }}{\"name\": \"{{ f.name }}\", \"parameters\": {{ f.arguments | tojson }}}";
    let text = tokenizer(single, "")?.render_chat(&turns)?;
    assert!(
        text.contains("{\"x\": 1}}<end><turn>tool:one<end><turn>assistant:{\"name\": \"b\""),
        "{text}"
    );
    let forgetful = tokenizer("{{ f | tojson if loop.first }}", "")?;
    assert_error(forgetful.render_chat(&turns), &["leaves out a call of message 2"]);
    Ok(())
}

#[test]
fn a_template_gets_what_it_can_take() -> Result<()> {
    let answer = Message::assistant("Wait").with(Part::Thinking("Hm".into())).with(call(
        "call_1",
        "f",
        &json!({ "a": "é" }),
    ));
    let turns = [Message::user("Go"), answer, Message::tool_result("call_1", "Done")];
    let rendered = |source: &str| {
        let source = format!("{{% for m in messages %}}{source}|{{% endfor %}}");
        anyhow::Ok(tokenizer_with(json!({ "chat_template": source }), &[])?.render_chat(&turns)?)
    };
    let as_text = "{{ m.thinking }}{{ m.content }}{{ m.name }}{% for c in m.tool_calls %}{{ ':' + c.function.arguments }}{% endfor %}";
    assert_eq!(rendered(as_text)?, "Go|Hm\n\nWait:{\"a\": \"é\"}|Donef|");
    let with_ids = "{{ m.content }}{% for c in m.tool_calls %}{{ raise_exception('Id') if c.id | length != 9 }}{{ c.function.arguments.a }} {{ c.id }}{% endfor %} {{ m.tool_call_id }}";
    let text = rendered(with_ids)?;
    let id = &text.split_once("é ").unwrap().1[..9];
    assert_eq!(text, format!("Go |Waité {id} |Done {id}|"));
    Ok(())
}

#[test]
fn thinking_is_switched_by_variables() -> Result<()> {
    let model = tokenizer(JSON_CALL, "{{ enable_thinking }} {{ reasoning_effort }}")?;
    let asking = || Conversation::new([Message::user("Go")]);
    for (conversation, want) in [
        (asking(), ": "),
        (asking().effort(Effort::High), ":True high"),
        (asking().effort(Effort::None), ":False low"),
        (asking().effort(Effort::Low).variables(r#"{"enable_thinking": false}"#)?, ":False low"),
    ] {
        assert!(model.render_conversation(&conversation)?.ends_with(want), "{want}");
    }
    assert_error(asking().variables(r#"{"messages": []}"#), &["sets the variable messages"]);
    Ok(())
}
