//! The `transcribe` example, run as a user runs it. It downloads whisper-tiny.

use crate::support::*;
use anyhow::ensure;
use hound::{SampleFormat, WavReader, WavSpec, WavWriter};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

const SPEECH: &str = "tests/data/speech";

fn transcribe(device: &Device, args: &[PathBuf]) -> Result<Vec<Value>> {
    let program = std::env::current_exe()?.ancestors().nth(2).unwrap().join("examples/transcribe");
    let output =
        Command::new(program).args(device.is_cpu().then_some("--cpu")).args(args).output()?;
    ensure!(output.status.code() != Some(101), "it crashed");
    ensure!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?)
}

/// What candle-transformers' Whisper gives for each clip alone. `.ci/swapped` writes it.
fn stock_answers() -> Result<Vec<(PathBuf, Value)>> {
    let lines = std::fs::read_to_string(Path::new(SPEECH).join("expected.jsonl"))?;
    let answer = |line| {
        let line: Value = serde_json::from_str(line)?;
        Ok((Path::new(SPEECH).join(line["file"].as_str().unwrap()), line["tokens"].clone()))
    };
    lines.lines().map(answer).collect()
}

fn write_floats(
    path: &Path,
    [channels, sample_rate]: [u32; 2],
    samples: impl IntoIterator<Item = f32>,
) -> Result<()> {
    let spec = WavSpec {
        channels: channels as u16,
        sample_rate,
        bits_per_sample: 32,
        sample_format: SampleFormat::Float,
    };
    let mut writer = WavWriter::create(path, spec)?;
    samples.into_iter().try_for_each(|sample| writer.write_sample(sample))?;
    Ok(writer.finalize()?)
}

on_each_device! {
    fn clips_in_one_batch_get_stock_candles_tokens(device) {
        let (folder, (mut files, mut wanted)): (_, (Vec<_>, Vec<_>)) = (tempfile::tempdir()?, stock_answers()?.into_iter().unzip());
        let read = |path| WavReader::open(path).unwrap().into_samples::<i16>().map(|x| f32::from(x.unwrap()) / 32768.);
        // The first clip in stereo at 48 kHz, the first two half a minute apart, and no sound at all.
        let made = ["stereo 48.wav", "long.wav", "empty.wav"].map(|name| folder.path().join(name));
        write_floats(&made[0], [2, 48_000], read(&files[0]).flat_map(|x| [x; 6]))?;
        write_floats(&made[1], [1, 16_000], read(&files[0]).chain(std::iter::repeat(0.)).take(480_000).chain(read(&files[1])))?;
        write_floats(&made[2], [1, 44_100], [])?;
        let joined = Value::from_iter(wanted[..2].iter().flat_map(|tokens| tokens.as_array().unwrap().clone()));
        wanted.extend([wanted[0].clone(), joined, Value::Array(Vec::new())]);
        files.extend(made);
        let lines = transcribe(device, &files)?;
        assert_eq!(Vec::from_iter(lines.iter().map(|line| line["tokens"].clone())), wanted, "{lines:?}");
        assert!(lines[0]["text"].as_str().unwrap().contains("the next train"), "{lines:?}");
    }
}

#[test]
fn what_is_not_audio_is_named() -> Result<()> {
    let (folder, clip) = (tempfile::tempdir()?, stock_answers()?.remove(0).0);
    let (path, whole) = (folder.path().join("clip.wav"), std::fs::read(&clip)?);
    let fails =
        |cause| assert_error(transcribe(CPU, &[clip.clone(), path.clone()]), &["clip.wav", cause]);
    fails("No such file");
    for (bytes, cause) in [
        (&b""[..], "not a WAV file"),
        (b"ID3\x04 and then an MP3", "not a WAV file"),
        (&whole[..999], "cut short"),
    ] {
        std::fs::write(&path, bytes)?;
        fails(cause);
    }
    for (rate, sample, cause) in [(16_000, f32::NAN, "not numbers"), (1, 0., "samples a second")] {
        write_floats(&path, [1, rate], [sample])?;
        fails(cause);
    }
    Ok(())
}
