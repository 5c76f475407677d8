//! What may load with a model: its drafter, and its vision tower.

use super::Pretrained;
use crate::files::cannot;
use crate::models::{config::Config, drafters::DrafterFiles};
use candle_core::{Result, bail};
use std::path::Path;

fn open_drafter(path: &Path, model: &Config) -> Result<DrafterFiles> {
    let refusal = |problem| cannot("draft with", path, problem);
    let files = DrafterFiles::open(path)?
        .ok_or_else(|| refusal("it is a model of its own, which needs a DraftModel"))?;
    files.obstacle(model).map_or(Ok(files), |problem| Err(refusal(problem)))
}

impl Pretrained {
    /// Whether a folder or a GGUF file holds a drafter for [`with_drafter`](Self::with_drafter), and no model of its own.
    pub fn is_drafter(path: impl AsRef<Path>) -> Result<bool> {
        DrafterFiles::open(path.as_ref()).map(|files| files.is_some())
    }

    /// [`check_config`](Self::check_config) for a model that drafts, which may also be Gemma 4's assistant.
    pub fn check_drafter_config(path: impl AsRef<Path>) -> Result<()> {
        DrafterFiles::assistant_config(path.as_ref())?
            .map_or_else(|| Self::check_config(path), |_| Ok(()))
    }

    /// Loads a drafter with the model: Gemma 4's assistant, or a GGUF file with only Qwen3.5's head for multi-token
    /// prediction. A head among the model's own weights, or in an `mtp-*.gguf` beside them, is used by default.
    pub fn with_drafter(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { drafter: open_drafter(path, &self.config)?, head_beside: None, ..self })
    }

    /// Leaves out the drafter that came with the model.
    #[must_use]
    pub fn without_drafter(self) -> Self {
        Self { drafter: DrafterFiles::None, head_beside: None, ..self }
    }

    /// Lets the model take images, with the vision tower in its folder or in an `mmproj*.gguf` beside its file. If it has
    /// none that can be used, it still takes text, and an image gets an error that says why.
    ///
    /// On the CPU the tower's weights are read when the first image comes. Of a split model, rank 0 runs it whole.
    #[cfg(feature = "vision")]
    #[must_use]
    pub fn with_vision(mut self) -> Self {
        self.sight.find(&self.config);
        self
    }

    /// The same with this `mmproj` file, which must be one that can be used.
    #[cfg(feature = "vision")]
    pub fn with_tower(mut self, mmproj: impl AsRef<Path>) -> Result<Self> {
        self.sight.open(mmproj.as_ref(), &self.config).map(|()| self)
    }

    pub(super) fn take_drafter(&mut self, is_split: bool) -> Result<DrafterFiles> {
        match (std::mem::replace(&mut self.drafter, DrafterFiles::None), &self.head_beside) {
            (files, _) if is_split && files.weights().is_some() => {
                bail!("a model that is split among ranks cannot have a built-in drafter")
            }
            _ if is_split => Ok(DrafterFiles::None),
            (_, Some(path)) => open_drafter(path, &self.config),
            (files, None) => Ok(files),
        }
    }
}
