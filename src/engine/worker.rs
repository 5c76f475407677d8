//! The engine's thread: the scheduler plans a step, the model runs it, and the sampler picks tokens.

use super::generation::{Event, Outcome};
use super::model::Rescaling;
use super::request::without_backtrace;
use super::{EngineConfig, Model, ModelInfo, Report, active::Active};
use crate::sample::{log_probabilities, sample_steered};
use crate::scheduler::{Entry, Plan, RequestId, Scheduler};
use crate::{DecodeGraphs, PagedKvCache, Sampling, Steering};
use candle_core::{Result, Tensor, bail};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{PoisonError, mpsc::Receiver};
use std::time::Instant;

pub enum Command {
    Submit(Vec<Active>),
    Cancel(u64),
    Stop,
}

struct Worker<'a> {
    graphs: DecodeGraphs<'a>,
    model: &'a dyn Model,
    info: ModelInfo,
    config: &'a EngineConfig,
    cache: PagedKvCache,
    scheduler: Scheduler,
    active: HashMap<RequestId, Active>,
    by_ticket: HashMap<u64, RequestId>,
    report: &'a Report,
    ended: usize,
    /// The latest step's events. Waking their readers takes long enough to leave a GPU idle, so they
    /// wait until the next graph has been launched.
    outgoing: Vec<(async_channel::Sender<Outcome>, Outcome)>,
}

pub fn run(
    model: &dyn Model,
    info: ModelInfo,
    config: &EngineConfig,
    cache: PagedKvCache,
    inbox: &Receiver<Command>,
    report: &Report,
) {
    let graphs = config.graphs_for(model, &info);
    let scheduler =
        Scheduler::new(config.batch_tokens(&info.device)).max_sequences(config.max_sequences);
    let (active, by_ticket) = Default::default();
    let mut worker = Worker {
        graphs,
        model,
        info,
        config,
        cache,
        scheduler,
        active,
        by_ticket,
        report,
        ended: 0,
        outgoing: Vec::new(),
    };
    let ended = catch_unwind(AssertUnwindSafe(|| worker.serve(inbox)));
    worker.send_events();
    // Another thread may free a shared model, and its stream doesn't wait for this one's.
    worker.info.device.synchronize().ok();
    let failure = match ended {
        Ok(Ok(())) => return,
        Ok(Err(error)) => without_backtrace(error),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            format!(
                "it panicked: {}",
                text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("?")
            )
        }
    };
    // The readers find this once their channels close, which they do as the worker is dropped.
    report.failure.get_or_init(|| failure);
}

