//! Chat templates, in the environment that `transformers` gives them.

use super::{Message, tojson::tojson};
use candle_core::{Error, Result, bail};
use minijinja::{Environment, ErrorKind, Value, context, syntax::SyntaxConfig};
use std::collections::{BTreeMap, BTreeSet};

const NAME: &str = "chat template";
/// Instructions that one rendering may take, so that no template runs for ever.
const FUEL: u64 = 100_000_000;
const USUAL_ROLES: [&str; 3] = ["system", "user", "assistant"];
/// Each role beyond the usual ones costs a rendering.
const MAX_OTHER_ROLES: usize = 8;

pub struct Template {
    source: String,
    /// A template that doesn't compile is an error only for whoever chats.
    compiled: std::result::Result<Environment<'static>, minijinja::Error>,
}

impl Template {
    /// `named_tokens` has `bos_token` and the like.
    pub fn new(source: &str, named_tokens: BTreeMap<String, String>) -> Self {
        let source = as_minijinja(source);
        Self { compiled: compile(source.clone(), named_tokens), source }
    }

    /// Many templates skip a role that they don't know, and the model would never see its messages.
    /// That is an error here. It shows when other words in that role leave the text as it was.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let roles = messages.iter().map(|turn| turn.role.as_str());
        let others = BTreeSet::from_iter(roles.filter(|role| !USUAL_ROLES.contains(role)));
        if others.len() > MAX_OTHER_ROLES {
            bail!("a conversation may have {MAX_OTHER_ROLES} roles besides {USUAL_ROLES:?}");
        }
        let text = self.run(messages)?;
        for role in others {
            let mut altered = messages.to_vec();
            altered
                .iter_mut()
                .filter(|turn| turn.role == role)
                .for_each(|turn| turn.content += ".");
            if self.run(&altered).is_ok_and(|altered| altered == text) {
                bail!("the chat template leaves out the role {role:?}: use one of {USUAL_ROLES:?}");
            }
        }
        Ok(text)
    }

    fn run(&self, messages: &[Message]) -> Result<String> {
        let failure = |error: &_| Error::Msg(format!("the chat template failed: {error}"));
        let turn = |Message { role, content }: &Message| {
            context! { role => role.as_str(), content => content.as_str() }
        };
        let messages: Vec<Value> = messages.iter().map(turn).collect();
        let variables =
            context! { messages, add_generation_prompt => true, tools => (), documents => () };
        let template = self.compiled.as_ref().map_err(failure)?.get_template(NAME);
        template.and_then(|template| template.render(variables)).map_err(|error| failure(&error))
    }

    /// Its source, and its text for each role, as it may put a marker together from pieces.
    pub fn what_it_writes(&self) -> String {
        let conversations = [
            &["user", "assistant", "user"][..],
            &["system", "user"],
            &["user", "assistant", "tool"],
        ];
        let rendered = conversations.map(|roles| {
            let messages: Vec<_> = roles.iter().map(|&role| Message::new(role, "a")).collect();
            self.run(&messages).unwrap_or_default()
        });
        rendered.concat() + &self.source
    }
}

fn compile(
    source: String,
    named_tokens: BTreeMap<String, String>,
) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    jinja.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now())
            .map_err(|error| failure(error.to_string()))
    });
    jinja.add_filter("tojson", tojson);
    // In Python, None is not iterable, and strings and dictionaries are sequences.
    for test in ["iterable", "sequence"] {
        jinja.add_test(test, |value: &Value| !value.is_none() && value.try_iter().is_ok());
    }
    named_tokens.into_iter().for_each(|(name, token)| jinja.add_global(name, token));
    jinja.add_template_owned(NAME, source)?;
    Ok(jinja)
}

/// Jinja reads every line ending as `\n`. `{% generation %}` marks a span for training, and
/// otherwise only opens a scope.
fn as_minijinja(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = source.split_inclusive("{%").map(|rest| {
        let tag = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => rest.replacen("generation", "with", 1),
            _ => rest.into(),
        }
    });
    tags.collect()
}
