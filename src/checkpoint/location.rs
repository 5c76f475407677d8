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

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).map_err(|error| cannot("read", folder, error))?;
    Ok(entries.flatten().map(|entry| entry.path()).collect())
}

fn gguf_names(files: &[PathBuf]) -> impl Iterator<Item = &str> {
    files
        .iter()
        .filter(|file| has_extension(file, "gguf"))
        .filter_map(|file| file.file_name()?.to_str())
}

/// `m-Q4_K_M.gguf`, `m.F16.gguf` and `m-UD-Q8_0-00001-of-00002.gguf` all give `m`.
fn without_type(name: &str) -> String {
    let first = GgufParts::file_names(name).swap_remove(0);
    let whole =
        first.rsplit_once("-00001-of-").or(first.rsplit_once('.')).map_or(&*first, |parts| parts.0);
    let is_type = |word: &str| {
        word.to_uppercase().starts_with(['Q', 'I', 'T', 'F', 'B', 'M'])
            && word.contains(|c: char| c.is_ascii_digit())
    };
    let model = whole
        .rsplit_once(['-', '.'])
        .filter(|(_, last)| is_type(last))
        .map_or(whole, |parts| parts.0);
    model.trim_end_matches("-UD").into()
}

/// Each by its first part.
fn gguf_models(files: &[PathBuf]) -> Vec<String> {
    // These are a model's vision tower, its drafter, and the hidden twin that macOS leaves of each file.
    let is_model =
        |name: &&str| !["mmproj", "mtp-", "._"].iter().any(|start| name.starts_with(start));
    let firsts =
        gguf_names(files).filter(is_model).map(|name| GgufParts::file_names(name).swap_remove(0));
    BTreeSet::from_iter(firsts).into_iter().collect()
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

    /// The GGUF file beside `model` whose name begins with `prefix`, and which belongs to it. That is the one with the
    /// model's own name after the prefix, or where the folder has just one model, in any number of types, the first.
    pub fn companion(model: &Path, prefix: &str) -> Option<PathBuf> {
        let (own, files) =
            (model.file_name()?.to_str()?, files_in(&model.with_file_name(".")).ok()?);
        let is_alone =
            gguf_models(&files).iter().all(|other| without_type(other) == without_type(own));
        let candidates =
            BTreeSet::from_iter(gguf_names(&files).filter(|name| name.starts_with(prefix)));
        let named =
            candidates.iter().find(|name| name[prefix.len()..].trim_start_matches('-') == own);
        named.or(candidates.first().filter(|_| is_alone)).map(|name| model.with_file_name(name))
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        let files = files_in(folder)?;
        let has_safetensors = folder.join("config.json").exists()
            && files.iter().any(|file| has_extension(file, "safetensors"));
        match gguf_models(&files).as_slice() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_companion_is_found_only_where_it_is_clear_whose_it_is() -> anyhow::Result<()> {
        for (names, wanted) in [
            (&["a.gguf", "mmproj-F16.gguf"][..], Some("mmproj-F16.gguf")),
            (
                &["a-Q4_K_M.gguf", "a.bf16.gguf", "a-UD-IQ2_S-00001-of-00002.gguf", "mmproj.gguf"],
                Some("mmproj.gguf"),
            ),
            (&["a-9B-Q8_0.gguf", "a-4B-Q8_0.gguf", "mmproj-F16.gguf"], None),
            (&["a-9B.gguf", "a-4B.gguf", "mmproj-a-4B.gguf"], None),
            (&["b.gguf", "a.gguf", "mmproj-a.gguf", "mmproj-b.gguf"], Some("mmproj-b.gguf")),
        ] {
            let folder = tempfile::tempdir()?;
            names.iter().try_for_each(|name| std::fs::write(folder.path().join(name), ""))?;
            let found = Location::companion(&folder.path().join(names[0]), "mmproj");
            assert_eq!(found, wanted.map(|name| folder.path().join(name)), "{names:?}");
        }
        Ok(())
    }
}
