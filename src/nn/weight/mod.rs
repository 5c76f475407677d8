//! Weights: their public handle, the formats that they come from, and their packing.

pub(crate) mod formats;
pub(crate) mod load;
mod pack;
mod quantize;
pub(crate) mod slice;

pub use quantize::Quantization;

use crate::kernel::abi::encoding::TILE_ROWS;
use crate::kernel::call::Check;
use crate::kernel::call::linear::{Matrix, Rounding, Selection};
use crate::ops::unpack;
use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Result, Tensor};
use std::sync::{Arc, OnceLock};

/// A `[rows, columns]` matrix for a linear layer or an embedding, dense or packed. Clones share its
/// memory.
///
/// Packed ones come from [GGUF](crate::gguf) or [safetensors](crate::safetensors) files, from
/// [candle's tensors](Self::quantized), from a [`Quantization`] or from [`lowbit`](crate::lowbit).
#[derive(Clone, Debug)]
pub struct Weight(
    /// One below the other. There is at least one.
    pub(crate) Vec<Matrix>,
);

const CHECK: Check = Check("Weight");

fn check_size(rows: usize, columns: usize) -> Result<()> {
    CHECK.that(
        rows > 0 && columns > 0,
        "the shape",
        [rows, columns],
        "at least one row and column",
    )?;
    CHECK.countable("a dimension", &[rows.max(columns)]).map(drop)
}

/// As [`Weight::dense`]. A tensor that it would refuse gives the shape `[0, 0]`, and its error where it is used.
impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Self {
        Self::dense(tensor.clone())
            .unwrap_or_else(|_| Self::from_matrix(Matrix::new(tensor, None, [0; 2])))
    }
}

impl Weight {
    /// The tensor that it was converted from, if that is no matrix of floats.
    pub(crate) fn as_irregular(&self) -> Option<&Tensor> {
        self.as_dense().filter(|_| self.0[0].rows == 0)
    }

    pub(crate) fn checked(&self) -> Result<&Self> {
        self.as_irregular().map_or(Ok(self), |tensor| Self::dense(tensor.clone()).map(|_| self))
    }

    /// The tensor of a dense weight, or else a dense copy, which `copy` keeps. If there is no memory for
    /// that, it is the weight's stored words, which no op takes for a weight.
    pub(crate) fn as_tensor<'a>(&'a self, copy: &'a OnceLock<Tensor>) -> &'a Tensor {
        let stored = &self.0[0].data;
        let dtype = if stored.dtype().is_float() { stored.dtype() } else { DType::F32 };
        let make = || self.dequantize(dtype).ok().map(|dense| copy.get_or_init(|| dense));
        self.as_dense().or(copy.get()).or_else(make).unwrap_or(stored)
    }

    /// A dense weight. It must have the dtype of the activations that it multiplies, but on the CPU
    /// f32 ones take a weight of 16 bits too. The weight shares the tensor's memory.
    pub fn dense(tensor: Tensor) -> Result<Self> {
        let [rows, columns] = CHECK.dims("the tensor", &tensor, "[rows, columns]")?;
        CHECK.float("the tensor", &tensor)?;
        check_size(rows, columns)?;
        Ok(Self::from_matrix(Matrix::new(tensor, None, [rows, columns])))
    }

