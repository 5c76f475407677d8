//! A layer's latent attention, from its norm to its residual.

use super::attention::AttentionConfig;
use super::cache_plan::CachePlan;
use super::rope::Rotation;
use super::{Hidden, Residual};
use crate::models::config::check_sizes;
use crate::models::shard::Output;
use crate::models::tensors::{Bias, NormConfig, Tensors};
use crate::{LatentAttention, Linear, RmsNorm, Step};
use candle_core::{Device, Module, Result, Tensor, bail};

/// A part of a name in `transformers`, and in GGUF. Newer GGUF files have `kv_b_proj` in two.
pub const GGUF_NAMES: [(&str, &str); 8] = [
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
];

/// Latent attention's sizes. The head size in the layer's `AttentionConfig` is that of a query,
/// `plain + rotated`.
#[derive(Clone, Debug)]
pub struct LatentConfig {
    /// The width that queries pass through, if they do.
    pub query_rank: Option<usize>,
    pub latent: usize,
    pub plain: usize,
    pub rotated: usize,
    pub value: usize,
    pub norm: NormConfig,
}

impl LatentConfig {
    pub fn check(&self) -> Result<()> {
        check_sizes([
            (self.query_rank.unwrap_or(1), "queries' rank"),
            (self.latent, "latent size"),
            (self.plain, "keys' head size without RoPE"),
            (self.value, "values' head size"),
        ])
    }
}

#[derive(Debug)]
pub struct Latent {
    /// The queries or their first stage, and then the latent and the rotary key.
    input: Linear,
    widen_query: Option<Linear>,
    query_columns: usize,
    head_dim: usize,
    core: LatentAttention,
    output: Output,
    residual: Residual,
    cache_layer: usize,
}

impl Latent {
    pub fn add_to(&self, hidden: Hidden, step: &Step, rotation: &Rotation) -> Result<Hidden<'_>> {
        let Rotation::ByPosition(rope) = rotation else {
            bail!("internal error: a latent's RoPE was rescaled")
        };
        let (both, state) = hidden.through(&self.input, Linear::forward_norm_add)?;
        let ((tokens, columns), first) = (both.dims2()?, both.narrow(1, 0, self.query_columns)?);
        let query =
            self.widen_query.iter().try_fold(first, |query, layer| layer.forward(&query))?;
        let query = query.reshape((tokens, (), self.head_dim))?;
        let compressed = both.narrow(1, self.query_columns, columns - self.query_columns)?;
        let attended = self.core.attend(step, self.cache_layer, &query, &compressed, rope)?;
        self.residual.add(&self.output, &attended, state)
    }

    pub fn load(
        (config, attention): (&LatentConfig, &AttentionConfig),
        prefix: &str,
        (norm, residual): (RmsNorm, Residual),
        cache: &mut CachePlan,
        from: &mut Tensors,
    ) -> Result<Self> {
        let &LatentConfig { query_rank, latent, plain, rotated, value, .. } = config;
        let &AttentionConfig { heads, head_dim, scale, qkv_bias, output_bias, .. } = attention;
        let (hidden, name) =
            (norm.weight().elem_count(), |module: &str| format!("{prefix}.{module}"));
        let own = from.shard.heads(heads);
        let (first, query_rows, bias) = match query_rank {
            Some(rank) => (name("q_a_proj"), rank.into(), qkv_bias),
            None => (name("q_proj"), own.times(head_dim), Bias::No),
        };
        let parts = vec![
            from.rows(&first, &query_rows, hidden, bias)?,
            from.rows(&name("kv_a_proj_with_mqa"), &(latent + rotated).into(), hidden, qkv_bias)?,
        ];
        let widen_query = query_rank.map(|rank| {
            let norm = from.norm(&name("q_a_layernorm"), rank, config.norm)?;
            from.linear(&[(name("q_b_proj"), own.times(head_dim))], rank, Bias::No)
                .map(|layer| layer.with_norm(norm))
        });

        let is_whole = !from.has(&name("k_b_proj"));
        let mut read = |of: &str, dims: &[usize]| {
            from.dense(&name(&format!("{of}_b_proj.weight")), dims, from.dtype, &Device::Cpu)
        };
        let expand = match is_whole {
            true => read("kv", &[heads * (plain + value), latent])?.reshape((heads, (), latent))?,
            false => Tensor::cat(
                &[read("k", &[heads, latent, plain])?.t()?, read("v", &[heads, value, latent])?],
                1,
            )?,
        };
        let latent_norm = from.norm(&name("kv_a_layernorm"), latent, config.norm)?;
        let scale = scale.unwrap_or((head_dim as f64).powf(-0.5)) as f32;
        Ok(Self {
            input: from.stacked(parts)?.with_norm(norm),
            widen_query: widen_query.transpose()?,
            query_columns: query_rows.len(),
            head_dim,
            core: LatentAttention::new(
                &own.of(expand, 0)?.contiguous()?.to_device(from.device)?,
                plain,
                latent_norm,
                scale,
            )?,
            output: Output::load(&name("o_proj"), hidden, &own.times(value), output_bias, from)?,
            residual,
            cache_layer: cache.add_latent(latent, rotated),
        })
    }
}
