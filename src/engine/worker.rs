//! The engine's thread: the scheduler plans a step, the model runs it, and the sampler picks tokens.

use super::draft::{Drafter, Speculation};
use super::generation::{Event, Outcome};
use super::logits::{Requests, Rows};
use super::model::Rescaling;
use super::ranks::{self, Open};
use super::{EngineConfig, Model, ModelInfo, Report, active::Active};
use crate::scheduler::{Entry, Plan, RequestId, Scheduler};
use crate::spec::{invariance, without_backtrace};
use crate::{DecodeGraphs, PagedKvCache, parallel::Group};
use candle_core::Result;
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
    speculation: Option<Speculation>,
    active: Requests,
    by_ticket: HashMap<u64, RequestId>,
    report: &'a Report,
    ended: usize,
    /// The latest step's events. Waking their readers takes long enough to leave a GPU idle, so they
    /// wait until the next graph has been launched.
    outgoing: Outgoing,
}

#[derive(Default)]
struct Outgoing(Vec<(async_channel::Sender<Outcome>, Outcome)>);

impl Outgoing {
    fn send(&mut self) {
        for (events, outcome) in self.0.drain(..) {
            // If its reader has gone, a cancellation is on its way.
            events.try_send(outcome).ok();
        }
    }
}

/// What a step did for one request.
#[derive(Clone, Copy, Default)]
struct Progress {
    generated: usize,
    /// Of its proposals.
    accepted: usize,
    has_ended: bool,
}

