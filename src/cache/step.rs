use super::parts::Parts;
use super::sequences::{Growth, Sequence};
use super::{PagedKvCache, SeqId, metadata::Metadata, storage::Layer};
use crate::kernel::call::Check;
use crate::kernel::call::attention::{AttentionCall, AttentionOptions};
use crate::kernel::call::linear::{Matrix, Selection};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::qkv::{QkvCall, Rotation, Store};
use crate::kernel::call::recurrent::RecurrentBatch;
use crate::kernel::call::rope_table::RopeTable;
use crate::ops::{attention, unpack};
use crate::paged::{self, PagedBatch};
use candle_core::{Result, Tensor};
use std::cell::RefCell;
use tracing::trace_span;

/// One forward pass over new tokens of several sequences.
///
/// Attend in every layer, then [`commit`](Self::commit). A step that is dropped instead rolls back,
/// and leaves every sequence as it was. If a committed step has left a layer or a recurrent state out,
/// using that is an error for its sequences, until they are truncated to before the step.
#[derive(Debug)]
#[must_use = "a step rolls back unless it is committed"]
pub struct Step<'a> {
    cache: &'a mut PagedKvCache,
    growth: Growth,
    metadata: Metadata,
    /// Of each sequence, where the engine knows them.
    #[cfg_attr(not(feature = "models"), allow(dead_code))]
    prompt_lens: Vec<usize>,
    written: RefCell<Parts>,
    /// What earlier steps of its sequences have left out.
    unreadable: Parts,
}

const CHECK: Check = Check("Step");

impl<'a> Step<'a> {
    pub(super) fn new(cache: &'a mut PagedKvCache, growth: Growth, metadata: Metadata) -> Self {
        let (prompt_lens, written, mut unreadable) =
            (Vec::new(), RefCell::default(), Parts::default());
        let skipped =
            growth.sequences(&cache.sequences).flat_map(|(sequence, _)| &sequence.skipped);
        skipped.for_each(|skipped| unreadable.extend(&skipped.parts));
        Self { cache, growth, metadata, prompt_lens, written, unreadable }
    }

    /// The layers and states that it has written so far.
    #[cfg(feature = "cuda")]
    pub(crate) fn written(&self) -> Parts {
        self.written.borrow().clone()
    }

    /// Stands in for the calls of a forward pass that a graph replays, which wrote these parts.
    #[cfg(feature = "cuda")]
    pub(crate) fn replays(&self, written: &Parts) -> Result<()> {
        if !self.unreadable.is_empty() {
            let mut parts = (0..self.part_count()).filter(|&part| written.contains(part));
            parts.try_for_each(|part| self.check_readable(part))?;
        }
        self.written.borrow_mut().extend(written);
        Ok(())
    }

    fn part_count(&self) -> usize {
        self.cache.storage.layers.len() + self.cache.storage.states.len()
    }

    fn check_readable(&self, part: usize) -> Result<()> {
        if !self.unreadable.contains(part) {
            return Ok(());
        }
        let name = match part.checked_sub(self.cache.storage.layers.len()) {
            Some(state) => format!("recurrent state {state}"),
            None => format!("layer {part}"),
        };
        Err(CHECK.error(format_args!(
            "an earlier step of one of these sequences was committed without {name}, which so holds \
             nothing for its tokens. Use every layer in every step"
        )))
    }

    /// Runs `work`, which reads a layer's earlier tokens and writes the step's.
    fn extending<T>(&self, layer: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_readable(layer)?;
        work().inspect(|_| self.written.borrow_mut().insert(layer))
    }

    /// Runs a call that reads the step's own tokens from the cache too.
    fn attend_to_stored(&self, layer: usize, call: &AttentionCall) -> Result<Tensor> {
        self.check_readable(layer)?;
        if !self.written.borrow().contains(layer) {
            return Err(
                CHECK.error(format_args!("this step has stored nothing in layer {layer} yet"))
            );
        }
        attention::run(call)
    }