impl Worker<'_> {
    fn serve(&mut self, inbox: &Receiver<Command>) -> Result<()> {
        let mut since = Instant::now();
        loop {
            let mut first = None;
            if self.scheduler.is_idle() {
                self.publish(|_| ());
                self.send_events();
                first = Some(inbox.recv().unwrap_or(Command::Stop));
                since = Instant::now();
            }
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(all) => all.into_iter().try_for_each(|one| self.start(one))?,
                    Command::Cancel(ticket) => self.end(ticket)?,
                    Command::Stop => return Ok(()),
                }
            }
            if !self.scheduler.is_idle() {
                self.step(&mut since)?;
            }
        }
    }

    fn start(&mut self, mut active: Active) -> Result<()> {
        // Its reader may have been dropped, and have cancelled it, before it was sent.
        if active.events.is_closed() {
            self.ended += 1;
            return Ok(());
        }
        let id = self.scheduler.submit(&self.cache, active.remainder(self.info.rescaling))?;
        self.by_ticket.insert(active.ticket, id);
        self.active.insert(id, active);
        Ok(())
    }

    fn withdraw(&mut self, ticket: u64) -> Result<Option<Active>> {
        let Some(id) = self.by_ticket.remove(&ticket) else { return Ok(None) };
        self.scheduler.remove(&mut self.cache, id)?;
        Ok(self.active.remove(&id))
    }

    fn end(&mut self, ticket: u64) -> Result<()> {
        self.ended += usize::from(self.withdraw(ticket)?.is_some());
        Ok(())
    }

    fn publish(&self, count: impl FnOnce(&mut super::Stats)) {
        let mut stats = self.report.stats.lock().unwrap_or_else(PoisonError::into_inner);
        (stats.cache, stats.scheduler) = (self.cache.usage(), self.scheduler.stats());
        stats.ended_requests = self.ended;
        count(&mut stats);
    }

    fn step(&mut self, since: &mut Instant) -> Result<()> {
        let plan = self.scheduler.plan(&mut self.cache)?;
        let replays = self.graphs.captures() > 0 && plan.entries().iter().all(|e| e.tokens == 1);
        if !replays {
            self.send_events();
        }
        let logits = self.forward(&plan)?;
        self.send_events();
        let (entries, idle) = (plan.entries(), Steering::new());
        let (settings, steering): (Vec<_>, Vec<_>) = entries
            .iter()
            .map(|entry| match &self.active[&entry.request] {
                active if entry.wants_token => (active.sampling(), &active.steering),
                _ => (Sampling::greedy(), &idle),
            })
            .unzip();
        let choices = sample_steered(&logits, &settings, &steering)?;
        let decoding =
            entries.iter().all(|e| e.tokens == 1 && self.active[&e.request].generated > 0);

        let mut outgoing = Vec::with_capacity(entries.len());
        for (entry, choice) in entries.iter().zip(choices).filter(|(entry, _)| entry.wants_token) {
            let Some(active) = self.active.get_mut(&entry.request) else { continue };
            let outcome =
                active.accept(choice, &self.info.end_tokens, self.config.spelling.as_ref());
            let events = active.events.clone();
            self.follow_up(entry.request, &outcome)?;
            outgoing.push((events, outcome));
        }

        // Whoever reads a last event finds it counted.
        let elapsed = std::mem::replace(since, Instant::now()).elapsed();
        self.publish(|stats| {
            let phase = if decoding { &mut stats.decode } else { &mut stats.prefill };
            phase.tokens += entries.iter().map(|entry| entry.tokens).sum::<usize>();
            phase.time += elapsed;
            stats.generated_tokens += outgoing.len();
        });
        self.outgoing = outgoing;
        Ok(())
    }

    fn send_events(&mut self) {
        for (events, outcome) in self.outgoing.drain(..) {
            // If its reader has gone, a cancellation is on its way.
            events.try_send(outcome).ok();
        }
    }

    fn follow_up(&mut self, id: RequestId, outcome: &Outcome) -> Result<()> {
        let (ticket, len) = (self.active[&id].ticket, self.active[&id].tokens.len());
        let &Ok(Event { token, finish: None, .. }) = outcome else { return self.end(ticket) };
        match self.info.rescaling {
            Some(Rescaling { past, once: true }) if len == past + 1 => {
                self.withdraw(ticket)?.map_or(Ok(()), |active| self.start(active))
            }
            _ => Ok(self.scheduler.append(&mut self.cache, id, token).map(drop)?),
        }
    }

    /// Runs the model, and returns a row of logits for each of the plan's entries.
    fn forward(&mut self, plan: &Plan) -> Result<Tensor> {
        let (entries, mut first) = (plan.entries(), 0);
        // The step's tokens whose logits are wanted: each sequence's last, and then the others of
        // the prompts that are scored.
        let (mut rows, mut inner) = (Vec::new(), Vec::new());
        for entry in entries {
            let last = first + entry.tokens as u32 - 1;
            rows.push(last);
            inner.extend((first..last).filter(|_| entry.scored));
            first = last + 1;
        }
        rows.extend(inner);

        let prompt_len = |entry: &Entry| self.active[&entry.request].prompt_len;
        let rescaled = self.info.rescaling.is_some_and(|Rescaling { past, .. }| {
            entries.iter().any(|entry| prompt_len(entry).max(entry.start + entry.tokens) > past)
        });
        let logits = if rescaled || rows.len() > entries.len() {
            let prompt_lens = entries.iter().map(prompt_len).collect();
            let step =
                self.cache.begin_token_step(&plan.batch())?.for_engine(&rows, prompt_lens)?;
            self.model.forward(&step).inspect(|_| step.commit())?
        } else {
            // They are sampled before the next step overwrites them.
            self.graphs.step_with(&mut self.cache, &plan.batch(), |logits| Ok(logits.clone()))?
        };
        if let Some(warning) = self.graphs.warning() {
            self.report.warning.get_or_init(|| warning.into());
        }
        let expected = [rows.len(), self.info.vocab];
        if logits.dims() != expected {
            bail!("the model's logits have shape {:?}, expected {expected:?}", logits.dims());
        }
        self.score_prompts(entries, &logits)?;
        logits.narrow(0, 0, entries.len())
    }

    fn score_prompts(&mut self, entries: &[Entry], logits: &Tensor) -> Result<()> {
        let mut inner = entries.len();
        for (row, entry) in entries.iter().enumerate().filter(|(_, entry)| entry.scored) {
            let Some(Active { tokens, prompt_logprobs: Some(scores), .. }) =
                self.active.get_mut(&entry.request)
            else {
                continue;
            };
            // After a preemption, the prompt starts again.
            scores.truncate(entry.start);
            for (first, count) in [(inner, entry.tokens - 1), (row, (!entry.wants_token).into())] {
                if count > 0 {
                    let next = &tokens[scores.len() + 1..][..count];
                    scores.extend(log_probabilities(&logits.narrow(0, first, count)?, next)?);
                }
            }
            inner += entry.tokens - 1;
        }
        Ok(())
    }
}
