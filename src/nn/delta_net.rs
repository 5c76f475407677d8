//! The part of a Gated DeltaNet layer that lies between its two projections.

use crate::kernel::call::Check;
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::recurrent::{
    ConvCall, DeltaCall, DeltaHeads, GateWeights, RecurrentBatch,
};
use crate::ops::{self, recurrent};
use candle_core::{Module, Result, Tensor};
use tracing::trace_span;

const CHECK: Check = Check("GatedDeltaNet");
/// This avoids `Tensor::unfold`, which computes its count in f32.
const MAX_CHANNELS: usize = 1 << 24;

/// What Qwen3.5's linear attention does between its projections: the
/// [convolution](crate::recurrent::causal_conv_silu), the gates, the
/// [rule](crate::recurrent::gated_delta_rule), and a gated RMSNorm.
///
/// On CUDA, all of that is one launch in a [`Step`](crate::Step) with up to eight tokens of each sequence.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// use candle_fused::{CacheConfig, PagedKvCache, RmsNorm, recurrent::GatedDeltaNet};
/// let random = |dims: &[usize]| Tensor::randn(0f32, 1., dims, &Device::Cpu);
/// // One key head and two value heads, all of 8.
/// let norm = RmsNorm::new(random(&[8])?, 1e-6);
/// let layer = GatedDeltaNet::new(1, random(&[32, 4])?, random(&[2])?, random(&[2])?, norm)?;
///
/// let layout = CacheConfig::gqa(1, 1, 8).states(layer.state_shapes().into());
/// let mut cache = PagedKvCache::new(layout.memory_budget(1 << 20), DType::F32, &Device::Cpu)?;
/// let seq = cache.add_sequence();
/// let step = cache.begin_step(&[(seq, 20)])?;
/// let projected = random(&[20, 32 + 16 + 2 + 2])?;
/// let y = layer.forward(&projected, [step.states(0)?, step.states(1)?], &step.recurrent_batch()?)?;
/// step.commit();
/// assert_eq!(y.dims(), [20, 16]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatedDeltaNet {
    heads: DeltaHeads,
    conv_weight: Tensor,
    gates: GateWeights,
    norm: RmsNorm,
}

impl GatedDeltaNet {
    /// `conv_weight` is `[channels, taps]`, over the columns of Q, K and V. `a_log` and `dt_bias` have
    /// an element for each value head, and the norm one for each of a head's columns. All but the norm
    /// may be in f32.
    pub fn new(
        key_heads: usize,
        conv_weight: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        norm: RmsNorm,
    ) -> Result<Self> {
        ConvCall::check_weight(CHECK, &conv_weight)?;
        let [heads] = CHECK.dims("a_log", &a_log, "[heads]")?;
        CHECK.shape("dt_bias", &dt_bias, &[heads])?;
        let [value_dim] = CHECK.dims("the norm's weight", norm.weight(), "[value_dim]")?;
        let channels = conv_weight.dims()[0];
        let few = format_args!("less than {MAX_CHANNELS}");
        CHECK.that(channels < MAX_CHANNELS, "the number of channels", channels, few)?;
        let key_columns = channels.saturating_sub(heads.saturating_mul(value_dim)) / 2;
        let key_dim = key_columns / key_heads.max(1);
        let heads = DeltaHeads { key_heads, key_dim, heads, value_dim, tiled: false };
        heads.check(CHECK)?;
        let expected = format_args!("those of Q, K and V, as in {}", heads.channels());
        CHECK.that(channels == heads.channels(), "the number of channels", channels, expected)?;
        Ok(Self { heads, conv_weight, gates: GateWeights { a_log, dt_bias }, norm })
    }

    /// Gives value head `h` the key head `h % key_heads`, as GGUF files have it. By default
    /// neighbours share one.
    #[must_use]
    pub fn with_tiled_heads(self) -> Self {
        Self { heads: DeltaHeads { tiled: true, ..self.heads }, ..self }
    }

    /// The shapes of one sequence's states: the convolution's, and the rule's.
    pub fn state_shapes(&self) -> [Vec<usize>; 2] {
        let taps = self.conv_weight.dims()[1];
        [vec![taps - 1, self.heads.channels()], self.heads.state_shape().into()]
    }

    /// `projected` has a row for each token: Q, K, V, the norm's gate `z`, and the heads' gates `b`
    /// and `a`. `states` has a slot of each of [the shapes](Self::state_shapes) for every sequence.
    /// The result is `[tokens, heads * value_dim]`.
    pub fn forward(
        &self,
        projected: &Tensor,
        [conv_states, states]: [&Tensor; 2],
        batch: &RecurrentBatch,
    ) -> Result<Tensor> {
        let _span = trace_span!("gated_delta_net").entered();
        let DeltaHeads { key_heads, key_dim, heads, value_dim, .. } = self.heads;
        let (channels, values) = (self.heads.channels(), heads * value_dim);
        let [tokens, _] = CHECK.dims("projected", projected, "[tokens, columns]")?;
        CHECK.shape("projected", projected, &[tokens, channels + values + 2 * heads])?;
        let in_heads =
            |x: &Tensor, first, count, dim| x.narrow(1, first, count * dim)?.unfold(1, dim, dim);
        let split = |x: &Tensor| {
            let key_like = |first| in_heads(x, first, key_heads, key_dim);
            Result::Ok([
                key_like(0)?,
                key_like(key_heads * key_dim)?,
                in_heads(x, channels - values, heads, value_dim)?,
            ])
        };
        let gate = in_heads(projected, channels, heads, value_dim)?;
        let [b, a] = [0, heads].map(|first| projected.narrow(1, channels + values + first, heads));
        let (b, a, raw) = (b?, a?, split(projected)?);

        // Everything is checked before either state is written.
        let x = projected.narrow(1, 0, channels)?;
        let conv = ConvCall::new(CHECK, &x, &self.conv_weight, conv_states, batch)?;
        let rule = DeltaCall::new(CHECK, raw.each_ref(), [&a, &b], states, batch)?;
        let rule = rule.in_layer(&self.gates, self.heads)?;
        self.norm.check(CHECK, "the norm's weight", &gate)?;
        CHECK.that(
            conv.slots == rule.slots,
            "the rule's number of slots",
            rule.slots,
            conv.slots,
        )?;

        #[cfg(feature = "cuda")]
        let rule = {
            let surroundings = Some(crate::kernel::call::recurrent::Surroundings {
                conv: &conv,
                norm: &self.norm,
                gate: &gate,
            });
            let whole = DeltaCall { surroundings, ..rule };
            if crate::kernel::cuda::recurrent::takes_whole_layer(&whole) {
                return recurrent::delta_rule(&whole)?.reshape((tokens, values));
            }
            DeltaCall { surroundings: None, ..whole }
        };
        let qkv = split(&recurrent::convolve(&conv)?)?;
        let y = recurrent::delta_rule(&DeltaCall { qkv: qkv.each_ref(), ..rule })?;
        ops::silu_mul(&gate, &self.norm.forward(&y)?)?.reshape((tokens, values))
    }
}
