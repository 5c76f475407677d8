//! A model's two ends: the embedding, and the head with the final norm.

use crate::models::config::{Config, Scales};
use crate::models::tensors::Tensors;
use crate::{Embedding, Linear, RmsNorm, Step, Weight, ops};
use candle_core::{Context, Module, Result, Tensor};

fn scaled(x: Tensor, scale: f64) -> Result<Tensor> {
    if scale == 1. { Ok(x) } else { x * scale }
}

#[derive(Debug)]
pub struct Ends {
    embedding: Embedding,
    /// Only the rank that samples has these. The head applies the norm itself.
    head: Option<(Linear, RmsNorm)>,
    scales: Scales,
    logit_cap: Option<f64>,
}

impl Ends {
    pub fn embed(&self, step: &Step) -> Result<Tensor> {
        step.with_embeddings(&scaled(
            self.embedding.forward(step.token_ids()?)?,
            self.scales.embedding,
        )?)
    }

    fn head(&self) -> Result<&(Linear, RmsNorm)> {
        self.head.as_ref().context("internal error: only the first rank has the head")
    }

    pub fn head_weight(&self) -> Result<&Weight> {
        self.head().map(|(head, _)| head.packed_weight())
    }

    pub fn norm(&self) -> Result<&RmsNorm> {
        self.head().map(|(_, norm)| norm)
    }

    pub fn logits(&self, step: &Step, hidden: &Tensor) -> Result<Tensor> {
        let Some((head, norm)) = &self.head else { return step.last_tokens(hidden) };
        step.report_hidden_states(|| norm.forward(hidden))?;
        if !step.wants_logits() {
            return Ok(hidden.clone());
        }
        let logits = scaled(head.forward(&step.last_tokens(hidden)?)?, self.scales.logits)?;
        self.logit_cap.map_or(Ok(logits.clone()), |cap| ops::soft_cap(&logits, cap as f32))
    }

    pub fn load(config: &Config, from: &mut Tensors) -> Result<Self> {
        let &Config { vocab, hidden, norm, tied_head, head_bias, scales, logit_cap, .. } = config;
        let [input, output] = ["model.embed_tokens", "lm_head"];
        let only_head = tied_head && from.has(output) && !from.has(input);
        let embedding = from.matrix(if only_head { output } else { input }, [vocab, hidden])?;
        let mut head = None;
        if from.shard.is_first() {
            let weight = match tied_head && !from.has(output) {
                true => embedding.clone(),
                false => from.matrix(output, [vocab, hidden])?,
            };
            let layer = Linear::new(weight, from.bias(output, vocab, head_bias)?);
            let norm = from.norm("model.norm", hidden, norm)?;
            head = Some((layer.with_norm(norm.clone()), norm));
        } else {
            [output, "model.norm"].into_iter().for_each(|module| from.skip_module(module));
        }
        Ok(Self {
            embedding: Embedding::from_weight(embedding, from.dtype),
            head,
            scales,
            logit_cap,
        })
    }
}
