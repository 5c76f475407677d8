use super::math::{self, dot, exp, finite_max, reciprocal_or_zero, round_to, sum, vectorized};
use super::output::Output;
use super::rows::{Rows, matrix_shape};
use crate::kernel::call::group_norm::GroupNormCall;
use crate::kernel::call::norm::{self as call, Added, NormCall, SoftmaxCall};
use crate::kernel::inputs::Inputs;
use candle_core::{CpuStorage, Result, Tensor};

/// A norm that is ready to apply.
pub struct Norm {
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
    eps: f32,
    removes_mean: bool,
}

impl Norm {
    pub fn new(inputs: &Inputs<CpuStorage>, norm: call::Norm, width: usize) -> Result<Self> {
        let read = |tensor: Option<&Tensor>, offset: f32| {
            let (rows, mut row) = (Rows::optional(inputs, tensor)?, vec![0.; width]);
            vectorized(
                #[inline(always)]
                || {
                    if let Some(rows) = rows {
                        rows.copy(&[], &mut row);
                    }
                    row.iter_mut().for_each(|element| *element += offset);
                },
            );
            Result::Ok(row)
        };
        let bias = norm.bias.map(|bias| read(Some(bias), 0.)).transpose()?;
        let (eps, removes_mean) = (norm.eps as f32, norm.removes_mean);
        Ok(Self { weight: read(norm.weight, norm.offset)?, bias, eps, removes_mean })
    }

    #[inline(always)]
    pub fn apply(&self, x: &[f32], out: &mut [f32]) {
        let (width, mut mean) = (x.len() as f32, 0.);
        // The variance is that of the centred row, so a large mean cancels nothing.
        let squares = if self.removes_mean {
            mean = sum(x) / width;
            out.iter_mut().zip(x).for_each(|(out, x)| *out = x - mean);
            dot(out, out)
        } else {
            dot(x, x)
        };
        let scale = 1. / (squares / width + self.eps).sqrt();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(&self.weight) {
            *out = (x - mean) * scale * weight;
        }
        if let Some(bias) = &self.bias {
            out.iter_mut().zip(bias).for_each(|(out, bias)| *out += bias);
        }
    }
}

pub fn normalize(call: &NormCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (dtype, shape @ [_, width]) = (call.x.dtype(), matrix_shape(&call.x));
    if let (true, Some(scale), Some(shift)) = (call.is_adaptive, call.norm.weight, call.norm.bias) {
        return normalize_adaptively(call, [scale, shift], inputs);
    }
    let (x, norm) = (Rows::new(inputs, &call.x)?, Norm::new(inputs, call.norm, width)?);
    let Some(residual) = Rows::optional(inputs, call.residual(Added::Before))? else {
        let residual = Rows::optional(inputs, call.residual(Added::After))?;
        return Ok(Output::of_rows(
            dtype,
            shape,
            width,
            #[inline(always)]
            |row, out, scratch| {
                norm.apply(x.row(row, scratch), out);
                if let Some(residual) = residual {
                    round_to(dtype, out);
                    out.iter_mut().zip(residual.row(row, scratch)).for_each(|(out, x)| *out += x);
                }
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

fn normalize_adaptively(
    call: &NormCall,
    [scale, shift]: [&Tensor; 2],
    inputs: &Inputs<CpuStorage>,
) -> Result<CpuStorage> {
    let (x, shape @ [_, width]) = (Rows::new(inputs, &call.x)?, matrix_shape(&call.x));
    let (scale, shift) = (Rows::new(inputs, scale)?, Rows::new(inputs, shift)?);
    let plain = Norm::new(inputs, call::Norm { weight: None, bias: None, ..call.norm }, width)?;
    Ok(Output::of_rows(
        call.x.dtype(),
        shape,
        width,
        #[inline(always)]
        |row, out, scratch| {
            plain.apply(x.row(row, scratch), out);
            out.iter_mut().zip(scale.row(row, scratch)).for_each(|(out, by)| *out += *out * by);
            out.iter_mut().zip(shift.row(row, scratch)).for_each(|(out, by)| *out += by);
        },
    ))
}

pub fn group_norm(call: &GroupNormCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (x, shape @ [_, width]) = (Rows::new(inputs, &call.x)?, matrix_shape(&call.x));
    let (norm, group_channels) = (call.norm, width / call.channel_len);
    let [mut weights, mut biases] = [(); 2].map(|()| vec![0.; norm.groups * group_channels]);
    Rows::new(inputs, &call.weight)?.copy(&[], &mut weights);
    Rows::new(inputs, &call.bias)?.copy(&[], &mut biases);
    Ok(Output::of_rows(
        call.x.dtype(),
        shape,
        0,
        #[inline(always)]
        |row, out, _| {
            x.copy(&[row], out);
            let mean = sum(out) / width as f32;
            out.iter_mut().for_each(|x| *x -= mean);
            let deviation = (dot(out, out) / width as f32 + norm.eps as f32).sqrt();
            let first = row % norm.groups * group_channels;
            for (channel, out) in (first..).zip(out.chunks_exact_mut(call.channel_len)) {
                let (weight, bias) = (weights[channel], biases[channel]);
                out.iter_mut().for_each(|x| *x = *x / deviation * weight + bias);
                if norm.has_silu {
                    out.iter_mut().for_each(|x| *x *= math::sigmoid(*x));
                }
            }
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
