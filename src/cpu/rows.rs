//! Reading rows of any dtype and strides as f32, and writing them back.

use super::math::vectorized;
use crate::inputs::Inputs;
use candle_core::{CpuStorage, DType, Layout, Result, Tensor, bail};
use half::{bf16, f16, slice::HalfFloatSliceExt, vec::HalfBitsVecExt};
use rayon::prelude::*;

/// Elements that are worth handing to another thread.
pub const TASK_SIZE: usize = 1 << 14;

#[derive(Clone, Copy)]
enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
}

/// A floating-point tensor, read along its last dimension.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    data: Floats<'a>,
    layout: &'a Layout,
    /// From one column to the next.
    step: usize,
}

impl<'a> Rows<'a> {
    pub fn new(inputs: &Inputs<'a, CpuStorage>, tensor: &'a Tensor) -> Result<Self> {
        let data = match inputs.storage(tensor)? {
            CpuStorage::F32(data) => Floats::F32(data),
            CpuStorage::F16(data) => Floats::F16(data),
            CpuStorage::BF16(data) => Floats::BF16(data),
            _ => bail!("there is no CPU kernel for {:?}", tensor.dtype()),
        };
        Ok(Self {
            data,
            layout: tensor.layout(),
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
        let mut offset = self.layout.start_offset();
        for (&size, stride) in self.layout.dims().iter().zip(self.layout.stride()).rev().skip(1) {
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
        self.read(offset_of(self.layout, index), buffer)
    }

    /// Like [`Self::at`], but always into `out`.
    #[inline(always)]
    pub fn copy(&self, index: &[usize], out: &mut [f32]) {
        self.convert(offset_of(self.layout, index), out);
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
        }
    }
}

// `half` branches on NaN in both directions, which stops a loop from being vectorised.
#[inline(always)]
fn widen_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
fn narrow_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if x.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16) as u16)
}

#[inline(always)]
pub fn offset_of(layout: &Layout, index: &[usize]) -> usize {
    layout.start_offset() + index.iter().zip(layout.stride()).map(|(i, s)| i * s).sum::<usize>()
}

/// Rounds each element to the nearest that `dtype` has.
#[inline(always)]
pub fn round_to(dtype: DType, x: &mut [f32]) {
    match dtype {
        DType::BF16 => x.iter_mut().for_each(|x| *x = widen_bf16(narrow_bf16(*x))),
        DType::F16 => {
            for chunk in x.chunks_mut(256) {
                let halves = &mut [f16::ZERO; 256][..chunk.len()];
                halves.convert_from_f32_slice(chunk);
                halves.convert_to_f32_slice(chunk);
            }
        }
        _ => {}
    }
}

/// An index tensor's values, in row-major order.
pub fn read_indices(inputs: &Inputs<CpuStorage>, tensor: &Tensor) -> Result<Vec<i64>> {
    let offsets = tensor.strided_index();
    Ok(match inputs.storage(tensor)? {
        _ if tensor.elem_count() == 0 => Vec::new(),
        CpuStorage::U32(data) => offsets.map(|i| data[i].into()).collect(),
        CpuStorage::I32(data) => offsets.map(|i| data[i].into()).collect(),
        CpuStorage::I64(data) => offsets.map(|i| data[i]).collect(),
        _ => bail!("{:?} is not an index dtype", tensor.dtype()),
    })
}

/// A contiguous result, filled in row by row.
pub struct Output(pub CpuStorage);

impl Output {
    pub fn new(dtype: DType, len: usize) -> Self {
        // Integer zeros come from the allocator untouched.
        Self(match dtype {
            DType::F16 => CpuStorage::F16(vec![0u16; len].reinterpret_into()),
            DType::BF16 => CpuStorage::BF16(vec![0u16; len].reinterpret_into()),
            _ => CpuStorage::F32(vec![0.; len]),
        })
    }

