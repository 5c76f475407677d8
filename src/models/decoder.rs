//! The decoder that every family runs on.
//!
//! There is no batch dimension and no mask. A step's tokens, from however many sequences, are the
//! rows of one matrix, and the step knows whose they are.

use super::blocks::cache_plan::CachePlan;
use super::blocks::ends::Ends;
use super::blocks::layer_input::LayerInputs;
use super::blocks::rope::Rope;
use super::blocks::{Hidden, mixture};
use super::config::{Config, LayerConfig};
use super::layer::{Inputs, Layer};
use super::tensors::Tensors;
use crate::engine::{Model, ModelInfo};
use crate::{Step, Weight};
use candle_core::{Result, Tensor};

/// A [loaded](super::Pretrained::load) model, for an [`Engine`](crate::engine::Engine).
///
/// It takes embeddings as its first layer does, so with any scale applied already. Its hidden states are
/// those after the final norm.
#[derive(Debug)]
pub struct Decoder {
    ends: Ends,
    layers: Vec<Layer>,
    rope: Rope,
    local_rope: Option<Rope>,
    head_scales: Option<Weight>,
    layer_inputs: Option<LayerInputs>,
    pub(super) info: ModelInfo,
}

impl Decoder {
    /// For sequences of up to `context` tokens.
    pub(super) fn load(config: &Config, context: usize, from: &mut Tensors) -> Result<Self> {
        (config.spell)(from);
        if config.layers.iter().any(|layer| layer.mlps().1.is_some()) {
            mixture::spell(from);
        }
        let rope = |settings| Rope::new(settings, context, from.device);
        let (rope, local_rope) =
            (rope(&config.rope)?, config.local_rope.as_ref().map(rope).transpose()?);
        let (ends, mut cache) = (Ends::load(config, from)?, CachePlan::default());
        let layers =
            (0..config.layers.len()).map(|index| Layer::load(config, index, &mut cache, from));
        let layers = layers.collect::<Result<_>>()?;
        let layer_inputs =
            (config.layer_input > 0).then(|| LayerInputs::load(config, from)).transpose()?;
        let scaled = config.query_scale.zip(config.layers.iter().find_map(LayerConfig::attention));
        let head_scales = scaled.map_or(Ok(None), |(scale, attention)| {
            scale.table(
                context,
                [attention.heads, attention.kv_heads].map(|all| from.shard.heads(all).len()),
                from,
            )
        })?;

        let mut info =
            ModelInfo::new(cache.finish()?, config.vocab, context, from.dtype, from.device);
        info.rescaling = config.rope.rescaling();
        let info = info.takes_embeddings(config.hidden).reports_hidden_states();
        Ok(Self { ends, layers, rope, local_rope, head_scales, layer_inputs, info })
    }
}

impl Model for Decoder {
    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        let (embedded, global) = (self.ends.embed(step)?, self.rope.for_step(step)?);
        let local = self.local_rope.as_ref().map(|rope| rope.for_step(step)).transpose()?;
        let of_step =
            |table: &Weight| table.embed(step.positions(), embedded.dtype())?.unsqueeze(2);
        let head_scales = self.head_scales.as_ref().map(of_step).transpose()?;
        let of_layers =
            self.layer_inputs.as_ref().map(|inputs| inputs.of(step, &embedded)).transpose()?;

        let mut hidden = Hidden::from(embedded);
        for (index, layer) in self.layers.iter().enumerate() {
            let inputs = Inputs {
                step,
                rotation: local.as_ref().filter(|_| layer.is_local).unwrap_or(&global),
                head_scales: head_scales.as_ref(),
                own_embedding: of_layers
                    .as_ref()
                    .map(|all| all.get_on_dim(1, index))
                    .transpose()?,
            };
            hidden = layer.add_to(hidden, inputs)?;
        }
        self.ends.logits(step, &hidden.settled()?)
    }
}
