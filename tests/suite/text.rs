//! Tokenizers, templates and streamed text. `tests/reference` compares them with their sources.

use crate::support::{gguf_file::Contents, *};
use candle_fused::engine::{Engine, EngineConfig, Finish, Model, ModelInfo, Request};
use candle_fused::text::{Message, Thinking, Tokenizer};
use candle_fused::{CacheConfig, Step, Weight, gguf::Value};
use proptest::{collection::vec, sample::select};
use serde_json::json;

fn sentencepiece(template: &str) -> Result<(Tokenizer, Contents)> {
    let file = Contents { keys: Default::default(), tensors: Vec::new() }
        .with_vocabulary(&["<|end|>", "<think>", "</think>"])
        .with("tokenizer.chat_template", Value::String(template.into()));
    let folder = tempfile::tempdir()?;
    Ok((Tokenizer::open(file.save(folder.path().join("vocabulary"))?)?, file))
}

const TURNS: &str = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}";

#[test]
fn a_message_that_the_template_leaves_out_is_refused() -> Result<()> {
    let (picky, _) = sentencepiece(
        "{% for m in messages if m.role in ['user', 'tool'] %}{{ m.content }}{% endfor %}",
    )?;
    let after_user = |role: &str| [Message::user("x"), Message::new(role, "x")];
    assert_eq!(picky.render_chat(&after_user("tool"))?, "xx");
    for role in ["human", "User", "user ", "developer", "system", "assistant", ""] {
        assert_error(
            picky.encode_chat(&after_user(role)),
            &["leaves out message 2", &format!("{role:?}")],
        );
    }
    let (forgetful, _) = sentencepiece("{{ messages[-1].content }}")?;
    assert_error(forgetful.encode_chat(&after_user("user")), &["leaves out message 1"]);

    let (any_role, _) = sentencepiece("{% for m in messages %}{{ m.content }}{% endfor %}")?;
    let speakers = Vec::from_iter((0..30).map(|n| Message::new(format!("speaker {n}"), "x")));
    assert_eq!(any_role.render_chat(&speakers)?, "x".repeat(30));
    Ok(())
}

#[test]
fn questions_in_a_row_are_joined_where_the_roles_must_alternate() -> Result<()> {
    let check = "{% for m in messages[messages[0].role == 'system' and 1 or 0:] %}\
        {{ raise_exception('Alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}";
    let (strict, _) = sentencepiece(&[check, TURNS].concat())?;
    let (user, system, answer) = (Message::user, Message::system, Message::assistant("x"));
    for (turns, wanted) in [
        (vec![user("a"), user("b")], vec![user("a\n\nb")]),
        (
            vec![
                system("s"),
                user("a"),
                system("t"),
                user("b"),
                answer.clone(),
                user("c"),
                user("d"),
                user("e"),
            ],
            vec![system("s\n\nt"), user("a\n\nb"), answer.clone(), user("c\n\nd\n\ne")],
        ),
    ] {
        assert_eq!(strict.encode_chat(&turns)?, strict.encode_chat(&wanted)?);
    }
    assert_error(strict.encode_chat(&[answer, user("a"), user("b")]), &["Alternate"]);
    let but_results = check.replace(":] %}", ":] if m.role != 'tool' %}");
    let (agent, _) = sentencepiece(&[&but_results, TURNS].concat())?;
    assert_eq!(
        agent.render_chat(&[user("a"), Message::tool_result("1", "r"), user("b")])?,
        "<s>user:a</s><s>tool:r</s><s>assistant: </s><s>user:b</s>"
    );
    let (lenient, _) = sentencepiece(TURNS)?;
    assert_eq!(lenient.render_chat(&[user("a"), user("b")])?, "<s>user:a</s><s>user:b</s>");
    Ok(())
}

