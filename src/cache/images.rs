//! What the tokens of an image ask of a step, beside their embeddings.

use super::Step;
use super::origin::Arrangement;
use crate::kernel::call::attention::{AttentionCall, AttentionOptions};
use crate::ops::attention;
use crate::paged::PagedBatch;
use candle_core::{Result, Tensor};
use std::ops::Range;

/// Some of a step's tokens that all see each other.
#[derive(Debug)]
pub struct Span {
    rows: Range<usize>,
    /// Its sequence's place in the step.
    member: usize,
    /// The `[1]` length of the context at its end, and the `[2]` starts of its queries.
    context_len: Tensor,
    query_starts: Tensor,
}

impl Step<'_> {
    /// Each token's position in time, in rows and in columns, as `[3, tokens]`. `None` if the step has no grid.
    pub(crate) fn grid_positions(&self) -> Result<Option<Tensor>> {
        let columns_of = |arrangement| {
            if let Arrangement::Grid { columns } = arrangement { Some(columns) } else { None }
        };
        let grids = self
            .given_embeddings()
            .filter_map(|(first, run, own)| Some((first, columns_of(run.arrangement)?, own)));
        let grids = Vec::from_iter(grids);
        if grids.is_empty() {
            return Ok(None);
        }
        let sequences = self.growth.sequences(&self.cache.sequences);
        let times = sequences
            .flat_map(|(own, count)| (own.len..own.len + count).map(|at| own.origin.position(at)));
        let times = Vec::from_iter(times);
        let (mut all, tokens) = (times.repeat(3), times.len());
        for (first, columns, own) in grids {
            for (token, index) in (first..).zip(own) {
                all[tokens + token] += (index / columns) as u32;
                all[2 * tokens + token] += (index % columns) as u32;
            }
        }
        Tensor::from_vec(all, (3, tokens), self.cache.device()).map(Some)
    }

    /// The scheduler never ends a step within one.
    pub(crate) fn spans(&self) -> Result<Vec<Span>> {
        let together =
            self.given_embeddings().filter(|(_, run, _)| run.arrangement == Arrangement::Together);
        let span = |(first, run, own): (usize, &super::origin::Embeddings, Range<usize>)| {
            let words = Tensor::new(
                &[run.tokens.start + own.end, 0, own.len()].map(|n| n as u32),
                self.cache.device(),
            )?;
            let member = self.sequences().take_while(|(_, rows)| rows.end <= first).count();
            let (context_len, query_starts) = (words.narrow(0, 0, 1)?, words.narrow(0, 1, 2)?);
            Ok(Span { rows: first..first + own.len(), member, context_len, query_starts })
        };
        together.map(span).collect()
    }

    /// Replaces the spans' rows of `causal`, which is what `q` has given in `layer`. A window still bounds how far back they see.
    pub(crate) fn attend_within(
        &self,
        spans: &[Span],
        layer: usize,
        [q, causal]: [&Tensor; 2],
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let layer = &self.cache.storage.layers[layer];
        let options = AttentionOptions { ahead: Some(usize::MAX), ..options.clone().causal(false) };
        let (mut pieces, mut end) = (Vec::new(), 0);
        for Span { rows, member, context_len, query_starts } in spans {
            let (table, lens) = (
                self.metadata.groups[layer.group].block_tables.narrow(0, *member, 1)?,
                [rows.len()],
            );
            let batch = PagedBatch {
                query_starts: Some(query_starts),
                known_query_lens: Some(&lens),
                ..PagedBatch::new(&table, context_len)
                    .workspace(&self.cache.workspace)
                    .cache_scales(layer.scales)
            };
            let own = q.narrow(0, rows.start, rows.len())?;
            let call = AttentionCall::paged(&own, [&layer.keys, &layer.values], &batch, &options)?;
            pieces.extend([causal.narrow(0, end, rows.start - end)?, attention::run(&call)?]);
            end = rows.end;
        }
        pieces.push(causal.narrow(0, end, causal.dim(0)? - end)?);
        pieces.retain(|piece| piece.elem_count() > 0);
        Tensor::cat(&pieces, 0)
    }
}
