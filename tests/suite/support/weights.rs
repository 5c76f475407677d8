//! Weights of every packed kind, each with the values that its format defines.

use super::checkpoints::{self, Checkpoint};
use super::*;
use candle_fused::{Weight, gguf::Gguf, lowbit::Format, safetensors::Safetensors};
use std::io::Cursor;

/// Its last tensors are those that `make_gguf_types.py` describes.
const SAMPLES: &str = "tests/data/gguf/types.gguf";

/// Each type's name and number, and the weights and bytes in a block.
pub const GGUF_TYPES: [(&str, u32, usize, usize); 20] = [
    ("Q4_1", 3, 32, 20),
    ("Q5_1", 7, 32, 24),
    ("Q2_K", 10, 256, 84),
    ("Q3_K", 11, 256, 110),
    ("Q4_K", 12, 256, 144),
    ("Q5_K", 13, 256, 176),
    ("Q6_K", 14, 256, 210),
    ("MXFP4", 39, 32, 17),
    ("IQ1_M", 29, 256, 56),
    ("Q4_0", 2, 32, 18),
    ("Q5_0", 6, 32, 22),
    ("Q8_0", 8, 32, 34),
    ("IQ4_NL", 20, 32, 18),
    ("IQ4_XS", 23, 256, 136),
    ("IQ3_XXS", 18, 256, 98),
    ("IQ3_S", 21, 256, 110),
    ("IQ2_XXS", 16, 256, 66),
    ("IQ2_XS", 17, 256, 74),
    ("IQ2_S", 22, 256, 82),
    ("IQ1_S", 19, 256, 50),
];
const SAMPLE_WEIGHTS: usize = 17 * 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Dense,
    LowBit(Format),
    Gguf(&'static str),
    Checkpoint(Checkpoint),
}

pub fn every_kind() -> Vec<Kind> {
    let lowbit = [Format::Q1_0, Format::Q2_0, Format::TQ2_0, Format::TQ2_0_G128].map(Kind::LowBit);
    let gguf = GGUF_TYPES.map(|(name, ..)| Kind::Gguf(name));
    [&lowbit[..], &gguf, &checkpoints::ALL.map(Kind::Checkpoint)].concat()
}

enum Source {
    LowBit(Format, Vec<u8>),
    Gguf(Vec<u8>),
    Folder(tempfile::TempDir),
}

pub struct Stored {
    source: Source,
    /// In f32, on the CPU.
    pub values: Tensor,
}

impl Stored {
    pub fn load(&self, device: &Device) -> candle_core::Result<Weight> {
        match &self.source {
            Source::LowBit(format, blocks) => {
                format.load(blocks, self.values.dims2()?.into(), device)
            }
            Source::Gguf(file) => Gguf::new(Cursor::new(file))?.weight("w", DType::F32, device),
            Source::Folder(folder) => {
                Safetensors::open(folder)?.weight("w.weight", DType::F32, device)
            }
        }
    }
}

impl Kind {
    /// What a width must be a multiple of.
    pub fn width_unit(self) -> Option<usize> {
        match self {
            Self::Dense => None,
            Self::LowBit(format) => Some(format.block_weights()),
            Self::Gguf(name) => {
                GGUF_TYPES.iter().find(|entry| entry.0 == name).map(|entry| entry.2)
            }
            Self::Checkpoint(checkpoint) => checkpoint.width_unit(),
        }
    }

    /// A weight of the shape of `like`. Only a low-bit one is made from its values.
    pub fn store(self, like: &Tensor, seed: u64) -> Result<Stored> {
        let (shape, mut random) = (like.dims2()?.into(), Random::new(seed));
        let (source, values) = match self {
            Self::Dense => anyhow::bail!("a dense weight is its tensor"),
            Self::LowBit(format) => (
                Source::LowBit(format, format.encode(like)?),
                format.quantize(&like.to_device(CPU)?)?.dequantize(DType::F32)?,
            ),
            Self::Gguf(name) => drawn_blocks(name, shape, &mut random)?,
            Self::Checkpoint(checkpoint) => {
                let (files, values) = checkpoint.draw(shape, &mut random)?;
                (Source::Folder(files.write()?), values)
            }
        };
        Ok(Stored { source, values })
    }
}

/// A matrix of the sample file's blocks. The reader isn't trusted to find them there.
fn drawn_blocks(
    name: &str,
    [rows, columns]: [usize; 2],
    random: &mut Random,
) -> Result<(Source, Tensor)> {
    let file = std::fs::read(SAMPLES)?;
    let room = |&(.., weights, bytes): &(_, _, usize, usize)| {
        (SAMPLE_WEIGHTS / weights * bytes).next_multiple_of(32) + 4 * SAMPLE_WEIGHTS
    };
    let rest = &GGUF_TYPES[GGUF_TYPES.iter().position(|entry| entry.0 == name).unwrap()..];
    let own = &file[file.len() - rest.iter().map(room).sum::<usize>()..][..room(&rest[0])];
    let ((_, code, weights, bytes), sample_values) =
        (rest[0], &own[own.len() - 4 * SAMPLE_WEIGHTS..]);

    let (mut blocks, mut values) = (Vec::new(), Vec::new());
    for _ in 0..rows * columns / weights {
        let block = random.0.random_range(0..SAMPLE_WEIGHTS / weights);
        blocks.extend_from_slice(&own[block * bytes..][..bytes]);
        values.extend_from_slice(&sample_values[4 * block * weights..][..4 * weights]);
    }
    let file = gguf_file::file(&[], &[("w", &[columns as u64, rows as u64], code, 0)], &blocks);
    Ok((Source::Gguf(file), Tensor::from_raw_buffer(&values, DType::F32, &[rows, columns], CPU)?))
}
