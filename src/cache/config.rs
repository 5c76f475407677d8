//! What a cache holds, and how large it is.

use super::CacheError;
use super::layout::{CacheLayer, Place, place_layers};
use crate::kernel::call::INDEX_LIMIT;
use candle_core::DType;
use std::sync::Arc;

/// One sequence reads a state and writes the next.
pub(crate) const MIN_STATES: usize = 2;

/// The shape and size of a [`PagedKvCache`](crate::PagedKvCache).
///
/// Give it a size with [`num_blocks`](Self::num_blocks) or [`memory_budget`](Self::memory_budget).
#[derive(Clone, Debug)]
pub struct CacheConfig {
    /// A plane is one layer, unless `places` says otherwise. See `layout.rs`.
    pub(super) planes: usize,
    pub(super) token: TokenLayout,
    pub(super) places: Option<Arc<[Place]>>,
    /// Of each group of layers. The first has the widest.
    pub(super) windows: Arc<[Option<usize>]>,
    pub(super) source_groups: usize,
    pub(crate) block_size: usize,
    size: Option<Size>,
    pub(super) fp8_scales: Option<Vec<[f32; 2]>>,
    pub(super) state_shapes: Arc<[Vec<usize>]>,
    num_states: Option<usize>,
    /// False if a sequence can do without its state, as when only a drafter reads it. A prefix then needs none.
    pub(crate) saves_states: bool,
}

/// What a plane stores for one token.
#[derive(Clone, Copy, Debug)]
pub(super) enum TokenLayout {
    Heads { kv_heads: usize, head_dim: usize },
    Latent { latent_dim: usize, rope_dim: usize },
}

#[derive(Clone, Copy, Debug)]
enum Size {
    Blocks(usize),
    Bytes(usize),
}

/// What a config comes to in one dtype.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    pub blocks: usize,
    pub block_bytes: usize,
    pub states: usize,
    pub state_bytes: usize,
}

fn invalid(problem: impl std::fmt::Display) -> CacheError {
    CacheError::Invalid(format!("CacheConfig: {problem}"))
}

