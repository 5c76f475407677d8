//! Runs a layer on fused kernels where they apply, and otherwise as matrix products between ops.

use super::slabs::{add, multiply_in_slabs};
use crate::kernel::call::activation::Activation;
use crate::kernel::call::linear::{Matrix, NormAdd, Part, ProductCall, Rounding, Selection};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::{Check, invariance};
use crate::kernel::dispatch;
use crate::kernel::inputs::Few;
use crate::kernel::plan::product::{LayerPlan, Route};
use crate::ops::unpack::{gather_columns, unpack};
use crate::ops::{self, activation, kernel};
use candle_core::{Context, D, DType, Module, Result, Tensor};
#[cfg(feature = "cuda")]
use {crate::kernel::cuda::linear as cuda, candle_core::Device};

kernel!(ProductCall<'_>, linear::product, |call| ProductCall::tensors(call));

pub struct Layer<'a> {
    pub check: Check,
    /// One below the other.
    pub weight: &'a [Matrix],
    pub up: Option<&'a [Matrix]>,
    /// `weight` above `up`, if they lie so in memory.
    pub stacked: Option<&'a Matrix>,
    pub norm: Option<&'a RmsNorm>,
    pub activation: Activation,
    pub bias: Option<&'a Tensor>,
    pub residual: Option<&'a Tensor>,
}

/// Reshapes, unless the shape is right already: candle would copy a strided view even then.
pub fn reshaped(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if x.dims() == dims { Ok(x.clone()) } else { x.reshape(dims) }
}

pub fn normed(norm: Option<&RmsNorm>, x: &Tensor) -> Result<Tensor> {
    norm.map_or(Ok(x.clone()), |norm| norm.forward(x))
}

impl<'a> Layer<'a> {
    pub fn plain(check: Check, weight: &'a [Matrix]) -> Self {
        let (up, stacked, norm, bias, residual) = Default::default();
        Self { check, weight, up, stacked, norm, activation: Activation::Sum, bias, residual }
    }

    /// Returns the result's shape.
    fn check(&self, xs: &Tensor) -> Result<Vec<usize>> {
        let (check, columns) = (self.check, self.weight[0].columns);
        check.float("x", xs)?;
        if check.width("x", xs)? != columns {
            return Err(check.bad_shape("x", xs, format_args!("[.., {columns}]")));
        }
        for matrix in self.weight.iter().chain(self.up.into_iter().flatten()) {
            check_weight(check, matrix, xs)?;
        }
        let rows = self.weight.iter().map(|matrix| matrix.rows).sum();
        let dims = [&xs.dims()[..xs.rank() - 1], &[rows]].concat();
        for (name, addend, dims) in
            [("bias", self.bias, &[rows][..]), ("residual", self.residual, &dims)]
        {
            addend.map_or(Ok(()), |addend| check.operand(name, addend, dims, xs))?;
        }
        self.norm.map_or(Ok(()), |norm| norm.check(check, "the norm's weight", xs))?;
        Ok(dims)
    }

    pub fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let (dims, columns) = (self.check(xs)?, self.weight[0].columns);
        let (tokens, rows) = (xs.elem_count() / columns, dims[dims.len() - 1]);
        if tokens == 0 {
            return Tensor::zeros(dims, xs.dtype(), xs.device());
        }
        self.check.countable("the number of tokens", &[tokens])?;
        let x = reshaped(xs, &[tokens, columns])?;
        let bias = self.bias.map(|bias| bias.broadcast_as((tokens, rows))).transpose()?;
        let residual =
            self.residual.map(|residual| reshaped(residual, &[tokens, rows])).transpose()?;
        if let Some(call) = self.planned(&x, &bias, &residual)?.filter(|call| call.plan.is_fused())
        {
            return run_fused(call, &x, &dims);
        }

