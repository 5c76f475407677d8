//! What the host and the kernels must agree on: parameter structs, constants and tilings.
//!
//! `build.rs` includes this file and writes [`c_header`] to `abi.cuh`, with an assertion for every
//! size and offset, so the two sides cannot drift. Strides are in bytes unless stated.

/// A device address. Zero stands for an absent argument.
pub type Ptr = u64;

/// The C++ spelling of a field's type.
trait CType {
    fn c_name() -> String;
}

macro_rules! c_types {
    ($($rust:ty => $c:literal),*) => {$(
        impl CType for $rust {
            fn c_name() -> String {
                $c.into()
            }
        }
    )*};
}
c_types!(u32 => "uint32_t", i32 => "int32_t", u64 => "uint64_t", f32 => "float");

impl<T: CType, const N: usize> CType for [T; N] {
    fn c_name() -> String {
        format!("Array<{}, {N}>", T::c_name())
    }
}

macro_rules! shared_constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*

        fn c_constants() -> String {
            [$(format!("constexpr int {} = {};\n", stringify!($name), $name)),*].concat()
        }
    };
}

macro_rules! shared_structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }
            impl CType for $name {
                fn c_name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        fn c_structs() -> String {
            let mut text = String::new();
            $(
                let name = stringify!($name);
                text += &format!("struct {name} {{\n");
                $(text += &format!("  {} {};\n", <$type>::c_name(), stringify!($field));)*
                text += &format!("}};\nstatic_assert(sizeof({name}) == {});\n", size_of::<$name>());
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    text += &format!("static_assert(offsetof({name}, {field}) == {offset});\n");
                )*
            )*
            text
        }
    };
}

