//! Ops that carry a state from token to token: the causal convolution and the gated delta rule.

use super::{Check, norm::RmsNorm};
use crate::kernel::abi::recurrent::{MAX_CONV_TAPS, MAX_KEY_DIM};
use crate::kernel::inputs::Few;
use candle_core::{DType, Result, Tensor};
use std::collections::HashMap;
use std::ops::Range;

/// What is added to the sum of squares of a query or a key, before its root divides it.
pub const L2_EPS: f64 = 1e-6;

/// Whose tokens a recurrent op is given, and where each sequence's state is.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentBatch<'a> {
    pub(crate) read_slots: &'a Tensor,
    pub(crate) write_slots: &'a Tensor,
    pub(crate) starts: Option<&'a Tensor>,
    /// The slot for the state after each token, so that a step of proposals can be kept in part. A sequence's last token
    /// has none, and neither has any token of a sequence that is long enough to go by chunks. Only a `Step` has these.
    pub(crate) token_slots: Option<&'a Tensor>,
    /// What `starts` says, if this is a `Step`'s. Then no slot is both read and written.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) step_lens: Option<&'a [usize]>,
}

/// One sequence of a batch, on the host, or its tokens up to one that has a slot of its own.
pub struct Member {
    pub tokens: Range<usize>,
    pub read: Option<usize>,
    pub write: Option<usize>,
}

impl<'a> RecurrentBatch<'a> {
    /// A batch with one token for each sequence. Both tensors are `[seqs]`.
    ///
    /// Sequence `s` goes on from the state in slot `read_slots[s]`, and leaves its new one in
    /// `write_slots[s]`, which may be the same slot. No other sequence may use that. A negative
    /// slot, or `u32::MAX`, is none: a new sequence reads none, and padding writes none.
    pub fn new(read_slots: &'a Tensor, write_slots: &'a Tensor) -> Self {
        Self { read_slots, write_slots, starts: None, token_slots: None, step_lens: None }
    }

    /// Gives sequence `s` the tokens `starts[s]..starts[s + 1]`, and at least one. `starts` is
    /// `[seqs + 1]`, and rises from 0 to the number of tokens.
    #[must_use]
    pub fn token_starts(self, starts: &'a Tensor) -> Self {
        Self { starts: Some(starts), ..self }
    }

    pub(crate) fn seqs(&self) -> usize {
        self.read_slots.elem_count()
    }

    fn tensors(&self) -> impl Iterator<Item = &'a Tensor> {
        [self.read_slots, self.write_slots].into_iter().chain(self.starts).chain(self.token_slots)
    }

    /// `x` has a row for each token.
    fn check(&self, check: Check, x: &Tensor) -> Result<()> {
        let tokens = check.countable("the number of tokens", &x.dims()[..1])?;
        let seqs = if self.starts.is_some() { self.seqs() } else { tokens };
        check.indices("read_slots", self.read_slots, &[seqs], x)?;
        check.indices("write_slots", self.write_slots, &[seqs], x)?;
        let fits = seqs <= tokens && (seqs > 0 || tokens == 0);
        check.that(fits, "the number of sequences", seqs, format_args!("1 to {tokens}"))?;
        self.starts.map_or(Ok(()), |starts| check.indices("token_starts", starts, &[seqs + 1], x))
    }

    /// The sequences, on the host. One with slots for its tokens comes as several, each of which goes on from the
    /// one before. `read` flattens an index tensor.
    pub(crate) fn members(
        &self,
        check: Check,
        [tokens, slots]: [usize; 2],
        read: impl Fn(&Tensor) -> Result<Vec<i64>>,
    ) -> Result<Vec<Member>> {
        let starts = self.starts.map_or_else(|| Ok((0..=tokens as i64).collect()), &read)?;
        let last = starts.len() - 1;
        for (at, &start) in starts.iter().enumerate() {
            let rises = if at == 0 { start == 0 } else { start > starts[at - 1] };
            if !rises || at == last && start != tokens as i64 {
                let expected = format_args!("a value that rises from 0 to {tokens}");
                return Err(check.mismatch(&format!("token_starts[{at}]"), start, expected));
            }
        }
        let slot = |name, seq, slot: i64| {
            let none = slot < 0 || slot == i64::from(u32::MAX);
            (!none).then(|| check.index(name, [seq], slot, slots)).transpose()
        };
        let (reads, writes) = (read(self.read_slots)?, read(self.write_slots)?);
        let member = |seq: usize| {
            Ok(Member {
                tokens: starts[seq] as usize..starts[seq + 1] as usize,
                read: slot("read_slots", seq, reads[seq])?,
                write: slot("write_slots", seq, writes[seq])?,
            })
        };
        let members = (0..last).map(member).collect::<Result<Vec<_>>>()?;

        let writers = members.iter().enumerate().filter_map(|(seq, m)| Some((m.write?, seq)));
        let writers: HashMap<usize, usize> = writers.collect();
        for (seq, member) in members.iter().enumerate() {
            for slot in member.read.into_iter().chain(member.write) {
                if let Some(writer) = writers.get(&slot).filter(|&&writer| writer != seq) {
                    let problem = format!("sequence {writer} writes slot {slot}, which {seq} uses");
                    return Err(check.error(problem));
                }
            }
        }
        let Some(token_slots) = self.token_slots.map(&read).transpose()? else {
            return Ok(members);
        };
        let mut pieces = Vec::new();
        for mut rest in members {
            let inner = rest.tokens.start..rest.tokens.end - 1;
            for (token, &own) in inner.clone().zip(&token_slots[inner]) {
                if let own @ Some(_) = slot("token_slots", token, own)? {
                    let tokens = rest.tokens.start..token + 1;
                    pieces.push(Member { tokens, read: rest.read, write: own });
                    (rest.tokens.start, rest.read) = (token + 1, own);
                }
            }
            pieces.push(rest);
        }
        Ok(pieces)
    }
}

