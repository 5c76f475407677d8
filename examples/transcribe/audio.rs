//! From a WAV file to Whisper's log-mel spectrogram.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use hound::{SampleFormat, WavReader};
use std::f64::consts::TAU;
use std::path::Path;

/// The 30 seconds that Whisper hears at once.
pub const WINDOW_FRAMES: usize = 3000;
const FRAMES_PER_SECOND: usize = 100;
/// A frame lasts 25 ms, so its spectrum has a bin every 40 Hz, up to 8 kHz.
const BIN_HZ: f64 = 40.;
const BINS: usize = 201;
const TRAINED_RATE: f64 = 16_000.;

pub struct Clip {
    /// The mean of the channels, from -1 to 1.
    pub samples: Vec<f32>,
    pub rate: usize,
}

impl Clip {
    pub fn read(path: &Path) -> Result<Self> {
        let file = std::io::BufReader::new(std::fs::File::open(path)?);
        let reader =
            WavReader::new(file).context("it is not a WAV file of PCM or float samples")?;
        let spec = reader.spec();
        let rate = spec.sample_rate as usize;
        ensure!(
            (4_000..=384_000).contains(&rate),
            "it has {rate} samples a second, expected 4,000 to 384,000"
        );
        let unit = 0.5f32.powi(i32::from(spec.bits_per_sample) - 1);
        let all: hound::Result<Vec<f32>> = match spec.sample_format {
            SampleFormat::Float => reader.into_samples().collect(),
            SampleFormat::Int => {
                reader.into_samples().map(|x| x.map(|x: i32| x as f32 * unit)).collect()
            }
        };
        let all = all.context("its samples are cut short, or of an unusual size")?;
        ensure!(all.iter().all(|x| x.is_finite()), "some of its samples are not numbers");
        let mean = |channels: &[f32]| channels.iter().sum::<f32>() / channels.len() as f32;
        Ok(Self { samples: all.chunks(spec.channels.into()).map(mean).collect(), rate })
    }

    /// A `[frames, mels]` tensor for each 30 seconds, the last one padded with silence.
    ///
    /// It follows candle's Whisper, whose frames start at their times and whose power counts negative
    /// frequencies too. The spectrum is taken at the clip's own rate, so nothing is resampled.
    pub fn windows(&self, mels: usize) -> Result<Vec<Tensor>> {
        let (basis, filters) = (self.fourier_basis()?, mel_filters(mels)?.t()?);
        let (len, frames) = (basis.dim(0)?, self.samples.len() * FRAMES_PER_SECOND / self.rate);
        let mut powers = Vec::new();
        for first in (0..frames).step_by(WINDOW_FRAMES) {
            let starts =
                (first..first + WINDOW_FRAMES).map(|frame| frame * self.rate / FRAMES_PER_SECOND);
            let samples =
                starts.flat_map(|at| at..at + len).map(|at| *self.samples.get(at).unwrap_or(&0.));
            let spectra =
                Tensor::from_iter(samples, &Device::Cpu)?.reshape(((), len))?.matmul(&basis)?;
            powers.push(spectra.sqr()?.reshape(((), 2, BINS))?.sum(1)?.matmul(&filters)?);
        }
        let mut floor = 1e-10f32;
        for power in &powers {
            floor = floor.max(1e-8 * power.max_all()?.to_scalar::<f32>()?);
        }
        let scaled =
            |power: &Tensor| Ok(power.maximum(floor)?.log()?.affine(0.25 / 10f64.ln(), 1.)?);
        powers.iter().map(scaled).collect()
    }

    /// `[a frame's samples, 2 * BINS]`: cosines and then sines, under a Hann window.
    fn fourier_basis(&self) -> Result<Tensor> {
        let rate = self.rate as f64;
        let element = |sample: usize, column: usize| {
            let (bin, turns) = (column % BINS, BIN_HZ * sample as f64 / rate);
            let (sin, cos) = (TAU * turns * bin as f64).sin_cos();
            let sides = if bin.is_multiple_of(BINS - 1) { 1f64 } else { 2. };
            let gain = if bin as f64 * BIN_HZ <= rate / 2. {
                sides.sqrt() * TRAINED_RATE / rate
            } else {
                0.
            };
            (gain * 0.5 * (1. - (TAU * turns).cos()) * if column < BINS { cos } else { sin }) as f32
        };
        let samples = 0..(rate / BIN_HZ).ceil() as usize;
        let elements =
            samples.flat_map(|sample| (0..2 * BINS).map(move |column| element(sample, column)));
        Ok(Tensor::from_iter(elements, &Device::Cpu)?.reshape(((), 2 * BINS))?)
    }
}

/// `[mels, BINS]`: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mel.
pub fn mel_filters(mels: usize) -> Result<Tensor> {
    let log_step = 6.4f64.ln() / 27.;
    let edge = |index: usize| match (15. + 8f64.ln() / log_step) * index as f64 / (mels + 1) as f64
    {
        mel @ ..15. => mel * 1000. / 15.,
        mel => 1000. * ((mel - 15.) * log_step).exp(),
    };
    let weight = |at: usize| {
        let (hz, [low, peak, high]) =
            ((at % BINS) as f64 * BIN_HZ, [0, 1, 2].map(|i| edge(at / BINS + i)));
        let height = ((hz - low) / (peak - low)).min((high - hz) / (high - peak));
        (height.max(0.) * 2. / (high - low)) as f32
    };
    Ok(Tensor::from_iter((0..mels * BINS).map(weight), &Device::Cpu)?.reshape((mels, BINS))?)
}
