//! Dense and paged attention, as one kind of call.

use super::{Check, qkv::CACHE, workspace::Workspace};
use candle_core::{Result, Tensor};
use std::ops::Range;

/// The families of CUDA attention kernels, slowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum KernelTier {
    /// f32 arithmetic, for any dtype, head size and strides.
    General,
    /// Tensor cores through `mma.sync`, from sm_80 on.
    Mma,
    /// Tensor cores through `wgmma`, on sm_90.
    Hopper,
}

/// How attention turns products into weights. Paged attention is always causal, with a sequence's
/// queries at the end of its context.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOptions {
    pub(crate) scale: f32,
    pub(crate) causal: bool,
    pub(crate) window: Option<usize>,
    pub(crate) soft_cap: Option<f32>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) max_tier: Option<KernelTier>,
}

impl AttentionOptions {
    /// Multiplies each product of a query and a key by `scale`, usually `1 / sqrt(head_dim)`.
    pub fn new(scale: f32) -> Self {
        Self { scale, causal: true, window: None, soft_cap: None, max_tier: None }
    }

    /// Lets a query see only the last `keys` keys, its own included. In
    /// [`sdpa_packed`](crate::ops::sdpa_packed) it sees as far ahead as it does behind.
    #[must_use]
    pub fn sliding_window(self, keys: impl Into<Option<usize>>) -> Self {
        Self { window: keys.into(), ..self }
    }

    /// Replaces each scaled score `s` by `cap * tanh(s / cap)`.
    #[must_use]
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Rules out the kernels above `tier`, to compare them or to rule one out as a fault's cause.
    #[must_use]
    pub fn max_tier(self, tier: KernelTier) -> Self {
        Self { max_tier: Some(tier), ..self }
    }

    /// The keys that query `token` of `query_len` may see.
    pub(crate) fn visible(
        &self,
        context_len: usize,
        query_len: usize,
        token: usize,
    ) -> Range<usize> {
        let after_own = (context_len + token + 1).saturating_sub(query_len);
        let reach = self.window.unwrap_or(usize::MAX);
        let end = if self.causal {
            after_own
        } else {
            context_len.min(after_own.saturating_add(reach - 1))
        };
        after_own.saturating_sub(reach)..end
    }

    fn check(&self, check: Check) -> Result<()> {
        check.that(self.scale.is_finite(), "scale", self.scale, "a finite number")?;
        check.that(self.window != Some(0), "the sliding window", 0, "at least 1")?;
        let cap = self.soft_cap.unwrap_or(1.);
        check.that(cap > 0. && cap.is_finite(), "the soft cap", cap, "a positive number")
    }
}

/// The tables that say which queries and cached keys belong to each sequence of a batch.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct PagedBatch<'a> {
    pub(crate) block_tables: &'a Tensor,
    pub(crate) context_lens: &'a Tensor,
    pub(crate) query_starts: Option<&'a Tensor>,
    /// What `query_starts` says, where the host knows it. It saves launches that would be idle.
    pub(crate) known_query_lens: Option<&'a [usize]>,
    pub(crate) workspace: Option<&'a Workspace>,
}

impl<'a> PagedBatch<'a> {
    /// A batch with one query for each sequence.
    ///
    /// `block_tables` is `[seqs, max_blocks]`, and entries that no query can see are never read.
    /// `context_lens` is `[seqs]`, and counts the queries' own tokens.
    pub fn new(block_tables: &'a Tensor, context_lens: &'a Tensor) -> Self {
        Self {
            block_tables,
            context_lens,
            query_starts: None,
            known_query_lens: None,
            workspace: None,
        }
    }

    /// Gives sequence `s` the queries `starts[s]..starts[s + 1]`. `starts` is `[seqs + 1]`, and
    /// rises from 0 to the number of queries.
    #[must_use]
    pub fn query_starts(self, starts: &'a Tensor) -> Self {
        Self { query_starts: Some(starts), ..self }
    }

