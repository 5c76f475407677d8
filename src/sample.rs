use crate::spec::sample::{Sample, SampleCall, Sampling};
use crate::{dispatch, ops::kernel};
use candle_core::{DType, Device, Result, Tensor};

kernel!(SampleCall<'_>, sample::sample, |call| [&call.logits].into_iter().chain(&call.uploaded));

/// Chooses a token from each row of `[seqs, vocab]` logits, by that row's settings.
///
/// On CUDA only the tokens and their log-probabilities reach the host. This waits for them, so it
/// belongs after a graph, not in one. A seed repeats its tokens on one kind of device.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_fused::{Sampling, sample};
/// let logits = Tensor::new(&[[0f32, 9., 1.], [5., 5., -9.]], &Device::Cpu)?;
/// let chosen = sample(&logits, &[Sampling::greedy(), Sampling::random(0.8, 42).top_k(2).draw(0)])?;
/// assert!(chosen[0].token == 1 && chosen[1].token < 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sample(logits: &Tensor, settings: &[Sampling]) -> Result<Vec<Sample>> {
    let _span = tracing::trace_span!("sample").entered();
    let mut call = SampleCall::new(logits, settings)?;
    if settings.is_empty() {
        return Ok(Vec::new());
    }
    if dispatch::needs_reference(&[&call.logits]) {
        call.logits = call.logits.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
    }
    if call.logits.device().is_cuda() && !settings.iter().all(Sampling::is_greedy) {
        let words = settings.iter().flat_map(|s| {
            let temperature = if s.is_greedy() { 0. } else { s.temperature };
            [
                temperature.to_bits(),
                s.top_k.try_into().unwrap_or(u32::MAX),
                s.top_p.to_bits(),
                s.random_bits(),
            ]
        });
        call.uploaded = Some(Tensor::from_iter(words, logits.device())?);
    }
    let words = dispatch::run_kernel(&call, &call.logits, 2 * settings.len())?.to_vec1::<u32>()?;
    Ok(words
        .as_chunks()
        .0
        .iter()
        .map(|&[token, bits]| Sample { token, logprob: f32::from_bits(bits) })
        .collect())
}
