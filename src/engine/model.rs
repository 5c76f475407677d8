//! What the engine asks of a model.

use super::text_stream::Tokenizer;
use crate::cache::{CacheConfig, Step};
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
}

/// A program can choose its model at run time.
impl<M: Model + ?Sized> Model for Box<M> {
    fn info(&self) -> ModelInfo {
        M::info(self)
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        M::forward(self, step)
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
    /// Tokens that no request may generate.
    pub(crate) suppressed: Vec<u32>,
    pub(crate) rescaling: Option<Rescaling>,
    /// By its own tokenizer, to tell its vocabulary from another.
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) group: Option<Group>,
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
            suppressed: Vec::new(),
            rescaling: None,
            tokenizer: None,
            group: None,
        }
    }

    /// The tokens that end an answer. By default there are none.
    #[must_use]
    pub fn end_tokens(self, tokens: Vec<u32>) -> Self {
        Self { end_tokens: tokens, ..self }
    }

    /// Says that this is one rank's share of a model, whose forward pass [sums](Group::sum) over the
    /// group. Only rank 0's result is read; the others' needs just its number of rows.
    #[must_use]
    pub fn group(self, group: &Group) -> Self {
        Self { group: Some(group.clone()), ..self }
    }

    /// The length beyond which RoPE changes, or `usize::MAX` if it never does.
    pub(super) fn rescales_past(&self) -> usize {
        self.rescaling.map_or(usize::MAX, |rescaling| rescaling.past)
    }
}
