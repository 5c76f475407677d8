//! Layers from a `VarBuilder`, with candle-nn's names and signatures.

use super::Linear;
use candle_core::Result;
use candle_nn::VarBuilder;

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self::new(layer.weight().clone(), layer.bias().cloned())
    }
}

/// Loads `weight` and `bias`, as `candle_nn::linear` does.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # let vb = candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// use candle_fused::{embedding, linear}; // was candle_nn
/// let (embed, head) = (embedding(100, 8, vb.pp("embed"))?, linear(8, 100, vb.pp("head"))?);
/// let ids = Tensor::new(&[[1u32, 2, 3], [4, 5, 6]], &Device::Cpu)?;
/// assert_eq!(head.forward(&embed.forward(&ids)?)?.dims(), [2, 3, 100]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// Loads `weight`, as `candle_nn::linear_no_bias` does.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// Loads `weight`, and `bias` if there is one, as `candle_nn::linear_b` does.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Into::into)
}
