//! Timing and reporting.

use crate::Args;
use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use candle_fused::{Weight, lowbit::Format};
use serde_json::json;
use std::time::Instant;

pub const OURS: &str = "candle-fused";
const CALLS: usize = 20;
const SAMPLES: usize = 7;

/// What one call does, and so which ceiling it is held against.
#[derive(Clone, Copy)]
pub enum Work {
    /// Bytes read and written in like amounts.
    Copied(usize),
    /// Bytes that are almost all read.
    Read(usize),
    Flops(usize),
    Tokens(usize),
    /// A model's step, and the most GPU memory that it took beside the weights.
    Step {
        tokens: usize,
        memory: Option<usize>,
    },
}

/// The machine's limits, each for one microsecond.
#[derive(Clone, Copy)]
pub struct Ceilings {
    pub copied: f64,
    pub read: f64,
    pub flops: f64,
}

pub struct Bench {
    pub device: Device,
    hardware: String,
    ceilings: Option<Ceilings>,
    args: Args,
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// A random weight, dense or packed, that keeps activations at about their size.
pub fn random_weight(
    format: Option<Format>,
    [rows, columns]: [usize; 2],
    dtype: DType,
    device: &Device,
) -> Result<Weight> {
    let deviation = (columns as f32).powf(-0.5);
    let Some(format) = format else {
        return Ok(Weight::dense(
            Tensor::randn(0f32, deviation, (rows, columns), device)?.to_dtype(dtype)?,
        )?);
    };
    // Quantising billions of weights would take minutes, so a few rows repeat.
    let few = format.encode(&Tensor::rand(-deviation, deviation, (61, columns), &Device::Cpu)?)?;
    let blocks = few.repeat(rows.div_ceil(61));
    Ok(format.load(&blocks[..few.len() / 61 * rows], [rows, columns], device)?)
}

impl Bench {
    pub fn new(device: Device, args: Args) -> Result<Self> {
        let hardware = format!("CPU, {} threads", candle_core::utils::get_num_threads());
        let bench = Self { device, hardware, ceilings: None, args };
        #[cfg(feature = "cuda")]
        if let (Device::Cuda(cuda), false) = (&bench.device.clone(), bench.args.once) {
            let bench = Self { hardware: cuda.cuda_stream().context().name()?, ..bench };
            return Ok(Self { ceilings: Some(crate::ceilings::measure(&bench, cuda)?), ..bench });
        }
        Ok(bench)
    }

    pub fn wants(&self, name: &str) -> bool {
        self.args.filters.is_empty() || self.args.filters.iter().any(|part| name.contains(part))
    }

    pub fn random(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        if dtype == DType::F8E4M3 {
            // candle has no such cast on CUDA, and a slow one on the CPU.
            let (shape, few) = (shape.into(), 1_000_003);
            let codes = Tensor::randn(0f32, 1., few, &Device::Cpu)?.to_dtype(dtype)?;
            let codes = codes.repeat(shape.elem_count().div_ceil(few))?.to_device(&self.device)?;
            return Ok(codes.narrow(0, 0, shape.elem_count())?.reshape(shape)?);
        }
        Ok(Tensor::randn(0f32, 1., shape, &self.device)?.to_dtype(dtype)?)
    }

    /// How many copies of an input of `bytes` it takes so that no call finds its own in the L2 cache.
    pub fn copies(&self, bytes: usize) -> usize {
        if self.device.is_cuda() { (400_000_000 / bytes).clamp(2, CALLS) } else { 1 }
    }

    /// The GPU's free memory. The pool keeps what tensors have freed, unless it is `emptied` first.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn free_memory(&self, emptied: bool) -> Result<Option<usize>> {
        self.device.synchronize()?;
        #[cfg(feature = "cuda")]
        if let Device::Cuda(cuda) = &self.device {
            use cudarc::driver::result::{device::get_mem_pool, mem_pool::trim_to};
            let context = cuda.cuda_stream().context().clone();
            if emptied {
                // SAFETY: the device is live, and the pool is its own.
                unsafe { trim_to(get_mem_pool(context.cu_device())?, 0) }?;
            }
            return Ok(Some(context.mem_get_info()?.0));
        }
        Ok(None)
    }

