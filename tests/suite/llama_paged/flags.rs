//! Every flag of the two programs, through the programs themselves, on each device.

use super::golden::{check, repeated};
use super::*;
use crate::support::goldens::{EXACT, LOSSY, ROUNDED, Stored};
use std::collections::BTreeSet;

/// The model's flags, each with the tolerance that it leaves. `MODEL` stands for the model's own folder.
const MODEL_FLAGS: [(&str, f64); 20] = [
    ("", ROUNDED),
    ("--dtype f32 --batch-invariant", EXACT),
    ("--batch-invariant", ROUNDED),
    ("--dtype f16 --tokenizer MODEL", ROUNDED),
    ("--dtype bf16 --kv-dtype f16", ROUNDED),
    ("--dtype f32 --kv-dtype bf16", ROUNDED),
    ("--kv-dtype f32", ROUNDED),
    ("--chat-template MODEL/own.jinja", ROUNDED),
    ("--kv-dtype fp8", LOSSY),
    ("--quantize q8_0 --dtype bf16", ROUNDED),
    ("--draft lookup", ROUNDED),
    ("--draft none", ROUNDED),
    ("--draft MODEL --dtype f32", EXACT),
    ("--draft MODEL --batch-invariant --no-graphs", ROUNDED),
    ("--block-size 5 --num-blocks 40 --max-batch-tokens 17", ROUNDED),
    ("--threads 1 --type-42 Q2_0", ROUNDED),
    ("--ranks 1 --rank 0 --leader 127.0.0.1:0", ROUNDED),
    ("--cpu --dtype f32", EXACT),
    ("--gpu 0", ROUNDED),
    ("--gpus 0", ROUNDED),
];

/// The cases that apply to a device, with the flags that select it.
fn model_flags(model: &ChatModel, device: &Device) -> Vec<(Vec<String>, f64)> {
    let folder = model.0.path().to_str().unwrap();
    let applies = |(flags, _): &(&str, f64)| device.is_cuda() || !flags.contains("--gpu");
    let spelled = |(flags, tolerance): (&str, f64)| {
        let on_cpu = (device.is_cpu() && !flags.contains("--cpu")).then_some("--cpu");
        let words = ["--model", "MODEL"].into_iter().chain(on_cpu).chain(flags.split_whitespace());
        (words.map(|word| word.replace("MODEL", folder)).collect(), tolerance)
    };
    MODEL_FLAGS.into_iter().filter(applies).map(spelled).collect()
}

/// The model has no end token here, as the golden answers go on past it.
fn endless_model() -> Result<ChatModel> {
    let model = ChatModel::new()?;
    model.write("tokenizer_config.json", json!({ "chat_template": TEMPLATE }).to_string())?;
    model.write("own.jinja", "{{ messages[0].content }}")?;
    Ok(model)
}

/// A new flag fails this until it has a case. Those of `--image` and `--mmproj` are in `tests/reference/test_images.py`.
fn assert_all_tried(mut program: Command, tried: &str) -> Result<()> {
    let all_tried = MODEL_FLAGS.map(|(flags, _)| flags).join(" ")
        + " --model --revision --mmproj --help --version "
        + tried;
    let (help, tried) =
        (run(program.arg("--help"))?.0, BTreeSet::from_iter(all_tried.split_whitespace()));
    let flags = help.lines().filter(|line| line.trim_start().starts_with('-'));
    for flag in
        flags.filter_map(|line| line.split_whitespace().take(2).find(|word| word.starts_with("--")))
    {
        assert!(tried.contains(flag), "{flag} has no case");
    }
    Ok(())
}

