//! One call's texts, from their tokenizing to their results.

use super::batcher::{Outcome, Receipt};
use super::framing::Frame;
use super::{Cause, EmbedError, Embedder, Input, Options};
use crate::models::{encoders::Sequence, top::normalize};
use rayon::prelude::*;

/// A *window* of texts is tokenized while the one before it runs. It ends at either of these.
const WINDOW_TEXTS: usize = 1024;
const WINDOW_BYTES: usize = 1 << 20;

pub struct Task {
    embedder: Embedder,
    frame: Frame,
    dimensions: Option<usize>,
    salt: Vec<u8>,
}

/// Texts on their way. Dropping this cancels them.
struct Pending {
    /// For each text, why it was not sent.
    refusals: Vec<Option<Cause>>,
    receipt: Receipt,
}

impl Task {
    /// With a query, it reranks.
    pub fn new(embedder: &Embedder, query: Option<&str>, options: &Options) -> Result<Self, Cause> {
        let invalid = |problem: &str| Err(Cause::Invalid(problem.into()));
        match (embedder.dimensions(), query, options.dimensions) {
            (Some(_), Some(_), _) => invalid("this model embeds texts, and cannot rerank them"),
            (None, None, _) => invalid("this model reranks pairs of texts, and cannot embed one"),
            (None, _, Some(_)) => invalid("a score has no dimensions"),
            (Some(most), _, Some(count)) if !(1..=most).contains(&count) => {
                invalid(&format!("there may be 1 to {most} dimensions, and not {count}"))
            }
            _ => Ok(Self {
                embedder: embedder.clone(),
                frame: embedder.0.framing.frame(query, options)?,
                dimensions: options.dimensions,
                salt: options.salt.clone(),
            }),
        }
    }

    fn tokenize(&self, inputs: Vec<Input>) -> Vec<Result<Sequence, Cause>> {
        inputs
            .into_par_iter()
            .map(|input| self.embedder.0.framing.sequence(&self.frame, input))
            .collect()
    }

    /// Gives up soon after the first text that is at fault, or once there are more than `most_tokens` in all.
    #[cfg(feature = "serve")]
    pub fn tokenize_all(
        &self,
        inputs: Vec<Input>,
        most_tokens: usize,
    ) -> Result<Vec<Sequence>, EmbedError> {
        let (mut inputs, mut all, mut total) = (inputs.into_iter(), Vec::new(), 0);
        while inputs.len() > 0 {
            for sequence in
                self.tokenize(inputs.by_ref().take(8 * rayon::current_num_threads()).collect())
            {
                let sequence = sequence.map_err(|cause| cause.at(all.len()))?;
                total += sequence.tokens.len();
                all.push(sequence);
            }
            if total > most_tokens {
                return Err(Cause::Invalid(format!(
                    "they have more than {most_tokens} tokens in all"
                ))
                .into());
            }
        }
        Ok(all)
    }

    /// Fails if any text does.
    #[cfg(feature = "serve")]
    pub async fn run_all(&self, sequences: Vec<Sequence>) -> Result<Vec<Vec<f32>>, EmbedError> {
        let Pending { refusals, receipt } = self.submit(sequences.into_iter().map(Ok).collect());
        numbered(self.finish(refusals, receipt.recv().await.unwrap_or_default())).collect()
    }

    fn submit(&self, tokenized: Vec<Result<Sequence, Cause>>) -> Pending {
        let refusals = tokenized.iter().map(|sequence| sequence.as_ref().err().cloned()).collect();
        let sequences = tokenized.into_iter().flatten().collect();
        Pending { refusals, receipt: self.embedder.0.batcher.submit(sequences, self.salt.clone()) }
    }

    fn wait(&self, Pending { refusals, receipt }: Pending) -> Vec<Result<Vec<f32>, Cause>> {
        self.finish(refusals, receipt.recv_blocking().unwrap_or_default())
    }

    /// There are no outcomes if the model has stopped.
    fn finish(
        &self,
        refusals: Vec<Option<Cause>>,
        outcomes: Vec<Outcome>,
    ) -> Vec<Result<Vec<f32>, Cause>> {
        let (mut outcomes, shared) = (outcomes.into_iter(), &self.embedder.0);
        let result = |refusal: Option<Cause>| {
            refusal.map_or(Ok(()), Err)?;
            let outcome = outcomes.next().unwrap_or_else(|| Err(shared.batcher.why_stopped()));
            let mut vector = outcome.map_err(Cause::Engine)?;
            if vector.iter().any(|number| !number.is_finite()) {
                return Err(Cause::NotFinite);
            }
            if let Some(count) = self.dimensions.filter(|&count| count < vector.len()) {
                vector.truncate(count);
                shared.is_normalized.then(|| normalize(&mut vector));
            }
            Ok(vector)
        };
        refusals.into_iter().map(result).collect()
    }

    /// Only one window is submitted at a time, so that the batches, and with them the bits, don't depend on timing.
    pub fn results(
        self,
        inputs: impl Iterator<Item = Input>,
    ) -> impl Iterator<Item = Result<Vec<f32>, EmbedError>> {
        let (mut inputs, mut running) = (inputs.fuse(), None);
        let windows = std::iter::from_fn(move || {
            let next = Some(self.tokenize(window(&mut inputs))).filter(|next| !next.is_empty());
            let finished = running.take().map(|pending| self.wait(pending));
            running = next.map(|next| self.submit(next));
            // The first round has no results yet, and must not end the iterator.
            finished.or(running.is_some().then(Vec::new))
        });
        numbered(windows.flatten())
    }
}

fn numbered<T>(
    results: impl IntoIterator<Item = Result<T, Cause>>,
) -> impl Iterator<Item = Result<T, EmbedError>> {
    results.into_iter().enumerate().map(|(index, result)| result.map_err(|cause| cause.at(index)))
}

fn window(inputs: &mut impl Iterator<Item = Input>) -> Vec<Input> {
    let (mut window, mut bytes) = (Vec::new(), 0);
    while window.len() < WINDOW_TEXTS
        && bytes < WINDOW_BYTES
        && let Some(input) = inputs.next()
    {
        bytes += input.bytes();
        window.push(input);
    }
    window
}
