//! Products with, and rows of, a dense or packed matrix.

use super::{Check, activation::Activation, norm::RmsNorm};
use crate::kernel::abi::encoding::Encoding;
use crate::kernel::inputs::Few;
use crate::kernel::plan::product::LayerPlan;
use candle_core::{DType, Result, Tensor};
use std::ops::Range;
use std::sync::{Arc, atomic::AtomicBool};

/// How far a weight's source lets the activations be rounded, where that is faster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    Never,
    /// f32 to 16 bits. candle's own kernels round to 8, and take activations of any dtype.
    Half,
    /// To 8 bits for a packed weight, on the CPU and for many tokens on a GeForce card. On the CPU also to
    /// bf16, for a weight in bf16.
    Coarse,
    /// To E4M3. The weight has a scale for each row, or for each block of `FP8_BLOCK` both ways.
    Fp8 {
        in_blocks: bool,
    },
}

impl Rounding {
    /// For a matrix that is cut at this row. Blocks of FP8 scales count from the first.
    #[cfg(feature = "models")]
    pub fn cut_at(self, row: usize) -> Self {
        match self {
            Self::Fp8 { in_blocks: true }
                if !row.is_multiple_of(crate::kernel::abi::linear::FP8_BLOCK as usize) =>
            {
                Self::Never
            }
            other => other,
        }
    }
}

/// The order of a matrix's columns, if they were sorted so that each group's lie together.
#[derive(Debug)]
pub struct ColumnOrder {
    /// The matrix's column `i` is the weight's column `columns[i]`.
    pub columns: Vec<u32>,
    /// The same on the device, and its inverse.
    pub sort: Tensor,
    pub unsort: Tensor,
}

impl PartialEq for ColumnOrder {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.columns == other.columns
    }
}

#[derive(Clone, Debug)]
pub struct Matrix {
    /// `[rows, columns]`, or if it is packed, the words of each tile, without gaps.
    pub data: Tensor,
    pub packed: Option<Encoding>,
    pub rows: usize,
    pub columns: usize,
    pub order: Option<Arc<ColumnOrder>>,
    pub rounding: Rounding,
    /// Whether a CUDA product has read it. If so, later ones may prefetch it before the previous
    /// kernel has ended.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub used: Arc<AtomicBool>,
}

impl Matrix {
    pub fn new(data: Tensor, packed: Option<Encoding>, [rows, columns]: [usize; 2]) -> Self {
        let (order, rounding, used) = (None, Rounding::Never, Arc::default());
        Self { data, packed, rows, columns, order, rounding, used }
    }

    /// A matrix of the same kind with other rows, which no product has read yet.
    pub fn with_rows(&self, data: Tensor, rows: usize) -> Self {
        Self { data, rows, used: Arc::default(), ..self.clone() }
    }

    /// Whether it is dense and stored column by column, as GPT-2's are.
    pub fn is_transposed(&self) -> bool {
        let (stride, is_wide) = (self.data.stride(), self.rows > 1 && self.columns > 1);
        self.packed.is_none() && is_wide && stride[0] == 1 && stride[1] >= self.rows
    }

    /// Whether one launch can read both.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.packed, self.data.dtype(), self.rounding, &self.order)
            == (other.packed, other.data.dtype(), other.rounding, &other.order)
    }
}

/// Some of a layer's outputs.
pub struct Part<'a> {
    pub matrix: &'a Matrix,
    /// Like `matrix`, and of its shape.
    pub up: Option<&'a Matrix>,
    /// `[tokens, columns]`.
    pub x: Tensor,
    /// `x` rounded to int8 or FP8, if the part's kernel reads it so.
    pub rounded_x: Option<Tensor>,
}

impl Part<'_> {
    pub fn tokens(&self) -> usize {
        self.x.dims()[0]
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        [self.matrix].into_iter().chain(self.up)
    }
}

