//! Keywords that llguidance lacks, and schemas as programs really make them.

use super::*;
use std::collections::BTreeSet;

fn answers(schema: Value) -> Result<BTreeSet<String>> {
    let model = tokenizer_with(json!({ "chat_template": "{{ messages[0].content }}" }), &[])?;
    let replies = random_replies(
        &model,
        &Conversation::new([Message::user("Go")]).json_schema(schema.to_string()),
        120,
    )?;
    replies
        .iter()
        .map(|reply| Ok(serde_json::from_str::<Value>(reply.text())?.to_string()))
        .collect()
}

#[test]
fn a_set_of_listed_values_is_followed_exactly() -> Result<()> {
    let set = json!({ "type": "array", "items": { "$ref": "#/$defs/a" }, "uniqueItems": true, "minItems": 1, "$defs": { "a": { "enum": [1, 2] } } });
    assert_eq!(answers(set)?, ["[1]", "[2]", "[1,2]", "[2,1]"].map(String::from).into());
    let pairs = json!({ "type": "array", "items": { "type": "boolean" }, "uniqueItems": true, "minItems": 2 });
    assert_eq!(answers(pairs)?, ["[true,false]", "[false,true]"].map(String::from).into());
    // A property of that name is no keyword.
    let named = json!({ "properties": { "uniqueItems": { "const": true } }, "required": ["uniqueItems"], "type": "object", "additionalProperties": false });
    assert_eq!(answers(named)?, [r#"{"uniqueItems":true}"#.into()].into());
    for items in [json!({ "type": "string" }), json!({ "enum": Vec::from_iter(0..30) })] {
        assert_error(
            answers(json!({ "type": "array", "items": items, "uniqueItems": true })),
            &["uniqueItems"],
        );
    }
    Ok(())
}

#[test]
fn an_objects_names_are_followed() -> Result<()> {
    let record = |names| json!({ "type": "object", "propertyNames": names, "additionalProperties": { "const": 1 } });
    let listed = ["{}", r#"{"a":1}"#, r#"{"b":1}"#, r#"{"a":1,"b":1}"#];
    assert_eq!(answers(record(json!({ "enum": ["a", "b"] })))?, listed.map(String::from).into());
    assert_eq!(
        answers(record(json!({ "type": "string", "pattern": "^a$" })))?,
        [listed[0], listed[1]].map(String::from).into()
    );
    for text in answers(record(json!({ "minLength": 2, "maxLength": 2 })))? {
        assert!(
            serde_json::from_str::<serde_json::Map<_, _>>(&text)?
                .keys()
                .all(|key| key.chars().count() == 2),
            "{text}"
        );
    }
    assert_error(answers(record(json!({ "format": "uuid" }))), &["propertyNames"]);
    Ok(())
}

#[test]
fn only_a_strict_tool_is_refused_for_what_cannot_be_enforced() -> Result<()> {
    let odd = [
        (
            "uniqueItems",
            json!({ "type": "array", "items": { "type": "string" }, "uniqueItems": true }),
        ),
        ("not", json!({ "type": "string", "minLength": 1, "not": { "const": "a" } })),
        ("", json!({ "type": "string", "pattern": "^(?!\\.)[a-z]+\\b" })),
    ];
    for (call, (keyword, schema)) in [JSON_CALL, TAGGED_CALL, BARE_CALL]
        .into_iter()
        .flat_map(|call| odd.iter().map(move |odd| (call, odd)))
    {
        let (model, own) = (tokenizer(call, "")?, tool("f", json!({ "a": schema }), &["a"]));
        let rules = |own: Tool| model.reply_rules(&Conversation::new([]).tool(own), &[]);
        rules(own.clone())?;
        assert_error(rules(own.strict(true)), &["cannot use the tool", keyword]);
    }
    Ok(())
}

#[test]
fn a_schema_that_would_grow_without_bound_is_refused() -> Result<()> {
    let each = |schema: Value| {
        serde_json::Map::from_iter((0..1000).map(|number| (format!("p{number}"), schema.clone())))
    };
    let (words, reference) = (
        json!({ "enum": Vec::from_iter((0..30_000).map(|number| number.to_string())) }),
        json!({ "$ref": "#/$defs/a" }),
    );
    for (schema, cause) in [
        (json!({ "properties": each(reference.clone()), "$defs": { "a": words } }), "8 MiB"),
        (
            json!({ "properties": each(json!({ "type": "array", "items": reference, "uniqueItems": true })), "$defs": { "a": words } }),
            "8 MiB",
        ),
        (json!({ "required": words["enum"] }), "1000 properties"),
    ] {
        let conversation = Conversation::new([]).tool(Tool::new("f", "", &schema.to_string())?);
        assert_error(tokenizer(TAGGED_CALL, "")?.reply_rules(&conversation, &[]), &[cause]);
    }
    Ok(())
}

#[test]
fn many_tools_and_schemas_that_hold_themselves() -> Result<()> {
    let tree = json!({ "type": "object", "properties": { "kids": { "type": "array", "items": { "$ref": "#" } }, "record": { "type": "object", "propertyNames": { "type": "string" } } } });
    let properties = json!({ "path": { "type": "string", "description": "x".repeat(99) }, "mode": { "oneOf": [{ "type": "integer" }, { "type": "number" }] }, "any": {} });
    let many = (1..256).map(|number| tool(&format!("tool{number}"), properties.clone(), &["path"]));
    let conversation = many.fold(
        Conversation::new([Message::user("Go")]).tool(Tool::new("tree", "", &tree.to_string())?),
        Conversation::tool,
    );
    let wanted = json!({ "kids": [{ "kids": [], "record": { "a": [1] } }] });
    for call in [JSON_CALL, TAGGED_CALL, BARE_CALL] {
        // The prompt leaves the tools' text out, to be short.
        let source = template(call, "").replace("tools | tojson", "tools[0] | tojson");
        let model = tokenizer_with(json!({ "chat_template": source }), &MARKERS)?;
        let text =
            model.render_chat(&[Message::assistant("").with(super::call("1", "tree", &wanted))])?;
        let script = text.split_once("assistant:").unwrap().1.split_once(END).unwrap().0;
        assert_eq!(calls_of(&reply(&model, &conversation, script)?.0), [("tree", wanted.clone())]);
        assert_error(
            model.encode_conversation(&conversation.clone().tool(tool("more", json!({}), &[]))),
            &["257 tools"],
        );
    }
    Ok(())
}
