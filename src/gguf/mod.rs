//! Reads GGUF files, including those with the [low-bit types](crate::lowbit) that candle refuses.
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

use crate::spec::Check;
use crate::{Weight, lowbit::Format};
use candle_core::quantized::{GgmlDType, ggml_file::qtensor_from_ggml};
use candle_core::{DType, Device, Result, Tensor};
use header::{Header, Record};
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use types::Encoding;

const CHECK: Check = Check("GGUF");

/// An open file. Its header has been checked; tensors are read as they are asked for.
#[derive(Debug)]
pub struct Gguf<R = BufReader<File>> {
    reader: R,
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
        let file = File::open(path).map_err(candle_core::Error::from);
        file.and_then(|file| Self::new(BufReader::new(file))).map_err(|error| error.with_path(path))
    }
}

impl<R: Read + Seek> Gguf<R> {
    /// Reads the header, and checks that every tensor has a known type and a place of its own.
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
            Encoding::of(record, type_42.or(Some(types::smallest_type_42(record))))?
                .checked_bytes(record)?;
        }
        Ok(Self { reader, metadata, records, by_name, type_42 })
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

    /// Loads a matrix, and keeps it packed or quantised if it is. Otherwise it gets `dtype`.
    pub fn weight(&mut self, name: &str, dtype: DType, device: &Device) -> Result<Weight> {
        let (encoding, shape, bytes) = self.read(name)?;
        let Ok(matrix) = <[usize; 2]>::try_from(&shape[..]) else {
            return Err(CHECK.mismatch(&format!("the shape of {name}"), shape, "a matrix"));
        };
        match encoding {
            Encoding::LowBit(format) => format.load(&bytes, matrix, device),
            Encoding::Standard(standard) => match plain_dtype(standard) {
                Some(plain) => Weight::dense(
                    Tensor::from_raw_buffer(&bytes, plain, &shape, device)?.to_dtype(dtype)?,
                ),
                None => Weight::quantized(qtensor_from_ggml(standard, &bytes, shape, device)?),
            },
        }
    }

    /// Loads a tensor of any type and rank, dense.
    pub fn tensor(&mut self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let (encoding, shape, bytes) = self.read(name)?;
        let dense = match encoding {
            Encoding::LowBit(format) => {
                let (outer, columns) = shape.split_at(shape.len() - 1);
                let weight = format.load(&bytes, [outer.iter().product(), columns[0]], device)?;
                weight.dequantize(DType::F32)?.reshape(shape)?
            }
            Encoding::Standard(standard) => match plain_dtype(standard) {
                Some(plain) => Tensor::from_raw_buffer(&bytes, plain, &shape, device)?,
                None => qtensor_from_ggml(standard, &bytes, shape, device)?.dequantize(device)?,
            },
        };
        dense.to_dtype(dtype)
    }

    fn read(&mut self, name: &str) -> Result<(Encoding, Vec<usize>, Vec<u8>)> {
        let index = self
            .by_name
            .get(name)
            .ok_or_else(|| CHECK.error(format_args!("the tensor {name} is missing")))?;
        let record = &self.records[*index];
        let encoding = Encoding::of(record, self.type_42)?;
        let mut bytes = vec![0; encoding.checked_bytes(record)?];
        self.reader.seek(SeekFrom::Start(record.start))?;
        self.reader.read_exact(&mut bytes)?;
        Ok((encoding, record.shape.clone(), bytes))
    }
}

fn plain_dtype(standard: GgmlDType) -> Option<DType> {
    match standard {
        GgmlDType::F32 => Some(DType::F32),
        GgmlDType::F16 => Some(DType::F16),
        GgmlDType::BF16 => Some(DType::BF16),
        _ => None,
    }
}
