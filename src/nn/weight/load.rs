//! Brings a tensor from a file to its device in parts, on every core, without holding it whole.

use super::pack::{self, Order, RowBlock, nibbles::BAND_ROWS};
use super::slice::{self, Target};
use super::{Weight, check_size};
use crate::kernel::abi::encoding::{Encoding, TILE_ROWS};
use crate::kernel::call::linear::Matrix;
use bytemuck::Pod;
use candle_core::{DType, Device, Result, Tensor, WithDType, bail};
use rayon::prelude::*;
use std::{borrow::Cow, fs::File, ops::Range};

/// Small enough for a core's cache, and large enough for the bus.
const PART_BYTES: usize = 1 << 20;

/// Parts are smaller than `PART_BYTES` where a tensor would otherwise have too few to give every core one.
fn part_bytes(all_bytes: usize) -> usize {
    match all_bytes > PART_BYTES {
        true => PART_BYTES.min(all_bytes.div_ceil(rayon::current_num_threads())),
        false => PART_BYTES,
    }
}

/// A tensor's bytes.
pub enum Bytes<'a> {
    Memory(Cow<'a, [u8]>),
    /// From this offset on.
    File(&'a File, u64),
    /// A concatenation of pieces of other bytes, each with its end in the concatenation and in its
    /// source.
    Gathered(&'a Bytes<'a>, Vec<[usize; 2]>),
    /// Written on demand, from an offset on.
    Computed(&'a (dyn Fn(usize, &mut [u8]) + Sync)),
}

impl<'a> Bytes<'a> {
    pub fn gathered(all: &'a Bytes, runs: impl Iterator<Item = Range<usize>>) -> Self {
        let (mut ends, mut len) = (Vec::<[usize; 2]>::new(), 0);
        for run in runs {
            len += run.len();
            ends.pop_if(|[_, end]| *end == run.start);
            ends.push([len, run.end]);
        }
        Self::Gathered(all, ends)
    }

    pub fn copy(&self, mut start: usize, mut out: &mut [u8]) -> Result<()> {
        match self {
            Self::Memory(bytes) => out.copy_from_slice(&bytes[start..start + out.len()]),
            Self::File(file, first) => read_at(file, first + start as u64, out)?,
            Self::Computed(write) => write(start, out),
            Self::Gathered(all, ends) => {
                for &[here, there] in &ends[ends.partition_point(|&[here, _]| here <= start)..] {
                    let len = out.len().min(here - start);
                    let Some(piece @ [_, ..]) = out.split_off_mut(..len) else { break };
                    all.copy(there - (here - start), piece)?;
                    start += len;
                }
            }
        }
        Ok(())
    }

    /// The first `len`, read on every core, into `spare` if that has room.
    pub fn to_vec(&self, len: usize, spare: Vec<u8>) -> Result<Vec<u8>> {
        let mut all = if len <= spare.capacity() { spare } else { vec![0; len] };
        all.resize(len, 0);
        let each = part_bytes(len);
        let parts = all.par_chunks_mut(each).enumerate();
        parts.try_for_each(|(part, out)| self.copy(part * each, out)).map(|()| all)
    }

    /// In `buffer`, unless they can be borrowed.
    pub fn get<'b>(&'b self, range: Range<usize>, buffer: &'b mut Vec<u8>) -> Result<&'b [u8]> {
        if let Self::Memory(bytes) = self {
            return Ok(&bytes[range]);
        }
        buffer.resize(range.len(), 0);
        self.copy(range.start, buffer).map(|()| &buffer[..])
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, out: &mut [u8]) -> std::io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, offset: u64, out: &mut [u8]) -> std::io::Result<()> {
    use std::io::{Read, Seek, SeekFrom};
    // On this platform a file has one position for all threads, so reads take turns.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(out))
}

/// Makes `count` runs of `run` elements. `fill(first run, out, buffer)` writes some whole runs.
fn build<T: WithDType + Pod>(
    [count, run]: [usize; 2],
    device: &Device,
    fill: impl Fn(usize, &mut [u8], &mut Vec<u8>) -> Result<()> + Sync,
) -> Result<Tensor> {
    // A packed weight's run is a tile. AWQ has `BAND_ROWS` rows in one cache line, so a part has a multiple of those rows,
    // or two parts would fetch the same line.
    let run_bytes = run * size_of::<T>();
    let runs =
        part_bytes(count * run_bytes).div_ceil(run_bytes).next_multiple_of(BAND_ROWS / TILE_ROWS);
    let fill = |part: usize, out: &mut [T], buffer: &mut Vec<u8>| {
        fill(part * runs, bytemuck::cast_slice_mut(out), buffer)
    };
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device {
        return crate::kernel::cuda::upload::in_parts(gpu, [count, run], runs * run, fill);
    }
    let mut data = vec![T::zero(); count * run];
    let parts = data.par_chunks_mut(runs * run).enumerate();
    parts.try_for_each_init(Vec::new, |buffer, (part, out)| fill(part, out, buffer))?;
    Tensor::from_vec(data, (count, run), device)
}

/// A tensor of floats, as it is stored.
pub fn dense(bytes: &Bytes, dtype: DType, shape: &[usize], device: &Device) -> Result<Tensor> {
    let size = [shape.iter().product(), 1];
    let fill = |first, out: &mut [u8], _: &mut _| bytes.copy(first * dtype.size_in_bytes(), out);
    let flat = match dtype {
        _ if size[0] == 0 => Tensor::zeros(0, dtype, device),
        DType::F16 => build::<half::f16>(size, device, fill),
        DType::BF16 => build::<half::bf16>(size, device, fill),
        DType::F32 => build::<f32>(size, device, fill),
        DType::F64 => build::<f64>(size, device, fill),
        _ => bail!("internal error: {dtype:?} is not stored dense"),
    };
    flat?.reshape(shape)
}

pub fn check_shape(name: &str, got: &[usize], expected: &[usize]) -> Result<()> {
    if got != expected {
        candle_core::bail!(
            "the tensor {name} has shape {got:?}, but the model's settings imply {expected:?}"
        );
    }
    Ok(())
}

/// A matrix of floats, as a weight for activations of `dtype`. The CPU multiplies f32 by 16-bit weights.
pub fn dense_weight(
    (bytes, stored): (&Bytes, DType),
    shape: [usize; 2],
    dtype: DType,
    Target { device, slice }: Target,
) -> Result<Weight> {
    let tensor = match slice {
        Some(slice) => {
            check_shape(&slice.name, &shape, &slice.shape)?;
            let shape = [&slice.rows, &slice.columns].map(|runs| slice::count(runs));
            dense(&slice.elements(bytes, stored.size_in_bytes()), stored, &shape, device)?
        }
        None => dense(bytes, stored, &shape, device)?,
    };
    let narrow = matches!(stored, DType::F16 | DType::BF16);
    match narrow && dtype == DType::F32 && device.is_cpu() {
        true => Weight::dense(tensor),
        false => Weight::dense(converted(tensor, dtype)?),
    }
}

/// Unlike candle's conversion, ours uses every core, and knows bf16 on every GPU.
pub fn converted(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    match tensor.dims().last() {
        Some(&width) if dtype.is_float() && tensor.elem_count() > 0 => {
            Weight::dense(tensor.reshape(((), width))?)?.dequantize(dtype)?.reshape(tensor.shape())
        }
        _ => tensor.to_dtype(dtype),
    }
}

/// Packs a matrix. `bytes` has `row_bytes` for each row, and `read(row, its bytes, block, out)` gives
/// a block of one.
pub fn packed(
    encoding: Encoding,
    shape: [usize; 2],
    (bytes, row_bytes): (&Bytes, usize),
    Target { device, slice }: Target,
    read: impl Fn(usize, &[u8], usize, &mut RowBlock) + Sync,
) -> Result<Matrix> {
    let Some(slice) = slice else {
        return packed_whole(encoding, shape, (bytes, row_bytes), device, read);
    };
    check_shape(&slice.name, &shape, &slice.shape)?;
    let (rows, strips) = (Vec::from_iter(slice.each_row()), slice.strips(encoding));
    let own = slice.rows.iter().map(|run| run.start * row_bytes..run.end * row_bytes);
    let (own, shape) = (Bytes::gathered(bytes, own), [rows.len(), strips.columns]);
    packed_whole(encoding, shape, (&own, row_bytes), device, |row, bytes, block, out| {
        strips.fill(block, out, |stored, out| read(rows[row], bytes, stored, out));
    })
}

fn packed_whole(
    encoding: Encoding,
    [rows, columns]: [usize; 2],
    (bytes, row_bytes): (&Bytes, usize),
    device: &Device,
    read: impl Fn(usize, &[u8], usize, &mut RowBlock) + Sync,
) -> Result<Matrix> {
    tiled(encoding, [rows, columns], device, |own, out, buffer| {
        let (tile_bytes, order) = (encoding.tile_bytes(columns), Order::of(device));
        let source = bytes.get(own.start * row_bytes..own.end * row_bytes, buffer)?;
        for (top, tile) in own.clone().step_by(TILE_ROWS).zip(out.chunks_mut(tile_bytes)) {
            let shape = [TILE_ROWS.min(rows - top), columns];
            pack::tile(encoding, order, shape, tile, |row, block, out| {
                let bytes = &source[(top + row - own.start) * row_bytes..][..row_bytes];
                read(top + row, bytes, block, out);
            });
        }
        Ok(())
    })
}

/// `fill(rows, out, buffer)` writes the tiles of some rows.
pub fn tiled(
    encoding: Encoding,
    [rows, columns]: [usize; 2],
    device: &Device,
    fill: impl Fn(Range<usize>, &mut [u8], &mut Vec<u8>) -> Result<()> + Sync,
) -> Result<Matrix> {
    check_size(rows, columns)?;
    let tile_bytes = encoding.tile_bytes(columns);
    let size = [rows.div_ceil(TILE_ROWS), tile_bytes / 4];
    let data = build::<u32>(size, device, |first_tile, out, buffer| {
        let first = first_tile * TILE_ROWS;
        fill(first..rows.min(first + out.len() / tile_bytes * TILE_ROWS), out, buffer)
    })?;
    Ok(Matrix::new(data, Some(encoding), [rows, columns]))
}
