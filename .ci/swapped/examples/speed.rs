//! Times each model in its published shape, on the three copies. Arguments choose among the models by name.

use anyhow::Result;
use candle::{DType, Device, Tensor};
use drop_in::{Run, Setting, Size, jobs, relative_error};
use std::time::Instant;

const SAMPLES: usize = 7;

/// Each copy's result and median milliseconds. They take turns, as the host's speed drifts.
fn time(mut runs: [Run; 3], device: &Device) -> Result<[(Tensor, f64); 3]> {
    let results = [runs[0]()?, runs[1]()?, runs[2]()?];
    let mut samples = [[0f64; SAMPLES]; 3];
    for turn in 0..SAMPLES {
        for (run, own) in runs.iter_mut().zip(&mut samples) {
            device.synchronize()?;
            let start = Instant::now();
            run()?.device().synchronize()?;
            own[turn] = start.elapsed().as_secs_f64() * 1e3;
        }
    }
    samples.iter_mut().for_each(|own| own.sort_by(f64::total_cmp));
    Ok(std::array::from_fn(|i| (results[i].clone(), samples[i][SAMPLES / 2])))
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
        let runs = [stock(&setting)?, swapped(&setting)?, flash(&setting)?];
        let [(want, plain), (_, one_line), (got, both)] = time(runs, &device)?;
        let (dtype, error) = (dtype.as_str(), relative_error(&got, &want)?);
        println!(
            "| {name} | {dtype} | {plain:.1} | {:.2} x | {:.2} x | {error:.0e} |",
            plain / one_line,
            plain / both
        );
    }
    Ok(())
}
