use crate::kernel::call::Check;
use crate::kernel::call::sample::{Proposal, REJECTED, Sample, SampleCall, Sampling, Task};
use crate::kernel::call::steering::{Choice, Steering};
use crate::kernel::dispatch;
use crate::ops::kernel;
use candle_core::{DType, Device, Result, Tensor};

const CHECK: Check = Check("sample");
/// Each row is checked against all the proposals before it, so their number is limited.
const MAX_PROPOSALS: usize = 1024;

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
    let tasks = settings.iter().map(|sampling| Task::Choose(sampling, None)).collect();
    Ok(draw(logits, tasks, &[])?.read()?.into_iter().map(|choice| choice.sample).collect())
}

/// [`sample()`], with a [`Steering`] for each row too. A row that isn't steered gets the same bits.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_fused::{Sampling, Steering, sample_steered};
/// let logits = Tensor::new(&[[0f32, 9., 8.]], &Device::Cpu)?;
/// let mut steering = Steering::new().presence_penalty(2.).top_logprobs(1);
/// steering.record(1);
/// let chosen = sample_steered(&logits, &[Sampling::greedy()], &[&steering])?;
/// assert_eq!((chosen[0].sample.token, chosen[0].top[0].token), (2, 1));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sample_steered(
    logits: &Tensor,
    settings: &[Sampling],
    steering: &[&Steering],
) -> Result<Vec<Choice>> {
    draw_steered(logits, settings, steering, &[])?.read()
}

/// [`sample_steered`] for a step of speculative decoding. Returns each sequence's new tokens: the
/// proposals that it would have chosen anyway, and one more.
///
/// A sequence with `n` proposals, at most 1,024, has `n + 1` rows in turn: the logits before each, and
/// those after the last. Each row's settings must be as they would be had the proposals before it been
/// generated. On CUDA, the device compares the tokens too.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_fused::{Sampling, Steering, sample_speculative};
/// let logits = Tensor::new(&[[0f32, 9., 0.], [9., 0., 0.], [0., 0., 9.]], &Device::Cpu)?;
/// let runs = sample_speculative(&logits, &[Sampling::greedy(); 3], &[&Steering::new(); 3], &[&[1, 2]])?;
/// assert_eq!(Vec::from_iter(runs[0].iter().map(|choice| choice.sample.token)), [1, 0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sample_speculative(
    logits: &Tensor,
    settings: &[Sampling],
    steering: &[&Steering],
    proposals: &[&[u32]],
) -> Result<Vec<Vec<Choice>>> {
    let mut of_rows = Vec::new();
    for run in proposals {
        let limit = format_args!("at most {MAX_PROPOSALS}");
        CHECK.that(run.len() <= MAX_PROPOSALS, "the number of proposals", run.len(), limit)?;
        let linked = (of_rows.len()..).zip(*run).map(|(after, &token)| Proposal { after, token });
        of_rows.extend([None].into_iter().chain(linked.map(Some)));
    }
    let expected = format_args!("{}, one for each sequence and each proposal", of_rows.len());
    CHECK.that(settings.len() == of_rows.len(), "the number of rows", settings.len(), expected)?;
    let mut choices = draw_steered(logits, settings, steering, &of_rows)?.read()?.into_iter();
    let kept = |run: &&[u32]| choices.by_ref().take(run.len() + 1).filter(is_accepted).collect();
    Ok(proposals.iter().map(kept).collect())
}

/// Whether no wrong proposal came before it.
pub(crate) fn is_accepted(choice: &Choice) -> bool {
    choice.sample.logprob != REJECTED
}

pub(crate) fn draw_steered(
    logits: &Tensor,
    settings: &[Sampling],
    steering: &[&Steering],
    proposals: &[Option<Proposal>],
) -> Result<Drawn> {
    let (count, expected) = (steering.len(), format_args!("{}, one a row", settings.len()));
    CHECK.that(count == settings.len(), "the number of steerings", count, expected)?;
    let steering = steering.iter().map(|&steering| Some(steering));
    draw(
        logits,
        settings.iter().zip(steering).map(|(a, b)| Task::Choose(a, b)).collect(),
        proposals,
    )
}

pub(crate) fn draw_greedy(logits: &Tensor) -> Result<Drawn> {
    let greedy = Sampling::greedy();
    draw(logits, (0..logits.dim(0)?).map(|_| Task::Choose(&greedy, None)).collect(), &[])
}

/// The log-probability of one token in each row of `[rows, vocab]` logits.
pub(crate) fn log_probabilities(logits: &Tensor, tokens: &[u32]) -> Result<Vec<f32>> {
    let choices = draw(logits, tokens.iter().copied().map(Task::Score).collect(), &[])?.read()?;
    Ok(choices.iter().map(|choice| choice.sample.logprob).collect())
}

fn draw(logits: &Tensor, tasks: Vec<Task>, proposals: &[Option<Proposal>]) -> Result<Drawn> {
    let _span = tracing::trace_span!("sample").entered();
    let mut call = SampleCall { proposals, ..SampleCall::new(logits, tasks)? };
    if call.tasks.is_empty() {
        return Tensor::zeros((0, 2), DType::U32, &Device::Cpu).map(Drawn);
    }
    if dispatch::needs_reference(&[&call.logits]) {
        call.logits = call.logits.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
    }
    #[cfg(feature = "cuda")]
    if call.logits.device().is_cuda() {
        call.uploaded = crate::kernel::cuda::sample::upload_tasks(&call)?;
    }
    dispatch::run_kernel(&call, &call.logits, (call.tasks.len(), call.row_words())).map(Drawn)
}

/// Choices that may still be on their way. Each row has pairs of a token and its log-probability: the
/// one that was chosen, and then the likeliest.
pub(crate) struct Drawn(pub Tensor);

impl Drawn {
    pub fn read(&self) -> Result<Vec<Choice>> {
        Ok(self.choices_in(&self.0.flatten_all()?.to_vec1()?))
    }

    /// From a copy on the host.
    pub fn choices_in(&self, words: &[u32]) -> Vec<Choice> {
        let choice = |row: &[u32]| {
            let sample =
                |&[token, bits]: &[u32; 2]| Sample { token, logprob: f32::from_bits(bits) };
            let pairs = row.as_chunks().0;
            let top = pairs[1..].iter().map(sample).take_while(|top| top.logprob.is_finite());
            Choice { sample: sample(&pairs[0]), top: top.collect() }
        };
        words.chunks(self.0.dims()[1]).map(choice).collect()
    }
}
