//! From a text to the tokens that the model reads: its prompt, any query, the special tokens, and truncation.

use super::options::{Input, Options, Prompt};
use super::{Cause, modules::Prompts};
use crate::models::encoders::Sequence;
use crate::text::{Conversation, Message, Passages};

type Result<T> = std::result::Result<T, Cause>;

pub struct Framing {
    pub passages: Passages,
    pub prompts: Prompts,
    pub context: usize,
    pub vocab: usize,
    /// Whether the prompt's tokens count in the pooling.
    pub pools_prompt: bool,
    /// If texts go through the chat template: whether that opens a reply.
    pub template: Option<bool>,
}

/// What the texts of one call share.
pub struct Frame {
    kind: Kind,
    limit: usize,
    truncates: bool,
}

enum Kind {
    One {
        prompt: String,
        unpooled: usize,
    },
    /// The tokens of the prompt and the query.
    Pair(Vec<u32>),
    /// The messages in front of the text's own, its role, and the tokens that end every conversation.
    Chat {
        earlier: Vec<Message>,
        role: &'static str,
        ending: Vec<u32>,
    },
}

impl Framing {
    pub fn frame(&self, query: Option<&str>, options: &Options) -> Result<Frame> {
        let prompt = match &options.prompt {
            Some(Prompt::Own(text)) => text,
            Some(Prompt::Named(name)) => self.prompts.named(name)?,
            None => self.prompts.usual(),
        };
        if query == Some("") {
            return Err(Cause::Invalid("the query is empty".into()));
        }
        let limit = options.truncates_to.unwrap_or(usize::MAX).min(self.context);
        let (kind, fixed) = match (self.template, query) {
            (Some(_), _) => self.chat_frame(prompt, query, limit)?,
            (None, Some(query)) => {
                let (_, tokens) = self.passages.start(&[prompt, query].concat(), limit, true)?;
                (Kind::Pair(tokens), self.passages.pair_frame().parts.concat().len() + 1)
            }
            (None, None) => {
                let [before, after] = self.passages.frame().map(<[u32]>::len);
                let (start, tokens) = self.passages.start(prompt, limit, false)?;
                let unpooled =
                    if self.pools_prompt || prompt.is_empty() { 0 } else { before + tokens.len() };
                // A prompt's last token may join the text's first.
                (
                    Kind::One { prompt: start.into(), unpooled },
                    before + tokens.len().saturating_sub(1) + after,
                )
            }
        };
        if fixed >= limit {
            let what = if query.is_some() { "a document" } else { "a text" };
            return Err(Cause::Invalid(format!(
                "{limit} tokens leave no room for {what} beside what goes around it"
            )));
        }
        Ok(Frame { kind, limit, truncates: options.truncates_to.is_some() })
    }

    /// Also returns how many tokens a conversation has beside the text's.
    fn chat_frame(&self, prompt: &str, query: Option<&str>, limit: usize) -> Result<(Kind, usize)> {
        let given = [("system", prompt), ("query", query.unwrap_or_default())];
        let earlier = given.into_iter().filter(|(_, text)| !text.is_empty());
        let earlier = earlier
            .map(|(role, text)| Ok(Message::new(role, self.passages.start(text, limit, true)?.0)));
        let earlier = earlier.collect::<Result<Vec<_>>>()?;
        let role = if query.is_some() { "document" } else { "user" };
        let [a, b] = ["a", "b"].map(|text| self.chat(&earlier, Message::new(role, text)));
        let (mut ending, other) = (a?, b?);
        let (all, shared) =
            (ending.len(), ending.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b));
        ending.drain(..all - shared.count());
        Ok((Kind::Chat { earlier, role, ending }, all.saturating_sub(1)))
    }

    fn chat(&self, earlier: &[Message], last: Message) -> Result<Vec<u32>> {
        let conversation = Conversation::new(earlier.iter().cloned().chain([last]));
        let conversation = conversation.open_reply(self.template == Some(true));
        Ok(self
            .passages
            .tokenizer
            .encode_conversation(&conversation)
            .map_err(candle_core::Error::from)?)
    }

    pub fn sequence(&self, frame: &Frame, input: Input) -> Result<Sequence> {
        if input.bytes() == 0 {
            return Err(Cause::Empty);
        }
        let (&Frame { limit, .. }, mut sequence) = (frame, Sequence::default());
        sequence.tokens = match (input, &frame.kind) {
            (Input::Tokens(tokens), _) => frame.fitted(tokens, &[])?,
            (Input::Text(text), Kind::One { prompt, unpooled }) => {
                let (_, tokens) =
                    self.passages.start(&[&**prompt, &text].concat(), limit, false)?;
                let [before, after] = self.passages.frame();
                sequence.unpooled = *unpooled;
                frame.fitted([before, &tokens, after].concat(), after)?
            }
            (Input::Text(text), Kind::Pair(query)) => {
                let (pair, (_, document)) =
                    (self.passages.pair_frame(), self.passages.start(&text, limit, true)?);
                let room = limit - pair.parts.iter().map(Vec::len).sum::<usize>();
                frame.allows(query.len() + document.len() <= room)?;
                let ([before, between, after], [first, second]) =
                    (&pair.parts, longest_first([query.len(), document.len()], room));
                sequence.second_len = if pair.has_types { second + after.len() } else { 0 };
                [before, &query[..first], between, &document[..second], after].concat()
            }
            (Input::Text(text), Kind::Chat { earlier, role, ending }) => {
                let (start, _) = self.passages.start(&text, limit, true)?;
                frame.fitted(self.chat(earlier, Message::new(*role, start))?, ending)?
            }
        };
        let last = sequence.tokens.len().checked_sub(1).ok_or(Cause::Empty)?;
        sequence.unpooled = sequence.unpooled.min(last);
        match sequence.tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => Err(Cause::Invalid(format!(
                "token {token} is past the model's vocabulary of {}",
                self.vocab
            ))),
            None => Ok(sequence),
        }
    }
}

impl Frame {
    fn allows(&self, fits: bool) -> Result<()> {
        (fits || self.truncates).then_some(()).ok_or(Cause::TooLong { context: self.limit })
    }

    /// Truncation keeps the `ending`.
    fn fitted(&self, mut tokens: Vec<u32>, ending: &[u32]) -> Result<Vec<u32>> {
        self.allows(tokens.len() <= self.limit)?;
        if tokens.len() > self.limit {
            tokens = [&tokens[..self.limit - ending.len()], ending].concat();
        }
        Ok(tokens)
    }
}

/// What is left of two lengths once the longer has been cut, token by token, until both fit.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
