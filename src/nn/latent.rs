//! Multi-head latent attention, between its projections.

use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::rope_table::RopeTable;
use crate::kernel::call::{Check, invariance};
use crate::{AttentionOptions, Step, ops};
use candle_core::{DType, Module, Result, Tensor};
use tracing::trace_span;

const CHECK: Check = Check("LatentAttention");

/// DeepSeek's attention, whose [cache](crate::CacheConfig::mla) holds only a latent and a rotary key for
/// each token. A head's query has a *plain* part, followed by one that is rotated.
#[derive(Clone, Debug)]
pub struct LatentAttention {
    /// `[heads, plain, latent]` and `[heads, value, latent]`.
    key_weights: Tensor,
    value_weights: Tensor,
    norm: RmsNorm,
    options: AttentionOptions,
}

/// Contiguous, and on the CPU at least in f32, as candle's product has no bf16 there. Weights that are
/// both already are not copied.
fn for_products(weights: &Tensor) -> Result<Tensor> {
    let is_narrow = weights.device().is_cpu() && weights.dtype() != DType::F64;
    weights.to_dtype(if is_narrow { DType::F32 } else { weights.dtype() })?.contiguous()
}

/// `[tokens, heads, a]` times `[heads, a, b]`.
fn per_head(x: &Tensor, weights: &Tensor, invariant: bool) -> Result<Tensor> {
    // The order of candle's sums depends on the number of tokens.
    if invariant && x.dim(0)? > 1 {
        let each = (0..x.dim(0)?).map(|token| per_head(&x.narrow(0, token, 1)?, weights, true));
        return Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0);
    }
    let by_head = x.transpose(0, 1)?.to_dtype(weights.dtype())?.contiguous()?;
    by_head.matmul(weights)?.to_dtype(x.dtype())?.transpose(0, 1)
}

impl LatentAttention {
    /// `expand` is `[heads, plain + value, latent]`, and makes each head's key and value of a latent:
    /// DeepSeek's `kv_b_proj`. `norm` is the latent's, and `scale` multiplies the scores.
    pub fn new(expand: &Tensor, plain: usize, norm: RmsNorm, scale: f32) -> Result<Self> {
        let [_, both, _] = CHECK.dims("expand", expand, "[heads, plain + value, latent]")?;
        CHECK.float("expand", expand)?;
        CHECK.that(
            (1..both).contains(&plain),
            "plain",
            plain,
            format_args!("some of a head's {both} rows"),
        )?;
        norm.check(CHECK, "the norm's weight", expand)?;
        // A variable stays a view, which follows its updates.
        let part = |first, rows| {
            let view = expand.narrow(1, first, rows)?;
            if view.track_op() { Ok(view) } else { for_products(&view) }
        };
        Ok(Self {
            key_weights: part(0, plain)?,
            value_weights: part(plain, both - plain)?,
            norm,
            options: AttentionOptions::new(scale),
        })
    }

    /// Attends with these, whose scale takes the place of the one that it was made with.
    #[must_use]
    pub fn with_options(self, options: AttentionOptions) -> Self {
        Self { options, ..self }
    }

    /// Stores the step's tokens in `layer`, and attends.
    ///
    /// `query` is `[tokens, heads, plain + rotated]`, and `compressed` is `[tokens, latent + rotated]`.
    /// `rope` must turn the [trailing](crate::RopeConfig::trailing) columns. The result is
    /// `[tokens, heads * value]`.
    pub fn attend(
        &self,
        step: &Step,
        layer: usize,
        query: &Tensor,
        compressed: &Tensor,
        rope: &RopeTable,
    ) -> Result<Tensor> {
        let _span = trace_span!("latent_attention").entered();
        let ((heads, plain, width), rotated) = (self.key_weights.dims3()?, rope.dim());
        let tokens = step.positions().elem_count();
        CHECK.operand("the query", query, &[tokens, heads, plain + rotated], self.norm.weight())?;
        CHECK.operand("compressed", compressed, &[tokens, width + rotated], query)?;
        let turned = rope.columns(plain + rotated);
        CHECK.that(turned.start == plain, "what RoPE turns", turned, "the trailing columns")?;

        let latent = self.norm.forward(&compressed.narrow(1, 0, width)?)?;
        let rope_key = compressed.narrow(1, width, rotated)?.unsqueeze(1)?;
        let (query, rope_key) = ops::qk_rope(query, &rope_key, rope, step.positions())?;
        step.store_latent(layer, &latent, &rope_key.squeeze(1)?)?;
        let invariant = invariance::is_wanted();
        let attended = match tokens > 1 && step.is_one_beginning() && !invariant {
            true => self.expanded(&query, &latent, &rope_key)?,
            false => self.absorbed(step, layer, &query, invariant)?,
        };
        attended.flatten_from(1)
    }

    /// With many queries and no earlier keys, making every head's K and V is cheaper.
    fn expanded(&self, query: &Tensor, latent: &Tensor, rope_key: &Tensor) -> Result<Tensor> {
        let ((tokens, heads, _), dtype) = (query.dims3()?, query.dtype());
        let expand = |weights: &Tensor| {
            let weights = for_products(weights)?;
            let rows = latent.to_dtype(weights.dtype())?.matmul(&weights.flatten_to(1)?.t()?)?;
            rows.to_dtype(dtype)?.reshape((tokens, heads, ()))
        };
        let shared = rope_key.broadcast_as((tokens, heads, rope_key.dim(2)?))?;
        let key = Tensor::cat(&[expand(&self.key_weights)?, shared], 2)?.contiguous()?;
        let [q, k, v] =
            [query, &key, &expand(&self.value_weights)?].map(|t| t.transpose(0, 1)?.unsqueeze(0));
        ops::sdpa_with(&q?, &k?, &v?, None, true, &self.options)?.squeeze(0)?.transpose(0, 1)
    }

    /// The expansion is absorbed into the queries and the results, so attention reads the latents as
    /// they are.
    fn absorbed(
        &self,
        step: &Step,
        layer: usize,
        query: &Tensor,
        invariant: bool,
    ) -> Result<Tensor> {
        let plain = self.key_weights.dim(1)?;
        let absorbed =
            per_head(&query.narrow(2, 0, plain)?, &for_products(&self.key_weights)?, invariant)?;
        let query = Tensor::cat(&[absorbed, query.narrow(2, plain, query.dim(2)? - plain)?], 2)?;
        let latents = step.attend_latent(layer, &query.contiguous()?, &self.options)?;
        per_head(&latents, &for_products(&self.value_weights)?.t()?, invariant)
    }
}
