//! OpenAI's `/v1/embeddings`, and `/v1/rerank` as llama.cpp and vLLM have it.

use super::completions::USER_FIELDS;
use super::failure::{Failure, Result};
use super::json_text::{self, JsonText};
use super::{Shared, job, routes};
use crate::embed::{Cause, EmbedError, Input, Options, Task};
use crate::openai::{Fields, values::Whole};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Serialize;
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

/// Of one request. The first is OpenAI's limit too.
const MAX_TEXTS: usize = 2048;
const MAX_TOKENS: usize = 1 << 20;
/// A request takes a place in the queue for each so many of its texts, or of its tokens.
const PLACE_TEXTS: usize = 32;
const PLACE_TOKENS: usize = 32 << 10;

type Count = Whole<1, { u32::MAX as i128 }>;

/// What a request says, before it is tokenized.
struct Asked {
    /// The field that has the texts.
    field: &'static str,
    inputs: Vec<Input>,
    query: Option<String>,
    options: Options,
}

struct Answer {
    results: Vec<Vec<f32>>,
    /// The reply's fields, but for the results.
    envelope: Value,
    places: OwnedSemaphorePermit,
}

/// The fields that both endpoints have. They are OpenAI's, vLLM's and Text Embeddings Inference's.
fn options(fields: &mut Fields) -> Result<Options> {
    let options = Options::new().salt(job::salt(fields, &USER_FIELDS)?);
    let options = options.truncate(fields.take("truncate")?.unwrap_or(false));
    let most = fields.take::<Whole<1, { u32::MAX as i128 }, true>>("truncate_prompt_tokens")?;
    let options =
        most.into_iter().fold(options, |options, Whole(most)| options.truncate_to(most as usize));
    Ok(fields.take::<String>("prompt_name")?.into_iter().fold(options, Options::prompt_name))
}

fn inputs(fields: &mut Fields) -> Result<Vec<Input>> {
    let given = fields.get("input");
    Ok(match (given.is_array(), &given[0]) {
        (false, _) => vec![Input::Text(fields.need("input")?)],
        (_, Value::Number(_)) => vec![Input::Tokens(fields.need("input")?)],
        (_, Value::Array(_)) => {
            fields.need::<Vec<_>>("input")?.into_iter().map(Input::Tokens).collect()
        }
        _ => fields.need::<Vec<_>>("input")?.into_iter().map(Input::Text).collect(),
    })
}

fn failure(field: &str, EmbedError { index, cause }: EmbedError) -> Failure {
    let field = index.map_or(field.into(), |index| format!("{field}[{index}]"));
    match cause {
        Cause::TooLong { .. } => Failure::of_field(
            &field,
            format_args!("{cause}. Send \"truncate\": true to have it cut"),
        )
        .too_long(),
        Cause::NotFinite => {
            Failure::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{field}: {cause}"))
        }
        Cause::Engine(error) => error.into(),
        _ => Failure::of_field(&field, cause),
    }
}

/// Takes a request through the queue and the model. `map` also gives what the reply needs.
async fn answer<T: Send + 'static>(
    server: Arc<Shared>,
    request: Request,
    reranks: bool,
    map: impl FnOnce(Fields) -> Result<(Asked, T)> + Send + 'static,
) -> Result<(Answer, T)> {
    let tokenize = move |fields, server: &Shared| {
        let embedder = server.model.embedder(reranks)?;
        let (Asked { field, inputs, query, options }, style) = map(fields)?;
        let task = Task::new(embedder, query.as_deref(), &options);
        let task = task.map_err(|cause| Failure::new(StatusCode::BAD_REQUEST, cause))?;
        if !(1..=MAX_TEXTS).contains(&inputs.len()) {
            let count = inputs.len();
            return Err(Failure::of_field(
                field,
                format_args!("there may be 1 to {MAX_TEXTS}, and not {count}"),
            ));
        }
        let sequences =
            task.tokenize_all(inputs, MAX_TOKENS).map_err(|error| failure(field, error))?;
        Ok((task, sequences, field, style))
    };
    let (mut places, (task, sequences, field, style)) =
        routes::read(server.clone(), request, tokenize).await?;
    let tokens: usize = sequences.iter().map(|sequence| sequence.tokens.len()).sum();
    let wanted = sequences.len().div_ceil(PLACE_TEXTS).max(tokens.div_ceil(PLACE_TOKENS));
    places.merge(routes::take_places(&server, wanted.min(server.config.max_queue) - 1)?);
    server.metrics.answers.inc();
    let results = task.run_all(sequences).await.map_err(|error| failure(field, error))?;
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
    let envelope = json!({ "object": "list", "model": server.config.model, "usage": usage });
    Ok((Answer { results, envelope, places }, style))
}

