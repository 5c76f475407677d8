//! Embedders and rerankers, against what sentence-transformers gives. `tests/reference/embedders.py` makes the files.

use crate::support::*;
use anyhow::ensure;
use candle_fused::Quantization;
use candle_fused::embed::{Cause, EmbedError, Embedder, Input, Options, PretrainedEmbedder};
use candle_fused::models::Pretrained;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MODELS: [&str; 5] = ["xlm-roberta", "modernbert", "qwen3", "bert-reranker", "qwen3-reranker"];
const QUERY: &str = "What does the café sell?";
const EXACT: f32 = 1e-4;
/// The results lie within ±1, and the weights are wide.
const ROUNDED: f32 = 0.05;

#[derive(serde::Deserialize)]
struct Line {
    text: String,
    result: Vec<f32>,
}

fn folder(name: &str) -> PathBuf {
    Path::new("tests/data/embedders").join(name)
}

fn lines(name: &str) -> Result<Vec<Line>> {
    let text = std::fs::read_to_string(folder(name).join("expected.jsonl"))?;
    Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn open(name: &str) -> Result<PretrainedEmbedder> {
    Ok(PretrainedEmbedder::open(folder(name))?)
}

/// A score is a vector of one number here.
fn each_result<'a>(
    model: &Embedder,
    texts: impl IntoIterator<Item = &'a str>,
    options: &Options,
) -> Result<Vec<Result<Vec<f32>, EmbedError>>> {
    Ok(match model.dimensions() {
        Some(_) => model.embed(texts, options)?.collect(),
        None => model.rerank(QUERY, texts, options)?.map(|score| Ok(vec![score?])).collect(),
    })
}

fn results(model: &Embedder, lines: &[&Line]) -> Result<Vec<Vec<f32>>> {
    let each =
        each_result(model, lines.iter().map(|line| &*line.text), &Options::new().truncate(true))?;
    Ok(each.into_iter().collect::<Result<_, _>>()?)
}

fn ensure_near(got: &[Vec<f32>], lines: &[&Line], tolerance: f32) -> Result<()> {
    ensure!(got.len() == lines.len());
    for (index, (got, Line { result, .. })) in got.iter().zip(lines).enumerate() {
        let is_near = got.iter().zip(result).all(|(got, want)| (got - want).abs() <= tolerance);
        ensure!(got.len() == result.len() && is_near, "text {index}: {got:?} is not {result:?}");
    }
    Ok(())
}

fn copy_of(name: &str) -> Result<tempfile::TempDir> {
    fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(to)?;
        std::fs::read_dir(from)?.try_for_each(|entry| match entry?.file_name() {
            name if from.join(&name).is_dir() => copy(&from.join(&name), &to.join(&name)),
            name => std::fs::copy(from.join(&name), to.join(&name)).map(drop),
        })
    }
    let made = tempfile::tempdir()?;
    copy(&folder(name), made.path())?;
    Ok(made)
}

