//! Downloading from the Hugging Face Hub into its usual cache. What is cached needs no network.

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_fused::{checkpoint::GgufParts, models::Pretrained, safetensors::Safetensors};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFResult, split_id};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::path::{Path, PathBuf};
use std::{env, sync::mpsc, time::Duration};

const ATTEMPTS: usize = 3;
/// How long the Hub may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const PATIENCE_SECONDS: u64 = 20;
const TOKENIZER_SETTINGS: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// A folder or a file, downloaded if need be.
pub fn locate_model(name: &str, revision: Option<&str>) -> Result<PathBuf> {
    locate(name, revision, Repo::model_folder)
}

/// The same, without a folder's weights.
pub fn locate_tokenizer(name: &str, revision: Option<&str>) -> Result<PathBuf> {
    locate(name, revision, Repo::tokenizer)
}

/// One file of a folder.
#[allow(dead_code, reason = "the embed example uses it")]
pub fn locate_file(name: &str, file: &str) -> Result<PathBuf> {
    let found = locate(name, None, |repo| repo.file(file))?;
    Ok(if found.is_dir() { found.join(file) } else { found })
}

fn locate(
    name: &str,
    revision: Option<&str>,
    fetch: impl Fn(&Repo) -> Result<PathBuf>,
) -> Result<PathBuf> {
    if Path::new(name).exists() {
        ensure!(revision.is_none(), "--revision is for a Hub id, and {name} is a local path");
        return Ok(name.into());
    }
    let (id, file) = name.split_once(':').map_or((name, None), |(id, file)| (id, Some(file)));
    ensure!(is_repo_id(id), "{name} is not a file, a folder or a Hub id like owner/name");
    let client = HFClient::builder().retry_max_attempts(1).build_sync()?;
    let repo = Repo { id: id.into(), revision: revision.unwrap_or("main").into(), client };
    let Some(file) = file else { return fetch(&repo) };
    let parts = GgufParts::file_names(file).into_iter().map(|part| repo.file(&part));
    Ok(parts.collect::<Result<Vec<_>>>()?.swap_remove(0))
}

fn is_repo_id(name: &str) -> bool {
    let part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, repo)| part(owner) && part(repo))
        && !name.ends_with(".gguf")
}

fn is_offline() -> bool {
    let value = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "true", "yes", "on"].contains(&&*value)
}

/// What a download tells whoever waits for it.
enum Sign {
    Size(u64),
    Reached(u64),
    Ended(Box<HFResult<PathBuf>>),
}

struct Signs(mpsc::Sender<Sign>);

impl ProgressHandler for Signs {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let sign = match event {
            DownloadEvent::Start { total_bytes, .. } => Some(Sign::Size(*total_bytes)),
            DownloadEvent::Progress { files } => {
                files.last().map(|file| Sign::Reached(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                Some(Sign::Reached(*bytes_completed))
            }
            _ => None,
        };
        sign.map(|sign| self.0.send(sign));
    }
}

#[derive(Clone)]
struct Repo {
    id: String,
    revision: String,
    client: HFClientSync,
}

impl Repo {
    fn cached(&self, file: &str) -> Option<PathBuf> {
        let (owner, name) = split_id(&self.id);
        let repo = self.client.model(owner, name);
        repo.download_file()
            .filename(file)
            .revision(&self.revision)
            .local_files_only(true)
            .send()
            .ok()
    }

    /// hf-hub has no timeout, so it runs on a thread that can be left behind.
    fn download(&self, file: &str) -> Result<HFResult<PathBuf>> {
        let ((sender, signs), repo, wanted) = (mpsc::channel(), self.clone(), file.to_owned());
        std::thread::spawn(move || {
            let (owner, name) = split_id(&repo.id);
            let model = repo.client.model(owner, name);
            let request = model.download_file().filename(wanted).revision(&repo.revision);
            sender.send(Sign::Ended(request.progress(Signs(sender.clone())).send().into())).ok();
        });
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::new(0).with_style(style).with_message(file.to_owned());
        let bar = bar.with_finish(ProgressFinish::AndClear);
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let seconds = seconds.unwrap_or(PATIENCE_SECONDS);
        loop {
            match signs.recv_timeout(Duration::from_secs(seconds)) {
                Ok(Sign::Size(bytes)) => bar.set_length(bytes),
                Ok(Sign::Reached(bytes)) => bar.set_position(bytes),
                Ok(Sign::Ended(result)) => return Ok(*result),
                Err(_) => bail!(
                    "it timed out after {seconds} s of silence. HF_HUB_DOWNLOAD_TIMEOUT allows more"
                ),
            }
        }
    }

