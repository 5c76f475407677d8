//! Runs a layer as one kernel where one applies, and otherwise as a matrix product between ops.

use super::quantized;
use super::weight::{Kind, Weight, unpack};
use crate::ops::{activation, kernel};
use crate::spec::activation::Activation;
use crate::spec::linear::{Matrix, ProductCall, Selection};
use crate::spec::{Check, norm::RmsNorm};
use crate::{cpu, dispatch};
use candle_core::{DType, Device, Module, Result, Tensor};

kernel!(ProductCall<'_>, linear::product, |call| ProductCall::tensors(call));

/// The most weights that are unpacked at once. On the CPU they should stay in its cache.
const GPU_SLAB: usize = 64 << 20;
const CPU_SLAB: usize = 1 << 20;

pub struct Layer<'a> {
    pub check: Check,
    pub weight: &'a Weight,
    pub up: Option<&'a Weight>,
    /// `weight` above `up`, if they lie so in memory.
    pub stacked: Option<&'a Weight>,
    pub norm: Option<&'a RmsNorm>,
    pub bias: Option<&'a Tensor>,
    pub residual: Option<&'a Tensor>,
}

/// A matrix stays the view that it is.
fn reshaped(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if x.dims() == dims { Ok(x.clone()) } else { x.reshape(dims) }
}

impl Layer<'_> {
    /// Returns the result's shape.
    fn check(&self, xs: &Tensor) -> Result<Vec<usize>> {
        let (check, [rows, columns]) = (self.check, self.weight.shape());
        check.float("x", xs)?;
        if check.width("x", xs)? != columns {
            return Err(check.bad_shape("x", xs, format_args!("[.., {columns}]")));
        }
        for weight in [self.weight].into_iter().chain(self.up) {
            check_weight(check, weight, xs)?;
        }
        let dims = [&xs.dims()[..xs.rank() - 1], &[rows]].concat();
        for (name, addend, dims) in
            [("bias", self.bias, &[rows][..]), ("residual", self.residual, &dims)]
        {
            addend.map_or(Ok(()), |addend| {
                check.shape(name, addend, dims).and(check.alike(name, addend, xs))
            })?;
        }
        self.norm.map_or(Ok(()), |norm| norm.check(check, "the norm's weight", xs))?;
        Ok(dims)
    }

    pub fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let (dims, [rows, columns]) = (self.check(xs)?, self.weight.shape());
        let tokens = xs.elem_count() / columns;
        if tokens == 0 {
            return Tensor::zeros(dims, xs.dtype(), xs.device());
        }
        let x = reshaped(xs, &[tokens, columns])?;
        let bias = self.bias.map(|bias| bias.broadcast_as((tokens, rows))).transpose()?;
        let residual =
            self.residual.map(|residual| reshaped(residual, &[tokens, rows])).transpose()?;

        let (matrix, up) = (self.weight.matrix(), self.up.and_then(Weight::matrix));
        if let Some(matrix) =
            matrix.filter(|m| self.up.is_none() || up.is_some_and(|up| up.packed == m.packed))
        {
            let (x, bias, residual) = (x.clone(), bias.clone(), residual.clone());
            let call =
                ProductCall { check: self.check, x, norm: self.norm, matrix, up, bias, residual };
            if let Some(call) = for_kernel(call)? {
                return dispatch::run_kernel(&call, &call.x, dims);
            }
        }
        let x = self.norm.map_or(Ok(x.clone()), |norm| norm.forward(&x))?;
        let mut y = match (self.stacked, self.up) {
            (Some(both), _) => activation::swiglu(&multiply(both, &x)?)?,
            (_, Some(up)) => activation::silu_mul(&multiply(self.weight, &x)?, &multiply(up, &x)?)?,
            _ => multiply(self.weight, &x)?,
        };
        for addend in bias.iter().chain(&residual) {
            y = activation::gated(Activation::Sum, &y, addend)?;
        }
        reshaped(&y, &dims)
    }
}

