//! Downloading from the Hugging Face Hub into its usual cache. What is cached needs no network.

mod address;
mod cache;
mod remote;
mod repo;

use address::Address;
use anyhow::{Context, Result, bail, ensure};
use candle_fused::embed::PretrainedEmbedder;
use candle_fused::{checkpoint::GgufParts, models::Pretrained, safetensors::Safetensors};
use repo::{Repo, is_offline};
use std::path::{Path, PathBuf};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_SETTINGS: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
const GENERATION_SETTINGS: &str = "generation_config.json";
const MODULES: &str = "modules.json";
/// Of a repository of GGUF files, llama.cpp takes this one too.
const USUAL_QUANTIZATION: &str = "Q4_K_M";

/// A folder or a file, downloaded if need be.
pub fn locate_model(name: &str, revision: Option<&str>) -> Result<PathBuf> {
    locate(name, revision, |repo| model(repo, |config| Pretrained::check_config(config)))
}

/// The same for a model that drafts.
pub fn locate_drafter(name: &str) -> Result<PathBuf> {
    locate(name, None, |repo| model(repo, |config| Pretrained::check_drafter_config(config)))
}

/// The same for a model that embeds or reranks.
#[allow(dead_code, reason = "the embed example uses it")]
pub fn locate_embedder(name: &str) -> Result<PathBuf> {
    locate(name, None, |repo| {
        with_modules(repo, model(repo, |config| PretrainedEmbedder::check_config(config))?)
    })
}

/// The same for a model of either kind.
#[allow(dead_code, reason = "llama_serve uses it")]
pub fn locate_any_model(name: &str, revision: Option<&str>) -> Result<PathBuf> {
    let check = |config: &Path| {
        PretrainedEmbedder::check_config(config).or_else(|_| Pretrained::check_config(config))
    };
    locate(name, revision, |repo| {
        let path = model(repo, check)?;
        if !path.is_dir() {
            return Ok(path);
        }
        // Only its list of modules may tell that a decoder embeds.
        if !PretrainedEmbedder::recognizes(&path)? {
            repo.complete(&path, &[MODULES]);
        }
        if PretrainedEmbedder::recognizes(&path)? { with_modules(repo, path) } else { Ok(path) }
    })
}

/// Adds sentence-transformers' files to a folder. Without them, its vectors would be other ones.
fn with_modules(repo: &Repo, path: PathBuf) -> Result<PathBuf> {
    if path.is_dir() {
        repo.fetch_unknown(&path, &[MODULES])?;
        repo.fetch_unknown(&path, &PretrainedEmbedder::module_files(&path)?)?;
    }
    Ok(path)
}

/// Adds to a model that has been located what its vision tower needs. It can take text without that, so a failure is only told.
#[cfg(feature = "vision")]
pub fn fetch_tower(name: &str, revision: Option<&str>) {
    const SETTINGS: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
    // SmolVLM's is the last. Any other's tower would be downloaded for nothing.
    const ARCHITECTURES: [&str; 4] = ["qwen35", "qwen35moe", "gemma3", "llama"];
    const NO_TOWER: &str = "mmproj";
    let address = Address::parse(name).filter(|_| !Path::new(name).exists());
    let (Some(address), Ok(path)) = (address, locate_model(name, revision)) else { return };
    let repo = Repo::new(address.id, revision.or(address.revision).unwrap_or("main"));
    if path.is_dir() {
        let has_tower = std::fs::read_to_string(path.join("config.json"))
            .is_ok_and(|text| text.contains("\"vision_config\""));
        return repo.complete(&path, if has_tower { &SETTINGS } else { &[] });
    }
    let may_see = GgufParts::open(&path).is_ok_and(|file| {
        let architecture =
            file.metadata().get("general.architecture").and_then(|name| name.to_string().ok());
        architecture.is_some_and(|name| ARCHITECTURES.contains(&&**name))
    });
    if may_see
        && address::tower(&repo.cached_files()).is_none()
        && !repo.lacks(NO_TOWER)
        && !is_offline()
    {
        match repo.listed_files().as_deref().map(address::tower) {
            Ok(Some(file)) => repo.complete(&path, &[file]),
            Ok(None) => repo.note_lack(NO_TOWER),
            Err(error) => super::messages::note(format_args!(
                "warning: going on without a vision tower: {error:#}"
            )),
        }
    }
}

