//! Tells a reasoning model's thinking from its answer.

use super::Tokenizer;
use std::borrow::Cow;

/// What opens thinking, and what closes it.
pub(super) const TAGS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>thought", "<channel|>"]];
/// gpt-oss answers with several messages. Each has a header, which names its channel and may name a
/// recipient and a format too. These begin a message or its header, and lead to that state.
const MESSAGE_OPENINGS: [(&str, State); 3] =
    [(REPLY, State::Start), (CHANNEL, State::Header(CHANNEL)), (MESSAGE, State::Answer)];
/// A recipient may come before the channel.
const RECIPIENT: (&str, State) = ("to=", State::Header("to="));
const START: &str = "<|start|>";
pub(super) const REPLY: &str = "<|start|>assistant";
pub(super) const CHANNEL: &str = "<|channel|>";
pub(super) const MESSAGE: &str = "<|message|>";
pub(super) const MESSAGE_END: &str = "<|end|>";
/// The channel of the answer.
pub(super) const FINAL: &str = "final";
/// A header with this is that of a call.
const TO_TOOL: &str = "to=functions.";
/// These special tokens have text, in a vocabulary that has them all.
pub(super) const CHANNEL_MARKERS: [&str; 4] = [START, CHANNEL, MESSAGE, MESSAGE_END];
/// What goes on for longer is no header, and counts as thinking.
const MAX_HEADER_BYTES: usize = 256;
/// Enough of a prompt's end to hold a tag, however it is cut into tokens.
const TAIL_TOKENS: usize = 16;

/// Whether a token is a tag, or the marker in Gemma's.
pub(super) fn is_tag(text: &str) -> bool {
    TAGS.as_flattened().iter().any(|tag| tag.trim_end_matches("thought") == text)
}

/// Where a text has such tags.
pub(super) fn tags_in(text: &str) -> impl Iterator<Item = std::ops::Range<usize>> {
    let found = TAGS.as_flattened().iter().flat_map(|tag| text.match_indices(tag));
    found.map(|(at, tag)| at..at + tag.len())
}

pub(super) fn without_tags(text: &str) -> String {
    let cut = |text: String, [open, close]: [&str; 2]| {
        let text = text.replace(open, close);
        let pieces = Vec::from_iter(text.split(close));
        let last = pieces.len() - 1;
        let each = pieces
            .iter()
            .enumerate()
            .map(|(i, piece)| if i > 0 { piece.trim_start() } else { piece });
        each.enumerate().map(|(i, piece)| if i < last { piece.trim_end() } else { piece }).collect()
    };
    TAGS.into_iter().fold(text.into(), cut)
}

fn is_final(header: &str) -> bool {
    header.rsplit(CHANNEL).next().is_some_and(|channel| channel.starts_with(FINAL))
}

/// Splits generated text, as it comes, into thinking and answer.
///
/// Thinking is what stands between `<think>` and `</think>`, or their like in Mistral and Gemma 4,
/// at the very start. In gpt-oss it is the messages before the final one. The tags and the white space after them are dropped.
#[derive(Clone, Debug)]
pub struct Thinking {
    state: State,
    /// What may yet turn out to be a tag.
    held: String,
    after_tag: bool,
    /// Whether the prompt ends in a reply of gpt-oss.
    pub(super) in_messages: bool,
    /// Whether a message to a tool counts as the answer, header and all.
    passes_calls: bool,
    /// Whether the prompt ends with thinking that is closed, which is how templates turn it off.
    #[cfg_attr(not(feature = "grammar"), allow(dead_code))]
    pub(super) is_off: bool,
    /// The checkpoint's own, if it names any.
    own_tags: Option<[String; 2]>,
}

#[derive(Clone, Debug)]
enum State {
    Start,
    /// With what began it.
    Header(&'static str),
    Until(Cow<'static, str>),
    Answer,
}

const IN_MESSAGE: State = State::Until(Cow::Borrowed(MESSAGE_END));

/// What a piece of text adds to each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parts {
    /// Comes before any of the answer.
    pub thinking: String,
    /// The rest.
    pub answer: String,
}

impl Thinking {
    /// For the answer to `prompt`, whose template may have opened the thinking already.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let (held, after_tag, in_messages, passes_calls, is_off) = Default::default();
        let own_tags = tokenizer.settings.response.thinking.clone();
        let mut thinking = Self {
            state: State::Start,
            held,
            after_tag,
            in_messages,
            passes_calls,
            is_off,
            own_tags,
        };
        let start = tokenizer.vocabulary.pipeline.token_to_id(START);
        if let Some(at) = start.and_then(|start| prompt.iter().rposition(|&token| token == start))
            && tokenizer.vocabulary.has_channels
        {
            let reply = tokenizer.decode(&prompt[at..]).replacen("<|start|> ", START, 1);
            if reply.starts_with(REPLY) {
                thinking.in_messages = true;
                thinking.push(&reply, false);
                return thinking;
            }
        }
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        // A special token, which has no text, shows that a tag before it was in a message.
        let own = tail.rsplit(|token| tokenizer.vocabulary.silent.contains(token)).next();
        let text = tokenizer.decode(own.unwrap_or_default());
        let opened = thinking.tags().find(|[open, _]| text.trim_end().ends_with(open));
        let state = opened.map_or(State::Start, |[_, close]| State::Until(close.to_owned().into()));
        let is_off = thinking.tags().any(|[_, close]| text.trim_end().ends_with(close));
        Self { state, is_off, ..thinking }
    }

