//! What a tensor's type code means, and how many bytes it then takes.

use super::{CHECK, header::Record};
use crate::lowbit::Format;
use candle_core::{Result, quantized::GgmlDType};
use std::io::{Read, Seek, SeekFrom};

pub const TYPE_42_FORMATS: &str = "Q2_0, Q2_0_G128 or TQ2_0_G128";
/// Blocks that are read to find the scale's place: of each tensor, and of how many tensors.
const SAMPLED_BLOCKS: u64 = 2048;
const SAMPLED_TENSORS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    Standard(GgmlDType),
    LowBit(Format),
}

impl Encoding {
    pub fn of(record: &Record, type_42: Option<Format>) -> Result<Self> {
        use GgmlDType::*;
        let name = &record.name;
        Ok(match record.type_code {
            0 => Self::Standard(F32),
            1 => Self::Standard(F16),
            2 => Self::Standard(Q4_0),
            3 => Self::Standard(Q4_1),
            6 => Self::Standard(Q5_0),
            7 => Self::Standard(Q5_1),
            8 => Self::Standard(Q8_0),
            code @ 10..=14 => Self::Standard([Q2K, Q3K, Q4K, Q5K, Q6K][code as usize - 10]),
            30 => Self::Standard(BF16),
            35 => Self::LowBit(Format::TQ2_0),
            41 => Self::LowBit(Format::Q1_0),
            42 => Self::LowBit(type_42.ok_or_else(|| {
                CHECK.error(format_args!("{name} has type 42, and the file doesn't tell which layout that is. Choose {TYPE_42_FORMATS}"))
            })?),
            142 => Self::LowBit(Format::PQ2_0),
            code => return Err(CHECK.error(format_args!("{name} has the unknown or unsupported type {code}"))),
        })
    }

    /// `None` unless the rows are whole blocks.
    fn bytes(self, record: &Record) -> Option<u64> {
        let (weights, bytes) = match self {
            Self::Standard(dtype) => (dtype.block_size(), dtype.type_size()),
            Self::LowBit(format) => (format.block_weights(), format.block_bytes()),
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
    Encoding::LowBit(Format::Q2_0_G128).bytes(record).map_or(Format::Q2_0, |_| Format::Q2_0_G128)
}

/// The room that tensors were given tells the group size. True ternary data has no code 3, so
/// where one shows, scale bytes are being read as codes.
pub fn detect_type_42(
    records: &[Record],
    alignment: u64,
    reader: &mut (impl Read + Seek),
) -> Result<Option<Format>> {
    let tensors = || records.iter().filter(|record| record.type_code == 42);
    let size = |format, record: &Record| Encoding::LowBit(format).bytes(record);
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
