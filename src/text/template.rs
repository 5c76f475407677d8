//! Chat templates, in the environment that `transformers` gives them.

use super::calls::{Format, ResponseTemplate};
use super::{Conversation, Message, habits::Habits, tojson::tojson, turns};
use candle_core::{Error, Result, bail};
use minijinja::{Environment, ErrorKind, Value, syntax::SyntaxConfig};
use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, OnceLock};

const NAME: &str = "chat template";
/// Instructions that one rendering may take, so that no template runs for ever.
const FUEL: u64 = 100_000_000;
/// The roles of instructions. Most templates know only the first.
const INSTRUCTING_ROLES: [&str; 2] = ["system", "developer"];
/// To find lost messages, each text is replaced by its message's number between two of these.
const PROBE: &str = "~~";
/// Marks the end of a message that is to be continued. Unicode promises never to use it.
const OPEN_END: char = '\u{10ffff}';

/// What a model's files say about its chats, besides the template.
#[derive(Clone, Default)]
pub struct ChatSettings {
    /// `bos_token` and the like.
    pub named_tokens: BTreeMap<String, String>,
    pub response: ResponseTemplate,
}

pub struct Template {
    pub source: String,
    /// A template that doesn't compile is an error only for whoever chats.
    compiled: std::result::Result<Environment<'static>, minijinja::Error>,
    own_format: Option<std::result::Result<Format, String>>,
    /// All that a conversation without tools or thinking needs to know.
    plain_habits: Habits,
    habits: OnceLock<Habits>,
}

impl Template {
    pub fn new(source: &str, settings: &ChatSettings) -> Self {
        let source = as_minijinja(source);
        let (compiled, own_format) = (
            compile(source.clone(), settings.named_tokens.clone()),
            settings.response.calls.clone(),
        );
        let mut template = Self {
            compiled,
            source,
            own_format,
            plain_habits: Habits::default(),
            habits: OnceLock::new(),
        };
        let (question, in_parts) = (
            Conversation::new([Message::user(PROBE)]),
            Habits { takes_only_parts: true, ..Habits::default() },
        );
        let writes =
            |habits| template.run(&question, habits, true).is_ok_and(|text| text.contains(PROBE));
        if !writes(&template.plain_habits) && writes(&in_parts) {
            template.plain_habits = in_parts;
        }
        template
    }

    fn habits(&self) -> &Habits {
        let render =
            |conversation: &_, habits: &_, opens| self.run(conversation, habits, opens).ok();
        self.habits.get_or_init(|| {
            let habits = Habits::of(&render, &self.source, self.own_format.iter().flatten().next());
            Habits { takes_only_parts: self.plain_habits.takes_only_parts, ..habits }
        })
    }

    pub fn call_format(&self) -> Result<Arc<Format>> {
        match (&self.habits().format, &self.own_format) {
            (Some(format), _) => Ok(format.clone()),
            (_, Some(Err(why))) => bail!(
                "this model cannot be given tools. Its response_template cannot be followed: {why}"
            ),
            _ if self.habits().hides_tools => {
                bail!("this model cannot be given tools, as its chat template has none")
            }
            _ => bail!(
                "this model cannot be given tools, as its chat template writes calls in a format that we don't know"
            ),
        }
    }

    /// Gives the conversation a form of which the template writes every message.
    ///
    /// Many templates skip a role that they don't know, or instructions that don't come first, and the
    /// model would never see those. Instructions are then joined into one first message. If the template demands
    /// that the roles alternate, messages are joined or added so that they do. Any other loss is an error.
    pub fn prevent_loss(&self, conversation: &mut Conversation) -> Result<()> {
        let lost = self.first_lost(conversation.clone());
        if let Ok(None) = lost {
            return Ok(());
        }
        let joined = with_instructions_joined(conversation);
        let moved = joined.clone().and_then(instructions_in_last_question);
        let forms = [joined, moved].into_iter().flatten().collect::<Vec<_>>();
        let alternating = [&*conversation].into_iter().chain(&forms).filter(|_| lost.is_err());
        let alternating = alternating.map(with_roles_alternating);
        let is_whole = |form: &Conversation| matches!(self.first_lost(form.clone()), Ok(None));
        let whole = forms.iter().cloned().chain(alternating).find(is_whole);
        if let Some(whole) = whole {
            *conversation = whole;
            return Ok(());
        }
        match lost {
            Ok(Some(index)) => bail!(
                "the chat template leaves out {}message {}, whose role is {:?}, so the model would never see it",
                if conversation.messages[index].calls.is_empty() { "" } else { "a call of " },
                index + 1,
                conversation.messages[index].role
            ),
            // If the template fails for the real texts too, that tells why.
            _ => Ok(()),
        }
    }

