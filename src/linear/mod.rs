//! Linear layers, fused with what stands before and after them.

mod product;
mod quantized;
mod weight;

pub use weight::Weight;

use crate::spec::{Check, norm::RmsNorm};
use candle_core::{Module, Result, Tensor};
use product::Layer;
use tracing::trace_span;

/// `norm(x) Wᵀ + bias`, for any kind of [`Weight`]. The norm and the bias are optional.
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
    weight: Weight,
    bias: Option<Tensor>,
    norm: Option<RmsNorm>,
}

impl Linear {
    /// The plain product.
    pub fn new(weight: Weight) -> Self {
        Self { weight, bias: None, norm: None }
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

    /// `forward(xs) + residual`.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.run(xs, Some(residual))
    }

    fn run(&self, xs: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let _span = trace_span!("linear").entered();
        let (norm, bias) = (self.norm.as_ref(), self.bias.as_ref());
        Layer {
            check: Check("linear"),
            weight: &self.weight,
            up: None,
            stacked: None,
            norm,
            bias,
            residual,
        }
        .forward(xs)
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.run(xs, None)
    }
}

/// `silu(norm(x) Gᵀ) * (norm(x) Uᵀ)`: the first half of a SwiGLU block. The norm is optional.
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
    stacked: Option<Weight>,
    norm: Option<RmsNorm>,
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
        let [Some(upper), Some(lower)] = [&gate, &up]
            .map(|weight| weight.matrix().filter(|m| m.packed.is_none() && !m.data.track_op()))
        else {
            return Ok(Self { gate, up, stacked: None, norm: None });
        };
        Check("GatedLinear").alike("up", &lower.data, &upper.data)?;
        let both = Tensor::cat(&[&upper.data, &lower.data], 0)?.contiguous()?;
        let half = |first| Weight::dense(both.narrow(0, first, rows)?);
        Ok(Self {
            gate: half(0)?,
            up: half(rows)?,
            stacked: Some(Weight::dense(both)?),
            norm: None,
        })
    }

    /// Normalises the input first.
    #[must_use]
    pub fn with_norm(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm), ..self }
    }
}

impl Module for GatedLinear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let _span = trace_span!("gated_linear").entered();
        let (check, up, norm) = (Check("gated_linear"), Some(&self.up), self.norm.as_ref());
        Layer {
            check,
            weight: &self.gate,
            up,
            stacked: self.stacked.as_ref(),
            norm,
            bias: None,
            residual: None,
        }
        .forward(xs)
    }
}