    /// Times `call(i)` for rising `i`, and reports it. Returns microseconds a call.
    pub fn time(
        &self,
        name: &str,
        who: &str,
        work: Work,
        call: impl Fn(usize) -> candle_core::Result<Tensor>,
    ) -> Result<f64> {
        if self.args.once {
            call(0)?;
            return Ok(self.device.synchronize().map(|()| f64::NAN)?);
        }
        // A card that has just run at its power limit stays slow for a moment.
        std::thread::sleep(std::time::Duration::from_millis(200));
        let calls = || (1..CALLS).try_for_each(|i| call(i).map(drop)).and_then(|()| call(0));
        let micros = match &self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(cuda) => replayed(&self.device, cuda, calls)?,
            _ => self.eagerly(|| calls().map(drop))?,
        } / CALLS as f64;
        self.report(name, who, work, micros);
        Ok(micros)
    }

    /// The median time of `calls` as the host sees it, in microseconds.
    pub fn eagerly(&self, mut calls: impl FnMut() -> candle_core::Result<()>) -> Result<f64> {
        let mut sample = |_| {
            self.device.synchronize()?;
            let start = Instant::now();
            calls()?;
            self.device.synchronize()?;
            Ok(start.elapsed().as_secs_f64() * 1e6)
        };
        sample(0)?;
        Ok(median((0..SAMPLES).map(sample).collect::<Result<_>>()?))
    }

    pub fn report(&self, name: &str, who: &str, work: Work, micros: f64) {
        let (amount, scale, unit, ceiling) = match work {
            Work::Copied(bytes) => (bytes, 1e-6, "TB/s", self.ceilings.map(|c| (c.copied, "copy"))),
            Work::Read(bytes) => (bytes, 1e-6, "TB/s", self.ceilings.map(|c| (c.read, "read"))),
            Work::Flops(flops) => {
                (flops, 1e-6, "TFLOP/s", self.ceilings.map(|c| (c.flops, "cuBLAS")))
            }
            Work::Tokens(tokens) | Work::Step { tokens, .. } => (tokens, 1e6, "tokens/s", None),
        };
        let memory = if let Work::Step { memory, .. } = work { memory } else { None };
        let per_micro = amount as f64 / micros;
        let (rate, share) = (per_micro * scale, ceiling.map(|(limit, of)| (per_micro / limit, of)));
        if self.args.json {
            let (share, ceiling) = share.unzip();
            let row = json!({
                "name": name, "who": who, "us": micros, "rate": rate, "unit": unit,
                "share": share, "ceiling": ceiling, "memory": memory, "hardware": self.hardware,
            });
            println!("{row}");
        } else {
            let digits = if rate >= 100. { 0 } else { 3 };
            let share = share.map_or(String::new(), |(share, of)| format!("{share:.2} x {of}"));
            let note = memory.map_or(share, |bytes| format!("{} MiB", bytes >> 20));
            println!("{name:<44} {who:<12} {micros:>10.1} us {rate:>8.digits$} {unit:<8} {note}");
        }
    }
}

/// The median time of a CUDA graph of `calls`, in microseconds.
#[cfg(feature = "cuda")]
fn replayed(
    device: &Device,
    cuda: &candle_core::CudaDevice,
    calls: impl Fn() -> candle_core::Result<Tensor>,
) -> Result<f64> {
    use cudarc::driver::sys::CUevent_flags;
    let (stream, mut graph) = (cuda.cuda_stream(), candle_fused::Graph::capture(device, calls)?);
    // Reading a large weight leaves nothing else in the L2 cache, and nothing to write back.
    let sweep = Tensor::zeros((1 << 15, 4096), DType::F16, device)?;
    let (x, sweep) = (sweep.get(0)?, candle_fused::Linear::new(Weight::dense(sweep)?, None));
    let sample = |_| {
        x.apply(&sweep)?;
        device.synchronize()?;
        let mark = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        let start = mark()?;
        graph.replay()?;
        Ok(f64::from(start.elapsed_ms(&mark()?)?) * 1e3)
    };
    Ok(median((0..SAMPLES).map(sample).collect::<Result<_>>()?))
}
