//! Pipes, JSON in its several forms, and the settings of a flag or a line.

use super::*;
use crate::support::gguf_file::Contents;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

impl ChatModel {
    fn piping(&self, text: impl AsRef<[u8]>, args: &[&str]) -> Result<Command> {
        let mut command = self.with(args);
        command.stdin(std::fs::File::open(self.write("piped", text)?)?);
        Ok(command)
    }

    /// The output for these lines, also where some are refused.
    fn lines(&self, lines: &[Value], args: &[&str]) -> Result<Vec<Value>> {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        let output = self
            .piping(text, &[&["--json", "-n", "6", "--prompts", "-"], args].concat())?
            .output()?;
        json_lines(std::str::from_utf8(&output.stdout)?)
    }
}

#[test]
fn piped_text_is_the_prompt() -> Result<()> {
    let model = ChatModel::new()?;
    for text in ["One\ntwo", "{\"a\": 1}", "[1] See this"] {
        let want = answers(&mut model.with(&["--raw", "-p", text]))?;
        assert_eq!(answers(&mut model.piping(format!("{text}\r\n"), &["--raw"])?)?, want);
    }
    Ok(())
}

#[test]
fn piped_text_goes_in_front_of_each_prompt() -> Result<()> {
    let model = ChatModel::new()?;
    let want = answers(&mut model.with(&[
        "-p",
        "{\"prompt\": 1}\n\nWhy?",
        "-p",
        "{\"prompt\": 1}\n\nHow?",
    ]))?;
    assert_eq!(
        answers(&mut model.piping("{\"prompt\": 1}\n", &["-p", "Why?", "-p", "How?"])?)?,
        want
    );
    for nothing in ["", "\n"] {
        assert_error(
            answers(&mut model.piping(nothing, &["--system", "Review this."])?),
            &["nothing was piped in"],
        );
    }

    // A caller may leave stdin open, and never write to it.
    let (reader, _writer) = std::io::pipe()?;
    let (said, report) = run(model.with(&["-p", "Hi", "-n", "6"]).stdin(reader))?;
    assert_eq!(said, run(&mut model.with(&["-p", "Hi", "-n", "6"]))?.0);
    assert!(report.contains("stdin has been silent"), "{report}");
    Ok(())
}

#[test]
fn an_answer_that_is_cut_says_so() -> Result<()> {
    let model = ChatModel::new()?;
    let report = |flags: &[&str]| anyhow::Ok(run(model.with(&["-p", "Hi"]).args(flags))?.1);
    for (flags, said) in [
        (&["-n", "3"][..], "cut at 3 tokens. Raise --max-tokens"),
        (
            &["-n", "32000", "--num-blocks", "1"],
            "cut at 10 tokens. The context or the cache is full",
        ),
        (&["-n", "3", "-p", "Ho"], "2 of 2 answers were cut"),
    ] {
        assert!(report(flags)?.contains(said), "{}", report(flags)?);
    }
    model.write("chat_template.jinja", "{{ messages[0].content }}<think>")?;
    for flags in [&["-n", "3"][..], &["-n", "3", "--json"]] {
        assert!(report(flags)?.contains("still thinking"));
    }
    Ok(())
}

#[test]
fn the_users_own_keys_come_back() -> Result<()> {
    let line = json!({ "prompt": "x", "label": 1, "custom_id": "a", "image_url": [true], "answer": "4", "temprature": 1 });
    let model = ChatModel::new()?;
    let (said, report) = run(&mut model.piping(line.to_string(), &["--json", "-n", "2"])?)?;
    let got = json_lines(&said)?.remove(0);
    for key in ["label", "custom_id", "image_url", "temprature"] {
        assert!(got[key] == line[key] && report.contains(key), "{got} {report}");
    }
    assert_eq!(
        (&got["input_answer"], &got["answer"], &got["finish_reason"]),
        (&json!("4"), &Value::Null, &json!("length"))
    );
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_the_batch() -> Result<()> {
    let model = ChatModel::new()?;
    let peak_kib = |count: usize| {
        let line = |id| {
            format!(
                "{}\n",
                json!({ "prompt_tokens": [id % 200], "id": id, "note": "x".repeat(300) })
            )
        };
        let mut command =
            model.piping(String::from_iter((0..count).map(line)), &["--json", "-n", "1"])?;
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (mut peak, mut lines) = (None, 0);
        for (index, line) in BufReader::new(child.stdout.take().unwrap()).lines().enumerate() {
            assert_eq!(serde_json::from_str::<Value>(&line?)?["id"], index);
            // The lines that are still to come don't fit into the pipe, so the program is still there.
            if index + 1000 == count {
                let status = std::fs::read_to_string(format!("/proc/{}/status", child.id()))?;
                peak = status
                    .split_once("VmHWM:")
                    .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<usize>().ok());
            }
            lines += 1;
        }
        ensure!(child.wait()?.success() && lines == count);
        peak.context("no peak")
    };
    let (few, many) = (peak_kib(25_000)?, peak_kib(75_000)?);
    assert!(many < few + 10_000, "{few} KiB, and then {many}");
    Ok(())
}

