//! What the engine asks of a model.

use super::draft::BuiltIn;
use super::text_stream::Tokenizer;
use crate::cache::{CacheConfig, Step};
use crate::graph::{GraphLimits, StepGraphs};
use crate::parallel::Group;
use candle_core::{DType, Device, Result, Tensor};
use std::sync::Arc;

/// A decoder that the [`Engine`](super::Engine) can run.
pub trait Model: Send + 'static {
    /// Its sizes. The engine asks once.
    fn info(&self) -> ModelInfo;

    /// The logits of the rows that [`Step::last_tokens`] picks, as `[rows, vocab]`.
    ///
    /// On CUDA, decode steps are replayed, so this follows the rules of
    /// [`DecodeGraphs`](crate::DecodeGraphs).
    fn forward(&self, step: &Step) -> Result<Tensor>;

    /// The request with this [id](Step::request) has ended. It may never have been in a step.
    fn forget(&self, _request: u64) {}
}

/// A program can choose its model at run time.
impl<M: Model + ?Sized> Model for Box<M> {
    fn info(&self) -> ModelInfo {
        M::info(self)
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        M::forward(self, step)
    }

    fn forget(&self, request: u64) {
        M::forget(self, request)
    }
}

/// Several engines can share one model, which may be an `Arc<dyn Model + Sync>`.
impl<M: Model + Sync + ?Sized> Model for Arc<M> {
    fn info(&self) -> ModelInfo {
        M::info(self)
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        M::forward(self, step)
    }

    fn forget(&self, request: u64) {
        M::forget(self, request)
    }
}

/// A model's sizes, and where it is.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    /// The layers of its cache, with no size.
    pub cache: CacheConfig,
    /// The number of logits in a row.
    pub vocab: usize,
    /// The longest sequence that it takes.
    pub context: usize,
    /// That of its cache.
    pub dtype: DType,
    /// Where it runs.
    pub device: Device,
    /// The tokens that end an answer.
    pub end_tokens: Vec<u32>,
    /// The width of the embeddings that it [takes](Self::takes_embeddings), if it takes any.
    pub embedding_width: Option<usize>,
    /// Whether it [reports hidden states](Self::reports_hidden_states).
    pub has_hidden_states: bool,
    /// Tokens that no request may generate.
    pub(crate) suppressed: Vec<u32>,
    pub(crate) rescaling: Option<Rescaling>,
    /// By its own tokenizer, to tell its vocabulary from another.
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) group: Option<Group>,
    pub(crate) drafter: Option<BuiltIn>,
    /// Or why it takes no images.
    #[cfg(feature = "models")]
    pub(crate) vision: std::result::Result<super::images::Vision, Arc<str>>,
}

/// RoPE whose frequencies change once a sequence has more than `past` tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rescaling {
    pub past: usize,
    /// Whether they change once and for all tokens, which must then be computed again. If not,
    /// they follow the length, and earlier keys stay as they are.
    pub once: bool,
}

impl ModelInfo {
    /// `cache` needs no size. `context` is the longest sequence that the model takes, and `dtype` is
    /// the cache's.
    pub fn new(
        cache: CacheConfig,
        vocab: usize,
        context: usize,
        dtype: DType,
        device: &Device,
    ) -> Self {
        let (device, end_tokens) = (device.clone(), Vec::new());
        Self {
            cache,
            vocab,
            context,
            dtype,
            device,
            end_tokens,
            embedding_width: None,
            has_hidden_states: false,
            suppressed: Vec::new(),
            rescaling: None,
            tokenizer: None,
            group: None,
            drafter: None,
            #[cfg(feature = "models")]
            vision: Err(crate::text::NO_TOWER.into()),
        }
    }

    /// The tokens that end an answer. By default there are none.
    #[must_use]
    pub fn end_tokens(self, tokens: Vec<u32>) -> Self {
        Self { end_tokens: tokens, ..self }
    }

    /// Says that the forward pass calls [`Step::with_embeddings`], with rows of this width.
    #[must_use]
    pub fn takes_embeddings(self, width: usize) -> Self {
        Self { embedding_width: Some(width), ..self }
    }

    /// Says that the forward pass calls [`Step::report_hidden_states`].
    #[must_use]
    pub fn reports_hidden_states(self) -> Self {
        Self { has_hidden_states: true, ..self }
    }

    /// Says that this is one rank's share of a model, whose forward pass [sums](Group::sum) over the
    /// group. Only rank 0's result is read; the others' needs just its number of rows.
    #[must_use]
    pub fn group(self, group: &Group) -> Self {
        Self { group: Some(group.clone()), ..self }
    }

    #[cfg(feature = "models")]
    pub(crate) fn image_layout(&self) -> std::result::Result<crate::text::ImageLayout, Arc<str>> {
        self.vision.as_ref().map(|vision| vision.layout).map_err(Arc::clone)
    }

    /// The device's memory that must stay free for encoding an image.
    #[cfg(feature = "cuda")]
    pub(super) fn tower_bytes(&self) -> usize {
        #[cfg(feature = "models")]
        if let Ok(vision) = &self.vision {
            return vision.working_bytes;
        }
        0
    }

    /// Graphs for this model, with none captured yet. A change of RoPE needs an eager step.
    pub(super) fn graphs(&self, limits: GraphLimits) -> StepGraphs {
        let context = limits.context.min(self.context).min(self.rescales_past());
        let drafter = self.drafter.filter(|_| limits.few_tokens_each);
        let drafts = drafter.map(|drafter| (drafter.pass(true), BuiltIn::MAX_SEQUENCES));
        StepGraphs::new(GraphLimits { context, drafts, ..limits }, self.group.clone())
    }

    /// The length beyond which RoPE changes, or `usize::MAX` if it never does.
    pub(super) fn rescales_past(&self) -> usize {
        self.rescaling.map_or(usize::MAX, |rescaling| rescaling.past)
    }
}
