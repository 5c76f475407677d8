//! The masks of the requests' grammars. A request whose masks are slow sits out the steps while a helper thread makes each one.

use super::Worker;
use crate::engine::guide::MaskJob;
use crate::kernel::cpu::threads;
use crate::scheduler::RequestId;
use candle_core::Result;

impl Worker {
    /// Pauses a request if its next mask is left to the helper.
    pub(super) fn order_mask(&mut self, id: RequestId) -> Result<()> {
        let job =
            self.answers.active.get_mut(&id).and_then(|active| active.guide.as_mut()?.take_job(id));
        job.map_or(Ok(()), |job| self.masks.start(job).map(|()| self.scheduler.pause(id, true)))
    }

    /// Makes all the other masks that the last step has left wanting.
    pub(super) fn make_masks(&mut self) -> Result<()> {
        let wanting = self.answers.active.iter_mut().filter_map(|(&id, active)| {
            let guide = active.guide.as_mut().filter(|guide| guide.wants_mask())?;
            Some((id, guide, &mut active.request.steering, Ok(())))
        });
        let mut wanting = Vec::from_iter(wanting);
        threads::for_each(
            wanting.iter_mut(),
            || (),
            |(), (_, guide, steering, outcome)| *outcome = guide.make_mask(steering),
        );
        let failures = Vec::from_iter(
            wanting.into_iter().filter_map(|(id, .., outcome)| Some((id, outcome.err()?))),
        );
        failures.into_iter().try_for_each(|(id, error)| self.fail(id, error))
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