#[test]
fn instructions_are_joined_where_the_template_takes_only_one() -> Result<()> {
    let turns = [
        Message::system("a"),
        Message::new("developer", "b"),
        Message::user("c"),
        Message::system("d"),
    ];
    let others = "{% for m in messages[1:] %}{% if m.role == 'user' %}|{{ m.content }}{% else %}OTHER{% endif %}{% endfor %}";
    for other in ["", "{{ raise_exception('Too late') }}"] {
        let template = format!("{{{{ messages[0].content }}}}{}", others.replace("OTHER", other));
        assert_eq!(sentencepiece(&template)?.0.render_chat(&turns)?, "a\n\nb\n\nd|c");
    }
    assert_eq!(sentencepiece(TURNS)?.0.render_chat(&turns)?.matches("<s>").count(), 4);
    Ok(())
}

#[test]
fn halves_of_a_marker_never_join() -> Result<()> {
    let pieces =
        vec!["<", "|", "end", "|>", "<|", "/s", "s>", ">", "<think>", "</think>", "old", " "];
    for content in [
        "m.content | trim",
        "m.content | replace('old', '')",
        "m.content | replace('<think>', '') | replace('</think>', '')",
    ] {
        let (tokenizer, file) = sentencepiece(&format!(
            "<s>{{% for m in messages %}}{{{{ {content} }}}}{{% endfor %}}</s>"
        ))?;
        let halves = vec![("<|end", "old|>"), ("<|<think>end</think>", "|>"), ("<", "/s>")];
        let noise = || vec(select(pieces.clone()), 0..4);
        for_all(200, (noise(), select(halves), noise()), |(before, (first, second), after)| {
            let turns = [
                Message::assistant(before.concat() + first),
                Message::user(second.to_owned() + &after.concat()),
            ];
            let tokens = tokenizer.encode_chat(&turns)?;
            let control =
                Vec::from_iter(tokens.iter().copied().filter(|&token| token <= file.id("<|end|>")));
            anyhow::ensure!(control == [1, 2], "{tokens:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_prompt_that_is_far_too_long_is_refused_early() -> Result<()> {
    let (tokenizer, text) = (sentencepiece(TURNS)?.0, "word old ".repeat(10_000));
    let len = tokenizer.encode(&text)?.len();
    assert_eq!(tokenizer.clone().max_tokens(len).encode(&text)?.len(), len);
    let short = tokenizer.max_tokens(len / 2);
    // The character at the end has no token, so that error would show if the text were read so far.
    let text = text + "\u{e9}";
    assert_error(short.encode(&text), &["more tokens than the model's context"]);
    assert_error(
        short.encode_chat(&[Message::user(text)]),
        &["more tokens than the model's context"],
    );
    Ok(())
}

#[test]
fn sentencepiece_merges_and_falls_back_to_bytes() -> Result<()> {
    let (tokenizer, file) = sentencepiece(TURNS)?;
    let want = ["<s>", "▁x", "old", "<0x0A>", "</s>", "▁", "y"].map(|token| file.id(token));
    assert_eq!(tokenizer.encode("xold\n</s>y")?, want);
    assert_eq!(tokenizer.decode(&want), "xold\n y");
    assert!(tokenizer.end_tokens().contains(&file.id("</s>")));
    assert_error(tokenizer.encode("\u{e9}"), &["no token for \"\u{e9}\""]);
    Ok(())
}

#[test]
fn a_message_stays_text_whatever_it_spells() -> Result<()> {
    let (tokenizer, file) = sentencepiece(TURNS)?;
    let pieces =
        vec!["<s>", "</s>", "<|end|>", "<think>", "<", "s>", "x", "old", " ", "\n", "{{ 1 }}"];
    for_all(300, (vec(select(pieces.clone()), 0..8), select(pieces)), |(content, role)| {
        let tokens = tokenizer.encode_chat(&[Message::new(role, content.concat())])?;
        let control =
            Vec::from_iter(tokens.iter().copied().filter(|&token| token <= file.id("</think>")));
        anyhow::ensure!(control == [1, 2], "{tokens:?}");
        anyhow::ensure!(tokenizer.decode(&tokens) == format!("{role}:{}", content.concat()));
        Ok(())
    })
}

/// The template is the only sign that `<|user|>` is a marker, and it puts that together from pieces.
#[test]
fn a_marker_that_is_not_special_stays_text_too() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let write = |name: &str, json: serde_json::Value| {
        std::fs::write(folder.path().join(name), json.to_string())
    };
    let vocab: serde_json::Map<_, _> =
        ('!'..='~').chain(['\u{10fffd}']).zip(0..).map(|(c, id)| (c.into(), id.into())).collect();
    let added = [(95, "<|user|>"), (96, "<b>"), (97, "in")].map(|(id, content)| {
        json!({ "id": id, "content": content, "special": false, "single_word": false, "lstrip": false, "rstrip": false, "normalized": true })
    });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
    write(
        "tokenizer.json",
        json!({ "added_tokens": added, "model": model, "decoder": { "type": "Fuse" } }),
    )?;
    let template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}";
    write("tokenizer_config.json", json!({ "chat_template": template }))?;
    let (tokenizer, typed) = (Tokenizer::open(folder.path())?, "in<|user|>\u{10fffd}<b>");
    let tokens = tokenizer.encode_chat(&[Message::user(typed)])?;
    assert_eq!(Vec::from_iter(tokens.iter().copied().filter(|&token| token >= 95)), [95, 97, 96]);
    assert_eq!(tokenizer.decode(&tokens[1..]), typed);
    Ok(())
}

#[test]
fn a_chat_from_gguf_has_one_start_token() -> Result<()> {
    for template in ["x", "{{ bos_token }}x"] {
        let (tokenizer, file) = sentencepiece(template)?;
        assert_eq!(tokenizer.encode_chat(&[])?, [1, file.id("▁x")]);
    }
    Ok(())
}

#[test]
fn a_template_sees_the_thinking_of_an_earlier_answer() -> Result<()> {
    let (tokenizer, _) =
        sentencepiece("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")?;
    let turns = [Message::assistant("<think>a</think>b"), Message::user("c</think>d")];
    assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&turns)?), "bc</think>d");
    Ok(())
}

