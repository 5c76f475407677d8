//! Downloading from the Hugging Face Hub into its usual cache. What is cached needs no network.

use anyhow::{Context, Result, anyhow};
use candle_fused::safetensors::Safetensors;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, split_id};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::path::PathBuf;

pub fn is_repo_id(name: &str) -> bool {
    let part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, repo)| part(owner) && part(repo))
        && !name.ends_with(".gguf")
}

pub struct Repo<'a> {
    id: &'a str,
    client: HFClientSync,
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.0.set_length(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => {
                self.0.set_position(*bytes_completed);
            }
            _ => {}
        }
    }
}

impl<'a> Repo<'a> {
    pub fn new(id: &'a str) -> Result<Self> {
        Ok(Self { id, client: HFClient::builder().retry_max_attempts(2).build_sync()? })
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        let (owner, name) = split_id(self.id);
        self.client
            .model(owner, name)
            .download_file()
            .filename(file)
            .local_files_only(true)
            .send()
            .ok()
    }

    /// `None` if the repository has no such file.
    fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::new(0).with_style(style).with_message(file.to_owned());
        let (id, (owner, name)) = (self.id, split_id(self.id));
        let repo = self.client.model(owner, name);
        match repo
            .download_file()
            .filename(file)
            .progress(Bar(bar.with_finish(ProgressFinish::AndClear)))
            .send()
        {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(
                HFError::AuthRequired { .. }
                | HFError::Forbidden { .. }
                | HFError::RepoNotFound { .. },
            ) => Err(anyhow!(
                "{id} is gated or private, or doesn't exist. Check its name, accept its terms on the \
                 Hub, and set HF_TOKEN"
            )),
            Err(error) => Err(anyhow!(
                "cannot download {file} of {id} from the Hub. Check the network, or pass a local path ({error})"
            )),
        }
    }

    fn required(&self, file: &str) -> Result<PathBuf> {
        self.optional(file)?.with_context(|| {
            format!("there is no {file} in {}, or no such model on the Hub", self.id)
        })
    }

    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.cached(file).map_or_else(|| self.required(file), Ok)
    }

    pub fn tokenizer(&self) -> Result<PathBuf> {
        if let Some(path) = self.cached("tokenizer.json") {
            return Ok(path);
        }
        self.optional("tokenizer_config.json")?;
        self.optional("chat_template.jinja")?;
        self.required("tokenizer.json")
    }

    /// The weights come last, so a folder that has them all has the rest too.
    pub fn model_folder(&self) -> Result<PathBuf> {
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
        let folder = folder_of(self.required("config.json")?);
        // Refuses an unsupported model before gigabytes of it are fetched.
        super::config_json::read(&folder)?;
        for file in [
            "generation_config.json",
            "tokenizer_config.json",
            "chat_template.jinja",
            "tokenizer.json",
        ] {
            self.optional(file)?;
        }
        if self.optional("model.safetensors")?.is_none() {
            self.required("model.safetensors.index.json")?;
            Safetensors::file_names(&folder)?
                .iter()
                .try_for_each(|shard| self.required(shard).map(drop))?;
        }
        Ok(folder)
    }
}
