//! Log-probabilities in the two shapes that OpenAI gives them.

use crate::serve::json_text::{self, JsonText};
use crate::serve::scoring::Scored;
use crate::text::Tokenizer;
use serde_json::{Map, Value, json};

/// A name that no other token has, and the token's bytes unless it is special. A part of a character is
/// written with escapes, behind `prefix`.
fn spell(token: u32, prefix: &str, tokenizer: &Tokenizer) -> (String, Option<Vec<u8>>) {
    let bytes = tokenizer.token_bytes(token);
    if bytes.is_empty() {
        // A vocabulary that was padded has tokens without any name.
        return (tokenizer.marker_text(token).unwrap_or_else(|| format!("token_id:{token}")), None);
    }
    let name = str::from_utf8(&bytes)
        .map_or_else(|_| format!("{prefix}{}", bytes.escape_ascii()), Into::into);
    (name, Some(bytes))
}

pub fn of_chat(tokens: Vec<Scored>, tokenizer: Tokenizer) -> JsonText {
    let entry = move |token, logprob: Option<f32>| {
        let (token, bytes) = spell(token, "", &tokenizer);
        json!({ "token": token, "logprob": logprob, "bytes": bytes })
    };
    let content = tokens.into_iter().map(move |scored| {
        let mut own = entry(scored.token, scored.logprob);
        own["top_logprobs"] =
            scored.top.iter().map(|top| entry(top.token, Some(top.logprob))).collect();
        json_text::of(&own)
    });
    json_text::with_field(&json!({ "refusal": null }), "content", json_text::list(content))
}

pub fn of_completion(tokens: Vec<Scored>, tokenizer: Tokenizer) -> JsonText {
    let name = move |token| spell(token, "bytes:", &tokenizer).0;
    let each = |value: &dyn Fn(&Scored) -> Value| Value::from_iter(tokens.iter().map(value));
    let short_lists = json!({
        "tokens": each(&|scored| name(scored.token).into()),
        "token_logprobs": each(&|scored| scored.logprob.into()),
        "text_offset": each(&|scored| scored.offset.into()),
    });
    let top = tokens.into_iter().map(move |scored| {
        let mut likeliest = Map::new();
        for top in &scored.top {
            // A byte's token and a letter's can have the same text. The likelier one stays.
            likeliest.entry(name(top.token)).or_insert(top.logprob.into());
        }
        // The sampled token is always among them.
        likeliest.insert(name(scored.token), scored.logprob.into());
        json_text::of(&scored.logprob.and(Some(likeliest)))
    });
    json_text::with_field(&short_lists, "top_logprobs", json_text::list(top))
}