        let x = normed(self.norm, &x)?;
        let y = match (self.stacked, self.up) {
            (Some(both), _) => {
                let y = self.multiply(std::slice::from_ref(both), &x, None)?;
                let half = |first| y.narrow(D::Minus1, first, rows);
                activation::gated(self.activation, &half(0)?, &half(rows)?)?
            }
            (_, Some(up)) => {
                let gate = self.multiply(self.weight, &x, None)?;
                activation::gated(self.activation, &gate, &self.multiply(up, &x, None)?)?
            }
            _ if bias.is_none() && matches!(self.activation, Activation::Sum) => {
                return reshaped(&self.multiply(self.weight, &x, residual.as_ref())?, &dims);
            }
            _ => match (self.activation, self.multiply(self.weight, &x, bias.as_ref())?) {
                (Activation::Sum, y) => y,
                (function, y) => activation::alone(function, &y)?,
            },
        };
        reshaped(&add(y, residual.as_ref())?, &dims)
    }

    /// The layer's result for `norm(xs)`. The norm is fused if the layer has none of its own.
    pub fn forward_behind(self, norm: Option<&'a RmsNorm>, xs: &Tensor) -> Result<Tensor> {
        match self.norm {
            Some(_) => self.forward(&normed(norm, xs)?),
            None => Self { norm, ..self }.forward(xs),
        }
    }

    /// Applies the norm and the residual of `step` to `xs`. Returns the layer's result for that
    /// sum, and the sum.
    pub fn forward_norm_add(&self, xs: &Tensor, step: NormAdd<'a>) -> Result<(Tensor, Tensor)> {
        #[cfg(feature = "cuda")]
        if let Some(both) = self.with_norm_add_in_kernel(xs, step)? {
            return Ok(both);
        }
        let sum = ops::rms_norm_add(xs, step.residual, step.norm)?;
        Ok((self.forward(&sum)?, sum))
    }

    #[cfg(feature = "cuda")]
    fn with_norm_add_in_kernel(
        &self,
        xs: &Tensor,
        step: NormAdd<'a>,
    ) -> Result<Option<(Tensor, Tensor)>> {
        use crate::kernel::call::norm::{Added, NormCall};
        let columns = self.weight[0].columns;
        if !xs.device().is_cuda() || xs.elem_count() != columns {
            return Ok(None);
        }
        NormCall::new("rms_norm_add", xs, Some((Added::After, step.residual)), step.norm)?;
        let (dims, bias) = (self.check(xs)?, self.bias.map(|bias| bias.unsqueeze(0)).transpose()?);
        let Some(call) = self.planned(&reshaped(xs, &[1, columns])?, &bias, &None)? else {
            return Ok(None);
        };
        let (rows, call) = (call.shape()[1], ProductCall { norm_add: Some(step), ..call });
        if dispatch::needs_reference(&call.tensors()) || !cuda::takes_norm_add(&call) {
            return Ok(None);
        }
        let both = dispatch::run_kernel(&call, xs, rows + columns)?;
        Ok(Some((
            both.narrow(0, 0, rows)?.reshape(dims)?,
            both.narrow(0, rows, columns)?.reshape(xs.shape())?,
        )))
    }

    /// The layer as one call, with its plan. `None` if a gate and its `up` are of different kinds.
    fn planned(
        &self,
        x: &Tensor,
        bias: &Option<Tensor>,
        residual: &Option<Tensor>,
    ) -> Result<Option<ProductCall<'a>>> {
        let part = |(i, matrix): (usize, &'a Matrix)| {
            let up = match self.up {
                Some(up) => {
                    Some(up.get(i).filter(|up| up.is_like(matrix) && up.rows == matrix.rows)?)
                }
                None => None,
            };
            Some(Part { matrix, up, x: x.clone() })
        };
        let Some(parts) = self.weight.iter().enumerate().map(part).collect::<Option<Few<_>>>()
        else {
            return Ok(None);
        };
        let (bias, residual, dtype) = (bias.clone(), residual.clone(), x.dtype());
        let (&Self { check, norm, activation, .. }, invariant) = (self, invariance::is_wanted());
        let plan = LayerPlan::of(parts.iter().map(|_| Route::Gemm));
        let mut call = ProductCall {
            check,
            parts,
            plan,
            invariant,
            norm,
            activation,
            bias,
            residual,
            dtype,
            norm_add: None,
        };
        if !dispatch::needs_reference(&call.tensors()) {
            call.plan = match x.device() {
                #[cfg(feature = "cuda")]
                Device::Cuda(device) => cuda::plan(&call.parts, norm, invariant, device)?,
                _ => LayerPlan::of(call.parts.iter().map(|part| {
                    let dense = part
                        .matrix
                        .packed
                        .is_none()
                        .then(|| part.matrix.data.dtype().size_in_bytes());
                    Route::on_cpu(part.tokens(), dense, invariant)
                })),
            };
        }
        Ok(Some(call))
    }

    /// `x Wᵀ + addend` for a matrix of tokens.
    fn multiply(&self, weight: &[Matrix], x: &Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
        let [matrix] = weight else {
            let parts = weight.chunks(1).map(|matrix| self.multiply(matrix, x, None));
            return add(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?, addend);
        };
        let alone = Layer::plain(self.check, weight);
        let call =
            alone.planned(x, &None, &None)?.context("internal error: a product has no plan")?;
        let y = match call.plan.routes[0] {
            Route::Cuda(_) | Route::Cpu => run_fused(call, x, &[x.dim(0)?, matrix.rows])?,
            Route::RoundedToBf16 => {
                alone.forward(&x.to_dtype(DType::BF16)?)?.to_dtype(x.dtype())?
            }
            Route::DenseCopy => {
                let rows = activation::copy(&unpack(
                    matrix,
                    Selection::Range(0..matrix.rows),
                    x.dtype(),
                )?)?;
                let dense = [Matrix::new(rows, None, [matrix.rows, matrix.columns])];
                Layer::plain(self.check, &dense).forward(&sorted(matrix, x)?)?
            }
            #[cfg(fp8_products)]
            Route::Fp8 if cuda::aligned(x.dtype(), [x]) => cuda::fp8::multiply(matrix, x)?,
            #[cfg(fp8_products)]
            Route::Fp8 => cuda::fp8::multiply(matrix, &activation::copy(x)?)?,
            _ => return multiply_in_slabs(matrix, &sorted(matrix, x)?, addend),
        };
        add(y, addend)
    }
}

