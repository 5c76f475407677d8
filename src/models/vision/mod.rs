//! Vision towers: Qwen3.5's, and SigLIP for Gemma 3 and SmolVLM. They load from a model's folder or from an `mmproj` file.

mod config;
mod names;
mod pixels;
mod tower;

use super::config::Config;
use super::shard::Shard;
use super::tensors::Tensors;
use crate::checkpoint::keys::{Keys, count};
use crate::checkpoint::{GgufParts, Location, Source};
use crate::engine::{Encoded, Tower, Vision};
use crate::files::cannot;
use crate::kernel::call::without_backtrace;
use crate::ops::unpack::converted;
use crate::safetensors::Safetensors;
use crate::text::{Image, ImageLayout, NO_TOWER, Tokenizer, Views};
use candle_core::{Context, DType, Device, Error, Result, bail};
use config::{Family, TowerConfig};
use names::Names;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use tower::Network;

/// A model's tower before it is loaded, or why there is none.
pub struct Sight {
    model: Option<Location>,
    files: std::result::Result<TowerFiles, Arc<str>>,
}

struct TowerFiles {
    config: TowerConfig,
    names: Names,
    weights: Source,
}

impl TowerFiles {
    fn of_folder(folder: &Path, model: &Config) -> Result<Self> {
        let (config, weights) =
            (TowerConfig::of_folder(folder, model.hidden)?, Safetensors::open(folder)?);
        let Some(names) = Names::in_folder(config.family, weights.names()) else {
            bail!("its weights have no vision tower")
        };
        Ok(Self { config, names, weights: Source::Folder(weights) })
    }

    fn of_gguf(path: &Path, model: &Config) -> Result<Self> {
        let (file, refusal) = (GgufParts::open(path)?, |error| cannot("use", path, error));
        let config = TowerConfig::of_gguf(&file, model.hidden).map_err(refusal)?;
        let width = Keys::new(file.metadata(), "clip.vision")
            .get("projection_dim", count)
            .map_err(refusal)?;
        if width.is_some_and(|width| width != model.hidden)
            || (config.family == Family::Qwen) != model.rope_sections.is_some()
        {
            return Err(cannot("use", path, "it is the vision tower of another model"));
        }
        Ok(Self { names: Names::in_gguf(&config, &file), config, weights: Source::Gguf(file) })
    }
}

impl Default for Sight {
    fn default() -> Self {
        Self { model: None, files: Err(NO_TOWER.into()) }
    }
}

impl Sight {
    pub fn at(model: Location) -> Self {
        Self { model: Some(model), ..Self::default() }
    }

    pub fn find(&mut self, model: &Config) {
        let (files, place) = match &self.model {
            Some(Location::Folder(folder)) => {
                (TowerFiles::of_folder(folder, model), folder.clone())
            }
            Some(Location::Gguf(file)) => match Location::companion(file, "mmproj") {
                Some(path) => (TowerFiles::of_gguf(&path, model), path.with_file_name("")),
                None => (
                    Err(Error::Msg("there is no mmproj file beside its GGUF file".into())),
                    file.clone(),
                ),
            },
            None => return,
        };
        // A server's clients are told the cause, and needn't know where the model lies.
        let place = place.join("").display().to_string();
        self.files = files.map_err(|error| without_backtrace(error).replace(&place, "").into());
    }

    pub fn open(&mut self, mmproj: &Path, model: &Config) -> Result<()> {
        TowerFiles::of_gguf(mmproj, model).map(|files| self.files = Ok(files))
    }

    pub fn layout(&self) -> std::result::Result<ImageLayout, Arc<str>> {
        self.files.as_ref().map(|files| files.config.layout).map_err(Arc::clone)
    }

    /// The tower's weights, if they are not among the model's own.
    pub fn own_weights(&self) -> Option<&Source> {
        self.files
            .iter()
            .map(|files| &files.weights)
            .find(|weights| matches!(weights, Source::Gguf(_)))
    }

    /// A GPU needs the weights now, before its cache takes the rest of its memory. The CPU reads them for the first image.
    pub fn load(
        self,
        tokenizer: Option<&Tokenizer>,
        context: usize,
        place: Place,
    ) -> Result<std::result::Result<Vision, Arc<str>>> {
        let with_placeholder = |files: TowerFiles| {
            let found = tokenizer
                .context("it has no tokenizer")
                .and_then(|own| files.config.layout.placeholder(own));
            found.map(|(_, token)| (files, token)).map_err(|error| without_backtrace(error).into())
        };
        let (files, placeholder) = match self.files.and_then(with_placeholder) {
            Ok(both) => both,
            Err(cause) => return Ok(Err(cause)),
        };
        let (config, is_lazy) = (files.config.clone(), place.device.is_cpu());
        let (layout, working_bytes) = (config.layout, config.working_bytes(context, place.dtype));
        let tower = Lazy { config, files: Mutex::new(files), network: OnceLock::new(), place };
        if !is_lazy {
            tower.network()?;
        }
        Ok(Ok(Vision { tower: Arc::new(tower), layout, placeholder, working_bytes }))
    }
}

/// Where a tower runs, and how.
pub struct Place {
    pub dtype: DType,
    pub device: Device,
    pub rounds_activations: bool,
}

struct Lazy {
    config: TowerConfig,
    files: Mutex<TowerFiles>,
    network: OnceLock<std::result::Result<Network, String>>,
    place: Place,
}

impl std::fmt::Debug for Lazy {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Tower").field(&self.config).finish()
    }
}

impl Lazy {
    fn network(&self) -> Result<&Network> {
        let load = || {
            let TowerFiles { config, names, weights } =
                &mut *self.files.lock().unwrap_or_else(PoisonError::into_inner);
            let mut from =
                Tensors::new(weights, Shard::WHOLE, None, self.place.dtype, &self.place.device);
            from.rounds_activations = self.place.rounds_activations;
            from.skip(|name| !names.is_own(name));
            let network = Network::load(config, names, &mut from)?;
            from.check_all_used().map(|()| network)
        };
        let loaded = self.network.get_or_init(|| load().map_err(without_backtrace));
        loaded
            .as_ref()
            .map_err(|error| Error::Msg(format!("cannot load the model's vision tower: {error}")))
    }
}

impl Tower for Lazy {
    fn encode(&self, image: &Image, views: &Views) -> Result<Encoded> {
        let each = pixels::views(image, views, self.config.filter)?;
        let encode = |view: &image::RgbImage| {
            let rows = self.network()?.forward(
                &self.config,
                pixels::patches(view, &self.config)?,
                views.grid,
            )?;
            let values = converted(rows, DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
            if !values.iter().fold(true, |all, value| all & value.is_finite()) {
                bail!("the vision tower's result is not finite");
            }
            Ok(values.into())
        };
        each.iter().map(encode).collect()
    }
}
