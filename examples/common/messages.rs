//! Notes and errors on stderr. A model's or a file's control characters never reach it raw.

use candle_fused::{engine::EngineError, text::PromptError};
use std::io::{Write, stderr};

/// Writes control characters as JSON does, so that JSON stays valid.
pub fn escaped(text: &str) -> String {
    let escape = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.into(),
    };
    text.chars().map(escape).collect()
}

/// A line on stderr. That it is closed is no reason to stop.
pub fn note(message: impl std::fmt::Display) {
    writeln!(stderr(), "{}", escaped(&message.to_string())).ok();
}

/// An error's text, and the flag that helps, which the library cannot know.
pub fn with_remedy(error: &anyhow::Error) -> String {
    let remedy = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(PromptError::NoTemplate), _) => ". Pass --raw",
        (_, Some(EngineError::NotFinite)) => ". Try --dtype bf16 or f32",
        (_, Some(EngineError::OutOfBlocks { .. })) => ". Raise --num-blocks",
        _ => "",
    };
    format!("{error:#}{remedy}")
}
