//! Dense and paged attention, as one kind of call.

pub use super::attention_options::{AttentionOptions, KernelTier, PagedBatch};

use super::qkv::{CACHE, check_scales};
use super::{Check, invariance, packed::PackedSequences};
use candle_core::{DType, Result, Tensor};
use std::ops::Range;

/// Every tensor is a `[outer, tokens, heads, dim]` view. `outer` counts sequences, except that it
/// counts blocks in a paged cache and is 1 for queries that have `query_starts`.
pub struct AttentionCall<'a> {
    pub check: Check,
    pub query: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    /// It has keys in place of `dim`. It is additive, or in u8, zero where a key is hidden.
    pub mask: Option<Tensor>,
    pub batch: Option<PagedBatch<'a>>,
    /// With this, all keys are one block.
    pub packed: Option<Packed<'a>>,
    /// Whether a dense call's result is `[seqs, tokens, heads, dim]`, and not `[seqs, heads, tokens, dim]`.
    pub is_token_major: bool,
    /// Its scale includes that of an FP8 cache's keys.
    pub options: AttentionOptions,
    pub value_scale: f32,
    pub sizes: AttentionSizes,
    /// Whether the caller wants batch invariance.
    pub invariant: bool,
}

/// Sequences that lie one after another. Each tensor has where each begins, and then where the last ends.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub query_starts: &'a Tensor,
    pub key_starts: &'a Tensor,
    /// The most queries and keys of a sequence. Only speed depends on them.
    pub longest: [usize; 2],
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionSizes {
    pub seqs: usize,
    /// The query's second dimension.
    pub tokens: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub blocks: usize,
    pub block_size: usize,
    /// The longest context that there is room for.
    pub capacity: usize,
}

impl AttentionSizes {
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}

/// One sequence of a call, read from its tables and checked.
pub struct Sequence {
    /// Its queries are `tokens` of the query's `outer`th slice.
    pub outer: usize,
    pub tokens: Range<usize>,
    pub context_len: usize,
    /// The blocks from the one that holds the first visible key on.
    pub blocks: Vec<usize>,
    pub first_page: usize,
    /// Where its first key is in its block. Only packed sequences have more than 0.
    pub first_slot: usize,
}

impl<'a> AttentionCall<'a> {
    pub fn paged(
        query: &Tensor,
        caches: [&Tensor; 2],
        batch: &PagedBatch<'a>,
        options: &AttentionOptions,
    ) -> Result<Self> {
        let check = Check("paged_attention");
        let [keys, values] = caches;
        let [tokens, heads, key_dim] = check.dims("query", query, "[tokens, heads, dim]")?;
        let [blocks, block_size, kv_heads, _] = check.dims("key_cache", keys, CACHE)?;
        let [.., value_dim] = check.dims::<4>("value_cache", values, CACHE)?;
        check.shape("key_cache", keys, &[blocks, block_size, kv_heads, key_dim])?;
        check.shape("value_cache", values, &[blocks, block_size, kv_heads, value_dim])?;
        check.that(block_size > 0, "the block size", 0, "at least 1")?;
        check.float("query", query)?;
        check.float("key_cache", keys)?;
        check.device("key_cache", keys, query)?;
        check.alike("value_cache", values, keys)?;

        let [rows, width] = check.dims("block_tables", batch.block_tables, "[seqs, max_blocks]")?;
        let seqs = if batch.query_starts.is_some() { rows } else { tokens };
        check.indices("block_tables", batch.block_tables, &[seqs, width], query)?;
        check.indices("context_lens", batch.context_lens, &[seqs], query)?;
        if let Some(starts) = batch.query_starts {
            check.indices("query_starts", starts, &[seqs + 1], query)?;
            check.that(seqs > 0 || tokens == 0, "the number of sequences", 0, "at least 1")?;
        }
        let query = query.unsqueeze(usize::from(batch.query_starts.is_none()))?;
        let (tokens, capacity) = (query.dims()[1], width.saturating_mul(block_size));
        let sizes = AttentionSizes {
            seqs,
            tokens,
            heads,
            kv_heads,
            key_dim,
            value_dim,
            blocks,
            block_size,
            capacity,
        };
        check_scales(check, batch.cache_scales, keys.dtype())?;
        let [key_scale, value_scale] = batch.cache_scales;
        Self {
            check,
            query,
            keys: keys.clone(),
            values: values.clone(),
            mask: None,
            batch: Some(*batch),
            packed: None,
            is_token_major: false,
            invariant: invariance::is_wanted(),
            options: AttentionOptions { scale: options.scale * key_scale, ..options.clone() },
            value_scale,
            sizes,
        }
        .checked()
    }

    pub fn dense(
        qkv: [&Tensor; 3],
        mask: Option<&Tensor>,
        causal: bool,
        scale: f32,
        soft_cap: f32,
    ) -> Result<Self> {
        let options = AttentionOptions::new(scale).soft_cap((soft_cap != 1.).then_some(soft_cap));
        Self::dense_with(Check("sdpa"), qkv, mask, options.causal(causal))
    }

