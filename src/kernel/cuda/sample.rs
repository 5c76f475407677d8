use super::launch::{Grid, Output, Queue};
use super::staging;
use crate::kernel::abi::{
    LogitEdit, MAP_THREADS, SAMPLE_PEAK_WORDS, SAMPLE_SLICE, SAMPLE_THREADS, SampleParams,
    SampleTask, kernels,
};
use crate::kernel::call::sample::{SampleCall, Task};
use crate::kernel::call::steering::{Edit, Steering};
use crate::kernel::inputs::Inputs;
use candle_core::{CudaStorage, DType, Result, Tensor};
use std::collections::HashMap;

const fn words_of<T>() -> usize {
    size_of::<T>() / 4
}

fn slices(call: &SampleCall) -> usize {
    call.logits.dims()[1].div_ceil(SAMPLE_SLICE as usize)
}

fn changing<'a>(task: &Task<'a>) -> Option<&'a Steering> {
    task.steering().filter(|steering| steering.changes_logits())
}

fn edit_count(call: &SampleCall) -> usize {
    call.tasks.iter().filter_map(changing).map(|steering| steering.edits().len()).sum()
}

/// Describes a task, apart from the offsets of its edits and its mask.
fn describe(task: &Task) -> SampleTask {
    let (settings, steering) = match *task {
        Task::Score(token) => return SampleTask { forced: token + 1, ..SampleTask::default() },
        Task::Choose(settings, steering) => (settings, steering),
    };
    SampleTask {
        temperature: if settings.is_greedy() { 0. } else { settings.temperature },
        top_k: settings.top_k.try_into().unwrap_or(u32::MAX),
        top_p: settings.top_p,
        draw: settings.random_bits(),
        reach: -steering.map_or(0., |steering| steering.min_p).ln(),
        repetition: steering.map_or(1., |steering| steering.repetition),
        top: steering.map_or(0, |steering| steering.top_logprobs as u32),
        ..SampleTask::default()
    }
}

/// # Safety
/// `T` must be 32-bit numbers alone.
unsafe fn as_words<T>(items: &[T]) -> &[u32] {
    // SAFETY: the caller's.
    unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), items.len() * words_of::<T>()) }
}

/// The tasks, then their bounds and masks, and last the edits. `None` if all are plainly greedy, with no
/// proposals.
pub fn upload_tasks(call: &SampleCall) -> Result<Option<Tensor>> {
    let is_plain = |task: &Task| {
        let greedy = matches!(task, Task::Choose(settings, _) if settings.is_greedy());
        greedy && task.steering().is_none_or(Steering::is_idle)
    };
    if call.tasks.iter().all(is_plain) && !call.has_proposals() {
        return Ok(None);
    }
    let mut tasks: Vec<_> = call.tasks.iter().map(describe).collect();
    for (task, proposal) in tasks.iter_mut().zip(call.proposals) {
        (task.proposed_after, task.proposal) =
            proposal.map_or((0, 0), |proposal| (proposal.after as u32 + 1, proposal.token));
    }
    let mut words = vec![0; tasks.len() * words_of::<SampleTask>()];
    let mut edits = Vec::<LogitEdit>::with_capacity(edit_count(call));
    // A mask has 16 kB or more, and answers in the same state of a grammar have the same.
    let mut masks_by_sum = HashMap::<u32, usize>::new();
    for (task, steering) in tasks.iter_mut().zip(call.tasks.iter().map(changing)) {
        let Some(steering) = steering else { continue };
        task.bounds_at = words.len() as u32;
        let first = words.len();
        for Edit { token, bias, repeated, off } in steering.edits() {
            words.resize(first + (token / SAMPLE_SLICE) as usize + 1, edits.len() as u32);
            edits.push(LogitEdit { token: token | u32::from(repeated) << 31, bias, off });
        }
        words.resize(first + slices(call) + 1, edits.len() as u32);
        if let Some(mask) = steering.mask() {
            let sum = mask.iter().fold(0, |sum: u32, &word| sum.wrapping_add(word));
            let at = masks_by_sum.entry(sum).or_insert(words.len());
            if !words[*at..].starts_with(mask) {
                *at = words.len();
                words.extend(mask);
            }
            (task.mask_at, task.mask_words) = (*at as u32, mask.len() as u32);
        }
    }
    // SAFETY: see their definitions.
    let (tasks, edits) = unsafe { (as_words(&tasks), as_words(&edits)) };
    words[..tasks.len()].copy_from_slice(tasks);
    words.extend(edits);
    call.check.countable("the size of the steerings", &[words.len()])?;
    let uploaded = staging::words(call.logits.device().as_cuda_device()?, words.len())?;
    staging::upload(&words, &uploaded).map(|()| Some(uploaded))
}

pub fn sample(call: &SampleCall, inputs: &Inputs<CudaStorage>) -> Result<Output> {
    let (queue, (rows, vocab)) = (Queue::new(inputs, &call.logits)?, call.logits.dims2()?);
    let (slices, dtype, edits) = (slices(call), call.logits.dtype().as_str(), edit_count(call));
    let steered = call.tasks.iter().any(|task| changing(task).is_some());
    let summary_words = 8 * rows * slices;
    let changed_words = usize::from(steered) * rows * slices * SAMPLE_SLICE as usize / 32;
    let peak_words =
        usize::from(call.uploaded.is_some()) * rows * slices * SAMPLE_PEAK_WORDS as usize;
    let before_changed = summary_words + peak_words;
    let mut scratch = queue.scratch(before_changed + changed_words + edits)?;
    let mut result = queue.allocate(DType::U32, rows * call.row_words())?;

    let mut launcher = queue.launcher(inputs);
    let (tasks, summaries) =
        (launcher.optional_rows(call.uploaded.as_ref())?.data, launcher.write(&mut scratch)?);
    let before_edits =
        call.uploaded.as_ref().map_or(0, Tensor::elem_count) - edits * words_of::<LogitEdit>();
    let params = SampleParams {
        logits: launcher.rows(&call.logits)?,
        tasks,
        edits: tasks + 4 * before_edits as u64,
        summaries,
        peaks: summaries + 4 * summary_words as u64,
        changed: summaries + 4 * before_changed as u64,
        edited_logits: summaries + 4 * (before_changed + changed_words) as u64,
        out: launcher.output(&mut result)?,
        rows: rows as u32,
        vocab: vocab as u32,
        slices: slices as u32,
        most_top: call.most_top as u32,
    };
    launcher.run(kernels::SUMMARIZE, dtype, Grid::new(rows * slices, MAP_THREADS), &params)?;
    // With every row greedy, one warp has all the work.
    let threads = if call.uploaded.is_some() { SAMPLE_THREADS } else { 32 };
    let blocks = if call.most_top > 0 { 2 * rows } else { rows };
    launcher.run(kernels::CHOOSE, dtype, Grid::new(blocks, threads), &params)?;
    if call.has_proposals() {
        let grid = Grid::new(rows.div_ceil(MAP_THREADS as usize), MAP_THREADS);
        launcher.run(kernels::ACCEPT, "", grid, &params)?;
    }
    drop(launcher);
    Ok(result)
}