on_each_device! {
    fn callers_in_random_mixes_get_the_stored_results(device) {
        let mut rng = StdRng::seed_from_u64(0);
        for name in MODELS {
            let lines = lines(name)?;
            // Sizes lie on both sides of a window's 1,024 texts, and budgets on both sides of a text's 128 tokens.
            for (most, budget) in [(1, Some(1)), (17, Some(127)), (65, Some(129)), (300, Some(40_000)), (1025, None)] {
                let model = open(name)?.max_batch_tokens(budget).load(DType::F32, device)?;
                let kinds = if most > 300 { 4 } else { lines.len() };
                let mixes = [most, most - 1, most / 3].map(|count| Vec::from_iter((0..count).map(|_| &lines[rng.random_range(0..kinds)])));
                std::thread::scope(|scope| {
                    let callers = mixes.each_ref().map(|mix| scope.spawn(|| ensure_near(&results(&model, mix)?, mix, EXACT)));
                    callers.into_iter().try_for_each(|caller| caller.join().unwrap())
                }).map_err(|error| error.context(format!("{name}, {most} texts")))?;
                let stats = model.stats();
                assert_eq!((stats.texts, stats.waiting_texts), (mixes.iter().map(Vec::len).sum(), 0));
                assert!(stats.tokens <= stats.batches * budget.unwrap_or(1 << 14).max(model.context()));
                // Under a small budget, whether two texts fit together depends on the callers' timing.
                assert!(budget.is_some_and(|budget| budget < 256) || stats.batches < stats.texts / 10);
            }
        }
    }

    fn under_invariance_a_text_has_the_same_bits_in_any_batch(device) {
        for (name, dtype) in MODELS.into_iter().flat_map(|name| DTYPES.map(|dtype| (name, dtype))) {
            let (lines, model) = (lines(name)?, open(name)?.batch_invariant(true).load(dtype, device)?);
            let mix = Vec::from_iter((0..70).map(|index| &lines[index * 7 % lines.len()]));
            let together = results(&model, &mix)?;
            ensure_near(&together, &mix, if dtype == DType::F32 { EXACT } else { ROUNDED })?;
            for (index, line) in mix.iter().enumerate().skip(mix.len() - lines.len()) {
                assert_eq!(results(&model, &[line])?[0], together[index], "{name} in {dtype:?}");
            }
        }
    }

    fn quantised_weights_stay_near(device) {
        for name in MODELS {
            let (lines, model) = (lines(name)?, open(name)?.quantize(Quantization::Q8_0).round_activations(true));
            let mix = Vec::from_iter(&lines);
            let got = results(&model.load(DType::F32, device)?, &mix)?;
            assert!(ensure_near(&got, &mix, EXACT).is_err());
            ensure_near(&got, &mix, ROUNDED)?;
        }
    }

    fn a_text_that_is_at_fault_fails_alone(device) {
        let (huge, spaces) = ("a ".repeat(8 << 20), " ".repeat(5 << 20));
        for name in MODELS {
            let (lines, model) = (lines(name)?, open(name)?.load(DType::F32, device)?);
            let got = each_result(&model, ["", &lines[0].text, &huge, &lines[1].text], &Options::new())?;
            assert_error(got[0].clone(), &["at index 0", "empty"]);
            assert_error(got[2].clone(), &["at index 2", "context of 128"]);
            ensure_near(&[got[1].clone()?, got[3].clone()?], &[&lines[0], &lines[1]], EXACT)?;
            let cut = each_result(&model, [&huge[..], &huge[..999]], &Options::new().truncate(true))?;
            ensure_near(&[cut[0].clone()?], &[&Line { text: String::new(), result: cut[1].clone()? }], EXACT)?;
        }
        let model = open("xlm-roberta")?.load(DType::F32, device)?;
        assert_error(each_result(&model, [&*spaces], &Options::new())?.remove(0), &["limit of 4 MiB"]);
    }

    fn a_result_that_is_not_finite_spoils_no_other(device) {
        for (name, table) in [("xlm-roberta", "embeddings.word_embeddings.weight"), ("qwen3", "embed_tokens.weight")] {
            let (copy, lines) = (copy_of(name)?, lines(name)?);
            let mut weights = candle_core::safetensors::load(copy.path().join("model.safetensors"), CPU)?;
            // No stored text has this special token.
            let spoilt = weights[table].slice_assign(&[1..2, 0..64], &filled(f64::NAN, &[1, 64], weights[table].dtype(), CPU)?)?;
            weights.insert(table.into(), spoilt);
            candle_core::safetensors::save(&weights, copy.path().join("model.safetensors"))?;
            let model = PretrainedEmbedder::open(copy.path())?.load(DType::F32, device)?;
            let inputs = [Input::from(&lines[3].text), Input::Tokens(vec![7, 1, 7]), Input::from(&lines[4].text)];
            let got = Vec::from_iter(model.embed(inputs, &Options::new())?);
            assert_eq!(got[1].clone().map_err(|error| (error.index, error.cause)), Err((Some(1), Cause::NotFinite)));
            ensure_near(&[got[0].clone()?, got[2].clone()?], &[&lines[3], &lines[4]], EXACT)?;
        }
    }

    fn the_program_takes_each_of_its_flags(device) {
        let run = |name: &str, flags: &str, input: &[u8]| {
            let (file, program) = (tempfile::NamedTempFile::new()?, std::env::current_exe()?);
            std::fs::write(&file, input)?;
            let mut command = std::process::Command::new(program.ancestors().nth(2).unwrap().join("examples/embed"));
            command.arg("--model").arg(folder(name)).args(["--dtype", "f32"]).args(device.is_cpu().then_some("--cpu"));
            let output = command.args(flags.split('|')).stdin(std::fs::File::open(&file)?).output()?;
            ensure!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
            let as_list = |line: &str| serde_json::from_str(&format!("[{}]", line.trim_matches(['[', ']'])));
            anyhow::Ok(String::from_utf8(output.stdout)?.lines().map(as_list).collect::<Result<Vec<Vec<f32>>, _>>()?)
        };
        for (name, flags) in [
            ("modernbert", "--prompt-name|query|--batch-invariant|--max-batch-tokens|50".into()),
            ("qwen3", "--prompt|the query; |--dimensions|64|--context|128".into()),
            ("bert-reranker", format!("--query|{QUERY}")),
        ] {
            let lines = lines(name)?;
            let typed = String::from_iter(lines.iter().map(|line| format!("{}\r\n\r\n", line.text)));
            let in_utf16 = Vec::from_iter(format!("\u{feff}{typed}").encode_utf16().flat_map(u16::to_le_bytes));
            for input in [typed.as_bytes(), &in_utf16] {
                ensure_near(&run(name, &format!("--file|-|--truncate|{flags}"), input)?, &Vec::from_iter(&lines), EXACT)?;
            }
            ensure_near(&run(name, &format!("{flags}|{}", lines[0].text), b"")?, &[&lines[0]], EXACT)?;
        }
        let long = format!("a\n\nb\n{}", "c ".repeat(200));
        assert_error(run("qwen3", "--file|-", long.as_bytes()), &["stdin, line 4", "Pass --truncate"]);
        assert_error(run("qwen3", "--file|-", b"caf\xe9"), &["stdin is not UTF-8"]);
        assert_error(run("qwen3", "a||b", b""), &["text 2", "empty"]);
        assert_error(run("qwen3", "a|--context|999", b""), &["--context", "1 to 130"]);
    }
}

