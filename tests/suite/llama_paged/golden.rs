//! Tokens and log-probabilities against those of `transformers`.

use super::*;
use crate::support::goldens::{self, EXACT, ROUNDED, ROUTED, Stored};
use anyhow::Context;

/// Checks every step, and returns the program's stderr. A different token passes only at a near tie,
/// and the prompt then runs again, with the expected tokens up to there.
pub fn check(command: &mut Command, golden: &str, tolerance: f64) -> Result<String> {
    let (mut wanted, mut logs) = (json_lines(&std::fs::read_to_string(golden)?)?, Vec::new());
    let prompts = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
    let steps = wanted.iter().map(|row| numbers(row, "tokens").len()).max().unwrap().to_string();
    command.arg("--prompts").arg(prompts.path()).args(["--max-tokens", &steps, "--json"]);
    while !wanted.is_empty() {
        std::fs::write(&prompts, wanted.iter().map(|row| format!("{row}\n")).collect::<String>())?;
        let (stdout, stderr) = run(command)?;
        let rows = json_lines(&stdout)?;
        ensure!(rows.len() == wanted.len());
        let rest = rows.iter().zip(&wanted).map(|(got, want)| check_row(got, want, tolerance));
        let rest = rest.collect::<Result<Vec<_>>>().with_context(|| format!("{command:?}"))?;
        wanted = rest.into_iter().flatten().collect();
        logs.push(stderr);
    }
    Ok(logs.swap_remove(0))
}

/// Of the expected tokens' log-probabilities, which the program gives as those of a longer prompt.
fn mean_error(command: &mut Command, golden: &str) -> Result<f64> {
    let (rows, prompts) = (
        json_lines(&std::fs::read_to_string(golden)?)?,
        tempfile::Builder::new().suffix(".jsonl").tempfile()?,
    );
    let whole = |row: &Value| {
        let tokens =
            ["prompt_tokens", "tokens"].map(|key| row[key].as_array().unwrap().clone()).concat();
        format!(
            "{}\n",
            json!({ "prompt_tokens": tokens, "prompt_logprobs": true, "max_tokens": 1 })
        )
    };
    std::fs::write(&prompts, rows.iter().map(whole).collect::<String>())?;
    let scored = json_lines(&run(command.arg("--json").arg("--prompts").arg(prompts.path()))?.0)?;
    let errors = |(got, want)| {
        let pairs = numbers(got, "prompt_logprobs")
            .into_iter()
            .rev()
            .zip(numbers(want, "logprobs").into_iter().rev());
        pairs.map(|(got, want)| (got - want).abs())
    };
    let errors = Vec::from_iter(scored.iter().zip(&rows).flat_map(errors));
    Ok(errors.iter().sum::<f64>() / errors.len() as f64)
}

/// A golden file with its lines over and over, until there are `count`.
pub fn repeated(golden: &str, count: usize) -> Result<tempfile::NamedTempFile> {
    let (lines, file) = (std::fs::read_to_string(golden)?, tempfile::NamedTempFile::new()?);
    std::fs::write(&file, Vec::from_iter(lines.lines().cycle().take(count)).join("\n"))?;
    Ok(file)
}

pub fn numbers(row: &Value, key: &str) -> Vec<f64> {
    serde_json::from_value(row[key].clone()).unwrap()
}