    /// Takes scratch memory from `workspace`.
    #[must_use]
    pub fn workspace(self, workspace: &'a Workspace) -> Self {
        Self { workspace: Some(workspace), ..self }
    }
}

/// Every tensor is a `[outer, tokens, heads, dim]` view. `outer` counts sequences, except that it
/// counts blocks in a paged cache and is 1 for queries that have `query_starts`.
pub struct AttentionCall<'a> {
    pub check: Check,
    pub query: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    /// Additive, with keys in place of `dim`.
    pub mask: Option<Tensor>,
    /// Without one, the result is laid out `[seqs, heads, tokens, dim]`.
    pub batch: Option<PagedBatch<'a>>,
    pub options: AttentionOptions,
    pub sizes: AttentionSizes,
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
        let (keys, values, batch) = (keys.clone(), values.clone(), Some(*batch));
        Self { check, query, keys, values, mask: None, batch, options: *options, sizes }.checked()
    }

    pub fn dense(
        qkv: [&Tensor; 3],
        mask: Option<&Tensor>,
        causal: bool,
        scale: f32,
        soft_cap: f32,
    ) -> Result<Self> {
        let options = AttentionOptions { causal, ..AttentionOptions::new(scale) };
        Self::dense_with(
            Check("sdpa"),
            qkv,
            mask,
            options.soft_cap((soft_cap != 1.).then_some(soft_cap)),
        )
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
            check.float("mask", mask)?;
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
            options,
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
        self.options.check(check)?;
        Ok(self)
    }

    /// Every tensor that the call reads.
    pub fn tensors(&self) -> Vec<&Tensor> {
        self.tensors_but_caches().chain([&self.keys, &self.values]).collect()
    }

    pub fn tensors_but_caches(&self) -> impl Iterator<Item = &Tensor> {
        let tables = self.batch.iter().flat_map(|batch| {
            [batch.block_tables, batch.context_lens].into_iter().chain(batch.query_starts)
        });
        [&self.query].into_iter().chain(&self.mask).chain(tables)
    }

    pub fn result_shape(&self) -> Vec<usize> {
        let AttentionSizes { seqs, tokens, heads, value_dim, .. } = self.sizes;
        match self.batch {
            Some(_) => vec![self.query.dims()[0] * tokens, heads, value_dim],
            None => vec![seqs, heads, tokens, value_dim],
        }
    }

    /// The result's `[outer, token, head]` strides, in elements.
    pub fn result_strides(&self) -> [usize; 3] {
        let AttentionSizes { tokens, heads, value_dim, .. } = self.sizes;
        let outer = tokens * heads * value_dim;
        match self.batch {
            Some(_) => [outer, heads * value_dim, value_dim],
            None => [outer, value_dim, tokens * value_dim],
        }
    }

    /// The sequences that have queries, on the host. `read` flattens an index tensor.
    pub fn sequences(&self, read: impl Fn(&Tensor) -> Result<Vec<i64>>) -> Result<Vec<Sequence>> {
        let (check, AttentionSizes { seqs, tokens, blocks, block_size, capacity, .. }) =
            (self.check, self.sizes);
        let Some(batch) = self.batch else {
            let dense = |outer| Sequence {
                outer,
                tokens: 0..tokens,
                context_len: capacity,
                blocks: vec![outer],
                first_page: 0,
            };
            return Ok((0..seqs).map(dense).collect());
        };
        let (tables, lens) = (read(batch.block_tables)?, read(batch.context_lens)?);
        let starts = batch.query_starts.map(read).transpose()?;
        if let Some(starts) = &starts {
            let rising = starts[0] == 0 && starts.is_sorted() && starts[seqs] == tokens as i64;
            check.that(
                rising,
                "query_starts",
                starts,
                format_args!("a rise from 0 to {tokens}"),
            )?;
        }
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
            sequences.push(Sequence { outer, tokens, context_len, blocks, first_page });
        }
        Ok(sequences)
    }
}
