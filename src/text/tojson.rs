//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. Jinja's own sorts keys
//! and escapes HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// A template can make a value that holds itself.
const MAX_DEPTH: usize = 100;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

pub fn tojson(value: &Value, ensure_ascii: Option<Value>, named: Kwargs) -> Result<String, Error> {
    let argument = |name| named.get::<Option<Value>>(name);
    let indent = argument("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_DEPTH)),
        None => indent.to_string(),
    });
    let separators = match argument("separators")? {
        Some(pair) => {
            [pair.get_item_by_index(0)?, pair.get_item_by_index(1)?].map(|s| s.to_string())
        }
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let style = Style {
        ensure_ascii: argument("ensure_ascii")?.or(ensure_ascii).is_some_and(|on| on.is_true()),
        sort_keys: argument("sort_keys")?.is_some_and(|on| on.is_true()),
        indent,
        separators,
    };
    named.assert_all_used()?;
    style.dump(value, 0)
}

/// With the filter's defaults.
pub fn dumps(value: &serde_json::Value) -> String {
    let separators = [", ", ": "].map(String::from);
    let style = Style { ensure_ascii: false, indent: None, separators, sort_keys: false };
    style.dump(&minijinja::value::Serde(value).into(), 0).unwrap_or_else(|_| value.to_string())
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let [after_item, after_key] = &self.separators;
        let (brackets, items): (_, Result<Vec<_>, _>) = match value.kind() {
            ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number => return Ok(value.to_string()),
            ValueKind::String => return Ok(self.string(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable if depth < MAX_DEPTH => {
                (['[', ']'], value.try_iter()?.map(|item| self.dump(&item, depth + 1)).collect())
            }
            ValueKind::Map if depth < MAX_DEPTH => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(self.string(&key.to_string()) + after_key + &item)
                };
                (['{', '}'], keys.iter().map(entry).collect())
            }
            kind => {
                let problem = format!("cannot write this {kind} as JSON");
                return Err(Error::new(ErrorKind::InvalidOperation, problem));
            }
        };
        let ([open, close], items) = (brackets, items?);
        let line = |depth| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let (inner, outer) = (line(depth + 1), line(depth));
        Ok(format!("{open}{inner}{}{outer}{close}", items.join(&format!("{after_item}{inner}"))))
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match unit {
            ..0x7f => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