    /// Makes `rows` rows of `width`. See [`Self::fill`].
    pub fn of_rows(
        dtype: DType,
        [rows, width]: [usize; 2],
        scratch: usize,
        compute: impl RowFn,
    ) -> CpuStorage {
        let mut output = Self::new(dtype, rows * width);
        output.fill(0, [rows, width], scratch, compute);
        output.0
    }

    /// Fills rows from element `start` on, in parallel, by `compute(row, out, scratch)`. Mark that
    /// `#[inline(always)]`, so that it is [`vectorized`].
    pub fn fill(
        &mut self,
        start: usize,
        [rows, width]: [usize; 2],
        scratch: usize,
        compute: impl RowFn,
    ) {
        let range = start..start + rows * width;
        match &mut self.0 {
            CpuStorage::F32(data) => each_row(&mut data[range], width, scratch, compute),
            CpuStorage::F16(data) => each_row(
                &mut data[range],
                width,
                width + scratch,
                #[inline(always)]
                |row, out, scratch| {
                    let (wide, scratch) = scratch.split_at_mut(width);
                    compute(row, wide, scratch);
                    out.convert_from_f32_slice(wide);
                },
            ),
            CpuStorage::BF16(data) => each_row(
                &mut data[range],
                width,
                width + scratch,
                #[inline(always)]
                |row, out, scratch| {
                    let (wide, scratch) = scratch.split_at_mut(width);
                    compute(row, wide, scratch);
                    out.iter_mut().zip(wide).for_each(|(out, x)| *out = narrow_bf16(*x));
                },
            ),
            _ => unreachable!("`new` makes no other dtype"),
        }
    }
}

pub trait RowFn: Fn(usize, &mut [f32], &mut [f32]) + Sync {}
impl<F: Fn(usize, &mut [f32], &mut [f32]) + Sync> RowFn for F {}

fn each_row<T: Send>(
    data: &mut [T],
    width: usize,
    scratch: usize,
    compute: impl Fn(usize, &mut [T], &mut [f32]) + Sync,
) {
    if data.is_empty() {
        return;
    }
    let task_rows = TASK_SIZE.div_ceil(width);
    let run_task = |scratch: &mut Vec<f32>, (task, rows): (usize, &mut [T])| {
        vectorized(
            #[inline(always)]
            || {
                for (i, row) in rows.chunks_exact_mut(width).enumerate() {
                    compute(task * task_rows + i, row, scratch);
                }
            },
        );
    };
    if data.len() <= width.max(2 * TASK_SIZE) {
        run_task(&mut vec![0.; scratch], (0, data));
    } else {
        let tasks = data.par_chunks_mut(task_rows * width).enumerate();
        tasks.for_each_init(|| vec![0.; scratch], run_task);
    }
}

/// Writes `row` into a cache from `offset` on, keeping finite values finite in f16.
pub fn write_row(cache: &mut CpuStorage, offset: usize, step: usize, row: &[f32]) {
    fn scatter<T>(data: &mut [T], step: usize, row: &[f32], narrow: impl Fn(f32) -> T) {
        data.iter_mut().step_by(step.max(1)).zip(row).for_each(|(out, &x)| *out = narrow(x));
    }
    let limit = f16::MAX.to_f32();
    let saturate = |x: f32| f16::from_f32(if x.is_finite() { x.clamp(-limit, limit) } else { x });
    match cache {
        CpuStorage::F32(data) => scatter(&mut data[offset..], step, row, |x| x),
        CpuStorage::F16(data) => scatter(&mut data[offset..], step, row, saturate),
        CpuStorage::BF16(data) => scatter(&mut data[offset..], step, row, narrow_bf16),
        _ => unreachable!("other dtypes take the reference"),
    }
}

/// A tensor as `[rows, width]`. A scalar is one row of one.
pub fn matrix_shape(tensor: &Tensor) -> [usize; 2] {
    let width = tensor.dims().last().copied().unwrap_or(1);
    [tensor.elem_count() / width.max(1), width]
}