on_each_device! {
    fn the_models_flags_give_the_golden_answers(device) {
        let (model, batch) = (endless_model()?, repeated(&Stored::named("tiny-llama3").golden, 20)?);
        for (flags, tolerance) in model_flags(&model, device) {
            check(program().args(flags), batch.path().to_str().unwrap(), tolerance)?;
        }
    }

    fn the_other_flags_do_as_on_the_cpu(device) {
        let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
        let (hub, _) = super::hub::serve(model.0.path(), super::hub::Faults::default())?;
        // The CPU and CUDA draw in different orders, so each draw is left with one token to choose.
        let cases = [
            "--prompt Hi --system Shh --max-tokens 9",
            "--prompt Hi --prompt Ho --raw --json --max-tokens 9 --stop e --repeat-penalty 1.5",
            "--prompts - --max-tokens 9 --temperature 2 --top-k 1 --seed 4",
            "--prompts - --max-tokens 9 --top-p 0.000001",
            "--prompts - --max-tokens 9 --min-p 1",
            "--chat --max-tokens 9",
            "--prompt Hi --tokenize",
            "--prompt Hi --tools MODEL/tools.json --schema MODEL/schema.json --reasoning-effort none",
        ];
        model.write("tools.json", "[]")?;
        model.write("schema.json", r#"{"enum": ["yes", "no"]}"#)?;
        for flags in cases {
            let said = |on_cpu: bool| {
                let mut command = program();
                command.args(["--model", "test/open", "--revision", "v1", "--dtype", "f32"]).args(on_cpu.then_some("--cpu"));
                command.env("HF_ENDPOINT", &hub).env("HF_HUB_CACHE", cache.path());
                let said = super::run(command.args(flags.split(' ').map(|word| word.replace("MODEL", model.0.path().to_str().unwrap()))).stdin(std::fs::File::open(model.write("typed", "One\nTwo\n")?)?))?.0;
                anyhow::Ok(match flags.contains("--json") {
                    true => json_lines(&said)?.iter().map(|line| line["tokens"].to_string()).collect(),
                    false => said,
                })
            };
            let got = said(device.is_cpu())?;
            assert!(got.len() > 2 && got == said(true)?, "{flags}: {got}");
        }
        assert_all_tried(program(), &(cases.join(" ") + " --image"))?;
    }
}

#[cfg(feature = "serve")]
mod of_the_server {
    use super::*;
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Child, Stdio};

    const OWN_FLAGS: &str = "--host 127.0.0.1 --port 0 --api-key secret --allow-host any --allow-origin https://example.com --alias a --context 256 --max-queue 40 --no-images";

    fn server() -> Command {
        Command::new(Path::new(program().get_program()).with_file_name("llama_serve"))
    }

    struct Running(Child, String);

    impl Running {
        fn start(flags: &[String]) -> Result<Self> {
            let child =
                server().args(OWN_FLAGS.split(' ')).args(flags).stderr(Stdio::piped()).spawn()?;
            let (mut running, mut line) = (Self(child, String::new()), String::new());
            BufReader::new(running.0.stderr.as_mut().unwrap()).read_line(&mut line)?;
            running.1 = line.trim().split_once("http://").context(line.clone())?.1.into();
            Ok(running)
        }

        fn complete(&self, body: Value) -> Result<Value> {
            let (mut stream, body) = (std::net::TcpStream::connect(&self.1)?, body.to_string());
            // In HTTP/1.0 a reply comes in one piece.
            let head =
                "POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer secret\r\nContent-Length";
            write!(stream, "{head}: {}\r\n\r\n{body}", body.len())?;
            let reply = std::io::read_to_string(stream)?;
            ensure!(reply.contains(" 200 OK"), "{reply}");
            Ok(serde_json::from_str(reply.split_once("\r\n\r\n").context("no body")?.1)?)
        }
    }

    impl Drop for Running {
        fn drop(&mut self) {
            self.0.kill().and(self.0.wait()).ok();
        }
    }

    on_each_device! {
        fn give_the_golden_answers(device) {
            let (model, lines) = (endless_model()?, Stored::named("tiny-llama3").lines()?);
            let prompts = Vec::from_iter(lines.iter().map(|line| &line.prompt_tokens));
            for (flags, tolerance) in model_flags(&model, device) {
                let server = Running::start(&flags).with_context(|| format!("{flags:?}"))?;
                let reply = server.complete(json!({ "prompt": prompts, "n": 4, "temperature": 0, "logprobs": 0, "max_tokens": 8 }))?;
                for index in 0..4 * lines.len() {
                    let (line, got) = (&lines[index / 4], &reply["choices"][index]["logprobs"]["token_logprobs"]);
                    // After a near tie the tokens may differ.
                    let comparable = 1 + line.margins.iter().take(7).take_while(|&&margin| margin > 2. * tolerance).count();
                    for (step, want) in line.logprobs.iter().take(comparable).enumerate() {
                        let error = (got[step].as_f64().context("no log-probability")? - want).abs();
                        assert!(error <= tolerance, "{flags:?}: step {step} of choice {index} is off by {error}");
                    }
                }
                let schema = json!({ "type": "json_schema", "json_schema": { "schema": { "enum": ["yes", "no"] } } });
                let text = server.complete(json!({ "prompt": "Hi", "response_format": schema }))?["choices"][0]["text"].take();
                assert!(text == "\"yes\"" || text == "\"no\"", "{flags:?}: {text}");
            }
            assert_all_tried(server(), OWN_FLAGS)?;
        }
    }
}
