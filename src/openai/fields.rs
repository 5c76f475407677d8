//! Takes a JSON object apart, so that an error names its field.

use super::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::fmt::Display;

/// A request that is refused for one of its fields.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{field}: {problem}")]
#[non_exhaustive]
pub struct FieldError {
    /// Its path, such as `messages[0].content`.
    pub field: String,
    /// What is wrong with it.
    pub problem: String,
    /// Whether it is sound, and asks for something that we lack.
    pub is_unsupported: bool,
}

impl FieldError {
    pub(crate) fn new(field: impl Into<String>, problem: impl Display) -> Self {
        Self { field: field.into(), problem: problem.to_string(), is_unsupported: false }
    }
}

/// The fields of a JSON object that are still to be read. One that is `null` counts as absent.
#[derive(Debug)]
pub struct Fields {
    /// It is empty for the request itself.
    path: String,
    unread: Map<String, Value>,
}

impl Fields {
    /// Those of a whole request.
    pub fn new(request: Value) -> Result<Self> {
        Self::at(String::new(), request)
    }

    fn at(path: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(unread) => Ok(Self { path, unread }),
            _ => Err(FieldError::new(
                if path.is_empty() { "body" } else { &path },
                "expected a JSON object",
            )),
        }
    }

    /// Reads a field, if it is there.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.unread.shift_remove(key).unwrap_or_default();
        self.parse(key, value)
    }

    /// The same, and leaves it there.
    pub fn peek<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.parse(key, self.get(key).clone())
    }

    /// Those that nothing has read.
    pub fn into_rest(self) -> Map<String, Value> {
        self.unread
    }

    /// A field as it is, or `null`.
    pub fn get(&self, key: &str) -> &Value {
        self.unread.get(key).unwrap_or(&Value::Null)
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, value: Value) -> Result<T> {
        serde_path_to_error::deserialize(value).map_err(|error| {
            let inner = error.path().iter().map(|part| part.to_string());
            let inner = inner
                .filter(|part| part != "?")
                .map(|part| if part.starts_with('[') { part } else { format!(".{part}") });
            self.error(&format!("{key}{}", String::from_iter(inner)), error.inner())
        })
    }

    pub(crate) fn need<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| self.missing(key))
    }

    #[cfg(feature = "serve")]
    pub(crate) fn set(&mut self, key: &str, text: String) {
        self.unread.insert(key.into(), text.into());
    }

    pub(crate) fn object(&mut self, key: &str) -> Result<Option<Self>> {
        self.take(key)?.map(|value| Self::at(self.path_of(key), value)).transpose()
    }

    pub(crate) fn need_object(&mut self, key: &str) -> Result<Self> {
        self.object(key)?.ok_or_else(|| self.missing(key))
    }

    /// A list of objects, which is empty if it is absent.
    pub(crate) fn list(&mut self, key: &str) -> Result<impl Iterator<Item = Result<Self>> + use<>> {
        let (items, path) = (self.take::<Vec<Value>>(key)?.unwrap_or_default(), self.path_of(key));
        Ok(items
            .into_iter()
            .enumerate()
            .map(move |(index, item)| Self::at(format!("{path}[{index}]"), item)))
    }

    /// A text, or a list of parts.
    pub(crate) fn parts<T>(
        &mut self,
        key: &str,
        of_text: impl Fn(String) -> T,
        read: impl Fn(Self) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        match self.get(key) {
            Value::Array(_) => {
                self.list(key)?.map(|part| read(part?)).collect::<Result<_>>().map(Some)
            }
            Value::String(_) | Value::Null => Ok(self.take(key)?.map(|text| vec![of_text(text)])),
            _ => Err(self.error(key, "expected a text, or a list of parts")),
        }
    }

    /// The same, read as text and joined by newlines.
    pub(crate) fn text_or_parts(
        &mut self,
        key: &str,
        read: impl Fn(Self) -> Result<String>,
    ) -> Result<Option<String>> {
        Ok(self.parts(key, |text| text, read)?.map(|texts| texts.join("\n")))
    }

    /// Reads a field that must be one of these words, and refuses any other as something that we lack.
    pub(crate) fn word(
        &mut self,
        key: &str,
        known: &[&'static str],
    ) -> Result<Option<&'static str>> {
        let Some(word) = self.take::<String>(key)? else { return Ok(None) };
        let lacked = || {
            self.lacks(key, format_args!("{word:.40} is not supported, only {}", known.join(", ")))
        };
        known.iter().copied().find(|&own| own == word).map(Some).ok_or_else(lacked)
    }

    pub(crate) fn need_word(&mut self, key: &str, known: &[&'static str]) -> Result<&'static str> {
        self.word(key, known)?.ok_or_else(|| self.missing(key))
    }

    /// Refuses the first field that is left, unless it is `ignored` or has an `idle` value that asks for nothing.
    pub(crate) fn finish(&self, ignored: &[&str], idle: &[(&str, Value)]) -> Result<()> {
        let passes = |(key, value): &(&String, &Value)| {
            value.is_null()
                || ignored.contains(&&***key)
                || idle.iter().any(|own| own.0 == *key && own.1 == **value)
        };
        let first = self.unread.iter().find(|entry| !passes(entry));
        first.map_or(Ok(()), |(key, _)| Err(self.lacks(key, "this is not supported")))
    }

    fn path_of(&self, key: &str) -> String {
        [&*self.path, key].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".")
    }

    /// With an empty key, the object itself is at fault.
    pub(crate) fn error(&self, key: &str, problem: impl Display) -> FieldError {
        FieldError::new(self.path_of(key), problem)
    }

    pub(crate) fn missing(&self, key: &str) -> FieldError {
        self.error(key, "it is missing")
    }

    pub(crate) fn lacks(&self, key: &str, problem: impl Display) -> FieldError {
        FieldError { is_unsupported: true, ..self.error(key, problem) }
    }
}
