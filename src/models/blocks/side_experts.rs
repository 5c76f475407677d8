//! Gemma 4's experts, which stand beside the dense MLP. Each of the two has a norm on both sides, and
//! their sum has one more.

use super::Hidden;
use super::mixture::MixtureConfig;
use crate::models::config::Config;
use crate::models::shard::Sum;
use crate::models::tensors::Tensors;
use crate::nn::experts::{Experts, Router};
use crate::{Linear, RmsNorm};
use candle_core::{DType, Device, Module, Result, Tensor};

#[derive(Debug)]
pub struct SideExperts {
    logits: Linear,
    router: Router,
    norms: [RmsNorm; 2],
    experts: Experts,
    sum: Sum,
    joint_norm: RmsNorm,
}

impl SideExperts {
    /// `hidden` has the dense MLP's output still to be added.
    pub fn add_to<'a>(&'a self, hidden: Hidden<'a>) -> Result<Hidden<'a>> {
        hidden.joined(&self.joint_norm, |state| self.forward(state))
    }

    fn forward(&self, state: &Tensor) -> Result<Tensor> {
        let routing = self.router.route(&self.logits.forward(state)?)?;
        let part = self.experts.forward_routed(&self.norms[0].forward(state)?, &routing)?;
        self.sum.of(part)?.apply(&self.norms[1])
    }

    pub fn load(
        config: &MixtureConfig,
        model: &Config,
        prefix: &str,
        from: &mut Tensors,
    ) -> Result<Self> {
        let (hidden, name) = (model.hidden, |module: &str| format!("{prefix}.{module}"));
        let (logits, router) = config.load_router(&name("mlp"), hidden, from)?;
        let scale = from.dense(&name("mlp.router.scale"), &[hidden], DType::F32, &Device::Cpu)?;
        let scale =
            (scale / (hidden as f64).sqrt())?.to_dtype(from.dtype)?.to_device(from.device)?;
        let scales = from.dense(
            &name("mlp.router.per_expert_scale"),
            &[config.count],
            DType::F32,
            from.device,
        )?;
        let mut norm = |of: &str, n: &str| {
            from.norm(&name(&format!("{of}_feedforward_layernorm{n}")), hidden, model.norm)
        };
        Ok(Self {
            logits: logits.with_norm(RmsNorm::new(scale, model.norm.eps)),
            router: router.expert_scales(scales),
            norms: [norm("pre", "_2")?, norm("post", "_2")?],
            joint_norm: norm("post", "")?,
            experts: config.load(&name("mlp"), hidden, from)?,
            sum: from.shard.sum(),
        })
    }
}
