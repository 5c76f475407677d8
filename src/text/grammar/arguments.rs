//! The grammar of a call's arguments. llguidance has that of JSON, and the other formats' are made here.
//!
//! They may allow less than the schema does: members come in one order, and only those that it names.

use super::json_schema::{each_schema, with_options};
use super::lark::{ANY, Lark, either, exactly, slashed};
use crate::text::calls::{Arguments, Format, Tags, as_regex};
use crate::text::schema;
use candle_core::{Result, bail};
use serde_json::{Value, json};
use std::collections::HashMap;

/// A key that the schema doesn't name.
const ANY_KEY: &str = "[0-9A-Za-z_.-]+";
#[rustfmt::skip]
const UNENFORCED: [&str; 15] = [
    "not", "if", "anyOf", "oneOf", "allOf", "$ref", "contains", "uniqueItems", "propertyNames", "patternProperties",
    "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies",
];

/// With what ends the call.
pub fn rule(schema: &Value, is_strict: bool, format: &Format, lark: &mut Lark) -> Result<String> {
    let is_open = format.after_call.iter().all(String::is_empty);
    let end = lark.token(&if is_open {
        String::new()
    } else {
        either(format.after_call.iter().map(|text| as_regex(text)))
    });
    let mut writer = Writer { root: schema, is_strict, lark, rules: HashMap::new() };
    let objects = Vec::from_iter(
        schema::branches(schema, schema)
            .into_iter()
            .filter(|one| schema::types(one).contains(&"object")),
    );
    let each = match &format.arguments {
        Arguments::Json => vec![writer.lark.json(&with_options(schema.clone(), is_strict))],
        Arguments::Bare { quote } => {
            objects.iter().map(|object| writer.bare_object(object, quote)).collect()
        }
        Arguments::Tagged(tags) => {
            objects.iter().map(|object| writer.tagged_object(object, tags)).collect()
        }
    };
    let body = choice(each.into_iter().collect::<Result<_>>()?)?;
    Ok(lark.rule(&format!("{body} {end}")))
}

fn choice(alternatives: Vec<String>) -> Result<String> {
    if alternatives.is_empty() {
        bail!("a part of its schema allows no value");
    }
    Ok(either(alternatives))
}

struct Writer<'a> {
    root: &'a Value,
    is_strict: bool,
    lark: &'a mut Lark,
    /// Of the branches so far, by their addresses.
    rules: HashMap<*const Value, String>,
}

/// An object's member, as a grammar has it.
struct Member<'a> {
    /// `None` stands for any number of members that the schema doesn't name.
    key: Option<&'a str>,
    schema: &'a Value,
    is_required: bool,
}

impl<'a> Writer<'a> {
    fn check(&self, branch: &Value) -> Result<()> {
        match UNENFORCED.iter().find(|keyword| self.is_strict && branch.get(keyword).is_some()) {
            Some(keyword) => bail!("its {keyword} cannot be enforced in this model's format"),
            None => self.lark.check_size(),
        }
    }