/// Returns the number of slots.
fn check_states(
    check: Check,
    name: &str,
    all: &Tensor,
    one: &[usize],
    x: &Tensor,
) -> Result<usize> {
    if all.dims().get(1..) != Some(one) {
        return Err(check.bad_shape(name, all, format_args!("a {one:?} for each slot")));
    }
    let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    check.that(all.dtype() == dtype, &format!("{name}' dtype"), all.dtype(), dtype.as_str())?;
    check.device(name, all, x)?;
    check.countable("the number of slots", &all.dims()[..1])
}

/// Each channel's weighted sum over the latest tokens, or `silu` of that.
pub struct ConvCall<'a> {
    pub check: Check,
    /// `[tokens, channels]`.
    pub x: Tensor,
    /// `[channels, taps]`, the newest token's last.
    pub weight: &'a Tensor,
    /// `[slots, taps - 1, channels]`, the newest token last.
    pub states: &'a Tensor,
    pub batch: RecurrentBatch<'a>,
    pub slots: usize,
    pub taps: usize,
    pub has_silu: bool,
}

impl<'a> ConvCall<'a> {
    pub fn new(
        check: Check,
        x: &Tensor,
        weight: &'a Tensor,
        states: &'a Tensor,
        batch: &RecurrentBatch<'a>,
    ) -> Result<Self> {
        let [_, channels] = check.dims("x", x, "[tokens, channels]")?;
        check.float("x", x)?;
        check.countable("the number of channels", &[channels])?;
        let taps = Self::check_weight(check, weight)?;
        check.shape("the convolution's weight", weight, &[channels, taps])?;
        check.parameter("the convolution's weight", weight, x)?;
        let slots =
            check_states(check, "the convolution's states", states, &[taps - 1, channels], x)?;
        batch.check(check, x)?;
        Ok(Self { check, x: x.clone(), weight, states, batch: *batch, slots, taps, has_silu: true })
    }

    /// Returns the number of taps.
    pub fn check_weight(check: Check, weight: &Tensor) -> Result<usize> {
        let [_, taps] = check.dims("the convolution's weight", weight, "[channels, taps]")?;
        let fits = (2..=MAX_CONV_TAPS as usize).contains(&taps);
        check.that(fits, "the number of taps", taps, format_args!("2 to {MAX_CONV_TAPS}"))?;
        Ok(taps)
    }

    pub fn tensors(&self) -> Few<&Tensor> {
        [&self.x, self.weight].into_iter().chain(self.batch.tensors()).collect()
    }

    /// `[tokens, channels]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.x.dims()[0], self.x.dims()[1]]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaHeads {
    pub key_heads: usize,
    pub key_dim: usize,
    pub heads: usize,
    pub value_dim: usize,
    /// Whether value head `h` uses key head `h % key_heads`. If not, neighbouring value heads share
    /// a key head.
    pub tiled: bool,
}

