//! Finding a model, and reading everything about it but its weights.

mod config_json;
mod gguf;
mod gguf_tokenizer;
mod hub;
mod quantizing;
mod safetensors;

use crate::model::{Checkpoint, Config};
use crate::{args::Args, text::Text};
use anyhow::{Result, anyhow, bail, ensure};
use candle_core::{DType, Device};
use std::path::{Path, PathBuf};

pub struct Source {
    pub config: Config,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub end_tokens: Vec<u32>,
    /// Prompts that are tokens already need no tokenizer, so its absence is an error only later.
    text: Result<Text>,
}

impl Source {
    pub fn open(args: &Args, dtype: DType, device: &Device) -> Result<(Self, Box<dyn Checkpoint>)> {
        let path = locate_model(&args.model)?;
        let (read_as, read_onto) =
            if args.quantize.is_some() { (DType::F32, &Device::Cpu) } else { (dtype, device) };
        let (mut source, mut checkpoint) = match path.is_dir() {
            true => (config_json::read(&path)?, safetensors::open(&path, read_as, read_onto)?),
            false => gguf::open(&path, args.type_42.map(Into::into), read_as, read_onto)?,
        };
        if let Some(quantization) = args.quantize.map(Into::into) {
            let (dense, device) = (checkpoint, device.clone());
            checkpoint = Box::new(quantizing::Quantizing { dense, quantization, dtype, device });
        }
        check_sizes(&source.config)?;
        if let Some(name) = &args.tokenizer {
            let mut text = Text::from_file(&locate_tokenizer(name)?)?;
            if let (None, Ok(own)) = (&text.template, source.text) {
                text = Text { tokenizer: text.tokenizer, ..own };
            }
            source.text = Ok(text);
        }
        Ok((source, checkpoint))
    }

    pub fn text(&self) -> Result<&Text> {
        self.text.as_ref().map_err(|error| {
            anyhow!("there is no tokenizer; name one with --tokenizer ({error:#})")
        })
    }

    /// How many of `wanted` tokens can follow a prompt of `len` before the context is full.
    pub fn room_after(&self, len: usize, wanted: usize) -> usize {
        wanted.min(self.context - len + 1)
    }
}

/// More than any real model has, and few enough to make a list of.
const MAX_LAYERS: usize = 4096;

fn checked_layers(count: usize) -> Result<usize> {
    ensure!(
        (1..=MAX_LAYERS).contains(&count),
        "the model has {count} layers, expected 1 to {MAX_LAYERS}"
    );
    Ok(count)
}

fn check_sizes(
    &Config { vocab, hidden, ffn, heads, kv_heads, head_dim, .. }: &Config,
) -> Result<()> {
    let sizes = [vocab, hidden, ffn, heads, kv_heads, head_dim];
    let names = [
        "vocabulary size",
        "hidden size",
        "intermediate size",
        "head count",
        "KV head count",
        "head size",
    ];
    for (size, name) in sizes.into_iter().zip(names) {
        ensure!((1..1 << 30).contains(&size), "the model's {name} is {size}");
    }
    ensure!(
        heads % kv_heads == 0,
        "the model's {heads} heads are not a multiple of its {kv_heads} KV heads"
    );
    Ok(())
}

fn check_shape(name: &str, got: &[usize], expected: &[usize]) -> Result<()> {
    ensure!(
        got == expected,
        "the tensor {name} has shape {got:?}, but the model's settings imply {expected:?}"
    );
    Ok(())
}

/// A folder, or a GGUF file.
fn locate_model(name: &str) -> Result<PathBuf> {
    let (repo, file) = name.split_once(':').map_or((name, None), |(repo, file)| (repo, Some(file)));
    match file {
        _ if Path::new(name).exists() => Ok(name.into()),
        _ if !hub::is_repo_id(repo) => {
            bail!("{name} is not a file, a folder or a Hub id like owner/name")
        }
        Some(file) => hub::Repo::new(repo)?.file(file),
        None => hub::Repo::new(repo)?.model_folder(),
    }
}

fn locate_tokenizer(name: &str) -> Result<PathBuf> {
    match Path::new(name) {
        path if path.is_dir() => Ok(path.join("tokenizer.json")),
        path if path.exists() || !hub::is_repo_id(name) => Ok(path.into()),
        _ => hub::Repo::new(name)?.tokenizer(),
    }
}
