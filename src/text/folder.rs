//! A `tokenizer.json`, and the files that `transformers` saves beside it.

use super::{Tokenizer, calls::ResponseTemplate, template::ChatSettings, vocabulary::Vocabulary};
use crate::files::{cannot, read_optional_json, read_text};
use candle_core::Result;
use serde_json::Value;
use std::collections::BTreeMap;
use std::{path::Path, sync::Arc};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Encoding, ModelWrapper, NormalizerWrapper, Token};

pub const TOKENIZER_FILE: &str = "tokenizer.json";

pub fn read(path: &Path) -> Result<Tokenizer> {
    let settings = read_optional_json(&path.with_file_name("tokenizer_config.json"))?;
    let mut named = named_tokens(&settings);
    // Older folders name their tokens here, and list no added ones.
    if settings["added_tokens_decoder"].is_null() {
        let older = read_optional_json(&path.with_file_name("special_tokens_map.json"))?;
        named.extend(named_tokens(&older));
    }
    let family = read_optional_json(&path.with_file_name("config.json"))?["model_type"].take();
    let is_llama = (family.is_null() || family == "llama")
        && settings["tokenizer_class"]
            .as_str()
            .is_some_and(|class| class.starts_with("LlamaTokenizer"));
    let mut vocabulary = vocabulary(&read_text(path)?, &settings, &named, is_llama)
        .map_err(|error| cannot("parse", path, error))?;

    let response = ResponseTemplate::new(&settings["response_template"]);
    for tag in response.thinking.iter().flatten() {
        let tokens = vocabulary.encode(tag, None)?;
        vocabulary.silent.retain(|token| !tokens.contains(token));
    }

    let (file, listed) = (path.with_file_name("chat_template.jinja"), &settings["chat_template"]);
    let named_default =
        || listed.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    let source = match file.exists() {
        true => Some(read_text(&file)?),
        false => listed.as_str().or_else(named_default).map(str::to_owned),
    };
    Tokenizer::new(
        Arc::new(vocabulary),
        source.as_deref(),
        Arc::new(ChatSettings { named_tokens: named, response }),
    )
}

/// `bos_token`, `pad_token` and the like, each a string or an object with one.
fn named_tokens(settings: &Value) -> BTreeMap<String, String> {
    let own = settings.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
    let extra = settings["extra_special_tokens"].as_object().into_iter().flatten();
    let named = own.chain(extra).filter_map(|(key, token)| {
        Some((key.clone(), token.as_str().or(token["content"].as_str())?.to_owned()))
    });
    named.collect()
}

fn vocabulary(
    json: &str,
    settings: &Value,
    named: &BTreeMap<String, String>,
    is_llama: bool,
) -> tokenizers::Result<Vocabulary> {
    let mut pipeline: tokenizers::Tokenizer = json.parse()?;
    pipeline.with_padding(None).with_truncation(None)?;
    if is_llama && matches!(pipeline.get_model(), ModelWrapper::BPE(model) if model.byte_fallback) {
        // `transformers` sets these stages by the settings, whatever the file has.
        let spaces = match (&settings["add_prefix_space"], &settings["legacy"]) {
            (Value::Bool(false), _) => PrependScheme::Never,
            (_, Value::Bool(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        pipeline.with_normalizer(None::<NormalizerWrapper>)?;
        pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', spaces, false)));
    }

    // The settings may add tokens that tokenizer.json lacks. New ones are numbered in order.
    let listed: Option<BTreeMap<u32, AddedToken>> =
        serde_json::from_value(settings["added_tokens_decoder"].clone()).unwrap_or_default();
    let known = named.values().filter(|text| pipeline.token_to_id(text).is_some());
    let known: Vec<_> = known.map(|text| AddedToken::from(text, true)).collect();
    for tokens in [listed.unwrap_or_default().into_values().collect(), known] {
        let added = pipeline.get_added_vocabulary().get_vocab();
        let new: Vec<_> = tokens.into_iter().filter(|t| !added.contains_key(&t.content)).collect();
        if !new.is_empty() {
            pipeline.add_tokens(new)?;
        }
    }

    // What the post-processor puts around a text shows on a text of one made-up token.
    let probe = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
    let wrapped = pipeline.post_process(probe, None, true)?;
    let mut sides = wrapped.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
    let (before, after) = (sides.next().unwrap_or_default(), sides.next().unwrap_or_default());
    let ends = ["eos_token", "eot_token"].map(|key| pipeline.token_to_id(named.get(key)?));
    let end_tokens = ends.into_iter().flatten().collect();
    Ok(Vocabulary { before, after, end_tokens, ..Vocabulary::new(pipeline) })
}
