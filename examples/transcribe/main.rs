//! Transcribes WAV files with Whisper, several at once, and prints a JSON line for each.
//!
//! ```sh
//! cargo run --example transcribe -- tests/data/speech/*.wav
//! ```

mod audio;
mod decoding;
#[allow(dead_code, reason = "llama_paged uses the rest")]
#[path = "../common/hub/mod.rs"]
mod hub;
#[allow(dead_code, reason = "llama_paged uses the rest")]
#[path = "../common/messages.rs"]
mod messages;
mod whisper;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::{VarBuilder, text::Tokenizer};
use clap::Parser;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

/// The most windows of 30 seconds in one pass.
const BATCH: usize = 16;

/// Transcribes speech. A longer clip is cut every 30 seconds.
#[derive(Parser)]
struct Args {
    /// WAV files, at any rate and with any channels
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// A Hub id or a folder
    #[arg(short, long, default_value = "openai/whisper-tiny")]
    model: String,
    /// A code such as "en". By default it is detected
    #[arg(short, long)]
    language: Option<String>,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

fn main() -> ExitCode {
    let outcome =
        run(&Args::parse()).inspect_err(|error| messages::note(format_args!("error: {error:#}")));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(args: &Args) -> Result<()> {
    let read_clip = |path: &PathBuf| {
        audio::Clip::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let clips = args.files.iter().map(read_clip).collect::<Result<Vec<_>>>()?;
    let read = |file| {
        let path = hub::locate_file(&args.model, file)?;
        std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let config: whisper::Config = serde_json::from_slice(&read("config.json")?)
        .context("config.json is not a Whisper model's")?;
    ensure!(
        2 * config.max_source_positions == audio::WINDOW_FRAMES,
        "the model doesn't hear 30 seconds at once"
    );
    let special: decoding::Tokens = serde_json::from_slice(&read("generation_config.json")?)
        .context("cannot parse generation_config.json")?;
    let language = args.language.as_deref().map(|code| special.language(code)).transpose()?;
    let tokenizer = Tokenizer::open(hub::locate_tokenizer(&args.model, None)?)?;
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    let dtype = if device.is_cuda() { DType::F16 } else { DType::F32 };
    let weights =
        VarBuilder::from_buffered_safetensors(read("model.safetensors")?, dtype, &device)?;
    let encoder = whisper::Encoder::load(&config, weights.pp("model.encoder"))?;
    let decoder = whisper::Decoder::load(&config, weights.pp("model.decoder"))?;

    let windows = clips
        .into_iter()
        .map(|clip| clip.windows(config.num_mel_bins))
        .collect::<Result<Vec<_>>>()?;
    let mut texts = Vec::new();
    for batch in windows.concat().chunks(BATCH) {
        let encoded =
            encoder.forward(&Tensor::stack(batch, 0)?.to_dtype(dtype)?.to_device(&device)?)?;
        texts.extend(decoding::decode(&decoder, (&config, &special), language, &encoded)?);
    }
    let mut texts = texts.into_iter();
    for (file, own) in args.files.iter().zip(&windows) {
        let tokens = Vec::from_iter(texts.by_ref().take(own.len()).flatten());
        let line = serde_json::json!({"file": file.to_string_lossy(), "text": tokenizer.decode(&tokens).trim(), "tokens": tokens});
        writeln!(std::io::stdout(), "{}", messages::escaped(&line.to_string()))?;
    }
    Ok(())
}
