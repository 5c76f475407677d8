//! Products with, and rows of, a dense or packed matrix.

use super::{Check, norm::RmsNorm, tiles::Packed};
use candle_core::{DType, Result, Tensor};
use std::ops::Range;
use std::sync::{Arc, atomic::AtomicBool};

#[derive(Clone, Debug)]
pub struct Matrix {
    /// `[rows, columns]`, or if packed as [`tiles`](super::tiles) describes.
    pub data: Tensor,
    pub packed: Option<Packed>,
    pub rows: usize,
    pub columns: usize,
    /// Whether a CUDA product has read it. Later ones start to before the kernel ahead has ended.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub used: Arc<AtomicBool>,
}

impl Matrix {
    pub fn new(data: Tensor, packed: Option<Packed>, [rows, columns]: [usize; 2]) -> Self {
        Self { data, packed, rows, columns, used: Arc::default() }
    }
}

/// `matrix x + bias + residual`, or with `up`, `silu(matrix x) * (up x)`.
pub struct ProductCall<'a> {
    pub check: Check,
    /// `[tokens, columns]`.
    pub x: Tensor,
    pub norm: Option<&'a RmsNorm>,
    pub matrix: &'a Matrix,
    /// Of the same shape and format.
    pub up: Option<&'a Matrix>,
    /// Both are `[tokens, rows]`.
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
}

impl ProductCall<'_> {
    pub fn tokens(&self) -> usize {
        self.x.dims()[0]
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        [self.matrix].into_iter().chain(self.up)
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        let others = [&self.x]
            .into_iter()
            .chain(self.norm.map(RmsNorm::weight))
            .chain(&self.bias)
            .chain(&self.residual);
        self.matrices().map(|matrix| &matrix.data).chain(others).collect()
    }
}

pub enum Selection {
    /// A vector of indices.
    Ids(Tensor),
    Range(Range<usize>),
}

/// Some rows of a matrix, dense.
pub struct UnpackCall<'a> {
    pub check: Check,
    pub matrix: &'a Matrix,
    pub rows: Selection,
    pub dtype: DType,
}

impl UnpackCall<'_> {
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
        let checked = |(i, id)| self.check.index("ids", [i], id, self.matrix.rows);
        match &self.rows {
            Selection::Ids(ids) => read(ids)?.into_iter().enumerate().map(checked).collect(),
            Selection::Range(range) => Ok(range.clone().collect()),
        }
    }
}
