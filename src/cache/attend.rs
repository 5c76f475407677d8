//! What a model's layers do with a step: attending, and advancing recurrent states.

use super::Step;
use super::metadata::Metadata;
use super::step::CHECK;
use super::storage::Layer;
use crate::kernel::call::attention::{AttentionCall, AttentionOptions};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::qkv::{QkvCall, Rotation, Store};
use crate::kernel::call::recurrent::RecurrentBatch;
use crate::kernel::call::rope_table::RopeTable;
use crate::ops::attention;
use crate::paged::{self, PagedBatch};
use candle_core::{Result, Tensor};
use tracing::trace_span;

impl Step<'_> {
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

    /// Stores keys, once normalised and rotated, and values in `layer`, for the queries of later steps.
    #[cfg(feature = "models")]
    pub(crate) fn store_heads(
        &self,
        layer: usize,
        heads: [&Tensor; 2],
        key_norm: Option<&RmsNorm>,
        rotation: Rotation,
    ) -> Result<()> {
        let store = self.store(self.head_layer(layer)?);
        let call = QkvCall::store_rotated(heads, key_norm, rotation, store)?;
        self.extending(layer, || crate::ops::qkv::run_storing(&call, store).map(drop))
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

    /// Attends from `q` over all of each sequence's [source](crate::PagedKvCache::store_source), in a
    /// [cross-attention layer](crate::CacheLayer::cross). It is never causal, and takes no window or ALiBi.
    pub fn attend_cross(
        &self,
        layer: usize,
        q: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let _span = trace_span!("attend_cross").entered();
        let (index, layer) = (layer, self.layer(layer)?);
        if !layer.is_cross {
            return Err(CHECK.error(format_args!("layer {index} is not from CacheLayer::cross")));
        }
        if options.window.is_some() || options.alibi_slopes.is_some() {
            return Err(CHECK.error("a query has no position in its source, for a window or ALiBi"));
        }
        attention::run(&self.attention(layer, q, &options.clone().causal(false))?)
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
            (self.metadata.query_starts.as_ref(), Some(&self.growth.input.counts[..]));
        let token_slots = self.metadata.token_slots.as_ref();
        Ok(RecurrentBatch { read_slots, write_slots, starts, token_slots, step_lens })
    }

    /// Runs `work`, which reads a layer's earlier tokens and writes the step's.
    fn extending<T>(&self, layer: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_readable(layer)?;
        work().inspect(|_| self.written.borrow_mut().insert(layer))
    }

    /// Runs a call that reads the step's own tokens from the cache too.
    fn attend_to_stored(&self, layer: usize, call: &AttentionCall) -> Result<Tensor> {
        self.check_readable(layer)?;
        if self.growth.input.stores() && !self.written.borrow().contains(layer) {
            return Err(
                CHECK.error(format_args!("this step has stored nothing in layer {layer} yet"))
            );
        }
        attention::run(call)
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
        let source_lens = self.metadata.source_lens.as_ref().filter(|_| layer.is_cross);
        let is_fp8 = layer.keys.dtype() == candle_core::DType::F8E4M3 && !layer.is_cross;
        let members = is_fp8.then(|| self.growth.sequences(&self.cache.sequences));
        let prefills = members.into_iter().flatten().filter(|(_, count)| *count > 1);
        let pages =
            prefills.map(|(own, count)| (own.len + count).div_ceil(self.cache.block_size()));
        let batch = PagedBatch {
            known_prefill_blocks: pages.sum(),
            query_starts: query_starts.as_ref(),
            known_query_lens: Some(&self.growth.input.counts),
            ..PagedBatch::new(
                &groups[layer.group].block_tables,
                source_lens.unwrap_or(context_lens),
            )
            .workspace(&self.cache.workspace)
            .cache_scales(layer.scales)
        };
        let kept = self.cache.sequences.windows.get(layer.group).copied().flatten();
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
            Layer { is_cross: true, .. } => {
                Err(CHECK
                    .error(format_args!("layer {index} is for cross-attention: use attend_cross")))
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
