//! Reads GGUF files, including those with the IQ, MXFP4 and [low-bit](crate::lowbit) types that
//! candle refuses.
//!
//! ```no_run
//! # use candle_core::{DType, Device};
//! let mut file = candle_fused::gguf::Gguf::open("model.gguf")?;
//! let layers = file.metadata()["qwen3.block_count"].to_u32()?;
//! let head = file.weight("output.weight", DType::F32, &Device::Cpu)?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod header;
mod types;

pub use candle_core::quantized::gguf_file::Value;

use crate::Weight;
use crate::kernel::call::Check;
use crate::nn::lowbit::Format;
use crate::nn::weight::load::{self, Bytes};
use crate::nn::weight::slice::Target;
use candle_core::{DType, Device, Result, Tensor};
use header::{Header, Record};
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use types::TensorType;

const CHECK: Check = Check("GGUF");

/// An open file. Its header has been checked; tensors are read as they are asked for.
#[derive(Debug)]
pub struct Gguf<R = BufReader<File>> {
    reader: R,
    /// The same file, if it was opened here. All cores can read it at once.
    file: Option<File>,
    metadata: HashMap<String, Value>,
    /// In the order of their offsets.
    records: Vec<Record>,
    by_name: HashMap<String, usize>,
    type_42: Option<Format>,
}

impl Gguf {
    /// Opens the file at `path`. See [`Self::new`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || -> Result<Self> {
            let file = File::open(path)?;
            Ok(Self { file: Some(file.try_clone()?), ..Self::new(BufReader::new(file))? })
        };
        open().map_err(|error| error.with_path(path))
    }
}

impl<R: Read + Seek> Gguf<R> {
    /// Reads the header, and checks that every tensor has a place of its own. A type that we lack is
    /// an error only for whoever loads that tensor.
    pub fn new(mut reader: R) -> Result<Self> {
        let Header { metadata, records, alignment } = Header::read(&mut reader)?;
        if let Some(key) = metadata.keys().find(|key| key.starts_with("prism.hadamard.")) {
            return Err(CHECK.error(format_args!("the key {key} asks for a Hadamard transform of the activations, which is not supported")));
        }
        let mut by_name = HashMap::new();
        for (index, record) in records.iter().enumerate() {
            if by_name.insert(record.name.clone(), index).is_some() {
                return Err(CHECK.error(format_args!("two tensors are named {}", record.name)));
            }
        }
        let type_42 = types::detect_type_42(&records, alignment, &mut reader)?;
        for record in &records {
            // Until it is known, type 42 need only fit in its smaller form.
            let layout = type_42.or(Some(types::smallest_type_42(record)));
            if let Ok(known) = TensorType::of(record, layout) {
                known.checked_bytes(record)?;
            }
        }
        Ok(Self { reader, file: None, metadata, records, by_name, type_42 })
    }

    /// Every key and its value.
    pub fn metadata(&self) -> &HashMap<String, Value> {
        &self.metadata
    }