pub fn run(
    model: &dyn Model,
    drafter: Option<Box<dyn Drafter>>,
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
        speculation: drafter.map(|drafter| Speculation::new(drafter, !config.always_draft)),
        active,
        by_ticket,
        report,
        ended: 0,
        outgoing: Outgoing::default(),
    };
    let ended = catch_unwind(AssertUnwindSafe(|| match worker.info.group.clone() {
        Some(group) => group.all_or_none(|| worker.serve(inbox)).inspect(|()| group.finish()),
        None => worker.serve(inbox),
    }));
    worker.outgoing.send();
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
                self.outgoing.send();
                first = Some(inbox.recv().unwrap_or(Command::Stop));
                since = Instant::now();
            }
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(all) => all.into_iter().try_for_each(|one| self.start(one))?,
                    Command::Cancel(ticket) => self.end(ticket)?,
                    Command::Stop => return self.info.group.as_ref().map_or(Ok(()), Group::check),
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
        self.speculation.iter_mut().for_each(|speculation| speculation.drafter.forget(ticket));
        Ok(())
    }

    fn publish(&self, count: impl FnOnce(&mut super::Stats)) {
        let mut stats = self.report.stats.lock().unwrap_or_else(PoisonError::into_inner);
        (stats.cache, stats.scheduler) = (self.cache.usage(), self.scheduler.stats());
        stats.ended_requests = self.ended;
        count(&mut stats);
    }

    fn step(&mut self, since: &mut Instant) -> Result<()> {
        let mut plan = self.scheduler.plan(&mut self.cache)?;
        let decodes = |entry: &Entry| {
            entry.is_decode(&self.cache) && self.active[&entry.request].generated > 0
        };
        let decoding = plan.entries().iter().all(decodes);
        if decoding {
            self.add_proposals(&mut plan)?;
        }
        let progress = invariance::with(self.config.batch_invariant, || self.advance(&plan))?;
        let entries = plan.entries();
        for (entry, progress) in entries.iter().zip(&progress) {
            self.follow_up(entry, *progress)?;
        }

        let computed = entries.iter().map(|entry| entry.tokens).sum();
        let generated = progress.iter().map(|progress| progress.generated).sum();
        if let Some(speculation) = self.speculation.as_mut().filter(|_| decoding) {
            speculation.end(computed, generated);
        }
        // Whoever reads a last event finds it counted.
        let elapsed = std::mem::replace(since, Instant::now()).elapsed();
        self.publish(|stats| {
            let phase = if decoding { &mut stats.decode } else { &mut stats.prefill };
            phase.tokens += if decoding { generated } else { computed };
            phase.time += elapsed;
            stats.generated_tokens += generated;
            stats.proposed_tokens += entries.iter().map(|entry| entry.proposed).sum::<usize>();
            stats.accepted_tokens +=
                progress.iter().map(|progress| progress.accepted).sum::<usize>();
        });
        Ok(())
    }

    fn add_proposals(&mut self, plan: &mut Plan) -> Result<()> {
        let Some(speculation) = &mut self.speculation else { return Ok(()) };
        if !speculation.begin(plan.entries().len()) {
            return Ok(());
        }
        self.outgoing.send();
        let requests = || plan.entries().iter().map(|entry| &self.active[&entry.request]);
        let mut room = Vec::from_iter(requests().map(Active::wanted_proposals));
        self.scheduler.fit_proposals(&self.cache, plan, &mut room)?;
        let asked = requests().zip(&room).filter(|&(_, &most)| most > 0);
        let asked = Vec::from_iter(asked.map(|(active, &most)| active.draft(most)));
        let mut answers = speculation.propose(&asked, self.info.vocab)?.into_iter();
        let each = room
            .iter()
            .map(|&most| (most > 0).then(|| answers.next()).flatten().unwrap_or_default());
        plan.add_proposals(&Vec::from_iter(each));
        Ok(())
    }

    /// Runs the model, gives each request its tokens, and commits those that were right.
    fn advance(&mut self, plan: &Plan) -> Result<Vec<Progress>> {
        let (entries, rows) = (plan.entries(), Rows::new(plan));
        if self.graphs.captures() == 0 || entries.iter().any(|entry| entry.tokens > 1) {
            self.outgoing.send();
        }
        let prompt_len = |entry: &Entry| self.active[&entry.request].prompt_len;
        let rescaled = self.info.rescaling.is_some_and(|Rescaling { past, .. }| {
            entries.iter().any(|entry| prompt_len(entry).max(entry.start + entry.tokens) > past)
        });
        let open = (rescaled || rows.has_inner()).then(|| Open {
            rows: rows.tokens.clone(),
            prompt_lens: entries.iter().map(prompt_len).collect(),
        });
        let (batch, group) = (plan.batch(), self.info.group.as_ref());
        if let Some(group) = group {
            ranks::send_step(group, &mut self.cache, &batch, open.clone())?;
        }
        let (logits, open_step) =
            ranks::run_step((self.model, &mut self.graphs), &mut self.cache, &batch, open)?;
        self.outgoing.send();
        if let Some(warning) = self.graphs.warning() {
            self.report.warning.get_or_init(|| warning.into());
        }

        let choices = rows.read(&logits, self.info.vocab, &mut self.active)?;
        // A sum that was aborted leaves noise, and no error.
        group.map_or(Ok(()), Group::check)?;
        let mut all = vec![Progress::default(); entries.len()];
        for (index, (entry, progress)) in entries.iter().zip(&mut all).enumerate() {
            let Some(active) = self.active.get_mut(&entry.request) else { continue };
            for choice in rows.sampled(index).map(|row| choices[row].clone()) {
                let was_proposed =
                    plan.proposals(entry).get(progress.generated) == Some(&choice.sample.token);
                let outcome = active.accept(choice, &self.info, self.config.spelling.as_ref());
                progress.generated += 1;
                progress.accepted += usize::from(was_proposed);
                progress.has_ended = !matches!(outcome, Ok(Event { finish: None, .. }));
                self.outgoing.0.push((active.events.clone(), outcome));
                if !was_proposed || progress.has_ended || active.must_restart(self.info.rescaling) {
                    break;
                }
            }
        }
        if let Some(step) = open_step {
            // The latest token is never kept: it is the next step's.
            let unused = |(entry, progress): (&Entry, &Progress)| {
                entry.proposed - progress.generated.saturating_sub(1)
            };
            let dropped = Vec::from_iter(entries.iter().zip(&all).map(unused));
            group.map_or(Ok(()), |group| group.send(&dropped))?;
            step.commit_without(&dropped);
        }
        Ok(all)
    }

    fn follow_up(&mut self, entry: &Entry, progress: Progress) -> Result<()> {
        let active = self.active.get_mut(&entry.request).filter(|_| progress.generated > 0);
        let Some(active @ &mut Active { ticket, .. }) = active else { return Ok(()) };
        active.count_proposals(entry.proposed, progress.accepted);
        if progress.has_ended {
            self.end(ticket)
        } else if active.must_restart(self.info.rescaling) {
            self.withdraw(ticket)?.map_or(Ok(()), |active| self.start(active))
        } else {
            self.scheduler
                .extend(entry.request, &active.tokens[active.tokens.len() - progress.generated..]);
            Ok(())
        }
    }
}
