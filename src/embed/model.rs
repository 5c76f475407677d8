//! A loaded model, from a batch of sequences to a row of numbers for each.

use super::batcher::{Batch, Outcome};
use crate::engine::{Engine, EngineConfig, EngineError, HiddenStates, Model as _, Request};
use crate::kernel::call::invariance;
use crate::models::backbone::Backbone;
use crate::models::encoders::Encoder;
use crate::models::top::{Pooling, Rows, Stage};
use candle_core::{Device, Result, Tensor};

/// A decoder's cache has room for its longest text beside so many batches, of which all but one are cached prefixes.
const CACHED_BATCHES: usize = 2;
const SEQUENCES_AT_ONCE: usize = 256;

enum Reader {
    Encoder(Box<Encoder>),
    /// Its engine cuts a long text into chunks, and reuses a prompt or a query that texts have in common.
    Decoder(Engine),
}

pub struct Model {
    reader: Reader,
    /// Their results stand side by side.
    pooling: Vec<Pooling>,
    stages: Vec<Stage>,
    is_invariant: bool,
}

impl Model {
    pub fn new(
        backbone: Backbone,
        (pooling, stages): (Vec<Pooling>, Vec<Stage>),
        budget: usize,
        is_invariant: bool,
    ) -> Result<Self> {
        let reader = match backbone {
            Backbone::Encoder(encoder) => Reader::Encoder(encoder),
            Backbone::Decoder(decoder) => {
                let each = budget.div_ceil(SEQUENCES_AT_ONCE).saturating_mul(CACHED_BATCHES);
                let mut lengths = vec![each; SEQUENCES_AT_ONCE];
                lengths[0] = decoder.info().context;
                let config = EngineConfig::new().max_sequences(SEQUENCES_AT_ONCE).room_for(lengths);
                let config = config.max_batch_tokens(budget).batch_invariant(is_invariant);
                Reader::Decoder(Engine::new(decoder, config.graphs(false))?)
            }
        };
        Ok(Self { reader, pooling, stages, is_invariant })
    }

    pub fn run(&self, batch: &Batch) -> Result<Vec<Outcome>> {
        invariance::with(self.is_invariant, || match &self.reader {
            Reader::Encoder(encoder) => {
                let sequences = Vec::from_iter(batch.iter().map(|&(sequence, _)| sequence));
                let spans = sequences.iter().map(|one| [one.tokens.len(), one.unpooled]);
                Ok(self
                    .results(&encoder.forward(&sequences)?, spans)?
                    .into_iter()
                    .map(Ok)
                    .collect())
            }
            Reader::Decoder(engine) => self.run_decoder(engine, batch),
        })
    }

    fn run_decoder(&self, engine: &Engine, batch: &Batch) -> Result<Vec<Outcome>> {
        let only_last = self.pooling == [Pooling::Last];
        let which = if only_last { HiddenStates::Last } else { HiddenStates::All };
        let requests = batch.iter().map(|&(sequence, salt)| {
            Request::new(sequence.tokens.clone()).hidden_states(which).salt(salt)
        });
        let (mut states, mut spans, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (prefill, (sequence, _)) in
            engine.prefill_all(requests.collect()).into_iter().zip(batch)
        {
            failures.push(match prefill.and_then(|prefill| prefill.wait()) {
                Ok(read) => {
                    spans.push([
                        read.hidden_states.len(),
                        if only_last { 0 } else { sequence.unpooled },
                    ]);
                    states.extend(read.hidden_states);
                    None
                }
                Err(EngineError::Stopped(why)) => candle_core::bail!("{why}"),
                Err(EngineError::NotFinite) => Some(Ok(vec![f32::NAN])),
                Err(error) => Some(Err(error)),
            });
        }
        let mut results = match states.is_empty() {
            true => Vec::new().into_iter(),
            false => self.results(&Tensor::new(states, &Device::Cpu)?, spans)?.into_iter(),
        };
        Ok(failures
            .into_iter()
            .flat_map(|failure| failure.or_else(|| results.next().map(Ok)))
            .collect())
    }

    /// A sequence's span is its number of rows, and how many of them are left out of the pooling.
    fn results(
        &self,
        hidden: &Tensor,
        spans: impl IntoIterator<Item = [usize; 2]>,
    ) -> Result<Vec<Vec<f32>>> {
        let rows = Vec::from_iter(spans.into_iter().scan(0, |end, [len, unpooled]| {
            Some(Rows { all: std::mem::replace(end, *end + len)..*end, unpooled })
        }));
        let pooled = self.pooling.iter().map(|pooling| pooling.apply(hidden, &rows));
        let pooled = Tensor::cat(&pooled.collect::<Result<Vec<_>>>()?, 1)?;
        self.stages.iter().try_fold(pooled, |rows, stage| stage.forward(rows))?.to_vec2()
    }
}