    /// Has [`last_tokens`](Self::last_tokens) pick `rows`, which begin with those that it would.
    pub(crate) fn for_engine(mut self, rows: &[u32], prompt_lens: Vec<usize>) -> Result<Self> {
        self.metadata.last_tokens = Tensor::new(rows, self.cache.device())?;
        self.prompt_lens = prompt_lens;
        Ok(self)
    }

    /// Each token's position, and how long its sequence was when the token became known. If the
    /// engine gave no prompt lengths, each prompt is taken to end with this step.
    #[cfg(feature = "models")]
    pub(crate) fn positions_and_lengths(&self) -> impl Iterator<Item = (usize, usize)> {
        let sequences = self.growth.sequences(&self.cache.sequences).enumerate();
        sequences.flat_map(|(index, (sequence, count))| {
            let end = sequence.len + count;
            let prompt_len = self.prompt_lens.get(index).copied().unwrap_or(end);
            (sequence.len..end).map(move |position| (position, prompt_len.max(position + 1)))
        })
    }

    /// Whether all of its tokens are the first of one sequence.
    pub(crate) fn is_one_beginning(&self) -> bool {
        let mut sequences = self.growth.sequences(&self.cache.sequences);
        let whole = |(sequence, count): (&Sequence, _)| {
            sequence.len == 0 && count == self.positions().elem_count()
        };
        sequences.next().is_some_and(whole)
    }

    /// The `[tokens]` ids, if the step was begun with them.
    pub fn token_ids(&self) -> Result<&Tensor> {
        match self.growth.token_ids {
            Some(_) => Ok(&self.metadata.token_ids),
            None => Err(CHECK.error("only a step from begin_token_step has token ids")),
        }
    }

    /// Each token's position in its sequence, as `[tokens]`.
    pub fn positions(&self) -> &Tensor {
        &self.metadata.positions
    }

    /// Each sequence, and which of the step's tokens are its own. A graph doesn't replay this.
    pub fn sequences(&self) -> impl Iterator<Item = (SeqId, std::ops::Range<usize>)> {
        self.growth.members.iter().zip(&self.growth.counts).scan(0, |end, (&seq, count)| {
            *end += count;
            Some((seq, *end - count..*end))
        })
    }

    /// Where each sequence's last token is among the step's, as `[seqs]`. When an
    /// [engine](crate::engine) scores a prompt, that prompt's other tokens follow.
    pub fn last_token_indices(&self) -> &Tensor {
        &self.metadata.last_tokens
    }

    /// The rows of a `[tokens, ..]` tensor at [`last_token_indices`](Self::last_token_indices). In a
    /// decode step that is every row, and costs nothing.
    pub fn last_tokens(&self, hidden: &Tensor) -> Result<Tensor> {
        let tokens = self.metadata.positions.elem_count();
        if hidden.dims().first() != Some(&tokens) {
            return Err(CHECK.bad_shape("hidden", hidden, format_args!("[{tokens}, ..]")));
        }
        match self.metadata.query_starts {
            // candle's gather would have the driver compile its PTX, which takes seconds.
            Some(_)
                if hidden.rank() == 2 && hidden.dtype().is_float() && hidden.elem_count() > 0 =>
            {
                let (rows, shape) = (self.last_token_indices(), [tokens, hidden.dim(1)?]);
                CHECK.device("hidden", hidden, rows)?;
                CHECK.countable("a dimension of hidden", &shape[1..])?;
                let matrix = Matrix::new(hidden.clone(), None, shape);
                unpack::rows(&matrix, Selection::Ids(rows.clone()), hidden.dtype())
            }
            Some(_) => hidden.contiguous()?.index_select(self.last_token_indices(), 0),
            None => Ok(hidden.clone()),
        }
    }

