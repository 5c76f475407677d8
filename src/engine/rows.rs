//! Which of a step's rows the requests want, and what is read from those rows.

use super::HiddenStates;
use super::active::Active;
use crate::cache::{SeqId, StepInput};
use crate::kernel::abi::amend::Run;
use crate::kernel::call::sample::Proposal;
use crate::ops::sample::{Drawn, draw_steered, log_probabilities};
use crate::ops::unpack::select_rows;
use crate::scheduler::{Entry, Plan, RequestId};
use crate::{Sampling, Steering};
use candle_core::{Context, DType, Result, Tensor, bail};
use std::{borrow::Cow, collections::HashMap, ops::Range};

/// Each is boxed, as the table comes to have several times as many places as requests.
pub type Requests = HashMap<RequestId, Box<Active>>;

pub fn reported(states: Option<&Tensor>) -> Result<&Tensor> {
    states.context(
        "the model says that it reports hidden states, and did not call Step::report_hidden_states",
    )
}

/// Each sequence's last token has a row. Then come the *inner* rows: those of a scored prompt's other
/// tokens, or of the tokens that a proposal follows. A step never has both kinds.
pub struct Rows<'a> {
    plan: &'a Plan,
    /// Each row's token, counted in the step.
    tokens: Vec<u32>,
    /// Of each entry.
    inner: Vec<Range<usize>>,
    wants_logits: bool,
    /// The entries that want hidden states, and of how many of their last tokens.
    hidden: Vec<(Entry, usize)>,
}

impl<'a> Rows<'a> {
    pub fn new(plan: &'a Plan, requests: &Requests) -> Self {
        let mut tokens = Vec::from_iter(plan.entries().iter().map(|entry| entry.end as u32 - 1));
        let (mut inner, mut wants_logits, mut hidden) = (Vec::new(), false, Vec::new());
        for entry in plan.entries() {
            let count = if entry.scored { entry.tokens - 1 } else { entry.proposed };
            inner.push(tokens.len()..tokens.len() + count);
            tokens.extend((entry.end - 1 - count..entry.end - 1).map(|token| token as u32));

            let Some(active) = requests.get(&entry.request) else { continue };
            wants_logits |= entry.scored || active.max_tokens > 0;
            hidden.extend(match active.request.hidden_states {
                Some(HiddenStates::All) if active.generated == 0 => Some((*entry, entry.tokens)),
                Some(_) if entry.wants_token => Some((*entry, 1)),
                _ => None,
            });
        }
        Self { plan, tokens, inner, wants_logits, hidden }
    }

    /// The plan's step, with these as its outputs. One that `is_observed` by a drafter has hidden states in any case.
    pub fn input(&self, is_observed: bool) -> StepInput {
        StepInput {
            rows: (self.tokens.len() > self.inner.len()).then(|| self.tokens.clone()),
            wants_logits: self.wants_logits,
            wants_hidden_states: is_observed || !self.hidden.is_empty(),
            ..self.plan.input.clone()
        }
    }

    /// Copies the wanted rows to their requests.
    pub fn read_hidden_states(
        &self,
        states: Option<&Tensor>,
        requests: &mut Requests,
    ) -> Result<()> {
        if self.hidden.is_empty() {
            return Ok(());
        }
        let states = reported(states)?;
        let tokens = self.hidden.iter().flat_map(|(entry, count)| entry.end - count..entry.end);
        let tokens = Tensor::from_iter(tokens.map(|token| token as u32), states.device())?;
        let mut rows = select_rows(states, &tokens, DType::F32)?.to_vec2()?.into_iter();
        for (entry, count) in &self.hidden {
            let Some(active) = requests.get_mut(&entry.request) else { continue };
            // A step may be computed twice, after a preemption or a lack of memory.
            let is_whole_prompt =
                active.generated == 0 && active.request.hidden_states == Some(HiddenStates::All);
            active.hidden_states.truncate(if is_whole_prompt { entry.start } else { 0 });
            active.hidden_states.extend(rows.by_ref().take(*count));
        }
        Ok(())
    }

