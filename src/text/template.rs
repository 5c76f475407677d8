//! Chat templates, in the environment that `transformers` gives them.

use super::{Message, tojson::tojson};
use candle_core::{Error, Result, bail};
use minijinja::{Environment, ErrorKind, Value, context, syntax::SyntaxConfig};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

const NAME: &str = "chat template";
/// Instructions that one rendering may take, so that no template runs for ever.
const FUEL: u64 = 100_000_000;
/// The roles of instructions. Most templates know only the first.
const INSTRUCTING_ROLES: [&str; 2] = ["system", "developer"];
/// To find lost messages, each text is replaced by its message's number between two of these.
const PROBE: &str = "~~";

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

    /// The conversation in a form of which the template writes every message.
    ///
    /// Many templates skip a role that they don't know, or instructions that don't come first, and the
    /// model would never see those. Instructions are then joined into one first message. Any other loss
    /// is an error.
    pub fn without_loss<'a>(&self, messages: &'a [Message]) -> Result<Cow<'a, [Message]>> {
        let lost = self.first_lost(messages);
        if let Ok(None) = lost {
            return Ok(messages.into());
        }
        let (instructions, turns): (Vec<_>, Vec<_>) =
            messages.iter().partition(|turn| INSTRUCTING_ROLES.contains(&&*turn.role));
        if !instructions.is_empty() {
            let texts = Vec::from_iter(instructions.iter().map(|turn| &*turn.content));
            let opening = Message::system(texts.join("\n\n"));
            let joined = Vec::from_iter([opening].into_iter().chain(turns.into_iter().cloned()));
            if let Ok(None) = self.first_lost(&joined) {
                return Ok(joined.into());
            }
        }
        match lost {
            Ok(Some(index)) => bail!(
                "the chat template leaves out message {}, whose role is {:?}, so the model would never see it",
                index + 1,
                messages[index].role
            ),
            // If the template fails for the real texts too, that tells why.
            _ => Ok(messages.into()),
        }
    }

    /// The first message with any text that the template doesn't write.
    fn first_lost(&self, messages: &[Message]) -> Result<Option<usize>> {
        let numbered = |(index, turn): (usize, &Message)| match turn.content.is_empty() {
            true => turn.clone(),
            false => Message::new(&turn.role, format!("{PROBE}{index}{PROBE}")),
        };
        let text = self.render(&Vec::from_iter(messages.iter().enumerate().map(numbered)))?;
        let written: HashSet<usize> = text.split(PROBE).flat_map(str::parse).collect();
        Ok((0..messages.len()).find(|i| !messages[*i].content.is_empty() && !written.contains(i)))
    }

    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.run(messages, true)
    }

    /// What a conversation ends with when the assistant is to speak. Where the template has no words
    /// for that, as Llama 2's, it is what ends the user's turn.
    pub fn reply_opening(&self) -> Option<String> {
        let [closed, open] =
            [false, true].map(|opens| self.run(&[Message::user(PROBE)], opens).ok());
        let (closed, open) = (closed?, open?);
        let added = open.strip_prefix(&closed).filter(|added| !added.trim().is_empty());
        Some(added.or_else(|| Some(open.rsplit_once(PROBE)?.1))?.into())
    }

    fn run(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let failure = |error: &_| Error::Msg(format!("the chat template failed: {error}"));
        let turn = |Message { role, content }: &Message| {
            context! { role => role.as_str(), content => content.as_str() }
        };
        let messages: Vec<Value> = messages.iter().map(turn).collect();
        let variables = context! { messages, add_generation_prompt, tools => (), documents => () };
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
            self.render(&messages).unwrap_or_default()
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