impl DeltaHeads {
    pub fn check(&self, check: Check) -> Result<()> {
        let Self { key_heads, key_dim, heads, value_dim, .. } = *self;
        let fits = (1..=MAX_KEY_DIM as usize).contains(&key_dim);
        check.that(fits, "the keys' head size", key_dim, format_args!("1 to {MAX_KEY_DIM}"))?;
        check.that(value_dim > 0, "the values' head size", value_dim, "at least 1")?;
        let expected = format_args!("a multiple of the {key_heads} key heads");
        let divides = heads > 0 && heads.is_multiple_of(key_heads);
        check.that(divides, "the number of value heads", heads, expected)?;
        check.countable("the size of a state", &self.state_shape()).map(drop)
    }

    pub fn key_head(&self, head: usize) -> usize {
        if self.tiled { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }

    pub fn state_shape(&self) -> [usize; 3] {
        [self.heads, self.key_dim, self.value_dim]
    }

    /// The columns of Q, K and V together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.heads * self.value_dim
    }
}

/// Each is `[heads]`. With these, a token's gates are still to be activated: `log_decay` stands for
/// `-exp(a_log) * softplus(log_decay + dt_bias)`, and `beta` for its sigmoid.
#[derive(Clone, Debug)]
pub struct GateWeights {
    pub a_log: Tensor,
    pub dt_bias: Tensor,
}

/// The convolution before the delta rule and the gated norm after it, where one CUDA kernel does
/// all three.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct Surroundings<'a> {
    /// Q, K and V are views of its `x`.
    pub conv: &'a ConvCall<'a>,
    pub norm: &'a RmsNorm,
    /// Like V. Its SiLU multiplies the normalised result.
    pub gate: &'a Tensor,
}

pub struct DeltaCall<'a> {
    pub check: Check,
    /// `[tokens, key_heads, key_dim]` twice, and `[tokens, heads, value_dim]`.
    pub qkv: [&'a Tensor; 3],
    /// Both are `[tokens, heads]`.
    pub log_decay: &'a Tensor,
    pub beta: &'a Tensor,
    pub gate_weights: Option<&'a GateWeights>,
    /// `[slots, heads, key_dim, value_dim]`.
    pub states: &'a Tensor,
    pub batch: RecurrentBatch<'a>,
    pub slots: usize,
    pub heads: DeltaHeads,
    pub surroundings: Option<Surroundings<'a>>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub invariant: bool,
}

impl<'a> DeltaCall<'a> {
    pub fn new(
        check: Check,
        qkv @ [q, k, v]: [&'a Tensor; 3],
        [log_decay, beta]: [&'a Tensor; 2],
        states: &'a Tensor,
        batch: &RecurrentBatch<'a>,
    ) -> Result<Self> {
        let [tokens, key_heads, key_dim] = check.dims("q", q, "[tokens, key_heads, key_dim]")?;
        let [_, heads, value_dim] = check.dims("v", v, "[tokens, heads, value_dim]")?;
        check.float("q", q)?;
        check.operand("k", k, q.dims(), q)?;
        check.operand("v", v, &[tokens, heads, value_dim], q)?;
        for (name, gate) in [("log_decay", log_decay), ("beta", beta)] {
            check.shape(name, gate, &[tokens, heads])?;
            check.parameter(name, gate, q)?;
        }
        let heads = DeltaHeads { key_heads, key_dim, heads, value_dim, tiled: false };
        heads.check(check)?;
        let slots = check_states(check, "the rule's states", states, &heads.state_shape(), q)?;
        batch.check(check, q)?;
        let (batch, gate_weights, surroundings) = (*batch, None, None);
        Ok(Self {
            check,
            qkv,
            log_decay,
            beta,
            gate_weights,
            states,
            batch,
            slots,
            heads,
            surroundings,
            invariant: super::invariance::is_wanted(),
        })
    }

    /// For a layer, whose gates are raw.
    pub fn in_layer(self, weights: &'a GateWeights, heads: DeltaHeads) -> Result<Self> {
        self.check.parameter("a_log", &weights.a_log, self.qkv[0])?;
        self.check.parameter("dt_bias", &weights.dt_bias, self.qkv[0])?;
        Ok(Self { gate_weights: Some(weights), heads, ..self })
    }

    pub fn tokens(&self) -> usize {
        self.qkv[0].dims()[0]
    }

    pub fn tensors(&self) -> Few<&Tensor> {
        let mut tensors: Few<_> = self.qkv.into_iter().chain(self.batch.tensors()).collect();
        tensors.extend([self.log_decay, self.beta]);
        tensors.extend(self.gate_weights.iter().flat_map(|w| [&w.a_log, &w.dt_bias]));
        tensors.extend(
            self.surroundings.iter().flat_map(|s| [s.conv.weight, s.norm.weight(), s.gate]),
        );
        tensors
    }
}
