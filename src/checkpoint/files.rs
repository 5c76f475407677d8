//! Reading the small text files that come with a model.

use candle_core::{Error, Result};
use serde_json::Value;
use std::{fmt::Display, path::Path};

/// The start of a Git LFS pointer, which a clone without LFS has in place of each large file.
pub const LFS_POINTER: &str = "version ";
pub const LFS_ADVICE: &str = "it is a Git LFS pointer, and not the file itself. Run `git lfs pull`";

pub fn cannot(verb: &str, path: &Path, error: impl Display) -> Error {
    Error::Msg(format!("cannot {verb} {}: {error}", path.display()))
}

/// Takes UTF-8 with or without a byte-order mark, or UTF-16 with one.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| cannot("read", path, error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (_, _, true) => Err(cannot("read", path, "it is not UTF-8 text. Save it as UTF-8")),
        (text, ..) if text.starts_with(LFS_POINTER) => Err(cannot("read", path, LFS_ADVICE)),
        (text, ..) => Ok(text.into_owned()),
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).map_err(|error| cannot("parse", path, error))
}

/// `null` if there is no such file.
pub fn read_optional_json(path: &Path) -> Result<Value> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}