    /// Repacks a `QTensor` or an `Arc<QTensor>`, exactly, for our kernels. The weight is a copy, so
    /// drop the original to get its memory back.
    ///
    /// It multiplies activations of any dtype. On CUDA, those in f32 are rounded to 16 bits for the
    /// tensor cores, where candle would round them to 8 bits.
    ///
    /// ```
    /// # use candle_core::quantized::{GgmlDType, QTensor};
    /// # use candle_core::{Device, Module, Tensor};
    /// use candle_fused::{Linear, Weight};
    /// let dense = Tensor::full(127f32, (2, 32), &Device::Cpu)?;
    /// let tensor = std::sync::Arc::new(QTensor::quantize(&dense, GgmlDType::Q8_0)?);
    /// let layer = Linear::new(Weight::quantized(tensor)?, None); // was QMatMul::from_arc(tensor)?
    /// assert_eq!(layer.forward(&dense.get(0)?)?.to_vec1::<f32>()?, [32. * 127. * 127.; 2]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn quantized(tensor: impl Into<Arc<QTensor>>) -> Result<Self> {
        quantize::repack(&tensor.into()).map(Self::from_matrix)
    }

    /// Lets products round their activations, as llama.cpp's do, which makes them several times as fast on
    /// the CPU. For a packed weight they are rounded to 8 bits, with a scale for each 32 or 16. For one in
    /// bf16, many tokens are rounded to bf16. It changes nothing for FP8.
    ///
    /// Of GPUs, only GeForce cards and their kin gain from it: more than 64 tokens are then rounded to 8 bits
    /// for a packed weight, unless that is from [`quantized`](Self::quantized).
    #[must_use]
    pub fn round_activations(mut self) -> Self {
        for matrix in &mut self.0 {
            let is_plain = matrix.rounding == Rounding::Never;
            let gains = match (matrix.data.device().is_cpu(), matrix.packed) {
                (true, Some(_)) => true,
                (true, None) => is_plain && matrix.data.dtype() == DType::BF16,
                (false, packed) => is_plain && packed.is_some(),
            };
            if gains {
                matrix.rounding = Rounding::Coarse;
            }
        }
        self
    }

    pub(crate) fn from_matrix(matrix: Matrix) -> Self {
        Self(vec![matrix])
    }

    /// Puts weights one below the other, so that one product gives Q, K and V. Neighbours of one type
    /// are copied into one matrix. Each other type takes a launch of its own, into the same result.
    /// Variables are never copied, so the stack follows their updates.
    pub fn stack(weights: &[Self]) -> Result<Self> {
        let Some((last, above)) = weights.split_last() else {
            return Err(CHECK.error("nothing to stack"));
        };
        weights.iter().try_for_each(|weight| weight.checked().map(drop))?;
        let columns = last.shape()[1];
        for weight in above {
            CHECK.that(
                weight.shape()[1] == columns,
                "a shape",
                weight.shape(),
                format_args!("{columns} columns"),
            )?;
            CHECK.that(
                weight.device().same_device(&last.device()),
                "a device",
                weight.device(),
                "one for all",
            )?;
        }
        let matrices: Vec<&Matrix> = weights.iter().flat_map(|weight| &weight.0).collect();
        check_size(matrices.iter().map(|matrix| matrix.rows).sum(), columns)?;
        let runs = matrices.chunk_by(|upper, lower| {
            upper.is_like(lower)
                && !upper.data.track_op()
                && !lower.data.track_op()
                && (upper.packed.is_none() || upper.rows.is_multiple_of(TILE_ROWS))
        });
        runs.map(join).collect::<Result<_>>().map(Self)
    }

    /// Deinterleaves: runs of `run` rows go to two weights in turn.
    #[cfg(feature = "models")]
    pub(crate) fn deinterleave(&self, run: usize) -> Result<[Self; 2]> {
        let [matrix] = &self.0[..] else { return Err(CHECK.error("a stack cannot be split")) };
        let unit = if matrix.packed.is_some() { TILE_ROWS } else { 1 };
        let expected = format_args!("a multiple of {unit}, as two projections are in one matrix");
        let divides = run.is_multiple_of(unit) && matrix.rows.is_multiple_of(2 * run);
        CHECK.that(divides, "a run of rows", run, expected)?;
        let rounding = matrix.rounding.cut_at(run);
        let hand = |which: usize| {
            let firsts = (which * run..matrix.rows).step_by(2 * run);
            let runs = firsts.map(|first| matrix.data.narrow(0, first / unit, run / unit));
            let data = match &runs.collect::<Result<Vec<_>>>()?[..] {
                [only] => only.force_contiguous()?,
                several => Tensor::cat(several, 0)?,
            };
            Result::Ok(Self::from_matrix(Matrix {
                rounding,
                ..matrix.with_rows(data, matrix.rows / 2)
            }))
        };
        Ok([hand(0)?, hand(1)?])
    }

    /// Some of its rows. A matrix's first ones are a view, and others a copy, so that each starts aligned.
    #[cfg(feature = "models")]
    pub(crate) fn rows(&self, wanted: std::ops::Range<usize>) -> Result<Self> {
        let (mut parts, mut first) = (Vec::new(), 0);
        for matrix in &self.0 {
            let [start, end] =
                [wanted.start, wanted.end].map(|at| at.saturating_sub(first).min(matrix.rows));
            first += matrix.rows;
            let unit = if matrix.packed.is_some() { TILE_ROWS } else { 1 };
            if start < end {
                CHECK.that(
                    start.is_multiple_of(unit),
                    "the first row",
                    start,
                    format_args!("a multiple of {unit}"),
                )?;
                let data = matrix.data.narrow(0, start / unit, (end - start).div_ceil(unit))?;
                let data = if start > 0 { data.force_contiguous()? } else { data };
                parts.push(Matrix {
                    rounding: matrix.rounding.cut_at(start),
                    ..matrix.with_rows(data, end - start)
                });
            }
        }
        check_size(parts.len(), 1).map(|()| Self(parts))
    }

    /// `[rows, columns]`: outputs, then inputs.
    pub fn shape(&self) -> [usize; 2] {
        [self.0.iter().map(|matrix| matrix.rows).sum(), self.0[0].columns]
    }

    /// The memory that it takes on its device.
    pub fn bytes(&self) -> usize {
        let tensors = self.0.iter().flat_map(|matrix| {
            matrix.order.iter().flat_map(|order| [&order.sort, &order.unsort]).chain([&matrix.data])
        });
        tensors.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum()
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.0[0].data.device().clone()
    }

    /// The tensor, if the weight is one dense matrix.
    pub fn as_dense(&self) -> Option<&Tensor> {
        match &self.0[..] {
            [Matrix { data, packed: None, .. }] => Some(data),
            _ => None,
        }
    }

    /// The whole matrix, dense. In f32 it is just what its format defines, bit for bit.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        let whole = |matrix: &Matrix| unpack::rows(matrix, Selection::Range(0..matrix.rows), dtype);
        Tensor::cat(&self.checked()?.0.iter().map(whole).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Looks up the rows that `ids` of any rank name, as an embedding does.
    ///
    /// The ids are u8, u32, i32 or i64. As in candle, the largest number of their dtype is padding, and
    /// gives a row of zeros. Any other id out of range is an error on the CPU, and on CUDA gives a row of NaN.
    pub fn embed(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        let _span = tracing::trace_span!("embed").entered();
        let check = Check("embed");
        if ids.rank() != 1 {
            let shape = [ids.dims(), &self.checked()?.shape()[1..]].concat();
            return self.embed(&ids.flatten_all()?, dtype)?.reshape(shape);
        }
        let count = ids.elem_count();
        check.countable("the number of ids", &[count])?;
        if ids.dtype() != DType::U8 {
            check.indices("ids", ids, &[count], ids)?;
        }
        check.that(
            ids.device().same_device(&self.device()),
            "the ids' device",
            ids.device(),
            "the weight's",
        )?;
        match &self.checked()?.0[..] {
            [matrix] => unpack::rows(matrix, Selection::Ids(ids.clone()), dtype),
            [first, ..] if self.0.iter().all(|m| m.packed.is_none() && m.is_like(first)) => {
                unpack::rows(&join(&Vec::from_iter(&self.0))?, Selection::Ids(ids.clone()), dtype)
            }
            _ => Err(check.error("weights of different kinds, stacked, can't be looked up")),
        }
    }
}

/// One matrix of several that are alike.
pub(crate) fn join(matrices: &[&Matrix]) -> Result<Matrix> {
    // Making a view of a variable contiguous would copy it.
    if let [only] = matrices
        && only.data.track_op()
    {
        return Ok(Matrix::clone(only));
    }
    let data: Vec<_> = matrices.iter().map(|matrix| &matrix.data).collect();
    let (data, rows) =
        (Tensor::cat(&data, 0)?.contiguous()?, matrices.iter().map(|m| m.rows).sum());
    Ok(matrices[0].with_rows(data, rows))
}
