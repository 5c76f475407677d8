//! Weights from a folder of safetensors, in one file or in shards.

use super::check_shape;
use crate::{files::read_json, model::Checkpoint};
use anyhow::{Context, Result, anyhow};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use candle_fused::Weight;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

pub fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    if folder.join(SINGLE_FILE).exists() || !folder.join(INDEX_FILE).exists() {
        return Ok([SINGLE_FILE.into()].into());
    }
    Ok(read_json::<Index>(&folder.join(INDEX_FILE))?.weight_map.into_values().collect())
}

struct Shards {
    files: Vec<MmapedSafetensors>,
    dtype: DType,
    device: Device,
}

pub fn open(folder: &Path, dtype: DType, device: &Device) -> Result<Box<dyn Checkpoint>> {
    let map = |name: &String| {
        let path = folder.join(name);
        std::fs::File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        // SAFETY: sound unless another program changes the file while it is being loaded.
        unsafe { MmapedSafetensors::new(&path) }.map_err(|error| {
            anyhow!("{} is truncated or corrupt. Fetch it again ({error})", path.display())
        })
    };
    let files = shard_names(folder)?.iter().map(map).collect::<Result<_>>()?;
    Ok(Box::new(Shards { files, dtype, device: device.clone() }))
}

impl Shards {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some((file, view)) =
            self.files.iter().find_map(|file| Some((file, file.get(name).ok()?)))
        else {
            return Ok(None);
        };
        check_shape(name, view.shape(), shape)?;
        // Our conversion uses every core, and knows bf16 on every GPU.
        let rows = file.load(name, &self.device)?.reshape(((), shape[shape.len() - 1]))?;
        Ok(Some(
            Weight::dense(rows).context(name.to_owned())?.dequantize(self.dtype)?.reshape(shape)?,
        ))
    }

    fn weight(&self, module: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{module}.weight");
        self.find(&name, shape)?.with_context(|| format!("the tensor {name} is missing"))
    }
}

impl Checkpoint for Shards {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Weight> {
        Ok(Weight::dense(self.weight(module, &shape)?)?)
    }

    fn vector(&mut self, module: &str, len: usize) -> Result<Tensor> {
        self.weight(module, &[len])
    }

    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Tensor>> {
        self.find(&format!("{module}.bias"), &[len])
    }
}
