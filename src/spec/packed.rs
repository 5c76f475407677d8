//! Sequences of different lengths that lie one after another, with no padding.

use super::Check;
use super::attention::{AttentionCall, AttentionOptions};
use candle_core::{Device, Result, Tensor};
use std::ops::Range;

const CHECK: Check = Check("sdpa_packed");

/// Which of a `[tokens, ..]` tensor's rows belong to each sequence. Make one for a batch, and use
/// it in every layer.
#[derive(Clone, Debug)]
pub struct PackedSequences {
    starts: Vec<usize>,
    positions: Tensor,
}

impl PackedSequences {
    /// For sequences of these lengths, which may be 0.
    pub fn new(lens: &[usize], device: &Device) -> Result<Self> {
        let mut starts = vec![0usize];
        lens.iter().for_each(|&len| starts.push(starts[starts.len() - 1].saturating_add(len)));
        Check("PackedSequences").countable("the number of tokens", &starts[lens.len()..])?;
        let positions = Tensor::from_iter(lens.iter().flat_map(|&len| 0..len as u32), device)?;
        Ok(Self { starts, positions })
    }

    /// Each token's position in its sequence, as `[tokens]`.
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// The rows of each sequence.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.starts.windows(2).map(|pair| pair[0]..pair[1])
    }

    /// The rows of each sequence that has tokens, or one empty range if none has.
    pub(crate) fn checked_rows(&self, qkv: [&Tensor; 3]) -> Result<Vec<Range<usize>>> {
        let tokens = self.positions.elem_count();
        for (name, tensor) in ["q", "k", "v"].into_iter().zip(qkv) {
            let [_, heads, dim] = CHECK.dims(name, tensor, "[tokens, heads, dim]")?;
            CHECK.shape(name, tensor, &[tokens, heads, dim])?;
        }
        Ok(self
            .rows()
            .filter(|rows| !rows.is_empty())
            .chain((tokens == 0).then_some(0..0))
            .collect())
    }
}

/// One sequence's attention, as a dense call.
pub fn call(
    qkv: [&Tensor; 3],
    rows: &Range<usize>,
    options: &AttentionOptions,
) -> Result<AttentionCall<'static>> {
    let [q, k, v] =
        qkv.map(|all| all.narrow(0, rows.start, rows.len())?.transpose(0, 1)?.unsqueeze(0));
    AttentionCall::dense_with(
        CHECK,
        [&q?, &k?, &v?],
        None,
        AttentionOptions { causal: false, ..*options },
    )
}

/// Puts the results of such calls one after another.
pub fn joined(results: &[Tensor]) -> Result<Tensor> {
    let by_token = results.iter().map(|result| result.get(0)?.transpose(0, 1));
    Tensor::cat(&by_token.collect::<Result<Vec<_>>>()?, 0)?.contiguous()
}
