//! The constants and parameter structs of the convolution and the gated delta rule.

use super::header::CType;
use super::params::{Divisor, Heads, Indices, NormWeight, Numbers, PerHead, Ptr};

shared_constants! {
    MAX_CONV_TAPS = 16;
    /// The most taps of the convolution's wide form, and of one that is fused with the rule.
    FEW_CONV_TAPS = 4;
    CONV_THREADS = 128;
    /// Tokens that a thread convolves. Only the first run of a sequence may reach its state.
    CONV_RUN = 32;

    MAX_KEY_DIM = 256;
    /// Keys of up to this size take half the registers, and can go by chunks.
    USUAL_KEY_DIM = 128;
    RECURRENT_THREADS = 256;
    /// Packs of each row of a state that one block of the recurrent kernel holds.
    RECURRENT_PACKS = 32;

    CHUNK_TOKENS = 64;
    CHUNK_THREADS = 128;
    /// Columns of a state that one block carries through the chunks.
    CHUNK_COLUMNS = 64;
    SOLVE_SHARED_BYTES = 2 * CHUNK_TOKENS * USUAL_KEY_DIM * 2 + CHUNK_TOKENS * (CHUNK_TOKENS + 8) * 4;
    CARRY_SHARED_BYTES = CHUNK_TOKENS * ((4 * USUAL_KEY_DIM + CHUNK_COLUMNS) * 2 + 2 * 16);
    HOPPER_CARRY_STAGES = 3;
    /// Beside the stages are their barriers.
    HOPPER_CARRY_SHARED_BYTES = HOPPER_CARRY_STAGES * CHUNK_TOKENS * ((3 * USUAL_KEY_DIM + CHUNK_COLUMNS) * 2 + 16) + 1024;
}

shared_structs! {
    /// A `RecurrentBatch`. Without `starts`, each sequence has one token.
    Members {
        starts: Indices,
        read_slots: Indices,
        write_slots: Indices,
        /// If present, the slot for the state after each token but a sequence's last.
        token_slots: Indices,
        seqs: i32,
        tokens: i32,
    }

    /// f32 `[slots, heads, rows, columns]`. The convolution's have one head.
    States {
        data: Ptr,
        slot_stride: u64,
        head_stride: u64,
        row_stride: u64,
        column_stride: u64,
        slots: u32,
    }

    Convolution {
        weight: Numbers,
        states: States,
        taps: i32,
    }

    ConvParams {
        members: Members,
        conv: Convolution,
        x: Numbers,
        out: Ptr,
        /// Blocks that share a run's channels.
        tiles: Divisor,
        channels: i32,
        has_silu: u32,
    }

    DeltaParams {
        members: Members,
        states: States,
        query: Heads,
        keys: Heads,
        values: Heads,
        log_decay: Numbers,
        beta: Numbers,
        /// If present, the gates are raw.
        a_log: PerHead,
        dt_bias: PerHead,
        out: Ptr,
        /// These three are absent unless one kernel does the whole layer.
        conv: Convolution,
        norm: NormWeight,
        gate: Heads,
        /// For each token and head of the chunks: two rows of `CHUNK_TOKENS` halves, and four floats.
        triangles: Ptr,
        factors: Ptr,
        heads: Divisor,
        /// Blocks that share a state's columns.
        slices: Divisor,
        key_heads: i32,
        key_dim: i32,
        value_dim: i32,
        tiled: u32,
        /// Longer sequences go by chunks.
        short_len: i32,
        /// Those of the recurrent kernel that may start before the previous kernel has ended.
        early_blocks: u32,
        /// Whether the previous kernel is known to write no state and no weight.
        settled: u32,
        /// See `Grid::paired`.
        is_paired: u32,
        /// Whether the `rewinding` form has blocks for each token, and not for each sequence.
        by_token: u32,
    }
}