fn check_weight(check: Check, weight: &Weight, x: &Tensor) -> Result<()> {
    match &weight.0 {
        Kind::Matrix(Matrix { data, packed: None, .. }) => check.alike("the weight", data, x),
        Kind::Matrix(Matrix { data, .. }) => check.device("the weight", data, x),
        Kind::Quantized(tensor) => check.that(
            tensor.device().same_device(x.device()),
            "the weight's device",
            tensor.device(),
            "x's",
        ),
        Kind::Stacked(parts) => parts.iter().try_for_each(|part| check_weight(check, part, x)),
    }
}

/// Does beforehand what the kernel leaves out, or returns `None` if no kernel applies.
fn for_kernel(mut call: ProductCall) -> Result<Option<ProductCall>> {
    let (applies, takes_norm) = match call.x.device() {
        _ if dispatch::needs_reference(&call.tensors()) => (false, false),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::cuda::linear::support(&call, device)?,
        _ => (call.tokens() <= cpu::linear::MAX_TOKENS, false),
    };
    if let Some(norm) = call.norm.take_if(|_| applies && !takes_norm) {
        call.x = norm.forward(&call.x)?;
    }
    #[cfg(feature = "cuda")]
    if applies
        && call.x.device().is_cuda()
        && !crate::cuda::linear::aligned(call.x.dtype(), [&call.x])
    {
        call.x = activation::copy(&call.x)?;
    }
    Ok(applies.then_some(call))
}

/// `x Wᵀ` for a matrix of tokens.
fn multiply(weight: &Weight, x: &Tensor) -> Result<Tensor> {
    match &weight.0 {
        Kind::Matrix(matrix) => multiply_in_slabs(matrix, x),
        Kind::Quantized(tensor) => quantized::multiply(tensor, x),
        Kind::Stacked(parts) => {
            let layer = |weight| Layer {
                check: Check("linear"),
                weight,
                up: None,
                stacked: None,
                norm: None,
                bias: None,
                residual: None,
            };
            Tensor::cat(
                &parts.iter().map(|part| layer(part).forward(x)).collect::<Result<Vec<_>>>()?,
                1,
            )
        }
    }
}

fn multiply_in_slabs(matrix: &Matrix, x: &Tensor) -> Result<Tensor> {
    // candle's CPU product has no bf16, and accumulates f16 in f16 on some processors.
    let (dtype, slab) = match (x.device(), x.dtype()) {
        (Device::Cpu, DType::F64) => (DType::F64, CPU_SLAB),
        (Device::Cpu, _) => (DType::F32, CPU_SLAB),
        (_, dtype) => (dtype, GPU_SLAB),
    };
    let whole = matrix.packed.is_none() && matrix.data.dtype() == dtype;
    let step =
        if whole { matrix.rows } else { (slab / matrix.columns).next_multiple_of(16).max(16) };
    // cuBLAS is many times slower for a result whose rows aren't 16-byte aligned.
    let aligned =
        if x.device().is_cuda() && matrix.rows > 1024 { matrix.rows / 8 * 8 } else { matrix.rows };
    let slabs = (0..aligned).step_by(step).map(|first| first..aligned.min(first + step));
    let slabs = slabs.chain((aligned < matrix.rows).then_some(aligned..matrix.rows));
    let contiguous =
        |t: Tensor| if t.is_contiguous() { Ok(t) } else { activation::copy(&t)?.contiguous() };
    let wide = contiguous(x.to_dtype(dtype)?)?;
    let part = |rows| {
        let rows = unpack(matrix, Selection::Range(rows), dtype)?;
        let transposed = rows.t()?;
        wide.matmul(&if transposed.is_contiguous() { transposed } else { contiguous(rows)?.t()? })
    };
    Tensor::cat(&slabs.map(part).collect::<Result<Vec<_>>>()?, 1)?.to_dtype(x.dtype())
}
