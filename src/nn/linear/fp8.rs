//! Products whose tokens are rounded to FP8. What stands before one, a norm or a gate, goes into that rounding.

use super::epilogue::Epilogue;
use super::product::{Layer, normed};
use crate::kernel::call::linear::{Matrix, ProductCall};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::cuda::linear::{aligned, fp8, fp8::Tokens};
use crate::kernel::plan::linear::{Kernel, Plan};
use crate::kernel::plan::product::Route;
use crate::ops::activation;
use candle_core::{Result, Tensor};

fn with_tokens<T>(
    mut norm: Option<&RmsNorm>,
    x: &Tensor,
    work: impl FnOnce(Tokens) -> Result<T>,
) -> Result<T> {
    let is_aligned = |tensor: &Tensor| aligned(x.dtype(), [tensor]);
    let x = normed(norm.take_if(|norm| !is_aligned(norm.weight())), x)?;
    let x = if is_aligned(&x) { x } else { activation::copy(&x)? };
    work(Tokens { x: &x, norm, gating: None })
}

fn on_cublas(matrices: &[&Matrix], tokens: Tokens, epilogue: &Epilogue) -> Result<Tensor> {
    let takes_addend = epilogue.residual.as_ref().is_some_and(fp8::takes_addend);
    epilogue.through_cublas(takes_addend, |ending| fp8::multiply(matrices, tokens, ending))
}

pub fn multiply(
    matrices: &[&Matrix],
    norm: Option<&RmsNorm>,
    x: &Tensor,
    epilogue: &Epilogue,
) -> Result<Tensor> {
    with_tokens(norm, x, |tokens| on_cublas(matrices, tokens, epilogue))
}

/// Rounds `x` for the parts whose kernel reads it so. If all do, that leaves no norm to apply.
pub fn round_for_kernels(call: &mut ProductCall, x: &Tensor) -> Result<()> {
    let rounds = |route: &Route| matches!(route, Route::Cuda(Plan { kernel: Kernel::Fp8, .. }));
    if call.plan.routes.iter().any(rounds) {
        let rounded = with_tokens(call.norm, x, |tokens| tokens.rounded())?;
        for (part, route) in call.parts.iter_mut().zip(&call.plan.routes) {
            part.rounded_x = rounds(route).then(|| rounded.clone());
        }
        call.norm.take_if(|_| call.plan.routes.iter().all(rounds));
    }
    Ok(())
}

/// The layer's matrices, if they go to cuBLAS in FP8 as one.
fn matrices_for_cublas<'a>(layer: &Layer<'a>, x: &Tensor) -> Result<Option<Vec<&'a Matrix>>> {
    layer.check(x)?;
    let call =
        layer.planned(x, &None, &None)?.filter(|call| matches!(call.plan.routes[..], [Route::Fp8]));
    let call = call.filter(|_| layer.layer_norm.is_none());
    Ok(call.map(|call| [call.parts[0].matrix].into_iter().chain(call.parts[0].up).collect()))
}

/// `down(gated(x))` for a matrix of tokens. `None` unless the first goes to cuBLAS in FP8.
pub fn multiply_twice(gated: Layer, down: Layer, x: &Tensor) -> Result<Option<Tensor>> {
    let Some(matrices) = matrices_for_cublas(&gated, x)? else { return Ok(None) };
    let (both, rows) = (multiply(&matrices, gated.norm, x, Epilogue::NONE)?, matrices[0].rows);
    let (gate, up) = (both.narrow(1, 0, rows)?, both.narrow(1, rows, rows)?);
    let epilogue = Epilogue {
        bias: down.bias.cloned(),
        activation: down.activation,
        residual: down.residual.cloned(),
    };
    let takes_gate = down.norm.is_none() && epilogue.is_fusable();
    match matrices_for_cublas(&down, &gate)?.filter(|_| takes_gate) {
        Some(matrices) => on_cublas(
            &matrices,
            Tokens { x: &gate, norm: None, gating: Some((gated.activation, &up)) },
            &epilogue,
        ),
        None => down.forward(&activation::gated(gated.activation, &gate, &up)?),
    }
    .map(Some)
}
