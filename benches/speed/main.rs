//! Times the kernels and whole models. `docs/benchmarks.md` gives the method and the figures.

mod attention;
mod bench;
#[cfg(feature = "cuda")]
mod ceilings;
mod drop_in;
#[cfg(feature = "stock-candle")]
mod encoder;
mod experts;
mod linear;
mod models;
mod quantized;
mod recurrent;
mod row_ops;
mod scheduling;
#[cfg(feature = "stock-candle")]
mod stock;

use candle_core::Device;
use clap::Parser;

#[derive(Parser)]
struct Args {
    /// Run only what has one of these in its name
    filters: Vec<String>,
    /// Time this GGUF file or folder alone. The words are then its jobs, as in "decode 32x1024"
    #[arg(long, value_name = "PATH")]
    model: Option<std::path::PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Run each kernel once and don't time it, for a profiler
    #[arg(long)]
    once: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    candle_fused::keep_freed_memory(&device)?;
    let (file, jobs) = (args.model.clone(), args.filters.clone());
    let bench = bench::Bench::new(device, args)?;
    if let Some(path) = file {
        return models::run_file(&bench, &path, &jobs);
    }
    row_ops::run(&bench)?;
    drop_in::run(&bench)?;
    attention::run(&bench)?;
    recurrent::run(&bench)?;
    linear::run(&bench)?;
    quantized::run(&bench)?;
    experts::run(&bench)?;
    scheduling::run(&bench)?;
    #[cfg(feature = "stock-candle")]
    encoder::run(&bench)?;
    models::run(&bench)
}
