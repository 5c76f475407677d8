//! From a reply's text, as it comes, to its thinking, its answer and its calls.

use super::calls::CallReader;
use super::{Conversation, Parts, Thinking, Tokenizer, ToolCall};
use candle_core::Result;

/// What a piece of text adds to a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delta {
    /// More thinking, which comes before all else.
    Thinking(String),
    /// More of the answer.
    Text(String),
    /// A call has begun.
    #[non_exhaustive]
    CallStart {
        /// Nine letters and digits.
        id: String,
        /// One of the tools' names.
        name: String,
    },
    /// More of that call's arguments, as JSON whatever the model's own format is.
    Arguments(String),
    /// That call is whole. One that is cut short never gets this.
    Call(ToolCall),
}

/// Splits a reply's text into [`Delta`]s. It may be cut into pieces anywhere.
#[derive(Clone, Debug)]
pub struct ReplyReader {
    pub(super) thinking: Thinking,
    pub(super) calls: Option<CallReader>,
}

/// A reply in which anything may come, up to one of some markers.
#[cfg(feature = "grammar")]
#[derive(Default)]
pub(super) struct Awaited<'a> {
    pub markers: Vec<&'a str>,
    /// The latest text, which may begin one of them.
    pub held: &'a str,
}

impl From<Thinking> for ReplyReader {
    fn from(thinking: Thinking) -> Self {
        Self { thinking, calls: None }
    }
}

impl ReplyReader {
    /// Takes the next piece. With the `last` one, nothing is held back.
    pub fn push(&mut self, piece: &str, last: bool) -> Vec<Delta> {
        let Parts { thinking, answer } = self.thinking.push(piece, last);
        let mut deltas =
            Vec::from_iter((!thinking.is_empty()).then_some(Delta::Thinking(thinking)));
        match &mut self.calls {
            Some(calls) => calls.push(&answer, last, &mut deltas),
            None => deltas.extend((!answer.is_empty()).then_some(Delta::Text(answer))),
        }
        deltas
    }

    /// After the last piece: whether a call was begun and not finished.
    pub fn has_cut_call(&self) -> bool {
        self.calls.as_ref().is_some_and(CallReader::is_cut)
    }

    /// Calls' ids follow from the prompt, and from this number.
    #[cfg(feature = "serve")]
    pub(crate) fn vary_ids(&mut self, number: u64) {
        self.calls.iter_mut().for_each(|calls| calls.id_seed ^= number);
    }

    #[cfg(feature = "grammar")]
    pub(super) fn awaited(&self, has_schema: bool) -> Option<Awaited<'_>> {
        let in_answer = || match &self.calls {
            Some(calls) => calls.awaited(),
            None => (!has_schema).then(Awaited::default),
        };
        match self.thinking.undecided() {
            Some(held) if held.trim().is_empty() => in_answer(),
            _ if self.thinking.is_answering() => in_answer(),
            _ => self.thinking.awaited(),
        }
    }
}

/// What holds for the reply to one conversation, for [`Request::reply`](crate::engine::Request::reply).
#[derive(Clone, Debug)]
pub struct ReplyRules {
    #[cfg(feature = "grammar")]
    pub(crate) grammar: Option<super::Grammar>,
    pub(crate) continues: bool,
    pub(crate) images: Vec<super::Image>,
    reader: ReplyReader,
}

impl ReplyRules {
    /// For one reply.
    pub fn reader(&self) -> ReplyReader {
        self.reader.clone()
    }
}

impl Tokenizer {
    /// Compiles a conversation's tools, schema and thinking budget, for the reply to the `prompt` that it was
    /// [encoded](Self::encode_conversation) as. Each needs the feature `grammar`.
    pub fn reply_rules(&self, conversation: &Conversation, prompt: &[u32]) -> Result<ReplyRules> {
        conversation.check_tools().and(conversation.check_choice())?;
        let continued = conversation.continued().unwrap_or_default();
        let calls = (!conversation.shown_tools().is_empty()).then(|| {
            Result::Ok(CallReader::new(self.template()?.call_format()?, conversation, prompt))
        });
        let thinking = Thinking::after(if continued.is_empty() { prompt } else { &[] }, self);
        let mut reader = ReplyReader {
            thinking: thinking.passing_calls(calls.is_some()),
            calls: calls.transpose()?,
        };
        #[cfg(not(feature = "grammar"))]
        if conversation.is_constrained() {
            candle_core::bail!(
                "tools, schemas and thinking budgets need candle-fused's feature `grammar`"
            );
        }
        #[cfg(feature = "grammar")]
        let grammar =
            conversation.is_constrained().then(|| self.reply_grammar(conversation, &reader));
        reader.push(continued, false);
        reader.calls.iter_mut().for_each(CallReader::forget_spaces);
        Ok(ReplyRules {
            #[cfg(feature = "grammar")]
            grammar: grammar.transpose()?,
            continues: !continued.is_empty(),
            images: conversation.images().cloned().collect(),
            reader,
        })
    }
}
