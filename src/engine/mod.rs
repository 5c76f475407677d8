//! Serves many requests at once from one model: scheduling, CUDA graphs, sampling and text.
//!
//! ```
//! # use candle_core::{DType, Device, Result, Tensor};
//! use candle_fused::engine::{Engine, EngineConfig, Model, ModelInfo, Request};
//! use candle_fused::{CacheConfig, Step, Weight};
//!
//! /// After each token comes the next number.
//! struct Counter(Weight);
//!
//! impl Model for Counter {
//!     fn info(&self) -> ModelInfo {
//!         ModelInfo::new(CacheConfig::gqa(1, 1, 8), 10, 64, DType::F32, &Device::Cpu).end_tokens(vec![9])
//!     }
//!
//!     fn forward(&self, step: &Step) -> Result<Tensor> {
//!         step.last_tokens(&self.0.embed(step.token_ids()?, DType::F32)?)
//!     }
//! }
//!
//! let model = Counter(Weight::dense(Tensor::eye(10, DType::F32, &Device::Cpu)?.roll(1, 1)?)?);
//! let engine = Engine::new(model, EngineConfig::new())?;
//! let tokens = engine.submit(Request::new(vec![5, 6]))?.map(|event| Ok(event?.token));
//! assert_eq!(tokens.collect::<Result<Vec<_>>>()?, [7, 8, 9]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod active;
mod admission;
mod answers;
#[cfg(feature = "models")]
mod chat;
mod config;
mod draft;
mod generation;
#[cfg(feature = "grammar")]
mod guide;
#[cfg(feature = "models")]
mod images;
pub(crate) mod lasting;
mod model;
#[cfg(feature = "cuda")]
mod profile;
mod ranks;
mod request;
mod rows;
mod runner;
pub(crate) mod shortage;
mod sizing;
mod stats;
mod text_stream;
mod worker;

#[cfg(feature = "models")]
pub use chat::Reply;
pub use config::EngineConfig;
#[cfg(feature = "models")]
pub(crate) use draft::BuiltIn;
pub use draft::{Computed, Draft, DraftModel, Drafter, Lookup};
pub use generation::{Event, Finish, Generation, Prefill, Prefilled};
#[cfg(feature = "vision")]
pub(crate) use images::{Encoded, Tower, Vision};
#[cfg(feature = "models")]
pub(crate) use model::Rescaling;
pub use model::{Model, ModelInfo};
pub use ranks::follow;
pub use request::{HiddenStates, Request};
pub use stats::{Stats, Throughput};

use crate::scheduler::RequestId;
use admission::Admission;
use stats::Report;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use worker::{Command, Handover};

/// Why a request was refused, or didn't finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// A prompt or a setting makes no sense, or a grammar cannot be followed; the text says which.
    #[error("{0}")]
    Invalid(String),
    /// The prompt is longer than the model's context.
    #[error("the prompt has {tokens} tokens, more than the model's context of {context}")]
    #[non_exhaustive]
    TooLong {
        /// The prompt's.
        tokens: usize,
        /// The most that it may have.
        context: usize,
    },
    /// The whole cache couldn't hold the prompt.
    #[error("the prompt needs {needed} blocks and the cache has {total}")]
    #[non_exhaustive]
    OutOfBlocks {
        /// For the prompt.
        needed: usize,
        /// In the cache.
        total: usize,
    },
    /// This request's logits or hidden states held NaN or infinity, as when f16 overflows. The others go on.
    #[error("the model's logits are not finite")]
    NotFinite,
    /// The device had no memory left for a step of even one of this request's tokens, or for one of its images. The engine goes
    /// on, and the request may be tried again.
    #[error("the device is out of memory, even for a step of one token or one image")]
    OutOfMemory,
    /// The model or the device failed or panicked. Every request gets this, now and later.
    #[error("the engine has stopped: {0}")]
    Stopped(String),
}

impl From<EngineError> for candle_core::Error {
    fn from(error: EngineError) -> Self {
        Self::wrap(error)
    }
}

/// A handle on a model that runs on a thread of its own. Clones share it, from any thread.
///
/// The model and its cache are freed when the last handle and the last [`Generation`] have been
/// dropped. The thread then sleeps until another engine needs one.
#[derive(Clone, Debug)]
pub struct Engine(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    commands: mpsc::Sender<Command>,
    admission: Admission,
    report: Arc<Report>,
    /// The next request's id. It stays locked until that is sent, so that ids reach the scheduler in order.
    submitted: Mutex<u64>,
    thread: Option<lasting::Running<()>>,
}

impl Engine {
    /// Allocates the cache, and starts the thread. A drafter that came with one of our models is used.
    pub fn new(model: impl Model, config: EngineConfig) -> candle_core::Result<Self> {
        Self::start(Box::new(model), None, config)
    }

    /// [`new`](Self::new), with speculative decoding by this drafter, and by none that came with the model.
    ///
    /// Each token is sampled as it would be without a drafter, and a step yields one more for each
    /// proposal in a row that was right. The drafter is left alone while it doesn't pay.
    pub fn with_drafter(
        model: impl Model,
        drafter: impl Drafter,
        config: EngineConfig,
    ) -> candle_core::Result<Self> {
        Self::start(Box::new(model), Some(Box::new(drafter)), config)
    }

