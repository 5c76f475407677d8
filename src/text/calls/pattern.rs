//! The fixed texts of a format. White space in one stands for any short run of it, or for none, and `#` for a
//! letter or a digit.

use super::Miss;

const MAX_SPACES: usize = 8;
const SPACES: [char; 3] = [' ', '\n', '\t'];

/// What follows the pattern at the start of `text`.
pub fn skip<'a>(pattern: &str, mut text: &'a str) -> Result<&'a str, Miss> {
    for wanted in pattern.chars() {
        if SPACES.contains(&wanted) {
            text = &text[(text.len() - text.trim_start_matches(SPACES).len()).min(MAX_SPACES)..];
            continue;
        }
        let fits = |c: char| if wanted == '#' { c.is_ascii_alphanumeric() } else { c == wanted };
        text = text.strip_prefix(fits).ok_or(if text.is_empty() {
            Miss::Unfinished
        } else {
            Miss::Mismatch
        })?;
    }
    Ok(text)
}

/// The same for the first of these that fits.
pub fn skip_any<'a>(patterns: &[String], text: &'a str) -> Result<&'a str, Miss> {
    first_fit(patterns.iter().map(|pattern| skip(pattern, text)))
}

pub fn first_fit<T>(tries: impl IntoIterator<Item = Result<T, Miss>>) -> Result<T, Miss> {
    let mut nearest = Miss::Mismatch;
    for outcome in tries {
        match outcome {
            Ok(found) => return Ok(found),
            Err(miss) => nearest = nearest.max(miss),
        }
    }
    Err(nearest)
}

/// What follows `marker`, spelled just so, at the start of `text`.
pub fn skip_exactly<'a>(marker: &str, text: &'a str) -> Result<&'a str, Miss> {
    text.strip_prefix(marker).ok_or(if marker.starts_with(text) {
        Miss::Unfinished
    } else {
        Miss::Mismatch
    })
}

#[cfg(feature = "grammar")]
pub fn as_regex(pattern: &str) -> String {
    let each = |c: char| match c {
        '#' => "[0-9A-Za-z]".into(),
        _ if SPACES.contains(&c) => format!(r"[ \n\t]{{0,{MAX_SPACES}}}"),
        _ => regex_syntax::escape(c.encode_utf8(&mut [0; 4])),
    };
    pattern.chars().map(each).collect()
}
