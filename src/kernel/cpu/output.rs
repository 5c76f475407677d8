//! Writing rows of f32 into a result or a cache of any dtype.

use super::machine::threads;
use super::math::{narrow_bf16, vectorized};
use crate::kernel::inputs::Few;
use candle_core::{CpuStorage, DType};
use half::{bf16, f16, slice::HalfFloatSliceExt};

/// Elements that are worth handing to another thread.
pub const TASK_SIZE: usize = 1 << 14;

/// A contiguous result, filled in row by row.
pub struct Output(pub CpuStorage);

impl Output {
    pub fn new(dtype: DType, len: usize) -> Self {
        Self(match dtype {
            DType::F16 => CpuStorage::F16(threads::zeroed(len)),
            DType::BF16 => CpuStorage::BF16(threads::zeroed(len)),
            _ => CpuStorage::F32(threads::zeroed(len)),
        })
    }

    pub fn rows_mut(&mut self, width: usize) -> Few<RowMut<'_>> {
        match &mut self.0 {
            CpuStorage::F32(data) => data.chunks_mut(width).map(RowMut::F32).collect(),
            CpuStorage::F16(data) => data.chunks_mut(width).map(RowMut::F16).collect(),
            CpuStorage::BF16(data) => data.chunks_mut(width).map(RowMut::BF16).collect(),
            _ => unreachable!("`new` makes no other dtype"),
        }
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

    /// Makes two such results, one after the other, in one pass over the inputs. `compute`'s `out`
    /// is a row of the first and then a row of the second.
    pub fn of_row_pairs(
        dtype: DType,
        [rows, width]: [usize; 2],
        scratch: usize,
        compute: impl RowFn,
    ) -> CpuStorage {
        let Self(mut storage) = Self::new(dtype, 2 * rows * width);
        match &mut storage {
            CpuStorage::F32(data) => {
                each_pair(data, width, scratch, compute, <[f32]>::copy_from_slice)
            }
            CpuStorage::F16(data) => {
                each_pair(data, width, scratch, compute, <[f16]>::convert_from_f32_slice)
            }
            CpuStorage::BF16(data) => each_pair(data, width, scratch, compute, narrow_row),
            _ => unreachable!("`new` makes no other dtype"),
        }
        storage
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
            CpuStorage::F16(data) => each_narrowed_row(
                &mut data[range],
                width,
                scratch,
                compute,
                <[f16]>::convert_from_f32_slice,
            ),
            CpuStorage::BF16(data) => {
                each_narrowed_row(&mut data[range], width, scratch, compute, narrow_row)
            }
            _ => unreachable!("`new` makes no other dtype"),
        }
    }
}

/// What is left to write of one row of a result.
pub enum RowMut<'a> {
    F32(&'a mut [f32]),
    F16(&'a mut [f16]),
    BF16(&'a mut [bf16]),
}

impl RowMut<'_> {
    pub fn take_front(&mut self, len: usize) -> Self {
        match self {
            Self::F32(row) => Self::F32(row.split_off_mut(..len).unwrap_or_default()),
            Self::F16(row) => Self::F16(row.split_off_mut(..len).unwrap_or_default()),
            Self::BF16(row) => Self::BF16(row.split_off_mut(..len).unwrap_or_default()),
        }
    }

    #[inline(always)]
    pub fn write(self, values: &[f32]) {
        match self {
            Self::F32(row) => row.copy_from_slice(values),
            Self::F16(row) => row.convert_from_f32_slice(values),
            Self::BF16(row) => narrow_row(row, values),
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
        threads::for_each(
            data.chunks_mut(task_rows * width).enumerate(),
            || vec![0.; scratch],
            run_task,
        );
    }
}

/// Computes each row in f32, at the start of the scratch, and then narrows it into place.
fn each_narrowed_row<T: Send>(
    data: &mut [T],
    width: usize,
    scratch: usize,
    compute: impl RowFn,
    narrow: impl Fn(&mut [T], &[f32]) + Sync,
) {
    each_row(
        data,
        width,
        width + scratch,
        #[inline(always)]
        |row, out, scratch| {
            let (wide, scratch) = scratch.split_at_mut(width);
            compute(row, wide, scratch);
            narrow(out, wide);
        },
    );
}

fn each_pair<T: Send>(
    data: &mut [T],
    width: usize,
    scratch: usize,
    compute: impl RowFn,
    narrow: impl Fn(&mut [T], &[f32]) + Sync,
) {
    let task_rows = TASK_SIZE.div_ceil(width);
    let (firsts, seconds) = data.split_at_mut(data.len() / 2);
    let tasks = firsts.chunks_mut(task_rows * width).zip(seconds.chunks_mut(task_rows * width));
    threads::for_each(
        tasks.enumerate(),
        || vec![0.; 2 * width + scratch],
        |scratch, (task, (firsts, seconds))| {
            let (wide, scratch) = scratch.split_at_mut(2 * width);
            let pairs = firsts.chunks_exact_mut(width).zip(seconds.chunks_exact_mut(width));
            vectorized(
                #[inline(always)]
                || {
                    for (row, (first, second)) in (task * task_rows..).zip(pairs) {
                        compute(row, wide, scratch);
                        narrow(first, &wide[..width]);
                        narrow(second, &wide[width..]);
                    }
                },
            );
        },
    );
}

#[inline(always)]
fn narrow_row(out: &mut [bf16], wide: &[f32]) {
    out.iter_mut().zip(wide).for_each(|(out, x)| *out = narrow_bf16(*x));
}

/// Writes `row` into a cache from `offset` on, keeping finite values finite in f16 and FP8.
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
        CpuStorage::F8E4M3(data) => {
            scatter(&mut data[offset..], step, row, float8::F8E4M3::from_f32)
        }
        _ => unreachable!("other dtypes take the reference"),
    }
}
