//! Linear layers, fused with what stands before and after them.

mod drop_in;
pub(super) mod product;
mod slabs;

pub use drop_in::{Embedding, embedding, linear, linear_no_bias};

use crate::kernel::call::linear::{Matrix, NormAdd};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::{Check, activation};
use crate::nn::weight::{self, Weight};
use candle_core::{Module, Result, Tensor};
use product::Layer;
use tracing::trace_span;

/// A function that a layer applies to its product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU by the tanh approximation, as `Tensor::gelu` and Gemma have it.
    GeluTanh,
    /// The exact GELU of `Tensor::gelu_erf`.
    GeluErf,
}

impl Activation {
    pub(super) fn function(self) -> activation::Activation {
        match self {
            Self::Silu => activation::Activation::Silu,
            Self::GeluTanh => activation::Activation::GeluTanh,
            Self::GeluErf => activation::Activation::GeluErf,
        }
    }
}

/// `activation(norm(x) Wᵀ + bias)`, for any kind of [`Weight`]. All but the product is optional.
///
/// Few tokens take one launch, or two with a norm and more than one token. Many go to cuBLAS.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// use candle_fused::{Linear, Weight};
/// let weight = Weight::dense(Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::Cpu)?)?;
/// let layer = Linear::new(weight).with_bias(Tensor::new(&[10f32, 20.], &Device::Cpu)?);
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [13., 27.]);
/// assert_eq!(layer.forward_residual(&x, &x)?.to_vec1::<f32>()?, [14., 28.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    /// The weight, or what is wrong with it, as a conversion from candle-nn's layer cannot fail.
    weight: std::result::Result<Weight, String>,
    bias: Option<Tensor>,
    norm: Option<RmsNorm>,
    activation: Option<Activation>,
}

impl Linear {
    /// The plain product.
    pub fn new(weight: Weight) -> Self {
        Self { weight: Ok(weight), bias: None, norm: None, activation: None }
    }

    /// Adds a bias, with one element for each row of the weight.
    #[must_use]
    pub fn with_bias(self, bias: impl Into<Option<Tensor>>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// Normalises the input first.
    #[must_use]
    pub fn with_norm(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// Applies a function after the bias, and before any residual.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// `forward(xs) + residual`.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.run(xs, Some(residual))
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

    fn run(&self, xs: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let _span = trace_span!("linear").entered();
        Layer { residual, ..self.layer()? }.forward(xs)
    }

    pub(super) fn layer(&self) -> Result<Layer<'_>> {
        let (norm, bias) = (self.norm.as_ref(), self.bias.as_ref());
        let weight = self.weight.as_ref().map_err(|fault| Check("linear").error(fault))?;
        let plain = Layer::plain(Check("linear"), &weight.0);
        let activation = self.activation.map_or(plain.activation, Activation::function);
        Ok(Layer { norm, bias, activation, ..plain })
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.run(xs, None)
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
    norm: Option<RmsNorm>,
    activation: Activation,
}

impl GatedLinear {
    /// The two weights must have the same shape. Dense ones are copied into one matrix, so that
    /// cuBLAS takes them in one call.
    pub fn new(gate: Weight, up: Weight) -> Result<Self> {
        let shape @ [rows, _] = gate.shape();
        Check("GatedLinear").that(
            up.shape() == shape,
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

    /// Normalises the input first.
    #[must_use]
    pub fn with_norm(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm), ..self }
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

    pub(super) fn layer(&self) -> Layer<'_> {
        Layer {
            up: Some(&self.up.0),
            stacked: self.stacked.as_ref(),
            norm: self.norm.as_ref(),
            activation: self.activation.function(),
            ..Layer::plain(Check("gated_linear"), &self.gate.0)
        }
    }
}

impl Module for GatedLinear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("gated_linear").entered();
        self.layer().forward(xs)
    }
}
