//! What one layer is made of.

use super::{Config, check_factors, check_sizes};
use crate::models::blocks::FeedForwardConfig;
use crate::models::blocks::attention::AttentionConfig;
use crate::models::blocks::delta_net::DeltaNetConfig;
use crate::models::blocks::latent::LatentConfig;
use crate::models::blocks::mixture::MixtureConfig;
use candle_core::{Result, bail};

#[derive(Clone, Debug)]
pub struct LayerConfig {
    pub mixer: MixerConfig,
    pub mlp: MlpConfig,
    pub norms: Norms,
}

/// What carries earlier tokens into a layer. It also says what the layer keeps in the cache.
#[derive(Clone, Debug)]
pub enum MixerConfig {
    Attention(AttentionConfig),
    Latent(AttentionConfig, LatentConfig),
    DeltaNet(DeltaNetConfig),
}

/// What follows the mixer, for each token alone.
#[derive(Clone, Debug)]
pub enum MlpConfig {
    Dense(FeedForwardConfig),
    Mixture(MixtureConfig),
    /// Side by side, as in Gemma 4.
    Both(FeedForwardConfig, MixtureConfig),
}

/// Where the mixer and the MLP have their norms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Norms {
    Before,
    /// Before, and on the output too, as in Gemma.
    Around,
}

impl LayerConfig {
    pub fn attention(&self) -> Option<&AttentionConfig> {
        match &self.mixer {
            MixerConfig::Attention(attention) | MixerConfig::Latent(attention, _) => {
                Some(attention)
            }
            MixerConfig::DeltaNet(_) => None,
        }
    }

    pub fn mlps(&self) -> (Option<&FeedForwardConfig>, Option<&MixtureConfig>) {
        match &self.mlp {
            MlpConfig::Dense(dense) => (Some(dense), None),
            MlpConfig::Mixture(mixture) => (None, Some(mixture)),
            MlpConfig::Both(dense, mixture) => (Some(dense), Some(mixture)),
        }
    }

    pub(super) fn check(&self, model: &Config) -> Result<()> {
        let (dense, mixture) = self.mlps();
        check_sizes([(dense.map_or(1, |dense| dense.width), "intermediate size")])?;
        mixture.map_or(Ok(()), MixtureConfig::check)?;
        let attention = match &self.mixer {
            MixerConfig::Attention(attention) => attention,
            MixerConfig::Latent(attention, latent) => latent.check().map(|()| attention)?,
            MixerConfig::DeltaNet(delta_net) => return delta_net.check(),
        };
        let rope = model.rope_of(attention);
        let &AttentionConfig { heads, kv_heads, head_dim, scale, window, .. } = attention;
        check_sizes([
            (heads, "head count"),
            (kv_heads, "KV head count"),
            (head_dim, "head size"),
            (window.unwrap_or(1).min(1), "sliding window"),
        ])?;
        if !heads.is_multiple_of(kv_heads) {
            bail!("the model's {heads} heads are not a multiple of its {kv_heads} KV heads");
        }
        if rope.dim() > head_dim {
            bail!("RoPE rotates {} columns of heads that have {head_dim}", rope.dim());
        }
        check_factors([(scale.unwrap_or(1.), "attention scale")])
    }
}
