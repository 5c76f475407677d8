//! Finds the calls in an answer as it comes, in any [`Format`].

use super::pattern::{first_fit, skip, skip_any, skip_exactly};
use super::tagged::{Context, TaggedReader};
use super::{Arguments, Format, Miss, bare::BareReader, hash_of, id_of, is_in_name, json::Scanner};
use crate::text::{Conversation, Delta, Tool, ToolCall, ToolChoice};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct CallReader {
    pub format: Arc<Format>,
    /// Those that may be called.
    pub tools: Arc<[Tool]>,
    /// Whether the answer may say anything in front of a call. If not, a call can only come first.
    pub has_free_text: bool,
    pub may_start_bare: bool,
    pub id_seed: u64,
    state: State,
    unread: String,
    /// White space is dropped if a call follows it.
    spaces: String,
    calls: usize,
}

#[derive(Clone, Debug)]
enum State {
    Start,
    Text,
    Arguments(Box<Call>),
    AfterArguments(Box<Call>),
    AfterCall,
    /// A call could not be read to its end, and nothing after it counts.
    Cut,
}

#[derive(Clone, Debug, Default)]
struct Call {
    tool: usize,
    arguments: String,
    /// The format uses one of these.
    json: Scanner,
    bare: BareReader,
    tagged: TaggedReader,
}

impl CallReader {
    pub fn new(format: Arc<Format>, conversation: &Conversation, prompt: &[u32]) -> Self {
        let is_chosen = |tool: &&Tool| match &conversation.choice {
            ToolChoice::Named(name) => tool.name == *name,
            _ => true,
        };
        // Such a call could not be told from an answer in JSON.
        let looks_like_answer =
            conversation.schema.is_some() && format.before_name[0].starts_with('{');
        Self {
            tools: conversation.tools.iter().filter(is_chosen).cloned().collect(),
            has_free_text: conversation.schema.is_none() && conversation.choice == ToolChoice::Auto,
            may_start_bare: format.may_start_bare && !looks_like_answer,
            id_seed: hash_of(prompt),
            format,
            state: State::Start,
            unread: String::new(),
            spaces: String::new(),
            calls: 0,
        }
    }

    pub fn is_cut(&self) -> bool {
        matches!(self.state, State::Cut)
    }

    /// They were a part of the prompt.
    pub fn forget_spaces(&mut self) {
        self.spaces.clear();
    }

    pub fn push(&mut self, piece: &str, last: bool, deltas: &mut Vec<Delta>) {
        let all = std::mem::take(&mut self.unread) + piece;
        let mut text = &*all;
        loop {
            let state = std::mem::replace(&mut self.state, State::Cut);
            match self.step(state, &mut text, last, deltas) {
                Ok(next) => self.state = next,
                Err(waiting) => break self.state = waiting,
            }
        }
        match self.state {
            State::Cut => {}
            State::Start | State::Text if last => {
                add_text(&std::mem::take(&mut self.spaces), deltas)
            }
            _ => self.unread = text.into(),
        }
    }

    /// Reads on. The state is an error if it can go no further with this text.
    fn step(
        &mut self,
        state: State,
        text: &mut &str,
        last: bool,
        deltas: &mut Vec<Delta>,
    ) -> Result<State, State> {
        let stalled =
            |miss, state| if miss == Miss::Unfinished && !last { state } else { State::Cut };
        match state {
            State::Start | State::Text => self.read_text(state, text, last, deltas),
            State::Arguments(mut call) => match self.read_arguments(&mut call, text, deltas) {
                Ok(()) => Ok(State::AfterArguments(call)),
                Err(miss) => Err(stalled(miss, State::Arguments(call))),
            },
            State::AfterArguments(call) => {
                *text = match skip_any(&self.format.after_call, text) {
                    Ok(rest) => rest,
                    Err(miss) => return Err(stalled(miss, State::AfterArguments(call))),
                };
                let whole = ToolCall::new(self.id(), &self.tools[call.tool].name, &call.arguments);
                deltas.push(Delta::Call(whole.map_err(|_| State::Cut)?));
                self.calls += 1;
                Ok(State::AfterCall)
            }
            State::AfterCall => {
                let between = self.format.between.as_ref().ok_or(Miss::Mismatch);
                match between.and_then(|between| self.read_head(skip(between, text)?)) {
                    Ok((next, rest)) => {
                        *text = rest;
                        Ok(next)
                    }
                    Err(Miss::Unfinished) if last && text.trim().is_empty() => {
                        Err(State::AfterCall)
                    }
                    Err(Miss::Unfinished) => Err(stalled(Miss::Unfinished, State::AfterCall)),
                    Err(Miss::Mismatch) => match skip(&self.format.after_all, text) {
                        Err(Miss::Unfinished) => Err(State::AfterCall),
                        ended => {
                            *text = ended.unwrap_or(text);
                            Ok(State::Text)
                        }
                    },
                }
            }
            State::Cut => Err(State::Cut),
        }
    }

