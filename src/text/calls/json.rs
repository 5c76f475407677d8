//! Arguments that are JSON already.

use super::Miss;

/// Follows JSON text, to tell where a value ends.
#[derive(Clone, Debug, Default)]
pub struct Scanner {
    depth: usize,
    pub in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    pub fn take(&mut self, c: char) {
        match c {
            _ if std::mem::take(&mut self.is_escaped) => {}
            '"' => self.in_string ^= true,
            _ if self.in_string => self.is_escaped = c == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    /// Moves an object from `text` to `out`. It succeeds once the object has ended.
    pub fn read(&mut self, text: &mut &str, out: &mut String) -> Result<(), Miss> {
        if self.depth == 0 {
            *text = text.trim_start();
            super::pattern::skip_exactly("{", text)?;
        }
        loop {
            let c = next_char(text)?;
            self.take(c);
            out.push(c);
            if self.depth == 0 {
                return Ok(());
            }
        }
    }
}

pub fn next_char(text: &mut &str) -> Result<char, Miss> {
    let c = text.chars().next().ok_or(Miss::Unfinished)?;
    *text = &text[c.len_utf8()..];
    Ok(c)
}

pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Adds a character to a string that is open.
pub fn push_escaped(c: char, out: &mut String) {
    let quoted = quoted(c.encode_utf8(&mut [0; 4]));
    out.push_str(&quoted[1..quoted.len() - 1]);
}

/// Templates print these as Python does, and models have learnt that.
pub fn from_python(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        _ => word,
    }
}
