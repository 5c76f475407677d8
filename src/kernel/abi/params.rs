//! The kernels' constants and parameter structs. Strides are in bytes unless stated.

use super::header::CType;

/// A device address. Zero stands for an absent argument.
pub type Ptr = u64;

/// The driver's description of a tensor, for Hopper's TMA.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorMap([u64; 16]);

shared_constants! {
    DTYPE_F32 = 0;
    DTYPE_F16 = 1;
    DTYPE_BF16 = 2;
    /// For caches alone.
    DTYPE_E4M3 = 3;
    /// For attention's masks alone: a byte that is zero where the key is hidden.
    DTYPE_U8 = 4;

    /// The widest access. A "pack" is this many bytes of an aligned row, or one element of another.
    PACK_BYTES = 16;
    /// Threads in a block of the kernels whose threads work alone.
    MAP_THREADS = 256;
    /// Up to this many tokens take the fused kernels of a decode step. They fill one tensor-core tile.
    FEW_TOKENS = 8;

    /// Packs that a thread of a row reduction holds in registers.
    NORM_PACKS = 4;
    /// Without a residual, LayerNorm is bound by instructions and not by memory, unless each thread
    /// takes more of a row.
    LAYER_NORM_PACKS = 8;
    /// The most threads in a block of that kernel, which needs more registers.
    LAYER_NORM_THREADS = 512;
    SOFTMAX_PACKS = 8;
    GROUP_NORM_PACKS = 8;
    ADA_LAYER_NORM_PACKS = 6;
    ROW_MAX_THREADS = 1024;
    /// The largest cluster that every GPU with clusters can launch.
    MAX_CLUSTER = 8;
    /// One launch; the slices of a row, if there are several, form a cluster.
    PHASE_WHOLE = 0;
    /// The first of two launches: each slice writes its statistic.
    PHASE_MEASURE = 1;
    /// The second: each slice merges its row's statistics and writes its results.
    PHASE_APPLY = 2;

    ACTIVATION_SILU = 0;
    ACTIVATION_GELU_TANH = 1;
    ACTIVATION_GELU_ERF = 2;
    /// No activation, and the second input is added.
    ACTIVATION_SUM = 3;
    ACTIVATION_SOFT_CAP = 4;
    ACTIVATION_SIGMOID = 5;
    ACTIVATION_RELU = 6;
    ACTIVATION_QUICK_GELU = 7;
    /// Packs of output for each thread of the activation kernel.
    ACTIVATION_PACKS = 2;
    /// The most heads that a thread of the QKV kernel rotates with one read of the table.
    QKV_HEADS = 4;
    QKV_THREADS = 128;

    /// Sequences with few queries, their contexts split across blocks.
    SCHEDULE_SHORT = 0;
    /// The other sequences, in tiles of query rows.
    SCHEDULE_LONG = 1;
    /// Warps that share the columns of a latent row.
    LATENT_TEAM_WARPS = 3;
    /// Up to this head size, Hopper's prefill fetches an item's queries while the last one's are in use.
    TWO_QUERY_TILES_DIM = 64;
    /// Every kernel's tile of keys divides this.
    INVARIANT_KEYS = 128;
    /// See `segments.cuh`.
    SEGMENT_KEYS = 1024;
    MERGE_THREADS = 256;
    MERGE_COLUMNS = 128;
    WIDE_MERGE_COLUMNS = 512;
    /// The widest head of any tensor-core kernel.
    MAX_TUNED_HEAD = 576;

    /// Logits that one block of the sampler's first kernel summarises.
    SAMPLE_SLICE = 2048;
    SAMPLE_THREADS = 1024;
    /// What `Peaks` has of a slice.
    SAMPLE_PEAK_WORDS = 80;
}

