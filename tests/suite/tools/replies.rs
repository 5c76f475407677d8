//! What a reply may be, and how it ends.

use super::*;
use candle_fused::text::Effort;

fn parts(message: &Message) -> (&str, &str, usize) {
    (message.thinking(), message.text(), message.calls().len())
}

#[test]
fn thinking_and_text_are_free_up_to_a_call() -> Result<()> {
    let model = tokenizer(JSON_CALL, "")?;
    for (script, want) in [
        ("a <b> <tool_ c ", ("", "a <b> <tool_ c ", 0)),
        (&format!("Wait.\n\n{CALL}\n{CALL}"), ("", "Wait.", 2)),
        (&format!("<think>Not <tool_call>x</think>\n{CALL}"), ("Not <tool_call>x", "", 1)),
        ("<think>It ends here", ("It ends here", "", 0)),
    ] {
        let (message, finish) = reply(&model, &weather(), script)?;
        assert_eq!((parts(&message), finish), (want, Finish::EndToken));
        assert!(message.calls().windows(2).all(|pair| pair[0].id() != pair[1].id()));
    }
    Ok(())
}

#[test]
fn a_call_that_has_begun_keeps_to_a_tool() -> Result<()> {
    let model = tokenizer(JSON_CALL, "")?;
    let conversation = Conversation::new([Message::user("Go")])
        .tool(tool("stop", json!({}), &[]))
        .parallel_calls(false);
    // The second spells the opening, and its last token goes on with what no call has.
    let overhang = (0..300).find(|&token| model.token_bytes(token) == b">x").unwrap();
    for script in [
        model.encode("<tool_call>No such call")?,
        [model.encode("<tool_call")?, vec![overhang]].concat(),
    ] {
        let has_opening = !script.contains(&overhang);
        let (message, _) = scripted(&model, &conversation, script, 300)?;
        assert!(!message.text().contains("<tool_call>"), "{message:?}");
        assert!(!has_opening || calls_of(&message) == [("stop", json!({}))], "{message:?}");
    }
    Ok(())
}

