//! A layer's mixture of experts, in the many ways that files spell one.

use super::Hidden;
use crate::kernel::call::Check;
use crate::models::config::check_sizes;
use crate::models::shard::{Own, Sum};
use crate::models::tensors::{Bias, Naming, Tensors};
use crate::nn::experts::{Experts, Router};
use crate::{Activation, GatedLinear, Linear, RmsNorm, Weight};
use candle_core::{DType, Device, Module, Result, Tensor, bail};

type Renames = &'static [(&'static str, &'static str)];

/// A part of a name here, and in GGUF.
const GGUF_NAMES: Renames = &[
    ("mlp.experts.gate_proj_bias", "ffn_gate_exps.bias"),
    ("mlp.experts.up_proj_bias", "ffn_up_exps.bias"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.router.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.router.per_expert_scale", "ffn_down_exps.scale"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

/// A part of a stored name, and what follows from it. `transformers` takes older spellings too.
const FOLDER_NAMES: [(&str, Renames); 7] = [
    (".gate.weight", &[("mlp.router", "mlp.gate")]),
    (".shared_experts.", &[("shared_expert.", "shared_experts.")]),
    (".w1.", &[("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")]),
    (
        ".input_linear.",
        &[
            ("experts.gate_up_proj", "input_linear.weight"),
            ("experts.down_proj", "output_linear.weight"),
            ("router.", "router.layer."),
        ],
    ),
    (".block_sparse_moe.", &[("mlp.", "block_sparse_moe.")]),
    (
        ".router.proj.",
        &[
            ("mlp.router.weight", "router.proj.weight"),
            ("mlp.router", "router"),
            ("mlp.experts", "experts"),
        ],
    ),
    (".moe.experts.", &[(".experts.", ".moe.experts.")]),
];

pub fn spell(from: &mut Tensors) {
    let shown = FOLDER_NAMES.iter().filter(|(sign, _)| from.mentions(sign));
    let renames: Vec<_> = shown.flat_map(|(_, renames)| *renames).copied().collect();
    from.rename_first(if from.naming == Naming::Gguf { GGUF_NAMES } else { &renames });
}

#[derive(Clone, Debug)]
pub struct MixtureConfig {
    pub count: usize,
    pub width: usize,
    pub router: Router,
    pub selection_bias: Bias,
    /// Whether the experts are gpt-oss's, with biases and a clamped SwiGLU.
    pub clamped: bool,
    /// Of the shared expert, or 0.
    pub shared_width: usize,
    pub shared_gate: bool,
    pub activation: Activation,
}

impl MixtureConfig {
    /// With the softmax over the chosen experts as their weights.
    pub fn new(count: usize, choices: usize, width: usize) -> Self {
        let router = Router::softmax(choices).renormalized(true);
        let (clamped, shared_width, shared_gate) = Default::default();
        Self {
            count,
            width,
            router,
            selection_bias: Bias::No,
            clamped,
            shared_width,
            shared_gate,
            activation: Activation::Silu,
        }
    }

    pub fn check(&self) -> Result<()> {
        check_sizes([
            (self.width, "experts' width"),
            (self.shared_width.max(1), "shared expert's width"),
        ])?;
        self.router.check(Check("the model's experts"), self.count)
    }

    /// The gate's, up's and down's.
    fn weights(&self, prefix: &str, hidden: usize, from: &mut Tensors) -> Result<[Weight; 3]> {
        let (&Self { count, width, .. }, name) = (self, |of: &str| format!("{prefix}.{of}_proj"));
        let (own, all) = (&from.shard.columns(width), &Own::from(hidden));
        let parts = [("gate", [own, all]), ("up", [own, all]), ("down", [all, own])];
        let [gate, up, down] = match (from.stores(&name("gate_up")), from.stores(&name("gate"))) {
            (true, _) if self.clamped && from.naming == Naming::Transformers => {
                // These are transposed, and the columns of gate and up alternate.
                let mut read = |of, dims: [usize; 2]| {
                    from.dense(&name(of), &[count, dims[0], dims[1]], from.dtype, &Device::Cpu)
                };
                let ([gate, up], down) = (
                    deinterleave(&read("gate_up", [hidden, 2 * width])?)?,
                    read("down", [width, hidden])?,
                );
                [(gate, 2), (up, 2), (down, 1)].map(|(stored, dim)| {
                    let rows = own.of(stored, dim)?.t()?.contiguous()?.flatten_to(1)?;
                    from.rounded(prefix, |_, dtype, device| {
                        Weight::dense(rows.to_dtype(dtype)?.to_device(device)?)
                    })
                })
            }
            (true, _) => {
                let [gate, up] = from
                    .parts(&name("gate_up"), count, [&own.repeated(2), all])?
                    .deinterleave(own.len())?;
                [Ok(gate), Ok(up), from.parts(&name("down"), count, [all, own])]
            }
            (_, stacked) if stacked || from.naming == Naming::Gguf => {
                parts.map(|(of, shape)| from.parts(&name(of), count, shape))
            }
            _ => parts.map(|(of, shape)| {
                let each = (0..count).map(|expert| name(&format!("{expert}.{of}")));
                from.each_part(&Vec::from_iter(each), shape)
            }),
        };
        Ok([gate?, up?, only_own(down?, own, prefix)?])
    }

    fn biases(&self, prefix: &str, hidden: usize, from: &mut Tensors) -> Result<[Tensor; 3]> {
        let (dtype, is_gguf) = (from.dtype, from.naming == Naming::Gguf);
        let mut read = |of: &str, len| {
            from.dense(&format!("{prefix}.{of}_proj_bias"), &[self.count, len], dtype, &Device::Cpu)
        };
        let [gate, up] = match is_gguf {
            true => [read("gate", self.width)?, read("up", self.width)?],
            false => deinterleave(&read("gate_up", 2 * self.width)?)?,
        };
        let (down, own) = (read("down", hidden)?, from.shard.columns(self.width));
        let down = if from.shard.is_first() { down } else { down.zeros_like()? };
        let [gate, up, down] =
            [own.of(gate, 1)?, own.of(up, 1)?, down].map(|bias| bias.to_device(from.device));
        Ok([gate?, up?, down?])
    }

    /// The layer, without its router.
    pub fn load(&self, prefix: &str, hidden: usize, from: &mut Tensors) -> Result<Experts> {
        let name = |module: &str| format!("{prefix}.{module}");
        let activation = self.activation;
        let [gate, up, down] = self.weights(&name("experts"), hidden, from)?;
        let mut experts = Experts::new(self.count, gate, up, down)?.with_activation(activation);
        if self.clamped {
            let [gate, up, down] = self.biases(&name("experts"), hidden, from)?;
            experts = experts.with_biases(gate, up, down).with_clamped_swiglu(1.702, 7.);
        }
        if let width @ 1.. = self.shared_width {
            let (own, all) = (&from.shard.columns(width), &Own::from(hidden));
            let mut part = |of, shape| from.part(&name(&format!("shared_expert.{of}_proj")), shape);
            let gate_up = GatedLinear::new(part("gate", [own, all])?, part("up", [own, all])?)?;
            let down = Linear::new(only_own(part("down", [all, own])?, own, prefix)?, None);
            let gate = self
                .shared_gate
                .then(|| never_quantized(&name("shared_expert_gate"), [1, hidden], from));
            experts =
                experts.with_shared(gate_up.with_activation(activation), down, gate.transpose()?);
        }
        Ok(experts)
    }

    pub fn load_router(
        &self,
        prefix: &str,
        hidden: usize,
        from: &mut Tensors,
    ) -> Result<(Linear, Router)> {
        let (module, count) = (format!("{prefix}.router"), self.count);
        let logits = never_quantized(&module, [count, hidden], from)?;
        let logits = logits.with_bias(from.bias(&module, count, self.clamped.into())?);
        let name = format!("{module}.e_score_correction_bias");
        let biased = self.selection_bias == Bias::Yes
            || self.selection_bias == Bias::IfStored && from.stores(&name);
        let bias = biased.then(|| from.dense(&name, &[count], DType::F32, from.device));
        Ok((logits, self.router.clone().selection_bias(bias.transpose()?)))
    }
}

fn only_own(down: Weight, own: &Own, prefix: &str) -> Result<Weight> {
    if down.shape()[1] != own.len() {
        bail!(
            "{prefix} cannot be split among ranks: its groups have their columns all over (act-order)"
        );
    }
    Ok(down)
}

/// The even columns of a tensor on the CPU, and the odd ones.
fn deinterleave(both: &Tensor) -> Result<[Tensor; 2]> {
    let last = both.rank();
    let pairs =
        both.reshape([&both.dims()[..last - 1], &[both.dims()[last - 1] / 2, 2]].concat())?;
    Ok([pairs.get_on_dim(last, 0)?.contiguous()?, pairs.get_on_dim(last, 1)?.contiguous()?])
}

/// A router is small, and its errors choose other experts.
fn never_quantized(module: &str, shape: [usize; 2], from: &mut Tensors) -> Result<Linear> {
    Weight::dense(from.dense(&format!("{module}.weight"), &shape, from.dtype, from.device)?)
        .map(|weight| Linear::new(weight, None))
}

/// From its norm to its residual.
#[derive(Debug)]
pub struct Mixture {
    experts: Experts,
    sum: Sum,
}

impl Mixture {
    /// The block's output is multiplied by `residual_scale`.
    pub fn load(
        config: &MixtureConfig,
        prefix: &str,
        norm: RmsNorm,
        residual_scale: f64,
        from: &mut Tensors,
    ) -> Result<Self> {
        if config.shared_width > 0 && residual_scale != 1. {
            bail!("a shared expert together with a scale on the residuals is not supported");
        }
        let hidden = norm.weight().elem_count();
        let (logits, router) = config.load_router(prefix, hidden, from)?;
        let scale = router.scale * residual_scale as f32;
        let experts = config.load(prefix, hidden, from)?.with_router(logits, router.scale(scale));
        Ok(Self { experts: experts.with_norm(norm), sum: from.shard.sum() })
    }

    pub fn add_to(&self, hidden: Hidden) -> Result<Hidden<'_>> {
        let state = hidden.settled()?;
        let x = &state;
        let block = |state: Option<&Tensor>| match state {
            Some(state) => self.experts.forward_residual(x, state),
            None => self.experts.forward(x),
        };
        self.sum.onto(&state, block).map(Hidden::from)
    }
}
