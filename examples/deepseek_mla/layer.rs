//! One DeepSeek-V2 attention layer, whose cache holds only a latent and a rotary key for each token.

use candle_core::{Module, Result, Tensor};
use candle_fused::{
    AttentionOptions, CacheConfig, Linear, RmsNorm, RopeConfig, RopeTable, Step, Weight, ops,
};
use candle_nn::VarBuilder;

/// The part of a query or key that is rotated, and the part that isn't.
pub const ROPE: usize = 64;
pub const PLAIN: usize = 128;
pub const VALUE: usize = 128;
pub const LATENT: usize = 512;

pub struct LatentAttention {
    query: Linear,
    compress: Linear,
    latent_norm: RmsNorm,
    /// From a latent to each head's key and value.
    expand: Linear,
    /// The same matrix by heads: `[heads, PLAIN, LATENT]` and `[heads, LATENT, VALUE]`.
    key_weights: Tensor,
    value_weights: Tensor,
    output: Linear,
    rope: RopeTable,
    heads: usize,
    scale: f32,
}

/// `[tokens, heads, a]` times `[heads, a, b]`.
fn per_head(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    x.transpose(0, 1)?.contiguous()?.matmul(weights)?.transpose(0, 1)
}

impl LatentAttention {
    pub fn load(hidden: usize, heads: usize, positions: usize, vb: VarBuilder) -> Result<Self> {
        let weight = |name, shape: (usize, usize)| vb.pp(name).get(shape, "weight");
        let linear = |weight| Weight::dense(weight).map(Linear::new);
        let expand = weight("kv_b_proj", (heads * (PLAIN + VALUE), LATENT))?;
        let by_head = expand.reshape((heads, PLAIN + VALUE, LATENT))?;
        Ok(Self {
            query: linear(weight("q_proj", (heads * (PLAIN + ROPE), hidden))?)?,
            compress: linear(weight("kv_a_proj_with_mqa", (LATENT + ROPE, hidden))?)?,
            latent_norm: candle_fused::rms_norm(LATENT, 1e-6, vb.pp("kv_a_layernorm"))?,
            expand: linear(expand)?,
            key_weights: by_head.narrow(1, 0, PLAIN)?.contiguous()?,
            value_weights: by_head.narrow(1, PLAIN, VALUE)?.t()?.contiguous()?,
            output: linear(weight("o_proj", (hidden, heads * VALUE))?)?,
            rope: RopeTable::new(
                &RopeConfig::new(ROPE, 1e4).interleaved().trailing(),
                positions,
                vb.device(),
            )?,
            heads,
            scale: ((PLAIN + ROPE) as f32).powf(-0.5),
        })
    }

    pub fn cache() -> CacheConfig {
        CacheConfig::mla(1, LATENT, ROPE)
    }

    /// Stores the step's tokens, and returns their queries, latents and rotary keys.
    fn project(&self, x: &Tensor, step: &Step) -> Result<(Tensor, Tensor, Tensor)> {
        let query = self.query.forward(x)?.reshape(((), self.heads, PLAIN + ROPE))?;
        let compressed = self.compress.forward(x)?;
        let latent = self.latent_norm.forward(&compressed.narrow(1, 0, LATENT)?)?;
        let rope_key = compressed.narrow(1, LATENT, ROPE)?.unsqueeze(1)?;
        let (query, rope_key) = ops::qk_rope(&query, &rope_key, &self.rope, step.positions())?;
        step.store_latent(0, &latent, &rope_key.squeeze(1)?)?;
        Ok((query, latent, rope_key))
    }

    /// For a step that is one sequence's start. With many queries, expanding K and V is cheaper.
    pub fn prefill(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let (query, latent, rope_key) = self.project(x, step)?;
        let expanded = self.expand.forward(&latent)?.reshape(((), self.heads, PLAIN + VALUE))?;
        let shared = rope_key.broadcast_as((x.dim(0)?, self.heads, ROPE))?;
        let key = Tensor::cat(&[expanded.narrow(2, 0, PLAIN)?, shared], 2)?.contiguous()?;
        let value = expanded.narrow(2, PLAIN, VALUE)?;
        let [q, k, v] = [query, key, value].map(|t| t.transpose(0, 1)?.unsqueeze(0));
        let attended = ops::sdpa(&q?, &k?, &v?, None, true, self.scale, 1.)?;
        self.output.forward(&attended.squeeze(0)?.transpose(0, 1)?.flatten_from(1)?)
    }

    /// For any step. The expansion is absorbed into the queries and the results, so attention reads
    /// the latents as they are.
    pub fn decode(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let (query, ..) = self.project(x, step)?;
        let absorbed = per_head(&query.narrow(2, 0, PLAIN)?, &self.key_weights)?;
        let query = Tensor::cat(&[absorbed, query.narrow(2, PLAIN, ROPE)?], 2)?.contiguous()?;
        let latents = step.attend_latent(0, &query, &AttentionOptions::new(self.scale))?;
        self.output.forward(&per_head(&latents, &self.value_weights)?.flatten_from(1)?)
    }
}
