//! The thread that runs the model. It fills each batch from all jobs in turn, up to a budget of tokens, so that
//! one query doesn't wait for a thousand documents.

use crate::engine::{EngineError, lasting, shortage::Shortage};
use crate::kernel::call::without_backtrace;
use crate::models::encoders::Sequence;
use candle_core::{Device, Result};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

pub type Outcome = std::result::Result<Vec<f32>, EngineError>;
/// It gets an outcome for each of a job's sequences, or is closed if the model stops. Dropping it cancels the job.
pub type Receipt = async_channel::Receiver<Vec<Outcome>>;
/// Sequences, each with its salt.
pub type Batch<'a> = [(&'a Sequence, &'a [u8])];

/// Counts since an embedder was loaded, as of its latest batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Texts, or pairs, that the model has read.
    pub texts: usize,
    /// Their tokens. There is no padding.
    pub tokens: usize,
    /// The batches that they went in.
    pub batches: usize,
    /// What those took.
    pub time: Duration,
    /// Texts that are running or waiting. This one is always up to date.
    pub waiting_texts: usize,
}

#[derive(Default)]
struct Report {
    stats: Mutex<Stats>,
    failure: OnceLock<String>,
}

impl Report {
    fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Job {
    sequences: Vec<Sequence>,
    salt: Vec<u8>,
    /// One for each sequence that has run so far.
    outcomes: Vec<Outcome>,
    reply: async_channel::Sender<Vec<Outcome>>,
}

impl Job {
    fn rest(&self) -> &[Sequence] {
        &self.sequences[self.outcomes.len()..]
    }
}

pub struct Batcher {
    /// `Drop` takes these, to close the channel and then wait for the thread to drop the model.
    running: Option<(mpsc::Sender<Job>, lasting::Running<()>)>,
    report: Arc<Report>,
}

impl Batcher {
    /// `run` gives an outcome for each sequence.
    pub fn start(
        run: impl FnMut(&Batch) -> Result<Vec<Outcome>> + Send + 'static,
        budget: usize,
        device: &Device,
    ) -> Result<Self> {
        let ((jobs, inbox), report) = (mpsc::channel(), Arc::new(Report::default()));
        let (shortage, own_report) = (Shortage::new(device, budget), report.clone());
        // A thread has its own CUDA stream, which doesn't wait for what this one has queued.
        device.synchronize()?;
        let device = device.clone();
        let thread = lasting::spawn("embedder", move || {
            let mut worker = Worker { jobs: VecDeque::new(), shortage, budget, report: own_report };
            // Synchronising binds the CUDA context to this thread. Freeing a tensor fails without that.
            let serve = || device.synchronize().and_then(|()| worker.serve(&inbox, run));
            let failure = match catch_unwind(AssertUnwindSafe(serve)) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => without_backtrace(error),
                Err(_) => "the model panicked".into(),
            };
            worker.report.failure.set(failure).ok();
        })?;
        Ok(Self { running: Some((jobs, thread)), report })
    }

    pub fn submit(&self, sequences: Vec<Sequence>, salt: Vec<u8>) -> Receipt {
        let (reply, receipt) = async_channel::bounded(1);
        self.report.stats().waiting_texts += sequences.len();
        if let Some((jobs, _)) = &self.running {
            jobs.send(Job { sequences, salt, outcomes: Vec::new(), reply }).ok();
        }
        receipt
    }

    pub fn stats(&self) -> Stats {
        *self.report.stats()
    }

    pub fn failure(&self) -> Option<EngineError> {
        self.report.failure.get().cloned().map(EngineError::Stopped)
    }

    pub fn why_stopped(&self) -> EngineError {
        self.failure().unwrap_or(EngineError::Stopped("its thread has ended".into()))
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            thread.join().ok();
        }
    }
}

struct Worker {
    jobs: VecDeque<Job>,
    shortage: Shortage,
    budget: usize,
    report: Arc<Report>,
}

impl Worker {
    fn serve(
        &mut self,
        inbox: &mpsc::Receiver<Job>,
        mut run: impl FnMut(&Batch) -> Result<Vec<Outcome>>,
    ) -> Result<()> {
        while let Ok(first) = inbox.recv() {
            self.jobs.push_back(first);
            while self.gather(inbox) {
                self.step(&mut run)?;
            }
        }
        Ok(())
    }

    /// Takes new jobs, and lets go of those that are finished or cancelled. Returns whether any are left.
    fn gather(&mut self, inbox: &mpsc::Receiver<Job>) -> bool {
        self.jobs.extend(inbox.try_iter());
        self.jobs.retain_mut(|job| {
            if job.rest().is_empty() {
                job.reply.try_send(std::mem::take(&mut job.outcomes)).ok();
                return false;
            }
            let is_cancelled = job.reply.is_closed();
            self.report.stats().waiting_texts -= if is_cancelled { job.rest().len() } else { 0 };
            !is_cancelled
        });
        !self.jobs.is_empty()
    }

