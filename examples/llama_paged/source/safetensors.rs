//! Weights from a folder of safetensors, in one file or in shards.

use super::check_shape;
use crate::model::Checkpoint;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fused::{Weight, safetensors::Safetensors};
use std::path::Path;

struct Folder {
    tensors: Safetensors,
    dtype: DType,
    device: Device,
}

pub fn open(folder: &Path, dtype: DType, device: &Device) -> Result<Box<dyn Checkpoint>> {
    Ok(Box::new(Folder { tensors: Safetensors::open(folder)?, dtype, device: device.clone() }))
}

impl Folder {
    fn tensor(&self, name: &str, len: usize) -> Result<Tensor> {
        check_shape(name, self.tensors.shape(name).unwrap_or(&[len]), &[len])?;
        Ok(self.tensors.tensor(name, self.dtype, &self.device)?)
    }
}

impl Checkpoint for Folder {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Weight> {
        let name = format!("{module}.weight");
        let weight = self.tensors.weight(&name, self.dtype, &self.device)?;
        check_shape(&name, &weight.shape(), &shape).map(|()| weight)
    }

    fn vector(&mut self, module: &str, len: usize) -> Result<Tensor> {
        self.tensor(&format!("{module}.weight"), len)
    }

    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Tensor>> {
        let name = format!("{module}.bias");
        self.tensors.shape(&name).map(|_| self.tensor(&name, len)).transpose()
    }
}
