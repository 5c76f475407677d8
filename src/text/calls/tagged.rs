//! Arguments between tags, turned into JSON as they come.

use super::Miss;
use super::format::Tags;
use super::json::{Scanner, from_python, next_char, push_escaped, quoted};
use super::pattern::{first_fit, skip, skip_any, skip_exactly};
use crate::text::schema;
use serde_json::Value;

/// What goes on for longer is no key.
const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct TaggedReader {
    count: usize,
    has_begun: bool,
    value: Option<Argument>,
}

#[derive(Clone, Debug)]
struct Argument {
    /// Those that its schema allows.
    types: Vec<&'static str>,
    /// Whether it is a string that may hold anything.
    #[cfg_attr(not(feature = "grammar"), allow(dead_code))]
    is_free: bool,
    /// Only a value that must be a string is passed on before its end.
    held: String,
    scanner: Scanner,
}

/// How a call's arguments are written, and what they may be.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub tags: &'a Tags,
    pub after_call: &'a [String],
    pub schema: &'a Value,
}

impl TaggedReader {
    /// Takes what it can from `text`. It succeeds once the call's end is all that is left.
    pub fn read(
        &mut self,
        context: Context,
        text: &mut &str,
        out: &mut String,
    ) -> Result<(), Miss> {
        out.extend((!std::mem::replace(&mut self.has_begun, true)).then_some('{'));
        loop {
            if let Some(argument) = &mut self.value {
                argument.read(context, text, out)?;
                self.value = None;
            }
            let end = skip_any(context.after_call, text).map(|_| None);
            let Some((key, rest)) = first_fit([end, read_key(context.tags, text).map(Some)])?
            else {
                out.push('}');
                return Ok(());
            };
            let argument = Argument::new(context.schema, key);
            out.extend([if self.count > 0 { ", " } else { "" }, &quoted(key), ": "]);
            out.extend(argument.is_string().then_some('"'));
            (*text, self.value, self.count) = (rest, Some(argument), self.count + 1);
        }
    }

    #[cfg(feature = "grammar")]
    pub fn is_in_free_text(&self) -> bool {
        self.value.as_ref().is_some_and(|argument| argument.is_free)
    }
}

/// The key, and the text from its value on.
fn read_key<'a>(tags: &Tags, text: &'a str) -> Result<(&'a str, &'a str), Miss> {
    let text = skip(&tags.before_key, text)?;
    let ends = (1..=text.len().min(MAX_KEY_BYTES)).filter(|&at| text.is_char_boundary(at));
    let found = ends.map(|at| skip(&tags.after_key, &text[at..]).map(|rest| (&text[..at], rest)));
    let (key, rest) = first_fit(found.chain(text.is_empty().then_some(Err(Miss::Unfinished))))?;
    match skip_exactly(&tags.padding, rest) {
        Err(Miss::Mismatch) => Ok((key, rest)),
        padded => Ok((key, padded?)),
    }
}

impl Argument {
    fn new(root: &Value, key: &str) -> Self {
        let own =
            schema::branches(root, root).into_iter().map(|object| schema::member(object, key));
        let branches = Vec::from_iter(own.flat_map(|member| schema::branches(member, root)));
        let mut types = Vec::from_iter(branches.iter().flat_map(|branch| schema::types(branch)));
        types.dedup();
        let is_free =
            types == ["string"] && branches.iter().all(|branch| schema::is_any_string(branch));
        Self { types, is_free, held: String::new(), scanner: Scanner::default() }
    }

    fn is_string(&self) -> bool {
        self.types == ["string"]
    }

    fn read(&mut self, context: Context, text: &mut &str, out: &mut String) -> Result<(), Miss> {
        loop {
            let is_in_json_string = self.scanner.in_string && !self.types.contains(&"string");
            match if is_in_json_string { Err(Miss::Mismatch) } else { after_value(context, text) } {
                Ok(rest) => break *text = rest,
                Err(Miss::Unfinished) => return Err(Miss::Unfinished),
                Err(Miss::Mismatch) if self.is_string() => push_escaped(next_char(text)?, out),
                Err(Miss::Mismatch) => {
                    let c = next_char(text)?;
                    self.scanner.take(c);
                    self.held.push(c);
                }
            }
        }
        let word = from_python(self.held.trim());
        let is_allowed = |value: Value| !value.is_string() && schema::has_type(&value, &self.types);
        match serde_json::from_str(word).is_ok_and(is_allowed) {
            _ if self.is_string() => out.push('"'),
            true => out.push_str(word),
            false => out.push_str(&quoted(&self.held)),
        }
        Ok(())
    }
}

/// A string may spell its own closing tag, so that counts only in front of another argument or the call's end.
fn after_value<'a>(
    Context { tags, after_call, .. }: Context,
    text: &'a str,
) -> Result<&'a str, Miss> {
    let rest = skip_exactly(&tags.after_value, text.strip_prefix(&tags.padding).unwrap_or(text))?;
    first_fit([skip(&tags.before_key, rest), skip_any(after_call, rest)]).map(|_| rest)
}