    fn start(
        model: Box<dyn Model>,
        drafter: Option<Box<dyn Drafter>>,
        config: EngineConfig,
    ) -> candle_core::Result<Self> {
        let EngineConfig { mut settings, cache_dtype, tokenizer } = config;
        let mut info = model.info();
        info.drafter.take_if(|_| drafter.is_some());
        settings.has_drafter = drafter.is_some() || info.drafter.is_some();
        let ranks = info.group.as_ref().map_or(1, |group| group.ranks());
        if settings.batch_invariant && ranks > 2 && !info.device.is_cpu() {
            candle_core::bail!(
                "batch invariance takes at most 2 GPUs, and there are {ranks}: NCCL's order of sums depends on the batch"
            );
        }
        drafter.iter().try_for_each(|drafter| drafter.check(&info))?;
        if drafter.iter().any(|drafter| drafter.reads_hidden_states()) && !info.has_hidden_states {
            candle_core::bail!("the drafter reads hidden states, and the model reports none");
        }
        #[cfg(feature = "models")]
        let tokenizer = tokenizer.map(|own| own.with_images(info.image_layout()));
        #[cfg(feature = "models")]
        if let Ok(vision) = &info.vision {
            let least = vision.least_step_tokens(settings.max_sequences);
            settings.max_batch_tokens = Some(settings.step_tokens(&info.device).max(least));
        }
        info.dtype = cache_dtype.unwrap_or(info.dtype);
        let (commands, inbox) = mpsc::channel();
        let runner = match &info.group {
            Some(group) => {
                let (runner, wake) =
                    (ranks::lead(group, model, &info, &settings)?, commands.clone());
                group.on_failure(move || drop(wake.send(Command::Stop))).map(|()| runner)?
            }
            None => settings.runner(model, &info)?,
        };
        // A thread has its own CUDA stream, which doesn't wait for what this one has queued.
        info.device.synchronize()?;
        let admission =
            Admission::new(&info, tokenizer, &runner.cache, settings.step_tokens(&info.device));
        let report = Arc::new(Report::default());
        report.stats().cache = runner.cache.usage();
        let handover = Handover {
            runner,
            drafter,
            info,
            settings,
            report: report.clone(),
            commands: commands.clone(),
        };
        let thread = Some(lasting::spawn("engine", move || worker::run(handover, inbox))?);
        Ok(Self(Arc::new(Shared { commands, admission, report, submitted: 0.into(), thread })))
    }

    /// Queues a request, without waiting for anything but its images to be encoded. One that is invalid, or could never fit, is refused here.
    pub fn submit(&self, request: Request) -> Result<Generation, EngineError> {
        self.queue([request], true).remove(0)
    }

    /// Queues several at one instant, each with its own result. On an idle engine their steps then
    /// don't depend on timing, so neither do their bits.
    pub fn submit_all(
        &self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Vec<Result<Generation, EngineError>> {
        self.queue(requests, true)
    }

    /// Queues a request that generates nothing: for its prompt's hidden states or log-probabilities, or
    /// to have its prefix cached. Its settings for an answer count for nothing.
    pub fn prefill(&self, request: Request) -> Result<Prefill, EngineError> {
        self.queue([request], false).remove(0).map(Prefill)
    }

    /// The same for several, at one instant.
    #[cfg(feature = "models")]
    pub(crate) fn prefill_all(&self, requests: Vec<Request>) -> Vec<Result<Prefill, EngineError>> {
        self.queue(requests, false).into_iter().map(|queued| queued.map(Prefill)).collect()
    }

    /// Its model's sizes.
    pub fn info(&self) -> &ModelInfo {
        &self.0.admission.model
    }

    /// The one that it was [given](EngineConfig::tokenizer).
    #[cfg(feature = "models")]
    pub fn tokenizer(&self) -> Option<&crate::text::Tokenizer> {
        self.0.admission.tokenizer.as_ref()
    }

    /// What has been done so far.
    pub fn stats(&self) -> Stats {
        Stats { encoded_images: self.0.admission.encoded_images(), ..*self.0.report.stats() }
    }

    /// Why some steps run more slowly than they might, if a CUDA graph could not be captured or the
    /// device ran out of memory.
    pub fn warning(&self) -> Option<&str> {
        self.0.report.warning.get().map(String::as_str)
    }

    /// Why the engine has stopped, if it has.
    pub fn failure(&self) -> Option<EngineError> {
        self.0.report.failure.get().cloned().map(EngineError::Stopped)
    }

    fn queue(
        &self,
        requests: impl IntoIterator<Item = Request>,
        generates: bool,
    ) -> Vec<Result<Generation, EngineError>> {
        let admit = |request| {
            self.failure().map_or(Ok(()), Err)?;
            let (sender, events) = async_channel::unbounded();
            Ok((self.0.admission.admit(request, generates, sender)?, events))
        };
        let admitted: Vec<Result<_, EngineError>> = requests.into_iter().map(admit).collect();

        let mut submitted = self.0.submitted.lock().unwrap_or_else(PoisonError::into_inner);
        let mut accepted = Vec::new();
        let mut number = |(active, events): (Box<active::Active>, _)| {
            let id = RequestId(*submitted);
            *submitted += 1;
            let generation =
                Generation::new(self.clone(), id, events, active.cached_tokens.clone());
            accepted.push((id, active));
            generation
        };
        let generations = admitted.into_iter().map(|outcome| outcome.map(&mut number)).collect();
        self.0.report.stats().submitted_requests += accepted.len();
        self.send(Command::Submit(accepted));
        generations
    }

    /// If the thread has gone, a request's channel closes, and its reader then asks why.
    fn send(&self, command: Command) {
        self.0.commands.send(command).ok();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.commands.send(Command::Stop).ok();
        // The model itself may have held the last handle.
        let other = self.thread.take().filter(|thread| !thread.is_on_this_thread());
        other.map(lasting::Running::join);
    }
}
