//! Qwen3.5's head for multi-token prediction: one more layer, whose input at a position joins the token there and the
//! hidden state of the position before. So what it stores for a position depends on no later token.

use crate::cache::DraftPass;
use crate::models::blocks::attention::KeysAndValues;
use crate::models::blocks::cache_plan::CachePlan;
use crate::models::blocks::ends::Ends;
use crate::models::blocks::rope::{Rope, Rotation};
use crate::models::config::{Config, LayerConfig, MixerConfig};
use crate::models::layer::{Inputs, Layer};
use crate::models::tensors::{Bias, Naming, NormConfig, Tensors};
use crate::{Linear, RmsNorm, Step};
use candle_core::{Module, Result, Tensor};

/// A BPE vocabulary is in the order of its merges, so its first tokens are the common ones. The head scores only so many
/// of one that has at least twice as many.
const COMMON_TOKENS: usize = 1 << 16;
/// Where a folder may have the head.
const PREFIXES: [&str; 3] = ["mtp.", "model.mtp.", "language_model.mtp."];

#[derive(Debug)]
pub struct PredictionHead {
    /// Of the embedding, and of the hidden state.
    norms: [RmsNorm; 2],
    join: Linear,
    layer: Layer,
    keys_and_values: KeysAndValues,
    norm: RmsNorm,
    /// Both are views of the model's own head.
    logits: Linear,
    common_logits: Option<Linear>,
}

/// Marks a head as left out. In a GGUF file it has the layers from `first_layer` on.
pub fn skip_prediction_head(first_layer: usize, from: &mut Tensors) {
    match from.naming {
        Naming::Gguf => {
            let count = from.drafting_layers();
            from.skip_layers(first_layer..first_layer.saturating_add(count))
        }
        Naming::Transformers => {
            from.skip(|name| PREFIXES.iter().any(|start| name.starts_with(start)))
        }
    }
}

impl PredictionHead {
    /// `None` if the family has no such head, or the checkpoint has no tensor of one. In a GGUF file it is layer `number`.
    pub fn load(
        model: &Config,
        number: usize,
        ends: &Ends,
        cache: &mut CachePlan,
        from: &mut Tensors,
    ) -> Result<Option<Self>> {
        let Some((attention, last)) = model.prediction_attention.clone().zip(model.layers.last())
        else {
            return Ok(None);
        };
        let (layer, modules) = match from.naming {
            Naming::Gguf
                if from.drafting_layers() > 0 && from.has_prefix(&format!("blk.{number}.")) =>
            {
                let name = |module| format!("blk.{number}.nextn.{module}");
                (
                    format!("model.layers.{number}"),
                    ["enorm", "hnorm", "eh_proj", "shared_head_norm"].map(name),
                )
            }
            Naming::Transformers => {
                let Some(stored) = PREFIXES.iter().find(|start| from.has_prefix(start)) else {
                    return Ok(None);
                };
                from.rename_last(PREFIXES[0], stored);
                let modules = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"];
                ("mtp.layers.0".into(), modules.map(|module| format!("mtp.{module}")))
            }
            Naming::Gguf => return Ok(None),
        };
        // A GGUF file's norms have the 1 added already, and the model may be a folder all the same.
        let norm = NormConfig { unit_offset: from.naming == Naming::Transformers, ..model.norm };
        let (model, hidden) = (&Config { norm, ..model.clone() }, model.hidden);
        let [of_embedding, of_hidden, join, last_norm] = modules;
        let config = LayerConfig { mixer: MixerConfig::Attention(attention), ..last.clone() };
        let (logits, last_stored) =
            (ends.head_weight()?, from.has(&last_norm) || from.naming != Naming::Gguf);
        let norms = [from.norm(&of_embedding, hidden, norm)?, from.norm(&of_hidden, hidden, norm)?];
        let (join, layer) = (
            from.linear(&[(join, hidden.into())], 2 * hidden, Bias::No)?,
            Layer::load(model, &config, &layer, cache, from)?,
        );
        let common = (model.vocab >= 2 * COMMON_TOKENS).then(|| logits.rows(0..COMMON_TOKENS));
        let norm =
            if last_stored { from.norm(&last_norm, hidden, norm)? } else { ends.norm()?.clone() };
        let head = |rows| Linear::new(rows, None).with_norm(norm.clone());
        Ok(Some(Self {
            norms,
            join,
            keys_and_values: layer.attention()?.keys_and_values()?,
            layer,
            logits: head(logits.clone()),
            common_logits: common.transpose()?.map(head),
            norm,
        }))
    }

    pub fn common_tokens(&self) -> Option<usize> {
        self.common_logits.as_ref().map(|_| COMMON_TOKENS)
    }

    fn input(&self, [embedded, before]: [&Tensor; 2]) -> Result<Tensor> {
        let [of_embedding, of_hidden] = &self.norms;
        self.join.forward(&Tensor::cat(
            &[of_embedding.forward(embedded)?, of_hidden.forward(before)?],
            1,
        )?)
    }

    /// Later proposals need only the keys and values of the model's tokens.
    pub fn store(&self, step: &Step, inputs: [&Tensor; 2], rotation: &Rotation) -> Result<()> {
        self.keys_and_values.store(&self.input(inputs)?, step, rotation)
    }

    /// The hidden state for the next proposal, and the logits of this one.
    pub fn draft(
        &self,
        step: &Step,
        inputs: [&Tensor; 2],
        pass: DraftPass,
        rope: &Rope,
    ) -> Result<(Tensor, Tensor)> {
        let rotation = &rope.for_step(step)?;
        let around = Inputs::plain(step, rotation);
        let hidden = self.layer.add_to(self.input(inputs)?.into(), around)?.settled()?;
        let head = self.common_logits.as_ref().filter(|_| pass.is_narrow).unwrap_or(&self.logits);
        // The head applies the norm for itself, and so starts early behind the layer.
        let logits = head.forward(&hidden)?;
        Ok((self.norm.forward(&hidden)?, logits))
    }
}
