//! What a JSON schema allows, as far as the formats that aren't JSON need to know.

use serde_json::Value;
use std::collections::HashSet;

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];
/// It has one address, by which a grammar knows it again.
pub static ANYTHING: &Value = &Value::Bool(true);

/// The schemas of which a value must fit one, with references followed.
pub fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let (mut open, mut seen, mut found) = (vec![schema], HashSet::new(), Vec::new());
    while let Some(schema) = open.pop() {
        if !seen.insert(std::ptr::from_ref(schema)) || *schema == false {
            continue;
        }
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let only = schema["allOf"].as_array().filter(|all| all.len() == 1);
        let choices = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(only);
        let has_own_kind =
            ["type", "properties", "enum", "const"].iter().any(|key| schema.get(key).is_some());
        let adds_members = |choices: &Vec<Value>| {
            choices.iter().all(|one| one.get("properties").or(one.get("$ref")).is_some())
        };
        match (target, choices) {
            (Some(target), _) => open.push(target),
            (_, Some(choices))
                if !has_own_kind || schema.get("properties").is_none() && adds_members(choices) =>
            {
                open.extend(choices.iter().rev())
            }
            _ => found.push(schema),
        }
    }
    found
}

/// The values that a branch lists, if it allows no others.
pub fn listed(branch: &Value) -> Option<&[Value]> {
    branch.get("const").map(std::slice::from_ref).or(branch["enum"].as_array().map(Vec::as_slice))
}

/// Those that a branch allows.
pub fn types(branch: &Value) -> Vec<&'static str> {
    let allows = |kind: &&str| match (listed(branch), &branch["type"]) {
        (Some(values), _) => values.iter().any(|value| has_type(value, &[kind])),
        (_, Value::Array(kinds)) => kinds.iter().any(|own| own == kind),
        (_, Value::Null) => branch.get("properties").is_none() || *kind == "object",
        (_, own) => own == kind,
    };
    TYPES.into_iter().filter(allows).collect()
}

pub fn has_type(value: &Value, types: &[&str]) -> bool {
    types.iter().any(|&kind| match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => {
            kind == "number"
                || kind == "integer" && number.as_f64().is_some_and(|x| x.fract() == 0.)
        }
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    })
}

/// Whether a branch that allows strings allows all of them.
pub fn is_any_string(branch: &Value) -> bool {
    ["enum", "const", "pattern", "minLength", "maxLength"]
        .iter()
        .all(|key| branch.get(key).is_none())
}

/// The schema of an object's member.
pub fn member<'a>(object: &'a Value, key: &str) -> &'a Value {
    let is_required =
        object["required"].as_array().is_some_and(|all| all.iter().any(|name| name == key));
    let is_closed = object.get("properties").is_some() && !is_required;
    match (object["properties"].get(key), object.get("additionalProperties")) {
        (Some(schema), _) | (_, Some(schema)) => schema,
        _ if is_closed => &Value::Bool(false),
        _ => ANYTHING,
    }
}