/// Returns what is still to be checked after a different token.
pub fn check_row(got: &Value, want: &Value, tolerance: f64) -> Result<Option<Value>> {
    ensure!(got["prompt_tokens"] == want["prompt_tokens"], "tokenized differently: {got}");
    let (logprobs, margins) = (numbers(want, "logprobs"), numbers(want, "margins"));
    for (i, logprob) in logprobs.iter().enumerate() {
        let error = (got["logprobs"][i].as_f64().with_context(|| format!("{got} ends early"))?
            - logprob)
            .abs();
        if got["tokens"][i] == want["tokens"][i] {
            ensure!(error <= tolerance, "step {i} of {got}");
            continue;
        }
        ensure!(margins[i] <= 2. * tolerance && error <= 3. * tolerance, "step {i} of {got}");
        let list = |key: &str| want[key].as_array().unwrap();
        let prompt = [&list("prompt_tokens")[..], &list("tokens")[..=i]].concat();
        let [tokens, logprobs, margins] =
            ["tokens", "logprobs", "margins"].map(|key| &list(key)[i + 1..]);
        let rest = serde_json::json!({
            "prompt_tokens": prompt, "tokens": tokens, "logprobs": logprobs, "margins": margins,
            "max_tokens": tokens.len(),
        });
        return Ok((!tokens.is_empty()).then_some(rest));
    }
    ensure!(got["tokens"] == want["tokens"], "{got} goes on");
    ensure!(want["text"].is_null() || got["text"] == want["text"], "{got}");
    Ok(None)
}

pub fn on(device: &Device, model: &str, dtype: &str, flags: &[&str]) -> Command {
    let mut command = program();
    command
        .args(["--model", model, "--dtype", dtype])
        .args(flags)
        .args(device.is_cpu().then_some("--cpu"));
    command
}

on_each_device! {
    fn dense_and_quantized_models(device) {
        for stored @ Stored { model, golden, .. } in &[goldens::dense_families(), goldens::quantized()].concat() {
            check(&mut on(device, model, "f32", &[]), golden, EXACT)?;
            // In half precision a prompt may run again with more tokens.
            if !stored.depends_on_prompt_length() {
                check(&mut on(device, model, "bf16", &[]), golden, ROUNDED)?;
            }
        }
    }

    fn low_bit_models(device) {
        let (dtype, tolerance) = if device.is_cpu() { ("f32", EXACT) } else { ("bf16", ROUNDED) };
        for Stored { model, golden, .. } in goldens::low_bit() {
            check(&mut on(device, &model, dtype, &[]), &golden, tolerance)?;
        }
    }

    fn mixtures_of_experts(device) {
        for Stored { model, golden, .. } in goldens::mixtures() {
            check(&mut on(device, &model, "f32", &[]), &golden, EXACT)?;
            check(&mut on(device, &model, "f32", &["--block-size", "8", "--max-batch-tokens", "21"]), &golden, EXACT)?;
            // One other choice of expert moves the mean of so few tokens, and each size of step rounds in its own way.
            let errors = ["4096", "64", "21", "7"].map(|size| mean_error(&mut on(device, &model, "bf16", &["--max-batch-tokens", size]), &golden));
            let error = errors.into_iter().sum::<Result<f64>>()? / 4.;
            assert!(error < ROUTED, "{model} is off by {error}");
        }
    }

    fn models_with_several_block_tables_in_batches_past_16(device) {
        for Stored { model, golden, .. } in ["tiny-gemma3", "tiny-gemma4", "experts/gpt-oss"].map(Stored::named) {
            for count in [17, 24, 33, 100] {
                let batch = repeated(&golden, count)?;
                check(&mut on(device, &model, "f32", &[]), batch.path().to_str().unwrap(), EXACT)?;
            }
        }
    }

    fn a_dense_model_is_quantized_as_it_loads(device) {
        use candle_fused::Quantization::{Fp8, Q4K, Q8_0};
        let kinds = [("q8_0", Q8_0, Q8_0), ("q4_k", Q4K, Q8_0), ("fp8", Fp8, Fp8)];
        // Phi-3's gate and up are cut apart once they are packed.
        for (model, (name, inner, outer)) in [TINY, "tests/data/tiny-phi3-longrope"].into_iter().flat_map(|model| kinds.map(|kind| (model, kind))) {
            let mut tensors = candle_core::safetensors::load(format!("{model}/model.safetensors"), CPU)?;
            for (name, tensor) in tensors.iter_mut().filter(|(_, tensor)| tensor.rank() == 2) {
                let quantization = if name.contains("_proj") { inner } else { outer };
                *tensor = quantization.apply(tensor, CPU)?.dequantize(DType::F32)?;
            }
            let (rounded, prompts) = (ChatModel::of(model)?, format!("{model}/expected.jsonl"));
            candle_core::safetensors::save(&tensors, rounded.0.path().join("model.safetensors"))?;
            let want = answers(&mut rounded.with(&["--prompts", &prompts]))?;
            let got = answers(&mut on(device, model, "f32", &["--quantize", name, "--prompts", &prompts]))?;
            assert_eq!(got.len(), want.len());
            for (got, want) in got.iter().zip(&want) {
                let error = |i: usize| got["logprobs"][i].as_f64().unwrap_or(0.) - want["logprobs"][i].as_f64().unwrap_or(0.);
                assert!(got["tokens"] == want["tokens"] && (0..6).all(|i| error(i).abs() < EXACT), "{name}: {got}, not {want}");
            }
        }
        let again = answers(&mut on(device, "tests/data/quantized/awq", "f32", &["--quantize", "q8_0", "--prompts", "tests/data/quantized/awq.jsonl"]));
        assert_error(again, &["--quantize", "q_proj is quantised already"]);
    }

    fn windows_and_states_in_chunks_and_with_preemption(device) {
        let run = |model: &str, blocks| {
            let flags = ["--block-size", "4", "--max-batch-tokens", "9", "--num-blocks", blocks];
            check(&mut on(device, model, "f32", &flags), &format!("{model}/expected.jsonl"), EXACT)
        };
        // Its longest sequence would take 120 blocks if the windows kept theirs.
        run("tests/data/tiny-gemma3", "60")?;
        for (model, blocks) in [("tests/data/tiny-gemma4", "29"), ("tests/data/tiny-qwen3.5", "22")] {
            let report = run(model, blocks)?;
            assert!(report.contains("preemptions") && !report.contains(" 0 preemptions"), "{report}");
        }
    }

    fn scheduling_changes_no_answer(device) {
        let golden = &format!("{TINY}/expected.jsonl");
        check(&mut on(device, TINY, "f16", &["--no-graphs", "--block-size", "5"]), golden, ROUNDED)?;
        check(&mut on(device, TINY, "f32", &["--max-batch-tokens", "16"]), golden, EXACT)?;
        // Every prompt fits at once, and their answers don't.
        let rows = json_lines(&std::fs::read_to_string(golden)?)?;
        let pages = rows.iter().map(|row| row["prompt_tokens"].as_array().unwrap().len().div_ceil(4));
        let blocks = pages.sum::<usize>().to_string();
        let report = check(&mut on(device, TINY, "f32", &["--block-size", "4", "--num-blocks", &blocks]), golden, EXACT)?;
        assert!(report.contains("preemptions") && !report.contains(" 0 preemptions"), "{report}");
    }
}

