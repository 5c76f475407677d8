//! What a tensor's type code means, and how many bytes it then takes.

use super::{CHECK, header::Record};
use crate::nn::lowbit::Format;
use crate::nn::weight::formats::{BlockFormat, ggml, ggml_iq};
use candle_core::{DType, Result};
use std::io::{Read, Seek, SeekFrom};

pub const TYPE_42_FORMATS: &str = "Q2_0, Q2_0_G128 or TQ2_0_G128";
/// To find where type 42 keeps its scale, so many blocks are read from each of so many tensors.
const SAMPLED_BLOCKS: u64 = 2048;
const SAMPLED_TENSORS: usize = 32;

/// Types that ggml has, or had, and we lack.
const LACKING: [(u32, &str); 14] = [
    (4, "Q4_2"),
    (5, "Q4_3"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (36, "IQ4_NL_4_4"),
    (37, "IQ4_NL_4_8"),
    (40, "NVFP4"),
    (43, "F8_E4M3"),
];

#[derive(Clone, Copy, Debug)]
pub enum TensorType {
    Dense(DType),
    Blocks(BlockFormat),
}

impl TensorType {
    pub fn of(record: &Record, type_42: Option<Format>) -> Result<Self> {
        let name = &record.name;
        Ok(Self::Blocks(match record.type_code {
            0 => return Ok(Self::Dense(DType::F32)),
            1 => return Ok(Self::Dense(DType::F16)),
            28 => return Ok(Self::Dense(DType::F64)),
            30 => return Ok(Self::Dense(DType::BF16)),
            2 => ggml::Q4_0,
            3 => ggml::Q4_1,
            6 => ggml::Q5_0,
            7 => ggml::Q5_1,
            8 => ggml::Q8_0,
            9 => ggml::Q8_1,
            10 => ggml::Q2_K,
            11 => ggml::Q3_K,
            12 => ggml::Q4_K,
            13 => ggml::Q5_K,
            14 => ggml::Q6_K,
            15 => ggml::Q8_K,
            16 => ggml_iq::IQ2_XXS,
            17 => ggml_iq::IQ2_XS,
            18 => ggml_iq::IQ3_XXS,
            19 => ggml_iq::IQ1_S,
            20 => ggml::IQ4_NL,
            21 => ggml_iq::IQ3_S,
            22 => ggml_iq::IQ2_S,
            23 => ggml::IQ4_XS,
            29 => ggml_iq::IQ1_M,
            35 => Format::TQ2_0.blocks(),
            39 => ggml::MXFP4,
            41 => Format::Q1_0.blocks(),
            42 => type_42.map(Format::blocks).ok_or_else(|| {
                CHECK.error(format_args!("{name} has type 42, and the file doesn't tell which layout that is. Choose {TYPE_42_FORMATS}"))
            })?,
            142 => Format::PQ2_0.blocks(),
            code => {
                let known = LACKING.iter().find(|(lacking, _)| *lacking == code);
                let called = known.map_or(String::new(), |(_, called)| format!(" ({called})"));
                return Err(CHECK.error(format_args!("{name} has the unknown or unsupported type {code}{called}")));
            }
        }))
    }

    /// `None` unless the rows are whole blocks.
    fn bytes(self, record: &Record) -> Option<u64> {
        let (weights, bytes) = match self {
            Self::Dense(dtype) => (1, dtype.size_in_bytes()),
            Self::Blocks(format) => (format.weights, format.bytes),
        };
        let blocks = (record.shape.iter().product::<usize>() / weights) as u64;
        record.shape.last()?.is_multiple_of(weights).then(|| blocks.saturating_mul(bytes as u64))
    }

    pub fn checked_bytes(self, record: &Record) -> Result<usize> {
        let Record { name, shape, room, .. } = record;
        match self.bytes(record) {
            None => Err(CHECK.error(format_args!(
                "{name} has shape {shape:?}, whose rows are not whole blocks of its type"
            ))),
            Some(bytes) if bytes <= *room => Ok(bytes as usize),
            Some(bytes) => {
                let fault = if record.is_last {
                    "passes the end of the file, which is truncated"
                } else {
                    "overlaps the next tensor"
                };
                Err(CHECK
                    .error(format_args!("{name} {fault}: it takes {bytes} bytes and has {room}")))
            }
        }
    }
}

pub fn smallest_type_42(record: &Record) -> Format {
    TensorType::Blocks(Format::Q2_0_G128.blocks())
        .bytes(record)
        .map_or(Format::Q2_0, |_| Format::Q2_0_G128)
}

/// The distance between tensors in the file tells the group size. True ternary data has no code 3,
/// so where one shows, scale bytes are being read as codes.
pub fn detect_type_42(
    records: &[Record],
    alignment: u64,
    reader: &mut (impl Read + Seek),
) -> Result<Option<Format>> {
    let tensors = || records.iter().filter(|record| record.type_code == 42);
    let size = |format: Format, record: &Record| TensorType::Blocks(format.blocks()).bytes(record);
    let snug = |format| {
        let fills = |record: &&Record| {
            size(format, record).is_some_and(|n| n <= record.room && record.room - n < alignment)
        };
        tensors().filter(fills).count()
    };
    match snug(Format::Q2_0).cmp(&snug(Format::Q2_0_G128)) {
        std::cmp::Ordering::Greater => return Ok(Some(Format::Q2_0)),
        std::cmp::Ordering::Equal => return Ok(None),
        std::cmp::Ordering::Less => {}
    }

    let block_bytes = Format::Q2_0_G128.block_bytes();
    let has_code_3 = |codes: &[u8]| codes.iter().any(|byte| byte & byte >> 1 & 0x55 != 0);
    let (mut scale_may_lead, mut scale_may_trail) = (true, true);
    for record in tensors().take(SAMPLED_TENSORS) {
        let len = size(Format::Q2_0_G128, record).unwrap_or(0).min(record.room);
        let mut sample = vec![0; len.min(SAMPLED_BLOCKS * block_bytes as u64) as usize];
        reader.seek(SeekFrom::Start(record.start))?;
        reader.read_exact(&mut sample)?;
        for block in sample.chunks_exact(block_bytes) {
            scale_may_lead &= !has_code_3(&block[2..]);
            scale_may_trail &= !has_code_3(&block[..block_bytes - 2]);
        }
    }
    Ok(match (scale_may_lead, scale_may_trail) {
        (true, false) => Some(Format::Q2_0_G128),
        (false, true) => Some(Format::TQ2_0_G128),
        _ => None,
    })
}
