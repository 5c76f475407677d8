//! GroupNorm.

use super::Check;
use candle_core::{Result, Tensor};

const CHECK: Check = Check("group_norm");

/// Normalises each group of channels of a `[batch, channels, ..]` tensor to mean 0 and variance 1, then
/// scales and shifts each channel. It stands in for candle-nn's.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// let row = |values: [f32; 2]| Tensor::new(&values, &Device::Cpu);
/// let norm = candle_fused::GroupNorm::new(row([1., 2.])?, row([5., 5.])?, 2, 1, 0.)?;
/// let y = norm.forward(&Tensor::new(&[[[3f32], [7.]]], &Device::Cpu)?)?;
/// assert_eq!(y.to_vec3::<f32>()?, [[[4.], [7.]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    channels: usize,
    pub(crate) groups: usize,
    pub(crate) eps: f64,
    pub(crate) has_silu: bool,
}

impl GroupNorm {
    /// `weight` and `bias` have an element for each channel, in the dtype of the inputs.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        let divides = num_groups > 0 && num_channels.is_multiple_of(num_groups);
        let expected = format_args!("a divisor of the {num_channels} channels");
        CHECK.that(divides, "the number of groups", num_groups, expected)?;
        CHECK.that(eps >= 0., "eps", eps, "zero or more")?;
        Ok(Self { weight, bias, channels: num_channels, groups: num_groups, eps, has_silu: false })
    }

    /// Applies SiLU to the result, in the same launch, as a diffusion model's blocks have it.
    #[must_use]
    pub fn with_silu(self) -> Self {
        Self { has_silu: true, ..self }
    }
}

pub struct GroupNormCall<'a> {
    pub check: Check,
    /// Contiguous, with a row for each group of each sample.
    pub x: Tensor,
    /// The elements of one channel.
    pub channel_len: usize,
    /// Both are vectors.
    pub weight: Tensor,
    pub bias: Tensor,
    pub norm: &'a GroupNorm,
}

impl<'a> GroupNormCall<'a> {
    pub fn new(x: &Tensor, norm: &'a GroupNorm) -> Result<Self> {
        CHECK.float("x", x)?;
        let (samples, channel_len) = match x.dims() {
            [samples, channels, rest @ ..] if *channels == norm.channels && !rest.is_empty() => {
                (*samples, rest.iter().product())
            }
            _ => {
                let expected = format!("[batch, {}, ..], of rank 3 or more", norm.channels);
                return Err(CHECK.bad_shape("x", x, expected));
            }
        };
        let vector = |name, factor: &Tensor| {
            let vector = factor.flatten_all()?;
            CHECK.operand(name, &vector, &[norm.channels], x).map(|()| vector)
        };
        let rows = CHECK.countable("batch x groups", &[samples, norm.groups])?;
        let width =
            CHECK.countable("a group's size", &[norm.channels / norm.groups, channel_len])?;
        let (weight, bias) = (vector("weight", &norm.weight)?, vector("bias", &norm.bias)?);
        Ok(Self { check: CHECK, x: x.reshape((rows, width))?, channel_len, weight, bias, norm })
    }
}
