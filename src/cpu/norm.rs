use super::math::{self, dot, exp, finite_max, reciprocal_or_zero, round_to, sum, vectorized};
use super::output::Output;
use super::rows::{Rows, matrix_shape};
use crate::inputs::Inputs;
use crate::spec::layer_norm::LayerNormCall;
use crate::spec::norm::{NormCall, RmsNorm, SoftmaxCall};
use candle_core::{CpuStorage, Result, Tensor};

/// An [`RmsNorm`] ready to apply.
pub struct Norm {
    weight: Vec<f32>,
    eps: f32,
}

impl Norm {
    pub fn new(inputs: &Inputs<CpuStorage>, norm: &RmsNorm) -> Result<Self> {
        let mut weight = vec![0.; norm.weight().elem_count()];
        let (rows, offset) = (Rows::new(inputs, norm.weight())?, norm.weight_offset());
        vectorized(
            #[inline(always)]
            || {
                rows.copy(&[], &mut weight);
                weight.iter_mut().for_each(|weight| *weight += offset);
            },
        );
        Ok(Self { weight, eps: norm.eps() as f32 })
    }

    #[inline(always)]
    pub fn apply(&self, x: &[f32], out: &mut [f32]) {
        let scale = 1. / (dot(x, x) / x.len() as f32 + self.eps).sqrt();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(&self.weight) {
            *out = x * scale * weight;
        }
    }
}

pub fn rms_norm(call: &NormCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let norm = Norm::new(inputs, call.norm)?;
    normalized(
        inputs,
        (call.x, call.residual),
        #[inline(always)]
        |x, out| norm.apply(x, out),
    )
}

pub fn layer_norm(call: &LayerNormCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (width, eps) = (matrix_shape(call.x)[1], call.norm.eps() as f32);
    let (mut weight, mut bias) = (vec![0.; width], vec![0.; width]);
    Rows::new(inputs, call.norm.weight())?.copy(&[], &mut weight);
    Rows::optional(inputs, call.norm.bias())?.inspect(|rows| rows.copy(&[], &mut bias));
    normalized(
        inputs,
        (call.x, call.residual),
        #[inline(always)]
        |x, out| {
            // The variance is that of the centred row, so a large mean cancels nothing.
            let mean = if call.norm.remove_mean() { sum(x) / width as f32 } else { 0. };
            out.iter_mut().zip(x).for_each(|(out, x)| *out = x - mean);
            let scale = 1. / (dot(out, out) / width as f32 + eps).sqrt();
            for ((out, weight), bias) in out.iter_mut().zip(&weight).zip(&bias) {
                *out = *out * scale * weight + bias;
            }
        },
    )
}

/// Calls `norm(row, out)` on each row. With a residual, that is the rounded sum, which is kept too.
fn normalized(
    inputs: &Inputs<CpuStorage>,
    (x, residual): (&Tensor, Option<&Tensor>),
    norm: impl Fn(&[f32], &mut [f32]) + Sync,
) -> Result<CpuStorage> {
    let (dtype, shape @ [_, width], x) = (x.dtype(), matrix_shape(x), Rows::new(inputs, x)?);
    let Some(residual) = Rows::optional(inputs, residual)? else {
        return Ok(Output::of_rows(
            dtype,
            shape,
            width,
            #[inline(always)]
            |row, out, scratch| {
                norm(x.row(row, scratch), out);
            },
        ));
    };
    Ok(Output::of_row_pairs(
        dtype,
        shape,
        2 * width,
        #[inline(always)]
        |row, out, scratch| {
            let ((normed, sum), (a, b)) = (out.split_at_mut(width), scratch.split_at_mut(width));
            let terms = x.row(row, a).iter().zip(residual.row(row, b));
            sum.iter_mut().zip(terms).for_each(|(sum, (a, b))| *sum = a + b);
            round_to(dtype, sum);
            norm(sum, normed);
        },
    ))
}

pub fn softmax(call: &SoftmaxCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (x, shape) = (Rows::new(inputs, call.x)?, matrix_shape(call.x));
    Ok(Output::of_rows(
        call.x.dtype(),
        shape,
        shape[1],
        #[inline(always)]
        |row, out, scratch| {
            let x = x.row(row, scratch);
            let max = finite_max(x);
            for (out, x) in out.iter_mut().zip(x) {
                *out = exp(x - max);
            }
            math::scale(out, reciprocal_or_zero(sum(out)));
        },
    ))
}
