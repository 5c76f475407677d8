//! Whatever a template writes for a call is read back as that call, and its grammar allows just such calls.

use super::*;
use anyhow::{Context, ensure};

/// How a family's template marks the calls of a reply.
struct Family<'a> {
    template: String,
    /// The text with which they begin, and that which follows them.
    around: [&'a str; 2],
    markers: &'a [&'a str],
    calls: usize,
}

fn tools() -> Conversation {
    let point = json!({ "type": "object", "properties": { "tags": { "type": "array", "items": {} }, "x": { "type": "number" } } });
    let properties = json!({
        "code": { "type": "string", "description": "d" }, "count": { "type": "integer" }, "digits": { "type": "string" },
        "empty": { "type": "string" }, "is_on": { "type": "boolean" }, "maybe": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "point": point,
    });
    Conversation::new([Message::user("QUESTION")]).tool(tool("get", json!({}), &[])).tool(tool(
        "get_all",
        properties,
        &["code"],
    ))
}

fn arguments(code: &str) -> Value {
    let point =
        json!({ "tags": ["a\"}", { "k": [true, null] }, "</parameter></arg_value>"], "x": -1.5 });
    json!({ "code": code, "count": 12, "digits": "12", "empty": "", "is_on": true, "maybe": null, "point": point })
}

