//! A request whose grammar's masks are slow sits out the steps while a helper thread makes each one.

use super::Worker;
use crate::engine::guide::MaskJob;
use crate::scheduler::RequestId;
use candle_core::Result;

impl Worker {
    /// Pauses a request if its next mask is left to the helper.
    pub(super) fn order_mask(&mut self, id: RequestId) -> Result<()> {
        let job =
            self.answers.active.get_mut(&id).and_then(|active| active.guide.as_mut()?.take_job(id));
        job.map_or(Ok(()), |job| self.masks.start(job).map(|()| self.scheduler.pause(id, true)))
    }

    pub(super) fn take_mask(&mut self, job: MaskJob) -> Result<()> {
        let id = job.request;
        // It may have been cancelled in the meantime.
        let Some(active) = self.answers.active.get_mut(&id) else { return Ok(()) };
        let outcome =
            active.guide.as_mut().map(|guide| guide.finish_job(job, &mut active.request.steering));
        self.scheduler.pause(id, false);
        outcome.unwrap_or(Ok(())).or_else(|error| self.fail(id, error))
    }
}