fn reply(envelope: &Value, key: &str, items: JsonText, places: OwnedSemaphorePermit) -> Response {
    let body = json_text::in_frames(json_text::with_field(envelope, key, items), places);
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub async fn embed(State(server): State<Arc<Shared>>, request: Request) -> Result<Response> {
    let map = |mut fields: Fields| {
        let (inputs, dimensions) = (inputs(&mut fields)?, fields.take::<Count>("dimensions")?);
        let options =
            options(&mut fields)?.dimensions(dimensions.map(|Whole(count)| count as usize));
        let is_base64 = fields.word("encoding_format", &["float", "base64"])? == Some("base64");
        fields.finish(&["model"], &[("add_special_tokens", true.into())])?;
        Ok((Asked { field: "input", inputs, query: None, options }, is_base64))
    };
    let (Answer { results, envelope, places }, is_base64) =
        answer(server, request, false, map).await?;
    let item = move |(index, vector): (usize, Vec<f32>)| {
        let bytes = || Vec::from_iter(vector.iter().flat_map(|number| number.to_le_bytes()));
        let written = if is_base64 {
            json_text::of(&BASE64_STANDARD.encode(bytes()))
        } else {
            json_text::of(&vector)
        };
        json_text::with_field(
            &json!({ "object": "embedding", "index": index }),
            "embedding",
            written,
        )
    };
    Ok(reply(&envelope, "data", json_text::list(results.into_iter().enumerate().map(item)), places))
}

pub async fn rerank(State(server): State<Arc<Shared>>, request: Request) -> Result<Response> {
    #[derive(serde::Deserialize)]
    #[serde(
        untagged,
        expecting = "expected a text, or an object with only a \"text\"",
        deny_unknown_fields
    )]
    enum Document {
        Text(String),
        Object { text: String },
    }
    #[derive(Serialize)]
    struct Ranked {
        index: usize,
        relevance_score: f32,
        #[serde(skip_serializing_if = "Option::is_none")]
        document: Option<Value>,
    }
    let map = |mut fields: Fields| {
        let (query, documents) =
            (fields.need("query")?, fields.need::<Vec<Document>>("documents")?);
        let texts =
            documents.into_iter().map(|(Document::Text(text) | Document::Object { text })| text);
        let texts = Vec::from_iter(texts);
        let shown = fields.take("return_documents")?.unwrap_or(true).then(|| texts.clone());
        // For vLLM, 0 is all of them.
        let top =
            fields.take::<Whole<0, { u32::MAX as i128 }, true>>("top_n")?.filter(|top| top.0 > 0);
        let (inputs, options) =
            (texts.into_iter().map(Input::Text).collect(), options(&mut fields)?);
        fields.finish(&["model"], &[])?;
        let asked = Asked { field: "documents", inputs, query: Some(query), options };
        Ok((asked, (top.map_or(usize::MAX, |top| top.0 as usize), shown)))
    };
    let (Answer { results, mut envelope, places }, (top, shown)) =
        answer(server, request, true, map).await?;
    let mut scores = Vec::from_iter(results.iter().map(|score| score[0]).enumerate());
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    let item = move |(index, relevance_score): (usize, f32)| {
        let document = shown.as_ref().map(|texts| json!({ "text": texts[index] }));
        json_text::of(&Ranked { index, relevance_score, document })
    };
    envelope["id"] = format!("rerank-{:032x}", rand::random::<u128>()).into();
    Ok(reply(&envelope, "results", json_text::list(scores.into_iter().take(top).map(item)), places))
}
