//! The decoder that Gemma 3 and Gemma 4 share: a norm on both sides of each block, and local and
//! global layers, each with their own RoPE and their own group in the cache.

use crate::models::blocks::attention::{Attention, AttentionConfig};
use crate::models::blocks::mixture::{self, MixtureConfig};
use crate::models::blocks::rope::{Rope, RopeSettings};
use crate::models::blocks::{Ends, FeedForward, FeedForwardConfig, Hidden, Residual};
use crate::models::config::{Config, check_layer};
use crate::models::share::{Output, Sum};
use crate::models::tensors::{Bias, Naming, Tensors};
use crate::models::{Blueprint, Network};
use crate::nn::experts::{Experts, Router};
use crate::{Activation, CacheConfig, CacheLayer, Embedding, Linear, RmsNorm, Step, ops};
use candle_core::{DType, Device, Module, Result, Tensor, bail};

/// A part of a name in `transformers`, and in GGUF.
const GGUF_NAMES: [(&str, &str); 11] = [
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
];

#[derive(Debug)]
pub struct GemmaConfig {
    /// What all layers share. Its RoPE is that of the global ones.
    pub common: Config,
    pub layers: Vec<(AttentionConfig, FeedForwardConfig)>,
    pub local_rope: RopeSettings,
    pub soft_cap: Option<f64>,
    /// The width of the embedding that each layer gets of its own, or 0.
    pub layer_input: usize,
}

impl GemmaConfig {
    /// With every layer as `common` has it, but for its window.
    pub fn new(mut common: Config, local_rope: RopeSettings) -> Self {
        common.attention.qk_norm = true;
        common.scales.embedding = (common.hidden as f64).sqrt();
        let layers = common
            .attention_of_layers()
            .map(|attention| (attention, common.feed_forward.clone()))
            .collect();
        Self { common, layers, local_rope, soft_cap: None, layer_input: 0 }
    }
}

impl Blueprint for GemmaConfig {
    fn common(&self) -> &Config {
        &self.common
    }

    fn check(&self) -> Result<()> {
        for (attention, feed_forward) in &self.layers {
            let rope =
                if attention.window.is_some() { &self.local_rope } else { &self.common.rope };
            if rope.rescaling().is_some() {
                bail!("Gemma with dynamic RoPE or LongRoPE is not supported");
            }
            check_layer(attention, feed_forward, rope)?;
        }
        match self.soft_cap {
            Some(cap) if !(cap > 0. && cap.is_finite()) => bail!("the logits' soft cap is {cap}"),
            _ if self.layer_input >= 1 << 16 => {
                bail!("each layer's own input has {} columns", self.layer_input)
            }
            _ => self.common.check_common(),
        }
    }

    fn attention(&self) -> Vec<AttentionConfig> {
        self.layers.iter().map(|(attention, _)| attention.clone()).collect()
    }

    fn overflows_f16(&self) -> bool {
        true
    }

