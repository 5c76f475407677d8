//! Parses the header. Every count and length is checked against the file's size before it is used.

use super::{CHECK, Value};
use crate::files::{LFS_ADVICE, LFS_POINTER};
use candle_core::Result;
use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};

/// Several times what the largest vocabularies need. They keep a wrong count in a large file from
/// filling memory.
const MAX_VALUES: u64 = 1 << 22;
const MAX_STRING_BYTES: u64 = 1 << 26;
const MAX_ARRAY_DEPTH: usize = 4;

#[derive(Debug)]
pub struct Record {
    pub name: String,
    /// Outermost first, with no zero and a product that doesn't overflow.
    pub shape: Vec<usize>,
    pub type_code: u32,
    /// From the start of the file.
    pub start: u64,
    /// Bytes up to the next tensor or, if this is the last, the end of the file.
    pub room: u64,
    pub is_last: bool,
}

pub struct Header {
    pub metadata: HashMap<String, Value>,
    pub records: Vec<Record>,
    pub alignment: u64,
}

struct Parser<'a, R> {
    reader: &'a mut R,
    /// Bytes of the file not yet read.
    left: u64,
    values_left: u64,
}

impl<R: Read> Parser<'_, R> {
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let left = self.left.checked_sub(N as u64);
        self.left =
            left.ok_or_else(|| CHECK.error("the file is truncated: it ends within its header"))?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn length(&mut self, what: &str, limit: u64) -> Result<u64> {
        match (self.u64()?, self.left) {
            (length, left) if length > left => Err(CHECK.error(format_args!(
                "{what} is {length}, more than the {left} bytes left: the file is truncated or corrupt"
            ))),
            (length, _) if length > limit => Err(CHECK.mismatch(what, length, format_args!("at most {limit}"))),
            (length, _) => Ok(length),
        }
    }

    fn count(&mut self, what: &str) -> Result<u64> {
        let count = self.length(what, self.values_left)?;
        self.values_left -= count;
        Ok(count)
    }

    fn string(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.length("a string's length", MAX_STRING_BYTES)? as usize];
        self.reader.read_exact(&mut bytes)?;
        self.left -= bytes.len() as u64;
        // Some vocabularies hold pieces of characters.
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    fn value(&mut self, type_code: u32, depth: usize) -> Result<Value> {
        Ok(match type_code {
            0 => Value::U8(u8::from_le_bytes(self.bytes()?)),
            1 => Value::I8(i8::from_le_bytes(self.bytes()?)),
            2 => Value::U16(u16::from_le_bytes(self.bytes()?)),
            3 => Value::I16(i16::from_le_bytes(self.bytes()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.bytes()?)),
            6 => Value::F32(f32::from_le_bytes(self.bytes()?)),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string()?),
            9 if depth == MAX_ARRAY_DEPTH => {
                return Err(CHECK.error("arrays are nested too deeply"));
            }
            9 => {
                let (element, count) = (self.u32()?, self.count("an array's length")?);
                Value::Array(
                    (0..count).map(|_| self.value(element, depth + 1)).collect::<Result<_>>()?,
                )
            }
            10 => Value::U64(self.u64()?),
            11 => Value::I64(i64::from_le_bytes(self.bytes()?)),
            12 => Value::F64(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(CHECK.mismatch("a value's type", type_code, "0 to 12")),
        })
    }

    fn key(&mut self) -> Result<(String, Value)> {
        let (key, type_code) = (self.string()?, self.u32()?);
        Ok((key, self.value(type_code, 0)?))
    }

    /// Here `start` is still an offset from the first tensor, and not from the file's start.
    fn record(&mut self) -> Result<Record> {
        let (name, rank) = (self.string()?, self.u32()?);
        CHECK.that((1..=4).contains(&rank), &format!("the rank of {name}"), rank, "1 to 4")?;
        let size = |_| Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        let mut shape = (0..rank).map(size).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let elements = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        CHECK.that(
            elements.is_some_and(|count| count > 0),
            &format!("the shape of {name}"),
            &shape,
            "a size that a file can hold",
        )?;
        Ok(Record {
            name,
            shape,
            type_code: self.u32()?,
            start: self.u64()?,
            room: 0,
            is_last: false,
        })
    }
}

impl Header {
    pub fn read(reader: &mut (impl Read + Seek)) -> Result<Self> {
        let file_len = reader.seek(SeekFrom::End(0))?;
        reader.rewind()?;
        let mut parser = Parser { reader, left: file_len, values_left: MAX_VALUES };
        let magic = parser.bytes()?;
        if LFS_POINTER.as_bytes().starts_with(&magic) {
            return Err(CHECK.error(LFS_ADVICE));
        }
        if &magic != b"GGUF" {
            return Err(CHECK.error("this is not a GGUF file: it doesn't begin with \"GGUF\""));
        }
        let version = parser.u32()?;
        CHECK.that(matches!(version, 2 | 3), "the version", version, "2 or 3, little-endian")?;
        let (tensors, keys) =
            (parser.count("the number of tensors")?, parser.count("the number of keys")?);
        let metadata: HashMap<_, _> = (0..keys).map(|_| parser.key()).collect::<Result<_>>()?;
        let mut records: Vec<_> = (0..tensors).map(|_| parser.record()).collect::<Result<_>>()?;

        let alignment = match metadata.get("general.alignment") {
            None => 32,
            Some(&Value::U32(alignment)) if alignment > 0 => alignment.into(),
            Some(other) => {
                return Err(CHECK.mismatch("general.alignment", other, "a positive u32"));
            }
        };
        let data_start = (file_len - parser.left).next_multiple_of(alignment);
        records.sort_by_key(|record| record.start);
        let (mut end, count) = (file_len, records.len());
        for (index, record) in records.iter_mut().enumerate().rev() {
            record.start = record.start.saturating_add(data_start);
            if record.start >= file_len {
                return Err(CHECK.error(format_args!(
                    "{} begins past the end of the file, which is truncated or corrupt",
                    record.name
                )));
            }
            (record.room, record.is_last, end) =
                (end - record.start, index + 1 == count, record.start);
        }
        Ok(Self { metadata, records, alignment })
    }
}
