use super::machine::simd::with_simd;
use super::math::{normal_cdf, sigmoid};
use super::output::Output;
use super::rows::{Rows, matrix_shape};
use crate::kernel::call::activation::{Activation, ActivationCall, QUICK_GELU_SLOPE};
use crate::kernel::inputs::Inputs;
use candle_core::{CpuStorage, Result};
use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

#[inline(always)]
pub fn activate(activation: Activation, x: &[f32], out: &mut [f32]) {
    let pairs = out.iter_mut().zip(x);
    match activation {
        Activation::Silu => {
            for (out, &x) in pairs {
                *out = x * sigmoid(x);
            }
        }
        // 0.5 (1 + tanh(u)) is sigmoid(2u), which doesn't cancel for negative x.
        Activation::GeluTanh => {
            for (out, &x) in pairs {
                *out = x * sigmoid(SQRT_2 * FRAC_2_SQRT_PI * x * (1. + 0.044715 * x * x));
            }
        }
        Activation::Sigmoid => {
            for (out, &x) in pairs {
                *out = sigmoid(x);
            }
        }
        Activation::QuickGelu => {
            for (out, &x) in pairs {
                *out = x * sigmoid(QUICK_GELU_SLOPE * x);
            }
        }
        Activation::Relu => pairs.for_each(|(out, &x)| *out = x.max(0.)),
        Activation::Stock(_) => unreachable!("these take the reference"),
        Activation::Sum => pairs.for_each(|(out, &x)| *out = x),
        Activation::GeluErf => gelu_erf(x, out),
    }
}

fn gelu_erf(x: &[f32], out: &mut [f32]) {
    with_simd!(x86: Avx512; |simd| for (out, &x) in out.iter_mut().zip(x) {
        *out = x * normal_cdf(simd, x);
    })
}

pub fn activation(call: &ActivationCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (gate, up) = (Rows::new(inputs, &call.gate)?, Rows::optional(inputs, call.up.as_ref())?);
    let shape = matrix_shape(&call.gate);
    Ok(Output::of_rows(
        call.dtype,
        shape,
        shape[1],
        #[inline(always)]
        |row, out, scratch| {
            activate(call.activation, gate.row(row, scratch), out);
            if let Some(cap) = call.soft_cap {
                out.iter_mut().for_each(|x| *x = cap * (*x / cap).tanh());
            }
            if let Some(up) = up {
                let pairs = out.iter_mut().zip(up.row(row, scratch));
                match call.activation {
                    Activation::Sum => pairs.for_each(|(out, up)| *out += up),
                    _ => pairs.for_each(|(out, up)| *out *= up),
                }
            }
        },
    ))
}
