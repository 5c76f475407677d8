//! Linear layers, fused with what stands before and after them.

mod drop_in;
mod epilogue;
#[cfg(fp8_products)]
mod fp8;
pub(super) mod product;
mod slabs;

pub use drop_in::{linear, linear_b, linear_no_bias};

use crate::Activation;
use crate::kernel::call::layer_norm::LayerNorm;
use crate::kernel::call::linear::{Matrix, NormAdd};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::{Check, activation};
use crate::nn::weight::{self, Weight};
use candle_core::{Module, Result, Tensor};
use product::Layer;
use std::sync::OnceLock;
use tracing::trace_span;

/// `activation(norm(x) Wᵀ + bias)`, for a tensor or any kind of [`Weight`]. All but the product is optional.
/// It stands in for candle-nn's.
///
/// Few tokens take one launch, or two with a norm that is no RMSNorm of one token. Many go to cuBLAS, which
/// adds the bias too.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// let weight = Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::Cpu)?;
/// let layer = candle_fused::Linear::new(weight, Some(Tensor::new(&[10f32, 20.], &Device::Cpu)?));
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [13., 27.]);
/// assert_eq!(layer.forward_residual(&x, &x)?.to_vec1::<f32>()?, [14., 28.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Weight,
    bias: Option<Tensor>,
    norm: Option<LayerNorm>,
    activation: activation::Activation,
    dense_copy: OnceLock<Tensor>,
}

impl Linear {
    /// The weight is `[rows, columns]`, and the bias has an element for each row. As with candle-nn's, a
    /// faulty one is an error at the first `forward`.
    pub fn new(weight: impl Into<Weight>, bias: Option<Tensor>) -> Self {
        let (weight, activation) = (weight.into(), activation::Activation::Sum);
        Self { weight, bias, norm: None, activation, dense_copy: OnceLock::new() }
    }

    /// The weight as a tensor. Of a packed or stacked one, the first call makes a dense copy and keeps it.
    pub fn weight(&self) -> &Tensor {
        self.weight.as_tensor(&self.dense_copy)
    }

    #[cfg(feature = "models")]
    pub(crate) fn packed_weight(&self) -> &Weight {
        &self.weight
    }

    /// The layer that gives only these of its outputs.
    #[cfg(feature = "models")]
    pub(crate) fn rows(&self, rows: std::ops::Range<usize>) -> Result<Self> {
        let bias = self
            .bias
            .as_ref()
            .map(|bias| bias.narrow(0, rows.start, rows.len())?.force_contiguous());
        let (weight, bias) = (self.weight.rows(rows)?, bias.transpose()?);
        Ok(Self { weight, bias, dense_copy: OnceLock::new(), ..self.clone() })
    }

    /// What is added to the product.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// Takes this bias in place of its own.
    #[must_use]
    pub fn with_bias(self, bias: impl Into<Option<Tensor>>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// Normalises the input first, with an [`RmsNorm`] or a [`LayerNorm`].
    #[must_use]
    pub fn with_norm(self, norm: impl Into<LayerNorm>) -> Self {
        Self { norm: Some(norm.into()), ..self }
    }

    /// Applies a function after the bias, and before any residual.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation: activation.function(), ..self }
    }

    /// The same with [QuickGELU](crate::ops::quick_gelu), which candle-nn's `Activation` lacks.
    #[must_use]
    pub fn with_quick_gelu(self) -> Self {
        Self { activation: activation::Activation::QuickGelu, ..self }
    }

    /// `forward(xs) + residual`.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("linear").entered();
        Layer { residual: Some(residual), ..self.layer()? }.forward(xs)
    }

    /// Returns `(forward(sum), sum)` for the sum of [`rms_norm_add`](crate::ops::rms_norm_add), which
    /// ends the block before in Gemma. For one token in bf16 on a quantised weight, that takes no launch of
    /// its own.
    pub fn forward_norm_add(
        &self,
        xs: &Tensor,
        residual: &Tensor,
        norm: &RmsNorm,
    ) -> Result<(Tensor, Tensor)> {
        let _span = trace_span!("linear").entered();
        self.layer()?.forward_norm_add(xs, NormAdd { norm, residual })
    }

    pub(super) fn layer(&self) -> Result<Layer<'_>> {
        let plain = Layer::plain(Check("linear"), &self.weight.checked()?.0);
        let (bias, activation) = (self.bias.as_ref(), self.activation);
        Ok(Layer { bias, activation, ..plain }.with_norm(self.norm.as_ref()))
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("linear").entered();
        // candle-nn's layer also takes an empty weight, and any bias that broadcasts.
        if self.norm.is_none() && self.activation == activation::Activation::Sum {
            if let Some(weight) = self.weight.as_irregular().filter(|weight| weight.rank() > 1) {
                return candle_nn::Linear::new(weight.clone(), self.bias.clone()).forward(xs);
            }
            if let Some(bias) = self
                .bias()
                .filter(|bias| bias.rank() != 1 || bias.dims() == [1] && self.weight.shape()[0] > 1)
            {
                return Layer { bias: None, ..self.layer()? }.forward(xs)?.broadcast_add(bias);
            }
        }
        self.layer()?.forward(xs)
    }
}

