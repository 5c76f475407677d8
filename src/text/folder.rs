//! A `tokenizer.json`, and the files that `transformers` saves beside it.

use super::vocabulary::{PairFrame, Vocabulary};
use super::{Tokenizer, calls::ResponseTemplate, template::ChatSettings};
use crate::files::{cannot, read_optional_json, read_text};
use candle_core::Result;
use serde_json::Value;
use std::collections::BTreeMap;
use std::{path::Path, sync::Arc};
use tokenizers::normalizers::{self, BertNormalizer, Lowercase};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Encoding, ModelWrapper, NormalizerWrapper, Token};

pub const TOKENIZER_FILE: &str = "tokenizer.json";

pub fn read(path: &Path, lowercases: bool) -> Result<Tokenizer> {
    let settings = read_optional_json(&path.with_file_name("tokenizer_config.json"))?;
    let mut named = named_tokens(&settings);
    // Older folders name their tokens here, and list no added ones.
    if settings["added_tokens_decoder"].is_null() {
        let older = read_optional_json(&path.with_file_name("special_tokens_map.json"))?;
        named.extend(named_tokens(&older));
    }
    let family = read_optional_json(&path.with_file_name("config.json"))?["model_type"].take();
    let build = |json: String| {
        let mut pipeline: tokenizers::Tokenizer = json.parse()?;
        pipeline.with_padding(None).with_truncation(None)?;
        set_stages(&mut pipeline, &settings, family.as_str())?;
        if lowercases {
            let stages = [Lowercase.into()].into_iter().chain(pipeline.get_normalizer().cloned());
            pipeline.with_normalizer(Some(normalizers::Sequence::new(stages.collect())))?;
        }
        vocabulary(pipeline, &settings, &named)
    };
    let mut vocabulary = build(read_text(path)?).map_err(|error| cannot("parse", path, error))?;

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

/// For some classes of tokenizer, `transformers` sets these stages by the settings, whatever the file has.
fn set_stages(
    pipeline: &mut tokenizers::Tokenizer,
    settings: &Value,
    family: Option<&str>,
) -> tokenizers::Result<()> {
    let class = settings["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast"));
    let is = |wanted: &str, of: &str| class.map_or(family == Some(of), |class| class == wanted);
    let adds_space = settings["add_prefix_space"] != false;
    match pipeline.get_model() {
        ModelWrapper::BPE(model)
            if model.byte_fallback
                && class == Some("LlamaTokenizer")
                && family.is_none_or(|family| family == "llama") =>
        {
            let spaces = match (adds_space, settings["legacy"] == true) {
                (false, _) => PrependScheme::Never,
                (_, true) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            pipeline.with_normalizer(None::<NormalizerWrapper>)?;
            pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', spaces, false)));
        }
        ModelWrapper::WordPiece(_) if is("BertTokenizer", "bert") => {
            let [splits_chinese, lowercases] =
                ["tokenize_chinese_chars", "do_lower_case"].map(|key| settings[key] != false);
            let strips = settings["strip_accents"].as_bool();
            let normalizer = BertNormalizer::new(true, splits_chinese, strips, lowercases);
            pipeline.with_normalizer(Some(normalizer))?;
        }
        ModelWrapper::Unigram(_) if is("XLMRobertaTokenizer", "xlm-roberta") => {
            pipeline.with_pre_tokenizer(Some(super::gguf_words::unigram_words(adds_space, true)));
        }
        _ => {}
    }
    Ok(())
}

fn vocabulary(
    mut pipeline: tokenizers::Tokenizer,
    settings: &Value,
    named: &BTreeMap<String, String>,
) -> tokenizers::Result<Vocabulary> {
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
    let probe =
        |kind| Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], kind);
    let around = |wrapped: &Encoding| {
        let mut parts = wrapped.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
        [(); 3].map(|()| parts.next().unwrap_or_default())
    };
    let [before, after, _] = around(&pipeline.post_process(probe(0), None, true)?);
    let two = pipeline.post_process(probe(0), Some(probe(1)), true)?;
    let pair = PairFrame { parts: around(&two), has_types: two.get_type_ids().last() == Some(&1) };
    let ends = ["eos_token", "eot_token"].map(|key| pipeline.token_to_id(named.get(key)?));
    let end_tokens = ends.into_iter().flatten().collect();
    Ok(Vocabulary { before, after, pair, end_tokens, ..Vocabulary::new(pipeline) })
}
