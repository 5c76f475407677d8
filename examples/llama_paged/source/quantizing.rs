//! Rounds a dense checkpoint's matrices as they load.

use crate::model::Checkpoint;
use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_fused::{Quantization, Weight};

pub struct Quantizing {
    /// In f32 on the CPU, so that the GPU never holds a dense matrix and nothing is rounded twice.
    pub dense: Box<dyn Checkpoint>,
    pub quantization: Quantization,
    pub dtype: DType,
    pub device: Device,
}

impl Quantizing {
    fn place(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.to_dtype(self.dtype)?.to_device(&self.device)?)
    }
}

impl Checkpoint for Quantizing {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Weight> {
        let weight = self.dense.matrix(module, shape)?;
        let Some(tensor) = weight.as_dense() else {
            bail!("--quantize takes a dense model, and {module} is quantised already")
        };
        // As in llama.cpp, the matrices at either end keep more bits: their errors cost the most.
        let quantization = match self.quantization {
            Quantization::Q4K if !module.contains(".layers.") => Quantization::Q8_0,
            other => other,
        };
        if quantization != Quantization::Fp8 && !shape[1].is_multiple_of(32) {
            return Ok(Weight::dense(self.place(tensor)?)?);
        }
        quantization
            .apply(tensor, &self.device)
            .with_context(|| format!("cannot quantise {module}"))
    }

    fn vector(&mut self, module: &str, len: usize) -> Result<Tensor> {
        let vector = self.dense.vector(module, len)?;
        self.place(&vector)
    }

    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Tensor>> {
        self.dense.bias(module, len)?.map(|bias| self.place(&bias)).transpose()
    }
}