    /// Stores `k` and `v` in `layer`, then attends from `q`. All are `[tokens, heads, dim]`.
    ///
    /// A layer [with a window](crate::CacheLayer::window) attends with that, or with a narrower one.
    pub fn attend(
        &self,
        layer: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let _span = trace_span!("attend").entered();
        let (index, layer) = (layer, self.head_layer(layer)?);
        let store = self.store(layer);
        let (qkv, call) = (QkvCall::store(k, v, store)?, self.attention(layer, q, options)?);
        self.extending(index, || attention::store_and_run(&qkv, store, call))
    }

    /// [`attend`](Self::attend) from a packed projection, with QK-norm and RoPE in the same launch
    /// as the store. See [`paged::rope_and_cache`]. On CUDA, all of a decode step is one launch.
    pub fn attend_qkv(
        &self,
        layer: usize,
        qkv: &Tensor,
        norms: Option<(&RmsNorm, &RmsNorm)>,
        rope: &RopeTable,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let _span = trace_span!("attend_qkv").entered();
        let (index, layer) = (layer, self.head_layer(layer)?);
        let (store, rotation) =
            (self.store(layer), Rotation { table: rope, positions: self.positions() });
        let qkv = QkvCall::packed(qkv, norms, rotation, store)?;
        let call = self.attention(layer, &qkv.parts[0].source, options)?;
        self.extending(index, || attention::store_and_run(&qkv, store, call))
    }

    /// Attends from `q` over what `layer` holds, and stores nothing. This serves a layer that shares
    /// an earlier one's keys and values, once that has attended in this step.
    pub fn attend_stored(
        &self,
        layer: usize,
        q: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let _span = trace_span!("attend_stored").entered();
        self.attend_to_stored(layer, &self.attention(self.head_layer(layer)?, q, options)?)
    }

    /// Stores `[tokens, latent_dim]` latents and `[tokens, rope_dim]` rotated keys in an
    /// [MLA cache](crate::CacheConfig::mla).
    pub fn store_latent(&self, layer: usize, latent: &Tensor, rope_key: &Tensor) -> Result<()> {
        let (index, (layer, rope_keys)) = (layer, self.latent_layer(layer)?);
        let slots = &self.metadata.groups[layer.group].slots;
        CHECK.shape("latent", latent, &[slots.elem_count(), layer.values.dims()[3]])?;
        CHECK.shape("rope_key", rope_key, &[slots.elem_count(), rope_keys.dims()[3]])?;
        paged::reshape_and_cache_scaled(
            &latent.unsqueeze(1)?,
            &rope_key.unsqueeze(1)?,
            &layer.values,
            rope_keys,
            slots,
            layer.scales,
        )
        .map(|()| self.written.borrow_mut().insert(index))
    }

    /// Absorbed attention over what [`store_latent`](Self::store_latent) has stored, this step's
    /// tokens included.
    ///
    /// `q` is `[tokens, heads, latent_dim + rope_dim]`: each head's query multiplied into the latent
    /// space, then its rotated part. The result is `[tokens, heads, latent_dim]`.
    pub fn attend_latent(
        &self,
        layer: usize,
        q: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let _span = trace_span!("attend_latent").entered();
        self.attend_to_stored(layer, &self.attention(self.latent_layer(layer)?.0, q, options)?)
    }

    /// The `[slots, ..]` tensor for one of [the config's shapes](crate::CacheConfig::states). Advance
    /// every one with [`recurrent_batch`](Self::recurrent_batch) before the commit.
    pub fn states(&self, index: usize) -> Result<&Tensor> {
        self.cache.workspace.enter(self.cache.device())?;
        let all = &self.cache.storage.states;
        let states = all.get(index).ok_or_else(|| {
            CHECK.mismatch("the state's index", index, format_args!("less than {}", all.len()))
        })?;
        self.extending(self.cache.storage.layers.len() + index, || Ok(states))
    }

