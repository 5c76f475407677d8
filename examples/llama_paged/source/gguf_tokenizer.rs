//! The byte-level BPE tokenizer that a GGUF file describes.

use super::gguf::{Keys, count};
use crate::text::Text;
use anyhow::{Context, Error, Result, bail, ensure};
use candle_fused::gguf::Value;
use serde_json::json;

const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
/// Tokens that end a turn, which a file often doesn't list as such.
const TURN_ENDS: [&str; 4] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>"];

fn strings(value: &Value) -> candle_core::Result<Vec<&str>> {
    value.to_vec()?.iter().map(|item| item.to_string().map(String::as_str)).collect()
}

pub fn end_tokens(keys: &Keys) -> Result<Vec<u32>> {
    let tokens = keys.get("ggml.tokens", strings)?.unwrap_or_default();
    let mut ends: Vec<usize> =
        (0..tokens.len()).filter(|&id| TURN_ENDS.contains(&tokens[id])).collect();
    for key in ["ggml.eos_token_id", "ggml.eot_token_id", "ggml.eom_token_id"] {
        ends.extend(keys.get(key, count)?);
    }
    Ok(ends.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

fn byte_level(use_regex: bool) -> serde_json::Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex })
}

/// How text is cut into words before merging.
fn pre_tokenizers(name: &str) -> Result<Vec<serde_json::Value>> {
    let split = |digits: &str| {
        let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        let pattern =
            format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+");
        let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
        vec![split, byte_level(false)]
    };
    Ok(match name {
        "default" | "gpt-2" => vec![byte_level(true)],
        "smollm" => vec![json!({ "type": "Digits", "individual_digits": true }), byte_level(true)],
        "qwen2" | "deepseek-r1-qwen" => split(r"\p{N}"),
        "llama-bpe" | "llama3" => split(r"\p{N}{1,3}"),
        _ => bail!("the file's pre-tokenizer {name} is not supported"),
    })
}

pub fn read(keys: &Keys) -> Result<Text> {
    let model = keys.need("ggml.model", Value::to_string)?;
    ensure!(
        model == "gpt2",
        "the file's tokenizer is of the kind {model}, and only byte-level BPE is supported"
    );
    let (tokens, pre) =
        (keys.need("ggml.tokens", strings)?, keys.get("ggml.pre", Value::to_string)?);
    let pre = pre.map_or("default", String::as_str);
    let types = keys.get("ggml.token_type", |value| value.to_vec()?.iter().map(count).collect())?;
    let types: Vec<usize> = types.unwrap_or_default();
    let added = tokens
        .iter()
        .zip(types)
        .enumerate()
        .filter(|(_, (_, kind))| [CONTROL, USER_DEFINED].contains(kind));
    let added = added.map(|(id, (content, kind))| {
        json!({
            "id": id, "content": content, "special": kind == CONTROL,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let merges = keys.need("ggml.merges", strings)?;
    let merges =
        merges.iter().map(|merge| merge.split_once(' ').context("a merge is not two tokens"));
    let vocab: serde_json::Map<_, _> =
        tokens.iter().enumerate().map(|(id, &token)| (token.into(), id.into())).collect();

    let token = |key| anyhow::Ok(keys.get(key, count)?.and_then(|id| Some((id, *tokens.get(id)?))));
    let (bos, eos) = (token("ggml.bos_token_id")?, token("ggml.eos_token_id")?);
    let is_llama3 = pre.starts_with("llama");
    let adds_bos = keys.get("ggml.add_bos_token", Value::to_bool)?.unwrap_or(is_llama3);
    let post_processor = bos.filter(|_| adds_bos).map(|(id, bos)| {
        let pieces = json!([{ "SpecialToken": { "id": bos, "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        let special_tokens = json!({ bos: { "id": bos, "ids": [id], "tokens": [bos] } });
        json!({ "type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special_tokens })
    });
    let description = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": pre.contains("qwen").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": pre_tokenizers(pre)? },
        "model": { "type": "BPE", "vocab": vocab, "merges": merges.collect::<Result<Vec<_>>>()?, "ignore_merges": is_llama3 },
        "post_processor": post_processor,
        "decoder": byte_level(false),
    });
    let content =
        |token: Option<(usize, &str)>| token.map_or("", |(_, content)| content).to_owned();
    Ok(Text {
        tokenizer: description.to_string().parse().map_err(Error::msg)?,
        template: keys.get("chat_template", Value::to_string)?.cloned(),
        bos_token: content(bos),
        eos_token: content(eos),
    })
}