    /// Scores the prompts, and samples the other rows in one call. `None` if the step has no logits.
    pub fn draw(
        &self,
        logits: &Tensor,
        vocab: usize,
        requests: &mut Requests,
    ) -> Result<Option<Drawn>> {
        if !self.wants_logits {
            return Ok(None);
        }
        let (entries, expected) = (self.plan.entries(), [self.tokens.len(), vocab]);
        if logits.dims() != expected {
            bail!("the model's logits have shape {:?}, expected {expected:?}", logits.dims());
        }
        self.score_prompts(logits, requests)?;

        let idle = Steering::new();
        let mut settings = vec![(Sampling::greedy(), Cow::Borrowed(&idle)); entries.len()];
        let mut proposed = vec![None; self.tokens.len()];
        for (row, entry) in entries.iter().enumerate().filter(|(_, entry)| entry.wants_token) {
            // A request can end after its next step has been launched.
            let Some(active) = requests.get(&entry.request) else {
                settings.extend(vec![settings[row].clone(); entry.proposed]);
                continue;
            };
            let proposals = self.plan.proposals(entry);
            let pairs = self.sampled(row).zip(self.sampled(row).skip(1));
            for ((after, later), &token) in pairs.zip(proposals) {
                proposed[later] = Some(Proposal { after, token });
            }
            settings[row] = active.settings_after(proposals);
            settings.extend(
                (0..proposals.len()).map(|count| active.settings_after(&proposals[..count])),
            );
        }
        let (sampling, steering): (Vec<_>, Vec<_>) =
            settings.iter().map(|(sampling, steering)| (*sampling, &**steering)).unzip();
        let rows = settings.len();
        draw_steered(&logits.narrow(0, 0, rows)?, &sampling, &steering, &proposed[..rows]).map(Some)
    }

    /// The rows that are sampled for an entry, in the order of their tokens.
    pub fn sampled(&self, index: usize) -> impl Iterator<Item = usize> {
        let Entry { proposed, wants_token, .. } = self.plan.entries()[index];
        self.inner[index].clone().take(proposed).chain(wants_token.then_some(index))
    }

    /// The same for each sequence that gets a token.
    pub fn runs(&self) -> impl Iterator<Item = (SeqId, Run)> {
        let entries = self.plan.entries().iter().zip(&self.inner).zip(0..);
        entries.filter(|((entry, _), _)| entry.wants_token).map(|((entry, inner), last)| {
            (
                entry.seq,
                Run { first_inner: inner.start as u32, proposed: entry.proposed as u32, last },
            )
        })
    }

    fn score_prompts(&self, logits: &Tensor, requests: &mut Requests) -> Result<()> {
        for (row, entry) in self.plan.entries().iter().enumerate().filter(|(_, entry)| entry.scored)
        {
            let Some(active) = requests.get_mut(&entry.request) else { continue };
            let (tokens, scores) = (&active.request.prompt, &mut active.prompt_logprobs);
            // After a preemption, the prompt starts again.
            scores.truncate(entry.start);
            active.prompt_top.truncate(entry.start);
            let last = row..row + usize::from(!entry.wants_token);
            for rows in [self.inner[row].clone(), last].into_iter().filter(|rows| !rows.is_empty())
            {
                let (count, logits) = (rows.len(), logits.narrow(0, rows.start, rows.len())?);
                scores.extend(log_probabilities(&logits, &tokens[scores.len() + 1..][..count])?);
                if active.request.prompt_top > 0 {
                    let steering = Steering::new().top_logprobs(active.request.prompt_top);
                    let drawn = draw_steered(
                        &logits,
                        &vec![Sampling::greedy(); count],
                        &vec![&steering; count],
                        &vec![None; count],
                    )?;
                    active.prompt_top.extend(drawn.read()?.into_iter().map(|choice| choice.top));
                }
            }
        }
        Ok(())
    }
}
