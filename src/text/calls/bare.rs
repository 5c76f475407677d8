//! Gemma 4's arguments, turned into JSON as they come.

use super::json::{from_python, next_char, push_escaped, quoted};
use super::{Miss, pattern::skip_exactly};

#[derive(Clone, Debug, Default)]
pub struct BareReader {
    /// The brackets that are open.
    open: Vec<char>,
    in_string: bool,
    expects_key: bool,
    /// A key, a number or a constant that is not whole yet.
    word: String,
}

impl BareReader {
    /// Takes what it can from `text`. It succeeds once the object has ended.
    pub fn read(&mut self, quote: &str, text: &mut &str, out: &mut String) -> Result<(), Miss> {
        if self.open.is_empty() {
            skip_exactly("{", text)?;
        }
        loop {
            match skip_exactly(quote, text) {
                Ok(rest) => {
                    (*text, self.in_string, self.expects_key) = (rest, !self.in_string, false);
                    out.push('"');
                }
                Err(Miss::Unfinished) => return Err(Miss::Unfinished),
                Err(Miss::Mismatch) => self.take(next_char(text)?, out),
            }
            if self.open.is_empty() {
                return Ok(());
            }
        }
    }

    fn take(&mut self, c: char, out: &mut String) {
        match c {
            _ if self.in_string => push_escaped(c, out),
            ':' => {
                let key = std::mem::take(&mut self.word);
                // A key that was quoted has been written already.
                out.extend(std::mem::take(&mut self.expects_key).then(|| quoted(&key)));
                out.push_str(": ");
            }
            _ if self.expects_key && (c != '}' || !self.word.is_empty()) => self.word.push(c),
            '{' | '[' => {
                self.open.push(c);
                self.expects_key = c == '{';
                out.push(c);
            }
            ',' | '}' | ']' => {
                out.push_str(from_python(std::mem::take(&mut self.word).trim()));
                out.push(c);
                match c {
                    ',' => out.push(' '),
                    _ => drop(self.open.pop()),
                }
                self.expects_key = c == ',' && self.open.last() == Some(&'{');
            }
            _ => self.word.push(c),
        }
    }
}
