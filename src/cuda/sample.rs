use super::launch::{Grid, Queue};
use crate::abi::kernels;
use crate::abi::{MAP_THREADS, SAMPLE_SLICE, SAMPLE_THREADS, SampleParams};
use crate::inputs::Inputs;
use crate::spec::sample::SampleCall;
use candle_core::{CudaStorage, DType, Result};

pub fn sample(call: &SampleCall, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage> {
    let (queue, (rows, vocab)) = (Queue::new(inputs, &call.logits)?, call.logits.dims2()?);
    let (slices, dtype) = (vocab.div_ceil(SAMPLE_SLICE as usize), call.logits.dtype().as_str());
    let (mut summaries, mut result) =
        (queue.scratch(4 * rows * slices)?, queue.allocate(DType::U32, 2 * rows)?);

    let mut launcher = queue.launcher(inputs);
    let params = SampleParams {
        logits: launcher.rows(&call.logits)?,
        settings: launcher.optional_rows(call.uploaded.as_ref())?.data,
        summaries: launcher.write(&mut summaries)?,
        out: launcher.write(&mut result)?,
        vocab: vocab as u32,
        slices: slices as u32,
    };
    launcher.run(kernels::SUMMARIZE, dtype, Grid::new(rows * slices, MAP_THREADS), &params)?;
    // With every row greedy, one warp has all the work.
    let threads = if call.uploaded.is_some() { SAMPLE_THREADS } else { 32 };
    launcher.run(kernels::CHOOSE, dtype, Grid::new(rows, threads), &params)?;
    drop(launcher);
    Ok(result)
}
