//! What turns a text's hidden states into its vector or its score: pooling, and then a few small layers.

use super::tensors::{Bias, Tensors};
use crate::{Activation, LayerNorm, Linear, Weight, flash_attn_varlen};
use candle_core::{DType, Device, Module, Result, Tensor};
use std::ops::Range;

/// For the mean, rows are cut into heads of this size, which every card has a tuned kernel for.
const HEAD_DIM: usize = 64;

/// It has sentence-transformers' names.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub enum Pooling {
    #[serde(rename = "cls")]
    First,
    #[serde(rename = "max")]
    Max,
    #[serde(rename = "mean")]
    Mean,
    /// The sum, over the square root of the number of tokens.
    #[serde(rename = "mean_sqrt_len_tokens")]
    ScaledSum,
    /// Each token weighs as much as its position, counted from one.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    Last,
}

/// A sequence's rows. The first `unpooled` are left out, and at least one is not.
pub struct Rows {
    pub all: Range<usize>,
    pub unpooled: usize,
}

impl Rows {
    fn pooled(&self) -> Range<usize> {
        self.all.start + self.unpooled..self.all.end
    }
}

impl Pooling {
    /// By llama.cpp's number.
    pub fn of_gguf(number: usize) -> Option<Self> {
        [Self::Mean, Self::First, Self::Last].get(number.checked_sub(1)?).copied()
    }

    /// From `[tokens, width]` on any device to `[sequences, width]`, in f32 on the host. No sequence's result
    /// depends on another's rows, even if those are not finite.
    pub fn apply(self, hidden: &Tensor, sequences: &[Rows]) -> Result<Tensor> {
        let (device, on_host) =
            (hidden.device(), |rows: Tensor| rows.to_device(&Device::Cpu)?.to_dtype(DType::F32));
        let gather = |row: fn(Range<usize>) -> usize| {
            let rows = sequences.iter().map(|rows| row(rows.pooled()) as u32);
            let rows = Tensor::from_iter(rows, device)?;
            on_host(Weight::dense(hidden.clone())?.embed(&rows, hidden.dtype())?)
        };
        let scaled_mean = |hidden: &Tensor, factor: fn(&Rows) -> f32| {
            let factors = Tensor::from_iter(sequences.iter().map(factor), &Device::Cpu)?;
            on_host(mean(hidden, sequences)?)?.broadcast_mul(&factors.unsqueeze(1)?)
        };
        match self {
            Self::First => gather(|rows| rows.start),
            Self::Last => gather(|rows| rows.end - 1),
            Self::Mean => on_host(mean(hidden, sequences)?),
            Self::ScaledSum => scaled_mean(hidden, |rows| (rows.pooled().len() as f32).sqrt()),
            Self::WeightedMean => {
                let weights = sequences.iter().flat_map(|rows| 1..=rows.all.len());
                let weights = Tensor::from_iter(weights.map(|weight| weight as f32), device)?;
                let weighted =
                    hidden.to_dtype(DType::F32)?.broadcast_mul(&weights.unsqueeze(1)?)?;
                scaled_mean(&weighted, |rows| 2. / (rows.unpooled + 1 + rows.all.len()) as f32)
            }
            Self::Max => {
                let each = sequences.iter().map(Rows::pooled);
                let each = each.map(|rows| hidden.narrow(0, rows.start, rows.len())?.max(0));
                on_host(Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0)?)
            }
        }
    }
}

/// A query of zeros attends to all of its keys evenly. The rows that are left out are a sequence with no query.
fn mean(hidden: &Tensor, sequences: &[Rows]) -> Result<Tensor> {
    let ((tokens, width), device) = (hidden.dims2()?, hidden.device());
    let dim = if width.is_multiple_of(HEAD_DIM) { HEAD_DIM } else { width };
    let (mut queries, mut keys, mut longest) = (vec![0], vec![0], 0);
    for (index, rows) in (0u32..).zip(sequences) {
        if rows.unpooled > 0 {
            queries.push(index);
            keys.push(rows.pooled().start as u32);
        }
        queries.push(index + 1);
        keys.push(rows.all.end as u32);
        longest = longest.max(rows.all.len());
    }
    let (queries, keys) = (Tensor::new(queries, device)?, Tensor::new(keys, device)?);
    let zeros = Tensor::zeros((sequences.len(), width / dim, dim), hidden.dtype(), device)?;
    let heads = hidden.reshape((tokens, width / dim, dim))?;
    flash_attn_varlen(&zeros, &heads, &heads, &queries, &keys, 1, longest, 1., false)?
        .flatten_from(1)
}

/// It takes a row for each sequence, in f32 on the host.
#[derive(Clone, Debug)]
pub enum Stage {
    Dense(Box<Linear>),
    Activation(Activation),
    Tanh,
    Norm(LayerNorm),
    /// Scales each row to a length of one.
    Normalize,
    /// Keeps so many of the first columns.
    Shorten(usize),
}

impl Stage {
    /// `from` must load [for the host](Tensors::load_for_host).
    pub fn dense(module: &str, shape: [usize; 2], bias: Bias, from: &mut Tensors) -> Result<Self> {
        Ok(Self::Dense(from.linear(&[(module.into(), shape[0].into())], shape[1], bias)?.into()))
    }

    /// The width of a row that has gone through all of `stages`.
    pub fn width_after(stages: &[Self], given: usize) -> usize {
        stages.iter().fold(given, |width, stage| stage.width(width))
    }

    fn width(&self, given: usize) -> usize {
        match self {
            Self::Dense(layer) => layer.weight().dims()[0],
            Self::Shorten(most) => given.min(*most),
            _ => given,
        }
    }

    pub fn forward(&self, rows: Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(layer) => layer.forward(&rows),
            Self::Activation(activation) => activation.forward(&rows),
            Self::Tanh => rows.tanh(),
            Self::Norm(norm) => norm.forward(&rows),
            Self::Normalize => {
                let mut all = rows.to_vec2()?;
                all.iter_mut().for_each(|row| normalize(row));
                Tensor::new(all, &Device::Cpu)
            }
            Self::Shorten(_) => rows.narrow(1, 0, self.width(rows.dim(1)?)),
        }
    }
}

/// A vector of zeros stays that, as in PyTorch.
pub fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
}
