use super::math::{self, dot, exp, finite_max, reciprocal_or_zero, round_to, sum, vectorized};
use super::output::Output;
use super::rows::{Rows, matrix_shape};
use crate::inputs::Inputs;
use crate::spec::norm::{NormCall, RmsNorm, SoftmaxCall};
use candle_core::{CpuStorage, Result};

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
    let (dtype, shape @ [_, width]) = (call.x.dtype(), matrix_shape(call.x));
    let (x, norm) = (Rows::new(inputs, call.x)?, Norm::new(inputs, call.norm)?);
    let Some(residual) = Rows::optional(inputs, call.residual)? else {
        return Ok(Output::of_rows(
            dtype,
            shape,
            width,
            #[inline(always)]
            |row, out, scratch| {
                norm.apply(x.row(row, scratch), out);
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
            norm.apply(sum, normed);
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
