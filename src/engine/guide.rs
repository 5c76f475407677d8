//! Holds an answer to its request's grammar.
//!
//! A mask usually takes well under a millisecond, and a step's are made side by side before the next. Once an
//! answer's masks have held the engine up, a helper thread makes them, and the request sits out the steps in between.

use super::{EngineError, ModelInfo, worker::Command};
use crate::Steering;
use crate::scheduler::RequestId;
use crate::text::Follower;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

/// The time that a mask may take without being counted as slow.
const QUICK_MASK: Duration = Duration::from_millis(2);
/// Once an answer's masks have overrun that by this much in all, the helper thread takes them over.
const PATIENCE: Duration = Duration::from_millis(30);

pub struct Guide {
    /// `None` while the helper has it.
    follower: Option<Box<Follower>>,
    overtime: Duration,
    wants_mask: bool,
}

/// A mask that the helper is to make, or has made.
pub struct MaskJob {
    pub request: RequestId,
    follower: Box<Follower>,
    mask: candle_core::Result<Vec<u32>>,
}

fn failed(error: candle_core::Error) -> EngineError {
    EngineError::Invalid(format!("cannot follow the grammar: {error}"))
}

fn narrow(steering: &mut Steering, mask: candle_core::Result<Vec<u32>>) -> Result<(), EngineError> {
    let none_left =
        || EngineError::Invalid("the grammar, the mask and the bias leave no token".into());
    steering.narrow(mask.map_err(failed)?).then_some(()).ok_or_else(none_left)
}

impl Guide {
    /// Narrows the choice of the first token, on the caller's thread.
    pub fn new(
        grammar: &crate::text::Grammar,
        steering: &mut Steering,
        model: &ModelInfo,
    ) -> Result<Self, EngineError> {
        let mut follower = Box::new(Follower::new(grammar, model.vocab, &model.end_tokens));
        narrow(steering, follower.mask())?;
        Ok(Self { follower: Some(follower), overtime: Duration::ZERO, wants_mask: false })
    }

    pub fn is_slow(&self) -> bool {
        self.overtime > PATIENCE
    }

    /// Takes the latest token, and returns whether the answer is complete. If not, it wants a mask: from
    /// [`make_mask`](Self::make_mask), or if it is slow, from a [job](Self::take_job) for the helper.
    pub fn advance(&mut self, token: u32) -> Result<bool, EngineError> {
        let away = || EngineError::Invalid("internal error: a token came before its mask".into());
        let is_complete =
            self.follower.as_mut().ok_or_else(away)?.advance(token).map_err(failed)?;
        self.wants_mask = !is_complete;
        Ok(is_complete)
    }

    /// Whether the answer is free, and its latest mask is right for its next token.
    pub fn keeps_mask(&mut self) -> bool {
        self.follower.as_mut().is_some_and(|follower| follower.keeps_free_mask())
    }

    pub fn wants_mask(&self) -> bool {
        self.wants_mask
    }

    pub fn make_mask(&mut self, steering: &mut Steering) -> Result<(), EngineError> {
        let (since, follower) = (Instant::now(), self.follower.as_mut());
        let outcome = follower.map_or(Ok(()), |follower| narrow(steering, follower.mask()));
        (self.wants_mask, self.overtime) =
            (false, self.overtime + since.elapsed().saturating_sub(QUICK_MASK));
        outcome
    }

    pub fn take_job(&mut self, request: RequestId) -> Option<MaskJob> {
        let is_slow = self.is_slow();
        let follower =
            self.follower.take_if(|_| is_slow && std::mem::take(&mut self.wants_mask))?;
        Some(MaskJob { request, follower, mask: Ok(Vec::new()) })
    }

    pub fn finish_job(&mut self, job: MaskJob, steering: &mut Steering) -> Result<(), EngineError> {
        self.follower = Some(job.follower);
        narrow(steering, job.mask)
    }
}

/// One thread for all of an engine's slow masks, so that they take no more than one core.
pub struct Helper {
    jobs: Option<Sender<MaskJob>>,
    engine: Sender<Command>,
}

impl Helper {
    pub fn new(engine: Sender<Command>) -> Self {
        Self { jobs: None, engine }
    }

    /// The job comes back to the engine as a command. The thread starts with the first.
    pub fn start(&mut self, job: MaskJob) -> candle_core::Result<()> {
        let jobs = match &mut self.jobs {
            Some(jobs) => jobs,
            none => {
                let ((jobs, queue), engine) = (channel::<MaskJob>(), self.engine.clone());
                std::thread::Builder::new().name("masks".into()).spawn(move || {
                    queue.into_iter().try_for_each(|mut job| {
                        job.mask = job.follower.mask();
                        engine.send(Command::Mask(job)).ok()
                    })
                })?;
                none.insert(jobs)
            }
        };
        jobs.send(job).map_err(|_| candle_core::Error::Msg("the grammars' thread has ended".into()))
    }
}
