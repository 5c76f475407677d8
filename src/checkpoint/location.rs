//! Finds the model that a path stands for.

use super::GgufParts;
use crate::{files::cannot, safetensors::Safetensors};
use candle_core::Result;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub enum Location {
    Folder(PathBuf),
    Gguf(PathBuf),
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Whether a file holds a model's weights. Some programs store GGUF files under a bare hash.
pub fn is_weights(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = std::fs::File::open(path)
        .and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
    has_extension(path, "gguf")
        || has_extension(path, "safetensors")
        || read.is_ok() && &magic == b"GGUF"
}

impl Location {
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Self::in_folder(path);
        }
        let (folder, name) = (path.with_file_name("."), path.file_name().unwrap_or_default());
        if name == "config.json" {
            return Ok(Self::Folder(folder));
        }
        if !has_extension(path, "safetensors") || !path.exists() {
            return Ok(Self::Gguf(path.into()));
        }
        let belongs = Safetensors::file_names(&folder)?.iter().any(|shard| name == shard.as_str());
        if !(belongs && folder.join("config.json").exists()) {
            let problem = "a safetensors file holds only weights. It must be the model.safetensors, \
                           or a shard, of a folder that has a config.json";
            return Err(cannot("open", path, problem));
        }
        Ok(Self::Folder(folder))
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        let entries = std::fs::read_dir(folder).map_err(|error| cannot("read", folder, error))?;
        let files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
        let ggufs = files.iter().filter(|file| has_extension(file, "gguf"));
        let names = ggufs.filter_map(|file| file.file_name()?.to_str());
        // An mmproj file is a model's vision tower, and macOS leaves a hidden twin of each file.
        let names = names.filter(|name| !name.starts_with("mmproj") && !name.starts_with("._"));
        let models: BTreeSet<String> =
            names.map(|name| GgufParts::file_names(name).swap_remove(0)).collect();
        let has_safetensors = folder.join("config.json").exists()
            && files.iter().any(|file| has_extension(file, "safetensors"));
        match Vec::from_iter(models).as_slice() {
            [] => Ok(Self::Folder(folder.into())),
            _ if has_safetensors => Ok(Self::Folder(folder.into())),
            [only] => Ok(Self::Gguf(folder.join(only))),
            several => Err(cannot(
                "open",
                folder,
                format_args!("it holds several GGUF files. Name one of {several:?}"),
            )),
        }
    }
}