#[test]
fn json_is_read_as_json_wherever_it_comes_from() -> Result<()> {
    let model = ChatModel::new()?;
    let want = answers(&mut model.with(&["-p", "One", "-p", "Two"]))?;
    let objects =
        json!([{ "prompt": "One" }, { "messages": [{ "role": "user", "content": "Two" }] }]);
    for text in
        [format!("{}\n{}", objects[0], objects[1]), objects.to_string(), format!("{objects:#}")]
    {
        for name in ["p.json", "p.ndjson", "p.jsonl", "p.txt", "p"] {
            assert_eq!(answers(model.with(&["--prompts"]).arg(model.write(name, &text)?))?, want);
        }
        assert_eq!(answers(&mut model.piping(&text, &["--prompts", "-"])?)?, want);
        assert_eq!(answers(&mut model.piping(&text, &[])?)?, want);
    }
    for text in ["[\"One\", \"Two\"]", "One\nTwo\n"] {
        assert_eq!(answers(&mut model.piping(text, &["--prompts", "-"])?)?, want);
    }
    assert_error(answers(&mut model.piping("{\"prompt\": \"One", &[])?), &["stdin, line 1", "EOF"]);
    assert_error(answers(&mut model.piping(b"H\0i\0", &["--prompts", "-"])?), &["NUL", "UTF-16"]);
    Ok(())
}

#[test]
fn a_lines_settings_are_those_of_the_flags() -> Result<()> {
    let model = ChatModel::new()?;
    let plain = answers(&mut model.with(&["-p", "Hi"]))?.remove(0);
    for (settings, flags) in [
        (json!({ "temperature": 1.5, "seed": 4 }), "--temperature 1.5 --seed 4 --top-k 0"),
        (json!({ "top_k": 50, "top_p": 0.9 }), "--top-k 50 --top-p 0.9 --threads 1"),
        (json!({ "min_p": 0.01 }), "--min-p 0.01"),
        (json!({ "repeat_penalty": 0.1 }), "--repeat-penalty 0.1"),
        (json!({ "system": "Shh" }), "--system Shh"),
    ] {
        let mut line = settings;
        line["prompt"] = "Hi".into();
        let want = answers(model.with(&["-p", "Hi"]).args(flags.split(' ')))?;
        assert_eq!(model.lines(&[line], &[])?, want);
        assert_ne!(want[0], plain, "{flags}");
    }

    // Token 0 is "!".
    let got = model.lines(
        &[
            json!({ "id": "a7", "prompt": "Hi", "max_tokens": 2, "top_logprobs": 3, "prompt_logprobs": true }),
            json!({ "prompt": "Hi", "logit_bias": { "0": 99 }, "stop": "!!!" }),
            json!({ "prompt": "Hi", "allowed_tokens": [0] }),
            json!({ "prompt": "Hi", "allowed_tokens": [0, 1, 2, 3, 4, 5], "presence_penalty": 99, "stop": [] }),
        ],
        &["--stop", "!!"],
    )?;
    let len = |row: usize, key: &str| got[row][key].as_array().unwrap().len();
    assert_eq!((&got[0]["id"], len(0, "tokens"), len(0, "prompt_logprobs")), (&json!("a7"), 2, 6));
    assert_eq!(
        (len(0, "top_logprobs"), &got[0]["top_logprobs"][1][0]["token"]),
        (2, &plain["tokens"][1])
    );
    assert_eq!(
        (len(1, "tokens"), &got[1]["text"], &got[1]["finish_reason"]),
        (3, &json!(""), &json!("stop"))
    );
    assert_eq!(len(2, "tokens"), 2);
    assert_eq!(
        std::collections::HashSet::<&Value>::from_iter(got[3]["tokens"].as_array().unwrap()).len(),
        6
    );
    // Output can be read again.
    assert_eq!(model.lines(&got[..1], &[])?[0]["tokens"], plain["tokens"]);
    Ok(())
}

