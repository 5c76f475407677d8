//! The engine's thread. It takes commands, and between them has the scheduler plan a step and runs that.

mod ahead;
mod drafting;
#[cfg(feature = "grammar")]
mod masks;
mod step;

use super::active::Active;
use super::answers::Answers;
use super::config::Settings;
use super::draft::Speculation;
use super::runner::Runner;
use super::shortage::Shortage;
use super::stats::{Report, Stats};
use super::{EngineError, ModelInfo};
use crate::kernel::call::without_backtrace;
use crate::parallel::Group;
use crate::scheduler::{Plan, RequestId, Scheduler};
use candle_core::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

pub enum Command {
    Submit(Vec<(RequestId, Box<Active>)>),
    Cancel(RequestId),
    #[cfg(feature = "grammar")]
    Mask(super::guide::MaskJob),
    Stop,
}

/// What the thread is started with.
pub struct Handover {
    pub runner: Runner,
    pub drafter: Option<Box<dyn super::Drafter>>,
    pub info: ModelInfo,
    pub settings: Settings,
    pub report: Arc<Report>,
    /// For helper threads, whose results come back as commands.
    #[cfg_attr(not(feature = "grammar"), allow(dead_code))]
    pub commands: Sender<Command>,
}

struct Worker {
    runner: Runner,
    info: ModelInfo,
    scheduler: Scheduler,
    answers: Answers,
    /// For a drafter that was given. One that came with the model is in `info`.
    speculation: Option<Speculation>,
    always_drafts: bool,
    max_proposals: usize,
    ahead: ahead::Ahead,
    shortage: Shortage,
    #[cfg(feature = "grammar")]
    masks: super::guide::Helper,
    report: Arc<Report>,
    ended_requests: usize,
    /// When the latest step ended, or the latest wait for work.
    since: Instant,
}

pub fn run(handover: Handover, inbox: Receiver<Command>) {
    let Handover { runner, drafter, info, settings, report, .. } = handover;
    let (device, step_tokens) = (info.device.clone(), settings.step_tokens(&info.device));
    let mut worker = Worker {
        runner,
        scheduler: Scheduler::new(step_tokens).max_sequences(settings.max_sequences),
        answers: Answers::default(),
        speculation: drafter.map(|drafter| Speculation::new(drafter, !settings.always_draft)),
        always_drafts: settings.always_draft,
        max_proposals: settings.max_proposals.unwrap_or(usize::MAX),
        ahead: ahead::Ahead::new(settings.launch_ahead.unwrap_or(device.is_cuda())),
        shortage: Shortage::new(&device, step_tokens),
        #[cfg(feature = "grammar")]
        masks: super::guide::Helper::new(handover.commands),
        info,
        report,
        ended_requests: 0,
        since: Instant::now(),
    };
    let ended = catch_unwind(AssertUnwindSafe(|| match worker.info.group.clone() {
        Some(group) => group.all_or_none(|| worker.serve(&inbox)).inspect(|()| group.finish()),
        None => worker.serve(&inbox),
    }));
    worker.answers.send();
    let failure = match ended {
        Ok(ended) => ended.err().map(without_backtrace),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("?");
            Some(format!("it panicked: {text}"))
        }
    };
    // The readers find this once their channels close, which they do as the worker is dropped.
    if let Some(failure) = failure {
        worker.report.failure.get_or_init(|| failure);
    }
    // Another thread's stream doesn't wait for this one's. That thread may free a shared model as soon
    // as the worker lets go of it, and may then want the worker's memory.
    device.synchronize().ok();
    drop(worker);
    device.synchronize().ok();
}

impl Worker {
    fn serve(&mut self, inbox: &Receiver<Command>) -> Result<()> {
        let mut has_work = false;
        loop {
            let mut first = None;
            if !has_work || self.scheduler.is_idle() {
                self.publish(|_| ());
                self.answers.send();
                first = Some(inbox.recv().unwrap_or(Command::Stop));
                self.since = Instant::now();
            }
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(all) => all.into_iter().try_for_each(|one| self.start(one))?,
                    Command::Cancel(id) => self.end(id)?,
                    #[cfg(feature = "grammar")]
                    Command::Mask(job) => self.take_mask(job)?,
                    Command::Stop => return self.info.group.as_ref().map_or(Ok(()), Group::check),
                }
            }
            has_work = !self.scheduler.is_idle() && self.try_step()?;
        }
    }

    fn start(&mut self, (id, active): (RequestId, Box<Active>)) -> Result<()> {
        self.scheduler.submit_as(id, &self.runner.cache, active.for_scheduler(id, &self.info))?;
        self.answers.active.insert(id, active);
        Ok(())
    }

    fn end(&mut self, id: RequestId) -> Result<()> {
        if self.answers.active.remove(&id).is_some() {
            self.scheduler.remove(&mut self.runner.cache, id)?;
            self.runner.forget(id.0);
            self.speculation.iter_mut().for_each(|speculation| speculation.drafter.forget(id.0));
            self.ended_requests += 1;
        }
        if self.scheduler.is_idle() {
            self.abandon_launched();
        }
        Ok(())
    }

    fn fail(&mut self, id: RequestId, error: EngineError) -> Result<()> {
        self.answers.fail(id, error);
        self.end(id)?;
        self.publish(|_| ());
        self.answers.send();
        Ok(())
    }

    fn publish(&self, count: impl FnOnce(&mut Stats)) {
        let mut stats = self.report.stats();
        (stats.cache, stats.scheduler) = (self.runner.cache.usage(), self.scheduler.stats());
        stats.ended_requests = self.ended_requests;
        count(&mut stats);
    }

    /// Returns whether any request was ready for a step.
    fn try_step(&mut self) -> Result<bool> {
        let (plan, launched) = self.ahead.launched.take().unzip();
        self.scheduler.limit_steps(self.shortage.limit());
        let mut plan = plan.map_or_else(|| self.scheduler.plan(&mut self.runner.cache), Ok)?;
        if plan.entries().is_empty() {
            return Ok(false);
        }
        match self.step(&mut plan, launched) {
            Ok(()) => self.shortage.count_step(),
            // The other ranks of a split model are left waiting in a sum, so it cannot go on.
            Err(error) if self.info.group.is_none() && self.shortage.explains(&error) => {
                self.retreat(&plan, error)?
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Takes back a step that ran out of memory. Its request fails only if no step could be smaller.
    fn retreat(&mut self, plan: &Plan, error: candle_core::Error) -> Result<()> {
        self.abandon_launched();
        self.scheduler.take_back(&mut self.runner.cache, plan)?;
        self.publish(|stats| stats.steps_out_of_memory += 1);
        self.report.warning.get_or_init(|| {
            let cause = without_backtrace(error);
            format!("the device ran out of memory, so steps were made smaller ({cause})")
        });
        if !self.shortage.lower(plan.token_count())? {
            for entry in plan.entries() {
                self.fail(entry.request, EngineError::OutOfMemory)?;
            }
        }
        Ok(())
    }
}
