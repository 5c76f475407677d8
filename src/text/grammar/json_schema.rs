//! A user's schema, checked and put into the terms that llguidance has.

use crate::text::{Tool, schema};
use candle_core::{Result, bail};
use regex_syntax::hir::Look;
use serde_json::{Map, Value, json};

const MAX_SCHEMA_BYTES: usize = 64 << 10;
/// The time for a mask grows with the square of an object's optional properties.
pub const MAX_PROPERTIES: usize = 1000;
/// A set is followed by listing its arrays, and an object's names by repeating its values' schema. So many bytes
/// may come of that in one schema. They hold all sets of six short words.
const MAX_LISTED_BYTES: usize = 128 << 10;

/// Keywords that hold a schema or a list of them, and those that hold them by name.
#[rustfmt::skip]
const INNER: [&str; 11] = [
    "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "contains",
    "unevaluatedItems", "unevaluatedProperties",
];
const INNER_BY_NAME: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// For an answer.
pub fn parse(text: &str) -> Result<Value> {
    if text.len() > MAX_SCHEMA_BYTES {
        bail!(
            "the schema has {} bytes, over the limit of {} KiB",
            text.len(),
            MAX_SCHEMA_BYTES >> 10
        );
    }
    match serde_json::from_str(text) {
        Ok(schema @ Value::Object(_)) => {
            Ok(with_options(rewritten(&schema, true, MAX_LISTED_BYTES)?, true))
        }
        Ok(_) => bail!("the schema is not a JSON object"),
        Err(error) => bail!("the schema is not JSON: {error}"),
    }
}

/// Of one of so many tools.
pub fn of_arguments(tool: &Tool, tools: usize) -> Result<Value> {
    let mut schema = rewritten(
        &tool.parameters,
        tool.is_strict,
        MAX_LISTED_BYTES.min(8 * MAX_LISTED_BYTES / tools),
    )?;
    if schema.get("$ref").is_none() {
        schema["type"] = "object".into();
    }
    // The schema allows other arguments, and the function behind it most likely doesn't.
    let is_whole = ["anyOf", "oneOf", "allOf", "$ref"].iter().all(|key| schema.get(key).is_none());
    let is_declared =
        |key: &Value| key.as_str().is_some_and(|key| schema["properties"].get(key).is_some());
    let has_all = schema["required"].as_array().into_iter().flatten().all(is_declared);
    if is_whole
        && has_all
        && schema.get("properties").is_some()
        && schema.get("additionalProperties").is_none()
    {
        schema["additionalProperties"] = false.into();
    }
    Ok(schema)
}

pub fn with_options(mut schema: Value, is_strict: bool) -> Value {
    // White space is not allowed, as a small model may otherwise write nothing else.
    schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": !is_strict });
    schema
}

fn count_properties(schema: &Value) -> usize {
    let own = schema["properties"].as_object().map_or(0, |all| all.len());
    let own = own.max(schema["required"].as_array().map_or(0, Vec::len));
    let inner = schema.as_object().into_iter().flat_map(|keys| keys.values());
    own + inner.chain(schema.as_array().into_iter().flatten()).map(count_properties).sum::<usize>()
}

fn rewritten(root: &Value, is_strict: bool, mut room: usize) -> Result<Value> {
    if count_properties(root) > MAX_PROPERTIES {
        bail!("the schema has more than {MAX_PROPERTIES} properties");
    }
    let mut whole = root.clone();
    each_schema(&mut whole, &mut |schema| {
        list_sets(schema, root, &mut room);
        name_properties(schema, root, &mut room);
        if !is_strict
            && schema
                .get("pattern")
                .is_some_and(|pattern| !pattern.as_str().is_some_and(is_regular))
        {
            schema.shift_remove("pattern");
        }
    });
    Ok(whole)
}

/// The inner ones come first.
pub fn each_schema(schema: &mut Value, visit: &mut dyn FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(all) => all.iter_mut().for_each(|one| each_schema(one, visit)),
        Value::Object(keywords) => {
            for (keyword, inner) in keywords.iter_mut() {
                match inner.as_object_mut().filter(|_| INNER_BY_NAME.contains(&&**keyword)) {
                    Some(named) => named.values_mut().for_each(|one| each_schema(one, visit)),
                    None if INNER.contains(&&**keyword) => each_schema(inner, visit),
                    None => {}
                }
            }
            visit(keywords);
        }
        _ => {}
    }
}