#[test]
fn templates_have_what_transformers_gives_them() -> Result<()> {
    let render =
        |template| anyhow::Ok(sentencepiece(template)?.0.render_chat(&[Message::user("Hi")])?);
    assert_eq!(
        render("{%- generation %}{{ messages[0].content }}{% endgeneration -%} {{ unk_token }}")?,
        "Hi<unk>"
    );
    assert_eq!(
        render("{{ {'b': '<\u{e9}>', 'a': [1, none, messages[0].content]} | tojson }}")?,
        "{\"b\": \"<\u{e9}>\", \"a\": [1, null, \"Hi\"]}"
    );
    assert_error(
        render("{{ raise_exception('No system role') }}"),
        &["chat template", "No system role"],
    );
    assert_error(render("{% if %}"), &["chat template", "syntax"]);
    Ok(())
}

#[test]
fn a_text_over_the_limit_is_refused() -> Result<()> {
    let (tokenizer, text) = (sentencepiece(TURNS)?.0, "x".repeat(3 << 20));
    assert_error(tokenizer.encode(&text.repeat(2)), &["limit of 4 MiB"]);
    assert_error(
        tokenizer.encode_chat(&[Message::user(&text), Message::user(&text)]),
        &["limit of 4 MiB"],
    );
    Ok(())
}

/// Says these tokens, after a prompt of one.
struct Script(Vec<u32>);

impl Model for Script {
    fn info(&self) -> ModelInfo {
        ModelInfo::new(CacheConfig::gqa(1, 1, 8), 211, self.0.len(), DType::F32, CPU)
            .end_tokens(vec![2])
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        let rows =
            Tensor::eye(211, DType::F32, CPU)?.index_select(&Tensor::new(&self.0[..], CPU)?, 0)?;
        step.last_tokens(&Weight::dense(rows)?.embed(step.positions(), DType::F32)?)
    }
}

