//! Finds a folder's tensors. Every header is checked against its file's size before it is used.

use super::CHECK;
use crate::files::{LFS_ADVICE, LFS_POINTER, cannot, read_json};
use crate::nn::weight::load::Bytes;
use ::safetensors::Dtype;
use ::safetensors::tensor::{Metadata, TensorInfo};
use candle_core::{DType, Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::{fs::File, io::Read, path::Path, sync::Mutex};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn names(folder: &Path) -> Result<Vec<String>> {
    let path = folder.join(INDEX_FILE);
    if folder.join(SINGLE_FILE).exists() || !path.exists() {
        return Ok(vec![SINGLE_FILE.into()]);
    }
    let index = read_json(&path)?;
    let names = index["weight_map"].as_object().and_then(|map| {
        map.values().map(|name| name.as_str().map(String::from)).collect::<Option<BTreeSet<_>>>()
    });
    let fault = || CHECK.error(format_args!("{} has no weight_map of file names", path.display()));
    names.map(Vec::from_iter).ok_or_else(fault)
}

#[derive(Default)]
pub struct Files {
    /// Each with the offset of its data.
    files: Vec<(File, u64)>,
    tensors: BTreeMap<String, (usize, TensorInfo)>,
    /// What held the last weight's codes. Touching new memory takes longer than reading them.
    spare: Mutex<Vec<u8>>,
}

impl fmt::Debug for Files {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_map().entries(&self.tensors).finish()
    }
}

/// A header, and the offset of the data.
fn read_header(mut file: &File) -> std::io::Result<(Metadata, u64)> {
    let (mut length, file_bytes) = ([0; 8], file.metadata()?.len());
    file.read_exact(&mut length)?;
    if length == LFS_POINTER.as_bytes() {
        return Err(std::io::Error::other(LFS_ADVICE));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES.min(file_bytes) {
        return Err(std::io::Error::other(format!("its header would take {length} bytes")));
    }
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text)?;
    match (8 + length).saturating_add(header.data_len() as u64) {
        bytes if bytes == file_bytes => Ok((header, 8 + length)),
        bytes => Err(std::io::Error::other(format!("it has {file_bytes} of {bytes} bytes"))),
    }
}

impl Files {
    pub fn open(folder: &Path, names: &[String]) -> Result<Self> {
        let mut all = Self::default();
        for path in names.iter().map(|name| folder.join(name)) {
            let file = File::open(&path).map_err(|error| cannot("read", &path, error))?;
            let (header, start) = read_header(&file).map_err(|error| {
                let path = path.display();
                CHECK
                    .error(format_args!("{path} is truncated or corrupt. Fetch it again ({error})"))
            })?;
            for (name, info) in header.tensors() {
                all.tensors.entry(name).or_insert_with(|| (all.files.len(), info.clone()));
            }
            all.files.push((file, start));
        }
        Ok(all)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn find(&self, name: &str) -> Option<Stored<'_>> {
        let (name, (file, TensorInfo { dtype, shape, data_offsets: (start, end) })) =
            self.tensors.get_key_value(name)?;
        let (file, first) = &self.files[*file];
        let bytes = Bytes::File(file, first + *start as u64);
        Some(Stored { name, dtype: *dtype, shape, bytes, len: end - start })
    }

    pub fn get(&self, name: &str) -> Result<Stored<'_>> {
        self.find(name).ok_or_else(|| CHECK.error(format_args!("the tensor {name} is missing")))
    }

    /// The bytes of a weight's I32 codes, which [`reuse`](Self::reuse) takes back.
    pub fn read_codes(&self, codes: &Stored) -> Result<Vec<u8>> {
        let spare = self.spare.lock().map(|mut spare| std::mem::take(&mut *spare));
        codes.words_into(codes.shape, spare.unwrap_or_default())
    }

    pub fn reuse(&self, codes: Vec<u8>) {
        if let Ok(mut spare) = self.spare.lock() {
            *spare = codes;
        }
    }
}

pub struct Stored<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: Bytes<'a>,
    pub len: usize,
}

impl Stored<'_> {
    pub fn float_dtype(&self) -> Option<DType> {
        match self.dtype {
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            Dtype::F32 => Some(DType::F32),
            Dtype::F64 => Some(DType::F64),
            _ => None,
        }
    }

    pub fn bad_dtype(&self, expected: &str) -> Error {
        CHECK.mismatch(&format!("the dtype of {}", self.name), self.dtype, expected)
    }

    pub fn bad_shape(&self, expected: impl Display) -> Error {
        CHECK.mismatch(&format!("the shape of {}", self.name), self.shape, expected)
    }

    pub fn matrix(&self) -> Result<[usize; 2]> {
        let shape = self.shape.try_into().ok().filter(|shape: &[_; 2]| !shape.contains(&0));
        shape.ok_or_else(|| self.bad_shape("a matrix"))
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.bytes.to_vec(self.len, Vec::new())
    }

    /// The bytes of an I32 tensor of this shape.
    pub fn read_words(&self, shape: &[usize]) -> Result<Vec<u8>> {
        self.words_into(shape, Vec::new())
    }

    fn words_into(&self, shape: &[usize], spare: Vec<u8>) -> Result<Vec<u8>> {
        match (self.dtype, self.shape == shape) {
            (Dtype::I32, true) => self.bytes.to_vec(self.len, spare),
            (Dtype::I32, false) => Err(self.bad_shape(format_args!("{shape:?}"))),
            _ => Err(self.bad_dtype("I32")),
        }
    }
}