    fn load(&self, context: usize, from: &mut Tensors) -> Result<Box<dyn Network>> {
        let (common, hidden) = (&self.common, self.common.hidden);
        match from.naming {
            Naming::Gguf => from.rename_first(&GGUF_NAMES),
            Naming::Transformers => from.enter_text_model(),
        }
        common.mixture.iter().for_each(|_| mixture::spell(from));
        let rope = |settings| Rope::new(settings, context, from.device);
        let ropes = [rope(&common.rope)?, rope(&self.local_rope)?];

        let ends = Ends::load(common, from)?;
        let layers = (0..self.layers.len()).map(|index| Layer::load(self, index, from));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let mut layer_inputs = None;
        if self.layer_input > 0 {
            let all = self.layers.len() * self.layer_input;
            let embedding = from.matrix("model.embed_tokens_per_layer", [common.vocab, all])?;
            layer_inputs = Some(LayerInputs {
                embedding: Embedding::from_weight(embedding, from.dtype),
                projection: Linear::new(
                    from.matrix("model.per_layer_model_projection", [all, hidden])?,
                ),
                norm: from.norm(
                    "model.per_layer_projection_norm",
                    self.layer_input,
                    common.norm,
                )?,
            });
        }
        let stored = self.layers.iter().filter(|(attention, _)| attention.stores);
        let stored = stored.map(|(a, _)| {
            CacheLayer::gqa(from.share.heads(a.kv_heads).len(), a.head_dim).window(a.window)
        });
        let storing =
            layers.iter().zip(&self.layers).filter(|(_, (attention, _))| attention.stores);
        let scales = storing.map(|(layer, _)| layer.attention.cache_scales).collect();
        let cache = CacheConfig::new(&stored.collect::<Vec<_>>())?.fp8_scales(scales);
        Ok(Box::new(Gemma { ends, layer_inputs, layers, ropes, soft_cap: self.soft_cap, cache }))
    }
}

#[derive(Debug)]
struct Gemma {
    ends: Ends,
    layer_inputs: Option<LayerInputs>,
    layers: Vec<Layer>,
    /// Global, then local.
    ropes: [Rope; 2],
    soft_cap: Option<f64>,
    cache: CacheConfig,
}

impl Network for Gemma {
    fn cache(&self) -> CacheConfig {
        self.cache.clone()
    }

    fn forward(&self, step: &Step) -> Result<Tensor> {
        let embedded = self.ends.embed(step)?;
        let own_inputs =
            self.layer_inputs.as_ref().map(|inputs| inputs.of(step, &embedded)).transpose()?;
        let mut hidden = Hidden::from(embedded);
        for (index, layer) in self.layers.iter().enumerate() {
            let rotation = self.ropes[usize::from(layer.is_local)].for_step(step)?;
            hidden = layer
                .feed_forward
                .add_to(layer.attention.add_to(hidden, step, &rotation, None)?)?;
            if let Some(mixture) = &layer.mixture {
                hidden = hidden.joined(&mixture.joint_norm, |state| mixture.forward(state))?;
            }
            if let Some((mixer, inputs)) = layer.mixer.as_ref().zip(own_inputs.as_ref()) {
                hidden = mixer.add_to(hidden, &inputs.get_on_dim(1, index)?)?;
            }
            if layer.scale != 1. {
                hidden = (hidden.settled()? * layer.scale)?.into();
            }
        }
        let logits = self.ends.logits(step, &hidden.settled()?)?;
        match self.soft_cap {
            Some(cap) => ops::soft_cap(&logits, cap as f32),
            None => Ok(logits),
        }
    }
}

/// Gemma 4's per-layer embeddings.
#[derive(Debug)]
struct LayerInputs {
    embedding: Embedding,
    projection: Linear,
    norm: RmsNorm,
}

impl LayerInputs {
    /// `[tokens, layers, width]`.
    fn of(&self, step: &Step, embedded: &Tensor) -> Result<Tensor> {
        let ((tokens, hidden), width) = (embedded.dims2()?, self.norm.weight().elem_count());
        let looked_up = (self.embedding.forward(step.token_ids()?)? * (width as f64).sqrt())?;
        let projected = (self.projection.forward(embedded)? / (hidden as f64).sqrt())?;
        let projected = self.norm.forward(&projected.reshape((tokens, (), width))?)?;
        (projected + looked_up.reshape((tokens, (), width))?)? * std::f64::consts::FRAC_1_SQRT_2
    }
}

/// Gates a layer's own input by the hidden state, and adds it to that.
#[derive(Debug)]
struct Mixer {
    gate: Linear,
    activation: Activation,
    projection: Output,
    residual: Residual,
}

