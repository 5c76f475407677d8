//! Describing tensors to kernels, and telling whether they allow 16-byte accesses.

use super::launch::Launcher;
use crate::kernel::abi::{
    self, Divisor, Heads, Indices, NormWeight, Numbers, PACK_BYTES, PerHead, Ptr, Rows,
};
use crate::kernel::call::activation::Activation;
use crate::kernel::call::invariance;
use crate::kernel::call::norm::RmsNorm;
use candle_core::{DType, Layout, Result, Tensor, bail};

pub fn dtype_code(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => abi::DTYPE_F16,
        DType::BF16 => abi::DTYPE_BF16,
        DType::F8E4M3 => abi::DTYPE_E4M3,
        DType::U8 => abi::DTYPE_U8,
        _ => abi::DTYPE_F32,
    }
}

pub fn activation_code(activation: Activation) -> u32 {
    match activation {
        Activation::Silu => abi::ACTIVATION_SILU,
        Activation::GeluTanh => abi::ACTIVATION_GELU_TANH,
        Activation::GeluErf => abi::ACTIVATION_GELU_ERF,
        Activation::Sigmoid => abi::ACTIVATION_SIGMOID,
        Activation::Relu => abi::ACTIVATION_RELU,
        Activation::QuickGelu => abi::ACTIVATION_QUICK_GELU,
        Activation::Sum => abi::ACTIVATION_SUM,
        Activation::Stock(_) => unreachable!("these take the reference"),
    }
}

/// Strides in bytes. That of a dimension of size 1 means nothing, and is taken as zero.
fn byte_strides(layout: &Layout, dtype: DType) -> impl DoubleEndedIterator<Item = u64> {
    let strides = layout.dims().iter().zip(layout.stride());
    strides.map(
        move |(&size, stride)| if size > 1 { (stride * dtype.size_in_bytes()) as u64 } else { 0 },
    )
}

/// Decides between a kernel's `wide` and `scalar` forms, from everything that it will touch.
#[derive(Clone, Copy)]
pub struct Packing {
    dtype: DType,
    pub wide: bool,
}

impl Packing {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, wide: true }
    }

    /// Elements in a pack.
    pub fn size(self) -> usize {
        if self.wide { PACK_BYTES as usize / self.dtype.size_in_bytes() } else { 1 }
    }

    /// Wide packs must divide this many columns.
    pub fn columns(&mut self, count: usize) {
        self.wide &= count.is_multiple_of(self.size());
    }

    /// Wide packs need every row of this view to be aligned and without gaps. A storage itself is
    /// always aligned.
    pub fn layout(&mut self, layout: &Layout, dtype: DType) {
        let mut strides = byte_strides(layout, dtype);
        let dense = strides.next_back() == Some(dtype.size_in_bytes() as u64);
        let start = super::launch::start_of(layout, dtype);
        // In a cache of a narrower dtype, a pack has fewer bytes.
        let access = (self.size() * dtype.size_in_bytes()).min(PACK_BYTES as usize) as u64;
        self.wide &= dense && strides.chain([start]).all(|bytes| bytes % access == 0);
        // Under batch invariance, a single row must take the same form of the kernel as several
        // rows would.
        if let (true, &[1, .., _], &[stride, ..]) =
            (invariance::is_wanted(), layout.dims(), layout.stride())
        {
            self.wide &= ((stride * dtype.size_in_bytes()) as u64).is_multiple_of(access);
        }
    }

    pub fn tensors<'a>(&mut self, tensors: impl IntoIterator<Item = &'a Tensor>) {
        for tensor in tensors {
            self.layout(tensor.layout(), tensor.dtype());
            self.columns(tensor.dims().last().copied().unwrap_or(1));
        }
    }

    /// The end of its kernel's name.
    pub fn suffix(self) -> String {
        [self.dtype.as_str(), if self.wide { "wide" } else { "scalar" }].join("_")
    }
}