shared_constants! {
    DTYPE_F32 = 0;
    DTYPE_F16 = 1;
    DTYPE_BF16 = 2;

    /// The widest access. A "pack" is this many bytes of an aligned row, or one element of another.
    PACK_BYTES = 16;
    /// Threads in a block of the kernels whose threads work alone.
    MAP_THREADS = 256;

    /// Packs that a thread of a row reduction holds in registers.
    NORM_PACKS = 4;
    SOFTMAX_PACKS = 8;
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
    /// Packs of output for each thread of the activation kernel.
    ACTIVATION_PACKS = 2;
    /// The most heads that a thread of the QKV kernel rotates with one read of the table.
    QKV_HEADS = 4;
    QKV_THREADS = 128;

    /// Sequences with few queries, their contexts split across blocks.
    SCHEDULE_SHORT = 0;
    /// The other sequences, in tiles of query rows.
    SCHEDULE_LONG = 1;
    MERGE_THREADS = 256;
    MERGE_COLUMNS = 128;
    /// The widest head of any tensor-core kernel.
    MAX_TUNED_HEAD = 576;

    /// Rows of a weight tile, and the words of one of its packed records. See `spec/tiles.rs`.
    TILE_ROWS = 16;
    RECORD_WORDS = 72;
    LINEAR_THREADS = 256;
    /// In the one-token kernel: a step's columns, a warp's ring, and the most weight rows of a block.
    VECTOR_STEP = 256;
    VECTOR_RING_BYTES = 4608;
    VECTOR_ROWS = 256;
    VECTOR_THREADS = 512;

    /// Logits that one block of the sampler's first kernel summarises.
    SAMPLE_SLICE = 2048;
    SAMPLE_THREADS = 1024;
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

    /// A vector of `u32`, `i32` or (when `wide`) `i64`.
    Indices {
        data: Ptr,
        stride: u64,
        wide: u32,
    }

    /// How the rows of a reduction are dealt to threads and blocks.
    RowTiling {
        rows: u64,
        packs: u64,
        /// One `float2` for each slice of each row, between the two phases.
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
        weight: NormWeight,
        out: Ptr,
        sum_out: Ptr,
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
    }

    QkvParams {
        parts: [QkvPart; 3],
        positions: Indices,
        slots: Indices,
        /// f32 `[table_positions, 2, rotary_dim / 2]`: cosines, then sines.
        table: Ptr,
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
        interleaved: u32,
    }

    /// Dense and paged attention alike. Without `block_tables`, sequence `s` is block `s`.
    AttentionParams {
        query: Heads,
        keys: Heads,
        values: Heads,
        out: Heads,
        /// `dim_stride` steps from key to key.
        mask: Heads,
        block_tables: Indices,
        table_row_stride: u64,
        /// If absent, every context is `capacity` long.
        context_lens: Indices,
        /// If absent, every sequence has `query_len` queries.
        query_starts: Indices,
        /// f32 `[split_slots, short_len, heads, value_dim]`, not yet divided by the softmax's sum.
        partial_values: Ptr,
        /// The (maximum, sum) pair of each row of `partial_values`.
        partial_softmax: Ptr,
        /// A zeroed counter from which persistent blocks draw their next item.
        next_item: Ptr,
        block_size: Divisor,
        /// Query heads for each KV head.
        group: Divisor,
        blocks: u32,
        capacity: i32,
        seqs: i32,
        tokens: i32,
        query_len: i32,
        kv_heads: i32,
        key_dim: i32,
        value_dim: i32,
        dtype: u32,
        mask_dtype: u32,
        causal: u32,
        /// Zero for none, as is `soft_cap`.
        window: i32,
        scale: f32,
        soft_cap: f32,
        schedule: u32,
        /// The most queries that a sequence on the short schedule has.
        short_len: i32,
        /// Row tiles: of one sequence on the short schedule, of the whole batch on the long one.
        row_tiles: i32,
        value_slices: i32,
        /// How many parts the split contexts may have between them.
        split_slots: i32,
        min_split_keys: i32,
        /// KV heads that the long schedule works through together.
        section_heads: i32,
        /// In the merge kernel: warps that share a row's parts, and blocks that share a sequence's rows.
        merge_warps: i32,
        merge_blocks: i32,
        items: u32,
    }

    LinearParams {
        /// The second, if there is one, is the `up` to the first's gate.
        weights: [Ptr; 2],
        /// From row to row of a dense weight, or from tile to tile of a packed one.
        weight_strides: [u64; 2],
        x: Ptr,
        x_stride: u64,
        norm: NormWeight,
        /// Both are `[tokens, rows]`.
        bias: Rows,
        residual: Rows,
        out: Ptr,
        tokens: i32,
        rows: i32,
        columns: i32,
        token_blocks: u32,
        /// Whether no kernel that may still run writes the weights, so they may be read early.
        weights_settled: u32,
    }

    UnpackParams {
        weight: Ptr,
        weight_stride: u64,
        column_stride: u64,
        /// If absent, the rows from `first_row` on.
        ids: Indices,
        out: Ptr,
        pieces: u64,
        pieces_per_row: Divisor,
        first_row: u32,
        rows: u32,
        weight_dtype: u32,
    }

    SampleParams {
        logits: Rows,
        /// For each row its temperature, top-k, top-p and random draw. If absent, all are greedy.
        settings: Ptr,
        /// Four words for each slice of each row.
        summaries: Ptr,
        /// For each row its token, and the bits of that token's log-probability.
        out: Ptr,
        vocab: u32,
        slices: u32,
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

/// One compiled shape of an attention kernel. Narrower heads run in it, padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub key_dim: u32,
    /// Columns of V that one block produces.
    pub value_dim: u32,
    /// Query rows in a block.
    pub rows: u32,
    /// Keys that a block takes in one step.
    pub keys: u32,
    pub threads: u32,
    pub stages: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
}

/// Bytes of a half-precision tile, which shared memory holds in panels of 64 columns.
const fn tile_bytes(rows: u32, columns: u32) -> u32 {
    rows * columns.div_ceil(64) * 128
}

/// With `latent`, V is the leading columns of K and takes no room of its own.
const fn decode(key_dim: u32, value_dim: u32, warps: u32, stages: u32, latent: bool) -> Tiling {
    let (rows, keys) = (16, 16 * warps);
    let stage = tile_bytes(keys, key_dim) + if latent { 0 } else { tile_bytes(keys, value_dim) };
    let shared_bytes = tile_bytes(rows, key_dim) + stages * stage;
    Tiling { key_dim, value_dim, rows, keys, threads: 32 * warps, stages, shared_bytes }
}

const fn prefill(key_dim: u32, value_dim: u32, rows: u32) -> Tiling {
    let keys = 64;
    let shared_bytes = tile_bytes(rows + keys, key_dim) + tile_bytes(keys, value_dim);
    Tiling { key_dim, value_dim, rows, keys, threads: 128, stages: 1, shared_bytes }
}

/// Room for barriers and other bookkeeping beside a Hopper kernel's tiles.
const HOPPER_CONTROL_BYTES: u32 = 2048;

const fn hopper(key_dim: u32, value_dim: u32, consumers: u32, keys: u32, stages: u32) -> Tiling {
    let (rows, threads) = (64 * consumers, 128 * (consumers + 1));
    let stage = tile_bytes(keys, key_dim) + tile_bytes(keys, value_dim);
    let shared_bytes = tile_bytes(rows, key_dim) + stages * stage + HOPPER_CONTROL_BYTES;
    Tiling { key_dim, value_dim, rows, keys, threads, stages, shared_bytes }
}

const fn hopper_latent(rows: u32, keys: u32, stages: u32) -> Tiling {
    // Beside Q and K are the probabilities that one warpgroup hands to the other.
    let shared_bytes = tile_bytes(rows + stages * keys, 576) + 128 * keys + HOPPER_CONTROL_BYTES;
    Tiling { key_dim: 576, value_dim: 512, rows, keys, threads: 384, stages, shared_bytes }
}

// Each list is ordered by width, and the first tiling that fits the heads and the GPU is taken. Up
// to 256 columns there is always one within the 99 KiB of shared memory that sm_86 gives a block.
pub const DECODE: &[Tiling] = &[
    decode(64, 64, 8, 5, false),
    decode(64, 64, 4, 6, false),
    decode(96, 96, 4, 3, false),
    decode(128, 128, 8, 3, false),
    decode(128, 128, 4, 3, false),
    decode(128, 128, 4, 2, false),
    decode(192, 128, 4, 2, false),
    decode(256, 256, 2, 2, false),
];
pub const DECODE_LATENT: &[Tiling] = &[decode(576, 256, 2, 2, true)];
pub const PREFILL: &[Tiling] = &[
    prefill(64, 64, 128),
    prefill(96, 96, 128),
    prefill(128, 128, 128),
    prefill(192, 128, 128),
    prefill(256, 256, 64),
];
pub const HOPPER_PREFILL: &[Tiling] =
    &[hopper(64, 64, 3, 128, 3), hopper(128, 128, 2, 128, 3), hopper(192, 128, 2, 128, 2)];
pub const HOPPER_LATENT: &[Tiling] = &[hopper_latent(16, 48, 3), hopper_latent(64, 64, 2)];
/// Here `key_dim` is how many columns are staged at a time: the kernel takes any head size.
pub const GENERAL: &[Tiling] = &[Tiling {
    key_dim: 128,
    value_dim: 256,
    rows: 16,
    keys: 32,
    threads: 128,
    stages: 1,
    shared_bytes: 0,
}];

/// One compiled shape of the linear kernel.
#[derive(Clone, Copy, Debug)]
pub struct ProductTiling {
    /// The weight format's name in `formats.cuh`.
    pub format: &'static str,
    /// Tiles of weight rows in a block.
    pub tiles: usize,
    /// The most tokens in a block.
    pub tokens: usize,
    /// Records of each tile that a warp has in flight.
    pub depth: usize,
    /// Blocks that must fit on a multiprocessor, which caps their registers.
    pub resident: usize,
}

const fn product(
    format: &'static str,
    [tiles, tokens, depth, resident]: [usize; 4],
) -> ProductTiling {
    ProductTiling { format, tiles, tokens, depth, resident }
}

/// Within a format, ordered by tokens and then by tiles.
pub const PRODUCT: &[ProductTiling] = &[
    product("Dense", [1, 8, 2, 3]),
    product("Binary", [2, 8, 2, 3]),
    product("Binary", [2, 16, 2, 2]),
    product("Binary", [2, 32, 2, 1]),
    product("Binary", [4, 32, 2, 1]),
    product("Ternary", [2, 8, 4, 3]),
    product("Ternary", [2, 16, 4, 2]),
    product("Ternary", [2, 32, 2, 2]),
    product("Ternary", [4, 32, 2, 1]),
];

fn c_product_tilings() -> String {
    let calls = PRODUCT.iter().map(|ProductTiling { format, tiles, tokens, depth, resident }| {
        format!(" X({format}, {tiles}, {tokens}, {depth}, {resident})")
    });
    format!("#define PRODUCT_TILINGS(X){}\n", calls.collect::<String>())
}

/// `NAME_TILINGS(X)` expands to `X(index, type)` for each tiling.
fn c_tilings(name: &str, tilings: &[Tiling]) -> String {
    let calls = tilings.iter().enumerate().map(|(index, tiling)| {
        let Tiling { key_dim, value_dim, rows, keys, threads, stages, shared_bytes } = tiling;
        format!(
            " X({index}, \
             Tiling<{key_dim}, {value_dim}, {rows}, {keys}, {threads}, {stages}, {shared_bytes}>)"
        )
    });
    format!("#define {name}_TILINGS(X){}\n", calls.collect::<String>())
}

const C_PRELUDE: &str = "\
// Generated from src/abi.rs.
#pragma once
#include <cstddef>
#include <cstdint>
template <class T, int N> struct Array {
  T items[N];
  __device__ const T &operator[](int i) const { return items[i]; }
};
template <int DK, int DV, int M, int N, int T, int S, int B> struct Tiling {
  static constexpr int KEY_DIM = DK, VALUE_DIM = DV, ROWS = M, KEYS = N;
  static constexpr int THREADS = T, STAGES = S, SHARED_BYTES = B;
};
";

/// This file as a C++ header.
#[allow(dead_code, reason = "called by build.rs alone")]
pub fn c_header() -> String {
    [
        C_PRELUDE.into(),
        c_constants(),
        c_structs(),
        c_product_tilings(),
        c_tilings("DECODE", DECODE),
        c_tilings("DECODE_LATENT", DECODE_LATENT),
        c_tilings("PREFILL", PREFILL),
        c_tilings("HOPPER_PREFILL", HOPPER_PREFILL),
        c_tilings("HOPPER_LATENT", HOPPER_LATENT),
        c_tilings("GENERAL", GENERAL),
    ]
    .concat()
}