impl Family<'_> {
    fn tokenizer(&self, markers: &[&str]) -> Result<Tokenizer> {
        tokenizer_with(json!({ "chat_template": self.template }), markers)
    }

    /// What the template writes for these calls, after the end of any thinking that it opens.
    fn written(&self, calls: &[(&str, Value)]) -> Result<String> {
        let (tokenizer, mut conversation, ids) =
            (self.tokenizer(self.markers)?, tools(), ["abcdefgh1", "abcdefgh2"]);
        let is_thinking =
            tokenizer.render_conversation(&conversation)?.trim_end().ends_with("<think>");
        let parts = calls.iter().zip(ids).map(|((name, arguments), id)| call(id, name, arguments));
        conversation.push(parts.fold(Message::assistant(""), Message::with));
        ids[..calls.len()]
            .iter()
            .for_each(|id| conversation.push(Message::tool_result(*id, "RESULT")));
        let text = tokenizer.render_conversation(&conversation)?;
        let text = text.split_once("QUESTION").context("no question")?.1;
        let text = &text[text.find(self.around[0]).context(text.to_owned())?..];
        Ok([
            if is_thinking { "Hm.</think>\n\n" } else { "" },
            text.split_once(self.around[1]).context(text.to_owned())?.0,
        ]
        .concat())
    }

    fn check(&self) -> Result<()> {
        let code = "\n if a < \"b\\n\" {\n\t'é😀' </b> <tool_call></tool_call> </think> ]}\n\n";
        let calls = &[("get_all", arguments(code)), ("get", json!({}))][..self.calls];
        // With no special tokens, each byte comes by itself. gpt-oss is known by its tokens.
        for markers in [
            self.markers,
            if self.markers.contains(&"<|start|>") { &self.markers[..4] } else { &[] },
        ] {
            let (message, finish) =
                reply(&self.tokenizer(markers)?, &tools(), &self.written(calls)?)?;
            ensure!(
                calls_of(&message) == calls
                    && message.text().is_empty()
                    && finish != Finish::Length,
                "{message:?}"
            );
        }

        // No grammar lets a string spell its own closing tag, and it is still read well.
        let calls = &[
            ("get_all", arguments("a</parameter>b\n</parameter>\n</arg_value> c")),
            ("get", json!({})),
        ][..self.calls];
        let (tokenizer, text) = (self.tokenizer(self.markers)?, self.written(calls)?);
        let rules = tokenizer.reply_rules(&tools(), &tokenizer.encode_conversation(&tools())?)?;
        for cut in (0..=text.len()).filter(|&cut| text.is_char_boundary(cut)) {
            let (mut reader, mut message, mut streamed) =
                (rules.reader(), Message::assistant(""), String::new());
            for delta in
                [reader.push(&text[..cut], false), reader.push(&text[cut..], true)].concat()
            {
                message.push(&delta);
                streamed.extend(if let Delta::Arguments(more) = delta { Some(more) } else { None });
            }
            ensure!(
                calls_of(&message) == calls && !reader.has_cut_call(),
                "cut at {cut}: {message:?}"
            );
            ensure!(streamed == String::from_iter(message.calls().iter().map(ToolCall::arguments)));

            // What is cut short has only whole calls, and says so if another was begun.
            let (mut reader, mut message) = (rules.reader(), Message::assistant(""));
            let deltas = reader.push(&text[..cut], true);
            deltas.iter().for_each(|delta| message.push(delta));
            let begun =
                deltas.iter().filter(|delta| matches!(delta, Delta::CallStart { .. })).count();
            ensure!(
                calls.starts_with(&calls_of(&message))
                    && (begun == message.calls().len() || reader.has_cut_call())
            );
        }
        // Agents open with several messages of each role.
        let mut opening = tools();
        opening
            .messages_mut()
            .splice(..0, [Message::system("ONE"), Message::system("TWO"), Message::user("THREE")]);
        opening.push(Message::system("FOUR"));
        let text = tokenizer.render_conversation(&opening)?;
        ensure!(
            ["ONE", "TWO", "THREE", "QUESTION", "FOUR"].iter().all(|said| text.contains(said)),
            "{text}"
        );
        // A user interrupts the agent.
        opening.push(Message::assistant("").with(call("abcdefgh1", "get", &json!({}))));
        opening.push(Message::tool_result("abcdefgh1", "RESULT"));
        opening.push(Message::user("STOP"));
        let text = tokenizer.render_conversation(&opening)?;
        let after_result = text.split_once("RESULT").context(text.clone())?.1;
        ensure!(text.contains("FOUR") && after_result.contains("STOP"), "{text}");
        self.check_random_calls(&tokenizer)
    }

    fn check_random_calls(&self, tokenizer: &Tokenizer) -> Result<()> {
        let properties = json!({
            "kind": { "enum": ["a", "ab", 7] }, "name": { "type": "string", "pattern": "^x/\\d+$", "maxLength": 5 },
            "place": { "$ref": "#/$defs/place" }, "size": { "type": ["integer", "null"], "minimum": 3, "maximum": 9 },
        });
        let flags = json!({ "type": "array", "items": { "type": "boolean" }, "minItems": 1, "maxItems": 3 });
        let place = json!({ "type": "object", "properties": { "flags": flags }, "required": ["flags"], "additionalProperties": false });
        let schema = json!({ "properties": properties, "required": ["kind", "name"], "$defs": { "place": place } });
        let conversation = Conversation::new([Message::user("Go")])
            .tool(Tool::new("f", "", &schema.to_string())?.strict(true))
            .tool(tool("other", json!({}), &[]))
            .tool_choice(ToolChoice::Named("f".into()))
            .effort(candle_fused::text::Effort::None);
        let mut optional = 0;
        for message in random_calls(tokenizer, &conversation)? {
            let [("f", got)] = &calls_of(&message)[..] else { anyhow::bail!("{message:?}") };
            let digits =
                got["name"].as_str().and_then(|name| name.strip_prefix("x/")).unwrap_or_default();
            let flags = got["place"]["flags"].as_array().map_or(&[][..], Vec::as_slice);
            let holds = [json!("a"), json!("ab"), json!(7)].contains(&got["kind"])
                && (1..=3).contains(&digits.len())
                && digits.bytes().all(|digit| digit.is_ascii_digit())
                && (got["size"].is_null()
                    || got["size"].as_u64().is_some_and(|size| (3..=9).contains(&size)))
                && (got["place"].is_null()
                    || (1..=3).contains(&flags.len()) && flags.iter().all(Value::is_boolean));
            ensure!(
                holds && got.as_object().unwrap().keys().all(|key| properties.get(key).is_some()),
                "{got}"
            );
            optional += usize::from(!flags.is_empty());
        }
        ensure!(optional > 0);
        Ok(())
    }
}

