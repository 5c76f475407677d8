//! LayerNorm.

use super::norm::RmsNorm;
use candle_core::Tensor;

/// Normalises each row to mean 0 and variance 1, then scales and shifts it. It stands in for candle-nn's.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    pub(super) scaling: RmsNorm,
    bias: Option<Tensor>,
    remove_mean: bool,
}

impl LayerNorm {
    /// `weight` and `bias` are `[width]`, in the dtype of the inputs.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self { bias: Some(bias), ..Self::new_no_bias(weight, eps) }
    }

    /// With no shift.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self { remove_mean: true, ..Self::rms_norm(weight, eps) }
    }

    /// With no shift, and with the mean left in. [`RmsNorm`] does the same.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        RmsNorm::new(weight, eps).into()
    }

    /// The scale of each column.
    pub fn weight(&self) -> &Tensor {
        self.scaling.weight()
    }

    /// The shift of each column.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.scaling.eps()
    }

    /// Whether the mean is taken off first.
    pub fn remove_mean(&self) -> bool {
        self.remove_mean
    }

    /// The same norm, if it is of the kind that a GEMV applies by itself.
    pub(crate) fn as_rms_norm(&self) -> Option<&RmsNorm> {
        (!self.remove_mean && self.bias.is_none()).then_some(&self.scaling)
    }
}

impl From<RmsNorm> for LayerNorm {
    fn from(scaling: RmsNorm) -> Self {
        Self { scaling, bias: None, remove_mean: false }
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(norm: candle_nn::LayerNorm) -> Self {
        let scaling = RmsNorm::new(norm.weight().clone(), norm.eps());
        Self { scaling, bias: norm.bias().cloned(), remove_mean: norm.remove_mean() }
    }
}
