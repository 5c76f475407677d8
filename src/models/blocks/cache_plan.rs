//! What a model's layers keep in the cache, gathered as they load. Each method returns a layer's place.

use crate::{CacheConfig, CacheLayer};
use candle_core::Result;

#[derive(Default)]
pub struct CachePlan {
    heads: Vec<CacheLayer>,
    /// What the checkpoint asks an FP8 cache to divide each layer's keys and values by.
    scales: Vec<[f32; 2]>,
    /// The number of latent layers, and the width of their latents and of their rotary keys.
    latents: Option<[usize; 3]>,
    states: Vec<Vec<usize>>,
    /// Whether a layer's result depends on them. If not, only a drafter's proposals do.
    needs_states: bool,
    /// A layer with a window keeps at least so many keys, for a drafter.
    pub least_window: usize,
}

impl CachePlan {
    pub fn add_heads(&mut self, layer: CacheLayer, scales: [f32; 2]) -> usize {
        self.heads.push(layer);
        self.scales.push(scales);
        self.heads.len() - 1
    }

    /// A model's latent layers are all alike, and it then has no layer of heads.
    pub fn add_latent(&mut self, latent: usize, rotated: usize) -> usize {
        let [count, ..] = self.latents.get_or_insert([0, latent, rotated]);
        std::mem::replace(count, *count + 1)
    }

    pub fn add_states(&mut self, shapes: [Vec<usize>; 2]) -> usize {
        self.states.extend(shapes);
        self.needs_states = true;
        self.states.len() - 2
    }

    /// A drafter's state of one row.
    pub fn add_carry(&mut self, width: usize) -> usize {
        self.states.push(vec![1, width]);
        self.states.len() - 1
    }

    pub fn finish(self) -> Result<CacheConfig> {
        let mut config = match self.latents {
            Some([layers, latent, rotated]) => CacheConfig::mla(layers, latent, rotated),
            // Prefixes are found by their blocks, so there is a layer of them even if none attends.
            None if self.heads.is_empty() => CacheConfig::gqa(1, 1, 8),
            None => CacheConfig::new(&self.heads)?.fp8_scales(self.scales),
        };
        config.saves_states = self.needs_states;
        Ok(config.states(self.states))
    }
}
