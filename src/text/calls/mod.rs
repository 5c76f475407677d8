//! Tool calls, as models write them. Each format is data, from which come a reader, a grammar and a writer.

mod bare;
mod format;
mod json;
mod pattern;
mod reader;
mod response_template;
mod tagged;

pub use format::{Arguments, Format};
pub use reader::CallReader;
pub use response_template::ResponseTemplate;
#[cfg(feature = "grammar")]
pub use {format::Tags, pattern::as_regex};

use std::hash::{DefaultHasher, Hash, Hasher};

/// Mistral's templates take no other ids.
const ID_LEN: usize = 9;

pub fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-./:".contains(c)
}

pub fn is_plain_id(id: &str) -> bool {
    id.len() == ID_LEN && id.chars().all(|c| c.is_ascii_alphanumeric())
}

pub fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A plain id that follows from `value`.
pub fn id_of(value: impl Hash) -> String {
    let digits = Vec::from_iter(('0'..='9').chain('A'..='Z').chain('a'..='z'));
    let (hash, base) = (hash_of(value), digits.len() as u64);
    (0..ID_LEN as u32).map(|place| digits[(hash / base.pow(place) % base) as usize]).collect()
}

/// Why some text could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Miss {
    Mismatch,
    /// More text may yet make it fit.
    Unfinished,
}
