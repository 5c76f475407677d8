//! Generation: the scheduler plans a step, the model runs it, and the sampler picks the tokens.

use crate::model::Model;
use anyhow::{Result, ensure};
use candle_fused::scheduler::{Request, RequestId, Scheduler};
use candle_fused::{CacheError, DecodeGraphs, PagedKvCache, Sample, Sampling, sample};
use std::collections::HashMap;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    EndToken,
    Length,
}

/// A new token of the request that was submitted with `tag`.
pub struct Generated {
    pub tag: usize,
    pub sample: Sample,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Default)]
pub struct Throughput {
    pub tokens: usize,
    pub time: Duration,
}

struct Active {
    tag: usize,
    sampling: Sampling,
    generated: u64,
}

pub struct Engine<'a> {
    pub cache: PagedKvCache,
    pub scheduler: Scheduler,
    /// Steps that had some prompt in them, and the others.
    pub prefill: Throughput,
    pub decode: Throughput,
    graphs: DecodeGraphs<'a>,
    end_tokens: Vec<u32>,
    active: HashMap<RequestId, Active>,
}

impl<'a> Engine<'a> {
    pub fn new(
        model: &'a Model,
        cache: PagedKvCache,
        scheduler: Scheduler,
        use_graphs: bool,
        end_tokens: Vec<u32>,
    ) -> Self {
        let graphs = DecodeGraphs::new(|step| model.forward(step));
        let graphs = if use_graphs { graphs } else { graphs.max_batch(0) };
        let (prefill, decode, active) = Default::default();
        Self { cache, scheduler, prefill, decode, graphs, end_tokens, active }
    }

    pub fn submit(
        &mut self,
        tag: usize,
        prompt: Vec<u32>,
        max_tokens: usize,
        sampling: Sampling,
    ) -> Result<(), CacheError> {
        let id = self.scheduler.submit(&self.cache, Request::new(prompt, max_tokens))?;
        self.active.insert(id, Active { tag, sampling, generated: 0 });
        Ok(())
    }

    /// Runs one step. Call it until the scheduler is idle.
    pub fn step(&mut self) -> Result<Vec<Generated>> {
        let start = Instant::now();
        let plan = self.scheduler.plan(&mut self.cache)?;
        let logits = self.graphs.step(&mut self.cache, &plan.batch())?;
        let requests: Vec<&Active> =
            plan.entries().iter().map(|entry| &self.active[&entry.request]).collect();
        let settings: Vec<_> =
            requests.iter().map(|active| active.sampling.draw(active.generated)).collect();
        let decoding = plan
            .entries()
            .iter()
            .zip(requests)
            .all(|(entry, active)| entry.tokens == 1 && active.generated > 0);

        let mut generated = Vec::new();
        for (entry, sample) in plan.entries().iter().zip(sample(&logits, &settings)?) {
            let Some(active) = self.active.get_mut(&entry.request).filter(|_| entry.wants_token)
            else {
                continue;
            };
            ensure!(
                !sample.logprob.is_nan(),
                "the model's logits are not finite. Try --dtype bf16 or f32"
            );
            active.generated += 1;
            let finish = match self.end_tokens.contains(&sample.token) {
                true => self
                    .scheduler
                    .remove(&mut self.cache, entry.request)?
                    .then_some(Finish::EndToken),
                false => self
                    .scheduler
                    .append(&mut self.cache, entry.request, sample.token)?
                    .then_some(Finish::Length),
            };
            generated.push(Generated { tag: active.tag, sample, finish });
            if finish.is_some() {
                self.active.remove(&entry.request);
            }
        }
        let phase = if decoding { &mut self.decode } else { &mut self.prefill };
        phase.tokens += plan.entries().iter().map(|entry| entry.tokens).sum::<usize>();
        phase.time += start.elapsed();
        Ok(generated)
    }
}