/// The same as [`locate_model`], without a folder's weights.
pub fn locate_tokenizer(name: &str, revision: Option<&str>) -> Result<PathBuf> {
    locate(name, revision, tokenizer)
}

/// One file of a folder.
#[allow(dead_code, reason = "the transcribe example uses it")]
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
    let address = Address::parse(name)
        .with_context(|| format!("{name} is not a file, a folder or a Hub id like owner/name"))?;
    let repo = Repo::new(address.id, revision.or(address.revision).unwrap_or("main"));
    match address.part {
        None => fetch(&repo),
        Some(file) if file.contains('.') => gguf_file(&repo, file),
        Some(quantization) => gguf_of_type(&repo, quantization),
    }
}

/// With its other parts, if it is split.
fn gguf_file(repo: &Repo, file: &str) -> Result<PathBuf> {
    let part = |name: String| {
        if let Some(path) =
            repo.cached(&name).filter(|path| candle_fused::gguf::Gguf::open(path).is_err())
        {
            repo.mend(&path, std::slice::from_ref(&name));
        }
        repo.file(&name)
    };
    let parts = GgufParts::file_names(file).into_iter().map(part);
    Ok(parts.collect::<Result<Vec<_>>>()?.swap_remove(0))
}

fn gguf_of_type(repo: &Repo, quantization: &str) -> Result<PathBuf> {
    if let Some(file) = address::gguf_of_type(&repo.cached_files(), quantization) {
        return gguf_file(repo, file);
    }
    let (id, files) = (&repo.id, repo.listed_files()?);
    match (address::gguf_of_type(&files, quantization), address::gguf_models(&files)) {
        (Some(file), _) => gguf_file(repo, file),
        (None, models) if models.is_empty() => bail!("{id} has no GGUF file"),
        (None, models) => {
            bail!("{id} has no GGUF file in {quantization}. Name one of {models:?} as {id}:FILE")
        }
    }
}

fn tokenizer(repo: &Repo) -> Result<PathBuf> {
    if let Some(path) = repo.cached(TOKENIZER) {
        repo.complete(&path, &TOKENIZER_SETTINGS);
        return Ok(path);
    }
    TOKENIZER_SETTINGS.iter().try_for_each(|file| repo.optional(file).map(drop))?;
    repo.required(TOKENIZER)
}

/// `check` is given a folder's `config.json` before its weights are downloaded.
fn model(repo: &Repo, check: fn(&Path) -> candle_core::Result<()>) -> Result<PathBuf> {
    let settings = [&TOKENIZER_SETTINGS[..], &[GENERATION_SETTINGS, TOKENIZER]].concat();
    let folder_of = |config: &Path| config.parent().map(PathBuf::from).unwrap_or_default();
    if let Some(config) = repo.cached("config.json")
        && let folder = folder_of(&config)
        && let Ok(shards) = Safetensors::file_names(&folder)
        && shards.iter().all(|shard| folder.join(shard).exists())
    {
        // Another program may have filled the cache, with only the files that it needs.
        repo.complete(&config, &settings);
        if Safetensors::open(&folder).is_err() {
            repo.mend(&config, &shards);
        }
        return Ok(folder);
    }
    if let Some(file) = address::gguf_of_type(&repo.cached_files(), USUAL_QUANTIZATION)
        && (repo.lacks("config.json") || is_offline())
    {
        return gguf_file(repo, file);
    }
    let config = match repo.optional("config.json")? {
        None if !is_offline() => {
            let Repo { id, revision, .. } = repo;
            let file = gguf_of_type(repo, USUAL_QUANTIZATION).with_context(|| {
                format!(
                    "there is no config.json in {id} at {revision}, or no such model on the Hub"
                )
            })?;
            // Only now does the cache know the commit that the note belongs to.
            repo.note_lack("config.json");
            return Ok(file);
        }
        found => found.map_or_else(|| repo.required("config.json"), Ok)?,
    };
    check(&config)?;
    // NVIDIA's ModelOpt may say here alone that it has quantised a model.
    if repo.optional("hf_quant_config.json")?.is_some() {
        bail!("{} is quantised with ModelOpt, which is not supported", repo.id);
    }
    settings.iter().try_for_each(|file| repo.optional(file).map(drop))?;
    let folder = folder_of(&config);
    if repo.optional("model.safetensors")?.is_none() {
        repo.required("model.safetensors.index.json")?;
        Safetensors::file_names(&folder)?
            .iter()
            .try_for_each(|shard| repo.required(shard).map(drop))?;
    }
    Ok(folder)
}