    /// The step's sequences, for the [recurrent ops](crate::recurrent). Each writes another slot than
    /// it reads, so running an op twice does no harm.
    pub fn recurrent_batch(&self) -> Result<RecurrentBatch<'_>> {
        let Some([read_slots, write_slots]) = &self.metadata.state_slots else {
            return Err(CHECK.error("recurrent layers need a cache from CacheConfig::states"));
        };
        let (starts, step_lens) =
            (self.metadata.query_starts.as_ref(), Some(&self.growth.counts[..]));
        Ok(RecurrentBatch { read_slots, write_slots, starts, step_lens })
    }

    /// Makes the step's tokens part of their sequences.
    pub fn commit(self) {
        self.commit_without(&[]);
    }

    /// The same for a step whose tokens were known only to the device when it began.
    #[cfg(feature = "cuda")]
    pub(crate) fn commit_as(mut self, tokens: Vec<u32>) {
        self.growth.token_ids = Some(tokens);
        self.commit();
    }

    /// The same but for so many of each sequence's last tokens. A recurrent state cannot be wound
    /// back, so dropping any of a sequence's tokens drops its whole step.
    pub(crate) fn commit_without(mut self, dropped: &[usize]) {
        let skipped = self.written.borrow().complement(self.part_count());
        self.cache.sequences.commit(std::mem::take(&mut self.growth), dropped, &skipped);
    }

    fn store<'b>(&'b self, layer: &'b Layer) -> Store<'b> {
        Store {
            caches: [&layer.keys, &layer.values],
            slots: &self.metadata.groups[layer.group].slots,
            scales: layer.scales,
        }
    }

    fn attention<'b>(
        &'b self,
        layer: &Layer,
        q: &Tensor,
        options: &AttentionOptions,
    ) -> Result<AttentionCall<'b>> {
        let Metadata { groups, context_lens, query_starts, positions, .. } = &self.metadata;
        if q.dims().first() != Some(&positions.elem_count()) {
            return Err(CHECK.bad_shape(
                "q",
                q,
                format_args!("[{}, heads, dim]", positions.elem_count()),
            ));
        }
        let batch = PagedBatch {
            query_starts: query_starts.as_ref(),
            known_query_lens: Some(&self.growth.counts),
            ..PagedBatch::new(&groups[layer.group].block_tables, context_lens)
                .workspace(&self.cache.workspace)
                .cache_scales(layer.scales)
        };
        let kept = self.cache.sequences.windows[layer.group];
        if let Some((wanted, kept)) =
            options.window.zip(kept).filter(|(wanted, kept)| wanted > kept)
        {
            return Err(CHECK.mismatch(
                "the sliding window",
                wanted,
                format_args!("at most the layer's {kept}"),
            ));
        }
        let options = options.clone().sliding_window(options.window.or(kept));
        AttentionCall::paged(q, [&layer.keys, &layer.values], &batch, &options)
    }

    fn layer(&self, index: usize) -> Result<&Layer> {
        self.cache.workspace.enter(self.cache.device())?;
        let layers = &self.cache.storage.layers;
        layers.get(index).ok_or_else(|| {
            CHECK.mismatch("layer", index, format_args!("less than {}", layers.len()))
        })
    }

    fn head_layer(&self, index: usize) -> Result<&Layer> {
        match self.layer(index)? {
            Layer { rope_keys: Some(_), .. } => {
                Err(CHECK.error("an MLA cache takes store_latent and attend_latent"))
            }
            layer => Ok(layer),
        }
    }

    fn latent_layer(&self, index: usize) -> Result<(&Layer, &Tensor)> {
        let layer = self.layer(index)?;
        let rope_keys = layer.rope_keys.as_ref();
        Ok((
            layer,
            rope_keys.ok_or_else(|| CHECK.error("latents need a cache from CacheConfig::mla"))?,
        ))
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        // The step's tables are freed in this thread's stream.
        self.cache.workspace.enter(self.cache.device()).ok();
        self.cache.workspace.leave();
        self.cache.sequences.roll_back(std::mem::take(&mut self.growth));
    }
}
