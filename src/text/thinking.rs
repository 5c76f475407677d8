//! Tells a reasoning model's thinking from its answer.

use super::Tokenizer;

/// What opens thinking, and what closes it.
const TAGS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>thought", "<channel|>"]];
/// gpt-oss answers with several messages, each on a channel. These open one, and lead to that state.
const CHANNELS: [(&str, State); 4] = [
    ("<|start|>assistant", State::Start),
    ("<|channel|>analysis<|message|>", State::Until(MESSAGE_END)),
    ("<|channel|>commentary<|message|>", State::Until(MESSAGE_END)),
    ("<|channel|>final<|message|>", State::Answer),
];
const MESSAGE_END: &str = "<|end|>";
/// They have text in a vocabulary that has them all.
pub(super) const CHANNEL_MARKERS: [&str; 4] =
    ["<|start|>", "<|channel|>", "<|message|>", MESSAGE_END];
/// Enough of a prompt's end to hold a tag, however it is cut into tokens.
const TAIL_TOKENS: usize = 16;

/// Whether a token is a tag, or the marker in Gemma's.
pub(super) fn is_tag(text: &str) -> bool {
    TAGS.as_flattened().iter().any(|tag| tag.trim_end_matches("thought") == text)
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
}

#[derive(Clone, Copy, Debug)]
enum State {
    Start,
    Until(&'static str),
    Answer,
}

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
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        // A special token, which has no text, shows that a tag before it was in a message.
        let own = tail.rsplit(|token| tokenizer.vocabulary.silent.contains(token)).next();
        let text = tokenizer.decode(own.unwrap_or_default());
        let opened = TAGS.iter().find(|[open, _]| text.trim_end().ends_with(open));
        let state = opened.map_or(State::Start, |[_, close]| State::Until(close));
        Self { state, held: String::new(), after_tag: false }
    }

    /// Takes the next piece. With the `last` one, nothing is held back.
    pub fn push(&mut self, piece: &str, last: bool) -> Parts {
        let (mut text, mut parts) = (std::mem::take(&mut self.held) + piece, Parts::default());
        loop {
            if self.after_tag {
                text = text.trim_start().into();
                self.after_tag = text.is_empty();
            }
            (self.state, text) = match self.state {
                State::Start => {
                    let start = text.trim_start();
                    let openings = || {
                        TAGS.map(|[open, close]| (open, State::Until(close)))
                            .into_iter()
                            .chain(CHANNELS)
                    };
                    match openings().find(|(open, _)| start.starts_with(open)) {
                        Some((open, next)) => {
                            self.after_tag = true;
                            (next, start[open.len()..].into())
                        }
                        None if !last && openings().any(|(open, _)| open.starts_with(start)) => {
                            self.held = text;
                            return parts;
                        }
                        None => (State::Answer, text),
                    }
                }
                State::Until(close) => {
                    let Some((thinking, rest)) = text.split_once(close) else {
                        let begun =
                            (1..close.len()).rfind(|&len| !last && text.ends_with(&close[..len]));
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
