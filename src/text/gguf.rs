//! The tokenizer that a GGUF file describes, as llama.cpp understands it.

use super::gguf_words::{unigram, word_piece};
use super::vocabulary::{PairFrame, Vocabulary};
use super::{Tokenizer, pre_tokenizers, template::ChatSettings};
use crate::checkpoint::keys::{Keys, count, list, real};
use crate::gguf::Value;
use candle_core::{Error, Result, bail};
use serde_json::{from_value, json};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

/// Values of `token_type`.
const UNKNOWN: usize = 2;
pub const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;

/// Tokens that end a turn or a file, which GGUF files often don't list as such.
#[rustfmt::skip]
const TURN_ENDS: [&str; 20] = [
    "</s>", "<eos>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|call|>", "<|end|>",
    "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|return|>",
    "<|tool_response>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<|file_sep|>",
];
/// Pairs of tokens: the first is not an end token in a vocabulary that also has the second.
const NOT_ENDS: [[&str; 2]; 2] = [["<|end|>", "<|return|>"], ["</s>", "<|tool_response>"]];

fn text(value: &Value) -> Result<&str> {
    value.to_string().map(String::as_str)
}

pub fn end_tokens(metadata: &HashMap<String, Value>) -> Result<Vec<u32>> {
    let keys = Keys::new(metadata, "tokenizer.ggml");
    let tokens = keys.get("tokens", list(text))?.unwrap_or_default();
    let is_end = |token| {
        TURN_ENDS.contains(&token)
            && !NOT_ENDS.iter().any(|[end, other]| *end == token && tokens.contains(other))
    };
    let mut ends: Vec<usize> = (0..tokens.len()).filter(|&id| is_end(tokens[id])).collect();
    for key in ["eos_token_id", "eot_token_id", "eom_token_id"] {
        ends.extend(keys.get(key, count)?);
    }
    Ok(ends.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

/// What a kind of vocabulary does around its merges, in the terms of a `tokenizer.json`.
#[derive(Default)]
struct Stages {
    normalizers: Vec<serde_json::Value>,
    pre_tokenizers: Vec<serde_json::Value>,
    decoders: Vec<serde_json::Value>,
    whole_words: bool,
    adds_start: bool,
}

fn split(pattern: &str) -> serde_json::Value {
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

impl Stages {
    fn byte_level(name: &str) -> Result<Self> {
        let Some(named) = pre_tokenizers::named(name) else {
            bail!("the file's pre-tokenizer {name} is not supported")
        };
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
        Ok(Self {
            pre_tokenizers: named
                .patterns
                .iter()
                .map(|p| split(p))
                .chain([bytes.clone()])
                .collect(),
            decoders: vec![bytes],
            whole_words: named.whole_words,
            adds_start: named.adds_start,
            ..Self::default()
        })
    }

    /// Spaces are written `▁`, and a character that is no token as its bytes.
    fn sentencepiece(leading_space: bool) -> Self {
        let replace =
            |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut stages = Self {
            normalizers: vec![replace(" ", "▁")],
            decoders: vec![
                replace("▁", " "),
                json!({ "type": "ByteFallback" }),
                json!({ "type": "Fuse" }),
            ],
            adds_start: true,
            ..Self::default()
        };
        if leading_space {
            stages.normalizers.push(json!({ "type": "Prepend", "prepend": "▁" }));
            stages.decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        stages
    }

    fn around(self, model: BPE) -> tokenizers::Result<tokenizers::Tokenizer> {
        let sequence = |key: &str, stages| json!({ "type": "Sequence", key: stages });
        let normalizer: NormalizerWrapper = from_value(sequence("normalizers", self.normalizers))?;
        let splitter: PreTokenizerWrapper =
            from_value(sequence("pretokenizers", self.pre_tokenizers))?;
        let decoder: DecoderWrapper = from_value(sequence("decoders", self.decoders))?;
        let mut pipeline = tokenizers::Tokenizer::new(model);
        pipeline.with_normalizer(Some(normalizer))?;
        pipeline.with_pre_tokenizer(Some(splitter)).with_decoder(Some(decoder));
        Ok(pipeline)
    }
}

/// A merge whose parts or result are no tokens is left out.
fn merges(keys: &Keys, vocab: &Vocab) -> Result<Merges> {
    let pair = |merge: &str| {
        // The first part may be a space itself.
        let (space, _) = merge.match_indices(' ').find(|&(at, _)| at > 0)?;
        let (left, right) = (&merge[..space], &merge[space + 1..]);
        let known = [left, right, &[left, right].concat()].iter().all(|&t| vocab.contains_key(t));
        known.then(|| (left.into(), right.into()))
    };
    Ok(keys.need("merges", list(text))?.into_iter().filter_map(pair).collect())
}

/// The pipeline of a vocabulary that merges, with each token's score where those rank the merges, and whether
/// it adds a start token by default.
fn merging(
    kind: &str,
    keys: &Keys,
    tokens: &[&str],
) -> Result<(tokenizers::Tokenizer, Option<Vec<f32>>, bool)> {
    let mut stages = match kind {
        "gpt2" => Stages::byte_level(keys.get("pre", text)?.unwrap_or_default())?,
        "llama" => {
            Stages::sentencepiece(keys.get("add_space_prefix", Value::to_bool)?.unwrap_or(true))
        }
        "gemma4" => Stages { pre_tokenizers: vec![split(r"\n+")], ..Stages::sentencepiece(false) },
        _ => bail!(
            "the file's tokenizer is of the kind {kind}, and not gpt2, llama, gemma4, bert or t5"
        ),
    };
    if keys.get("normalizer.nfc", Value::to_bool)? == Some(true) {
        stages.normalizers.insert(0, json!({ "type": "NFC" }));
    }
    let vocab: Vocab = tokens.iter().zip(0..).map(|(&token, id)| (token.into(), id)).collect();
    let (merges, scores) = match kind {
        "llama" => (Vec::new(), Some(scores(keys, tokens.len())?)),
        _ => (merges(keys, &vocab)?, None),
    };
    let model = BPE::builder().vocab_and_merges(vocab, merges);
    let model = model.ignore_merges(stages.whole_words).byte_fallback(kind != "gpt2").build();
    let adds_start = stages.adds_start;
    Ok((model.and_then(|model| stages.around(model)).map_err(Error::msg)?, scores, adds_start))
}

pub fn scores(keys: &Keys, tokens: usize) -> Result<Vec<f32>> {
    let mut scores = keys.get("scores", list(|score| Ok(real(score)? as f32)))?.unwrap_or_default();
    scores.resize(tokens, 0.);
    Ok(scores)
}

pub fn read(metadata: &HashMap<String, Value>) -> Result<Tokenizer> {
    let keys = Keys::new(metadata, "tokenizer.ggml");
    let (kind, tokens) = (keys.need("model", text)?, keys.need("tokens", list(text))?);
    let types = keys.get("token_type", list(count))?.unwrap_or_default();
    let (mut pipeline, scores, adds_start) = match kind {
        "bert" => (word_piece(&keys, &tokens, &types)?, None, true),
        "t5" => (unigram(&keys, &tokens)?, None, false),
        _ => merging(kind, &keys, &tokens)?,
    };
    let adds_start = keys.get("add_bos_token", Value::to_bool)?.unwrap_or(adds_start);

    let end_tokens = end_tokens(metadata)?;
    let name = Keys::new(metadata, "general").get("name", text)?.unwrap_or_default().to_lowercase();
    let is_phi_3 = name.contains("phi-3") || name.contains("phi3");
    let added = tokens.iter().zip(0..).filter_map(|(&token, id)| {
        let kind = types.get(id as usize).copied();
        let special = matches!(kind, Some(UNKNOWN | CONTROL))
            || TURN_ENDS.contains(&token) && end_tokens.contains(&id);
        // Phi-3's markers swallow the white space after them, and only the model's name tells.
        let strips = is_phi_3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
        (special || kind == Some(USER_DEFINED))
            .then(|| AddedToken::from(token, special).normalized(false).rstrip(strips))
    });
    pipeline.add_tokens(added).map_err(Error::msg)?;

    let mut named = BTreeMap::new();
    let defaults = match kind {
        "llama" => [Some(1), Some(2), Some(0), None, None],
        "bert" => [Some(101), None, Some(100), Some(0), Some(102)],
        _ => [None; 5],
    };
    // GGUF itself misspells "separator".
    let names = [
        ("bos", "bos"),
        ("eos", "eos"),
        ("unk", "unknown"),
        ("pad", "padding"),
        ("sep", "seperator"),
    ];
    for ((name, key), default) in names.into_iter().zip(defaults) {
        let id = keys.get(&format!("{key}_token_id"), count)?.or(default);
        named
            .extend(id.and_then(|id| Some((format!("{name}_token"), tokens.get(id)?.to_string()))));
    }
    let if_added = |name: &str, added: bool| {
        Vec::from_iter(named.get(name).filter(|_| added).and_then(|t| pipeline.token_to_id(t)))
    };
    let before = if_added("bos_token", adds_start || kind == "gemma4");
    let adds = |key: &str| keys.get(key, Value::to_bool).map(|adds| adds == Some(true));
    let after = match kind {
        "bert" => if_added("sep_token", true),
        _ => if_added("eos_token", adds("add_eos_token")?),
    };
    // RoBERTa has its separator twice between a pair's texts, and BERT and ModernBERT once.
    let is_doubled = kind != "bert" && keys.get("pre", text)? != Some("modern-bert");
    let between = [after.clone(), if_added("sep_token", is_doubled)].concat();
    let pair =
        PairFrame { parts: [before.clone(), between, after.clone()], has_types: kind == "bert" };

    let size = tokens.len();
    let mut vocabulary = Vocabulary {
        starts_chats: true,
        scores,
        before,
        after,
        pair,
        end_tokens,
        size,
        ..Vocabulary::new(pipeline)
    };
    vocabulary
        .silent
        .extend((0..).zip(types).filter(|&(_, kind)| kind == UNUSED).map(|(id, _)| id));
    let source = Keys::new(metadata, "tokenizer").get("chat_template", text)?;
    let settings = ChatSettings { named_tokens: named, ..ChatSettings::default() };
    Tokenizer::new(Arc::new(vocabulary), source, Arc::new(settings))
}