    /// `None` if the repository has no such file.
    fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { id, revision, .. } = self;
        if is_offline() {
            return Ok(self.cached(file));
        }
        let failure = |error: &dyn std::fmt::Display| {
            anyhow!(
                "cannot download {file} of {id} from the Hub. Check the network, or pass a local path ({error})"
            )
        };
        let mut attempts = 1..=ATTEMPTS;
        loop {
            attempts.next();
            match self.download(file).map_err(|error| failure(&error))? {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => return Ok(None),
                Err(HFError::RevisionNotFound { .. }) => bail!("{id} has no revision {revision}"),
                Err(
                    HFError::AuthRequired { .. }
                    | HFError::Forbidden { .. }
                    | HFError::RepoNotFound { .. },
                ) => bail!(
                    "{id} is gated or private, or doesn't exist. Check its name, accept its terms on the \
                     Hub, and set HF_TOKEN"
                ),
                Err(error) if attempts.is_empty() => return Err(failure(&error)),
                // hf-hub repeats a request that fails, but not a body that is cut short.
                Err(_) => {}
            }
        }
    }

    fn required(&self, file: &str) -> Result<PathBuf> {
        let Self { id, revision, .. } = self;
        self.optional(file)?.with_context(|| match is_offline() {
            true => format!("{file} of {id} is not in the cache, and HF_HUB_OFFLINE is set"),
            false => {
                format!("there is no {file} in {id} at {revision}, or no such model on the Hub")
            }
        })
    }

    fn file(&self, file: &str) -> Result<PathBuf> {
        self.cached(file).map_or_else(|| self.required(file), Ok)
    }

    fn tokenizer(&self) -> Result<PathBuf> {
        if let Some(path) = self.cached("tokenizer.json") {
            return Ok(path);
        }
        TOKENIZER_SETTINGS.iter().try_for_each(|file| self.optional(file).map(drop))?;
        self.required("tokenizer.json")
    }

    /// The weights come last, so a folder that has them all has the rest too.
    fn model_folder(&self) -> Result<PathBuf> {
        let folder_of = |config: PathBuf| config.parent().map(PathBuf::from).unwrap_or_default();
        let complete = |folder: &PathBuf| {
            Safetensors::file_names(folder)
                .is_ok_and(|shards| shards.iter().all(|shard| folder.join(shard).exists()))
        };
        if let Some(folder) = self.cached("config.json").map(folder_of).filter(complete) {
            // Another program may have fetched the weights alone. Token ids can do without it.
            self.tokenizer().ok();
            return Ok(folder);
        }
        let config = match self.optional("config.json")? {
            None if !is_offline() => bail!(
                "there is no config.json in {0} at {1}, or no such model on the Hub. Name a GGUF file as {0}:FILE.gguf",
                self.id,
                self.revision
            ),
            found => found.map_or_else(|| self.required("config.json"), Ok)?,
        };
        Pretrained::check_config(&config)?;
        for file in
            TOKENIZER_SETTINGS.into_iter().chain(["generation_config.json", "tokenizer.json"])
        {
            self.optional(file)?;
        }
        let folder = folder_of(config);
        if self.optional("model.safetensors")?.is_none() {
            self.required("model.safetensors.index.json")?;
            Safetensors::file_names(&folder)?
                .iter()
                .try_for_each(|shard| self.required(shard).map(drop))?;
        }
        Ok(folder)
    }
}