#[test]
fn the_choice_of_tool() -> Result<()> {
    let (model, twice) =
        (tokenizer(JSON_CALL, "<think>")?, format!("Hm</think>\n\n{CALL}\n{CALL}"));
    let named = ToolChoice::Named("weather".into());
    for (conversation, calls) in [
        (weather().tool_choice(ToolChoice::Required), 2),
        (weather().tool_choice(named), 1),
        (weather().parallel_calls(false), 1),
    ] {
        assert_eq!(parts(&reply(&model, &conversation, &twice)?.0), ("Hm", "", calls));
    }
    let required = Conversation::new([Message::user("Go")])
        .tool(tool("stop", json!({}), &[]))
        .tool_choice(ToolChoice::Required);
    assert_eq!(
        parts(&reply(&model, &required.parallel_calls(false), "Hm</think>No.")?.0),
        ("Hm", "", 1)
    );
    let (message, _) = reply(&model, &weather().tool_choice(ToolChoice::None), "</think>No.")?;
    assert_eq!(parts(&message), ("", "No.", 0));

    assert_error(
        model.encode_conversation(&weather().tool_choice(ToolChoice::Named("x".into()))),
        &["not among the tools"],
    );
    assert_error(
        model.encode_conversation(&Conversation::new([]).tool_choice(ToolChoice::Required)),
        &["no tools"],
    );
    assert_error(
        model.encode_conversation(&weather().tool(tool("weather", json!({}), &[]))),
        &["two tools are named weather"],
    );
    assert_error(Tool::new("a b", "", "{}"), &["name"]);
    assert_error(Tool::new("a", "", r#"{"type": "string"}"#), &["not one of an object"]);
    assert_error(ToolCall::new("1", "a", "{\"a\":"), &["not JSON"]);
    Ok(())
}

#[test]
fn a_call_that_is_cut_short_is_left_out() -> Result<()> {
    let model = tokenizer(JSON_CALL, "")?;
    let tokens = model.encode(&format!("{CALL}\n{CALL}"))?;
    for most in 1..tokens.len() {
        let (message, finish) = scripted(&model, &weather(), tokens.clone(), most)?;
        assert_eq!(
            (parts(&message), finish),
            (("", "", usize::from(most >= tokens.len() / 2)), Finish::Length)
        );
    }
    let lead = vec![0; model.encode_conversation(&weather())?.len() - 1];
    let script = Script { tokens: [lead, tokens].concat(), tokenizer: model.clone() };
    let engine = Engine::new(script, EngineConfig::new().tokenizer(&model))?;
    let (message, finish) = engine.chat(&weather(), |request| request.stop("slo"))?.wait()?;
    assert_eq!((message.calls().len(), finish), (0, Finish::Length));
    Ok(())
}

#[test]
fn thinking_comes_in_front_of_a_schemas_json() -> Result<()> {
    let schema = r#"{"type": "array", "items": {"type": "string"}, "maxItems": 1}"#;
    let asking = || Conversation::new([Message::user("Go")]).json_schema(schema);
    for (opening, script) in
        [("<think>\n", "Hm {</think>\n\n[\"a\"]"), ("", "<think>Hm {</think>[\"a\"]")]
    {
        let model = tokenizer(JSON_CALL, opening)?;
        let (message, finish) = reply(&model, &asking(), script)?;
        assert_eq!((parts(&message), finish), (("Hm {", "[\"a\"]", 0), Finish::Complete));
    }
    // It cannot end while it thinks, and it cannot think once that is turned off.
    let model = tokenizer(JSON_CALL, "<think>")?;
    assert_eq!(scripted(&model, &asking(), model.encode("Hm")?, 9)?.1, Finish::Length);
    let (message, _) = reply(&model, &asking().effort(Effort::None), "<think>")?;
    assert!(message.thinking().is_empty() && message.text().starts_with('['), "{message:?}");

    let (model, both) = (tokenizer(TAGGED_CALL, "")?, weather().json_schema(schema));
    let quoted = "[\"<tool_call><function=weather>\"]";
    assert_eq!(parts(&reply(&model, &both, quoted)?.0), ("", quoted, 0));
    let call =
        "<tool_call><function=weather><parameter=city>\nOslo\n</parameter></function></tool_call>";
    assert_eq!(parts(&reply(&model, &both, call)?.0), ("", "", 1));
    Ok(())
}

#[test]
fn a_last_message_from_the_assistant_is_continued() -> Result<()> {
    let model = tokenizer(JSON_CALL, "<think>")?;
    let begun = |text: &str| Conversation::new([Message::user("Go"), Message::assistant(text)]);
    assert_eq!(
        model.render_conversation(&begun("It is "))?,
        "<turn>user:Go<end><turn>assistant:It is "
    );
    assert_eq!(model.render_conversation(&begun(""))?, model.render_chat(&[Message::user("Go")])?);
    assert!(
        model
            .render_conversation(&begun("Hi").continue_last(false))?
            .ends_with("Hi<end><turn>assistant:<think>")
    );
    assert_eq!(parts(&reply(&model, &begun("It is"), " <think>")?.0), ("", " <think>", 0));
    assert_eq!(
        parts(&reply(&model, &begun("<think>So"), " far</think>Yes")?.0),
        (" far", "Yes", 0)
    );
    let with_tools = begun("Wait. ").tool(tool("weather", json!({ "city": {} }), &[]));
    assert_eq!(parts(&reply(&model, &with_tools, &format!("Now.{CALL}"))?.0), ("", "Now.", 1));

    let schema = r#"{"const": [1, 2]}"#;
    assert_eq!(reply(&model, &begun("[1,").json_schema(schema), "2]")?.0.text(), "2]");
    assert_error(reply(&model, &begun("Sure").json_schema(schema), ""), &["cannot be continued"]);
    // A grammar that is kept starts afresh, and no other is taken for it.
    for last in [2, 3, 2, 4, 5, 6, 7, 2] {
        let asked = begun("").json_schema(format!(r#"{{"const": [1, {last}]}}"#));
        assert_eq!(reply(&model, &asked, "</think>[1,9]")?.0.text(), format!("[1,{last}]"));
    }
    Ok(())
}
