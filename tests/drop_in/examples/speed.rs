//! Times each model in its published shape, on the three copies. Arguments choose among the models by name.

use anyhow::Result;
use candle::{DType, Device, Tensor};
use drop_in::{Run, Setting, Size, jobs, relative_error};
use std::time::Instant;

const SAMPLES: usize = 5;

/// The result, and the median milliseconds.
fn time(mut run: Run, device: &Device) -> Result<(Tensor, f64)> {
    let (result, mut samples) = (run()?, [0f64; SAMPLES]);
    for sample in &mut samples {
        device.synchronize()?;
        let start = Instant::now();
        run()?.device().synchronize()?;
        *sample = start.elapsed().as_secs_f64() * 1e3;
    }
    samples.sort_by(f64::total_cmp);
    Ok((result, samples[SAMPLES / 2]))
}

fn main() -> Result<()> {
    let (filters, device) =
        (Vec::from_iter(std::env::args().skip(1)), Device::cuda_if_available(0)?);
    let wanted = jobs()
        .filter(|(name, _)| filters.is_empty() || filters.iter().any(|part| name.contains(part)));
    println!("| Model and job | Dtype | Stock, ms | One line | With attention | Difference |");
    for (name, [stock, swapped, flash]) in wanted {
        // A model is timed in f32 only if the stock one doesn't work in bf16.
        let half = Setting { size: Size::Small, dtype: DType::BF16, device: device.clone() };
        let trial = stock(&half).and_then(|mut run| Ok(run()?));
        let works = trial.is_ok_and(|y| {
            y.dtype() == half.dtype && relative_error(&y, &y).is_ok_and(f64::is_finite)
        });
        let dtype = if works { DType::BF16 } else { DType::F32 };
        let setting = Setting { size: Size::Published, dtype, ..half };
        let (want, plain) = time(stock(&setting)?, &device)?;
        let ((_, one_line), (got, both)) =
            (time(swapped(&setting)?, &device)?, time(flash(&setting)?, &device)?);
        let (dtype, error) = (dtype.as_str(), relative_error(&got, &want)?);
        println!(
            "| {name} | {dtype} | {plain:.1} | {:.2} x | {:.2} x | {error:.0e} |",
            plain / one_line,
            plain / both
        );
    }
    Ok(())
}