    /// How many sequences each job gives to the next batch, and the batch's tokens. A sequence that is over the
    /// budget goes alone.
    fn plan(&self) -> (Vec<usize>, usize) {
        let (mut counts, mut tokens) = (vec![0; self.jobs.len()], 0);
        let (budget, mut turns) =
            (self.shortage.limit().unwrap_or(self.budget), VecDeque::from_iter(0..counts.len()));
        while let Some(job) = turns.pop_front() {
            let Some(next) = self.jobs[job].rest().get(counts[job]) else { continue };
            if tokens == 0 || tokens + next.tokens.len() <= budget {
                (counts[job], tokens) = (counts[job] + 1, tokens + next.tokens.len());
                turns.push_back(job);
            }
        }
        (counts, tokens)
    }

    fn step(&mut self, run: &mut impl FnMut(&Batch) -> Result<Vec<Outcome>>) -> Result<()> {
        let ((counts, tokens), started) = (self.plan(), Instant::now());
        let of_jobs = self.jobs.iter().zip(&counts);
        let batch = Vec::from_iter(
            of_jobs
                .flat_map(|(job, &count)| job.rest()[..count].iter().map(|one| (one, &*job.salt))),
        );
        let outcomes = match run(&batch) {
            Ok(outcomes) => outcomes,
            Err(error) if self.shortage.explains(&error) => {
                // A sequence alone gets a second try, with the memory that has now been freed.
                if self.shortage.lower(if batch.len() == 1 { 1 } else { tokens })? {
                    return Ok(());
                }
                vec![Err(EngineError::OutOfMemory); batch.len()]
            }
            Err(error) => return Err(error),
        };
        self.shortage.count_step();
        let (texts, mut outcomes, mut stats) =
            (batch.len(), outcomes.into_iter(), self.report.stats());
        for (job, count) in self.jobs.iter_mut().zip(counts) {
            job.outcomes.extend(outcomes.by_ref().take(count));
        }
        *stats = Stats {
            texts: stats.texts + texts,
            tokens: stats.tokens + tokens,
            batches: stats.batches + 1,
            time: stats.time + started.elapsed(),
            waiting_texts: stats.waiting_texts - texts,
        };
        // Each job comes first in its turn, or one with long sequences might never fit.
        self.jobs.rotate_left(1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use candle_core::bail;

    fn of_lens(lens: &[usize]) -> Vec<Sequence> {
        lens.iter().map(|&len| Sequence { tokens: vec![0; len], ..Sequence::default() }).collect()
    }

    fn lens_of(batch: &Batch) -> Vec<usize> {
        batch.iter().map(|(sequence, _)| sequence.tokens.len()).collect()
    }

    fn echo(lens: &[usize]) -> Vec<Outcome> {
        lens.iter().map(|&len| Ok(vec![len as f32])).collect()
    }

    #[test]
    fn jobs_take_turns_within_the_budget_and_a_cancelled_one_ends() -> Result<()> {
        let (batches, seen) = mpsc::sync_channel(0);
        let (resume, resumed) = mpsc::channel();
        let run = move |batch: &Batch| {
            batches.send(lens_of(batch)).ok().and_then(|()| resumed.recv().ok());
            Ok(echo(&lens_of(batch)))
        };
        let batcher = Batcher::start(run, 10, &Device::Cpu)?;
        let many = batcher.submit(of_lens(&[3; 1000]), Vec::new());
        assert_eq!(seen.recv(), Ok(vec![3; 3]));
        let few = batcher.submit(of_lens(&[2, 25]), Vec::new());
        for wanted in [&[3, 3, 2][..], &[25], &[3, 3, 3]] {
            resume.send(()).ok();
            assert_eq!(seen.recv().as_deref(), Ok(wanted));
        }
        assert_eq!(few.recv_blocking(), Ok(echo(&[2, 25])));
        drop((many, resume, seen));
        assert_eq!(batcher.submit(of_lens(&[1]), Vec::new()).recv_blocking(), Ok(echo(&[1])));
        assert_eq!((batcher.stats().texts, batcher.stats().waiting_texts), (11, 0));
        Ok(())
    }

    #[test]
    fn a_lack_of_memory_fails_only_what_cannot_fit_alone() -> Result<()> {
        let run = |batch: &Batch| match lens_of(batch) {
            lens if lens.iter().sum::<usize>() > 20 => bail!("out of memory"),
            lens => Ok(echo(&lens)),
        };
        let (batcher, lens) =
            (Batcher::start(run, 100, &Device::Cpu)?, [9, 9, 9, 21, 20, 1, 30, 1]);
        let mut wanted = echo(&lens);
        [wanted[3], wanted[6]] = [(); 2].map(|()| Err(EngineError::OutOfMemory));
        assert_eq!(batcher.submit(of_lens(&lens), Vec::new()).recv_blocking(), Ok(wanted));
        Ok(())
    }

    #[test]
    fn any_other_failure_stops_it_and_is_told() -> Result<()> {
        let batcher = Batcher::start(|_: &Batch| bail!("it broke"), 100, &Device::Cpu)?;
        for _ in 0..2 {
            assert!(batcher.submit(of_lens(&[1]), Vec::new()).recv_blocking().is_err());
            assert_eq!(batcher.why_stopped(), EngineError::Stopped("it broke".into()));
        }
        Ok(())
    }
}