#[test]
fn texts_are_taken_only_a_little_ahead_of_their_results() -> Result<()> {
    let (model, taken) = (open("xlm-roberta")?.load(DType::F32, CPU)?, AtomicUsize::new(0));
    let endless = std::iter::repeat("a").inspect(|_| _ = taken.fetch_add(1, Relaxed));
    for (read, vector) in model.embed(endless, &Options::new())?.take(5000).enumerate() {
        assert!(vector.is_ok() && taken.load(Relaxed) <= read + 2048);
    }
    Ok(())
}

#[test]
fn a_call_that_makes_no_sense_is_named() -> Result<()> {
    let [embedder, reranker] =
        [open("modernbert")?, open("qwen3-reranker")?].map(|model| model.load(DType::F32, CPU));
    let (embedder, reranker, usual) = (embedder?, reranker?, Options::new);
    assert_error(embedder.rerank("a", ["b"], &usual()), &["embeds texts, and cannot rerank"]);
    assert_error(reranker.embed(["b"], &usual()), &["reranks pairs", "cannot embed"]);
    assert_error(reranker.rerank("", ["b"], &usual()), &["the query is empty"]);
    assert_error(reranker.rerank(&"a".repeat(200), ["b"], &usual()), &["128 tokens leave no room"]);
    assert_error(embedder.embed(["b"], &usual().dimensions(25)), &["1 to 24 dimensions"]);
    assert_error(
        embedder.embed(["b"], &usual().prompt_name("own")),
        &["no prompt named own", "query"],
    );
    assert_error(embedder.embed(["b"], &usual().truncate_to(0)), &["no room"]);
    assert_error(Pretrained::open(folder("modernbert")), &["an encoder", "cannot generate text"]);
    assert!(MODELS.iter().all(|name| PretrainedEmbedder::recognizes(folder(name)).unwrap()));
    assert!(!PretrainedEmbedder::recognizes("tests/data/tiny-llama3")?);
    Ok(())
}