/// `silu(norm(x) Gᵀ) * (norm(x) Uᵀ)`: the first half of a SwiGLU block. The norm is optional,
/// and with GELU for SiLU it is GeGLU.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// use candle_fused::{GatedLinear, Weight};
/// let weight = |w: f32| Weight::dense(Tensor::new(&[[w, 0.]], &Device::Cpu)?);
/// let layer = GatedLinear::new(weight(32.)?, weight(2.)?)?;
/// assert_eq!(layer.forward(&Tensor::new(&[1f32, 1.], &Device::Cpu)?)?.to_vec1::<f32>()?, [64.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatedLinear {
    gate: Weight,
    up: Weight,
    /// If they are dense, the one matrix that both are views of.
    stacked: Option<Matrix>,
    norm: Option<LayerNorm>,
    activation: Activation,
}

impl GatedLinear {
    /// The two weights must have the same shape. Dense ones are copied into one matrix, so that
    /// cuBLAS takes them in one call.
    pub fn new(gate: impl Into<Weight>, up: impl Into<Weight>) -> Result<Self> {
        let (gate, up): (Weight, Weight) = (gate.into(), up.into());
        let shape @ [rows, _] = gate.checked()?.shape();
        Check("GatedLinear").that(
            up.checked()?.shape() == shape,
            "up's shape",
            up.shape(),
            format_args!("{shape:?}"),
        )?;
        let apart = Self { gate, up, stacked: None, norm: None, activation: Activation::Silu };
        let ([upper], [lower]) = (&apart.gate.0[..], &apart.up.0[..]) else { return Ok(apart) };
        let plain = |matrix: &Matrix| matrix.packed.is_none() && !matrix.data.track_op();
        if !(plain(upper) && plain(lower)) {
            return Ok(apart);
        }
        Check("GatedLinear").device("up", &lower.data, &upper.data)?;
        if !upper.is_like(lower) {
            return Ok(apart);
        }
        let both = weight::join(&[upper, lower])?;
        let half = |first| {
            let data = both.data.narrow(0, first, rows)?;
            Result::Ok(Weight::from_matrix(both.with_rows(data, rows)))
        };
        Ok(Self { gate: half(0)?, up: half(rows)?, stacked: Some(both), ..apart })
    }

    /// Takes this function of the gate, and not SiLU.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Normalises the input first, with an [`RmsNorm`] or a [`LayerNorm`].
    #[must_use]
    pub fn with_norm(self, norm: impl Into<LayerNorm>) -> Self {
        Self { norm: Some(norm.into()), ..self }
    }

    /// See [`Linear::forward_norm_add`].
    pub fn forward_norm_add(
        &self,
        xs: &Tensor,
        residual: &Tensor,
        norm: &RmsNorm,
    ) -> Result<(Tensor, Tensor)> {
        let _span = trace_span!("gated_linear").entered();
        self.layer().forward_norm_add(xs, NormAdd { norm, residual })
    }

    /// The whole block: `down.forward(forward(xs))`, and the residual if there is one. Where both layers round their input to FP8,
    /// the gating is part of the second rounding.
    pub fn forward_through(
        &self,
        xs: &Tensor,
        down: &Linear,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let down = Layer { residual, ..down.layer()? };
        #[cfg(fp8_products)]
        if matches!(xs.dims(), [(1..), _])
            && self.rounds_to_fp8()
            && let Some(result) = fp8::multiply_twice(self.layer(), down, xs)?
        {
            return Ok(result);
        }
        let gated = self.forward(xs)?;
        trace_span!("linear").in_scope(|| down.forward(&gated))
    }

    #[cfg(fp8_products)]
    fn rounds_to_fp8(&self) -> bool {
        matches!(self.gate.0[0].rounding, crate::kernel::call::linear::Rounding::Fp8 { .. })
    }

    pub(super) fn layer(&self) -> Layer<'_> {
        Layer {
            up: Some(&self.up.0),
            stacked: self.stacked.as_ref(),
            activation: self.activation.function(),
            ..Layer::plain(Check("gated_linear"), &self.gate.0)
        }
        .with_norm(self.norm.as_ref())
    }
}

impl Module for GatedLinear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("gated_linear").entered();
        self.layer().forward(xs)
    }
}
