//! What a model's files mean, and what is said about those that make no sense.

use super::*;
use crate::support::gguf_file::Contents;
use candle_fused::gguf::Value as Key;

const GGUF: &str = "tests/data/gguf/llama-q4_0.gguf";
const PROMPTS: [&str; 2] = ["--prompts", "tests/data/gguf/llama-q4_0.jsonl"];

#[test]
fn a_stored_head_counts_even_if_the_config_ties_it() -> Result<()> {
    let model = ChatModel::new()?;
    let want = answers(&mut model.with(&[]))?;
    model.edit_config(json!({ "tie_word_embeddings": true, "rope_scaling": {} }))?;
    assert_eq!(answers(&mut model.with(&[]))?, want);
    Ok(())
}

#[test]
fn a_setting_or_a_tensor_is_used_or_refused() -> Result<()> {
    for (source, changes, cause) in [
        ("tiny-qwen3-yarn", json!({ "model_type": "qwen2" }), "k_norm.weight unused"),
        ("tiny-qwen3-yarn", json!({ "model_type": "llama" }), "k_norm.weight unused"),
        ("tiny-qwen2", json!({ "model_type": "llama" }), "k_proj.bias unused"),
        (
            "tiny-llama3",
            json!({ "num_hidden_layers": 1 }),
            "model.layers.1.input_layernorm.weight unused",
        ),
        ("tiny-llama3", json!({ "attention_bias": true }), "q_proj.bias is missing"),
        ("tiny-llama3", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("tiny-llama3", json!({ "is_causal": false }), "is_causal"),
        ("tiny-llama3", json!({ "hidden_act": "relu" }), "the activation relu"),
        ("tiny-llama3", json!({ "rms_norm_eps": "small" }), "\"rms_norm_eps\" is wrong"),
        ("tiny-llama3", json!({ "rms_norm_eps": -1 }), "epsilon is -1"),
        ("tiny-llama3", json!({ "rope_scaling": { "type": "dynamic" } }), "\"factor\" is missing"),
        (
            "tiny-mistral-window",
            json!({ "layer_types": ["full_attention"] }),
            "1 entries for 2 layers",
        ),
        (
            "tiny-mistral-window",
            json!({ "layer_types": ["chunked_attention"] }),
            "chunked_attention",
        ),
        ("tiny-mistral-window", json!({ "sliding_window": 0 }), "sliding window is 0"),
        (
            "tiny-gemma3",
            json!({ "use_bidirectional_attention": true }),
            "use_bidirectional_attention",
        ),
        ("tiny-gemma3", json!({ "query_pre_attn_scalar": 0 }), "attention scale is inf"),
        ("tiny-gemma3", json!({ "final_logit_softcapping": 0 }), "soft cap is 0"),
        ("tiny-gemma4", json!({ "enable_moe_block": true }), "\"num_experts\" is missing"),
        ("tiny-gemma4", json!({ "num_kv_shared_layers": 3 }), "layer 2 shares keys"),
        ("tiny-gemma4", json!({ "hidden_size_per_layer_input": 0 }), "per_layer.weight unused"),
        (
            "tiny-gemma4",
            json!({ "per_layer_config": { "1": { "hidden_size": 9 } } }),
            "hidden_size",
        ),
        ("tiny-granite-dynamic", json!({ "logits_scaling": 0 }), "scale is inf"),
    ] {
        let model = ChatModel::of(&format!("tests/data/{source}"))?;
        model.edit_config(changes)?;
        assert_error(answers(&mut model.with(&["--prompt", "Hi"])), &[cause]);
    }
    Ok(())
}

#[test]
fn a_bias_of_zeros_changes_nothing() -> Result<()> {
    let model = ChatModel::new()?;
    let (want, path) = (answers(&mut model.with(&[]))?, model.0.path().join("model.safetensors"));
    let mut tensors = candle_core::safetensors::load(&path, CPU)?;
    for name in ["self_attn.o_proj.bias", "mlp.down_proj.bias", "self_attn.rotary_emb.inv_freq"] {
        tensors.insert(format!("model.layers.0.{name}"), Tensor::zeros(128, DType::F16, CPU)?);
    }
    candle_core::safetensors::save(&tensors, path)?;
    assert_eq!(answers(&mut model.with(&[]))?, want);
    Ok(())
}

#[test]
fn a_split_gguf_is_the_whole_file() -> Result<()> {
    let (folder, mut whole) = (tempfile::tempdir()?, Contents::read(GGUF)?);
    let embedding = whole
        .tensors
        .iter()
        .find(|(name, _)| name == "token_embd.weight")
        .unwrap()
        .1
        .dequantize(CPU)?;
    let head = candle_core::quantized::QTensor::quantize(
        &embedding.neg()?,
        candle_core::quantized::GgmlDType::F32,
    )?;
    whole.tensors.retain(|(name, _)| name != "output.weight");
    whole.tensors.insert(4, ("output.weight".into(), head.into()));
    let path = whole.save(folder.path().join("whole"))?;
    let want = answers(&mut on_cpu(&path, &PROMPTS))?;

    let mut parts = Vec::new();
    for (index, range) in [0..4, 4..5, 5..whole.tensors.len()].into_iter().enumerate() {
        let keys = if index == 0 { whole.keys.clone() } else { Default::default() };
        let part = Contents { keys, tensors: whole.tensors[range].to_vec() }
            .with("split.no", Key::U16(index as u16))
            .with("split.count", Key::U16(3))
            .with("split.tensors.count", Key::I32(whole.tensors.len() as i32));
        parts.push(part.save(folder.path().join(format!("m-0000{}-of-00003.gguf", index + 1)))?);
    }
    for path in [&parts[0], &parts[2], folder.path()] {
        assert_eq!(answers(&mut on_cpu(path, &PROMPTS))?, want);
    }
    std::fs::copy(&parts[0], &path)?;
    assert_error(answers(&mut on_cpu(&path, &PROMPTS)), &["one of 3 parts"]);
    std::fs::copy(&parts[2], &parts[1])?;
    assert_error(
        answers(&mut on_cpu(&parts[0], &PROMPTS)),
        &["m-00002-of-00003.gguf", "not part 2"],
    );
    std::fs::remove_file(&parts[1])?;
    assert_error(answers(&mut on_cpu(&parts[0], &PROMPTS)), &["m-00002-of-00003.gguf", "missing"]);
    Ok(())
}

#[test]
fn an_answer_stops_at_any_end_of_turn() -> Result<()> {
    let model = ChatModel::new()?;
    let reason = |path: &Path, token: u32| {
        let line = json!({ "prompt_tokens": [9], "allowed_tokens": [token] });
        let prompts = model.write("p.jsonl", line.to_string())?;
        anyhow::Ok(answers(on_cpu(path, &["--prompts"]).arg(prompts))?[0]["finish_reason"].clone())
    };
    assert_eq!(reason(model.0.path(), END_TOKEN as u32)?, "stop");
    let file = Contents::read(GGUF)?.with_vocabulary(&[
        "<|eom_id|>",
        "<|end|>",
        "<end_of_turn>",
        "<|user|>",
    ]);
    let path = file.save(model.0.path().join("m.gguf"))?;
    for (token, want) in [(2, "stop"), (3, "stop"), (4, "stop"), (5, "stop"), (6, "length")] {
        assert_eq!(reason(&path, token)?, want);
    }
    Ok(())
}

#[test]
fn another_models_tokenizer_is_refused() -> Result<()> {
    let (model, other) = (ChatModel::new()?, ChatModel::new()?);
    let vocab: serde_json::Map<_, _> = (0..600).map(|id| (id.to_string(), json!(id))).collect();
    other.write(
        "tokenizer.json",
        json!({ "model": { "type": "BPE", "vocab": vocab, "merges": [] } }).to_string(),
    )?;
    assert_error(answers(model.with(&["--tokenizer"]).arg(other.0.path())), &["600 tokens", "211"]);
    assert_error(answers(&mut other.with(&[])), &["600 tokens", "211"]);
    model.edit_config(json!({ "vocab_size": 49152 }))?;
    assert_error(answers(&mut model.with(&[])), &["191 tokens", "49152"]);
    Ok(())
}

#[test]
fn a_path_is_taken_for_the_model_that_it_stands_for() -> Result<()> {
    let (model, folder) = (ChatModel::new()?, tempfile::tempdir()?);
    let weights = model.0.path().join("model.safetensors");
    assert_eq!(answers(&mut on_cpu(&weights, &[]))?, answers(&mut model.with(&[]))?);
    assert_eq!(
        answers(on_cpu("model.safetensors", &[]).current_dir(&model.0))?,
        answers(&mut model.with(&[]))?
    );
    let alone = model.write("adapter.safetensors", std::fs::read(&weights)?)?;
    assert_error(answers(&mut on_cpu(alone, &[])), &["holds only weights"]);

    std::fs::copy(GGUF, folder.path().join("a.gguf"))?;
    assert_eq!(answers(&mut on_cpu(&folder, &PROMPTS))?, answers(&mut on_cpu(GGUF, &PROMPTS))?);
    std::fs::copy(GGUF, folder.path().join("b.gguf"))?;
    assert_error(answers(&mut on_cpu(&folder, &PROMPTS)), &["several", "a.gguf", "b.gguf"]);

    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
    assert_error(
        answers(&mut on_cpu(model.write("m.gguf", pointer)?, &[])),
        &["m.gguf", "Git LFS pointer"],
    );
    for name in ["tokenizer.json", "model.safetensors"] {
        model.write(name, pointer)?;
        assert_error(answers(&mut model.with(&[])), &[name, "Git LFS pointer"]);
    }
    Ok(())
}

#[test]
fn logits_that_are_not_finite_cost_only_their_own_line() -> Result<()> {
    let model = ChatModel::new()?;
    let path = model.0.path().join("model.safetensors");
    let tensors = candle_core::safetensors::load(&path, CPU)?;
    tensors["model.embed_tokens.weight"].slice_set(
        &filled(f64::NAN, &[1, 128], DType::BF16, CPU)?,
        0,
        0,
    )?;
    candle_core::safetensors::save(&tensors, path)?;
    let output = model.with(&["--raw", "--json", "-n", "1", "-p", "!", "-p", "a"]).output()?;
    let rows = json_lines(std::str::from_utf8(&output.stdout)?)?;
    assert_eq!([&rows[0]["finish_reason"], &rows[1]["finish_reason"]], ["refused", "length"]);
    assert!(String::from_utf8(output.stderr)?.contains("not finite. Try --dtype"));
    Ok(())
}

#[test]
fn a_suppressed_token_is_never_generated() -> Result<()> {
    let model = ChatModel::new()?;
    let prompts = model.write(
        "p.jsonl",
        json!({ "prompt_tokens": [9], "allowed_tokens": [3, 4], "temperature": 9 }).to_string(),
    )?;
    model.write("generation_config.json", json!({ "suppress_tokens": [3, 999] }).to_string())?;
    let file =
        Contents::read(GGUF)?.with("tokenizer.ggml.suppress_tokens", Key::Array(vec![Key::I32(3)]));
    for path in [model.0.path(), &file.save(model.0.path().join("m.gguf"))?] {
        assert_eq!(
            answers(on_cpu(path, &["--prompts"]).arg(&prompts))?[0]["tokens"],
            json!(vec![4; 6])
        );
    }
    Ok(())
}
