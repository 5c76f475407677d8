//! Reading rows of any dtype and strides as f32.

use super::math::widen_bf16;
use crate::kernel::inputs::Inputs;
use candle_core::{CpuStorage, Layout, Result, Tensor, bail};
use float8::F8E4M3;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use std::sync::LazyLock;

static FP8_VALUES: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|code| F8E4M3::from_bits(code as u8).to_f32()));

#[derive(Clone, Copy)]
enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
    Fp8(&'a [F8E4M3]),
    /// Attention's boolean mask, which is read as what it adds to the scores.
    Mask(&'a [u8]),
}

/// A floating-point tensor, read along its last dimension.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    data: Floats<'a>,
    layout: &'a Layout,
    /// The layout's, which it gives only by calls that aren't inlined.
    start: usize,
    strides: &'a [usize],
    /// From one column to the next.
    step: usize,
}

impl<'a> Rows<'a> {
    pub fn new(inputs: &Inputs<'a, CpuStorage>, tensor: &'a Tensor) -> Result<Self> {
        let data = match inputs.storage(tensor)? {
            CpuStorage::F32(data) => Floats::F32(data),
            CpuStorage::F16(data) => Floats::F16(data),
            CpuStorage::BF16(data) => Floats::BF16(data),
            CpuStorage::F8E4M3(data) => Floats::Fp8(data),
            CpuStorage::U8(data) => Floats::Mask(data),
            _ => bail!("there is no CPU kernel for {:?}", tensor.dtype()),
        };
        Ok(Self {
            data,
            layout: tensor.layout(),
            start: tensor.layout().start_offset(),
            strides: tensor.stride(),
            step: tensor.stride().last().copied().unwrap_or(1),
        })
    }

    pub fn optional(
        inputs: &Inputs<'a, CpuStorage>,
        tensor: Option<&'a Tensor>,
    ) -> Result<Option<Self>> {
        tensor.map(|tensor| Self::new(inputs, tensor)).transpose()
    }

    /// Row `number`, counting through all the leading dimensions. See [`Self::at`].
    #[inline(always)]
    pub fn row<'b>(&self, mut number: usize, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        let mut offset = self.start;
        for (&size, stride) in self.layout.dims().iter().zip(self.strides).rev().skip(1) {
            if number < size {
                offset += number * stride;
                break;
            }
            offset += number % size * stride;
            number /= size;
        }
        self.read(offset, buffer)
    }

    /// As many elements as `buffer` holds, from `index` on: in `buffer`, unless they can be borrowed.
    #[inline(always)]
    pub fn at<'b>(&self, index: &[usize], buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        self.read(self.offset(index), buffer)
    }

    /// A row of a matrix as it lies in memory, if that is in bf16 without gaps.
    #[inline(always)]
    pub fn bf16_row(&self, row: usize, len: usize) -> Option<&'a [bf16]> {
        let (Floats::BF16(data), 1) = (self.data, self.step) else { return None };
        Some(&data[self.offset(&[row])..][..len])
    }

    /// Like [`Self::at`], but always into `out`.
    #[inline(always)]
    pub fn copy(&self, index: &[usize], out: &mut [f32]) {
        self.convert(self.offset(index), out);
    }

    /// A column of a matrix.
    pub fn copy_column(&self, column: usize, out: &mut [f32]) {
        let down = Self { step: self.strides[0], ..*self };
        down.convert(self.offset(&[0, column]), out);
    }

    /// A column of a matrix from row `top` on, as [`Self::at`] gives a row.
    #[inline(always)]
    pub fn column<'b>(&self, [top, column]: [usize; 2], buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        let down = Self { step: self.strides[0], ..*self };
        down.read(self.offset(&[top, column]), buffer)
    }

    #[inline(always)]
    fn offset(&self, index: &[usize]) -> usize {
        self.start + index.iter().zip(self.strides).map(|(i, stride)| i * stride).sum::<usize>()
    }

    #[inline(always)]
    fn read<'b>(&self, offset: usize, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if let (Floats::F32(data), 1) = (self.data, self.step) {
            return &data[offset..offset + buffer.len()];
        }
        self.convert(offset, buffer);
        buffer
    }

    #[inline(always)]
    fn convert(&self, offset: usize, out: &mut [f32]) {
        #[inline(always)]
        fn gather<T: Copy>(data: &[T], step: usize, out: &mut [f32], widen: impl Fn(T) -> f32) {
            if step == 1 {
                out.iter_mut().zip(data).for_each(|(out, &x)| *out = widen(x));
            } else {
                out.iter_mut().enumerate().for_each(|(i, out)| *out = widen(data[i * step]));
            }
        }
        match self.data {
            Floats::F32(data) => gather(&data[offset..], self.step, out, |x| x),
            Floats::F16(data) if self.step == 1 => {
                data[offset..offset + out.len()].convert_to_f32_slice(out)
            }
            Floats::F16(data) => gather(&data[offset..], self.step, out, f16::to_f32),
            Floats::BF16(data) => gather(&data[offset..], self.step, out, widen_bf16),
            Floats::Mask(data) => {
                let addend = |is_visible| if is_visible == 0 { f32::NEG_INFINITY } else { 0. };
                gather(&data[offset..], self.step, out, addend)
            }
            Floats::Fp8(data) => {
                let values = &*FP8_VALUES;
                gather(&data[offset..], self.step, out, |x| values[usize::from(x.to_bits())])
            }
        }
    }
}

#[inline(always)]
pub fn offset_of(layout: &Layout, index: &[usize]) -> usize {
    layout.start_offset() + index.iter().zip(layout.stride()).map(|(i, s)| i * s).sum::<usize>()
}

/// An index tensor's values, in row-major order.
pub fn read_indices(inputs: &Inputs<CpuStorage>, tensor: &Tensor) -> Result<Vec<i64>> {
    let offsets = tensor.strided_index();
    Ok(match inputs.storage(tensor)? {
        _ if tensor.elem_count() == 0 => Vec::new(),
        CpuStorage::U8(data) => offsets.map(|i| data[i].into()).collect(),
        CpuStorage::U32(data) => offsets.map(|i| data[i].into()).collect(),
        CpuStorage::I32(data) => offsets.map(|i| data[i].into()).collect(),
        CpuStorage::I64(data) => offsets.map(|i| data[i]).collect(),
        _ => bail!("{:?} is not an index dtype", tensor.dtype()),
    })
}

/// A tensor as `[rows, width]`. A scalar is one row of one.
pub fn matrix_shape(tensor: &Tensor) -> [usize; 2] {
    let width = tensor.dims().last().copied().unwrap_or(1);
    [tensor.elem_count() / width.max(1), width]
}
