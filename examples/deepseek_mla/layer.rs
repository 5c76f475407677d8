//! One DeepSeek-V2 attention layer, whose cache holds only a latent and a rotary key for each token.

use candle_core::{Module, Result, Tensor};
use candle_fused::{
    CacheConfig, LatentAttention, Linear, RopeConfig, RopeTable, Step, linear_no_bias,
};
use candle_nn::VarBuilder;

/// The part of a query or key that is rotated, and the part that isn't.
pub const ROPE: usize = 64;
pub const PLAIN: usize = 128;
pub const VALUE: usize = 128;
pub const LATENT: usize = 512;

pub struct Layer {
    query: Linear,
    compress: Linear,
    attention: LatentAttention,
    output: Linear,
    rope: RopeTable,
}

impl Layer {
    pub fn load(hidden: usize, heads: usize, positions: usize, vb: VarBuilder) -> Result<Self> {
        let expand = vb.get((heads * (PLAIN + VALUE), LATENT), "kv_b_proj.weight")?;
        let norm = candle_fused::rms_norm(LATENT, 1e-6, vb.pp("kv_a_layernorm"))?;
        let (rope, scale) = (
            RopeConfig::new(ROPE, 1e4).interleaved().trailing(),
            ((PLAIN + ROPE) as f32).powf(-0.5),
        );
        Ok(Self {
            query: linear_no_bias(hidden, heads * (PLAIN + ROPE), vb.pp("q_proj"))?,
            compress: linear_no_bias(hidden, LATENT + ROPE, vb.pp("kv_a_proj_with_mqa"))?,
            attention: LatentAttention::new(
                &expand.reshape((heads, (), LATENT))?,
                PLAIN,
                norm,
                scale,
            )?,
            output: linear_no_bias(heads * VALUE, hidden, vb.pp("o_proj"))?,
            rope: RopeTable::new(&rope, positions, vb.device())?,
        })
    }

    pub fn cache() -> CacheConfig {
        CacheConfig::mla(1, LATENT, ROPE)
    }

    pub fn forward(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let query = self.query.forward(x)?.reshape((x.dim(0)?, (), PLAIN + ROPE))?;
        self.attention
            .attend(step, 0, &query, &self.compress.forward(x)?, &self.rope)?
            .apply(&self.output)
    }
}
