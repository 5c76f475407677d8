//! Writes `tests/data/speech/expected.jsonl`: the greedy tokens of candle-transformers' own Whisper, from its own
//! spectrogram. It takes whisper-tiny's folder, and then WAV files at 16 kHz.

#[allow(dead_code, reason = "only the reader and the filters are needed")]
#[path = "../../../examples/transcribe/audio.rs"]
mod audio;

extern crate candle as candle_core;

use anyhow::{Context, Result};
use candle::{DType, Device, Tensor};
use serde_json::{Value, from_slice, from_value, json};
use std::path::PathBuf;
use stock::models::whisper::{self, audio::pcm_to_mel, model::Whisper};

fn main() -> Result<()> {
    let mut paths = std::env::args_os().skip(1).map(PathBuf::from);
    let (folder, cpu) = (paths.next().context("give the model's folder")?, &Device::Cpu);
    let read = |file| std::fs::read(folder.join(file));
    let (config, special): (whisper::Config, Value) =
        (from_slice(&read("config.json")?)?, from_slice(&read("generation_config.json")?)?);
    let id = |pointer| from_value::<u32>(special.pointer(pointer).cloned().unwrap_or_default());
    let languages: std::collections::HashMap<String, u32> =
        from_value(special["lang_to_id"].clone())?;
    let weights = candle_nn::VarBuilder::from_buffered_safetensors(
        read("model.safetensors")?,
        DType::F32,
        cpu,
    )?;
    let mut model = Whisper::load(&weights, config.clone())?;
    let filters = audio::mel_filters(config.num_mel_bins)?.flatten_all()?.to_vec1::<f32>()?;
    for path in paths {
        let mel =
            Tensor::new(pcm_to_mel(&config, &audio::Clip::read(&path)?.samples, &filters), cpu)?;
        let mel = mel.reshape((1, config.num_mel_bins, ()))?.narrow(2, 0, whisper::N_FRAMES)?;
        let encoded = model.encoder.forward(&mel, true)?;
        let mut best = |tokens: &[u32], is_allowed: &dyn Fn(&u32) -> bool| {
            let hidden = model.decoder.forward(
                &Tensor::new(tokens, cpu)?.unsqueeze(0)?,
                &encoded,
                tokens.len() == 1,
            )?;
            let logits = model
                .decoder
                .final_linear(&hidden.narrow(1, tokens.len() - 1, 1)?)?
                .flatten_all()?;
            let allowed =
                (0..).zip(logits.to_vec1::<f32>()?).filter(|(token, _)| is_allowed(token));
            Ok(allowed.max_by(|a, b| a.1.total_cmp(&b.1)).context("no token is allowed")?.0)
                as Result<u32>
        };
        let mut tokens = vec![id("/decoder_start_token_id")?];
        tokens.push(best(&tokens, &|token| languages.values().any(|known| known == token))?);
        tokens.extend([id("/task_to_id/transcribe")?, id("/no_timestamps_token_id")?]);
        while tokens.last() != Some(&id("/eos_token_id")?) {
            tokens.push(best(&tokens, &|token| !config.suppress_tokens.contains(token))?);
        }
        println!(
            "{}",
            json!({"file": path.file_name().and_then(|name| name.to_str()), "tokens": tokens[4..tokens.len() - 1]})
        );
    }
    Ok(())
}
