//! RMSNorm and softmax.

use super::Check;
use candle_core::{Result, Tensor};

/// An RMSNorm layer: `x / sqrt(mean(x²) + eps) * weight` over the last dimension.
///
/// It stands in for candle-nn's, and it is how the fused ops are told about a norm.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// let norm = candle_fused::RmsNorm::new(Tensor::new(&[1f32, 2.], &Device::Cpu)?, 0.);
/// let y = norm.forward(&Tensor::new(&[4f32, -4.], &Device::Cpu)?)?;
/// assert_eq!(y.to_vec1::<f32>()?, [1., -2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
    eps: f64,
    weight_offset: f32,
}

impl RmsNorm {
    /// A layer with the given `[width]` weight, which must have the dtype of its inputs.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self { weight, eps, weight_offset: 0. }
    }

    /// Scales by `1 + weight`, as Gemma does. The sum is taken in f32.
    #[must_use]
    pub fn with_unit_offset(self) -> Self {
        Self { weight_offset: 1., ..self }
    }

    /// The weight, as it was given.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.eps
    }

    pub(crate) fn weight_offset(&self) -> f32 {
        self.weight_offset
    }

    pub(crate) fn check(&self, check: Check, name: &str, x: &Tensor) -> Result<()> {
        check.operand(name, &self.weight, &[check.width("x", x)?], x)?;
        check.that(self.eps >= 0., "eps", self.eps, "zero or more")
    }
}

/// With a residual, the result is `[2, ..]`: the normalised sum, then the sum.
pub struct NormCall<'a> {
    pub check: Check,
    pub x: &'a Tensor,
    pub residual: Option<&'a Tensor>,
    pub norm: &'a RmsNorm,
}

impl<'a> NormCall<'a> {
    pub fn new(x: &'a Tensor, residual: Option<&'a Tensor>, norm: &'a RmsNorm) -> Result<Self> {
        let check = Check(if residual.is_some() { "add_rms_norm" } else { "rms_norm" });
        check.float("x", x)?;
        norm.check(check, "weight", x)?;
        if let Some(residual) = residual {
            check.operand("residual", residual, x.dims(), x)?;
        }
        Ok(Self { check, x, residual, norm })
    }
}

pub struct SoftmaxCall<'a> {
    pub check: Check,
    pub x: &'a Tensor,
}

impl<'a> SoftmaxCall<'a> {
    pub fn new(x: &'a Tensor) -> Result<Self> {
        let check = Check("softmax_last_dim");
        check.float("x", x)?;
        check.width("x", x)?;
        Ok(Self { check, x })
    }
}
