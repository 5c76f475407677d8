//! Reads a `transformers` folder of safetensors, dense or quantised: AWQ, GPTQ, compressed-tensors
//! and FP8.
//!
//! ```no_run
//! # use candle_core::{DType, Device};
//! let folder = candle_fused::safetensors::Safetensors::open("Qwen3-8B-AWQ")?;
//! let up = folder.weight("model.layers.0.mlp.up_proj.weight", DType::BF16, &Device::Cpu)?;
//! let norm = folder.tensor("model.norm.weight", DType::BF16, &Device::Cpu)?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod config;
mod files;
mod quantized;
#[cfg(feature = "models")]
mod stacks;

use crate::Weight;
use crate::kernel::call::Check;
use crate::nn::weight::load;
use crate::nn::weight::slice::Target;
use candle_core::{DType, Device, Result, Tensor};
use config::Scheme;
use files::{Files, Stored};
use std::path::Path;

const CHECK: Check = Check("safetensors");

/// An open folder. Its files' headers have been checked; tensors are read as they are asked for.
#[derive(Debug)]
pub struct Safetensors {
    files: Files,
    scheme: Scheme,
}

impl Safetensors {
    /// Opens `model.safetensors`, or the shards that its index names. The `quantization_config` of
    /// `config.json`, if there is one, says what quantised tensors mean.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let files = Files::open(folder, &Self::file_names(folder)?)?;
        Ok(Self { files, scheme: Scheme::read(folder)? })
    }

    /// The files that [`open`](Self::open) needs for the weights. Of shards, only the index has to
    /// be there yet, so this tells what to download.
    pub fn file_names(folder: impl AsRef<Path>) -> Result<Vec<String>> {
        files::names(folder.as_ref())
    }

    /// The names of the tensors as they are stored, in order. A quantised weight is several.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.names()
    }

    /// A stored tensor's shape, if there is such a tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.files.find(name).map(|stored| stored.shape)
    }

    /// A stored tensor's bytes, and whether it is plain floats.
    #[cfg(feature = "models")]
    pub(crate) fn stored(&self, name: &str) -> Option<(usize, bool)> {
        self.files.find(name).map(|stored| (stored.len, stored.float_dtype().is_some()))
    }

    /// Each stored tensor, with its bytes and their number.
    #[cfg(feature = "models")]
    pub(crate) fn stored_bytes(&self) -> impl Iterator<Item = (&str, load::Bytes<'_>, usize)> {
        let all = self.names().filter_map(|name| self.files.find(name));
        all.map(|stored| (stored.name, stored.bytes, stored.len))
    }

    /// A list of 64-bit integers.
    #[cfg(feature = "models")]
    pub(crate) fn integers(&self, name: &str, len: usize) -> Result<Vec<i64>> {
        let stored = self.files.get(name)?;
        load::check_shape(name, stored.shape, &[len])?;
        if stored.dtype != ::safetensors::Dtype::I64 {
            return Err(stored.bad_dtype("I64"));
        }
        Ok(stored.read()?.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect())
    }

    /// Refuses a `config.json` whose quantisation we lack.
    #[cfg(feature = "models")]
    pub(crate) fn check_config(json: &serde_json::Value) -> Result<()> {
        match Scheme::lacking(json) {
            Some(what) => {
                candle_core::bail!("the model is quantised with {what}, which is not supported")
            }
            None => Ok(()),
        }
    }

    /// Loads the matrix that a dense checkpoint would call `name`, which ends in `.weight`.
    ///
    /// A quantised one is repacked exactly. A module that was left unquantised gets `dtype`, except
    /// that on the CPU 16 bits stay 16 bits for f32.
    pub fn weight(&self, name: &str, dtype: DType, device: &Device) -> Result<Weight> {
        self.weight_to(name, dtype, device.into())
    }

    pub(crate) fn weight_to(&self, name: &str, dtype: DType, to: Target) -> Result<Weight> {
        if let Some(matrix) = quantized::load(&self.files, &self.scheme, name, to)? {
            return Ok(Weight::from_matrix(matrix));
        }
        let stored = self.files.get(name)?;
        let shape = stored.matrix()?;
        load::dense_weight(floats(&stored)?, shape, dtype, to)
    }

    /// Loads a tensor of any rank, dense.
    pub fn tensor(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(matrix) = quantized::load(&self.files, &self.scheme, name, device.into())? {
            return Weight::from_matrix(matrix).dequantize(dtype);
        }
        let stored = self.files.get(name)?;
        let (bytes, stored_dtype) = floats(&stored)?;
        load::converted(load::dense(bytes, stored_dtype, stored.shape, device)?, dtype)
    }
}

fn floats<'a>(stored: &'a Stored) -> Result<(&'a load::Bytes<'a>, DType)> {
    let dtype = stored.float_dtype().ok_or_else(|| stored.bad_dtype("a floating-point one"))?;
    Ok((&stored.bytes, dtype))
}