/// Those replies of a model that knows nothing which get past their thinking.
fn random_calls(tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<Message>> {
    let config = EngineConfig::new().tokenizer(tokenizer).room_for(vec![4000; 40]);
    let engine = Engine::new(Script { tokens: Vec::new(), tokenizer: tokenizer.clone() }, config)?;
    let each = (0..40).map(|seed| {
        engine.chat(conversation, |request| {
            request.sampling(Sampling::random(1., seed)).max_tokens(400)
        })
    });
    let replies =
        each.collect::<candle_core::Result<Vec<_>>>()?.into_iter().map(|reply| Ok(reply.wait()?));
    let is_past = |(message, finish): &(Message, Finish)| {
        *finish != Finish::Length || message.thinking().is_empty()
    };
    Ok(replies
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .filter(is_past)
        .map(|(message, _)| message)
        .collect())
}

#[test]
fn of_json_of_tags_and_of_bare_keys() -> Result<()> {
    for (call, opening) in [(JSON_CALL, ""), (TAGGED_CALL, "<think>\n"), (BARE_CALL, "")] {
        let markers = if call == BARE_CALL { &MARKERS[5..] } else { &MARKERS[1..5] };
        let first = if call == BARE_CALL { "<|tool_call>" } else { "<tool_call>" };
        Family { template: template(call, opening), around: [first, END], markers, calls: 2 }
            .check()
            .context(call)?;
    }
    Ok(())
}

#[test]
fn a_template_that_writes_no_calls_gets_them_as_text() -> Result<()> {
    let template = template("", "").replacen("<turn>", "<turn>Begin a call with <|tool_call|>.", 1);
    Family { template, around: ["<|tool_call|>", END], markers: &["<|tool_call|>"], calls: 2 }
        .check()
}

#[test]
fn a_checkpoints_own_description() -> Result<()> {
    let named =
        json!({ "type": "function", "function": { "name": "{name}", "arguments": "{content}" } });
    let cases = [
        (
            json!({ "open": "<c>", "close": "</c>", "content": "json", "transform": { "function": "{content}" } }),
            r#"<c>{"name": "weather", "arguments": {"city": "Oslo"}}</c>"#,
        ),
        (
            json!({ "open": ["<c>", "<d>"], "close": "</c>", "content": "json", "transform_each": true, "transform": { "function": { "name": "{tool}", "arguments": "{with}" } } }),
            r#"<c>[{"tool": "weather", "with": {"city": "Oslo"}}]</c>"#,
        ),
        (
            json!({ "open_pattern": r"\s*<c>\s*<f (?P<name>[^>]+)>", "close_pattern": r"</f>\s*</c>", "content": "xml-inline", "transform": named,
                "content_args": { "tag_pattern": r"<p (?P<key>\w+)>\s*(?P<value>.*?)\s*</p>" } }),
            "<c>\n<f weather>\n<p city>\nOslo\n</p>\n</f>\n</c>",
        ),
        (
            json!({ "open_pattern": r"<c>(?P<name>\w+)", "close": "</c>", "content": "json", "transform": named,
                "content_args": { "unquoted_keys": true, "string_delims": [["'", "'"]] } }),
            "<c>weather{city:'Oslo'}</c>",
        ),
    ];
    let with = |calls: &Value| {
        let response = json!({ "fields": { "tool_calls": calls, "thinking": { "open": "[[", "close": "]]" } } });
        tokenizer_with(
            json!({ "chat_template": template("{{ f }}", ""), "response_template": response }),
            &["<c>", "[[", "]]"],
        )
    };
    for (field, text) in &cases {
        let (message, _) = reply(&with(field)?, &weather(), &format!("[[Hm]]Wait. {text}"))?;
        assert_eq!((message.thinking(), message.text()), ("Hm", "Wait."), "{field}");
        assert_eq!(calls_of(&message), [("weather", json!({ "city": "Oslo" }))]);
    }
    let odd = with(&json!({ "open_pattern": "<c>[a-z]{3}", "content": "json" }))?;
    assert_error(odd.encode_conversation(&weather()), &["response_template", "[a-z]{3}"]);
    Ok(())
}

#[test]
fn a_model_whose_format_is_unknown_is_refused_its_tools() -> Result<()> {
    let unknown = tokenizer("<call>{{ f | tojson }}</call>", "")?;
    assert_error(
        unknown.encode_conversation(&weather()),
        &["cannot be given tools", "format that we don't know"],
    );
    let plain = unknown.clone().with_template("{{ messages[0].content }}")?;
    assert_error(plain.encode_conversation(&weather()), &["its chat template has none"]);
    assert_eq!(plain.render_conversation(&weather().tool_choice(ToolChoice::None))?, "Rain?");
    Ok(())
}

#[test]
#[ignore = "`.ci/reference` fetches the templates, and runs it"]
fn of_the_real_templates() -> Result<()> {
    let folder = std::path::Path::new(&std::env::var("LLAMA_CPP_SOURCE")?).join("models/templates");
    let qwen = (
        ["<tool_call>", "<|im_end|>"],
        &["<tool_call>", "</tool_call>", "<think>", "</think>"][..],
        2,
    );
    let llama = (["{\"name\"", "<|eot_id|>"], &["<|python_tag|>", "<|eot_id|>"][..], 1);
    let mistral = (
        ["[TOOL_CALLS]", END],
        &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[INST]", "[/INST]"][..],
        2,
    );
    let granite = (["<tool_call>", "<|end_of_text|>"], qwen.1, 2);
    let deepseek_markers = [
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ];
    let deepseek = ([deepseek_markers[0], "<｜end▁of▁sentence｜>"], &deepseek_markers[..], 2);
    let glm = (
        ["<tool_call>", "<|observation|>"],
        &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>"][..],
        2,
    );
    let harmony = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"];
    let families = [
        ("Qwen-Qwen2.5-7B-Instruct", qwen),
        ("Qwen-Qwen3-0.6B", qwen),
        ("Qwen-QwQ-32B", qwen),
        ("Qwen3-Coder", qwen),
        ("Qwen3.5-4B", qwen),
        ("meta-llama-Llama-3.1-8B-Instruct", llama),
        ("meta-llama-Llama-3.2-3B-Instruct", llama),
        ("meta-llama-Llama-3.3-70B-Instruct", llama),
        ("mistralai-Mistral-Nemo-Instruct-2407", mistral),
        ("Mistral-Small-3.2-24B-Instruct-2506", mistral),
        ("mistralai-Ministral-3-14B-Reasoning-2512", mistral),
        ("unsloth-mistral-Devstral-Small-2507", mistral),
        ("google-gemma-4-31B-it", (["<|tool_call>", "<|tool_response>"], &MARKERS[5..], 2)),
        ("openai-gpt-oss-120b", ([" to=functions", "<|call|>"], &harmony[..], 1)),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            (["<|tool_call|>", granite.0[1]], &["<|tool_call|>"][..], 2),
        ),
        ("ibm-granite-granite-4.0", granite),
        ("ibm-granite-granite-4.1", granite),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", deepseek),
        ("deepseek-ai-DeepSeek-V3.1", deepseek),
        ("GLM-4.6", glm),
        ("GLM-4.7-Flash", glm),
    ];
    let failures = families.map(|(name, (around, markers, calls))| {
        let template = std::fs::read_to_string(folder.join(format!("{name}.jinja")))?;
        Family { template, around, markers, calls }.check().context(name)
    });
    let failures = Vec::from_iter(
        failures
            .iter()
            .filter_map(|outcome| outcome.as_ref().err())
            .map(|error| format!("{error:#}")),
    );
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