impl Mixer {
    fn add_to(&self, hidden: Hidden, input: &Tensor) -> Result<Hidden<'_>> {
        let gated = match self.activation {
            Activation::Silu => ops::silu_mul,
            Activation::GeluTanh => ops::gelu_mul,
            Activation::GeluErf => ops::gelu_erf_mul,
        };
        let (gate, state) = hidden.through(&self.gate, Linear::forward_norm_add)?;
        self.residual.add(&self.projection, &gated(&gate, input)?, state)
    }
}

/// Gemma 4's experts, which stand beside the feed-forward block. Each has a norm on both sides, and
/// their sum has one more.
#[derive(Debug)]
struct Mixture {
    logits: Linear,
    router: Router,
    norms: [RmsNorm; 2],
    experts: Experts,
    sum: Sum,
    joint_norm: RmsNorm,
}

impl Mixture {
    fn forward(&self, state: &Tensor) -> Result<Tensor> {
        let routing = self.router.route(&self.logits.forward(state)?)?;
        let part = self.experts.forward_routed(&self.norms[0].forward(state)?, &routing)?;
        self.sum.of(part)?.apply(&self.norms[1])
    }

    fn load(
        config: &MixtureConfig,
        common: &Config,
        prefix: &str,
        from: &mut Tensors,
    ) -> Result<Self> {
        let (hidden, name) = (common.hidden, |module: &str| format!("{prefix}.{module}"));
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
            from.norm(&name(&format!("{of}_feedforward_layernorm{n}")), hidden, common.norm)
        };
        Ok(Self {
            logits: logits.with_norm(RmsNorm::new(scale, common.norm.eps)),
            router: router.expert_scales(scales),
            norms: [norm("pre", "_2")?, norm("post", "_2")?],
            joint_norm: norm("post", "")?,
            experts: config.load(&name("mlp"), hidden, common.feed_forward.activation, from)?,
            sum: from.share.sum(),
        })
    }
}

#[derive(Debug)]
struct Layer {
    attention: Attention,
    is_local: bool,
    feed_forward: FeedForward,
    mixture: Option<Mixture>,
    mixer: Option<Mixer>,
    scale: f64,
}

impl Layer {
    fn load(config: &GemmaConfig, index: usize, from: &mut Tensors) -> Result<Self> {
        let ((attention, feed_forward), &Config { hidden, norm, .. }) =
            (&config.layers[index], &config.common);
        let name = |module: &str| format!("model.layers.{index}.{module}");
        let mut around = |before, after| {
            let before = from.norm(&name(before), hidden, norm)?;
            Result::Ok((before, Residual::Normed(from.norm(&name(after), hidden, norm)?)))
        };
        let first = around("input_layernorm", "post_attention_layernorm")?;
        let mixture = config.common.mixture.as_ref();
        let after =
            mixture.map_or("post_feedforward_layernorm", |_| "post_feedforward_layernorm_1");
        let second = around("pre_feedforward_layernorm", after)?;
        let mixture = mixture
            .map(|own| Mixture::load(own, &config.common, &format!("model.layers.{index}"), from));
        let mut mixer = None;
        if let width @ 1.. = config.layer_input {
            mixer = Some(Mixer {
                gate: from.linear(
                    &[(name("per_layer_input_gate"), width.into())],
                    hidden,
                    Bias::No,
                )?,
                activation: feed_forward.activation,
                projection: from
                    .linear(&[(name("per_layer_projection"), hidden.into())], width, Bias::No)?
                    .into(),
                residual: Residual::Normed(from.norm(
                    &name("post_per_layer_input_norm"),
                    hidden,
                    norm,
                )?),
            });
        }
        Ok(Self {
            attention: Attention::load(attention, &name("self_attn"), first, norm, from)?,
            is_local: attention.window.is_some(),
            feed_forward: FeedForward::load(feed_forward, &name("mlp"), second, from)?,
            mixture: mixture.transpose()?,
            mixer,
            scale: from.scalar(&name("layer_scalar"))?.unwrap_or(1.),
        })
    }
}