#[test]
fn tools_and_schemas_from_a_line_or_from_a_flag() -> Result<()> {
    let model = ChatModel::new()?;
    let source = "{{ tools[0].function.description if tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}\
        <tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}{{ '!' if enable_thinking is false }}";
    // As an editor on Windows saves them.
    let saved = |name, text: &str| {
        model.write(name, format!("\u{feff}{text}\r\n")).map(|path| path.display().to_string())
    };
    let schema = json!({ "type": "object", "properties": { "a": { "enum": [1, 2] } }, "required": ["a"], "additionalProperties": false });
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": schema } }]);
    let flags = ["--chat-template", &saved("own.jinja", source)?, "--reasoning-effort", "none"];
    let (tools_file, schema_file) =
        (saved("tools.json", &tools.to_string())?, saved("schema.json", &schema.to_string())?);

    let mut line = json!({ "prompt": "Hi", "max_tokens": 200, "tool_choice": "required", "parallel_tool_calls": false });
    let from_flag =
        model.lines(&[line.clone()], &[&flags[..], &["--tools", &tools_file]].concat())?.remove(0);
    line["tools"] = tools;
    assert_eq!(model.lines(&[line.clone()], &flags)?, std::slice::from_ref(&from_flag));
    let call = &from_flag["tool_calls"][0]["function"];
    assert_eq!(
        (&from_flag["finish_reason"], &call["name"], &from_flag["answer"]),
        (&json!("tool_calls"), &json!("f"), &json!(""))
    );
    let shown = run(&mut model.piping(line.to_string(), &flags)?)?.0;
    assert_eq!(
        shown,
        format!("{{\"name\": \"f\", \"arguments\": {}}}\n", call["arguments"].as_str().unwrap())
    );
    line["max_tokens"] = 30.into();
    let cut = model.lines(&[line], &flags)?.remove(0);
    assert_eq!((&cut["finish_reason"], &cut["tool_calls"]), (&json!("length"), &Value::Null));

    for more in [&flags[..], &["--raw"]] {
        let said = run(model.with(&["-p", "Hi", "--schema", &schema_file]).args(more))?.0;
        assert!(
            [1, 2].map(|a| json!({ "a": a })).contains(&serde_json::from_str(&said)?),
            "{said}"
        );
    }
    assert_error(
        run(&mut model.with(&["--schema", &saved("bad.json", "{")?])),
        &["bad.json", "not JSON"],
    );
    assert_error(
        run(&mut model.with(&["--chat-template", &saved("bad.jinja", "{% if")?])),
        &["--chat-template", "syntax"],
    );
    Ok(())
}

#[test]
fn a_line_that_is_at_fault_is_refused_alone() -> Result<()> {
    let model = ChatModel::new()?;
    for (line, cause) in [
        (json!({ "prompt": "x".repeat(600) }), "context of 512"),
        (json!({ "prompt": "x".repeat(5 << 20) }), "limit of 4 MiB"),
        (json!({ "prompt_tokens": [99_999] }), "token 99999"),
        (json!({ "prompt": "Hi", "mirostat": 2 }), "\"mirostat\" is not supported"),
        (
            json!({ "prompt": "Hi", "tools": [{ "type": "function", "function": { "name": "f" } }] }),
            "cannot be given tools",
        ),
        (json!({ "prompt": "Hi", "n": 2 }), "\"n\" is not supported"),
        (json!({ "prompt_tokens": [1], "reasoning_effort": "low" }), "needs the chat template"),
        (json!({ "prompt": "Hi", "logprobs": 5 }), "\"logprobs\" is not supported"),
        (
            json!({ "prompt": "Hi", "temperature": 500 }),
            "temperature: expected a number from 0 to 100",
        ),
        (json!({ "prompt": "Hi", "max_tokens": "2" }), "max_tokens: expected a whole number"),
        (json!({ "prompt": "Hi", "max_tokens": 0 }), "max_tokens: expected a whole number from 1"),
        (json!({ "messages": [] }), "is empty"),
        (
            json!({ "messages": [{ "role": "assistant", "content": "", "tool_calls": [{}] }] }),
            "messages[0].tool_calls[0].function",
        ),
    ] {
        let got =
            model.lines(&[line, json!({ "prompt": "Hi", "topic": "x", "question_id": 8 })], &[])?;
        assert_eq!([&got[0]["finish_reason"], &got[1]["finish_reason"]], ["refused", "length"]);
        assert!(got[0]["error"].as_str().unwrap().contains(cause), "{}", got[0]["error"]);
    }
    Ok(())
}

