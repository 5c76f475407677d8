//! Runs a layer on fused kernels where they apply, and otherwise as matrix products between ops.

use crate::abi::encoding::TILE_ROWS;
use crate::inputs::Few;
use crate::ops::{activation, kernel};
use crate::spec::activation::Activation;
use crate::spec::linear::{Matrix, Part, ProductCall, Rounding, Selection};
use crate::spec::{Check, norm::RmsNorm};
use crate::weight::unpack::{gather_columns, unpack};
use crate::{cpu, dispatch};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use std::ops::Range;

kernel!(ProductCall<'_>, linear::product, |call| ProductCall::tensors(call));

/// The most weights that are unpacked at once. On the CPU they should stay in its cache.
const GPU_SLAB: usize = 128 << 20;
const CPU_SLAB: usize = 1 << 20;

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

/// A matrix stays the view that it is.
fn reshaped(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if x.dims() == dims { Ok(x.clone()) } else { x.reshape(dims) }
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
        if let Some(call) = self.fused(&x, &bias, &residual)? {
            return dispatch::run_kernel(&call, &x, dims);
        }

        let x = self.norm.map_or(Ok(x.clone()), |norm| norm.forward(&x))?;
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

    /// The layer as one call, with what the kernels leave out done beforehand, if kernels apply.
    fn fused(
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
        let Self { check, norm, activation, .. } = *self;
        let mut call =
            ProductCall { check, parts, raw: true, norm, activation, bias, residual, dtype };
        let takes_raw = match x.device() {
            _ if dispatch::needs_reference(&call.tensors()) => None,
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => crate::cuda::linear::support(&call, device)?,
            _ => call.parts.iter().all(cpu::linear::applies).then_some(false),
        };
        let Some(raw) = takes_raw else { return Ok(None) };
        if !raw {
            let x = call.norm.take().map_or(Ok(x.clone()), |norm| norm.forward(x))?;
            call.raw = false;
            for part in &mut call.parts {
                part.x = sorted(part.matrix, &x)?;
            }
        }
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = x.device() {
            for part in &mut call.parts {
                match crate::cuda::linear::input_to_make(part, device)? {
                    Some(wanted) if wanted != dtype => {
                        part.x = activation::copy(&part.x)?.to_dtype(wanted)?
                    }
                    Some(_) => part.x = activation::copy(&part.x)?,
                    None => {}
                }
            }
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
        let y = match alone.fused(x, &None, &None)? {
            Some(call) => dispatch::run_kernel(&call, x, &call.shape())?,
            #[cfg(feature = "cuda")]
            None if crate::cuda::linear::rounds_to_bf16(matrix, x)? => {
                alone.forward(&x.to_dtype(DType::BF16)?)?.to_dtype(x.dtype())?
            }
            #[cfg(fp8_products)]
            None if crate::cuda::linear::fp8::applies(matrix, x)? => {
                crate::cuda::linear::fp8::multiply(matrix, x)?
            }
            None => return multiply_in_slabs(matrix, &sorted(matrix, x)?, addend),
        };
        add(y, addend)
    }
}

fn add(y: Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
    addend.map_or(Ok(y.clone()), |addend| activation::gated(Activation::Sum, &y, addend))
}

/// `x` in the order of the matrix's columns.
fn sorted(matrix: &Matrix, x: &Tensor) -> Result<Tensor> {
    matrix.order.as_ref().map_or(Ok(x.clone()), |order| gather_columns(x, &order.sort))
}

fn check_weight(check: Check, matrix: &Matrix, x: &Tensor) -> Result<()> {
    let widened = x.device().is_cpu()
        && matches!((matrix.data.dtype(), x.dtype()), (DType::F16 | DType::BF16, DType::F32));
    match matrix.packed.is_some() || matrix.rounding == Rounding::Half || widened {
        true => check.device("the weight", &matrix.data, x),
        false => check.alike("the weight", &matrix.data, x),
    }
}

fn multiply_in_slabs(matrix: &Matrix, x: &Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
    // candle's CPU product has no bf16, and accumulates f16 in f16 on some processors.
    let (dtype, slab) = match (x.device(), x.dtype()) {
        (Device::Cpu, DType::F64) => (DType::F64, CPU_SLAB),
        (Device::Cpu, _) => (DType::F32, CPU_SLAB),
        (_, dtype) => (dtype, GPU_SLAB),
    };
    let whole = matrix.packed.is_none() && matrix.data.dtype() == dtype;
    let step = if whole {
        matrix.rows
    } else {
        (slab / matrix.columns).next_multiple_of(TILE_ROWS).max(TILE_ROWS)
    };
    // cuBLAS is many times slower for a result whose rows aren't 16-byte aligned.
    let aligned =
        if x.device().is_cuda() && matrix.rows > 1024 { matrix.rows / 8 * 8 } else { matrix.rows };
    let slabs = (0..aligned).step_by(step).map(|first| first..aligned.min(first + step));
    let slabs: Vec<_> =
        slabs.chain((aligned < matrix.rows).then_some(aligned..matrix.rows)).collect();
    let wide = contiguous(x.to_dtype(dtype)?)?;
    let part = |rows: &Range<usize>, addend| {
        dense_product(&wide, &unpack(matrix, Selection::Range(rows.clone()), dtype)?, addend)
    };
    match &slabs[..] {
        [all] if dtype == x.dtype() => part(all, addend),
        _ => {
            let parts = slabs.iter().map(|rows| part(rows, None)).collect::<Result<Vec<_>>>()?;
            add(Tensor::cat(&parts, 1)?.to_dtype(x.dtype())?, addend)
        }
    }
}

fn contiguous(x: Tensor) -> Result<Tensor> {
    if x.is_contiguous() { Ok(x) } else { activation::copy(&x)?.contiguous() }
}

/// `x rowsᵀ + addend`, for a contiguous `x`.
fn dense_product(x: &Tensor, rows: &Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() && !dispatch::needs_reference(&[x, rows, addend.unwrap_or(x)]) {
        use crate::cuda::linear::dense::{is_readable, multiply};
        let rows = if is_readable(rows) { rows.clone() } else { contiguous(rows.clone())? };
        return match addend.is_none_or(is_readable) {
            true => multiply(x, &rows, addend),
            false => add(multiply(x, &rows, None)?, addend),
        };
    }
    let transposed = rows.t()?;
    let transposed =
        if transposed.is_contiguous() { transposed } else { contiguous(rows.clone())?.t()? };
    add(x.matmul(&transposed)?, addend)
}