/// Describes a view of rank 4, or of rank 3 without the outer dimension.
pub fn heads(data: Ptr, layout: &Layout, dtype: DType) -> Heads {
    let mut strides = byte_strides(layout, dtype).rev();
    let [dim_stride, head_stride, token_stride, outer_stride] =
        [(); 4].map(|()| strides.next().unwrap_or(0));
    Heads { data, outer_stride, token_stride, head_stride, dim_stride }
}

impl Launcher<'_> {
    /// The tensor must be contiguous or of rank 5 at most.
    pub fn rows(&mut self, tensor: &Tensor) -> Result<Rows> {
        let mut rows = Rows { data: self.read(tensor)?, ..Rows::default() };
        let mut dims =
            tensor.dims().iter().rev().zip(byte_strides(tensor.layout(), tensor.dtype()).rev());
        rows.column_stride = dims.next().map_or(0, |(_, stride)| stride);

        // Neighbouring dimensions merge wherever one continues the other.
        let mut run = 1;
        for (&size, stride) in dims.filter(|(size, _)| **size > 1) {
            if run == 1 {
                rows.outer_stride = stride;
            } else if stride != run as u64 * rows.outer_stride {
                let level = rows.inner_rank as usize;
                if level == rows.inner_sizes.len() {
                    bail!("internal error: a view has more strides than a kernel takes");
                }
                (rows.inner_sizes[level], rows.inner_strides[level]) =
                    (Divisor::new(run), rows.outer_stride);
                (rows.inner_rank, rows.outer_stride, run) = (rows.inner_rank + 1, stride, 1);
            }
            run *= size;
        }
        Ok(rows)
    }

    pub fn optional_rows(&mut self, tensor: Option<&Tensor>) -> Result<Rows> {
        tensor.map_or(Ok(Rows::default()), |tensor| self.rows(tensor))
    }

    pub fn heads(&mut self, tensor: &Tensor) -> Result<Heads> {
        Ok(heads(self.read(tensor)?, tensor.layout(), tensor.dtype()))
    }

    /// A matrix, or a vector as one row.
    pub fn numbers<'t>(&mut self, tensor: impl Into<Option<&'t Tensor>>) -> Result<Numbers> {
        let Some(tensor) = tensor.into() else { return Ok(Numbers::default()) };
        let Heads { data, head_stride: row_stride, dim_stride: column_stride, .. } =
            self.heads(tensor)?;
        Ok(Numbers { data, row_stride, column_stride, dtype: dtype_code(tensor.dtype()) })
    }

    /// Along the last dimension.
    pub fn indices(&mut self, tensor: Option<&Tensor>) -> Result<Indices> {
        let Some(tensor) = tensor else { return Ok(Indices::default()) };
        let stride = byte_strides(tensor.layout(), tensor.dtype()).next_back().unwrap_or(0);
        Ok(Indices {
            data: self.read(tensor)?,
            stride,
            wide: u32::from(tensor.dtype() == DType::I64),
        })
    }

    pub fn per_head(&mut self, tensor: Option<&Tensor>) -> Result<PerHead> {
        let Rows { data, column_stride: stride, .. } = self.optional_rows(tensor)?;
        Ok(PerHead { data, stride, dtype: tensor.map_or(0, |tensor| dtype_code(tensor.dtype())) })
    }

    pub fn norm_weight(&mut self, norm: Option<&RmsNorm>) -> Result<NormWeight> {
        let Some(norm) = norm else { return Ok(NormWeight::default()) };
        let Rows { data, column_stride: stride, .. } = self.rows(norm.weight())?;
        Ok(NormWeight { data, stride, offset: norm.weight_offset(), eps: norm.eps() as f32 })
    }
}

/// A tensor's last dimension. A scalar counts as one column.
pub fn width(tensor: &Tensor) -> usize {
    tensor.dims().last().copied().unwrap_or(1)
}
