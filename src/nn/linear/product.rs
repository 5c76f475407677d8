//! Runs a layer on fused kernels where they apply, and otherwise as matrix products between ops.

use super::epilogue::Epilogue;
#[cfg(fp8_products)]
use super::fp8;
use super::slabs::multiply_in_slabs;
use crate::kernel::call::activation::Activation;
use crate::kernel::call::layer_norm::LayerNorm;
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

#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub check: Check,
    /// One below the other.
    pub weight: &'a [Matrix],
    pub up: Option<&'a [Matrix]>,
    /// `weight` above `up`, if they lie so in memory.
    pub stacked: Option<&'a Matrix>,
    pub norm: Option<&'a RmsNorm>,
    /// In place of that. No product's kernel applies it.
    pub layer_norm: Option<&'a LayerNorm>,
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
        let (up, stacked, norm, layer_norm, bias, residual) = Default::default();
        let activation = Activation::Sum;
        Self { check, weight, up, stacked, norm, layer_norm, activation, bias, residual }
    }

    pub fn with_norm(self, any: Option<&'a LayerNorm>) -> Self {
        let norm = any.and_then(LayerNorm::as_rms_norm);
        Self { norm, layer_norm: any.filter(|_| norm.is_none()), ..self }
    }

    /// Returns the result's shape.
    pub(super) fn check(&self, xs: &Tensor) -> Result<Vec<usize>> {
        let (check, columns) = (self.check, self.weight[0].columns);
        check.float("x", xs)?;
        self.activation.check_for_layer(check)?;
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
        if let Some(norm) = self.layer_norm {
            return Self { layer_norm: None, ..*self }.forward(&norm.forward(xs)?);
        }
        let (tokens, rows) = (xs.elem_count() / columns, dims[dims.len() - 1]);
        if tokens == 0 {
            return Tensor::zeros(dims, xs.dtype(), xs.device());
        }
        self.check.countable("the number of tokens", &[tokens])?;
        let x = reshaped(xs, &[tokens, columns])?;
        let bias = self.bias.map(|bias| bias.broadcast_as((tokens, rows))).transpose()?;
        let residual =
            self.residual.map(|residual| reshaped(residual, &[tokens, rows])).transpose()?;
        let call = self.planned(&x, &bias, &residual)?;
        let (bias, activation) = (self.bias.cloned(), self.activation);
        let epilogue = Epilogue { bias, activation, residual };
        let gated_halves = |y: Tensor| {
            let half = |first| y.narrow(D::Minus1, first, rows);
            activation::gated(activation, &half(0)?, &half(rows)?)
        };
        match call {
            Some(call) if call.plan.is_fused() => return run_fused(call, &x, &dims),
            #[cfg(fp8_products)]
            Some(ProductCall { parts, plan, .. }) if matches!(plan.routes[..], [Route::Fp8]) => {
                let matrices = Vec::from_iter(parts[0].matrices());
                let product = |epilogue| fp8::multiply(&matrices, self.norm, &x, epilogue);
                let y = match self.up {
                    Some(_) => gated_halves(product(Epilogue::NONE)?)?,
                    None => product(&epilogue)?,
                };
                return reshaped(&y, &dims);
            }
            _ => {}
        }

        let x = normed(self.norm, &x)?;
        let product = |weight| multiply(self.check, weight, &x, Epilogue::NONE);
        let y = match (self.stacked, self.up) {
            (Some(both), _) => gated_halves(product(std::slice::from_ref(both))?)?,
            (_, Some(up)) => {
                activation::gated(self.activation, &product(self.weight)?, &product(up)?)?
            }
            _ => multiply(self.check, self.weight, &x, &epilogue)?,
        };
        reshaped(&y, &dims)
    }

    /// The layer's result for `norm(xs)`. The norm is fused if the layer has none of its own.
    pub fn forward_behind(self, norm: Option<&'a RmsNorm>, xs: &Tensor) -> Result<Tensor> {
        match self.norm.is_some() || self.layer_norm.is_some() {
            true => self.forward(&normed(norm, xs)?),
            false => Self { norm, ..self }.forward(xs),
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
        if !xs.device().is_cuda() || xs.elem_count() != columns || self.layer_norm.is_some() {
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
    pub(super) fn planned(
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
            Some(Part { matrix, up, x: x.clone(), rounded_x: None })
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
        if activation.has_kernel() && !dispatch::needs_reference(&call.tensors()) {
            call.plan = match x.device() {
                #[cfg(feature = "cuda")]
                Device::Cuda(device) => cuda::plan(&call.parts, norm, invariant, device)?,
                _ => LayerPlan::of(call.parts.iter().map(|part| Route::on_cpu(part, invariant))),
            };
        }
        Ok(Some(call))
    }
}

/// `x Wᵀ` and the epilogue, for a matrix of tokens.
fn multiply(check: Check, weight: &[Matrix], x: &Tensor, epilogue: &Epilogue) -> Result<Tensor> {
    if !epilogue.is_fusable() {
        let (mut rest, none) = (epilogue.clone(), Epilogue::NONE.clone());
        let bias = rest.bias.take_if(|bias| !dispatch::needs_reference(&[bias]));
        return rest.apply(multiply(check, weight, x, &Epilogue { bias, ..none })?);
    }
    let [matrix] = weight else {
        let mut end = 0;
        let parts = weight.chunks(1).map(|one| {
            end += one[0].rows;
            multiply(check, one, x, &epilogue.of_rows(&(end - one[0].rows..end))?)
        });
        return Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1);
    };
    let (alone, shape) = (Layer::plain(check, weight), [x.dim(0)?, matrix.rows]);
    let call = alone.planned(x, &None, &None)?.context("internal error: a product has no plan")?;
    match call.plan.routes[0] {
        Route::Cuda(_) | Route::Cpu => {
            let (bias, residual) = (epilogue.spread_bias(shape)?, epilogue.residual.clone());
            run_fused(
                ProductCall { bias, activation: epilogue.activation, residual, ..call },
                x,
                &shape,
            )
        }
        Route::RoundedToBf16 => epilogue.apply_widened(&alone.forward(&x.to_dtype(DType::BF16)?)?),
        Route::DenseCopy => {
            let rows =
                activation::copy(&unpack(matrix, Selection::Range(0..matrix.rows), x.dtype())?)?;
            let dense = [Matrix::new(rows, None, [matrix.rows, matrix.columns])];
            multiply(check, &dense, &sorted(matrix, x)?, epilogue)
        }
        #[cfg(fp8_products)]
        Route::Fp8 => fp8::multiply(&[matrix], None, x, epilogue),
        _ => multiply_in_slabs(matrix, &sorted(matrix, x)?, epilogue),
    }
}

/// Runs a call whose plan is fused, after doing to `x` what its kernels leave out.
fn run_fused(mut call: ProductCall, x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    #[cfg(fp8_products)]
    fp8::round_for_kernels(&mut call, x)?;
    if !call.plan.takes_raw_input {
        let x = normed(call.norm.take(), x)?;
        for part in &mut call.parts {
            part.x = sorted(part.matrix, &x)?;
        }
    }
    #[cfg(feature = "cuda")]
    make_readable(&mut call)?;
    dispatch::run_kernel(&call, x, dims)
}

/// Gives each part's kernel its `x` as it must have it.
#[cfg(feature = "cuda")]
fn make_readable(call: &mut ProductCall) -> Result<()> {
    let mut earlier: Option<(Tensor, Tensor)> = None;
    for (part, route) in call.parts.iter_mut().zip(&call.plan.routes) {
        let Route::Cuda(plan) = route else { continue };
        if let Some(dtype) = cuda::input_to_make(part, plan).filter(|_| part.rounded_x.is_none()) {
            part.x = activation::copy(&part.x)?.to_dtype(dtype)?;
        }
        if plan.kernel == crate::kernel::plan::linear::Kernel::Int8 {
            // The parts of a stack mostly have one x.
            let rounded = match earlier.take().filter(|(x, _)| x.id() == part.x.id()) {
                Some((_, rounded)) => rounded,
                None => cuda::int8::rounded(&part.x, part.matrix.columns, None)?,
            };
            (part.rounded_x, earlier) = (Some(rounded.clone()), Some((part.x.clone(), rounded)));
        }
    }
    Ok(())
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
