//! One repository's part of the Hugging Face cache, laid out as `huggingface_hub` has it.

use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn home() -> PathBuf {
    let caches = || {
        variable("XDG_CACHE_HOME")
            .unwrap_or(std::env::home_dir().unwrap_or_default().join(".cache"))
    };
    variable("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

/// From the environment, or as `hf auth login` has saved it.
pub fn token() -> Option<String> {
    let saved = || {
        fs::read_to_string(variable("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok()
    };
    let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(saved)?;
    Some(token.trim().into())
}

/// Names come from the Hub and from its files, and none may lead out of the cache.
fn within(folder: PathBuf, name: &str) -> Result<PathBuf> {
    let is_plain = !name.is_empty()
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_plain, "{name:?} is no name for a file in the cache");
    Ok(folder.join(name))
}

fn with_parent(path: PathBuf) -> Result<PathBuf> {
    let parent = path.parent().unwrap_or(&path);
    fs::create_dir_all(parent).with_context(|| format!("cannot make {}", parent.display()))?;
    Ok(path)
}

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(id: &str) -> Self {
        let root = variable("HF_HUB_CACHE")
            .or(variable("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or_else(|| home().join("hub"));
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// One of the folders for the commit that this revision was last seen at.
    fn of_commit(&self, kind: &str, revision: &str) -> Result<PathBuf> {
        let commit = fs::read_to_string(within(self.folder.join("refs"), revision)?);
        within(self.folder.join(kind), commit.as_deref().unwrap_or(revision).trim())
    }

    pub fn file(&self, revision: &str, name: &str) -> Option<PathBuf> {
        within(self.of_commit("snapshots", revision).ok()?, name).ok().filter(|path| path.is_file())
    }

    /// Whether there is a note that the repository has no such file.
    pub fn lacks(&self, revision: &str, name: &str) -> bool {
        self.of_commit(".no_exist", revision).is_ok_and(|notes| notes.join(name).exists())
    }

    /// Without the note, every start would ask the Hub again.
    pub fn note_lack(&self, revision: &str, name: &str) -> Result<()> {
        if self.of_commit("snapshots", revision)?.exists() {
            fs::write(with_parent(within(self.of_commit(".no_exist", revision)?, name)?)?, "")?;
        }
        Ok(())
    }

    /// Down to one folder deep, where split GGUF files lie.
    pub fn files(&self, revision: &str) -> Vec<String> {
        let Ok(snapshot) = self.of_commit("snapshots", revision) else { return Vec::new() };
        let names_in = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok())
        };
        let with_inner = |name: String| {
            let inner = names_in(snapshot.join(&name)).map(|inner| format!("{name}/{inner}"));
            [Vec::from_iter(inner), vec![name]].concat()
        };
        names_in(snapshot.clone()).flat_map(with_inner).collect()
    }

    /// Makes sure of a whole file. `download` completes one that holds the start of it, or nothing.
    pub fn store(
        &self,
        (revision, name): (&str, &str),
        stated: &super::remote::Stated,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry =
            with_parent(within(within(self.folder.join("snapshots"), &stated.commit)?, name)?)?;
        let blob = with_parent(within(self.folder.join("blobs"), &stated.etag)?)?;
        // Another process may be fetching the same file.
        let lock = File::create(with_parent(within(
            self.locks.clone(),
            &format!("{}.lock", stated.etag),
        )?)?)?;
        lock.lock().context("cannot lock the cache")?;
        let is_whole = |path: &Path| {
            fs::metadata(path).is_ok_and(|file| stated.size.is_none_or(|size| file.len() == size))
        };
        if !is_whole(&entry) {
            if !is_whole(&blob) {
                let partial = blob.with_added_extension("incomplete");
                download(&mut File::options().append(true).create(true).open(&partial)?)?;
                fs::rename(partial, &blob)?;
            }
            fs::remove_file(&entry).ok();
            link(&blob, &entry, name)?;
        }
        if revision != stated.commit {
            fs::write(with_parent(within(self.folder.join("refs"), revision)?)?, &stated.commit)?;
        }
        Ok(entry)
    }
}

/// The link is relative, so that the cache can be moved.
#[cfg(unix)]
fn link(blob: &Path, entry: &Path, name: &str) -> std::io::Result<()> {
    let up = "../".repeat(1 + Path::new(name).components().count());
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    std::os::unix::fs::symlink(target, entry).or_else(|_| fs::rename(blob, entry))
}

/// Windows lets few users make links.
#[cfg(not(unix))]
fn link(blob: &Path, entry: &Path, _: &str) -> std::io::Result<()> {
    fs::rename(blob, entry)
}
