//! Gemma 4's per-layer embeddings: each layer gets a further input of its own for every token.

use super::{Hidden, Residual};
use crate::models::config::Config;
use crate::models::shard::Output;
use crate::models::tensors::{Bias, Tensors};
use crate::ops::activation::gated;
use crate::{Activation, Embedding, Linear, RmsNorm, Step};
use candle_core::{Module, Result, Tensor};

#[derive(Debug)]
pub struct LayerInputs {
    embedding: Embedding,
    projection: Linear,
    norm: RmsNorm,
}

impl LayerInputs {
    pub fn load(model: &Config, from: &mut Tensors) -> Result<Self> {
        let all = model.layers.len() * model.layer_input;
        let embedding = from.matrix("model.embed_tokens_per_layer", [model.vocab, all])?;
        Ok(Self {
            embedding: Embedding::from_weight(embedding, from.dtype),
            projection: Linear::new(
                from.matrix("model.per_layer_model_projection", [all, model.hidden])?,
                None,
            ),
            norm: from.norm("model.per_layer_projection_norm", model.layer_input, model.norm)?,
        })
    }

    /// `[tokens, layers, width]`.
    pub fn of(&self, step: &Step, embedded: &Tensor) -> Result<Tensor> {
        let ((tokens, hidden), width) = (embedded.dims2()?, self.norm.weight().elem_count());
        let looked_up = (self.embedding.forward(step.token_ids()?)? * (width as f64).sqrt())?;
        let projected = (self.projection.forward(embedded)? / (hidden as f64).sqrt())?;
        let projected = self.norm.forward(&projected.reshape((tokens, (), width))?)?;
        (projected + looked_up.reshape((tokens, (), width))?)? * std::f64::consts::FRAC_1_SQRT_2
    }
}

/// Gates a layer's own input by the hidden state, and adds it to that.
#[derive(Debug)]
pub struct InputGate {
    gate: Linear,
    activation: Activation,
    projection: Output,
    residual: Residual,
}

impl InputGate {
    pub fn load(
        model: &Config,
        prefix: &str,
        activation: Activation,
        from: &mut Tensors,
    ) -> Result<Self> {
        let (&Config { hidden, layer_input: width, norm, .. }, name) =
            (model, |module| format!("{prefix}.{module}"));
        let projection =
            from.linear(&[(name("per_layer_projection"), hidden.into())], width, Bias::No)?;
        Ok(Self {
            gate: from.linear(&[(name("per_layer_input_gate"), width.into())], hidden, Bias::No)?,
            activation,
            projection: projection.into(),
            residual: Residual::Normed(from.norm(
                &name("post_per_layer_input_norm"),
                hidden,
                norm,
            )?),
        })
    }

    pub fn add_to(&self, hidden: Hidden, input: &Tensor) -> Result<Hidden<'_>> {
        let (gate, state) = hidden.through(&self.gate, Linear::forward_norm_add)?;
        self.residual.add(
            &self.projection,
            &gated(self.activation.function(), &gate, input)?,
            state,
        )
    }
}