    fn members(&self, object: &'a Value) -> Result<Vec<Member<'a>>> {
        self.check(object)?;
        let required = Vec::from_iter(
            object["required"].as_array().into_iter().flatten().filter_map(Value::as_str),
        );
        let named = object["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, schema)| **schema != false);
        let unnamed = required.iter().filter(|&&key| object["properties"].get(key).is_none());
        let all = named
            .map(|(key, schema)| (&**key, schema))
            .chain(unnamed.map(|&key| (key, schema::member(object, key))));
        let mut members = Vec::from_iter(all.map(|(key, schema)| Member {
            key: Some(key),
            schema,
            is_required: required.contains(&key),
        }));
        let others = schema::member(object, "");
        if members.is_empty() && *others != false {
            members.push(Member { key: None, schema: others, is_required: false });
        }
        Ok(members)
    }

    /// A string as it stands, and then `end`, which it cannot hold. `padding` comes before that.
    fn raw_string(&mut self, branch: &Value, padding: &str, end: &str) -> String {
        if schema::is_any_string(branch) {
            return self.lark.shortest(&format!("{ANY}{}", exactly(end)));
        }
        let most = branch["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
        let length = format!("(?s:.{{{},{most}}})", branch["minLength"].as_u64().unwrap_or(0));
        let pattern = branch["pattern"].as_str().map(|pattern| {
            let (lead, rest) = pattern.strip_prefix('^').map_or((ANY, pattern), |rest| ("", rest));
            let (inner, tail) = rest
                .strip_suffix('$')
                .filter(|inner| !inner.ends_with('\\'))
                .map_or((rest, ANY), |inner| (inner, ""));
            format!(
                " & {}",
                slashed(&format!("{lead}(?:{}){tail}", llguidance::regex_to_lark(inner, "dw")))
            )
        });
        let [length, holds_end, ending] =
            [length, format!("{ANY}{}{ANY}", exactly(end)), exactly(&format!("{padding}{end}"))]
                .map(|regex| slashed(&regex));
        self.lark
            .token_of(&format!("({length}{} & ~{holds_end}) {ending}", pattern.unwrap_or_default()))
    }

    /// A part of the schema, as JSON of these types.
    fn json(&mut self, part: &Value, types: &[&str]) -> Result<String> {
        let mut whole = json!({ "allOf": [part, { "type": types }] });
        if part.to_string().contains("\"$ref\"") {
            whole["$defs"] = json!({ "root": self.root });
            each_schema(&mut whole, &mut |schema| {
                if let Some(Value::String(path)) = schema
                    .get_mut("$ref")
                    .filter(|path| path.as_str().is_some_and(|path| path.starts_with('#')))
                {
                    path.insert_str(1, "/$defs/root");
                }
            });
        }
        self.lark.json(&with_options(whole, self.is_strict))
    }

    fn tagged_object(&mut self, object: &'a Value, tags: &Tags) -> Result<String> {
        let mut parts = Vec::new();
        for Member { key, schema, is_required } in self.members(object)? {
            let name = key.map_or(ANY_KEY.into(), exactly);
            let head = [
                as_regex(&tags.before_key),
                name,
                as_regex(&tags.after_key),
                exactly(&tags.padding),
            ]
            .concat();
            let count = match key {
                None => "*",
                Some(_) if is_required => "",
                Some(_) => "?",
            };
            parts.push(format!(
                "({} {}){count}",
                self.lark.token(&head),
                self.tagged_value(schema, tags)?
            ));
        }
        Ok(if parts.is_empty() { "\"\"".into() } else { self.lark.rule(&parts.join(" ")) })
    }

    /// With its closing tag.
    fn tagged_value(
        &mut self,
        part: &'a Value,
        Tags { padding, after_value, .. }: &Tags,
    ) -> Result<String> {
        let (mut each, mut others, end) =
            (Vec::new(), Vec::new(), exactly(&format!("{padding}{after_value}")));
        for branch in schema::branches(part, self.root) {
            self.lark.check_size()?;
            let mut words = Vec::new();
            for kind in schema::types(branch) {
                match (kind, schema::listed(branch)) {
                    ("string", Some(listed)) => {
                        words.extend(listed.iter().filter_map(Value::as_str))
                    }
                    ("string", None) if schema::is_any_string(branch) => {
                        // The reader takes such a text for another value, where it spells one that is allowed.
                        return Ok(self.raw_string(branch, padding, after_value));
                    }
                    ("string", None) => {
                        self.check(branch)?;
                        each.push(self.raw_string(branch, padding, after_value));
                    }
                    ("null", _) => words.extend(["null", "None"]),
                    ("boolean", None) => words.extend(["true", "false", "True", "False"]),
                    _ if others.contains(&kind) => {}
                    _ => others.push(kind),
                }
            }
            each.extend(words.into_iter().map(|word| self.lark.token(&(exactly(word) + &end))));
        }
        if !others.is_empty() {
            each.push(format!("{} {}", self.json(part, &others)?, self.lark.token(&end)));
        }
        choice(each)
    }

    fn bare_value(&mut self, part: &'a Value, quote: &str) -> Result<String> {
        let branches = schema::branches(part, self.root);
        choice(
            branches
                .into_iter()
                .map(|branch| self.bare_branch(branch, quote))
                .collect::<Result<_>>()?,
        )
    }

    fn bare_branch(&mut self, branch: &'a Value, quote: &str) -> Result<String> {
        self.lark.check_size()?;
        if let Some(name) = self.rules.get(&std::ptr::from_ref(branch)) {
            return Ok(name.clone());
        }
        self.check(branch)?;
        let name = self.lark.reserve();
        self.rules.insert(branch, name.clone());
        let each = match schema::listed(branch) {
            Some(listed) => listed
                .iter()
                .map(|value| Ok(self.bare_constant(value, quote)))
                .collect::<Result<_>>(),
            None => schema::types(branch)
                .into_iter()
                .map(|kind| match kind {
                    "string" => Ok(format!(
                        "{} {}",
                        self.lark.token(&exactly(quote)),
                        self.raw_string(branch, "", quote)
                    )),
                    "boolean" => Ok(self.lark.token("true|false")),
                    "null" => Ok(self.lark.token("null|None")),
                    "array" => self.bare_array(branch, quote),
                    "object" => self.bare_object(branch, quote),
                    number => self.json(branch, &[number]),
                })
                .collect(),
        };
        self.lark.define(&name, &choice(each?)?);
        Ok(name)
    }

    /// In the tokens that any other value has, as one may begin alike.
    fn bare_constant(&mut self, value: &Value, quote: &str) -> String {
        let listed = |items: Vec<String>| items.join(" \",\" ");
        match value {
            Value::String(text) => format!(
                "{} {}",
                self.lark.token(&exactly(quote)),
                self.lark.token(&exactly(&format!("{text}{quote}")))
            ),
            Value::Array(items) => format!(
                "\"[\" {} \"]\"",
                listed(items.iter().map(|item| self.bare_constant(item, quote)).collect())
            ),
            Value::Object(members) => {
                let each = members.iter().map(|(key, value)| {
                    format!(
                        "{} {}",
                        self.lark.token(&(exactly(key) + ":")),
                        self.bare_constant(value, quote)
                    )
                });
                format!("\"{{\" {} \"}}\"", listed(each.collect()))
            }
            _ => self.lark.token(&exactly(&value.to_string())),
        }
    }

    fn bare_array(&mut self, array: &'a Value, quote: &str) -> Result<String> {
        if let Some(tuple) = array["prefixItems"].as_array().or(array["items"].as_array()) {
            let each = tuple
                .iter()
                .map(|item| self.bare_value(item, quote))
                .collect::<Result<Vec<_>>>()?;
            return Ok(format!("\"[\" {} \"]\"", each.join(" \",\" ")));
        }
        let (fewest, most) = (array["minItems"].as_u64().unwrap_or(0), array["maxItems"].as_u64());
        if most == Some(0) || array["items"] == false {
            return Ok("\"[\" \"]\"".into());
        }
        let item = self.bare_value(array.get("items").unwrap_or(schema::ANYTHING), quote)?;
        let more = format!(
            "{{{},{}}}",
            fewest.saturating_sub(1),
            most.map(|most| (most - 1).to_string()).unwrap_or_default()
        );
        let rest = if most == Some(1) { String::new() } else { format!("(\",\" {item}){more}") };
        Ok(format!("\"[\" ({item} {rest}){} \"]\"", if fewest == 0 { "?" } else { "" }))
    }

    fn bare_object(&mut self, object: &'a Value, quote: &str) -> Result<String> {
        let mut members = self.members(object)?;
        members.sort_by_cached_key(|member| member.key.map(str::to_lowercase));
        // The members from here on: as the object's first ones, and behind others.
        let [mut first, mut later] = ["\"\""; 2].map(String::from);
        for Member { key, schema, is_required } in members.into_iter().rev() {
            let own = format!(
                "{} {}",
                self.lark.token(&(key.map_or(ANY_KEY.into(), exactly) + ":")),
                self.bare_value(schema, quote)?
            );
            if key.is_none() {
                later = format!("(\",\" {own})*");
            }
            let without = if is_required { String::new() } else { format!("| {first}") };
            first = self.lark.rule(&format!("{own} {later} {without}"));
            later = self
                .lark
                .rule(&format!("(\",\" {own}){} {later}", if is_required { "" } else { "?" }));
        }
        Ok(format!("\"{{\" {first} \"}}\""))
    }
}
