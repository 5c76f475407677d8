//! Functions, alone or in namespaces. No chat template has namespaces, so the model sees `namespace.name`.

use crate::openai::{Fields, Result};
use crate::text::Tool;
use serde_json::{Value, json};
use std::collections::HashMap;

/// For each function that is in a namespace, its full name, and how many bytes of that name the namespace takes.
#[derive(Default)]
pub struct Namespaces(HashMap<String, usize>);

impl Namespaces {
    /// The fields with which a call names the function that the model knows as `name`.
    pub fn naming(&self, name: &str) -> Value {
        match self.0.get(name) {
            Some(&len) => json!({ "namespace": name[..len], "name": name[len + 1..] }),
            None => json!({ "name": name }),
        }
    }
}

pub fn read(fields: &mut Fields) -> Result<(Vec<Tool>, Namespaces)> {
    let (mut tools, mut namespaces) = (Vec::new(), Namespaces::default());
    for tool in fields.list("tools")? {
        let mut tool = tool?;
        if tool.get("type") == "web_search" {
            return Err(tool.lacks(
                "type",
                "this server has no web_search. In Codex, set web_search = \"disabled\"",
            ));
        }
        if tool.need_word("type", &["function", "namespace"])? == "function" {
            tools.push(tool.tool("parameters")?);
            continue;
        }
        let namespace = tool.need::<String>("name")?;
        let mut preface = tool.take::<String>("description")?;
        for member in tool.list("tools")? {
            let mut member = function(member?)?;
            namespaces.0.insert(qualify(&mut member, &namespace)?, namespace.len());
            // The namespace's description goes only in front of its first function's, so that it is in the prompt once.
            let texts = preface.take().into_iter().chain(member.take("description")?);
            member.set("description", Vec::from_iter(texts).join("\n\n"));
            tools.push(member.tool("parameters")?);
        }
        tool.finish(&[], &[])?;
    }
    Ok((tools, namespaces))
}

pub fn function(mut tool: Fields) -> Result<Fields> {
    tool.need_word("type", &["function"]).map(|_| tool)
}

/// Puts the namespace in front of the `name` of a function or a call, and returns that full name.
pub fn qualify(named: &mut Fields, namespace: &str) -> Result<String> {
    let name = format!("{namespace}.{}", named.need::<String>("name")?);
    named.set("name", name.clone());
    Ok(name)
}