    /// The tensors are `[tokens, heads, dim]`.
    pub fn packed(
        qkv: [&Tensor; 3],
        sequences: &'a PackedSequences,
        options: &AttentionOptions,
    ) -> Result<Self> {
        let (check, tokens) = (Check("sdpa_packed"), sequences.positions().elem_count());
        for (name, tensor) in ["q", "k", "v"].into_iter().zip(qkv) {
            let [_, heads, dim] = check.dims(name, tensor, "[tokens, heads, dim]")?;
            check.shape(name, tensor, &[tokens, heads, dim])?;
        }
        let (starts, longest) = (&sequences.starts, [sequences.longest; 2]);
        check.device("the sequences", starts, qkv[0])?;
        let packed = Packed { query_starts: starts, key_starts: starts, longest };
        Self::ragged(check, qkv, packed, options.clone().causal(options.causal == Some(true)))
    }

    /// The tensors are `[tokens, heads, dim]`.
    pub fn ragged(
        check: Check,
        qkv: [&Tensor; 3],
        packed: Packed<'a>,
        options: AttentionOptions,
    ) -> Result<Self> {
        for (name, tensor) in ["q", "k", "v"].into_iter().zip(qkv) {
            check.dims::<3>(name, tensor, "[tokens, heads, dim]")?;
        }
        let [edges] = check.dims("seqlens_q", packed.query_starts, "[batch + 1]")?;
        let fewest = 1 + usize::from(qkv[0].dims()[0] > 0);
        check.indices("seqlens_q", packed.query_starts, &[edges.max(fewest)], qkv[0])?;
        check.indices("seqlens_k", packed.key_starts, &[edges], qkv[0])?;
        let [q, k, v] = qkv.map(|tensor| tensor.transpose(0, 1)?.unsqueeze(0));
        let whole = Self::dense_with(check, [&q?, &k?, &v?], None, options)?;
        let capacity = packed.longest[1].min(whole.sizes.capacity);
        let sizes = AttentionSizes { seqs: edges - 1, capacity, ..whole.sizes };
        Self { packed: Some(packed), sizes, ..whole }.checked()
    }

    pub fn dense_with(
        check: Check,
        [q, k, v]: [&Tensor; 3],
        mask: Option<&Tensor>,
        options: AttentionOptions,
    ) -> Result<Self> {
        let meaning = "[batch, heads, seq, dim]";
        let [seqs, heads, tokens, key_dim] = check.dims("q", q, meaning)?;
        let [_, kv_heads, capacity, _] = check.dims("k", k, meaning)?;
        let [.., value_dim] = check.dims::<4>("v", v, meaning)?;
        check.shape("k", k, &[seqs, kv_heads, capacity, key_dim])?;
        check.shape("v", v, &[seqs, kv_heads, capacity, value_dim])?;
        check.float("q", q)?;
        check.alike("k", k, q)?;
        check.alike("v", v, q)?;
        let mask = mask.map(|mask| {
            if mask.dtype() != DType::U8 {
                check.float("mask", mask)?;
            }
            check.device("mask", mask, q)?;
            let scores = [seqs, heads, tokens, capacity];
            let expected = || format!("one that broadcasts to {scores:?}");
            let full =
                mask.broadcast_as(&scores).map_err(|_| check.bad_shape("mask", mask, expected()));
            full?.transpose(1, 2)
        });
        let (blocks, block_size) = (seqs, capacity.max(1));
        Self {
            check,
            query: q.transpose(1, 2)?,
            keys: k.transpose(1, 2)?,
            values: v.transpose(1, 2)?,
            mask: mask.transpose()?,
            batch: None,
            packed: None,
            is_token_major: false,
            invariant: invariance::is_wanted(),
            options,
            value_scale: 1.,
            sizes: AttentionSizes {
                seqs,
                tokens,
                heads,
                kv_heads,
                key_dim,
                value_dim,
                blocks,
                block_size,
                capacity,
            },
        }
        .checked()
    }

    fn checked(self) -> Result<Self> {
        let (check, sizes) = (self.check, &self.sizes);
        let (heads, kv_heads) = (sizes.heads, sizes.kv_heads);
        let expected = format_args!("a multiple of the {kv_heads} KV heads");
        check.that(
            kv_heads > 0 && heads % kv_heads == 0,
            "the number of query heads",
            heads,
            expected,
        )?;
        check.that(sizes.key_dim > 0, "the keys' head size", 0, "at least 1")?;
        check.countable("query tokens x heads", &self.query.dims()[..3])?;
        check.countable("the longest context", &[sizes.capacity])?;
        for count in [sizes.seqs, sizes.blocks, sizes.key_dim, sizes.value_dim] {
            check.countable("a dimension", &[count])?;
        }
        self.options.check(check, heads, &self.query)?;
        Ok(self)
    }