#[test]
fn tokenizing_needs_no_weights() -> Result<()> {
    let model = ChatModel::new()?;
    let want = answers(&mut model.with(&["-p", "Hi"]))?.remove(0);
    std::fs::remove_file(model.0.path().join("model.safetensors"))?;
    let got = model.lines(&[json!({ "prompt": "Hi", "id": 3 })], &["--tokenize"])?;
    assert_eq!(got, [json!({ "prompt_tokens": want["prompt_tokens"], "id": 3 })]);

    let file = Contents { keys: Default::default(), tensors: Vec::new() }.with_vocabulary(&[]);
    let path = file.save(model.0.path().join("vocabulary.gguf"))?;
    let got = answers(&mut on_cpu(path, &["--tokenize", "--raw", "-p", "x"]))?;
    assert_eq!(got, [json!({ "prompt_tokens": [1, file.id("▁x")] })]);
    assert!(run(program().arg("--version"))?.0.contains(env!("CARGO_PKG_VERSION")));
    Ok(())
}

#[test]
fn thinking_is_shown_apart() -> Result<()> {
    let model = ChatModel::new()?;
    model.write("chat_template.jinja", "{{ messages[0].content }}<think>")?;
    let line = json!({ "prompt": "Hi", "allowed_tokens": [0] });
    let got = model.lines(std::slice::from_ref(&line), &[])?.remove(0);
    assert_eq!([&got["text"], &got["thinking"], &got["answer"]], ["!!!!!!", "!!!!!!", ""]);
    let (stdout, stderr) = run(&mut model.piping(line.to_string(), &["-n", "6"])?)?;
    assert!(stdout == "\n" && stderr.starts_with("!!!!!!"), "{stdout}{stderr}");
    Ok(())
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_and_then_the_program() -> Result<()> {
    let model = ChatModel::new()?;
    model.edit_config(json!({ "max_position_embeddings": 100_000 }))?;
    model.write(
        "tokenizer_config.json",
        json!({ "chat_template": "{{ messages[-1].content }}" }).to_string(),
    )?;
    let mut command = model.with(&["--chat", "-n", "90000", "--temperature", "5"]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (mut typed, mut said) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut asked = BufReader::new(child.stderr.take().unwrap()).split(b'>');
    let interrupt = || run(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    asked.next().context("no first prompt")??;
    writeln!(typed, "Hi")?;
    said.read_exact(&mut [0])?;
    interrupt()?;
    asked.next().context("no second prompt")??;
    interrupt()?;
    assert_eq!(child.wait()?.code(), Some(130));
    assert!(BufReader::new(said).bytes().count() < 50_000);
    Ok(())
}

#[test]
fn drafts_change_no_line() -> Result<()> {
    let model = ChatModel::new()?;
    let lines = [
        json!({ "prompt": "abab", "allowed_tokens": [64, 65], "max_tokens": 90, "stop": "bbabb", "temperature": 5 }),
        json!({ "prompt": "abab", "allowed_tokens": [64], "max_tokens": 90, "stop": "a".repeat(50) }),
        json!({ "prompt": "Hi", "repeat_penalty": 1.3, "max_tokens": 40 }),
    ];
    let wanted = model.lines(&lines, &["--batch-invariant"])?;
    assert_eq!(wanted[1]["tokens"].as_array().map(Vec::len), Some(50));
    for draft in ["lookup", model.0.path().to_str().unwrap()] {
        assert_eq!(model.lines(&lines, &["--batch-invariant", "--draft", draft])?, wanted);
    }
    let report = run(&mut model.piping(lines[1].to_string(), &["--draft", "lookup"])?)?.1;
    assert!(report.contains("tokens accepted"), "{report}");
    Ok(())
}

#[test]
fn a_draft_model_with_other_tokens_is_refused() -> Result<()> {
    let (model, draft) = (ChatModel::new()?, ChatModel::new()?);
    let tokenizer = std::fs::read_to_string(draft.0.path().join("tokenizer.json"))?;
    draft.write("tokenizer.json", tokenizer.replace("\"a\":", "\"zz\":"))?;
    let refused =
        answers(&mut model.with(&["-p", "Hi", "--draft", draft.0.path().to_str().unwrap()]));
    assert_error(refused, &["another vocabulary", "token 64 is \"zz\", and the model's is \"a\""]);
    Ok(())
}
