//! A table of rows, with candle-nn's names and signatures.

use crate::Weight;
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::OnceLock;

/// Looks up a row for each id, in ids of any rank, as [`Weight::embed`] does. It stands in for candle-nn's.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Weight,
    hidden_size: usize,
    dtype: DType,
    dense_copy: OnceLock<Tensor>,
}

impl Embedding {
    /// From a `[count, hidden_size]` tensor or [`Weight`]. A packed one gives rows in f32.
    pub fn new(embeddings: impl Into<Weight>, hidden_size: usize) -> Self {
        let weight = embeddings.into();
        let dtype = Some(weight.0[0].data.dtype()).filter(DType::is_float).unwrap_or(DType::F32);
        Self { hidden_size, ..Self::from_weight(weight, dtype) }
    }

    /// Gives rows in `dtype`, from a dense or packed weight.
    pub fn from_weight(weight: Weight, dtype: DType) -> Self {
        Self { hidden_size: weight.shape()[1], weight, dtype, dense_copy: OnceLock::new() }
    }

    /// The table, for a head that is tied to it.
    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    /// The table as a tensor. Of a packed or stacked one, the first call makes a dense copy and keeps it.
    pub fn embeddings(&self) -> &Tensor {
        self.weight.as_tensor(&self.dense_copy)
    }

    /// The width of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl From<candle_nn::Embedding> for Embedding {
    fn from(table: candle_nn::Embedding) -> Self {
        Self::new(table.embeddings().clone(), table.hidden_size())
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        if self.weight.as_irregular().is_some() || self.weight.shape()[1] != self.hidden_size {
            return candle_nn::Embedding::new(self.embeddings().clone(), self.hidden_size)
                .forward(ids);
        }
        self.weight.embed(ids, self.dtype)
    }
}

/// Loads `weight`, as `candle_nn::embedding` does.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(in_size, out_size, vb).map(Into::into)
}