#[test]
fn what_we_lack_is_refused_by_name() -> Result<()> {
    let (list, text, model) =
        ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json");
    for (name, file, pointer, value, cause) in [
        (
            "modernbert",
            list,
            "/2/type",
            json!("sentence_transformers.models.LSTM"),
            "models.LSTM is not supported",
        ),
        ("modernbert", list, "/2/type", json!("custom.Dense"), "custom.Dense is not supported"),
        ("modernbert", list, "/2/path", json!("../2_Dense"), "not in a folder inside"),
        (
            "modernbert",
            list,
            "/1/type",
            json!("sentence_transformers.models.Normalize"),
            "in this place",
        ),
        ("modernbert", list, "/1/path", json!("9_Lost"), "9_Lost/config.json"),
        ("modernbert", "1_Pooling/config.json", "/pooling_mode", json!("median"), "median"),
        ("modernbert", "1_Pooling/config.json", "/pooling_mode", json!("cls"), "linear.weight"),
        (
            "modernbert",
            "2_Dense/config.json",
            "/activation_function",
            json!("torch.nn.Mish"),
            "Mish",
        ),
        ("modernbert", "2_Dense/config.json", "/use_residual", json!(true), "use_residual"),
        (
            "modernbert",
            "2_Dense/config.json",
            "/module_input_name",
            json!("token_embeddings"),
            "module_input_name",
        ),
        ("modernbert", text, "/query_length", json!(32), "query_length"),
        ("modernbert", text, "/max_seq_length", json!("long"), "max_seq_length"),
        ("modernbert", model, "/model_type", json!("SparseEncoder"), "SparseEncoder"),
        ("modernbert", model, "/model_type", json!("CrossEncoder"), "24 scores"),
        ("modernbert", "config.json", "/rope_scaling", json!({ "rope_type": "yarn" }), "RoPE type"),
        ("xlm-roberta", "config.json", "/model_type", json!("mpnet"), "mpnet is not supported"),
        ("xlm-roberta", "config.json", "/position_embedding_type", json!("rotary"), "rotary"),
        ("xlm-roberta", "config.json", "/num_attention_heads", json!(0), "number of heads is 0"),
        ("xlm-roberta", "config.json", "/num_attention_heads", json!(5), "don't divide"),
        ("xlm-roberta", "config.json", "/num_hidden_layers", json!(1), "encoder.layer.1"),
        ("xlm-roberta", "config.json", "/max_position_embeddings", json!(1), "context is 0"),
        (
            "xlm-roberta",
            "tokenizer_config.json",
            "/truncation_side",
            json!("left"),
            "truncation_side",
        ),
        ("bert-reranker", "config.json", "/id2label", json!({ "0": "no", "1": "yes" }), "2 labels"),
        (
            "qwen3-reranker",
            "1_LogitScore/config.json",
            "/true_token_id",
            json!(9999),
            "no row 9999",
        ),
    ] {
        let copy = copy_of(name)?;
        let mut json: Value = serde_json::from_slice(&std::fs::read(copy.path().join(file))?)?;
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        json.pointer_mut(parent).unwrap()[key] = value;
        std::fs::write(copy.path().join(file), json.to_string())?;
        assert_error(
            PretrainedEmbedder::open(copy.path()).and_then(|model| model.load(DType::F32, CPU)),
            &[cause],
        );
    }
    Ok(())
}
