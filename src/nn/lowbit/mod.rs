//! 1-bit and ternary weights.
//!
//! A [`Format`] makes a [`Weight`], which is repacked once and stays packed, at no more than 1.1
//! times the size of its blocks. It multiplies f32, f16 and bf16 activations, which are not
//! quantised, through the same [`Linear`](crate::Linear) and [`GatedLinear`](crate::GatedLinear) as
//! a dense one.
//!
//! ```
//! # use candle_core::{Device, Module, Tensor};
//! use candle_fused::{Linear, lowbit::Format};
//! let dense = Tensor::new(&[[3f32, -1., 0., -4.]], &Device::Cpu)?.repeat((1, 32))?;
//! let weight = Format::Q1_0.quantize(&dense)?;
//! let y = Linear::new(weight, None).forward(&dense.get(0)?)?;
//! assert_eq!(y.to_vec1::<f32>()?, [32. * 2. * (3. + 1. + 0. + 4.)]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod blocks;

use crate::Weight;
use crate::kernel::call::Check;
use crate::nn::weight::formats::{BlockFormat, lowbit};
use crate::nn::weight::load::Bytes;
use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

/// A block format. Blocks run along a row, and each has a little-endian f16 scale `d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "the formats' own names")]
pub enum Format {
    /// 128 weights of `±d` in 18 bytes. GGUF type 41.
    Q1_0,
    /// 64 weights of `-d`, `0`, `d` or `2d` in 18 bytes. GGUF type 42.
    Q2_0,
    /// The same with 128 weights in 34 bytes. GGUF type 42 too.
    Q2_0_G128,
    /// The same layout as [`Self::Q2_0_G128`]. GGUF type 142.
    PQ2_0,
    /// 128 weights of `-d`, `0` or `d` in 34 bytes, with the scale last. GGUF type 42 too.
    TQ2_0_G128,
    /// 256 weights with the values of [`Self::Q2_0`] in 66 bytes, with the scale last. GGUF type 35.
    TQ2_0,
}

const CHECK: Check = Check("lowbit");

impl Format {
    /// Weights in a block. A row's length must be a multiple of it.
    pub fn block_weights(self) -> usize {
        self.blocks().weights
    }

    /// Bytes in a block.
    pub fn block_bytes(self) -> usize {
        self.blocks().bytes
    }

    pub(crate) fn blocks(self) -> BlockFormat {
        match self {
            Self::Q1_0 => lowbit::Q1_0,
            Self::Q2_0 => lowbit::Q2_0,
            Self::Q2_0_G128 | Self::PQ2_0 => lowbit::Q2_0_G128,
            Self::TQ2_0_G128 => lowbit::TQ2_0_G128,
            Self::TQ2_0 => lowbit::TQ2_0,
        }
    }

    fn row_bytes(self, columns: usize) -> Result<usize> {
        let block = self.block_weights();
        let expected = format_args!("a positive multiple of {self:?}'s {block}");
        CHECK.that(
            columns > 0 && columns.is_multiple_of(block),
            "the number of columns",
            columns,
            expected,
        )?;
        Ok(columns / block * self.block_bytes())
    }

    /// Makes a `[rows, columns]` weight from its blocks, row after row.
    pub fn load(
        self,
        blocks: &[u8],
        [rows, columns]: [usize; 2],
        device: &Device,
    ) -> Result<Weight> {
        let row_bytes = self.row_bytes(columns)?;
        let expected = format_args!("{row_bytes} for each of {rows} rows");
        CHECK.that(
            rows > 0 && rows.checked_mul(row_bytes) == Some(blocks.len()),
            "the number of bytes",
            blocks.len(),
            expected,
        )?;
        self.blocks()
            .load(&Bytes::Memory(blocks.into()), [rows, columns], device)
            .map(Weight::from_matrix)
    }

    /// Quantises a `[rows, columns]` tensor into blocks, as a file would hold them.
    ///
    /// In [`Self::Q1_0`], `d` is a block's mean absolute value. In the others it is the largest.
    pub fn encode(self, tensor: &Tensor) -> Result<Vec<u8>> {
        let [rows, columns] = CHECK.dims("the tensor", tensor, "[rows, columns]")?;
        CHECK.float("the tensor", tensor)?;
        let mut blocks = vec![0; rows * self.row_bytes(columns)?];
        let values = tensor
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F32)?
            .flatten_all()?
            .to_vec1::<f32>()?;
        if let Some(bad) = values.iter().find(|x| x.is_nan() || x.abs() > half::f16::MAX.to_f32()) {
            return Err(CHECK.mismatch("a weight", bad, "one that an f16 scale can reach"));
        }
        let pairs =
            blocks.par_chunks_mut(self.block_bytes()).zip(values.par_chunks(self.block_weights()));
        pairs.for_each(|(block, values)| blocks::encode(self, values, block));
        Ok(blocks)
    }

    /// [`encode`](Self::encode), then [`load`](Self::load) onto the tensor's device.
    pub fn quantize(self, tensor: &Tensor) -> Result<Weight> {
        self.load(&self.encode(tensor)?, tensor.dims2()?.into(), tensor.device())
    }
}
