//! Typed reading of a GGUF file's metadata.

use crate::gguf::Value;
use candle_core::{Error, Result};
use std::collections::HashMap;

/// The keys that begin with a prefix and a dot.
pub struct Keys<'a> {
    metadata: &'a HashMap<String, Value>,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a HashMap<String, Value>, prefix: &'a str) -> Self {
        Self { metadata, prefix }
    }

    pub fn get<T>(&self, key: &str, read: impl Fn(&'a Value) -> Result<T>) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.prefix);
        let wrong = |_| Error::Msg(format!("the key {key} has the wrong type"));
        self.metadata.get(&key).map(|value| read(value).map_err(wrong)).transpose()
    }

    pub fn need<T>(&self, key: &str, read: impl Fn(&'a Value) -> Result<T>) -> Result<T> {
        let missing = || Error::Msg(format!("the key {}.{key} is missing", self.prefix));
        self.get(key, read)?.ok_or_else(missing)
    }
}

pub fn count(value: &Value) -> Result<usize> {
    Ok(match *value {
        Value::I32(signed) => signed.try_into()?,
        Value::I64(signed) => signed.try_into()?,
        _ => value.to_u64()?.try_into()?,
    })
}

pub fn real(value: &Value) -> Result<f64> {
    match *value {
        Value::F32(number) => Ok(number.into()),
        Value::I32(number) => Ok(number.into()),
        _ => value.to_f64(),
    }
}

pub fn list<'a, T>(item: impl Fn(&'a Value) -> Result<T>) -> impl Fn(&'a Value) -> Result<Vec<T>> {
    move |value| value.to_vec()?.iter().map(&item).collect()
}

/// A truth value, which some files store as a number.
pub fn flag(value: &Value) -> Result<bool> {
    value.to_bool().or(count(value).map(|number| number > 0))
}