    pub(super) fn passing_calls(self, passes_calls: bool) -> Self {
        Self { passes_calls, ..self }
    }

    pub(super) fn tags(&self) -> impl Iterator<Item = [&str; 2]> {
        self.own_tags.iter().map(|tags| tags.each_ref().map(String::as_str)).chain(TAGS)
    }

    /// What will close the thinking that is going on.
    pub(super) fn closing(&self) -> Option<&str> {
        if let State::Until(close) = &self.state { Some(close) } else { None }
    }

    /// What may yet open the thinking, if a reply that has no messages is still at its start.
    #[cfg(feature = "grammar")]
    pub(super) fn undecided(&self) -> Option<&str> {
        (matches!(self.state, State::Start) && !self.in_messages).then_some(&self.held)
    }

    #[cfg(feature = "grammar")]
    pub(super) fn awaited(&self) -> Option<super::reply::Awaited<'_>> {
        Some(super::reply::Awaited { markers: vec![self.closing()?], held: &self.held })
    }

    pub(super) fn is_answering(&self) -> bool {
        matches!(self.state, State::Answer)
    }

    /// How many of the latest bytes may yet turn out to be the answer's first.
    pub(super) fn undecided_bytes(&self) -> usize {
        if matches!(self.state, State::Start) { self.held.len() } else { 0 }
    }

    /// The text that leads from here straight to the answer.
    pub(super) fn way_to_answer(&self) -> String {
        let next_message = format!("{MESSAGE_END}{REPLY}{CHANNEL}{FINAL}{MESSAGE}");
        match &self.state {
            State::Start if self.in_messages => format!("{CHANNEL}{FINAL}{MESSAGE}"),
            State::Start | State::Answer => String::new(),
            State::Header(_) if self.held.is_empty() => format!("{FINAL}{MESSAGE}"),
            State::Header(_) if is_final(&self.held) => MESSAGE.into(),
            State::Header(_) => format!("{MESSAGE}{next_message}"),
            State::Until(close) if close == MESSAGE_END => next_message,
            // This is how Qwen's templates turn thinking off.
            State::Until(close) if close == "</think>" => "\n</think>\n\n".into(),
            State::Until(close) => close.to_string(),
        }
    }

    /// The texts that would close the thinking that is going on, with the best first. gpt-oss chooses between a call and
    /// an answer in its next header, where it may also think again. So it gets that choice only once: if it
    /// `has_overrun` its budget before, it is led to the answer, or else to a call.
    #[cfg(feature = "grammar")]
    pub(super) fn ways_out(&self, has_overrun: bool) -> Vec<String> {
        let next_message = format!("{MESSAGE_END}{REPLY}");
        match self.closing() {
            None => Vec::new(),
            Some(MESSAGE_END) if self.passes_calls && !has_overrun => vec![next_message],
            Some(MESSAGE_END) => vec![self.way_to_answer(), format!("{next_message} {TO_TOOL}")],
            Some(_) => vec![self.way_to_answer()],
        }
    }

    /// Takes the next piece. With the `last` one, nothing is held back.
    pub fn push(&mut self, piece: &str, last: bool) -> Parts {
        let (mut text, mut parts) = (std::mem::take(&mut self.held) + piece, Parts::default());
        loop {
            if self.after_tag {
                text = text.trim_start().into();
                self.after_tag = text.is_empty();
            }
            (self.state, text) = match self.state.clone() {
                State::Start => {
                    let start = text.trim_start();
                    let openings = || {
                        self.tags()
                            .map(|[open, close]| (open, State::Until(close.to_owned().into())))
                            .chain(MESSAGE_OPENINGS)
                            .chain(self.in_messages.then_some(RECIPIENT))
                    };
                    let found = openings().find(|(open, _)| start.starts_with(open));
                    let may_follow = openings().any(|(open, _)| open.starts_with(start));
                    match found {
                        Some((open, next)) => {
                            let (is_reply, rest) = (open == REPLY, start[open.len()..].into());
                            (self.after_tag, self.in_messages) =
                                (true, self.in_messages || is_reply);
                            (next, rest)
                        }
                        None if !last && may_follow => {
                            self.held = text;
                            return parts;
                        }
                        None => (State::Answer, text),
                    }
                }
                State::Header(opening) => match text.split_once(MESSAGE) {
                    Some((header, _))
                        if self.passes_calls && [opening, header].concat().contains(TO_TOOL) =>
                    {
                        (State::Answer, [opening, &text].concat())
                    }
                    Some((header, rest)) if header.len() <= MAX_HEADER_BYTES => {
                        self.after_tag = true;
                        let next = if is_final(header) { State::Answer } else { IN_MESSAGE };
                        (next, rest.into())
                    }
                    _ if last || text.len() > MAX_HEADER_BYTES + MESSAGE.len() => {
                        (IN_MESSAGE, text)
                    }
                    _ => {
                        self.held = text;
                        return parts;
                    }
                },
                State::Until(close) => {
                    let Some((thinking, rest)) = text.split_once(&*close) else {
                        let begun = (1..close.len()).rfind(|&len| {
                            !last && close.get(..len).is_some_and(|begun| text.ends_with(begun))
                        });
                        self.held = text.split_off(text.len() - begun.unwrap_or(0));
                        return Parts { thinking: parts.thinking + &text, ..parts };
                    };
                    (parts.thinking, self.after_tag) = (parts.thinking + thinking, true);
                    (if close == MESSAGE_END { State::Start } else { State::Answer }, rest.into())
                }
                State::Answer => return Parts { answer: text, ..parts },
            };
        }
    }
}
