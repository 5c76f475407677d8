//! JSON that is written a piece at a time, as the client reads it. serde can only write all at once, and
//! a reply with log-probabilities may have hundreds of megabytes.

use serde::Serialize;
use std::iter::once;

pub type JsonText = Box<dyn Iterator<Item = String> + Send>;

/// Our types have only text as keys, so they always serialize.
pub fn whole(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

pub fn of(value: &impl Serialize) -> JsonText {
    Box::new(once(whole(value)))
}

pub fn list(items: impl Iterator<Item = JsonText> + Send + 'static) -> JsonText {
    let items = items
        .enumerate()
        .flat_map(|(index, item)| (index > 0).then(|| ",".into()).into_iter().chain(item));
    Box::new(once("[".into()).chain(items).chain(once("]".into())))
}

/// An object that has some fields already, with one more.
pub fn with_field(object: &impl Serialize, key: &str, value: JsonText) -> JsonText {
    let mut opened = whole(object);
    opened.pop();
    Box::new(once(format!("{opened},\"{key}\":")).chain(value).chain(once("}".into())))
}