    /// The first message with a text or a call that the template doesn't write. What the assistant says in front
    /// of a call may be left out, as its thinking may.
    fn first_lost(&self, mut conversation: Conversation) -> Result<Option<usize>> {
        let mut owners = Vec::new();
        for (index, turn) in conversation.messages.iter_mut().enumerate() {
            let mut number = || {
                owners.push(index);
                format!("{PROBE}{}{PROBE}", owners.len() - 1)
            };
            if !turn.content.is_empty() {
                turn.content = if turn.calls.is_empty() { number() } else { "a".into() };
            }
            turn.calls
                .iter_mut()
                .for_each(|call| call.arguments = format!(r#"{{"a": "{}"}}"#, number()));
            turn.thinking.clear();
            turn.images.iter_mut().for_each(|image| image.0 = 0);
        }
        let text = self.render(&conversation)?;
        let written: HashSet<usize> = text.split(PROBE).flat_map(str::parse).collect();
        Ok((0..owners.len()).find(|number| !written.contains(number)).map(|number| owners[number]))
    }

    /// Up to where the assistant speaks next, or goes on.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        let is_plain = |turn: &Message| {
            turn.thinking.is_empty() && turn.calls.is_empty() && turn.answers.is_none()
        };
        let is_plain =
            conversation.shown_tools().is_empty() && conversation.messages.iter().all(is_plain);
        let habits = if is_plain { &self.plain_habits } else { self.habits() };
        let Some(continued) = conversation.continued() else {
            return self.run(conversation, habits, conversation.opens_reply);
        };
        let mut open = conversation.clone();
        if continued.is_empty() {
            open.messages.pop();
            return self.run(&open, habits, true);
        }
        open.messages.last_mut().into_iter().for_each(|last| last.content.push(OPEN_END));
        match self.run(&open, habits, false)?.rsplit_once(OPEN_END) {
            Some((text, _)) => Ok(text.into()),
            None => bail!(
                "the chat template doesn't write the last message as it is, so that cannot be continued"
            ),
        }
    }

    /// What a conversation ends with when the assistant is to speak. Where the template has no words
    /// for that, as Llama 2's, it is what ends the user's turn.
    pub fn reply_opening(&self) -> Option<String> {
        let question = Conversation::new([Message::user(PROBE)]);
        let [closed, open] =
            [false, true].map(|opens| self.run(&question, &self.plain_habits, opens).ok());
        let (closed, open) = (closed?, open?);
        let added = open.strip_prefix(&closed).filter(|added| !added.trim().is_empty());
        Some(added.or_else(|| Some(open.rsplit_once(PROBE)?.1))?.into())
    }

    fn run(
        &self,
        conversation: &Conversation,
        habits: &Habits,
        opens_reply: bool,
    ) -> Result<String> {
        let failure = |error: &_| Error::Msg(format!("the chat template failed: {error}"));
        let mut variables = turns::variables(conversation, habits);
        variables.insert("add_generation_prompt".into(), opens_reply.into());
        let variables = Value::from(minijinja::value::Serde(variables));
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
            let turns = Conversation::new(roles.iter().map(|&role| Message::new(role, "a")));
            self.render(&turns).unwrap_or_default()
        });
        rendered.concat() + &self.source
    }
}

fn with_instructions_joined(conversation: &Conversation) -> Option<Conversation> {
    let (instructions, turns): (Vec<_>, Vec<_>) =
        conversation.messages.iter().partition(|turn| INSTRUCTING_ROLES.contains(&&*turn.role));
    if instructions.is_empty() || instructions.iter().any(|turn| !turn.images.is_empty()) {
        return None;
    }
    let mut joined = conversation.clone();
    joined.messages = vec![Message::joined("system", instructions)];
    joined.messages.extend(turns.into_iter().cloned());
    Some(joined)
}

/// Mistral's and Gemma 3's templates demand that the roles alternate. Agents send their context as a message of its
/// own, and a chat has two questions in a row after an answer was cancelled. A user who interrupts an agent speaks straight
/// after a tool's result. A blank answer then goes between, as Mistral's templates refuse an empty one.
fn with_roles_alternating(conversation: &Conversation) -> Conversation {
    let runs = conversation.messages.chunk_by(|a, b| a.role == "user" && b.role == "user");
    let mut joined = conversation.clone();
    joined.messages.clear();
    for run in runs {
        if run[0].role == "user" && joined.messages.last().is_some_and(|last| last.role == "tool") {
            joined.messages.push(Message::assistant(" "));
        }
        joined.messages.push(match run {
            [alone] => alone.clone(),
            _ => Message::joined("user", run),
        });
    }
    joined
}

/// Mistral's older templates write the instructions in front of the user's last message, and only if no call or
/// result comes after it. The first message is the instructions.
fn instructions_in_last_question(mut conversation: Conversation) -> Option<Conversation> {
    conversation.messages.last().filter(|last| last.role == "tool")?;
    let instructions = conversation.messages.remove(0).content;
    let question = conversation.messages.iter_mut().rfind(|turn| turn.role == "user")?;
    question.content = format!("{instructions}\n\n{}", question.content);
    Some(conversation)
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
