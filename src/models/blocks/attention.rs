//! A layer's attention, from its norm to its residual.

use super::cache_plan::CachePlan;
use super::rope::Rotation;
use super::{Hidden, Residual};
use crate::models::layer::Inputs;
use crate::models::shard::{Output, Own};
use crate::models::tensors::{Bias, NormConfig, Tensors};
use crate::{AttentionOptions, CacheLayer, Linear, RmsNorm, Step, ops};
use candle_core::{DType, Module, Result, Tensor, bail};

#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// By default, one over the root of the head size.
    pub scale: Option<f64>,
    pub window: Option<usize>,
    pub qk_norm: bool,
    /// Whether each query head is followed by as many rows whose sigmoid gates its result.
    pub gated: bool,
    pub sinks: bool,
    pub values: Values,
    pub qkv_bias: Bias,
    pub output_bias: Bias,
    pub keeps: Keeps,
}

/// What a layer keeps in the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeps {
    AllTokens,
    /// Blocks that leave its sliding window are given back.
    Window,
    /// It has only queries, and reads the cache's layer of this number.
    SharedWith(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    Plain,
    /// Normalised, with no weight.
    Normed,
    /// The same, from the keys' projection.
    NormedKeys,
}

impl AttentionConfig {
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, bias: Bias) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            scale: None,
            window: None,
            qk_norm: false,
            gated: false,
            sinks: false,
            values: Values::Plain,
            qkv_bias: bias,
            output_bias: bias,
            keeps: Keeps::AllTokens,
        }
    }

    pub fn stores(&self) -> bool {
        !matches!(self.keeps, Keeps::SharedWith(_))
    }
}

#[derive(Debug)]
pub struct Attention {
    qkv: Linear,
    qk_norms: Option<(RmsNorm, RmsNorm)>,
    /// That of the values' norm, if they have one.
    value_eps: Option<f32>,
    cache_layer: usize,
    output: Output,
    residual: Residual,
    options: AttentionOptions,
    /// With this rank's heads.
    config: AttentionConfig,
}