/// `activation(matrix x + bias) + residual`, or with `up`, `activation(matrix x) * (up x)`.
pub struct ProductCall<'a> {
    pub check: Check,
    /// Their outputs lie side by side.
    pub parts: Few<Part<'a>>,
    pub plan: LayerPlan,
    pub invariant: bool,
    /// Only with a plan that takes a raw input.
    pub norm: Option<&'a RmsNorm>,
    pub activation: Activation,
    /// Both are `[tokens, rows]`, and the bias is the same for every token.
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    pub dtype: DType,
    /// A norm and a residual that are applied to `x` first, on CUDA alone. Their result follows the
    /// product's in the output.
    pub norm_add: Option<NormAdd<'a>>,
}

/// `norm(x) + residual`.
#[derive(Clone, Copy)]
pub struct NormAdd<'a> {
    pub norm: &'a RmsNorm,
    pub residual: &'a Tensor,
}

impl ProductCall<'_> {
    pub fn shape(&self) -> [usize; 2] {
        [self.parts[0].tokens(), self.parts.iter().map(|part| part.matrix.rows).sum()]
    }

    pub fn tensors(&self) -> Few<&Tensor> {
        let mut tensors: Few<_> = self.bias.iter().chain(&self.residual).collect();
        tensors.extend(self.norm.map(RmsNorm::weight));
        tensors.extend(self.norm_add.iter().flat_map(|step| [step.norm.weight(), step.residual]));
        for part in &self.parts {
            tensors.extend(
                part.matrices().map(|matrix| &matrix.data).chain([&part.x]).chain(&part.rounded_x),
            );
            tensors.extend(
                part.matrix.order.as_ref().filter(|_| self.plan.takes_raw_input).map(|o| &o.sort),
            );
        }
        tensors
    }
}

/// `activation(slabs + bias) + residual`, on the CPU, where the slabs of a product lie side by side.
pub struct JoinCall<'a> {
    /// In f32, each with some of the result's columns.
    pub slabs: &'a [Tensor],
    pub bias: Option<&'a Tensor>,
    pub activation: Activation,
    pub residual: Option<&'a Tensor>,
    pub shape: [usize; 2],
    pub dtype: DType,
}

pub enum Selection {
    /// A vector of indices.
    Ids(Tensor),
    /// In a packed matrix, the range must begin at a tile's first row.
    Range(Range<usize>),
}

/// Some rows of a matrix, dense, with their columns in the matrix's order.
pub struct UnpackCall<'a> {
    pub check: Check,
    pub matrix: &'a Matrix,
    pub rows: Selection,
    pub dtype: DType,
}

/// The number of a row of zeros, which is what candle's `index_select` takes for one.
pub const PADDING_ROW: usize = u32::MAX as usize;

impl UnpackCall<'_> {
    /// The id that gives a row of zeros.
    pub fn padding_id(&self) -> i64 {
        match self.ids().map(Tensor::dtype) {
            Some(DType::U8) => u8::MAX.into(),
            Some(DType::U32) => u32::MAX.into(),
            Some(DType::I32) => i32::MAX.into(),
            _ => i64::MAX,
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        let count = match &self.rows {
            Selection::Ids(ids) => ids.elem_count(),
            Selection::Range(range) => range.len(),
        };
        [count, self.matrix.columns]
    }

    pub fn ids(&self) -> Option<&Tensor> {
        if let Selection::Ids(ids) = &self.rows { Some(ids) } else { None }
    }

    /// The rows' numbers, on the host. `read` flattens an index tensor.
    pub fn checked_rows(&self, read: impl Fn(&Tensor) -> Result<Vec<i64>>) -> Result<Vec<usize>> {
        let checked = |(i, id)| match id == self.padding_id() {
            true => Ok(PADDING_ROW),
            false => self.check.index("ids", [i], id, self.matrix.rows),
        };
        match &self.rows {
            Selection::Ids(ids) => read(ids)?.into_iter().enumerate().map(checked).collect(),
            Selection::Range(range) => Ok(range.clone().collect()),
        }
    }
}