    fn read_text(
        &mut self,
        state: State,
        text: &mut &str,
        last: bool,
        deltas: &mut Vec<Delta>,
    ) -> Result<State, State> {
        let Some(c) = text.chars().next() else { return Err(state) };
        if c.is_whitespace() {
            self.spaces.push(c);
            *text = &text[c.len_utf8()..];
            return Ok(state);
        }
        let is_start = matches!(state, State::Start);
        let openings = if is_start || self.has_free_text { &self.format.openings[..] } else { &[] };
        let opened = first_fit(openings.iter().map(|opening| skip_exactly(opening, text)));
        let bare = if is_start && self.may_start_bare { Ok(*text) } else { Err(Miss::Mismatch) };
        let head = |rest: Result<_, _>| self.read_head(skip(&self.format.before_all, rest?)?);
        match first_fit([head(opened), head(bare)]) {
            Ok((next, rest)) => {
                self.spaces.clear();
                *text = rest;
                Ok(next)
            }
            Err(Miss::Unfinished) if !last => Err(state),
            Err(Miss::Unfinished) if opened.is_ok() => Err(State::Cut),
            Err(_) => {
                add_text(&std::mem::take(&mut self.spaces), deltas);
                add_text(text.split_at(c.len_utf8()).0, deltas);
                *text = &text[c.len_utf8()..];
                Ok(State::Text)
            }
        }
    }

    /// Reads a call up to its arguments.
    fn read_head<'a>(&self, text: &'a str) -> Result<(State, &'a str), Miss> {
        let text = skip_any(&self.format.before_name, text)?;
        let (name, rest) = text.split_at(text.find(|c| !is_in_name(c)).unwrap_or(text.len()));
        if rest.is_empty() && self.tools.iter().any(|tool| tool.name.starts_with(name)) {
            return Err(Miss::Unfinished);
        }
        let tool = self.tools.iter().position(|tool| tool.name == name).ok_or(Miss::Mismatch)?;
        Ok((
            State::Arguments(Box::new(Call { tool, ..Call::default() })),
            skip_any(&self.format.after_name, rest)?,
        ))
    }

    fn read_arguments(
        &self,
        call: &mut Call,
        text: &mut &str,
        deltas: &mut Vec<Delta>,
    ) -> Result<(), Miss> {
        let (Tool { name, parameters: schema, .. }, mut more) =
            (&self.tools[call.tool], String::new());
        let outcome = match &self.format.arguments {
            Arguments::Json => call.json.read(text, &mut more),
            Arguments::Bare { quote } => call.bare.read(quote, text, &mut more),
            Arguments::Tagged(tags) => call.tagged.read(
                Context { tags, after_call: &self.format.after_call, schema },
                text,
                &mut more,
            ),
        };
        if !more.is_empty() {
            // A client would take a name with no arguments at all for a whole call.
            deltas.extend(
                call.arguments
                    .is_empty()
                    .then(|| Delta::CallStart { id: self.id(), name: name.clone() }),
            );
            call.arguments += &more;
            deltas.push(Delta::Arguments(more));
        }
        outcome
    }

    fn id(&self) -> String {
        id_of((self.id_seed, self.calls))
    }

    #[cfg(feature = "grammar")]
    pub(in crate::text) fn awaited(&self) -> Option<crate::text::reply::Awaited<'_>> {
        let markers = match (&self.state, &self.format.arguments) {
            // A call may begin with no opening here, and no token holds all of its head.
            (State::Start, _) if !self.unread.is_empty() => return None,
            (State::Start | State::Text, _) if self.has_free_text && self.calls == 0 => {
                self.format.openings.iter().map(String::as_str).collect()
            }
            (State::Arguments(call), Arguments::Tagged(tags)) if call.tagged.is_in_free_text() => {
                vec![&*tags.after_value]
            }
            _ => return None,
        };
        Some(crate::text::reply::Awaited { markers, held: &self.unread })
    }
}

fn add_text(text: &str, deltas: &mut Vec<Delta>) {
    match deltas.last_mut() {
        Some(Delta::Text(earlier)) => *earlier += text,
        _ => deltas.extend((!text.is_empty()).then(|| Delta::Text(text.into()))),
    }
}