    /// The tensors' names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.records.iter().map(|record| record.name.as_str())
    }

    /// A tensor's shape in candle's order, outermost first, if there is such a tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.by_name.get(name).map(|&index| &self.records[index].shape[..])
    }

    /// Counts the elements of the dense tensors, and the bytes of the others.
    #[cfg(feature = "models")]
    pub(crate) fn sizes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.records.iter().map(|record| match TensorType::of(record, self.type_42) {
            Ok(TensorType::Dense(_)) => (record.shape.iter().product(), 0),
            _ => (0, record.room as usize),
        })
    }

    /// Each tensor of a known type, with its bytes and their number, if the file was opened here.
    #[cfg(feature = "models")]
    pub(crate) fn stored_bytes(&self) -> impl Iterator<Item = (&str, Bytes<'_>, usize)> {
        self.records.iter().filter_map(|record| {
            let len = TensorType::of(record, self.type_42).ok()?.checked_bytes(record).ok()?;
            Some((&*record.name, Bytes::File(self.file.as_ref()?, record.start), len))
        })
    }

    /// The most weights in a block of any tensor with `part` in its name.
    #[cfg(feature = "models")]
    pub(crate) fn widest_block(&self, part: &str) -> Option<usize> {
        let block = |record| match TensorType::of(record, self.type_42) {
            Ok(TensorType::Blocks(format)) => Some(format.weights),
            _ => None,
        };
        self.records.iter().filter(|record| record.name.contains(part)).filter_map(block).max()
    }

    /// Which of its three layouts GGUF type 42 has here, if the file has it and its content tells.
    pub fn type_42(&self) -> Option<Format> {
        self.type_42
    }

    /// Decides the layout of type 42: [`Format::Q2_0`], [`Format::Q2_0_G128`] or [`Format::TQ2_0_G128`].
    pub fn set_type_42(&mut self, format: Format) -> Result<()> {
        let possible = matches!(format, Format::Q2_0 | Format::Q2_0_G128 | Format::TQ2_0_G128);
        CHECK.that(possible, "type 42's format", format, types::TYPE_42_FORMATS)?;
        self.type_42 = Some(format);
        Ok(())
    }

    /// Loads a matrix. A quantised one is repacked exactly. A dense one gets `dtype`, except that on
    /// the CPU 16 bits stay 16 bits for f32.
    pub fn weight(&mut self, name: &str, dtype: DType, device: &Device) -> Result<Weight> {
        match self.shape(name).filter(|shape| shape.len() != 2) {
            Some(shape) => Err(CHECK.mismatch(&format!("the shape of {name}"), shape, "a matrix")),
            None => self.flattened(name, dtype, device.into()),
        }
    }

    /// The same for any rank, with all but the last dimension as the rows.
    pub(crate) fn flattened(&mut self, name: &str, dtype: DType, to: Target) -> Result<Weight> {
        let (tensor_type, shape, bytes) = self.read(name)?;
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let matrix = [outer.iter().product(), columns];
        match tensor_type {
            TensorType::Blocks(format) => format.load(&bytes, matrix, to).map(Weight::from_matrix),
            TensorType::Dense(stored) => load::dense_weight((&bytes, stored), matrix, dtype, to),
        }
    }

    /// Loads a tensor of any type and rank, dense.
    pub fn tensor(&mut self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let (tensor_type, shape, bytes) = self.read(name)?;
        let dense = match tensor_type {
            TensorType::Blocks(format) => {
                let (outer, columns) = shape.split_at(shape.len() - 1);
                let matrix = format.load(&bytes, [outer.iter().product(), columns[0]], device)?;
                Weight::from_matrix(matrix).dequantize(DType::F32)?.reshape(shape)?
            }
            TensorType::Dense(stored) => load::dense(&bytes, stored, shape, device)?,
        };
        load::converted(dense, dtype)
    }

    fn read(&mut self, name: &str) -> Result<(TensorType, &[usize], Bytes<'_>)> {
        let index = self
            .by_name
            .get(name)
            .ok_or_else(|| CHECK.error(format_args!("the tensor {name} is missing")))?;
        let record = &self.records[*index];
        let tensor_type = TensorType::of(record, self.type_42)?;
        let len = tensor_type.checked_bytes(record)?;
        if let Some(file) = &self.file {
            return Ok((tensor_type, &record.shape, Bytes::File(file, record.start)));
        }
        let mut bytes = vec![0; len];
        self.reader.seek(SeekFrom::Start(record.start))?;
        self.reader.read_exact(&mut bytes)?;
        Ok((tensor_type, &record.shape, Bytes::Memory(bytes.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nn::weight::slice::{Runs, Slice, count, covering};

    #[test]
    fn a_slice_of_any_type_has_the_bits_of_the_whole() -> Result<()> {
        let (mut file, device) = (Gguf::open("tests/data/gguf/types.gguf")?, &Device::Cpu);
        // The same blocks, as rows of several.
        file.records.iter_mut().for_each(|record| record.shape = vec![4, 1024]);
        let (mut exact, mut widened) = (0, 0);
        for name in Vec::from_iter(file.names().map(String::from)) {
            let whole = file.tensor(&name, DType::F32, device)?;
            let shape @ [height, width] = <[_; 2]>::from(whole.dims2()?);
            let rows = vec![0..1, height - 1..height];
            for columns in [
                [0..256, 256..width],
                [256..384, 384..width],
                [32..64, 288..352],
                [272..288, 304..320],
                [3..9, 20..40],
            ] {
                let slice = Slice {
                    name: name.clone(),
                    shape,
                    rows: rows.clone(),
                    columns: columns.into(),
                };
                let got =
                    file.flattened(&name, DType::F32, Target { device, slice: Some(&slice) })?;
                let is_exact = got.shape()[1] == count(&slice.columns);
                *(if is_exact { &mut exact } else { &mut widened }) += 1;
                let held = if is_exact {
                    slice.columns.clone()
                } else {
                    vec![covering(&slice.columns, width); 1]
                };
                let ids = |runs: &Runs| {
                    Tensor::from_iter(runs.iter().cloned().flatten().map(|at| at as u32), device)
                };
                let want = whole.index_select(&ids(&rows)?, 0)?.index_select(&ids(&held)?, 1)?;
                assert_eq!(
                    got.dequantize(DType::F32)?.to_vec2::<f32>()?,
                    want.to_vec2::<f32>()?,
                    "{slice:?}"
                );
            }
        }
        assert!(exact > 140 && widened > 30, "{exact} and {widened}");
        Ok(())
    }
}
