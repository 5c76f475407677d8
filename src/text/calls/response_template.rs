//! A checkpoint's own description of its replies: the `response_template` of `tokenizer_config.json`.
//!
//! Its patterns are regular expressions for a parser. A grammar needs more than those say, so they are taken only
//! where they are fixed text and white space around their named groups.

use super::format::{Arguments, Format, Tags};
use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::Value;

type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Debug, Default)]
pub struct ResponseTemplate {
    /// What opens thinking, and what closes it.
    pub thinking: Option<[String; 2]>,
    /// An error says why its calls cannot be followed.
    pub calls: Option<Result<Format>>,
}

impl ResponseTemplate {
    pub fn new(json: &Value) -> Self {
        let fields = &json["fields"];
        let tags = |field: &Value| {
            let [open, close] = ["open", "close"]
                .map(|side| Some(anchor(field, side, &[]).ok()?.remove(0).trim().to_owned()));
            Some([open?, close?]).filter(|tags| !tags.contains(&String::new()))
        };
        Self {
            thinking: ["thinking", "reasoning_content"]
                .iter()
                .find_map(|&name| tags(&fields[name])),
            calls: fields.get("tool_calls").map(format_of),
        }
    }
}

fn format_of(field: &Value) -> Result<Format> {
    let (function, settings) = (&field["transform"]["function"], &field["content_args"]);
    let closing = anchor(field, "close", &[])?.remove(0);
    let format = if function["name"] == "{name}" {
        let [head, after_name] = pieces(anchor(field, "open", &["name"])?)?;
        // Only fixed text can be searched for.
        let (opening, before_name) = head
            .trim_start()
            .split_at(head.trim_start().find(' ').unwrap_or(head.trim_start().len()));
        let arguments = arguments_of(&field["content"], settings)?;
        let gap = if matches!(arguments, Arguments::Tagged(_)) { " " } else { "" };
        let closing = format!("{gap}{}", closing.trim_end());
        Format { arguments, ..Format::repeating(opening, [before_name, &after_name], &closing) }
    } else {
        // The name is inside the JSON.
        let key = |own: &'static str| {
            let path =
                function[own].as_str().and_then(|path| path.strip_prefix('{')?.strip_suffix('}'));
            path.map_or(own, |path| path.trim_start_matches("content."))
        };
        if arguments_of(&field["content"], settings)? != Arguments::Json {
            return Err("its calls have no name".into());
        }
        let make =
            if field["transform_each"] == true { Format::of_list } else { Format::of_objects };
        make(anchor(field, "open", &[])?[0].trim(), [key("name"), key("arguments")], closing.trim())
    };
    if format.openings[0].is_empty() {
        return Err("its calls have no opening".into());
    }
    let is_several = field["repeats"] == true || field["transform_each"] == true;
    Ok(Format { between: format.between.filter(|_| is_several), ..format })
}

fn arguments_of(content: &Value, settings: &Value) -> Result<Arguments> {
    match (content.as_str(), &settings["string_delims"][0]) {
        (Some("json"), Value::Null) if settings["unquoted_keys"] != true => Ok(Arguments::Json),
        (Some("json"), pair)
            if pair[0].is_string() && pair[0] == pair[1] && settings["unquoted_keys"] == true =>
        {
            Ok(Arguments::Bare { quote: pair[0].as_str().unwrap_or_default().into() })
        }
        (Some("xml-inline"), _) => {
            let pattern = settings["tag_pattern"].as_str().unwrap_or_default();
            let [before_key, after_key, after_value] =
                pieces(around_groups(pattern, &["key", "value"])?)?;
            if [&before_key, &after_key, &after_value].iter().any(|text| text.trim().is_empty()) {
                return Err("its arguments have no tags".into());
            }
            Ok(Arguments::Tagged(Tags {
                before_key: format!(" {}", before_key.trim_start()),
                padding: if after_key.ends_with(' ') { "\n" } else { "" }.into(),
                after_key: after_key.trim_end().into(),
                after_value: after_value.trim().into(),
            }))
        }
        _ => Err(format!("its calls' content, {content}, is of a kind that we lack")),
    }
}

fn pieces<const N: usize>(all: Vec<String>) -> Result<[String; N]> {
    all.try_into().map_err(|_| "a pattern lacks a named group".into())
}

/// The texts around the named `groups` of what opens or closes a field. Of alternatives, it takes the first.
fn anchor(field: &Value, side: &str, groups: &[&str]) -> Result<Vec<String>> {
    match (
        field[side].as_str().or(field[side][0].as_str()),
        field[format!("{side}_pattern")].as_str(),
    ) {
        (_, Some(pattern)) => around_groups(pattern, groups),
        (text, None) => Ok(vec![text.unwrap_or_default().into()]),
    }
}

/// Any run of white space becomes one space.
fn around_groups(pattern: &str, groups: &[&str]) -> Result<Vec<String>> {
    fn add(part: &Hir, groups: &[&str], texts: &mut Vec<String>) -> Option<()> {
        let is_space = |part: &Hir| match part.kind() {
            HirKind::Class(Class::Unicode(class)) => class
                .iter()
                .all(|range| range.start().is_whitespace() && range.end().is_whitespace()),
            _ => false,
        };
        let expected = groups.get(texts.len() - 1).copied();
        match part.kind() {
            HirKind::Empty | HirKind::Look(_) => {}
            HirKind::Literal(text) => *texts.last_mut()? += str::from_utf8(&text.0).ok()?,
            HirKind::Repetition(run) if is_space(&run.sub) => texts.last_mut()?.push(' '),
            HirKind::Repetition(run) if run.min == 0 => {}
            HirKind::Capture(group) if expected.is_some() && group.name.as_deref() == expected => {
                texts.push(String::new())
            }
            HirKind::Capture(group) if group.name.is_none() => add(&group.sub, groups, texts)?,
            HirKind::Concat(parts) => parts.iter().try_for_each(|part| add(part, groups, texts))?,
            HirKind::Alternation(all) => add(&all[0], groups, texts)?,
            _ => return None,
        }
        Some(())
    }
    let mut texts = vec![String::new()];
    let added = regex_syntax::parse(pattern).ok().and_then(|whole| add(&whole, groups, &mut texts));
    added
        .map(|()| texts)
        .ok_or_else(|| format!("the pattern {pattern:?} is more than fixed text around {groups:?}"))
}