/// Runs a call whose plan is fused, after doing to `x` what its kernels leave out.
fn run_fused(mut call: ProductCall, x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if !call.plan.takes_raw_input {
        let x = normed(call.norm.take(), x)?;
        for part in &mut call.parts {
            part.x = sorted(part.matrix, &x)?;
        }
    }
    #[cfg(feature = "cuda")]
    for (part, route) in call.parts.iter_mut().zip(&call.plan.routes) {
        if let Route::Cuda(plan) = route
            && let Some(dtype) = cuda::input_to_make(part, plan)
        {
            part.x = activation::copy(&part.x)?.to_dtype(dtype)?;
        }
    }
    dispatch::run_kernel(&call, x, dims)
}

/// `x` in the order of the matrix's columns.
fn sorted(matrix: &Matrix, x: &Tensor) -> Result<Tensor> {
    matrix.order.as_ref().map_or(Ok(x.clone()), |order| gather_columns(x, &order.sort))
}

pub fn check_weight(check: Check, matrix: &Matrix, x: &Tensor) -> Result<()> {
    let widened = x.device().is_cpu()
        && matches!((matrix.data.dtype(), x.dtype()), (DType::F16 | DType::BF16, DType::F32));
    match matrix.packed.is_some() || matrix.rounding == Rounding::Half || widened {
        true => check.device("the weight", &matrix.data, x),
        false => check.alike("the weight", &matrix.data, x),
    }
}
