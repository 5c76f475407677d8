//! Writes a grammar in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest token and never goes back. So wherever alternatives begin alike, each is one token.

use candle_core::{Result, bail};
use serde_json::Value;
use std::collections::HashMap;

/// A schema that has references is repeated for each of its arguments.
const MAX_BYTES: usize = 8 << 20;
/// Any text at all, as a regular expression.
pub const ANY: &str = "(?s:.*)";

#[derive(Default)]
pub struct Lark {
    /// The name of each rule and token, by its definition.
    names: HashMap<String, String>,
    text: String,
    reserved: usize,
    /// Of all definitions so far, with those that were known already.
    bytes: usize,
}

/// A regular expression for just this text.
pub fn exactly(text: &str) -> String {
    regex_syntax::escape(text)
}

/// A regular expression, as a part of a token's definition.
pub fn slashed(regex: &str) -> String {
    let mut is_escaped = false;
    let each = regex.chars().map(|c| match (c, std::mem::replace(&mut is_escaped, false)) {
        ('\\', false) => {
            is_escaped = true;
            c.into()
        }
        ('/', false) => r"\/".into(),
        (c, _) if c.is_control() => format!(r"\x{{{:x}}}", u32::from(c)),
        (c, _) => String::from(c),
    });
    format!("/{}/", String::from_iter(each))
}

pub fn either(alternatives: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(alternatives).join("|"))
}

impl Lark {
    fn add(&mut self, [prefix, options]: [&str; 2], body: &str) -> String {
        self.bytes += body.len();
        let count = self.names.len();
        let name = self.names.entry(format!("{prefix}{options}{body}")).or_insert_with(|| {
            self.text += &format!("{prefix}{count}{options}: {body}\n");
            format!("{prefix}{count}")
        });
        name.clone()
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.add(["r", ""], body)
    }

    /// A name for a rule that is [defined](Self::define) later, and so may use itself.
    pub fn reserve(&mut self) -> String {
        self.reserved += 1;
        format!("d{}", self.reserved)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.bytes += body.len();
        self.text += &format!("{name}: {body}\n");
    }

    /// From its whole definition.
    pub fn token_of(&mut self, body: &str) -> String {
        self.add(["T", ""], body)
    }

    /// Nothing, if the expression is empty.
    pub fn token(&mut self, regex: &str) -> String {
        if regex.is_empty() { "\"\"".into() } else { self.token_of(&slashed(regex)) }
    }

    /// A token that ends as soon as it can, and then wins over any longer one.
    pub fn shortest(&mut self, regex: &str) -> String {
        self.add(["l", "[lazy]"], &slashed(regex))
    }

    pub fn json(&mut self, schema: &Value) -> Result<String> {
        let name = self.rule(&format!("%json {schema}"));
        self.check_size().map(|()| name)
    }

    pub fn check_size(&self) -> Result<()> {
        if self.bytes > MAX_BYTES {
            bail!("the grammar is over the limit of {} MiB", MAX_BYTES >> 20);
        }
        Ok(())
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }
}