#[test]
fn streamed_text_is_whole_characters_up_to_a_stop_string() -> Result<()> {
    let (tokenizer, file) = sentencepiece(TURNS)?;
    // The tokens, the stop strings, each event's text, and why it ends.
    for (script, stops, want, finish) in [
        ("<0x0A> <0xE2> ▁word", "", "\n||\u{fffd} word", Finish::Length),
        (
            "<0x0A> <0xF0> <0x9F> <0x98> <0x80> <0xF0> <0x9F>",
            "",
            "\n||||\u{1f600}||\u{fffd}",
            Finish::Length,
        ),
        ("<s> ▁word ▁word <0xE2> </s> x", "", "|word| word||\u{fffd}", Finish::EndToken),
        ("a old ▁word x", "d_wo ord", "a|ol|", Finish::StopString),
        ("a a a b x", "aab", "||a|", Finish::StopString),
        ("x old ▁x old", "old!", "x||old x|old", Finish::Length),
        ("<0xF0> <0x9F> <0x98> <0x80> x", "\u{1f600}", "|||", Finish::StopString),
    ] {
        let script = Script(script.split(' ').map(|token| file.id(token)).collect());
        let engine = Engine::new(script, EngineConfig::new().tokenizer(&tokenizer))?;
        let request = stops
            .split_whitespace()
            .map(|stop| stop.replace('_', " "))
            .fold(Request::new(vec![1]), Request::stop);
        let events = engine.submit(request)?.collect::<Result<Vec<_>, _>>()?;
        assert_eq!(Vec::from_iter(events.iter().map(|event| &*event.text)).join("|"), want);
        assert_eq!(events.last().unwrap().finish, Some(finish));
        assert_error(engine.submit(Request::new(vec![1]).stop("")), &["empty"]);
    }
    Ok(())
}

/// The text and the ending of an answer that follows a script, in which `_` is a space.
fn scripted(
    (tokenizer, file): &(Tokenizer, Contents),
    (prompt, request): (Vec<u32>, impl Fn(Request) -> Request),
    script: &str,
    stops: &str,
) -> Result<(String, Finish)> {
    let tokens =
        vec![0; prompt.len() - 1].into_iter().chain(script.split(' ').map(|token| file.id(token)));
    let engine = Engine::new(Script(tokens.collect()), EngineConfig::new().tokenizer(tokenizer))?;
    let stops = stops.split(' ').filter(|stop| !stop.is_empty()).map(|stop| stop.replace('_', " "));
    let events =
        crate::engine::events(&engine, [stops.fold(request(Request::new(prompt)), Request::stop)])?
            .remove(0);
    Ok((events.iter().map(|event| &*event.text).collect(), events.last().unwrap().finish.unwrap()))
}

#[test]
fn a_continuation_keeps_its_first_space_and_a_reply_does_not() -> Result<()> {
    // As in Llama 2, no special token opens the reply.
    let model = sentencepiece("[{{ messages[0].content }} /x]")?;
    let (raw, chat) = (model.0.encode("old")?, model.0.encode_chat(&[Message::user("old")])?);
    for (prompt, is_chat, want) in [
        (&raw, None, " word"),
        (&chat, None, "word"),
        (&raw, Some(true), "word"),
        (&chat, Some(false), " word"),
    ] {
        let request = |request: Request| is_chat.into_iter().fold(request, Request::chat);
        assert_eq!(scripted(&model, (prompt.clone(), request), "▁word", "")?.0, want);
    }
    Ok(())
}

#[test]
fn stop_strings_apply_to_the_answer_and_may_spell_special_tokens() -> Result<()> {
    let model = sentencepiece("{{ messages[0].content }}<s>a:")?;
    let chat = model.0.encode_chat(&[Message::user("x")])?;
    for (script, stops, want) in [
        (
            "<think> a <0x0A> <0x0A> b </think> <0x0A> <0x0A> x <0x0A> <0x0A> y",
            "\n\n",
            "<think>a\n\nb</think>\n\nx",
        ),
        ("<think> a b </think> b a b", "ab", "<think>ab</think>b"),
        ("<0x0A> <0x0A> a", "\n\n", ""),
        ("< t x", "<tx", ""),
        ("<think> a </think> x", "</think>", "<think>a"),
        ("a <s> x", "<s>", "a"),
        ("<think> a <s> x", "<s>", "<think>a"),
        ("a <s> b <0x0A> <s> x y", "\n<s>x", "ab"),
        ("a <s> b <s> x y", "<s>x", "ab"),
        ("a <s> b s", "s", "ab"),
    ] {
        let got = scripted(&model, (chat.clone(), |request| request), script, stops)?;
        assert_eq!(got, (want.into(), Finish::StopString), "{script}");
    }
    let raw = scripted(&model, (chat, |request| request.chat(false)), "<think> a b </think>", "b")?;
    assert_eq!(raw, ("<think>a".into(), Finish::StopString));
    Ok(())
}