/// Downloads 270 MB into the Hugging Face cache, once.
#[test]
fn the_default_model() -> Result<()> {
    let (golden, command) =
        ("tests/data/smollm2-135m-instruct.jsonl", || Command::new(program().get_program()));
    check(command().args(["--cpu", "--dtype", "f32"]), golden, EXACT)?;
    // By default a prompt's activations may be rounded to bf16, and nothing else is.
    check(command().arg("--cpu"), golden, ROUNDED / 4.).map(drop)
}

#[test]
fn old_config_keys_and_shards() -> Result<()> {
    let model = ChatModel::new()?;
    let scaling = json!({ "type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64 });
    model.edit_config(
        json!({ "rope_parameters": null, "rope_theta": 500_000, "rope_scaling": scaling }),
    )?;
    let (whole, mut weight_map) = (model.0.path().join("model.safetensors"), json!({}));
    for (i, (name, tensor)) in candle_core::safetensors::load(&whole, CPU)?.into_iter().enumerate()
    {
        tensor.save_safetensors(&name, model.0.path().join(format!("{i}.safetensors")))?;
        weight_map[name] = json!(format!("{i}.safetensors"));
    }
    std::fs::remove_file(whole)?;
    model.write("model.safetensors.index.json", json!({ "weight_map": weight_map }).to_string())?;
    check(&mut model.with(&["--dtype", "f32"]), &format!("{TINY}/expected.jsonl"), EXACT).map(drop)
}