shared_structs! {
    /// A divisor with the constants that turn a 31-bit division into a multiplication.
    Divisor {
        value: u64,
        multiplier: u32,
        shift: u32,
    }

    /// A tensor of any strides, seen as numbered rows.
    Rows {
        data: Ptr,
        column_stride: u64,
        outer_stride: u64,
        /// The row dimensions inside the outermost one, innermost first.
        inner_sizes: [Divisor; 3],
        inner_strides: [u64; 3],
        inner_rank: u32,
    }

    /// A `[outer, tokens, heads, dim]` view, where `outer` counts cache blocks or sequences.
    Heads {
        data: Ptr,
        outer_stride: u64,
        token_stride: u64,
        head_stride: u64,
        dim_stride: u64,
    }

    /// A matrix of any floating-point dtype.
    Numbers {
        data: Ptr,
        row_stride: u64,
        column_stride: u64,
        dtype: u32,
    }

    /// A vector of `u32`, `i32` or (when `wide`) `i64`.
    Indices {
        data: Ptr,
        stride: u64,
        wide: u32,
    }

    /// How the rows of a reduction are assigned to threads and blocks.
    RowTiling {
        rows: u64,
        packs: u64,
        /// Up to four words for each slice of each row, between the two phases.
        statistics: Ptr,
        threads_per_row_log2: u32,
        slices: u32,
        phase: u32,
    }

    /// The scaling half of RMSNorm: `x / rms(x) * (weight + offset)`.
    NormWeight {
        data: Ptr,
        stride: u64,
        offset: f32,
        eps: f32,
    }

    NormParams {
        tiling: RowTiling,
        x: Rows,
        residual: Rows,
        /// Its `data` may be absent.
        weight: NormWeight,
        bias: Rows,
        out: Ptr,
        sum_out: Ptr,
        /// For the LayerNorm kernels.
        removes_mean: u32,
    }

    AdaLayerNormParams {
        tiling: RowTiling,
        x: Rows,
        scale: Rows,
        shift: Rows,
        out: Ptr,
        eps: f32,
    }

    /// A row is one group of one sample.
    GroupNormParams {
        tiling: RowTiling,
        x: Ptr,
        out: Ptr,
        weight: Ptr,
        weight_stride: u64,
        bias: Ptr,
        bias_stride: u64,
        channel_packs: Divisor,
        groups: Divisor,
        group_channels: u32,
        eps: f32,
        silu: u32,
    }

    SoftmaxParams {
        tiling: RowTiling,
        x: Rows,
        out: Ptr,
    }

    ActivationParams {
        gate: Rows,
        up: Rows,
        out: Ptr,
        packs: u64,
        packs_per_row: Divisor,
        activation: u32,
        soft_cap: f32,
    }

    RopeParams {
        x: Rows,
        cos: Rows,
        sin: Rows,
        out: Ptr,
        /// A unit is the two packs that hold one pack's worth of pairs.
        units: u64,
        units_per_row: Divisor,
        interleaved: u32,
    }

    /// Q, K or V on its way through the QKV kernel.
    QkvPart {
        source: Heads,
        destination: Heads,
        norm: NormWeight,
        heads: u32,
        dim: u32,
        rotary_start: u32,
        /// Zero for a part that is not rotated.
        rotary_dim: u32,
        /// Where this part's share of a token's thread groups begins.
        first_group: u32,
        /// Whether the destination is the cache, at the token's slot.
        cached: u32,
        destination_dtype: u32,
        /// What an FP8 cache gets is multiplied by this.
        inverse_scale: f32,
    }

    QkvParams {
        parts: [QkvPart; 3],
        positions: Indices,
        slots: Indices,
        /// f32 `[table_positions, 2, rotary_dim / 2]`: cosines, then sines.
        table: Ptr,
        /// For positions on several axes: a `u32` for each pair that names its axis, and the stride from
        /// one axis's positions to the next's.
        pair_axes: Ptr,
        axis_stride: u64,
        groups: u64,
        groups_per_token: Divisor,
        block_size: Divisor,
        table_positions: u32,
        slot_count: u32,
        lanes_per_group_log2: u32,
        heads_per_group: u32,
        /// Tokens before `prefetch_end` start to fetch the one this far ahead.
        prefetch_distance: u32,
        prefetch_end: u32,
        /// See `Grid::paired`.
        is_paired: u32,
        interleaved: u32,
    }

    /// A number for each query head.
    PerHead {
        data: Ptr,
        stride: u64,
        dtype: u32,
    }

    /// What an expert does between its products, beside the activation.
    Gating {
        /// The gate's and up's. They are `[experts, width]`, and may be absent.
        biases: [Numbers; 2],
        /// Unless the limit is zero, the clamped SwiGLU takes the activation's place.
        alpha: f32,
        limit: f32,
    }

    /// Dense and paged attention alike. Without `block_tables` or `key_starts`, sequence `s` is block `s`.
    AttentionParams {
        query: Heads,
        keys: Heads,
        values: Heads,
        out: Heads,
        /// `dim_stride` steps from key to key.
        mask: Heads,
        sinks: PerHead,
        alibi_slopes: PerHead,
        block_tables: Indices,
        table_row_stride: u64,
        /// If absent, every context is `capacity` long.
        context_lens: Indices,
        /// If absent, every sequence has `query_len` queries.
        query_starts: Indices,
        /// If present, all keys are one block, and sequence `s` has those from entry `s` to entry `s + 1`.
        key_starts: Indices,
        /// f32 `[split_slots, short_len, heads, value_dim]`, not yet divided by the softmax's sum.
        partial_values: Ptr,
        /// The (maximum, sum) pair of each row of `partial_values`.
        partial_softmax: Ptr,
        /// A zeroed counter from which persistent blocks draw their next item. Without one, they
        /// take turns.
        next_item: Ptr,
        /// Zeroed counters, if the last part to end merges its context: see `Work::counter`.
        arrivals: Ptr,
        block_size: Divisor,
        /// Query heads for each KV head.
        group: Divisor,
        kv_heads: Divisor,
        /// Row tiles: of one sequence on the short schedule, of the whole batch on the long one.
        row_tiles: Divisor,
        value_slices: Divisor,
        min_split_keys: Divisor,
        /// KV heads that the long schedule works through together.
        section_heads: Divisor,
        blocks: u32,
        capacity: i32,
        /// With `key_starts`, the keys of all sequences together.
        packed_keys: u32,
        seqs: i32,
        tokens: i32,
        query_len: i32,
        heads: i32,
        key_dim: i32,
        value_dim: i32,
        dtype: u32,
        mask_dtype: u32,
        /// How many keys past its own a query sees: zero if attention is causal, and at most 2³⁰.
        ahead: i32,
        /// Whether a row's bits must depend on its own keys alone.
        invariant: u32,
        /// Whether no kernel that may still run writes the lengths or the tables.
        lengths_settled: u32,
        /// Whether it is the short pass behind the same call's long one, which has waited for all that this one reads.
        follows_long: u32,
        /// Zero for none, as is `soft_cap`.
        window: i32,
        scale: f32,
        soft_cap: f32,
        /// That of an FP8 cache's values. The keys' is part of `scale`.
        value_scale: f32,
        schedule: u32,
        /// The most queries that a sequence on the short schedule has.
        short_len: i32,
        /// How many parts the split contexts may have between them.
        split_slots: i32,
        /// Whether whole contexts count against those slots too. There are then at most 32 sequences.
        slots_cover_all: u32,
        /// In the merge kernel: warps that share a row's parts, and blocks that share a sequence's rows.
        merge_warps: i32,
        merge_blocks: i32,
        items: u32,
    }

    /// The maps are of `[block, token, head, column]`, in boxes of `box_rows` tokens by 64 columns.
    HopperParams {
        key_map: TensorMap,
        value_map: TensorMap,
        attention: AttentionParams,
        /// A power of two, or zero if there are no maps.
        box_rows: i32,
    }

    /// The copy is a contiguous cache of the same shapes, with block tables of its own, in u32.
    WidenParams {
        attention: AttentionParams,
        keys: Ptr,
        values: Ptr,
        tables: Ptr,
        table_row_stride: u64,
    }

    /// Each sequence's new tokens are the last of its context, which gives their slots.
    QkvDecodeParams {
        attention: AttentionParams,
        parts: [QkvPart; 3],
        /// As in `QkvParams`.
        table: Ptr,
        /// A contiguous `u32` for each new token: the position by which it is rotated.
        positions: Ptr,
        table_positions: u32,
        interleaved: u32,
    }

    /// One row's settings. Places are in words from the first row's, and zero for what is absent.
    SampleTask {
        /// Zero for the likeliest token.
        temperature: f32,
        top_k: u32,
        top_p: f32,
        draw: u32,
        /// How far under the maximum min-p lets a tempered logit lie.
        reach: f32,
        repetition: f32,
        top: u32,
        /// One more than the token to take, whatever the logits are.
        forced: u32,
        /// Where each slice's edits begin and the last one's end, counted over all rows.
        bounds_at: u32,
        /// A bit for each token that is allowed, as far as `mask_words` reach.
        mask_at: u32,
        mask_words: u32,
        /// If this row's token is a proposal: one more than the row that should have chosen it.
        proposed_after: u32,
        proposal: u32,
    }

    /// Each row's are in the order of their tokens.
    LogitEdit {
        /// The top bit is set if it takes the repetition penalty.
        token: u32,
        bias: f32,
        off: f32,
    }

    SampleParams {
        logits: Rows,
        /// A `SampleTask` for each row, and what they point to. If absent, all are greedy.
        tasks: Ptr,
        edits: Ptr,
        /// A `Summary` for each slice of each row.
        summaries: Ptr,
        /// For rows that are drawn: see `Peaks`.
        peaks: Ptr,
        /// Of steered rows: a bit for each token that is edited or ruled out, in whole slices.
        changed: Ptr,
        /// The logit that each edit leaves.
        edited_logits: Ptr,
        /// As `SampleCall` describes it.
        out: Ptr,
        rows: u32,
        vocab: u32,
        slices: u32,
        most_top: u32,
    }
}

impl Divisor {
    /// `value` must not be zero.
    pub fn new(value: usize) -> Self {
        let value = value as u64;
        if value >= 1 << 31 {
            return Self { value, multiplier: 0, shift: 31 };
        }
        let shift = value.next_power_of_two().trailing_zeros();
        let multiplier = ((((1 << shift) - value) << 32) / value + 1) as u32;
        Self { value, multiplier, shift }
    }
}
