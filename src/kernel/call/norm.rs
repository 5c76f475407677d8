//! The norms and softmax.

use super::{Check, layer_norm::LayerNorm};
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

    /// The same norm as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.into()
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn weight_offset(&self) -> f32 {
        self.weight_offset
    }

    pub(crate) fn check(&self, check: Check, name: &str, x: &Tensor) -> Result<()> {
        check.operand(name, &self.weight, &[check.width("x", x)?], x)?;
        check.that(self.eps >= 0., "eps", self.eps, "zero or more")
    }
}

impl From<candle_nn::RmsNorm> for RmsNorm {
    fn from(norm: candle_nn::RmsNorm) -> Self {
        Self::new(norm.weight().clone(), norm.eps())
    }
}

/// `(x - mean) / sqrt(variance + eps) * (weight + offset) + bias`, of any kind.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: Option<&'a Tensor>,
    pub offset: f32,
    pub bias: Option<&'a Tensor>,
    pub eps: f64,
    pub removes_mean: bool,
}

impl Norm<'_> {
    pub fn without_weight(eps: f32) -> Self {
        Self { weight: None, offset: 1., bias: None, eps: eps.into(), removes_mean: false }
    }

    /// Whether its weight or its bias is no vector of `x`'s width, and both broadcast to `x`.
    pub fn only_broadcasts_to(&self, x: &Tensor) -> bool {
        let mut factors = self.weight.into_iter().chain(self.bias);
        let row = &x.dims()[x.rank().saturating_sub(1)..];
        factors.clone().any(|factor| factor.dims() != row)
            && factors.all(|factor| factor.broadcast_as(x.shape()).is_ok())
    }
}

impl<'a> From<&'a RmsNorm> for Norm<'a> {
    fn from(RmsNorm { weight, eps, weight_offset }: &'a RmsNorm) -> Self {
        Self { weight: Some(weight), offset: *weight_offset, eps: *eps, ..Self::without_weight(0.) }
    }
}

impl<'a> From<&'a LayerNorm> for Norm<'a> {
    fn from(norm: &'a LayerNorm) -> Self {
        Self { bias: norm.bias(), removes_mean: norm.remove_mean(), ..(&norm.scaling).into() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Added {
    /// The result is then `[2, ..]`: the normalised sum, and the sum.
    Before,
    /// The residual is added to the rounded result of an RMSNorm.
    After,
}

pub struct NormCall<'a> {
    pub check: Check,
    pub x: Tensor,
    pub residual: Option<(Added, Tensor)>,
    pub norm: Norm<'a>,
    /// adaLN: the weight and the bias have the shape of `x`, and there is no residual.
    pub is_adaptive: bool,
}

const ADAPTIVE: Check = Check("ada_layer_norm");

/// adaLN's scale and shift, each with a row for each of `x`.
pub fn adaptive_factors(x: &Tensor, [scale, shift]: [&Tensor; 2]) -> Result<[Tensor; 2]> {
    ADAPTIVE.float("x", x)?;
    ADAPTIVE.width("x", x)?;
    let spread = |name, factor: &Tensor| {
        ADAPTIVE.alike(name, factor, x)?;
        let expected = || format!("one that broadcasts to {:?}", x.dims());
        factor.broadcast_as(x.shape()).map_err(|_| ADAPTIVE.bad_shape(name, factor, expected()))
    };
    Ok([spread("scale", scale)?, spread("shift", shift)?])
}

impl<'a> NormCall<'a> {
    pub fn new(
        op: &'static str,
        x: &Tensor,
        residual: Option<(Added, &Tensor)>,
        norm: impl Into<Norm<'a>>,
    ) -> Result<Self> {
        let (check, norm) = (Check(op), norm.into());
        check.float("x", x)?;
        let row = [check.width("x", x)?];
        for (name, tensor, shape) in [
            ("weight", norm.weight, &row[..]),
            ("bias", norm.bias, &row),
            ("residual", residual.map(|(_, residual)| residual), x.dims()),
        ] {
            tensor.map_or(Ok(()), |tensor| check.operand(name, tensor, shape, x))?;
        }
        check.that(norm.eps >= 0., "eps", norm.eps, "zero or more")?;
        let residual = residual.map(|(added, residual)| (added, residual.clone()));
        Ok(Self { check, x: x.clone(), residual, norm, is_adaptive: false })
    }

    /// The factors come from [`adaptive_factors`].
    pub fn adaptive(x: &Tensor, [scale, shift]: &'a [Tensor; 2], eps: f32) -> Result<Self> {
        let call = Self::new(ADAPTIVE.0, x, None, Norm::without_weight(eps))?;
        let norm = Norm { weight: Some(scale), bias: Some(shift), removes_mean: true, ..call.norm };
        Ok(Self { norm, is_adaptive: true, ..call })
    }

    pub fn residual(&self, added: Added) -> Option<&Tensor> {
        self.residual.as_ref().filter(|residual| residual.0 == added).map(|residual| &residual.1)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let residual = self.residual.as_ref().map(|residual| &residual.1);
        [Some(&self.x), self.norm.weight, self.norm.bias, residual].into_iter().flatten()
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