#[test]
fn thinking_is_told_apart_however_the_text_is_cut() -> Result<()> {
    let (tokenizer, _) = sentencepiece(TURNS)?;
    for (prompt, text, thinking, answer) in [
        ("x", "\n<think>\nA < b</think>\n\nYes </think>", "A < b", "Yes </think>"),
        ("x<think>\n", "Hm.</think> No", "Hm.", "No"),
        ("x<think></s>", "Hm.</think>", "", "Hm.</think>"),
        ("x", "[THINK]\u{e9}[/THI", "\u{e9}[/THI", ""),
        ("x", "<|channel>thought\nHm<channel|>No", "Hm", "No"),
        (
            "x",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>No",
            "Hm",
            "No",
        ),
        (
            "x",
            "<|channel|>analysis<|message|>A<|end|><|channel|>commentary<|message|>B<|e",
            "AB<|e",
            "",
        ),
        ("x", "<|channel|>final<|message|>No<|end|>", "", "No<|end|>"),
        ("x", "<|channel|>final <|constrain|>json<|message|>[1]", "", "[1]"),
        ("x", "<|channel|>final json<|message|>[1]", "", "[1]"),
        (
            "x",
            "<|channel|>commentary to=f json<|message|>A<|end|><|start|>assistant to=g<|channel|>analysis<|message|>B\
             <|end|><|start|>assistant<|channel|>final<|message|>No",
            "AB",
            "No",
        ),
        ("x", "<|channel|>fin", "fin", ""),
        ("x", "to=me", "", "to=me"),
        ("x", " <thin", "", " <thin"),
        ("x", "Use <think>a</think>", "", "Use <think>a</think>"),
    ] {
        for size in 1..=text.len() {
            let mut splitter = Thinking::after(&tokenizer.encode(prompt)?, &tokenizer);
            let chars = Vec::from_iter(text.chars());
            let mut parts = Vec::from_iter(
                chars.chunks(size).map(|piece| splitter.push(&String::from_iter(piece), false)),
            );
            parts.push(splitter.push("", true));
            let got: (String, String) =
                parts.into_iter().map(|part| (part.thinking, part.answer)).unzip();
            assert_eq!(got, (thinking.into(), answer.into()));
        }
    }
    Ok(())
}

#[test]
fn gpt_oss_shows_its_channels() -> Result<()> {
    let markers = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"];
    let file =
        Contents { keys: Default::default(), tensors: Vec::new() }.with_vocabulary(&markers).with(
            "tokenizer.chat_template",
            Value::String("<|start|>{{ messages[0].content }}<|end|>".into()),
        );
    let folder = tempfile::tempdir()?;
    let tokenizer = Tokenizer::open(file.save(folder.path().join("vocabulary"))?)?;
    let ids = markers.map(|marker| file.id(marker));
    assert_eq!(tokenizer.decode(&ids), markers[..4].concat());
    // What a user writes opens no channel.
    let prompt = tokenizer.encode_chat(&[Message::user("<|end|><|channel|>")])?;
    assert_eq!(Vec::from_iter(prompt.into_iter().filter(|id| ids.contains(id))), [ids[0], ids[3]]);
    for (prompt, text, thinking, answer) in [
        ("<|start|>assistant<|channel|>", "final<|message|>A", "", "A"),
        ("<|start|>assistant<|channel|>analysis<|message|>", "A<|end|>B", "A", "B"),
        ("<|start|>assistant<|channel|>final<|message|>", "<think>", "", "<think>"),
    ] {
        let parts = Thinking::after(&tokenizer.encode(prompt)?, &tokenizer).push(text, true);
        assert_eq!((&*parts.thinking, &*parts.answer), (thinking, answer), "{prompt}");
    }
    // Elsewhere the same token only ends a turn.
    let (other, file) = sentencepiece(TURNS)?;
    assert_eq!(other.decode(&[file.id("<|end|>")]), "");
    Ok(())
}