/// Whether an automaton can follow it: it looks neither ahead nor back, and has no anchor but at its ends.
fn is_regular(pattern: &str) -> bool {
    let inner = pattern.strip_prefix('^').unwrap_or(pattern);
    let inner = regex_syntax::parse(inner.strip_suffix('$').unwrap_or(inner));
    let is_plain = |whole: regex_syntax::hir::Hir| {
        whole.properties().look_set().remove(Look::Start).remove(Look::End).is_empty()
    };
    regex_syntax::parse(pattern).is_ok_and(is_plain)
        && inner.is_ok_and(|inner| inner.properties().look_set().is_empty())
}

/// All values of a schema that only lists them. Looking at them takes some of the `room` too.
fn all_values(schema: &Value, root: &Value, room: &mut usize) -> Option<Vec<Value>> {
    let (mut values, branches) = (Vec::new(), (*room > 0).then(|| schema::branches(schema, root))?);
    *room = room.saturating_sub(branches.iter().map(|branch| branch.to_string().len()).sum());
    for branch in branches {
        let is_label = |key: &String| {
            ["enum", "const", "type", "title", "description", "default"].contains(&&**key)
        };
        branch.as_object()?.keys().all(is_label).then_some(())?;
        let of_type = schema::types(&json!({ "type": branch["type"] }));
        match schema::listed(branch) {
            Some(listed) => values
                .extend(listed.iter().filter(|value| schema::has_type(value, &of_type)).cloned()),
            None if of_type == ["boolean"] => values.extend([json!(false), json!(true)]),
            None => return None,
        }
    }
    Some(values)
}

/// Replaces `uniqueItems`, where the arrays are few.
fn list_sets(schema: &mut Map<String, Value>, root: &Value, room: &mut usize) -> Option<()> {
    let bound = |key| schema.get(key).and_then(Value::as_u64).map(|count| count as usize);
    let (fewest, most) = (bound("minItems").unwrap_or(0), bound("maxItems").unwrap_or(usize::MAX));
    if *schema.get("uniqueItems")? == true && most > 1 {
        let is_plain = schema.get("type")? == "array"
            && ["prefixItems", "enum", "const"].iter().all(|&key| !schema.contains_key(key));
        let values = all_values(schema.get("items")?, root, room).filter(|_| is_plain)?;
        let (mut sets, mut next) = (vec![Vec::<&Value>::new()], 0);
        while let Some(set) = sets.get(next).filter(|set| set.len() < most).cloned() {
            for value in values.iter().filter(|value| !set.contains(value)) {
                let longer = [&set[..], &[value]].concat();
                let left = room.checked_sub(json!(longer).to_string().len());
                *room = left.unwrap_or(0);
                sets.push(left.and(Some(longer))?);
            }
            next += 1;
        }
        schema.insert(
            "enum".into(),
            sets.into_iter().filter(|set| set.len() >= fewest).map(|set| json!(set)).collect(),
        );
    }
    schema.shift_remove("uniqueItems").map(drop)
}

/// Replaces `propertyNames`, where the names are any, are listed, or have a pattern or a length.
fn name_properties(schema: &mut Map<String, Value>, root: &Value, room: &mut usize) -> Option<()> {
    let names = schema.get("propertyNames").filter(|_| *room > 0)?;
    let branches = schema::branches(names, root);
    *room = room.saturating_sub(branches.len());
    let [names] = branches[..] else { return None };
    let is_label = |key: &&String| ["type", "title", "description"].contains(&&***key);
    let rules = Vec::from_iter(
        names
            .as_object()
            .into_iter()
            .flat_map(Map::keys)
            .filter(|key| !is_label(key))
            .map(|key| &**key),
    );
    if !rules.is_empty() {
        (!schema.contains_key("properties") && !schema.contains_key("patternProperties"))
            .then_some(())?;
        let value = schema.get("additionalProperties").cloned().unwrap_or(true.into());
        let (keyword, keys) = match rules[..] {
            ["pattern"] => ("patternProperties", vec![names["pattern"].clone()]),
            ["minLength"]
            | ["maxLength"]
            | ["minLength", "maxLength"]
            | ["maxLength", "minLength"] => {
                let most =
                    names["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
                (
                    "patternProperties",
                    vec![json!(format!(
                        r"^[\s\S]{{{},{most}}}$",
                        names["minLength"].as_u64().unwrap_or(0)
                    ))],
                )
            }
            _ => (
                "properties",
                all_values(names, root, room).filter(|all| all.len() <= MAX_PROPERTIES)?,
            ),
        };
        *room = room.checked_sub(keys.len() * value.to_string().len())?;
        let members = Map::from_iter(
            keys.iter().filter_map(|key| Some((key.as_str()?.into(), value.clone()))),
        );
        schema.extend([
            (keyword.into(), members.into()),
            ("additionalProperties".into(), false.into()),
        ]);
    }
    schema.shift_remove("propertyNames").map(drop)
}
