//! `/tokenize` and `/detokenize`, with the fields of llama.cpp's and of vLLM's.

use super::failure::{Failure, Result};
use super::{Shared, completions, routes};
use crate::openai::Fields;
use crate::text::PromptError;
use axum::extract::{Request, State};
use axum::response::Json;
use serde_json::{Value, json};
use std::sync::Arc;

pub async fn tokenize(State(server): State<Arc<Shared>>, request: Request) -> Result<Json<Value>> {
    let (_, reply) = routes::read(server, request, |mut fields, server| {
        let tokens = tokens_of(&mut fields, server)?;
        let idle = [("parse_special", true), ("add_generation_prompt", true), ("with_pieces", false), ("return_token_strs", false)];
        fields.finish(&["model"], &idle.map(|(key, value)| (key, value.into())))?;
        Ok(json!({ "count": tokens.len(), "max_model_len": server.model.context(), "tokens": tokens }))
    })
    .await?;
    Ok(Json(reply))
}

fn tokens_of(fields: &mut Fields, Shared { tokenizer, .. }: &Shared) -> Result<Vec<u32>> {
    if !fields.get("messages").is_null() {
        let tokens = tokenizer.encode_conversation(&completions::conversation(fields)?);
        return tokens.map_err(|error| Failure::of_prompt("messages", error));
    }
    // The first is llama.cpp's, whose default is to add no start token.
    let key = if fields.get("content").is_null() { "prompt" } else { "content" };
    let text = fields.need::<String>(key)?;
    let tokens = match fields
        .take("add_special")?
        .or(fields.take("add_special_tokens")?)
        .unwrap_or(key == "prompt")
    {
        true => tokenizer.encode(&text),
        false => tokenizer.encode_alone(&text),
    };
    tokens.map_err(|error| Failure::of_prompt(key, error))
}

pub async fn detokenize(
    State(server): State<Arc<Shared>>,
    request: Request,
) -> Result<Json<Value>> {
    let (_, text) = routes::read(server, request, |mut fields, server| {
        let (tokens, context) = (fields.need::<Vec<u32>>("tokens")?, server.model.context());
        fields.finish(&["model"], &[])?;
        if tokens.len() > context {
            return Err(Failure::of_prompt("tokens", PromptError::TooLong { context }));
        }
        match tokens.iter().find(|&&token| token as usize >= server.tokenizer.vocab_size()) {
            Some(token) => {
                Err(Failure::of_field("tokens", format_args!("{token} is past the vocabulary")))
            }
            None => Ok(server.tokenizer.decode(&tokens)),
        }
    })
    .await?;
    Ok(Json(json!({ "content": text, "prompt": text })))
}
