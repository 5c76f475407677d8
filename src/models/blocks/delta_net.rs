//! A layer's linear attention, from its norm to its residual.

use super::cache_plan::CachePlan;
use super::{Hidden, Residual};
use crate::kernel::call::Check;
use crate::kernel::call::recurrent::DeltaHeads;
use crate::models::config::check_sizes;
use crate::models::shard::{Output, Own};
use crate::models::tensors::{Bias, Naming, NormConfig, Tensors};
use crate::nn::recurrent::GatedDeltaNet;
use crate::{Linear, RmsNorm, Step};
use candle_core::{DType, Device, Result};

/// A part of a name in `transformers`, and in GGUF. Newer GGUF files have the two joined ones.
pub const GGUF_NAMES: [(&str, &str); 11] = [
    ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

#[derive(Clone, Debug)]
pub struct DeltaNetConfig {
    pub heads: DeltaHeads,
    pub taps: usize,
}

impl DeltaNetConfig {
    pub fn check(&self) -> Result<()> {
        check_sizes([(self.taps, "convolution's length")])?;
        self.heads.check(Check("the model's linear attention"))
    }
}

#[derive(Debug)]
pub struct DeltaNet {
    input: Linear,
    core: GatedDeltaNet,
    output: Output,
    residual: Residual,
    /// Its two states are the cache's from this one on.
    first_state: usize,
}

impl DeltaNet {
    pub fn add_to(&self, hidden: Hidden, step: &Step) -> Result<Hidden<'_>> {
        let (projected, state) = hidden.through(&self.input, Linear::forward_norm_add)?;
        let states = [step.states(self.first_state)?, step.states(self.first_state + 1)?];
        let mixed = self.core.forward(&projected, states, &step.recurrent_batch()?)?;
        self.residual.add(&self.output, &mixed, state)
    }

    pub fn load(
        &DeltaNetConfig { heads: sizes, taps }: &DeltaNetConfig,
        prefix: &str,
        (norm, residual): (RmsNorm, Residual),
        cache: &mut CachePlan,
        from: &mut Tensors,
    ) -> Result<Self> {
        let (hidden, device, is_gguf) =
            (norm.weight().elem_count(), from.device, from.naming == Naming::Gguf);
        let key_heads = from.shard.heads(sizes.key_heads);
        let heads = match sizes.heads / sizes.key_heads {
            each if sizes.tiled => key_heads.repeated(each),
            each => key_heads.times(each),
        };
        let values = heads.times(sizes.value_dim);
        let channels = key_heads.times(sizes.key_dim).repeated(2).then(&values);
        let name = |module: &str| format!("{prefix}.{module}");
        let mut projections = Vec::new();
        for pair @ [(first, upper), (second, lower)] in
            [[("qkv", &channels), ("z", &values)], [("b", &heads), ("a", &heads)]]
        {
            match name(&format!("in_proj_{first}_{second}")) {
                joined if from.has(&joined) => {
                    projections.push((joined, upper.clone().then(lower)))
                }
                _ => projections
                    .extend(pair.map(|(of, rows)| (name(&format!("in_proj_{of}")), rows.clone()))),
            }
        }

        let mut read = |module, own: &Own, rest: &[usize]| {
            own.of(
                from.dense(&name(module), &[&[own.all], rest].concat(), DType::F32, &Device::Cpu)?,
                0,
            )
        };
        let rest = if is_gguf { vec![taps] } else { vec![1, taps] };
        let conv_weight = read("conv1d.weight", &channels, &rest)?;
        let (dt_bias, a_log) = (read("dt_bias", &heads, &[])?, read("A_log", &heads, &[])?);
        // GGUF stores -exp(A_log).
        let a_log = if is_gguf { a_log.neg()?.log()? } else { a_log };
        let head_norm = NormConfig { eps: norm.eps(), unit_offset: false };
        let core = GatedDeltaNet::new(
            key_heads.len(),
            conv_weight.reshape(((), taps))?.to_device(device)?,
            a_log.to_device(device)?,
            dt_bias.to_device(device)?,
            from.norm(&name("norm"), sizes.value_dim, head_norm)?,
        )?;
        Ok(Self {
            first_state: cache.add_states(core.state_shapes()),
            input: from.linear(&projections, hidden, Bias::No)?.with_norm(norm),
            core: if sizes.tiled { core.with_tiled_heads() } else { core },
            output: Output::load(&name("out_proj"), hidden, &values, Bias::No, from)?,
            residual,
        })
    }
}
