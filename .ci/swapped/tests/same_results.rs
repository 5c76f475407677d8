//! Each model gives on this crate what it gives on candle-nn.

use anyhow::{Context, Result, ensure};
use candle::{DType, Device};
use drop_in::{Setting, Size, jobs, relative_error};

fn compare(device: Device) -> Result<()> {
    let exact = Setting { size: Size::Small, dtype: DType::F32, device };
    let half = Setting { dtype: DType::BF16, ..exact.clone() };
    for (name, [stock, swapped, flash]) in jobs() {
        let want = stock(&exact).and_then(|mut run| Ok(run()?)).context(name)?;
        let error_of = |load: fn(&_) -> Result<drop_in::Run>, setting| {
            anyhow::Ok(relative_error(&load(setting)?()?, &want)?)
        };
        // Several of the stock models have masks in f32, and so fail or give NaN in bf16.
        let stock_in_half =
            error_of(stock, &half).inspect_err(|why| println!("{name} in bf16: {why}"));
        let stock_in_half = stock_in_half.ok().filter(|error| error.is_finite());
        for (copy, load) in [("swapped", swapped), ("flash", flash)] {
            // candle rounds a quantised layer's inputs to 8 bits, and the UNet rounds to f16 for flash_attn.
            let allowed = match (name.contains("Q4_K"), name.contains("UNet") && copy == "flash") {
                (true, _) => 2e-2,
                (_, true) => 1e-3,
                _ => 1e-5,
            };
            let error = error_of(load, &exact).with_context(|| format!("{name}, {copy}"))?;
            println!("{name}, {copy}: {error:.1e}");
            ensure!(error < allowed, "{name}, {copy}: off by {error}");
            if let Some(of_stock) = stock_in_half {
                let error =
                    error_of(load, &half).with_context(|| format!("{name}, {copy}, bf16"))?;
                println!("    in bf16: {error:.1e}, and stock {of_stock:.1e}");
                ensure!(
                    error < allowed + 1.5 * of_stock,
                    "{name}, {copy}: off by {error} in bf16, and stock by {of_stock}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn cpu() -> Result<()> {
    compare(Device::Cpu)
}

#[cfg(feature = "cuda")]
#[test]
fn cuda() -> Result<()> {
    compare(Device::new_cuda(0)?)
}