impl Attention {
    pub fn add_to(&self, hidden: Hidden, inputs: &Inputs) -> Result<Hidden<'_>> {
        let (qkv, state) = hidden.through(&self.qkv, Linear::forward_norm_add)?;
        let qkv = qkv.reshape((state.dim(0)?, (), self.config.head_dim))?;
        let qkv = inputs.head_scales.map_or(Ok(qkv.clone()), |scales| qkv.broadcast_mul(scales))?;
        let AttentionConfig { heads, gated, .. } = self.config;
        let attended = if gated {
            let first_gate = qkv.dim(1)? - heads;
            let ungated = self.attend(&qkv.narrow(1, 0, first_gate)?, inputs)?;
            ops::sigmoid_mul(&qkv.narrow(1, first_gate, heads)?, &ungated)?
        } else {
            self.attend(&qkv, inputs)?
        };
        self.residual.add(&self.output, &attended.flatten_from(1)?, state)
    }

    fn attend(
        &self,
        qkv: &Tensor,
        &Inputs { step, rotation, spans, .. }: &Inputs,
    ) -> Result<Tensor> {
        let AttentionConfig { heads, kv_heads, .. } = self.config;
        let (cache_layer, stores) = (self.cache_layer, self.config.stores());
        if let Rotation::ByPosition(table) = rotation
            && stores
            && spans.is_empty()
            && self.value_eps.is_none()
        {
            let norms = self.qk_norms.as_ref().map(|(q, k)| (q, k));
            return step.attend_qkv(cache_layer, qkv, norms, table, &self.options);
        }
        // The op rotates keys too. Where there are none, one query head stands in.
        let k = if stores { qkv.narrow(1, heads, kv_heads)? } else { qkv.narrow(1, 0, 1)? };
        let (q, k) =
            rotation.apply(step, [&qkv.narrow(1, 0, heads)?, &k], self.qk_norms.as_ref())?;
        let causal = if stores {
            let v = qkv.narrow(1, qkv.dim(1)? - kv_heads, kv_heads)?;
            let v = self.value_eps.map_or(Ok(v.clone()), |eps| ops::rms_norm_no_weight(&v, eps))?;
            step.attend(cache_layer, &q, &k, &v, &self.options)?
        } else {
            step.attend_stored(cache_layer, &q, &self.options)?
        };
        match spans {
            [] => Ok(causal),
            _ => step.attend_within(spans, cache_layer, [&q, &causal], &self.options),
        }
    }

    /// For a layer with plain values.
    pub fn keys_and_values(&self) -> Result<KeysAndValues> {
        let AttentionConfig { heads, kv_heads, head_dim, .. } = self.config;
        let projection = self.qkv.rows(heads * head_dim..(heads + 2 * kv_heads) * head_dim)?;
        Ok(KeysAndValues {
            projection,
            key_norm: self.qk_norms.as_ref().map(|(_, of_keys)| of_keys.clone()),
            kv_heads,
            cache_layer: self.cache_layer,
        })
    }

    pub fn load(
        config: &AttentionConfig,
        prefix: &str,
        (norm, residual): (RmsNorm, Residual),
        head_norm: NormConfig,
        cache: &mut CachePlan,
        from: &mut Tensors,
    ) -> Result<Self> {
        let (&AttentionConfig { head_dim, values, .. }, stores) = (config, config.stores());
        let [heads, kv_heads] = [config.heads, config.kv_heads].map(|all| from.shard.heads(all));
        let (hidden, q, kv) =
            (norm.weight().elem_count(), heads.times(head_dim), kv_heads.times(head_dim));
        let name = |module: &str| format!("{prefix}.{module}");
        let mut projections = Vec::from(
            [("q_proj", &q), ("k_proj", &kv), ("v_proj", &kv)]
                .map(|(module, rows)| (name(module), rows.clone())),
        );
        if from.has(&name("qkv_proj")) {
            projections = vec![(name("qkv_proj"), q.clone().then(&kv).then(&kv))];
        } else if !stores {
            // Older checkpoints have these in every layer, and `transformers` passes them over.
            ["k_proj", "v_proj", "k_norm"]
                .into_iter()
                .for_each(|module| from.skip_module(&name(module)));
            projections.truncate(1);
        } else if values == Values::NormedKeys {
            projections.truncate(2);
        }
        let qkv = match config.gated {
            true => with_gates_last(config, &projections, hidden, from)?,
            false => from.linear(&projections, hidden, config.qkv_bias)?,
        };
        let qkv = qkv.with_norm(norm);
        let output = Output::load(&name("o_proj"), hidden, &q, config.output_bias, from)?;

        let mut qk_norms = None;
        if config.qk_norm {
            let q = from.norm(&name("q_norm"), head_dim, head_norm)?;
            let k =
                if stores { from.norm(&name("k_norm"), head_dim, head_norm)? } else { q.clone() };
            qk_norms = Some((q, k));
        }
        let value_eps = (values != Values::Plain).then_some(head_norm.eps as f32);
        let mut cache_scale = |of: &str| {
            let names = [format!("{of}_scale"), format!("{of}_proj.{of}_scale"), "kv_scale".into()];
            from.cache_scale(names.map(|module| name(&module)))
        };
        let (scales, all) =
            ([cache_scale("k")?, cache_scale("v")?], CacheLayer::gqa(kv_heads.len(), head_dim));
        let cache_layer = match config.keeps {
            Keeps::AllTokens => cache.add_heads(all, scales),
            Keeps::Window => {
                let kept = config.window.map(|keys| keys.max(cache.least_window));
                cache.add_heads(all.window(kept), scales)
            }
            Keeps::SharedWith(layer) => layer,
        };
        let scale = config.scale.map_or((head_dim as f32).powf(-0.5), |scale| scale as f32);
        let options = AttentionOptions::new(scale).sliding_window(config.window);
        let sinks = config.sinks.then(|| {
            heads.of(from.dense(&name("sinks"), &[config.heads], DType::F32, from.device)?, 0)
        });
        Ok(Self {
            qkv,
            qk_norms,
            value_eps,
            cache_layer,
            output,
            residual,
            options: options.sinks(sinks.transpose()?),
            config: AttentionConfig {
                heads: heads.len(),
                kv_heads: kv_heads.len(),
                ..config.clone()
            },
        })
    }
}

/// The part of a layer that fills its cache, for tokens whose results nobody wants.
#[derive(Debug)]
pub struct KeysAndValues {
    projection: Linear,
    key_norm: Option<RmsNorm>,
    kv_heads: usize,
    cache_layer: usize,
}

impl KeysAndValues {
    pub fn store(&self, x: &Tensor, step: &Step, rotation: &Rotation) -> Result<()> {
        let both = self.projection.forward(x)?.reshape((x.dim(0)?, 2 * self.kv_heads, ()))?;
        let [k, v] = [0, self.kv_heads].map(|first| both.narrow(1, first, self.kv_heads));
        step.store_heads(self.cache_layer, [&k?, &v?], self.key_norm.as_ref(), rotation.rows(step))
    }
}

/// Q, K and V, and then the gates, which are stored among the queries.
fn with_gates_last(
    config: &AttentionConfig,
    projections: &[(String, Own)],
    hidden: usize,
    from: &mut Tensors,
) -> Result<Linear> {
    let [(both, width), others @ ..] = projections else { bail!("internal error: no queries") };
    let (weight, bias) = from.rows(both, &width.times(2), hidden, config.qkv_bias)?;
    let [queries, gates] = weight.deinterleave(config.head_dim)?;
    let bias_of = |which| {
        let half = |bias: &Tensor| {
            bias.reshape(((), 2, config.head_dim))?.get_on_dim(1, which)?.flatten_all()
        };
        bias.as_ref().map(half).transpose()
    };
    let mut parts = vec![(queries, bias_of(0)?)];
    for (module, rows) in others {
        parts.push(from.rows(module, rows, hidden, config.qkv_bias)?);
    }
    parts.push((gates, bias_of(1)?));
    from.stacked(parts)
}
