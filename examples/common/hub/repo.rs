//! The files of one repository, in the cache and on the Hub.

use super::cache::Cache;
use super::remote::{Refusal, Remote};
use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};

const ATTEMPTS: usize = 3;

pub fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "true", "yes", "on"].contains(&&*value)
}

#[derive(Clone)]
pub struct Repo {
    pub id: String,
    pub revision: String,
    cache: Cache,
    remote: Remote,
}

impl Repo {
    pub fn new(id: &str, revision: &str) -> Self {
        Self {
            id: id.into(),
            revision: revision.into(),
            cache: Cache::new(id),
            remote: Remote::new(),
        }
    }

    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache.file(&self.revision, file)
    }

    /// Whether the cache has a note that the repository has no such file.
    pub fn lacks(&self, file: &str) -> bool {
        self.cache.lacks(&self.revision, file)
    }

    /// A cache that can't be written still serves.
    pub fn note_lack(&self, file: &str) {
        self.cache.note_lack(&self.revision, file).ok();
    }

    pub fn cached_files(&self) -> Vec<String> {
        self.cache.files(&self.revision)
    }

    pub fn listed_files(&self) -> Result<Vec<String>> {
        ensure!(
            !is_offline(),
            "the cache has no such file of {}, and HF_HUB_OFFLINE is set",
            self.id
        );
        Ok(self
            .ask("the list of files", || self.remote.list(&self.id, &self.revision))?
            .unwrap_or_default())
    }

    /// Makes a request, several times if it fails. `None` if the repository has no such thing.
    fn ask<T>(&self, what: &str, request: impl Fn() -> Result<T>) -> Result<Option<T>> {
        let (Self { id, revision, .. }, mut fault) = (self, String::new());
        for _ in 0..ATTEMPTS {
            let error = match request() {
                Ok(answer) => return Ok(Some(answer)),
                Err(error) => error,
            };
            fault = match (error.downcast_ref(), error.downcast_ref()) {
                (Some(Refusal::UnknownFile), _) => return Ok(None),
                (Some(Refusal::UnknownRevision), _) => bail!("{id} has no revision {revision}"),
                (Some(Refusal::Denied), _) => bail!(
                    "{id} is gated or private, or doesn't exist. Check its name, accept its terms on the \
                     Hub, and set HF_TOKEN"
                ),
                (_, Some(ureq::Error::Timeout(_))) => {
                    fault = "it timed out. HF_HUB_DOWNLOAD_TIMEOUT allows more".into();
                    break;
                }
                _ => format!("{error:#}"),
            };
        }
        bail!(
            "cannot download {what} of {id} from the Hub. Check the network, or pass a local path ({fault})"
        )
    }

    /// `None` if the repository has no such file. A cached one of another size than the Hub's is replaced.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        if is_offline() {
            return Ok(self.cached(file));
        }
        let Self { id, revision, cache, remote } = self;
        let path = self.ask(file, || {
            let stated = remote.stat(id, revision, file)?;
            cache.store((revision, file), &stated, |partial| {
                remote.download(id, file, &stated, partial)
            })
        })?;
        if path.is_none() {
            self.note_lack(file);
        }
        Ok(path)
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        let Self { id, revision, .. } = self;
        self.optional(file)?.with_context(|| match is_offline() {
            true => format!("{file} of {id} is not in the cache, and HF_HUB_OFFLINE is set"),
            false => {
                format!("there is no {file} in {id} at {revision}, or no such model on the Hub")
            }
        })
    }

    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.cached(file).map_or_else(|| self.required(file), Ok)
    }

    /// Where a copy was interrupted, the cache holds only the start of a file. So those that can't be
    /// opened are held against the Hub. If that changes nothing, loading them says what is wrong.
    pub fn mend(&self, beside: &Path, files: &[String]) {
        let pinned = self.pinned_to(beside);
        files.iter().try_for_each(|file| pinned.optional(file).map(drop)).ok();
    }

    /// The same repository, at the commit that a cached file is of.
    fn pinned_to(&self, cached: &Path) -> Self {
        let folder = cached
            .ancestors()
            .find(|folder| folder.parent().is_some_and(|up| up.ends_with("snapshots")));
        let commit = folder.and_then(Path::file_name).unwrap_or_default();
        Self { revision: commit.to_string_lossy().into(), ..self.clone() }
    }

    /// Fetches those of `files` that the cache knows nothing of, from the commit that the cached file
    /// `beside` is of.
    pub fn fetch_unknown(&self, beside: &Path, files: &[impl AsRef<str>]) -> Result<()> {
        let (pinned, files) = (self.pinned_to(beside), files.iter().map(AsRef::as_ref));
        let mut unknown = files.filter(|file| self.cached(file).is_none() && !self.lacks(file));
        unknown.try_for_each(|file| pinned.optional(file).map(drop))
    }

    /// The same for files that a model may run without, so a failure is only told.
    pub fn complete(&self, beside: &Path, files: &[&str]) {
        if let Err(error) = self.fetch_unknown(beside, files) {
            eprintln!(
                "warning: going on with the files that are cached: {}",
                format!("{error:#}").escape_debug()
            );
        }
    }
}
