//! What follows a product, where the product's own kernel may not do it.

use crate::kernel::call::activation::Activation;
use crate::kernel::call::linear::JoinCall;
use crate::kernel::inputs::{Few, Inputs};
use crate::kernel::{cpu, dispatch};
use crate::ops::activation;
use candle_core::{CpuStorage, Result, Tensor};
use std::ops::Range;

/// `activation(product + bias) + residual`.
#[derive(Clone)]
pub struct Epilogue {
    /// `[rows]`.
    pub bias: Option<Tensor>,
    pub activation: Activation,
    /// `[tokens, rows]`.
    pub residual: Option<Tensor>,
}

impl dispatch::Kernel for JoinCall<'_> {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn tensors(&self) -> Few<&Tensor> {
        self.slabs.iter().chain(self.bias).chain(self.residual).collect()
    }

    fn cpu_fwd(&self, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
        cpu::linear::join(self, inputs)
    }
}

fn add(y: Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
    addend.map_or(Ok(y.clone()), |addend| activation::gated(Activation::Sum, &y, addend))
}

impl Epilogue {
    pub const NONE: &Self = &Self { bias: None, activation: Activation::Sum, residual: None };

    /// Whether a kernel can do it.
    pub fn is_fusable(&self) -> bool {
        let mut addends = self.bias.iter().chain(&self.residual);
        self.activation.has_kernel() && !addends.any(|addend| dispatch::needs_reference(&[addend]))
    }

    /// The part for some of the weight's rows.
    pub fn of_rows(&self, rows: &Range<usize>) -> Result<Self> {
        let part = |whole: &Tensor| whole.narrow(whole.rank() - 1, rows.start, rows.len());
        Ok(Self {
            bias: self.bias.as_ref().map(part).transpose()?,
            activation: self.activation,
            residual: self.residual.as_ref().map(part).transpose()?,
        })
    }

    /// The bias, with a row for each token.
    pub fn spread_bias(&self, shape: [usize; 2]) -> Result<Option<Tensor>> {
        self.bias.as_ref().map(|bias| bias.broadcast_as(&shape)).transpose()
    }

    /// Does it all, an op at a time.
    pub fn apply(&self, product: Tensor) -> Result<Tensor> {
        let bias = self.spread_bias(product.dims2()?.into())?;
        let activated = match (self.activation, add(product, bias.as_ref())?) {
            (Activation::Sum, y) => y,
            (function, y) => activation::alone(function, &y)?,
        };
        add(activated, self.residual.as_ref())
    }

    /// Puts a product's slabs side by side in `x`'s dtype, and does it all. On the CPU that is one pass.
    pub fn apply_to_slabs(&self, slabs: &[Tensor], x: &Tensor) -> Result<Tensor> {
        let (bias, residual, dtype) = (self.bias.as_ref(), self.residual.as_ref(), x.dtype());
        let in_turn = || self.apply(Tensor::cat(slabs, 1)?.to_dtype(dtype)?);
        let is_plain = bias.or(residual).is_none() && self.activation == Activation::Sum;
        if is_plain && slabs.len() == 1 && slabs[0].dtype() == dtype
            || dispatch::needs_reference(&[x])
        {
            return in_turn();
        }
        let shape = [x.dim(0)?, slabs.iter().map(|slab| slab.dims()[1]).sum()];
        let call = JoinCall { slabs, bias, activation: self.activation, residual, shape, dtype };
        dispatch::run(&call, x, &shape, in_turn)
    }

    /// Does it all to a product in bf16, in f32. The bias is added as the product is widened.
    pub fn apply_widened(&self, product: &Tensor) -> Result<Tensor> {
        let wide = activation::widened_sum(product, self.spread_bias(product.dims2()?.into())?)?;
        Self { bias: None, ..self.clone() }.apply(wide)
    }

    /// Has `multiply` do the part that cuBLAS can, and does the rest. cuBLAS adds its addend before its ReLU,
    /// and its GELU is not exact.
    #[cfg(feature = "cuda")]
    pub fn through_cublas(
        &self,
        takes_addend: bool,
        multiply: impl FnOnce(crate::kernel::cuda::linear::dense::Ending) -> Result<Tensor>,
    ) -> Result<Tensor> {
        use crate::kernel::cuda::linear::dense::{Ending, is_readable};
        let is_aligned = |bias: &Tensor| {
            let start = bias.layout().start_offset() * bias.dtype().size_in_bytes();
            bias.is_contiguous() && start.is_multiple_of(16)
        };
        let aligned = |bias: &Tensor| {
            if is_aligned(bias) { Ok(bias.clone()) } else { activation::copy(bias) }
        };
        let (bias, mut rest) = (self.bias.as_ref().map(aligned).transpose()?, self.clone());
        let has_relu = self.activation == Activation::Relu;
        let is_next = takes_addend && self.activation == Activation::Sum;
        let addend = rest.residual.take_if(|residual| is_next && is_readable(residual));
        let product = multiply(Ending { bias: bias.as_ref(), has_relu, addend: addend.as_ref() })?;
        let activation = if has_relu { Activation::Sum } else { self.activation };
        Self { bias: None, activation, ..rest }.apply(product)
    }
}
