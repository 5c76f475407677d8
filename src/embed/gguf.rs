//! What a GGUF file means to llama.cpp's server: a vector is normalised, and a score is a logit, or for a
//! decoder the probability of "yes".

use super::modules::Recipe;
use crate::Activation;
use crate::checkpoint::GgufParts;
use crate::checkpoint::keys::{Keys, count, list};
use crate::gguf::Value;
use crate::models::backbone::Head;
use crate::models::encoders::EncoderConfig;
use crate::models::top::{Pooling, Stage};
use candle_core::{Result, bail};

/// The `pooling_type` of a reranker.
const RANK: usize = 4;

fn architecture(file: &GgufParts) -> Result<&str> {
    Ok(Keys::new(file.metadata(), "general").need("architecture", Value::to_string)?)
}

/// It is 0 where there is none.
fn pooling_type(file: &GgufParts) -> Result<usize> {
    Ok(Keys::new(file.metadata(), architecture(file)?).get("pooling_type", count)?.unwrap_or(0))
}

pub fn is_embedder(file: &GgufParts) -> Result<bool> {
    Ok(EncoderConfig::has_family(architecture(file)?) || pooling_type(file)? > 0)
}

/// Also returns the chat template that a pair goes through, if there is one.
pub fn recipe(file: &GgufParts) -> Result<(Recipe, Option<String>)> {
    let is_encoder = EncoderConfig::has_family(architecture(file)?);
    let pooling = match pooling_type(file)? {
        RANK => None,
        0 if file.shape("cls.output.weight").is_some() => None,
        0 => Some(if is_encoder { Pooling::Mean } else { Pooling::Last }),
        number => match Pooling::of_gguf(number) {
            None => bail!("the pooling type {number} is not supported"),
            known => known,
        },
    };
    if let Some(pooling) = pooling {
        let recipe = Recipe {
            pooling: vec![pooling],
            stages: vec![Stage::Normalize],
            ..Recipe::plain(Head::None)
        };
        return Ok((recipe, None));
    }
    let labels = Keys::new(file.metadata(), architecture(file)?)
        .get("classifier.output_labels", list(|_| Ok(())))?;
    if let Some(labels @ 2..) = labels.map(|labels| labels.len()).filter(|_| is_encoder) {
        bail!("the model is a classifier with {labels} labels, and a reranker has one");
    }
    let template =
        Keys::new(file.metadata(), "tokenizer").get("chat_template.rerank", Value::to_string)?;
    let recipe = Recipe {
        stages: Vec::from_iter((!is_encoder).then_some(Stage::Activation(Activation::Sigmoid))),
        template: template.map(|_| false),
        ..Recipe::plain(Head::Classifier)
    };
    Ok((recipe, template.map(|template| as_jinja(template))))
}

/// From a text with `{query}` and `{document}` in it. It has no place for a prompt, so that leads the query.
fn as_jinja(template: &str) -> String {
    let literal = serde_json::Value::from(template).to_string();
    let filled = literal
        .replace("{query}", r#"" ~ messages[:-1]|map(attribute="content")|join ~ ""#)
        .replace("{document}", r#"" ~ messages[-1].content ~ ""#);
    format!("{{{{ {filled} }}}}")
}
