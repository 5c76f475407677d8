//! Launching a decode step before the last one's tokens have been read, so that a GPU doesn't wait for
//! the host. The step is planned with placeholders, and takes its tokens from the sampler's result on the device.

use super::Worker;
use crate::Choice;
use crate::engine::draft::Speculation;
use crate::engine::runner::StepOutput;
#[cfg(feature = "cuda")]
use crate::kernel::cuda::readback::Readback;
use crate::ops::sample::Drawn;
use crate::scheduler::{Entry, Plan};
use candle_core::Result;

pub struct Ahead {
    is_wanted: bool,
    /// A step that is running already. It is committed, and its plan has only placeholders.
    pub launched: Option<(Plan, StepOutput)>,
    #[cfg(feature = "cuda")]
    readback: Option<Readback>,
}

impl Ahead {
    pub fn new(is_wanted: bool) -> Self {
        Self {
            is_wanted,
            launched: None,
            #[cfg(feature = "cuda")]
            readback: None,
        }
    }

    /// Calls `launch`, and then reads the choices without waiting for what that has queued.
    fn read_behind<T>(
        &mut self,
        drawn: &Drawn,
        launch: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Vec<Choice>)> {
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(device) = drawn.0.device() {
            let readback = self.readback.take().map_or_else(|| Readback::new(device), Ok)?;
            let readback = self.readback.insert(readback);
            readback.mark()?;
            return Ok((launch()?, drawn.choices_in(&readback.read(&drawn.0)?)));
        }
        Ok((launch()?, drawn.read()?))
    }
}

impl Worker {
    /// Waits for a step's tokens. Where the next step only continues this one, it is launched first.
    pub(super) fn read_and_launch_next(
        &mut self,
        plan: &Plan,
        drawn: &Drawn,
    ) -> Result<Vec<Choice>> {
        let Some(next) = self.continuation(plan) else { return drawn.read() };
        let launch = || self.runner.run(next.input.clone(), Some(&drawn.0));
        let (output, choices) = self.ahead.read_behind(drawn, launch)?;
        self.runner
            .commit(&[], Some(choices.iter().map(|choice| choice.sample.token).collect()))?;
        self.ahead.launched = Some((next, output));
        Ok(choices)
    }

    fn continuation(&mut self, plan: &Plan) -> Option<Plan> {
        let may_run_ahead = |entry: &Entry| {
            // A change of RoPE needs the host.
            entry.start + 2 <= self.info.rescales_past()
                && self
                    .answers
                    .active
                    .get(&entry.request)
                    .is_none_or(|active| active.may_run_ahead())
        };
        // Other ranks and a drafter need the tokens first. While memory is short, the launch may fail,
        // and this step's tokens would be lost with it.
        let is_free = self.ahead.is_wanted
            && self.info.group.is_none()
            && self.shortage.limit().is_none()
            && self.speculation.as_ref().is_none_or(Speculation::is_resting)
            && plan.entries().iter().all(may_run_ahead)
            && self.built_in_depths(plan).iter().all(|&depth| depth == 0);
        let next = is_free.then(|| self.scheduler.plan_after(&self.runner.cache, plan))??;
        // An eager launch, or a capture, would keep this step's tokens from their readers for too long.
        #[cfg(feature = "cuda")]
        if self.info.device.is_cuda()
            && !self.runner.graphs.is_ready(&self.runner.cache, &next.input)
        {
            return None;
        }
        Some(next)
    }
}
