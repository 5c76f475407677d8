//! What the engine asks of the scheduler when a step has failed, or a request is not ready for one.

use super::{Plan, RequestId, Result, Scheduler};
use crate::cache::{Origin, PagedKvCache};

impl Scheduler {
    /// Keeps steps to fewer tokens than the scheduler was made for, or with `None`, to as many again.
    pub(crate) fn limit_steps(&mut self, tokens: Option<usize>) {
        self.step_tokens = tokens.unwrap_or(usize::MAX).clamp(1, self.max_batch_tokens);
    }

    /// Makes the requests of a step that failed ready to be planned again. If the step was committed, its
    /// logits are lost, and neither a window nor a recurrent state can be wound back. So its requests
    /// are preempted, and find most of their tokens again as prefixes.
    pub(crate) fn take_back(&mut self, cache: &mut PagedKvCache, plan: &Plan) -> Result<()> {
        let mut entries = plan.entries.iter();
        if entries.any(|entry| cache.sequence_len(entry.seq).is_ok_and(|len| len != entry.start)) {
            self.running.retain(|running| !running.removed);
            self.removed = 0;
            while !self.running.is_empty() {
                self.preempt_youngest(cache)?;
            }
        }
        Ok(())
    }

    /// Has a running request compute all of its tokens again, as a sequence of another origin.
    pub(crate) fn restart(
        &mut self,
        cache: &mut PagedKvCache,
        id: RequestId,
        origin: Origin,
    ) -> Result<()> {
        let Some(index) = self.find_running(id) else { return Ok(()) };
        let running = &mut self.running[index];
        cache.free(running.seq)?;
        running.request.tokens.extend(running.recent.drain(..));
        running.seq =
            cache.add(origin.clone(), self.prefix_reuse.then_some(&running.request.tokens)).0;
        running.request.origin = origin;
        Ok(())
    }

    /// A request that is paused has no part in any plan, so a plan may then be empty.
    #[cfg(any(feature = "grammar", test))]
    pub(crate) fn pause(&mut self, id: RequestId, paused: bool) {
        if let Some(index) = self.find_running(id) {
            self.running[index].request.paused = paused;
        }
        self.waiting.entry(id).and_modify(|request| request.paused = paused);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CacheConfig, scheduler::Request};
    use candle_core::{DType, Device};

    fn two_requests() -> Result<(Scheduler, PagedKvCache)> {
        let cache =
            PagedKvCache::new(CacheConfig::gqa(1, 1, 8).num_blocks(9), DType::F32, &Device::Cpu)?;
        let mut scheduler = Scheduler::new(100);
        for token in 0..2 {
            scheduler.submit(&cache, Request::new(vec![token; 20], 5))?;
        }
        Ok((scheduler, cache))
    }

    fn tokens(plan: &Plan) -> Vec<usize> {
        plan.entries.iter().map(|entry| entry.tokens).collect()
    }

    #[test]
    fn a_step_whose_logits_are_lost_is_computed_again_from_its_last_block() -> Result<()> {
        let (mut scheduler, mut cache) = two_requests()?;
        let plan = scheduler.plan(&mut cache)?;
        scheduler.take_back(&mut cache, &plan)?;
        assert_eq!(
            (tokens(&scheduler.plan(&mut cache)?), scheduler.stats.preemptions),
            (vec![20, 20], 0)
        );

        cache.begin_token_step(&plan.batch())?.commit();
        scheduler.take_back(&mut cache, &plan)?;
        scheduler.limit_steps(Some(6));
        assert_eq!(tokens(&scheduler.plan(&mut cache)?), [4, 2]);
        Ok(())
    }

    #[test]
    fn a_paused_request_sits_out_whether_it_runs_or_waits() -> Result<()> {
        let (mut scheduler, mut cache) = two_requests()?;
        let [first, second] = [1, 2].map(crate::scheduler::RequestId);
        scheduler.pause(first, true);
        assert_eq!(scheduler.plan(&mut cache)?.entries[0].request, second);
        scheduler.pause(second, true);
        assert!(scheduler.plan(&mut cache)?.entries.is_empty());
        scheduler.pause(first, false);
        assert_eq!(scheduler.plan(&mut cache)?.entries[0].request, first);
        Ok(())
    }
}