    /// Every tensor that the call reads.
    pub fn tensors(&self) -> Vec<&Tensor> {
        self.tensors_but_caches().chain([&self.keys, &self.values]).collect()
    }

    pub fn tensors_but_caches(&self) -> impl Iterator<Item = &Tensor> {
        let tables = self.batch.iter().flat_map(|batch| [batch.block_tables, batch.context_lens]);
        let optional = [self.mask.as_ref(), self.query_starts(), self.sinks(), self.alibi_slopes()];
        let optional = optional.into_iter().chain([self.packed.map(|packed| packed.key_starts)]);
        [&self.query].into_iter().chain(tables).chain(optional.flatten())
    }

    pub fn query_starts(&self) -> Option<&'a Tensor> {
        self.batch.and_then(|batch| batch.query_starts).or(self.packed.map(|all| all.query_starts))
    }

    pub fn sinks(&self) -> Option<&Tensor> {
        self.options.sinks.as_ref()
    }

    pub fn alibi_slopes(&self) -> Option<&Tensor> {
        self.options.alibi_slopes.as_ref()
    }

    /// Whether all sequences have as many queries and as many keys, in tensors of rank 4.
    pub fn is_dense(&self) -> bool {
        self.batch.is_none() && self.packed.is_none()
    }

    pub fn result_shape(&self) -> Vec<usize> {
        let AttentionSizes { seqs, tokens, heads, value_dim, .. } = self.sizes;
        match self.is_dense() {
            false => vec![self.query.dims()[0] * tokens, heads, value_dim],
            true if self.is_token_major => vec![seqs, tokens, heads, value_dim],
            true => vec![seqs, heads, tokens, value_dim],
        }
    }

    /// The result's `[outer, token, head]` strides, in elements.
    pub fn result_strides(&self) -> [usize; 3] {
        let AttentionSizes { tokens, heads, value_dim, .. } = self.sizes;
        let outer = tokens * heads * value_dim;
        match self.is_dense() && !self.is_token_major {
            false => [outer, heads * value_dim, value_dim],
            true => [outer, value_dim, tokens * value_dim],
        }
    }

    /// The sequences that have queries, on the host. `read` flattens an index tensor.
    pub fn sequences(&self, read: impl Fn(&Tensor) -> Result<Vec<i64>>) -> Result<Vec<Sequence>> {
        let (check, AttentionSizes { seqs, tokens, blocks, block_size, capacity, .. }) =
            (self.check, self.sizes);
        let starts = self.query_starts().map(&read).transpose()?;
        if let Some(starts) = &starts {
            let rising = starts[0] == 0 && starts.is_sorted() && starts[seqs] == tokens as i64;
            let name = if self.batch.is_some() { "query_starts" } else { "seqlens_q" };
            check.that(rising, name, starts, format_args!("a rise from 0 to {tokens}"))?;
        }
        let whole = |outer, tokens, keys: Range<usize>| {
            let (blocks, context_len, first_slot) = (vec![outer], keys.len(), keys.start);
            Sequence { outer, tokens, context_len, blocks, first_page: 0, first_slot }
        };
        if let (Some(packed), Some(starts)) = (self.packed, &starts) {
            let (keys, total) = (read(packed.key_starts)?, self.keys.dims()[1]);
            let rising = keys[0] >= 0 && keys.is_sorted() && keys[seqs] <= total as i64;
            check.that(rising, "seqlens_k", &keys, format_args!("a rise within 0 to {total}"))?;
            let range = |edges: &[i64]| edges[0] as usize..edges[1] as usize;
            let both = starts.windows(2).map(range).zip(keys.windows(2).map(range));
            let with_queries = both.filter(|(tokens, _)| !tokens.is_empty());
            return Ok(with_queries.map(|(tokens, keys)| whole(0, tokens, keys)).collect());
        }
        let Some(batch) = self.batch else {
            return Ok((0..seqs).map(|outer| whole(outer, 0..tokens, 0..capacity)).collect());
        };
        let (tables, lens) = (read(batch.block_tables)?, read(batch.context_lens)?);
        let mut sequences = Vec::with_capacity(seqs);
        for seq in 0..seqs {
            let (outer, tokens) = match &starts {
                Some(starts) => (0, starts[seq] as usize..starts[seq + 1] as usize),
                None => (seq, 0..1),
            };
            if tokens.is_empty() {
                continue;
            }
            let context_len = check.index("context_lens", [seq], lens[seq], capacity + 1)?;
            let first_page = self.options.visible(context_len, tokens.len(), 0).start / block_size;
            let row = &tables[seq * (capacity / block_size)..];
            let blocks = (first_page..context_len.div_ceil(block_size))
                .map(|page| check.index("block_tables", [seq, page], row[page], blocks))
                .collect::<Result<_>>()?;
            sequences.push(Sequence {
                outer,
                tokens,
                context_len,
                blocks,
                first_page,
                first_slot: 0,
            });
        }
        Ok(sequences)
    }
}