impl CacheConfig {
    /// A key and a value for each KV head, in blocks of 16 tokens. This serves multi-head and
    /// multi-query attention too.
    pub fn gqa(layers: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            planes: layers,
            token: TokenLayout::Heads { kv_heads, head_dim },
            places: None,
            windows: [None].into(),
            source_groups: 0,
            block_size: 16,
            size: None,
            fp8_scales: None,
            state_shapes: Arc::default(),
            num_states: None,
            saves_states: true,
        }
    }

    /// For multi-head latent attention: only a token's latent and its rotary key, in blocks of 64
    /// tokens. DeepSeek's are 512 and 64 wide.
    pub fn mla(layers: usize, latent_dim: usize, rope_dim: usize) -> Self {
        let token = TokenLayout::Latent { latent_dim, rope_dim };
        Self { token, block_size: 64, ..Self::gqa(layers, 1, 1) }
    }

    /// For up to 4096 layers that may differ in their heads and their windows, in blocks of 16 tokens.
    /// A layer that reads another's cache needs no entry: see
    /// [`Step::attend_stored`](crate::Step::attend_stored).
    ///
    /// A block then holds some tokens of some layers, so a sequence takes several for each page. Size
    /// the pool with [`memory_budget`](Self::memory_budget), or from [`blocks_for`](Self::blocks_for).
    ///
    /// ```
    /// use candle_fused::{CacheConfig, CacheLayer, PagedKvCache};
    /// let (full, local) = (CacheLayer::gqa(1, 64), CacheLayer::gqa(2, 32).window(128));
    /// let config = CacheConfig::new(&[local, local, full])?;
    /// let blocks = config.blocks_for(4096, 1);
    /// assert!(blocks < 3 * 4096 / 16 / 2);
    /// let cache = PagedKvCache::new(config.num_blocks(blocks), candle_core::DType::F32, &candle_core::Device::Cpu)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(layers: &[CacheLayer]) -> Result<Self, CacheError> {
        let layout = place_layers(layers).map_err(invalid)?;
        Ok(Self {
            places: Some(layout.places.into()),
            windows: layout.windows.into(),
            source_groups: layout.source_groups,
            ..Self::gqa(layout.planes, 1, layout.plane_width)
        })
    }

    /// Sets the tokens in a block, to any number.
    #[must_use]
    pub fn block_size(self, tokens: usize) -> Self {
        Self { block_size: tokens, ..self }
    }

    /// Sizes the pool in blocks.
    #[must_use]
    pub fn num_blocks(self, blocks: usize) -> Self {
        Self { size: Some(Size::Blocks(blocks)), ..self }
    }

    /// Sizes the pool to as many blocks as fit in `bytes`.
    #[must_use]
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { size: Some(Size::Bytes(bytes)), ..self }
    }

    /// What each layer's keys and values are divided by, if the cache is FP8. By default they are not,
    /// and so saturate at 448. A latent layer takes the first for all of its columns.
    #[must_use]
    pub fn fp8_scales(self, of_layers: Vec<[f32; 2]>) -> Self {
        Self { fp8_scales: Some(of_layers), ..self }
    }

    /// Gives each sequence a recurrent state too: an f32 tensor of each of these shapes. See
    /// [`Step::states`](crate::Step::states).
    #[must_use]
    pub fn states(self, shapes: Vec<Vec<usize>>) -> Self {
        Self { state_shapes: shapes.into(), ..self }
    }

    /// Sets the slots for [states](Self::states), at least two. A sequence takes two during a step,
    /// and one between steps. By default they get half of the memory. They count against a
    /// [`memory_budget`](Self::memory_budget).
    #[must_use]
    pub fn num_states(self, slots: usize) -> Self {
        Self { num_states: Some(slots), ..self }
    }

    /// The memory that one block takes, over all of its layers.
    pub fn block_bytes(&self, dtype: DType) -> Result<usize, CacheError> {
        let Self { planes, token, block_size, .. } = *self;
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::F8E4M3) {
            let dtype = dtype.as_str();
            return Err(invalid(format!("dtype is {dtype}, expected f32, f16 or bf16, or f8e4m3")));
        }
        let (sizes, token_factors) = match token {
            TokenLayout::Heads { kv_heads, head_dim } => {
                ([kv_heads, head_dim], [2, kv_heads, head_dim])
            }
            TokenLayout::Latent { latent_dim, rope_dim } => {
                ([latent_dim, rope_dim], [1, 1, latent_dim.saturating_add(rope_dim)])
            }
        };
        let in_shape = |problem| {
            invalid(format!("{problem}, in {planes} layers of {token:?} in blocks of {block_size}"))
        };
        if sizes.contains(&0) || planes == 0 || block_size == 0 {
            return Err(in_shape("a size is zero"));
        }
        let mut factors = token_factors.into_iter().chain([planes, block_size]);
        let block_bytes = factors.try_fold(dtype.size_in_bytes(), usize::checked_mul);
        block_bytes.ok_or_else(|| in_shape("the size of a block overflows"))
    }

    /// The memory that one slot of [states](Self::states) takes.
    pub fn state_bytes(&self) -> Result<usize, CacheError> {
        self.state_shapes.iter().enumerate().try_fold(0usize, |total, (index, shape)| {
            let bytes = shape.iter().copied().try_fold(size_of::<f32>(), usize::checked_mul);
            let total = bytes.filter(|&bytes| bytes > 0).and_then(|bytes| total.checked_add(bytes));
            total.ok_or_else(|| {
                invalid(format!("state {index} has shape {shape:?}, which is empty or too large"))
            })
        })
    }

    /// The most blocks that a sequence holds on its way to `len` tokens, in steps of up to
    /// `step_tokens`.
    pub fn blocks_for(&self, len: usize, step_tokens: usize) -> usize {
        let block_size = self.block_size.max(1);
        let of_group = |window: &Option<usize>| {
            // A step sees this many keys, and the first may be the last of its block.
            let seen = window.map(|keys| (keys - 1).saturating_add(step_tokens.max(1)));
            seen.map_or(len, |seen| seen.saturating_add(block_size - 1).min(len))
                .div_ceil(block_size)
        };
        self.windows.iter().map(of_group).fold(0, usize::saturating_add)
    }

    /// The blocks that a [source](crate::PagedKvCache::store_source) of `len` tokens takes beside those.
    pub fn source_blocks_for(&self, len: usize) -> usize {
        len.div_ceil(self.block_size.max(1)).saturating_mul(self.source_groups)
    }

    pub(super) fn capacity(&self, dtype: DType) -> Result<Capacity, CacheError> {
        let (block_bytes, state_bytes) = (self.block_bytes(dtype)?, self.state_bytes()?);
        let size = self.size.ok_or_else(|| invalid("set num_blocks or memory_budget"))?;
        let usual_share = match size {
            Size::Blocks(blocks) => blocks.saturating_mul(block_bytes),
            Size::Bytes(budget) => budget / 2,
        };
        let states = usual_share.checked_div(state_bytes).map_or(0, |fitting| {
            self.num_states.unwrap_or(fitting.clamp(MIN_STATES, INDEX_LIMIT - 1))
        });
        let of_states =
            |problem| invalid(format!("{states} states of {state_bytes} bytes {problem}"));
        let is_allowed = state_bytes == 0 || (MIN_STATES..INDEX_LIMIT).contains(&states);
        let taken = states.checked_mul(state_bytes).filter(|_| is_allowed);
        let blocks = match (taken.ok_or_else(|| of_states("are fewer than 2, or too many"))?, size)
        {
            (_, Size::Blocks(blocks)) => blocks,
            (taken @ 1.., Size::Bytes(budget)) if taken >= budget => {
                return Err(of_states("leave none of the budget for blocks"));
            }
            (taken, Size::Bytes(budget)) => (budget - taken) / block_bytes,
        };
        if blocks == 0 {
            return Err(invalid(format!("there is no room for one block of {block_bytes} bytes")));
        }
        if blocks.saturating_mul(self.block_size) >= INDEX_LIMIT
            || blocks.checked_mul(block_bytes).is_none()
        {
            return Err(invalid(format!(
                "a pool of {blocks} blocks is too large; it holds under {INDEX_LIMIT} tokens"
            )));
        }
        Ok(Capacity { blocks, block_bytes, states, state_bytes })
    }
}
