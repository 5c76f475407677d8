//! Sequences of different lengths that lie one after another, with no padding.

use super::Check;
use candle_core::{Device, Result, Tensor};
use std::ops::Range;

/// Which of a `[tokens, ..]` tensor's rows belong to each sequence. Make one for a batch, and use
/// it in every layer.
#[derive(Clone, Debug)]
pub struct PackedSequences {
    lens: Vec<usize>,
    pub(crate) longest: usize,
    /// Where each sequence begins, and then where the last one ends.
    pub(crate) starts: Tensor,
    positions: Tensor,
}

impl PackedSequences {
    /// For sequences of these lengths, which may be 0.
    pub fn new(lens: &[usize], device: &Device) -> Result<Self> {
        let tokens = lens.iter().copied().fold(0, usize::saturating_add);
        Check("PackedSequences").countable("the number of tokens", &[tokens])?;
        let starts = rows(lens).map(|rows| rows.start).chain([tokens]);
        Ok(Self {
            lens: lens.to_vec(),
            longest: lens.iter().copied().max().unwrap_or(0),
            starts: Tensor::from_iter(starts.map(|start| start as u32), device)?,
            positions: Tensor::from_iter(lens.iter().flat_map(|&len| 0..len as u32), device)?,
        })
    }

    /// Each token's position in its sequence, as `[tokens]`.
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// The rows of each sequence.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        rows(&self.lens)
    }
}

fn rows(lens: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end))
}
