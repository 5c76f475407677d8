//! The decoder that every family runs on.
//!
//! There is no batch dimension and no mask. A step's tokens, from however many sequences, are the
//! rows of one matrix, and the step knows whose they are.

use super::blocks::Hidden;
use super::blocks::cache_plan::CachePlan;
use super::blocks::ends::Ends;
use super::blocks::layer_input::LayerInputs;
use super::blocks::rope::Rope;
use super::config::{Config, LayerConfig};
use super::drafters::{Drafter, DrafterFiles, Target, skip_prediction_head};
use super::layer::{Inputs, Layer};
use super::tensors::{Naming, Tensors};
use crate::engine::{Model, ModelInfo};
use crate::kernel::call::without_backtrace;
use crate::{Step, Weight};
use candle_core::{Error, Module, Result, Tensor};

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
    drafter: Option<Drafter>,
    pub(super) info: ModelInfo,
}

impl Decoder {
    /// For sequences of up to `context` tokens.
    pub(super) fn load(
        config: &Config,
        context: usize,
        drafter: DrafterFiles,
        from: &mut Tensors,
    ) -> Result<Self> {
        config.spell_names(from);
        let rope = |settings| Rope::new(settings, context, from.device);
        let (rope, local_rope) = (
            rope(&config.rope)?.with_sections(config.rope_sections)?,
            config.local_rope.as_ref().map(rope).transpose()?,
        );
        let (ends, mut cache) = (Ends::load(config, from)?, CachePlan::default());
        if let DrafterFiles::Assistant { config, .. } = &drafter {
            cache.least_window = config.kept_window();
        }
        let layers = config.layers.iter().enumerate().map(|(index, layer)| {
            Layer::load(config, layer, &format!("model.layers.{index}"), &mut cache, from)
        });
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
        let target = Target { ends: &ends, rope: &rope, local_rope: local_rope.as_ref() };
        let drafter = Drafter::load(drafter, (config, context, target), &mut cache, from).map_err(
            |error| {
                Error::Msg(format!(
                    "cannot load the model's drafter, which it can run without: {}",
                    without_backtrace(error)
                ))
            },
        )?;
        if config.prediction_attention.is_some() || from.naming == Naming::Gguf {
            skip_prediction_head(config.layers.len(), from);
        }

        let mut info =
            ModelInfo::new(cache.finish()?, config.vocab, context, from.dtype, from.device);
        info.rescaling = config.rope.rescaling();
        info.drafter = drafter.as_ref().map(|drafter| drafter.describe(config, from.device));
        let info = info.takes_embeddings(config.hidden).reports_hidden_states();
        Ok(Self { ends, layers, rope, local_rope, head_scales, layer_inputs, drafter, info })
    }
}

impl Model for Decoder {
    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        if let Some((drafter, pass)) = self.drafter.as_ref().zip(step.draft_pass()) {
            let target =
                Target { ends: &self.ends, rope: &self.rope, local_rope: self.local_rope.as_ref() };
            return drafter.draft(step, pass, target);
        }
        let (embedded, global) = (self.ends.embed(step)?, self.rope.for_step(step)?);
        let local = self.local_rope.as_ref().map(|rope| rope.for_step(step)).transpose()?;
        let of_step =
            |table: &Weight| table.embed(step.positions(), embedded.dtype())?.unsqueeze(2);
        let head_scales = self.head_scales.as_ref().map(of_step).transpose()?;
        let of_layers =
            self.layer_inputs.as_ref().map(|inputs| inputs.of(step, &embedded)).transpose()?;

        let spans = &step.spans()?;

        let mut hidden = Hidden::from(embedded.clone());
        for (index, layer) in self.layers.iter().enumerate() {
            let inputs = Inputs {
                step,
                rotation: local.as_ref().filter(|_| layer.is_local).unwrap_or(&global),
                spans,
                head_scales: head_scales.as_ref(),
                own_embedding: of_layers
                    .as_ref()
                    .map(|all| all.get_on_dim(1, index))
                    .transpose()?,
            };
            hidden = layer.add_to(hidden, inputs)?;
        }
        let hidden = hidden.settled()?;
        // The head comes first, so that it starts early behind the last layer.
        let logits = self.ends.logits(step, &hidden)?;
        if let Some(drafter) = &self.drafter {
            drafter.follow(step, [&embedded, &self.ends.norm()?.forward(&hidden)?], &global)?;
        }
        Ok(logits)
    }
}
