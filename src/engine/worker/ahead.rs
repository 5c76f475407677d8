//! Launching a step before the last one's tokens have been read, so that a GPU doesn't wait for the host. The step is planned
//! with placeholders, and [takes its tokens](crate::cache::feed) from the sampler's result on the device.

use super::Worker;
use super::step::Launched;
use crate::Choice;
use crate::cache::feed::Unread;
use crate::engine::answers::Progress;
use crate::engine::draft::Speculation;
use crate::engine::rows::Rows;
#[cfg(feature = "cuda")]
use crate::kernel::cuda::readback::Readback;
use crate::ops::sample::Drawn;
use crate::scheduler::{Entry, Plan};
use candle_core::{Device, Result};

/// A step of so many tokens lasts until the next has been launched, even without a graph.
#[cfg(feature = "cuda")]
const LONG_STEP_TOKENS: usize = 128;

pub struct Ahead {
    is_wanted: bool,
    /// A step that is running already.
    pub launched: Option<(Plan, Launched)>,
    #[cfg(feature = "cuda")]
    readback: Option<Readback>,
}

/// A place in the device's queue.
#[derive(Default)]
pub struct Mark(#[cfg(feature = "cuda")] Option<cudarc::driver::CudaEvent>);

#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
impl Ahead {
    pub fn new(is_wanted: bool) -> Self {
        Self {
            is_wanted,
            launched: None,
            #[cfg(feature = "cuda")]
            readback: None,
        }
    }

    pub fn mark(&mut self, device: &Device) -> Result<Mark> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = device {
            let readback = self.readback.take().map_or_else(|| Readback::new(device), Ok)?;
            return self.readback.insert(readback).mark().map(|event| Mark(Some(event)));
        }
        Ok(Mark::default())
    }

    /// Reads choices that were queued before the mark, without waiting for what came after it.
    pub fn read(&self, mark: &Mark, drawn: &Drawn) -> Result<Vec<Choice>> {
        #[cfg(feature = "cuda")]
        if let Some((readback, mark)) = self.readback.as_ref().zip(mark.0.as_ref()) {
            return Ok(drawn.choices_in(&readback.read(mark, &drawn.0)?));
        }
        drawn.read()
    }
}

impl Worker {
    /// Waits for a step's tokens. Where it can, it launches the next step first.
    pub(super) fn read_and_launch_next(
        &mut self,
        (plan, rows): (&Plan, &Rows),
        drawn: &Drawn,
    ) -> Result<Vec<Choice>> {
        if !self.may_launch_after(plan) {
            self.answers.send();
            return drawn.read();
        }
        let (mark, supposed) =
            (self.ahead.mark(&self.info.device)?, self.runner.suppose_accepted());
        let states = supposed.states(&self.runner.cache);
        let unread = Unread { choices: drawn.0.clone(), runs: rows.runs().collect(), states };
        let launched = self.launch_after(plan, &unread);
        self.runner.stop_supposing(supposed);
        self.ahead.launched = match launched {
            // It is tried again in its turn, where a failure loses no tokens.
            Err(error) if self.shortage.explains(&error) => None,
            launched => launched?,
        };
        self.answers.send();
        self.ahead.read(&mark, drawn)
    }

    /// Other ranks and a drafter that was given need the tokens first.
    fn may_launch_after(&self, plan: &Plan) -> bool {
        let allows = |entry: &Entry| {
            let active = self.answers.active.get(&entry.request);
            // A change of RoPE needs the host.
            entry.start + entry.tokens < self.info.rescales_past()
                && active.is_none_or(|active| active.may_run_ahead(entry.proposed))
        };
        self.ahead.is_wanted
            && self.info.group.is_none()
            && self.shortage.limit().is_none()
            && self.speculation.as_ref().is_none_or(Speculation::is_resting)
            && plan.entries().iter().all(allows)
    }

    fn launch_after(&mut self, plan: &Plan, unread: &Unread) -> Result<Option<(Plan, Launched)>> {
        let next = self.scheduler.plan_ahead(&mut self.runner.cache)?;
        let Some(mut next) = next.filter(|next| self.is_quick_to_launch(next, plan)) else {
            return Ok(None);
        };
        // The model may work out a prompt's positions on the host, which can't know where proposals will leave the others.
        let is_decode = self.is_decode(&next);
        if !is_decode && plan.input.has_proposals {
            return Ok(None);
        }
        let wanted = if is_decode { self.built_in_depths(&next, Some(unread)) } else { Vec::new() };
        // The proposals before may be holding the room that these need.
        if self.fitted(&next, &wanted)? != wanted {
            return Ok(None);
        }
        self.launch(&mut next, &wanted, Some(unread)).map(|launched| Some((next, launched)))
    }

    /// A launch without a graph, or a capture, keeps the tokens of the step before from their readers.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    fn is_quick_to_launch(&self, next: &Plan, before: &Plan) -> bool {
        #[cfg(feature = "cuda")]
        if self.info.device.is_cuda() {
            let input = Rows::new(next, &self.answers.active).input(false);
            return match self.runner.graphs.is_ready(&self.runner.cache, &input) {
                // What is drafted depends on whether a step is launched ahead, and must not depend on earlier requests.
                Some(is_ready) => is_ready || self.info.drafter.is_some(),
                None => before.token_count() >= LONG_STEP_TOKENS,
            };
        }
        true
    }

    /// Tells the step that is running, if any, what came of the one before. The requests that this has ended are gone.
    pub(super) fn resolve_launched(&mut self, before: &Plan, progress: &[Progress]) -> Result<()> {
        let Some((next, _)) = &mut self.ahead.launched else { return Ok(()) };
        for (entry, progress) in before.entries().iter().zip(progress) {
            let active = self.answers.active.get(&entry.request).filter(|_| entry.wants_token);
            if let Some(&latest) = active.and_then(|active| active.tokens().last()) {
                next.resolve(entry.request, latest, progress.dropped(entry));
            }
        }
        if next.input.has_proposals { Ok(()) } else { self.runner.commit(&[], next.input.ids()) }
    }

    /// Forgets a step that is running, and undoes what of it is not committed.
    pub(super) fn abandon_launched(&mut self) {
        self.ahead.launched = None;
        self.runner.roll_back();
    }
}
